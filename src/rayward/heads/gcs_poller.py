"""Polls the GCS of one head for as long as it runs."""

import asyncio
import math
import random
import time
from collections.abc import Callable

import structlog

from rayward.api.cluster import RayCluster
from rayward.api.pod import Pod
from rayward.core.builders.ports import get_gcs_port
from rayward.core.ray.state import ClusterResourceState, DrainNode, PollRequest
from rayward.heads import poll_rate
from rayward.heads.connections import HeadConnections
from rayward.heads.gcs_reporter import GcsReporter
from rayward.heads.gcs_session import GcsSession
from rayward.heads.poll_rate import PollRate, PollRateLimiter
from rayward.heads.state_cache import RayStateCache
from rayward.rayclient.errors import PortClosedError, RayError, RejectedError
lazy from rayward.rayclient.gcs import GcsClient

log = structlog.get_logger()

_HEAD_RESOURCE = "node:__internal_head__"
_BUSY_AFTER_DEMAND_SECONDS = 5.0
_MAX_RETRY_SECONDS = 5.0
_MAX_UNWATCHED_PERIOD_SECONDS = 0.4
"""An idle head that is polled less often than this reports its new drivers. That costs memory, so others do not."""
# Polls that start on the same tick share the wake-ups of the loop and of gRPC's thread.
_TICK_SECONDS = 0.025


class _NotJoinedError(PortClosedError):
    """The head's own node has not joined Ray. Like a closed port, this is expected while a head starts."""


