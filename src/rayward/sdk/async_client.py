"""The asynchronous client.

asyncio and the modules that need aiohttp are imported on first use, here and in what this module imports: they take
several times as long to import as all the rest.
"""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from . import kinds
from .cluster import DEFAULT_IDLE_TIMEOUT_SECONDS, AsyncCluster, create_cluster
from .cluster_spec import ClusterOptions, list_templates
from .connection import Connection, TargetKind
from .cost import CostReport, fetch_cost
from .errors import InvalidSpecError
from .job import AsyncJob, JobOptions, LogOptions, attach_job
from .job_history import JobAttempt, JobHistory, fetch_job_history, list_job_runs
from .model import Manifest
from .names import resolve_job_name
from .progress import ProgressCallback, ignore_progress
from .runtime_env import StrPath
from .service import AsyncService, deploy_service
from .status import (
    ClusterStatus,
    JobStatus,
    ServiceStatus,
    parse_cluster_status,
    parse_job_status,
    parse_service_status,
)

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from .session import Session


class AsyncClient:
    """A client for one namespace: `namespace`, else that of the kubeconfig context or the pod's service account.

    It connects on first use. Use it as `async with AsyncClient() as client`, or call `close`.
    """

    def __init__(
        self, namespace: str | None = None, *, kubeconfig: StrPath | None = None, context: str | None = None
    ) -> None:
        import asyncio

        if namespace and not kinds.NAMESPACE_PATTERN.fullmatch(namespace):
            raise InvalidSpecError(f"{namespace!r} is not the name of a namespace", "namespace")
        self._namespace = namespace
        self._kubeconfig, self._context = os.fspath(kubeconfig) if kubeconfig else None, context
        self._session: Session | None = None
        self._session_lock = asyncio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. Jobs, clusters and services keep running."""
        if self._session:
            session, self._session = self._session, None
            await session.kube.__aexit__()

    async def get_session(self) -> Session:
        """Return the transport, and load the credentials on the first call. It is not part of the stable API."""
        from .kube.client import KubeClient
        from .kube.credentials import ConfigLoader
        from .session import Session

        async with self._session_lock:
            if self._session is None:
                kube = await KubeClient(ConfigLoader(self._kubeconfig, self._context)).__aenter__()
                self._session = Session(kube, self._namespace or kube.credentials.namespace or "default")
            return self._session

    async def submit(
        self,
        entrypoint: str | Sequence[str],
        *,
        on_progress: ProgressCallback | None = None,
        **options: Unpack[JobOptions],
    ) -> AsyncJob:
        """Create a RayJob that runs `entrypoint`, which is shell text or a list of arguments.

        Returns once the job no longer needs this process: without the history service, when its head has the code.
        Raises SpecConflictError if a job of that `name` exists with other arguments or other code.
        """
        from .submission import prepare_request, submit_job

        request = await prepare_request(entrypoint, dict(options), on_progress or ignore_progress)
        session = await self.get_session()
        return await attach_job(
            session, await submit_job(session, request, on_progress or ignore_progress), on_progress
        )

    async def build_job(
        self,
        entrypoint: str | Sequence[str],
        *,
        upload: bool = False,
        on_progress: ProgressCallback | None = None,
        **options: Unpack[JobOptions],
    ) -> Manifest:
        """Return the RayJob that `submit` would create, without creating it.

        With `upload`, the history service stores the code, so that another tool can apply the RayJob.
        """
        from .job_code import upload_to_history
        from .submission import build_job, prepare_request

        request = await prepare_request(entrypoint, dict(options), on_progress or ignore_progress)
        session = await self.get_session()
        manifest = await build_job(session, request)
        if upload and request.package:
            await upload_to_history(session, request.package, on_progress or ignore_progress)
        return manifest

    async def get_job(self, name: str) -> AsyncJob:
        session = await self.get_session()
        return AsyncJob(session, await session.get(kinds.RAY_JOB, await resolve_job_name(session, name)))

    async def list_jobs(self, label_selector: str = "") -> list[JobStatus]:
        session = await self.get_session()
        return list(map(parse_job_status, await session.list(kinds.RAY_JOB, label_selector=label_selector)))

    def logs(self, name: str, **options: Unpack[LogOptions]) -> AsyncGenerator[str, None]:
        """Yield the lines of the log of the newest job `name`, even if it has been deleted."""
        from .logs import split_lines

        return split_lines(self.stream_logs(name, **options))

    async def stream_logs(self, name: str, **options: Unpack[LogOptions]) -> AsyncGenerator[bytes, None]:
        """Yield the bytes of the log of the newest job `name` as they arrive."""
        from .logs import stream_log

        session = await self.get_session()
        async with aclosing(stream_log(session, await resolve_job_name(session, name), **options)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def list_job_runs(
        self,
        name: str | None = None,
        *,
        since: datetime | timedelta | float | None = None,
        state: str | None = None,
        limit: int = 100,
        all_namespaces: bool = False,
    ) -> list[JobAttempt]:
        """List the latest attempt of each job in the history, newest first. `since` applies to the job's creation."""
        session = await self.get_session()
        name = name and await resolve_job_name(session, name)
        return await list_job_runs(
            session, name=name, since=since, state=state, limit=limit, all_namespaces=all_namespaces
        )

    async def get_job_history(self, name: str) -> JobHistory:
        """Return the attempts and the workers of the newest job `name`, even if it has been deleted."""
        session = await self.get_session()
        return await fetch_job_history(session, await resolve_job_name(session, name))

    async def list_templates(self) -> list[str]:
        return [template["metadata"]["name"] for template in await list_templates(await self.get_session())]

    async def get_cost(
        self,
        *,
        by: str = "namespace",
        since: float | None = None,
        until: float | None = None,
        limit: int | None = None,
        all_namespaces: bool = False,
    ) -> CostReport:
        """Return the spend between the Unix times `since` and `until`, by default in the last 7 days.

        `by` is "namespace", "job", "cluster", "group" or "label:KEY". Raises HistoryUnavailableError.
        """
        from .history import HistoryClient

        history = HistoryClient(await self.get_session(), "" if all_namespaces else None)
        return await fetch_cost(history, by, since, until, limit)

    async def create_cluster(
        self, name: str | None = None, *, idle_timeout: int | None = None, **options: Unpack[ClusterOptions]
    ) -> AsyncCluster:
        """Create a RayCluster without waiting for it. It is deleted after `idle_timeout` seconds without a driver."""
        return await create_cluster(await self.get_session(), name, idle_timeout, options)

    @asynccontextmanager
    async def cluster(
        self,
        name: str | None = None,
        *,
        idle_timeout: int = DEFAULT_IDLE_TIMEOUT_SECONDS,
        timeout: float | None = None,
        on_progress: ProgressCallback | None = None,
        **options: Unpack[ClusterOptions],
    ) -> AsyncGenerator[AsyncCluster, None]:
        """Create a cluster, wait up to `timeout` seconds until it is ready, and delete it when the block ends.

        If this process dies, the operator deletes the cluster after `idle_timeout` seconds without a driver.
        """
        cluster = await self.create_cluster(name, idle_timeout=idle_timeout, **options)
        try:
            await cluster.wait_until_ready(timeout, on_progress=on_progress)
            yield cluster
        finally:
            await cluster.delete()

    async def get_cluster(self, name: str) -> AsyncCluster:
        session = await self.get_session()
        return AsyncCluster(session, await session.get(kinds.RAY_CLUSTER, name))

    async def list_clusters(self, label_selector: str = "") -> list[ClusterStatus]:
        session = await self.get_session()
        return list(map(parse_cluster_status, await session.list(kinds.RAY_CLUSTER, label_selector=label_selector)))

    @asynccontextmanager
    async def connect(
        self, name: str, *, kind: TargetKind | None = None, dashboard_port: int = 0, client_port: int = 0
    ) -> AsyncGenerator[Connection, None]:
        """Forward local ports, by default free ones, to the head of the cluster, job or service `name`."""
        from .head import open_connection

        async with open_connection(await self.get_session(), name, kind, dashboard_port, client_port) as connection:
            yield connection

    async def deploy_service(
        self, name: str, serve_config: Mapping[str, object] | str, **options: Unpack[ClusterOptions]
    ) -> AsyncService:
        """Create or update a RayService with `serve_config`, a Serve config as a dict or YAML text."""
        return await deploy_service(await self.get_session(), name, serve_config, options)

    async def get_service(self, name: str) -> AsyncService:
        session = await self.get_session()
        return AsyncService(session, await session.get(kinds.RAY_SERVICE, name))

    async def list_services(self, label_selector: str = "") -> list[ServiceStatus]:
        session = await self.get_session()
        return list(map(parse_service_status, await session.list(kinds.RAY_SERVICE, label_selector=label_selector)))
