"""Copies a stored code package to the head of each RayJob that waits for it."""

import asyncio
from functools import partial
from weakref import WeakValueDictionary

import structlog

from rayward.api import well_known
from rayward.api.job import RayJob
from rayward.api.job_states import JobDeploymentStatus
from rayward.api.meta import NamespacedName
from rayward.core.job.identity import is_attempt_cluster
from rayward.core.pods.lookup import find_head_pod
from rayward.history.code import build_package_path
from rayward.history.context import HistoryContext
from rayward.history.feature import Feature
from rayward.history.http import RequestError
from rayward.history.storage.errors import StoreError
from rayward.rayclient.dashboard import TIMEOUT_SECONDS, DashboardClient
from rayward.rayclient.errors import RayError
from rayward.sdk.errors import DashboardError
from rayward.sdk.head_package import upload_package

_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.5, 15.0

_log = structlog.get_logger()


class CodeDelivery:
    def __init__(self, context: HistoryContext) -> None:
        self._context = context
        self._waiting_jobs: asyncio.Queue[NamespacedName] = asyncio.Queue()
        self._active_jobs: set[NamespacedName] = set()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        """By cluster UID, so that the jobs of a shared cluster upload one package once."""
        context.cache.jobs.on_change(self._on_job_change)

    async def run(self) -> None:
        for job in self._context.cache.jobs.list_all():
            self._on_job_change(None, job)
        async with asyncio.TaskGroup() as tasks:
            while True:
                key = await self._waiting_jobs.get()
                if key not in self._active_jobs:
                    self._active_jobs.add(key)
                    tasks.create_task(self._serve_job(key)).add_done_callback(partial(self._forget_job, key))

    def _on_job_change(self, old: RayJob | None, new: RayJob | None) -> None:
        if new and _is_waiting_for_code(new):
            self._waiting_jobs.put_nowait(new.metadata.key)

    def _forget_job(self, key: NamespacedName, task: asyncio.Task[None]) -> None:
        self._active_jobs.discard(key)
        self._on_job_change(None, self._context.cache.jobs.get(key))

    async def _serve_job(self, key: NamespacedName) -> None:
        """Repeat until the job is submitted: its head can restart, and its code can be stored later."""
        delay_seconds = _MIN_RETRY_SECONDS
        while (job := self._context.cache.jobs.get(key)) and _is_waiting_for_code(job):
            try:
                await self._upload_package(job)
            except (DashboardError, RayError, RequestError, StoreError) as error:
                _log.warning("code delivery failed", namespace=key[0], job=key[1], error=str(error))
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(delay_seconds * 2, _MAX_RETRY_SECONDS)

    async def _upload_package(self, job: RayJob) -> None:
        cache, objects = self._context.cache, self._context.store.objects
        digest = job.metadata.annotations[well_known.CODE_DIGEST]
        path = build_package_path(job.metadata.namespace, digest)
        cluster = cache.clusters.get((job.metadata.namespace, job.status.ray_cluster_name))
        if cluster is None or not is_attempt_cluster(job, cluster):
            return
        head, size = find_head_pod(cache.list_owned_pods(cluster)), await objects.find_size(path)
        if head is None or size is None:  # Without a stored package, the client uploads to the head.
            return
        async with self._locks.setdefault(cluster.metadata.uid, asyncio.Lock()):
            dashboard = await self._context.heads.get_dashboard(cluster, head)
            await upload_package(partial(_send_request, dashboard), digest, size, partial(objects.stream, path))


def _is_waiting_for_code(job: RayJob) -> bool:
    is_submitting = job.status.job_deployment_status == JobDeploymentStatus.RUNNING and not job.status.job_status
    return is_submitting and well_known.CODE_DIGEST in job.metadata.annotations


async def _send_request(
    dashboard: DashboardClient, method: str, path: str, data: object = None, *, timeout: float = TIMEOUT_SECONDS
) -> bytes:
    try:
        return await dashboard.request(method, path, data, timeout=timeout)
    except RayError as error:
        raise DashboardError(str(error), error.status) from None


FEATURE = Feature(create_collector=CodeDelivery)
