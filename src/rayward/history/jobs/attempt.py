"""Collects the logs of one attempt while it runs, and once more before its cluster is deleted."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import structlog

from rayward.api import kinds
from rayward.api.job import RayJob
from rayward.api.job_states import TERMINAL_RAY_STATUSES, JobDeploymentStatus, SubmissionMode
from rayward.api.pod import Pod
from rayward.core.conditions import find_condition
from rayward.core.job.log_collection import COLLECTING_LOGS, LOGS_STORED, MAX_WAIT_SECONDS, format_collection_id
from rayward.core.ownership import is_owned_by
from rayward.history.context import HistoryContext
from rayward.history.jobs.backlog import DROPPED_NOTE, LogBacklog
from rayward.history.jobs.connections import ClusterConnection
from rayward.history.jobs.driver import DriverCollector
from rayward.history.jobs.output_subscriber import OutputSubscriber
from rayward.history.jobs.records import ACTIVE_STATES, AttemptRecords
from rayward.history.jobs.segmented_log import SegmentedLog
from rayward.history.jobs.tables import JobRow
from rayward.history.jobs.worker import WorkerCollector
from rayward.history.storage.errors import StoreError
from rayward.history.storage.losses import LOGS_KIND
from rayward.kube.informer import get_controller_uid
from rayward.sdk.kube.errors import KubeError
from rayward.sdk.kube.paths import build_path

log = structlog.get_logger()

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 1.0, 5.0
_REMOVAL_POLL_SECONDS = 0.25
"""For a pod that may stop at any moment, which nothing delays."""
_POLLS_PER_SECOND = 100
"""Of all drivers, and of all workers. With more of them, each is polled less often."""
_WORKER_CONCURRENCY = 16
_BULK_CONCURRENCY = 3
_WORKER_FINISH_SECONDS = 8
_PUBLISH_DELAY_SECONDS = 0.3
"""How long a stopped worker's last lines may take to arrive through the GCS."""
_ANNOTATION_RETRY_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class SharedResources:
    """What the collectors of all attempts share."""

    context: HistoryContext
    records: AttemptRecords
    session: aiohttp.ClientSession
    subscriber: OutputSubscriber
    backlog: LogBacklog = field(default_factory=LogBacklog)
    bulk_slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_BULK_CONCURRENCY))
    poller_counts: Counter[type] = field(default_factory=Counter)


class PollTrigger:
    """Lets a poll loop sleep until it is asked to poll, and lets a reader wait for a poll that starts afterwards."""

    def __init__(self) -> None:
        self.final_notice: str | None = None
        """Set once the log is complete: why a part of it may be missing, or an empty string."""
        self._requested = asyncio.Event()
        self._next_poll = asyncio.Event()
        self._current_poll = asyncio.Event()

    def request_poll(self) -> None:
        self._requested.set()

    async def wait_for_poll(self, timeout_seconds: float) -> None:
        self.request_poll()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._next_poll.wait(), timeout_seconds)

    async def sleep_until_poll(self, interval_seconds: float) -> None:
        """Mark the end of a poll, and return when the next one is due."""
        self._current_poll.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._requested.wait(), interval_seconds)
        self._requested.clear()
        self._current_poll, self._next_poll = self._next_poll, asyncio.Event()

    def complete_log(self, notice: str) -> None:
        self.final_notice = notice
        self.close()

    def close(self) -> None:
        self._current_poll.set()
        self._next_poll.set()


