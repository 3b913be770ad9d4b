"""Idempotent writes and queries of tables."""

import asyncio
import shutil
import tempfile
import time
from collections.abc import Collection, Hashable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import msgspec
import structlog
from msgspec.structs import replace

from rayward.history.storage import sql
from rayward.history.storage.catalog import Catalog, Partition
from rayward.history.storage.database import Database
from rayward.history.storage.errors import StoreError, StoreFullError
from rayward.history.storage.losses import LOSSES, LossRow
from rayward.history.storage.objects import ObjectStorage
from rayward.history.storage.table import Scan, Table

log = structlog.get_logger()

FLUSH_INTERVAL_SECONDS = 5
MAX_PENDING_BYTES = 64 << 20
MAX_FILES_PER_PARTITION = 16
IDLE_PARTITION_SECONDS = 600
_QUERY_TIMEOUT_SECONDS = 30
_QUERY_CONCURRENCY = 4
_MAX_FILE_JSON_BYTES = 8 << 20
"""DuckDB needs several times the size of a JSON value to parse it."""


class HistoryStore:
    """The tables and objects at `url`. Use as `async with`. One process writes to a store at a time.

    A write adds a file, and a merge adds its result before it deletes its inputs. Readers keep the last version of
    each key, so a crash or a repetition at any point leaves every acknowledged row readable, exactly once.
    """

    def __init__(self, url: str, tables: Iterable[Table[Any]] = (), cache_directory: Path | None = None) -> None:
        self.objects = ObjectStorage(url)
        self.dropped_row_count = 0
        self.write_error = ""
        """Why the pending rows could not be written, or "" if they were."""
        self._resources = ExitStack()
        self._resources.callback(self.objects.close)
        scratch_directory = self._create_scratch_directory(cache_directory)
        self._database = Database(scratch_directory)
        self._resources.callback(self._database.close)
        self.catalog = Catalog(self.objects, scratch_directory)
        self._tables = {table.name: table for table in (LOSSES, *tables)}
        self._losses: dict[tuple[str, str], LossRow] = {}
        """Those of the current outage, by namespace and kind."""
        self._pending: dict[Partition, dict[Hashable, bytes]] = {}
        self._pending_bytes = 0
        self._write_lock = asyncio.Lock()
        self._query_slots = asyncio.Semaphore(_QUERY_CONCURRENCY)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with self._resources, suppress(StoreError, TimeoutError):
            async with asyncio.timeout(FLUSH_INTERVAL_SECONDS):
                await self.flush()

    async def append[Row: msgspec.Struct](self, table: Table[Row], rows: Iterable[Row]) -> None:
        """Write `rows` durably. After a StoreError they may still be written later."""
        if self._pending_bytes >= MAX_PENDING_BYTES:
            await self.flush()
        self._add_pending(table, rows)
        await self.flush()

    def enqueue[Row: msgspec.Struct](self, table: Table[Row], rows: Iterable[Row], *, buffer_share: float = 1) -> None:
        """Write `rows` with the next flush. They are dropped if an outage has filled `buffer_share` of the buffer."""
        if self._pending_bytes < MAX_PENDING_BYTES * buffer_share:
            self._add_pending(table, rows)
        else:
            for row in rows:
                self.record_loss(table.get_namespace(row), table.name)

    def record_loss(self, namespace: str, kind: str, count: int = 1, period: tuple[float, float] | None = None) -> None:
        """Record that `count` items of `kind` were dropped. They are from `period`, by default from now."""
        since, until = period or (time.time(), time.time())
        if earlier := self._losses.get((namespace, kind)):
            row = replace(earlier, until=max(earlier.until, until), count=earlier.count + count)
        else:
            row = LossRow(namespace=namespace, kind=kind, since=since, until=until, count=count)
            log.warning("dropping history, because a buffer is full", namespace=namespace, kind=kind)
        self.dropped_row_count += count
        self._losses[namespace, kind] = row
        self._add_pending(LOSSES, [row])

    async def describe_losses(
        self, namespace: str, kinds: Collection[str], since: float | None, until: float | None
    ) -> list[str]:
        """Describe the latest losses of `kinds` in `namespace`, or in all if empty, between `since` and `until`."""
        if not (self._losses or any(partition.table_name == LOSSES.name for partition in self.catalog.partitions)):
            return []
        statement = """SELECT * FROM losses WHERE list_contains($kinds, kind) AND "until" >= $since
            ORDER BY since DESC LIMIT 10"""
        parameters = {"kinds": list(kinds), "since": since or 0}
        rows = await self.query(statement, parameters, Scan(LOSSES, namespace, None, until))
        return [LossRow(**row).format_message() for row in rows]

    async def flush(self, table_names: Collection[str] | None = None) -> None:
        """Write the pending rows of `table_names`, or of all tables. A row stays pending until it is durable."""
        async with self._write_lock:
            partitions = [key for key in self._pending if table_names is None or key.table_name in table_names]
            try:
                if not self.catalog.is_loaded and (partitions or table_names is not None):
                    await self.catalog.load_listing()
                for partition in partitions:
                    await self._write_partition(partition)
            except StoreError as error:
                if not self.write_error:
                    log.warning("cannot write to the store", error=str(error))
                self.write_error = str(error)
                raise
            if not any(partition.table_name == LOSSES.name for partition in self._pending):
                self._losses.clear()
            if self.write_error and (partitions or not self._pending):
                log.info("the store accepts writes again", dropped_rows=self.dropped_row_count)
                self.write_error = ""

    async def query(self, statement: str, parameters: Mapping[str, Any] | None, *scans: Scan) -> list[dict[str, Any]]:
        """Run the SQL `statement`, in which each of `scans` is a relation with its table's name."""
        try:
            async with asyncio.timeout(_QUERY_TIMEOUT_SECONDS):
                with suppress(StoreFullError):  # What is stored remains readable.
                    await self.flush({scan.table.name for scan in scans})
                async with self._query_slots:
                    with self.catalog.pin_files():
                        files = [await self.catalog.fetch_scan_files(scan) for scan in scans]
                        relations = list(map(sql.build_scan_relation, scans, files, strict=True))
                        return await self._database.execute(sql.prepend_relations(relations, statement), parameters)
        except StoreError:
            self.catalog.is_loaded = False  # Someone else may have deleted a file.
            raise
        except TimeoutError:
            raise StoreError(f"the store did not answer the query in {_QUERY_TIMEOUT_SECONDS} s") from None

    async def reload_catalog(self) -> None:
        """List the tables again, which finds the files of writes whose response was lost."""
        async with self._write_lock:
            await self.catalog.load_listing()

    async def compact_tables(self, now: float | None = None) -> None:
        """Merge the files of each partition that has many, or has had no write for a while at time `now`."""
        idle_before = (time.time() if now is None else now) - IDLE_PARTITION_SECONDS
        for partition, files in list(self.catalog.partitions.items()):
            readable = [item for item in files.values() if item.path not in self.catalog.corrupt_paths]
            if len(readable) < 2 or partition.table_name not in self._tables:
                continue
            inputs = sorted(readable, key=lambda item: item.size)
            if max(item.modified_at for item in inputs) > idle_before:
                if len(inputs) < MAX_FILES_PER_PARTITION:
                    continue
                # Leaving out a file that outweighs the rest keeps a busy day from being rewritten for every few rows.
                while inputs[-1].size > sum(item.size for item in inputs[:-1]) and len(inputs) > 2:
                    inputs.pop()
            await self._merge_files(partition, [item.path for item in inputs])
        await self.catalog.trim_cache()

    def _add_pending[Row: msgspec.Struct](self, table: Table[Row], rows: Iterable[Row]) -> None:
        self._tables.setdefault(table.name, table)
        # Encoding here makes a bad row fail its caller, instead of every later flush.
        encoded = [(table.get_day(row), table.get_key(row), table.encode_row(row)) for row in rows]
        for day, key, data in encoded:
            pending = self._pending.setdefault(Partition(table.name, day), {})
            self._pending_bytes += len(data) - len(pending.get(key, b""))
            pending[key] = data

    async def _write_partition(self, partition: Partition) -> None:
        pending = self._pending[partition]
        for batch in _split_rows(pending):
            version = self.catalog.allocate_version()
            with self.catalog.create_scratch_path() as file:
                statement = sql.build_write_statement(self._tables[partition.table_name], version, file)
                await self._database.execute(statement, {"rows": f"[{b','.join(batch.values()).decode()}]"})
                await self.catalog.add_file(partition, version, file)
            for key, data in batch.items():
                if pending[key] is data:
                    self._pending_bytes -= len(pending.pop(key))
        if not pending:
            del self._pending[partition]

    async def _merge_files(self, partition: Partition, paths: list[str]) -> None:
        inputs = await self.catalog.fetch_files(paths)
        if len(inputs) < 2:
            return
        with self.catalog.create_scratch_path() as file:
            table = self._tables[partition.table_name]
            await self._database.execute(sql.build_merge_statement(table, list(inputs.values()), file))
            async with self._write_lock:
                await self.catalog.add_file(partition, self.catalog.allocate_version(), file)
        await self.catalog.remove_files(partition, inputs)

    def _create_scratch_directory(self, cache_directory: Path | None) -> Path:
        if cache_directory is None:
            return Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="rayward-history-")))
        directory = cache_directory.absolute() / "rayward-history"
        shutil.rmtree(directory, ignore_errors=True)  # A killed process leaves its files.
        directory.mkdir(mode=0o700, parents=True)
        return directory


def _split_rows(rows: Mapping[Hashable, bytes]) -> list[dict[Hashable, bytes]]:
    batches: list[dict[Hashable, bytes]] = []
    batch_bytes = _MAX_FILE_JSON_BYTES
    for key, data in rows.items():
        if batch_bytes >= _MAX_FILE_JSON_BYTES:
            batches.append({})
            batch_bytes = 0
        batches[-1][key] = data
        batch_bytes += len(data)
    return batches
