"""Polls Ray heads in the background, so that a cluster's reconcile never blocks on Ray."""

import asyncio
from collections.abc import Callable
from functools import partial

from rayward.api.cluster import RayCluster
from rayward.api.meta import NamespacedName
from rayward.api.pod import Pod
from rayward.core.ray.state import DrainNode, ObservedRayState, PollRequest
from rayward.heads.connections import HeadConnections
from rayward.heads.gcs_poller import GcsPoller
from rayward.heads.poll_rate import PollRateLimiter
from rayward.rayclient.errors import UnreachableError

_EMPTY_STATE = ObservedRayState()


class PollerManager:
    """Calls `enqueue` with a cluster's key when its observed state changes in a way that can affect a decision."""

    def __init__(self, connections: HeadConnections, enqueue: Callable[[NamespacedName], None]) -> None:
        self._connections = connections
        self._enqueue = enqueue
        self._rate_limiter = PollRateLimiter()
        self._pollers: dict[NamespacedName, GcsPoller] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def poll_head(self, cluster: RayCluster, head: Pod, poll_request: PollRequest) -> None:
        """Start or update polling of `head`, on every reconcile. A new pod, IP or container resets the state."""
        key = cluster.metadata.key
        poller = self._pollers.get(key)
        if poller and _get_head_identity(poller.head) == _get_head_identity(head):
            poller.set_poll_request(cluster, head, poll_request)
            return
        self.stop_polling(key)
        if head.ip:
            poller = GcsPoller(
                self._connections, self._rate_limiter, partial(self._enqueue, key), cluster, head, poll_request
            )
            self._pollers[key] = poller
            self._tasks.add(poller.task)
            poller.task.add_done_callback(self._tasks.discard)

    def get_observed_state(self, key: NamespacedName, head: Pod | None) -> ObservedRayState:
        poller = self._pollers.get(key)
        is_same_head = poller and head and _get_head_identity(poller.head) == _get_head_identity(head)
        return poller.state_cache.observed_state if poller and is_same_head else _EMPTY_STATE

    def expect_demand(self, key: NamespacedName) -> None:
        """Poll the head of the cluster `key` at the busy rate for a while, because a job is being submitted to it."""
        if poller := self._pollers.get(key):
            poller.expect_demand()

    def stop_polling(self, key: NamespacedName) -> None:
        if poller := self._pollers.pop(key, None):
            poller.task.cancel()

    async def drain_node(self, key: NamespacedName, action: DrainNode) -> None:
        """Send `action`; raise RayError unless Ray accepts. The observed state then has the node dead or draining."""
        poller = self._pollers.get(key)
        if poller is None:
            raise UnreachableError("The cluster has no running head")
        await poller.drain_node(action)

    async def close(self) -> None:
        for key in list(self._pollers):
            self.stop_polling(key)
        await asyncio.gather(*self._tasks, return_exceptions=True)


def _get_head_identity(head: Pod) -> tuple[str, str, int]:
    return head.metadata.uid, head.ip, head.ray.restart_count if head.ray else 0
