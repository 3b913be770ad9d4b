"""Polls Ray Serve on the head of a RayService's cluster, independently of the reconciles that read the result."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

import structlog

from rayward.api.cluster import RayCluster
from rayward.api.pod import Pod
from rayward.core.ray.serve import ServePollRequest, ServeState
from rayward.heads.connections import HeadConnections
from rayward.rayclient import serve
from rayward.rayclient.dashboard import DashboardClient
from rayward.rayclient.errors import PortClosedError, RayError, RejectedError

log = structlog.get_logger()

_MAX_READ_INTERVAL_SECONDS, _MAX_PROXY_CHECK_INTERVAL_SECONDS = 5.0, 2.0
_INTERVAL_PER_IDLE_SECOND = 1 / 60
"""Polls slow down while nothing changes: a model may take an hour to load."""
_INTERVAL_PER_BUSY_SECOND = 3
_PROXY_FAILURE_THRESHOLD = 3
"""A proxy under load can time out once. Removing it from the Service for that would overload the others."""


class ServePoller:
    """Polls one head pod, and calls `enqueue` when `serve_state` or `proxy_healthy` changes."""

    def __init__(
        self,
        connections: HeadConnections,
        cluster: RayCluster,
        head: Pod,
        poll_request: ServePollRequest,
        enqueue: Callable[[], None],
    ) -> None:
        self.serve_state: ServeState | None = None
        self.proxy_healthy: bool | None = None
        self._head, self._cluster, self._poll_request = head, cluster, poll_request
        self._connections, self._enqueue = connections, enqueue
        self._epoch = 0
        self._proxy_failures = 0
        self._changed_at = time.monotonic()
        self._wakeups = (asyncio.Event(), asyncio.Event())
        # Two loops, so that a hanging dashboard hides no change of the proxy's health.
        self._tasks = (
            asyncio.create_task(
                self._run_periodically(self._fetch_state, self._wakeups[0], _MAX_READ_INTERVAL_SECONDS)
            ),
            asyncio.create_task(
                self._run_periodically(self._check_proxy, self._wakeups[1], _MAX_PROXY_CHECK_INTERVAL_SECONDS)
            ),
        )

    def matches_head(self, head: Pod) -> bool:
        """Return whether this poller is for `head`. A restart of its Ray container invalidates all polled state."""
        return (head.metadata.uid, head.ray_started_at) == (self._head.metadata.uid, self._head.ray_started_at)

    async def get_dashboard(self) -> DashboardClient:
        return await self._connections.get_dashboard(self._cluster, self._head)

    def set_poll_request(self, cluster: RayCluster, head: Pod, poll_request: ServePollRequest) -> None:
        changed = poll_request != self._poll_request or head.ready != self._head.ready
        self._cluster, self._head, self._poll_request = cluster, head, poll_request
        if not poll_request.proxy_port:
            self.proxy_healthy = None
        if changed:
            self._trigger_poll()

    def invalidate_state(self) -> None:
        """Discard the cached state and any poll in flight. Call it after a request that changes Serve's state."""
        self.serve_state = None
        self._epoch += 1
        self._trigger_poll()

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _trigger_poll(self) -> None:
        self._changed_at = time.monotonic()
        for wakeup in self._wakeups:
            wakeup.set()

    async def _run_periodically(
        self, poll: Callable[[], Awaitable[None]], wakeup: asyncio.Event, max_interval: float
    ) -> None:
        while True:
            wakeup.clear()
            started = time.monotonic()
            try:
                await poll()
            except Exception:
                log.exception("cannot poll Ray Serve", pod="/".join(self._head.metadata.key))
                await asyncio.sleep(max_interval)
            now = time.monotonic()
            # The first response is slow while the dashboard imports Serve, so it does not predict later ones.
            load_interval = min(now - started, now - self._changed_at) * _INTERVAL_PER_BUSY_SECOND
            idle_interval = (now - self._changed_at) * _INTERVAL_PER_IDLE_SECOND
            interval = min(max(self._poll_request.interval, idle_interval, load_interval), max_interval)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await wakeup.wait()

    async def _fetch_state(self) -> None:
        epoch = self._epoch
        try:
            serve_state = await serve.fetch_serve_state(await self.get_dashboard(), self._poll_request.drain_job)
        except RayError as error:
            serve_state = ServeState(error=str(error))
        if epoch == self._epoch and serve_state != self.serve_state:
            self.serve_state, self._changed_at = serve_state, time.monotonic()
            self._enqueue()

    async def _check_proxy(self) -> None:
        if not (port := self._poll_request.proxy_port):
            return
        healthy: bool | None = True
        try:
            await serve.check_proxy(await self._connections.get_endpoint(self._cluster, self._head, port))
            self._proxy_failures = 0
        except RayError as error:
            self._connections.record_failure(self._head, port, error)
            self._proxy_failures += 1
            is_definitive = isinstance(error, PortClosedError) or (
                isinstance(error, RejectedError) and error.status > 0
            )
            healthy = False if is_definitive or self._proxy_failures >= _PROXY_FAILURE_THRESHOLD else self.proxy_healthy
        if healthy != self.proxy_healthy:
            self.proxy_healthy = healthy
            self._enqueue()
