"""Records every RayJob's attempts, and runs a log collector for each attempt that has a cluster."""

import asyncio
from collections import defaultdict

import structlog

from rayward.api.job import RayJob
from rayward.api.meta import NamespacedName
from rayward.api.pod import Pod
from rayward.controllers.cache import get_cluster_key
from rayward.core.job.log_collection import COLLECTING_LOGS, format_collection_id
from rayward.history.context import HistoryContext
from rayward.history.jobs.attempt import AttemptCollector, SharedResources
from rayward.history.jobs.output_subscriber import OutputSubscriber
from rayward.history.jobs.records import AttemptRecords
from rayward.history.jobs.tables import AttemptKey, JobRow
from rayward.rayclient.dashboard import create_session

log = structlog.get_logger()


class JobCollector:
    def __init__(self, context: HistoryContext) -> None:
        self.records = AttemptRecords(context.store)
        self.attempts: dict[AttemptKey, AttemptCollector] = {}
        self._context = context
        self._shared: SharedResources | None = None
        """Set while changes are processed."""
        self._tasks: dict[AttemptCollector, asyncio.Task[None]] = {}
        self._attempts_by_cluster: dict[NamespacedName, set[AttemptCollector]] = defaultdict(set)
        context.cache.jobs.on_change(self._on_job_change)
        context.cache.pods.on_change(self._on_pod_change)

    @property
    def is_running(self) -> bool:
        return self._shared is not None

    async def run(self) -> None:
        jobs = self._context.cache.jobs.list_all()
        await self.records.load(jobs)
        async with create_session() as session:
            subscriber = OutputSubscriber(self._context)
            self._shared = SharedResources(
                context=self._context, records=self.records, session=session, subscriber=subscriber
            )
            try:
                for job in jobs:
                    self._on_job_change(None, job)
                await asyncio.Future()
            finally:
                self._shared = None
                for task in self._tasks.values():
                    task.cancel()
                await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _on_job_change(self, old: RayJob | None, new: RayJob | None) -> None:
        try:
            if old and self._shared and (new is None or new.metadata.uid != old.metadata.uid):
                self._record_job(old, is_deleted=True)
            if new and self._shared:
                self._record_job(new, is_deleted=False)
        except Exception:  # The informer must keep running for the other jobs.
            job = new or old
            log.exception("cannot record a job", job=job and job.metadata.key)

    def _record_job(self, job: RayJob, *, is_deleted: bool) -> None:
        row = self.records.record_job(job, is_deleted=is_deleted)
        has_cluster = bool(job.status.ray_cluster_name)
        for other in self.records.list_attempts(row.uid):
            if other.key != row.key or (not has_cluster and other.cluster):
                self._close_attempt(other)
        collector = self.attempts.get(row.key)
        if collector and has_cluster and collector.cluster_key[1] != row.cluster:  # `clusterSelector` was edited.
            self._tasks[collector].cancel()
            collector = None
        is_awaited = job.metadata.annotations.get(COLLECTING_LOGS) == format_collection_id(job) and not is_deleted
        if collector and has_cluster:
            collector.observe_job(job, row)
        elif has_cluster and (not row.log_complete or is_awaited):
            self._start_collector(job, row)
        elif is_deleted:
            self._close_attempt(row)
            self._forget_if_deleted(row.key)

    def _close_attempt(self, row: JobRow) -> None:
        if collector := self.attempts.get(row.key):
            collector.end_attempt()
        else:
            self.records.close_unobserved(row.key)

    def _start_collector(self, job: RayJob, row: JobRow) -> None:
        assert self._shared
        collector = self.attempts[row.key] = AttemptCollector(self._shared, job, row)
        self._attempts_by_cluster[collector.cluster_key].add(collector)
        self._tasks[collector] = asyncio.create_task(collector.run())
        self._tasks[collector].add_done_callback(lambda _: self._remove_collector(collector))

    def _remove_collector(self, collector: AttemptCollector) -> None:
        task, key = self._tasks.pop(collector), collector.key
        self._attempts_by_cluster[collector.cluster_key].discard(collector)
        if not self._attempts_by_cluster[collector.cluster_key]:
            del self._attempts_by_cluster[collector.cluster_key]
        if self.attempts.get(key) is collector:
            del self.attempts[key]
        if task.cancelled():
            return
        if error := task.exception():
            log.error("cannot collect a job's logs", namespace=key.namespace, uid=key.uid, exc_info=error)
            self.records.update(key, log_complete=True, log_note="The history service failed to collect the log")
        if self.records.list_attempts(key.uid)[-1].key != key:
            self.records.close_unobserved(key)
        self._forget_if_deleted(key)

    def _forget_if_deleted(self, key: AttemptKey) -> None:
        rows = self.records.list_attempts(key.uid)
        if all(row.deleted_at and row.key not in self.attempts for row in rows):
            self.records.forget_job(key.uid)

    def _on_pod_change(self, old: Pod | None, new: Pod | None) -> None:
        is_replaced = old is not None and (new is None or new.metadata.uid != old.metadata.uid)
        for pod, is_deleted in ((old if is_replaced else None, True), (new, False)):
            if pod:
                for collector in self._attempts_by_cluster.get(get_cluster_key(pod), ()):
                    collector.observe_pod(pod, is_deleted=is_deleted)