class AttemptCollector:
    def __init__(self, shared: SharedResources, job: RayJob, row: JobRow) -> None:
        context = shared.context
        self.key = row.key
        self.cluster_key = (row.namespace, row.cluster)
        self.trigger = PollTrigger()
        self.workers: dict[str, tuple[WorkerCollector, PollTrigger]] = {}
        """The workers that are being collected, by pod name."""
        self._shared, self._context, self._job, self._row = shared, context, job, row
        self._connection = ClusterConnection(context, shared.session)
        driver_log = SegmentedLog(context.store.objects, row.key.build_log_prefix(), context.options.max_log_size)
        self.driver = DriverCollector(self._connection, driver_log, shared.bulk_slots)
        self._worker_tasks: set[asyncio.Task[None]] = set()
        self._worker_slots = asyncio.Semaphore(_WORKER_CONCURRENCY)
        self._finished_pod_uids: set[str] = set()
        self._is_ending = self._has_program_ended = False
        self._started_at = time.monotonic()
        self._annotate_at = 0.0
        if row.log_complete:  # Only the annotation is left to remove.
            self.trigger.complete_log(row.log_note)
        self.observe_job(job, row)

    def observe_job(self, job: RayJob, row: JobRow) -> None:
        self._job, spec, status = job, job.spec, job.status
        self._connection.refresh_cluster(job)
        # On a shared cluster another job may have `spec.jobId`, until the operator has seen Ray's record.
        is_ambiguous = spec.cluster_selector and spec.job_id and spec.submission_mode != SubmissionMode.INTERACTIVE
        if status.job_status or not is_ambiguous:
            self.driver.submission_id = status.job_id
        if self._owns_cluster() and (job.metadata.deletion_timestamp or find_condition(status.conditions, LOGS_STORED)):
            self.driver.skip_at = min(self.driver.skip_at, time.monotonic() + MAX_WAIT_SECONDS * 2 / 3)
        self._is_ending |= row.state not in ACTIVE_STATES
        self.trigger.request_poll()

    def end_attempt(self) -> None:
        self._is_ending = True
        self.trigger.request_poll()

    def observe_pod(self, pod: Pod, *, is_deleted: bool) -> None:
        self._connection.refresh_cluster(self._job)
        cluster = self._connection.cluster
        if cluster is None or get_controller_uid(pod) != cluster.metadata.uid:
            return
        if pod.head or pod.terminating:
            self.trigger.request_poll()
        if pod.name in self.workers:
            worker, trigger = self.workers[pod.name]
            if worker.pod.metadata.uid == pod.metadata.uid:
                worker.observe_pod(pod, is_deleted=is_deleted)
                trigger.request_poll()
        elif not (is_deleted or self._has_program_ended):
            self._start_worker(pod)

    async def run(self) -> None:
        self._shared.poller_counts[DriverCollector] += 1
        try:
            self._start_workers()
            while not self._is_ending:
                await self._set_annotation()
                await self._poll_driver()
                head = self._connection.find_running_head()
                interval = self._compute_interval(DriverCollector, is_being_removed=bool(head and head.terminating))
                await self.trigger.sleep_until_poll(interval)
            await self._finish_logs()
        finally:
            self._shared.poller_counts[DriverCollector] -= 1
            self._has_program_ended = True
            self.trigger.close()
            for task in self._worker_tasks:
                task.cancel()
            await self._connection.close()

    async def _poll_driver(self) -> None:
        status, head = self._job.status, self._connection.find_running_head()
        is_sidecar = self._job.spec.submission_mode == SubmissionMode.SIDECAR
        if status.job_status or (head and (head.ready or is_sidecar)):
            await self.driver.poll(needs_job_ids=bool(self.workers) and not self._owns_cluster())

    async def _finish_logs(self) -> None:
        status = self._job.status
        # The operator stops a program, unless it deletes the cluster in order to start another attempt.
        is_torn_down = status.job_deployment_status in (JobDeploymentStatus.SUSPENDING, JobDeploymentStatus.RETRYING)
        if not self._owns_cluster() or not (is_torn_down or status.job_status in TERMINAL_RAY_STATUSES):
            await self.driver.wait_for_exit()
        self._start_workers()
        self._has_program_ended = True
        for _, trigger in self.workers.values():
            trigger.request_poll()
        if not await self._shared.backlog.retry_until_stored(self.driver.log, self._try_store_logs):
            if self.trigger.final_notice is None or not self.driver.log.is_flushed:
                self.driver.log.discard_buffer()
                self.trigger.complete_log(DROPPED_NOTE)
                self._context.store.record_loss(self.key.namespace, LOGS_KIND)
            self._record_log_end()
        await self._remove_annotation()
        await asyncio.gather(*self._worker_tasks)

    async def _try_store_logs(self) -> bool:
        try:
            if self.trigger.final_notice is None:
                has_started = bool(self._job.status.job_status)
                self.trigger.complete_log(await self.driver.finish(has_started=has_started))
            await self.driver.log.flush()
            if self._worker_tasks:
                await asyncio.wait(self._worker_tasks, timeout=_WORKER_FINISH_SECONDS)
            self._record_log_end()
            if self._is_annotated():
                await self._context.store.flush()
        except StoreError:
            await self._remove_annotation()  # Waiting for a store that is down or full would keep nothing.
            return False
        return True

    def _record_log_end(self) -> None:
        if not self._row.log_complete:
            final_text = self.trigger.final_notice
            self._shared.records.update(self.key, log_complete=True, log_bytes=self.driver.log.end, log_note=final_text)

    def _start_workers(self) -> None:
        for pod in () if self._row.log_complete else self._connection.list_pods():
            if pod.name not in self.workers:
                self._start_worker(pod)

    def _start_worker(self, pod: Pod) -> None:
        if pod.head or not pod.node or pod.metadata.uid in self._finished_pod_uids:
            return
        ray_job_ids = None if self._owns_cluster() else self.driver.ray_job_ids
        worker = WorkerCollector(self._context, self._row, pod, self._connection.create_log_client(pod), ray_job_ids)
        self.workers[pod.name] = worker, PollTrigger()
        task = asyncio.create_task(self._run_worker(*self.workers[pod.name]))
        self._worker_tasks.add(task)
        task.add_done_callback(self._worker_tasks.discard)

    async def _run_worker(self, worker: WorkerCollector, trigger: PollTrigger) -> None:
        self._shared.poller_counts[WorkerCollector] += 1
        try:
            assert self._connection.cluster
            with self._shared.subscriber.register_worker(self._connection.cluster, worker):
                while not (worker.has_ended or self._has_program_ended):
                    async with self._worker_slots:
                        await worker.poll()
                    interval = self._compute_interval(WorkerCollector, is_being_removed=worker.is_being_removed)
                    await trigger.sleep_until_poll(interval)
                if worker.has_ended or worker.is_being_removed:
                    await asyncio.sleep(_PUBLISH_DELAY_SECONDS)
            if not await self._shared.backlog.retry_until_stored(worker.log, lambda: self._try_finish_worker(worker)):
                worker.drop_log_end()
            trigger.complete_log("")
        except Exception:
            log.exception("cannot collect a worker's log", namespace=self.key.namespace, pod=worker.pod.name)
        finally:
            self._shared.poller_counts[WorkerCollector] -= 1
            self._finished_pod_uids.add(worker.pod.metadata.uid)
            del self.workers[worker.pod.name]
            trigger.close()
            if successor := self._context.cache.pods.get(worker.pod.metadata.key):  # A scale-up reuses names.
                self.observe_pod(successor, is_deleted=False)
            await self._connection.close_route(worker.pod)

    async def _try_finish_worker(self, worker: WorkerCollector) -> bool:
        try:
            async with self._worker_slots:
                await worker.finish(_WORKER_FINISH_SECONDS)
        except StoreError:
            return False
        return True

    def _compute_interval(self, poller_type: type, *, is_being_removed: bool) -> float:
        interval = min(max((time.monotonic() - self._started_at) / 60, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)
        interval = _REMOVAL_POLL_SECONDS if is_being_removed else interval
        return max(interval, self._shared.poller_counts[poller_type] / _POLLS_PER_SECOND)

    def _owns_cluster(self) -> bool:
        cluster = self._connection.cluster
        return cluster is not None and is_owned_by(cluster.metadata, self.key.uid)

    def _is_annotated(self) -> bool:
        job = self._context.cache.jobs.get(self._job.metadata.key)
        return job is not None and job.metadata.annotations.get(COLLECTING_LOGS) == format_collection_id(self._job)

    async def _set_annotation(self) -> None:
        """Ask the operator to wait for the final read before it deletes the cluster."""
        if self._owns_cluster() and not self._is_annotated() and time.monotonic() >= self._annotate_at:
            self._annotate_at = time.monotonic() + _ANNOTATION_RETRY_SECONDS
            await self._patch_annotation(format_collection_id(self._job))

    async def _remove_annotation(self) -> None:
        if self._is_annotated():
            await self._patch_annotation(None)

    async def _patch_annotation(self, value: str | None) -> None:
        metadata = self._job.metadata
        body = {"metadata": {"uid": metadata.uid, "annotations": {COLLECTING_LOGS: value}}}
        try:
            response = await self._context.client.patch(build_path(kinds.RAY_JOB, *metadata.key), body)
        except KubeError as error:
            if error.code not in (404, 409):
                log.warning("cannot annotate a job", namespace=metadata.namespace, name=metadata.name, error=str(error))
        else:
            self._context.cache.jobs.assume_written(response)