class GcsPoller:
    def __init__(
        self,
        connections: HeadConnections,
        rate_limiter: PollRateLimiter,
        enqueue: Callable[[], None],
        cluster: RayCluster,
        head: Pod,
        poll_request: PollRequest,
    ) -> None:
        self.head = head
        self.state_cache = RayStateCache()
        self._connections, self._rate_limiter, self._enqueue = connections, rate_limiter, enqueue
        self._cluster, self._poll_request = cluster, poll_request
        self._port = get_gcs_port(cluster.spec, head)
        self._session: GcsSession | None = None
        self._cluster_id = b""
        self._reporter = GcsReporter(head.ip)
        self._poll_lock = asyncio.Lock()
        self._active_drains = 0
        self._poll_rate: PollRate | None = None
        self._poll_cpu_seconds = poll_rate.CALL_CPU_SECONDS
        self._busy_until = 0.0
        self._failure: RayError | None = None
        self._failing_since = 0.0
        self._wakeup: asyncio.Future[None] | None = None
        self.task = asyncio.create_task(self._run_poll_loop())

    def set_poll_request(self, cluster: RayCluster, head: Pod, poll_request: PollRequest) -> None:
        head_state_changed = (head.ready, head.ray_started_at) != (self.head.ready, self.head.ray_started_at)
        mode_changed = poll_request.poll_rate != self._poll_request.poll_rate
        self._cluster, self.head, self._poll_request = cluster, head, poll_request
        if head_state_changed:
            self._failing_since = time.monotonic()
        if poll_request.poll_rate != "background" and (mode_changed or (head_state_changed and self._failure)):
            self._trigger_wakeup()
        if self._session:
            self._session.set_poll_request(poll_request)

    def expect_demand(self) -> None:
        """Poll at the busy rate for a while, because a driver is starting."""
        self._busy_until = time.monotonic() + _BUSY_AFTER_DEMAND_SECONDS
        if self._poll_rate is poll_rate.IDLE:
            self._trigger_wakeup()

    async def drain_node(self, action: DrainNode) -> None:
        self._active_drains += 1
        try:
            session = self._session or await self._poll_once()
            await session.drain_node(action)
        finally:
            self._active_drains -= 1

    async def _run_poll_loop(self) -> None:
        try:
            if self._poll_request.poll_rate == "background":
                await self._wait_for_next_poll(time.monotonic())
            while True:
                started, poll_mode = time.monotonic(), self._poll_request.poll_rate
                try:
                    await self._poll_once()
                    if self._poll_request.poll_rate == "background" and not self._active_drains:
                        await self._close_session()
                except RayError as error:
                    await self._handle_failure(error)
                except Exception as error:
                    log.exception("a poll failed", namespace=self.head.metadata.namespace, head=self.head.name)
                    await self._handle_failure(RayError(f"Rayward failed to process this head's state: {error!r}"))
                if poll_mode == self._poll_request.poll_rate:
                    await self._wait_for_next_poll(started)
        finally:
            self._set_poll_rate(None)
            await self._close_session()

    async def _poll_once(self) -> GcsSession:
        async with self._poll_lock:
            endpoint = await self._connections.get_endpoint(self._cluster, self.head, self._port)
            session = self._session
            if session and session.gcs.endpoint == endpoint:
                requested_at = time.time()
                self._record_state(await session.gcs.fetch_resource_state(), requested_at, session.gcs)
                session.set_poll_request(self._poll_request, self._compute_period())
                return session
            await self._close_session()
            return await self._open_session(self._connections.connect_gcs(self._cluster, self.head, endpoint))

    async def _open_session(self, gcs: GcsClient) -> GcsSession:
        """Open a session on `gcs`. Pod IPs are reused, so verify its identity before caching or writing anything."""
        session = GcsSession(
            gcs,
            self._reporter,
            self.state_cache,
            self._enqueue,
            lambda: self._connections.get_dashboard(self._cluster, self.head),
        )
        try:
            cluster_id = await gcs.fetch_cluster_id()
            requested_at = time.time()
            state = await gcs.fetch_resource_state()
            self._check_identity(state, cluster_id)
            if cluster_id != self._cluster_id:
                self._reporter.forget_report()
            self._cluster_id = cluster_id
            await session.start_tasks(self._poll_request)
            self._record_state(state, requested_at, gcs)
        except BaseException:
            await session.close()
            raise
        self._session = session
        return session

    def _check_identity(self, state: ClusterResourceState, cluster_id: bytes) -> None:
        heads = {node.pod for node in state.nodes.values() if _HEAD_RESOURCE in node.total}
        if not heads:
            raise _NotJoinedError("The head's own node has not joined Ray")
        unnamed_head_matches = "" in heads and self._cluster_id in (b"", cluster_id)
        if self.head.name not in heads and not unnamed_head_matches:
            raise RejectedError("Another Ray cluster now responds at the head's address")

    def _record_state(self, state: ClusterResourceState, requested_at: float, gcs: GcsClient) -> None:
        if not state.nodes:
            raise _NotJoinedError("Ray's GCS lists no nodes")
        self._failure = None
        self._poll_cpu_seconds = poll_rate.CALL_CPU_SECONDS + poll_rate.BYTE_CPU_SECONDS * gcs.state_bytes
        if state.demand.shapes or state.demand.gangs:
            self._busy_until = time.monotonic() + _BUSY_AFTER_DEMAND_SECONDS
        if self.state_cache.update_state(state, requested_at, self._poll_request):
            self._enqueue()

    async def _handle_failure(self, error: RayError) -> None:
        if not self._failure:
            self._failing_since = time.monotonic()
        self._failure = error.with_traceback(None)
        self._connections.record_failure(self.head, self._port, error)
        if self.state_cache.record_failure(str(error), time.time()):
            self._enqueue()
        await self._close_session()

    async def _close_session(self) -> None:
        if session := self._session:
            self._session = None
            await session.close()

    def _compute_period(self) -> float:
        if self._poll_request.poll_rate == "background":
            cpu_seconds = poll_rate.CONNECTION_CPU_SECONDS + self._poll_cpu_seconds
            return self._compute_period_for_rate(poll_rate.BACKGROUND, cpu_seconds) * random.uniform(1, 2)
        if self._failure:
            starting = isinstance(self._failure, PortClosedError) and not self.head.ready
            backoff = (time.monotonic() - self._failing_since) * (0.002 if starting else 0.1)
            return max(
                self._compute_period_for_rate(poll_rate.CONNECTING, poll_rate.CALL_CPU_SECONDS),
                min(backoff, _MAX_RETRY_SECONDS),
            )
        if self._poll_request.poll_rate == "read-only":
            return self._compute_period_for_rate(poll_rate.READ_ONLY, self._poll_cpu_seconds)
        drivers = self.state_cache.observed_state.drivers
        busy = (drivers and drivers.ips) or time.monotonic() < self._busy_until
        return self._compute_period_for_rate(poll_rate.BUSY if busy else poll_rate.IDLE, self._poll_cpu_seconds)

    def _compute_period_for_rate(self, rate: PollRate, cpu_seconds: float) -> float:
        self._set_poll_rate(rate)
        return self._rate_limiter.compute_period(rate, cpu_seconds)

    def _set_poll_rate(self, rate: PollRate | None) -> None:
        if rate is not self._poll_rate:
            self._rate_limiter.switch_rate(self._poll_rate, rate)
            self._poll_rate = rate

    async def _wait_for_next_poll(self, started: float) -> None:
        now = time.monotonic()
        period = self._compute_period()
        if self._session and self._poll_rate is poll_rate.IDLE and period > _MAX_UNWATCHED_PERIOD_SECONDS:
            self._session.watch_jobs(self.expect_demand)
        # Wait at least a quarter of the period, even after a slow poll, and round up to a tick.
        due = math.ceil(max(started + period - _TICK_SECONDS / 2, now + period / 4) / _TICK_SECONDS) * _TICK_SECONDS
        loop = asyncio.get_running_loop()
        self._wakeup = loop.create_future()
        timer = loop.call_later(due - now, self._trigger_wakeup)
        try:
            await self._wakeup
        finally:
            timer.cancel()

    def _trigger_wakeup(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)
