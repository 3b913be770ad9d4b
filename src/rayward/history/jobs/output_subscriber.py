"""Passes the output that Ray publishes to the collectors of the workers that wrote it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from rayward.api.cluster import RayCluster
from rayward.api.pod import Pod
from rayward.core.builders.ports import get_gcs_port
from rayward.core.pods.lookup import find_head_pod
from rayward.history.context import HistoryContext
from rayward.history.jobs.worker import WorkerCollector
from rayward.rayclient.errors import RayError
lazy from rayward.rayclient.worker_output import OutputBatch, OutputSubscription

_RETRY_SECONDS = 1
_MIN_POLL_SECONDS = 0.05
_WINDOW_SECONDS, _MAX_WINDOW_BYTES = 10, 10 << 20
"""Past this rate the subscription pauses for a window, which bounds the service's CPU and the head's buffer."""


class OutputSubscriber:
    """Keeps one subscription for each cluster that has a registered worker, however many jobs share it."""

    def __init__(self, context: HistoryContext) -> None:
        self._context = context
        self._workers: dict[str, set[WorkerCollector]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._running_tasks: set[asyncio.Task[None]] = set()

    @contextmanager
    def register_worker(self, cluster: RayCluster, worker: WorkerCollector) -> Iterator[None]:
        uid = cluster.metadata.uid
        if uid not in self._workers:
            self._workers[uid] = set()
            task = self._tasks[uid] = asyncio.create_task(self._run_subscriptions(cluster, self._workers[uid]))
            self._running_tasks.add(task)
            task.add_done_callback(self._running_tasks.discard)
        self._workers[uid].add(worker)
        try:
            yield
        finally:
            self._workers[uid].remove(worker)
            if not self._workers[uid]:
                del self._workers[uid]
                self._tasks.pop(uid).cancel()

    async def _run_subscriptions(self, cluster: RayCluster, workers: Collection[WorkerCollector]) -> None:
        while True:
            pause_seconds = _RETRY_SECONDS
            head = find_head_pod(self._context.cache.list_owned_pods(cluster), include_terminating=True)
            if head and head.running and any(worker.pod.running for worker in workers):
                with suppress(RayError):
                    await self._receive_output(cluster, head, workers)
                    pause_seconds = _WINDOW_SECONDS
            await asyncio.sleep(pause_seconds)

    async def _receive_output(self, cluster: RayCluster, head: Pod, workers: Collection[WorkerCollector]) -> None:
        """Return when the output exceeds the rate limit, or at once if the Ray version's log channel is unknown."""
        heads = self._context.heads
        endpoint = await heads.get_endpoint(cluster, head, get_gcs_port(cluster.spec, head))
        gcs = heads.connect_subscriber(cluster, head, endpoint)
        try:
            if (channel := await gcs.fetch_log_channel()) is None:
                return
            async with OutputSubscription(gcs, channel) as subscription:
                window_started_at = time.monotonic()
                while subscription.received_bytes < _MAX_WINDOW_BYTES:
                    if time.monotonic() - window_started_at >= _WINDOW_SECONDS:
                        window_started_at, subscription.received_bytes = time.monotonic(), 0
                    _dispatch_batches(await subscription.fetch_batches(), workers)
                    await asyncio.sleep(_MIN_POLL_SECONDS)
        finally:
            await gcs.close()


def _dispatch_batches(batches: list[OutputBatch], workers: Collection[WorkerCollector]) -> None:
    workers_by_ip = defaultdict(list)
    for worker in workers:
        workers_by_ip[worker.row.ip].append(worker)
    for batch in batches:
        recipients = workers_by_ip[batch.ip]
        if len({worker.row.pod_uid for worker in recipients}) == 1:  # With `hostNetwork`, pods can share an IP.
            for worker in recipients:
                worker.unread_lines.add_batch(batch)
