"""Which Parquet files each table has, and their local copies."""

import asyncio
import os
import re
import secrets
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import NamedTuple

import structlog

from rayward.history.storage.objects import ObjectInfo, ObjectStorage, convert_error
from rayward.history.storage.table import Scan

log = structlog.get_logger()

TABLES_PREFIX = "tables"
_FILE_PATH = re.compile(rf"{TABLES_PREFIX}/(\w+)/date=(\d{{4}}-\d\d-\d\d)/(\d{{19}})\.parquet")
_PARQUET_MAGIC = b"PAR1"
_MAX_CACHE_BYTES = 1 << 30
_DOWNLOAD_CONCURRENCY = 16


class Partition(NamedTuple):
    table_name: str
    day: date


class Catalog:
    """Mirrors the store's listing, which is the only index: there is no manifest that a crash could leave stale.

    DuckDB reads only local files, so a bucket's files are cached in `scratch_directory`. Files never change.
    """

    def __init__(self, objects: ObjectStorage, scratch_directory: Path) -> None:
        self.partitions: dict[Partition, dict[str, ObjectInfo]] = {}
        self.is_loaded = False
        self.corrupt_paths: set[str] = set()
        self._objects = objects
        self._scratch_directory = scratch_directory
        self._last_version = 0
        self._local_files: dict[str, Path] = {}
        """The verified local file of each object, least recently used first."""
        self._readers: set[asyncio.Event] = set()
        self._download_slots = asyncio.Semaphore(_DOWNLOAD_CONCURRENCY)

    async def load_listing(self) -> None:
        """Replace the catalog with the store's listing. No file may be added meanwhile."""
        partitions: dict[Partition, dict[str, ObjectInfo]] = {}
        async for item in self._objects.iter_objects(TABLES_PREFIX):
            if match := _FILE_PATH.fullmatch(item.path):
                with suppress(ValueError):
                    partitions.setdefault(Partition(match[1], date.fromisoformat(match[2])), {})[item.path] = item
                    self._last_version = max(self._last_version, int(match[3]))
        self.partitions, self.is_loaded = partitions, True

    def allocate_version(self) -> int:
        """Return a version above every stored one, even if the clock was set back."""
        self._last_version = max(self._last_version + 1, time.time_ns())
        return self._last_version

    @contextmanager
    def create_scratch_path(self) -> Iterator[Path]:
        path = self._build_scratch_path()
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    async def add_file(self, partition: Partition, version: int, source: Path) -> None:
        path = f"{TABLES_PREFIX}/{partition.table_name}/date={partition.day}/{version:019}.parquet"
        await self._objects.put(path, source)
        self.partitions.setdefault(partition, {})[path] = ObjectInfo(path, _get_size(source), time.time())
        if not self._objects.directory:
            self._local_files[path] = self._build_scratch_path()
            os.link(source, self._local_files[path])

    async def remove_files(self, partition: Partition, paths: Collection[str]) -> None:
        """Delete `paths`, once the queries that may be reading them have ended."""
        files = self.partitions.get(partition, {})
        for path in paths:
            files.pop(path, None)
            self.corrupt_paths.discard(path)
        if not files:
            self.partitions.pop(partition, None)
        await self._evict_local_files(paths)
        await self._objects.delete(paths)

    async def trim_cache(self) -> None:
        """Delete the least recently used local copies, down to `_MAX_CACHE_BYTES`."""
        sizes = {path: item.size for files in self.partitions.values() for path, item in files.items()}
        total_bytes, evicted = 0, []
        for path in reversed(self._local_files):
            total_bytes += sizes.get(path, 0)
            if total_bytes > _MAX_CACHE_BYTES or path not in sizes:
                evicted.append(path)
        if evicted:
            await self._evict_local_files(evicted)

    @contextmanager
    def pin_files(self) -> Iterator[None]:
        """Keep the files that are in the catalog now until the block ends."""
        self._readers.add(finished := asyncio.Event())
        try:
            yield
        finally:
            self._readers.remove(finished)
            finished.set()

    async def fetch_scan_files(self, scan: Scan) -> list[list[Path]]:
        """Return the local files of each partition that `scan` reads."""
        partitions = [
            list(files)
            for partition, files in self.partitions.items()
            if partition.table_name == scan.table.name and scan.contains_day(partition.day)
        ]
        local_files = await self.fetch_files(path for paths in partitions for path in paths)
        return [[local_files[path] for path in paths if path in local_files] for paths in partitions]

    async def fetch_files(self, paths: Iterable[str]) -> dict[str, Path]:
        """Return the local file of each of `paths`, except those that are not Parquet."""
        local_files, missing = {}, []
        for path in paths:
            if path in self._local_files:
                local_files[path] = self._local_files[path] = self._local_files.pop(path)
            elif path not in self.corrupt_paths:
                missing.append(path)
        results = await asyncio.gather(*map(self._fetch_file, missing), return_exceptions=True)
        for path, result in zip(missing, results, strict=True):
            if isinstance(result, BaseException):
                raise convert_error(result) if isinstance(result, OSError) else result
            if result:
                local_files[path] = result
        return local_files

    async def _fetch_file(self, path: str) -> Path | None:
        if self._objects.directory:
            return self._register_file(path, self._objects.directory / path)
        async with self._download_slots:
            with self.create_scratch_path() as download:
                with download.open("wb") as output:
                    async for chunk in self._objects.stream(path):
                        output.write(chunk)
                copy = self._build_scratch_path()
                if path not in self._local_files and self._register_file(path, download):
                    self._local_files[path] = download.rename(copy)
                return self._local_files.get(path)

    def _register_file(self, path: str, file: Path) -> Path | None:
        """Record `file` as the local file of `path`, unless it is truncated, as after a power failure."""
        with file.open("rb") as source:
            source.seek(max(_get_size(file) - len(_PARQUET_MAGIC), 0))
            if source.read() == _PARQUET_MAGIC:
                self._local_files[path] = file
                return file
        log.error("skipping a file that is not Parquet", path=path)
        self.corrupt_paths.add(path)
        return None

    async def _evict_local_files(self, paths: Iterable[str]) -> None:
        files = [self._local_files.pop(path) for path in paths if path in self._local_files]
        for finished in list(self._readers):
            await finished.wait()
        if not self._objects.directory:
            for file in files:
                file.unlink(missing_ok=True)

    def _build_scratch_path(self) -> Path:
        return self._scratch_directory / f"{secrets.token_hex(8)}.parquet"


def _get_size(file: Path) -> int:
    return file.stat().st_size
