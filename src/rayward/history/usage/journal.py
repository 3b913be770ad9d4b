"""Stores each usage interval exactly once, whenever the process is killed or the store fails.

A batch of intervals is first written to a checkpoint, together with the tracker whose commit times it advanced, and
only then to the table. After a crash the checkpoint's batch is written again, which the table's key makes idempotent.
"""

import asyncio
import time
from itertools import chain

import msgspec
import structlog

from rayward.core.accounting.tracker import MAX_BACKFILL_SECONDS, UsageInterval, UsageTracker
from rayward.history.storage.errors import ObjectNotFoundError
from rayward.history.storage.store import HistoryStore
from rayward.history.storage.table import SECONDS_PER_DAY, Scan
from rayward.history.usage.table import USAGE

log = structlog.get_logger()

CHECKPOINT_PATH = "state/usage.json"
MAX_BATCH_SIZE = 10_000
MAX_UNSTORED_CHANGES = 50_000


class Checkpoint(msgspec.Struct, kw_only=True):
    tracker: UsageTracker
    pending: list[UsageInterval] = []
    """The latest batch, until the table is known to have it."""
    observed_at: float = 0.0
    """The time up to which `tracker` has observed every change."""
    resource_versions: dict[str, dict[str, int]] = {}
    """By kind and namespace, the versions of the watches at `observed_at`."""
    stored_until: dict[str, float] = {}
    """Only after the loss of a checkpoint: by pod UID, the end of its intervals in the table."""


class UsageJournal:
    def __init__(self, store: HistoryStore) -> None:
        self.store = store
        self._checkpoint: Checkpoint | None = None
        self._is_saved_empty = False
        self._load_lock = asyncio.Lock()

    async def load_checkpoint(self) -> Checkpoint:
        """Return the checkpoint, which callers update in place. The first call reads it, and can raise StoreError."""
        async with self._load_lock:
            if self._checkpoint is None:
                self._checkpoint = await self._read_checkpoint()
            return self._checkpoint

    async def commit_intervals(self) -> bool:
        """Store the intervals that are complete at `observed_at`. Return whether more remain. Raises StoreError."""
        checkpoint = await self.load_checkpoint()
        if not checkpoint.pending:
            checkpoint.pending = checkpoint.tracker.take_intervals(checkpoint.observed_at, MAX_BATCH_SIZE)
        await self.save_checkpoint()
        interval_count = len(checkpoint.pending)
        if interval_count:
            await self.store.append(USAGE, checkpoint.pending)
            checkpoint.pending = []
        return interval_count >= MAX_BATCH_SIZE

    async def drop_excess(self) -> None:
        """Drop the oldest usage if more than `MAX_UNSTORED_CHANGES` wait for the store, and record that loss."""
        checkpoint = await self.load_checkpoint()
        losses: dict[str, tuple[int, float, float]] = {}
        for interval in checkpoint.tracker.take_excess(checkpoint.observed_at, MAX_UNSTORED_CHANGES):
            count, since, until = losses.get(interval.namespace, (0, interval.started_at, interval.ended_at))
            losses[interval.namespace] = count + 1, min(since, interval.started_at), max(until, interval.ended_at)
        for namespace, (count, since, until) in losses.items():
            self.store.record_loss(namespace, USAGE.name, count, (since, until))

    async def save_checkpoint(self) -> None:
        """Write the checkpoint, unless neither it nor the last one written has a pod."""
        checkpoint = await self.load_checkpoint()
        is_empty = not (checkpoint.tracker.pods or checkpoint.pending)
        if not (is_empty and self._is_saved_empty):
            self._is_saved_empty = False
            await self.store.objects.put(CHECKPOINT_PATH, msgspec.json.encode(checkpoint))
            self._is_saved_empty = is_empty

    async def list_unstored(self, namespace: str, since: float, until: float) -> tuple[int, list[UsageInterval]]:
        """Return a batch number, and the intervals that complement the table's rows with a lower `batch`."""
        checkpoint = await self.load_checkpoint()
        tracker, pending = checkpoint.tracker, checkpoint.pending
        intervals = chain(
            (interval for interval in pending if namespace in ("", interval.namespace)),
            tracker.iterate_intervals(since, min(until, checkpoint.observed_at), namespace),
        )
        return pending[0].batch if pending else tracker.batch, list(intervals)

    async def _read_checkpoint(self) -> Checkpoint:
        try:
            return msgspec.json.decode(await self.store.objects.read(CHECKPOINT_PATH), type=Checkpoint)
        except ObjectNotFoundError:
            pass
        except msgspec.DecodeError as error:
            log.warning("ignoring a checkpoint that cannot be decoded", path=CHECKPOINT_PATH, error=str(error))
        now = time.time()
        rows = await self.store.query(
            "SELECT pod_uid, max(ended_at) AS ended_at FROM usage GROUP BY ALL",
            None,
            Scan(USAGE, "", now - MAX_BACKFILL_SECONDS - SECONDS_PER_DAY),
        )
        return Checkpoint(
            # Batches are far less frequent than milliseconds, so this exceeds the number of every stored batch.
            tracker=UsageTracker(batch=int(now * 1000)),
            stored_until={row["pod_uid"]: row["ended_at"] for row in rows},
        )
