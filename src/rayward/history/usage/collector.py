"""Records usage: follows the pods, samples Ray's state, and stores the intervals."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

from rayward.api.cluster import RayCluster
from rayward.core.accounting.tracker import COMMIT_DELAY_SECONDS
from rayward.core.ray.state import ObservedRayState
from rayward.history.context import HistoryContext
from rayward.history.scaling.sampler import RaySampler
from rayward.history.storage.errors import StoreError
from rayward.history.usage.job_status import JobCostWriter
from rayward.history.usage.journal import Checkpoint, UsageJournal
from rayward.history.usage.observer import UsageObserver
from rayward.history.usage.report import query_job_costs
from rayward.sdk.cost import CostAmounts

_COMMIT_INTERVAL_SECONDS = 10.0
_TICK_SECONDS = 1.0
_RESUME_TIMEOUT_SECONDS = 10.0
_SHUTDOWN_TIMEOUT_SECONDS = 3.0


class UsageCollector:
    def __init__(self, context: HistoryContext) -> None:
        self.cost_totals: defaultdict[tuple[str, str, bool], float] = defaultdict(float)
        """The cost since the process started, by namespace, state and whether its price is estimated."""
        self._counted_until = time.time()
        self._journal = UsageJournal(context.store)
        self._observer = UsageObserver(context)
        self._job_cost_writer = JobCostWriter(context, self._journal)
        self._is_started = False
        self._resumed = asyncio.Event()
        context.get_collector(RaySampler).on_sample(self._on_ray_sample)

    async def run(self) -> None:
        self._is_started = True
        checkpoint = await _retry_during_outage(self._journal.load_checkpoint)
        if self._observer.checkpoint is None:
            await self._observer.resume_from(checkpoint)
        try:
            with suppress(StoreError):
                await self._commit_intervals(checkpoint)
            self._resumed.set()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._run_commits(checkpoint))
                tasks.create_task(self._run_ticks())
        finally:
            self._observer.advance_time(time.time())
            with suppress(StoreError, TimeoutError):
                await asyncio.wait_for(self._journal.save_checkpoint(), _SHUTDOWN_TIMEOUT_SECONDS)

    async def get_current_journal(self) -> UsageJournal:
        """Return the journal, up to date unless the API server has been unreachable since the process started."""
        await self._journal.load_checkpoint()
        if self._is_started:
            try:
                await asyncio.wait_for(self._resumed.wait(), _RESUME_TIMEOUT_SECONDS)
            except TimeoutError:
                raise StoreError("the history service is still recording the pods that it found at its start") from None
            self._observer.advance_time(time.time())
        return self._journal

    async def fetch_job_costs(self, namespace: str, job_uids: Collection[str], since: float) -> dict[str, CostAmounts]:
        """Return the cost of those `job_uids` that have usage. None of them was created before `since`."""
        return await query_job_costs(await self.get_current_journal(), namespace, job_uids, since, time.time())

    async def _run_commits(self, checkpoint: Checkpoint) -> None:
        while True:
            await asyncio.sleep(_COMMIT_INTERVAL_SECONDS)
            try:
                await self._commit_intervals(checkpoint)
            except StoreError:  # The store reports its outage, and the intervals stay in the tracker.
                await self._journal.drop_excess()

    async def _run_ticks(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._observer.advance_time(time.time())
            with suppress(StoreError):
                await self._job_cost_writer.write_due_costs()

    async def _commit_intervals(self, checkpoint: Checkpoint) -> None:
        has_more = True
        while has_more:
            now = time.time()
            self._observer.advance_time(now)
            checkpoint.tracker.forget_committed(now, self._observer.list_cluster_keys())
            self._count_costs(checkpoint, now - COMMIT_DELAY_SECONDS)
            has_more = await self._journal.commit_intervals()

    def _count_costs(self, checkpoint: Checkpoint, until: float) -> None:
        for interval in checkpoint.tracker.iterate_intervals(self._counted_until, until):
            self.cost_totals[interval.namespace, interval.state, interval.estimated] += interval.cost
        self._counted_until = max(self._counted_until, until)

    def _on_ray_sample(self, cluster: RayCluster, ray: ObservedRayState) -> None:
        if checkpoint := self._observer.checkpoint:
            for pod in self._observer.pods.list_owned(cluster.metadata):
                checkpoint.tracker.observe_ray_node(pod, ray)


async def _retry_during_outage[T](operation: Callable[[], Awaitable[T]]) -> T:
    while True:
        with suppress(StoreError):
            return await operation()
        await asyncio.sleep(_TICK_SECONDS)
