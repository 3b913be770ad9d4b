"""Manages the routes, credentials and open connections of each head."""

import asyncio
from functools import partial

import aiohttp

from rayward.api.cluster import RayCluster
from rayward.api.meta import Unstructured
from rayward.api.pod import Pod
from rayward.core.builders.ports import get_dashboard_port, get_gcs_port
from rayward.core.builders.tls import is_head_tls_enabled
from rayward.core.ray.endpoint import HeadEndpoint
from rayward.heads.credentials import CredentialCache
from rayward.heads.route import HeadRoute
from rayward.kube.informer import build_uid_key, get_owner_key
from rayward.kube.store import Indexer
from rayward.rayclient.dashboard import DashboardClient, create_session
from rayward.rayclient.errors import AuthenticationError, PortClosedError, RayError, UnreachableError
from rayward.sdk.kube.client import KubeClient

# gRPC uses memory, so it is loaded only when a head first responds.
lazy from rayward.rayclient.gcs import GcsClient


class _HeadConnection:
    # Not a dataclass, which would evaluate the annotations and so import GcsClient.
    __slots__ = ("credential_cache", "gcs", "routes", "session", "subscriber")

    def __init__(self, credential_cache: CredentialCache) -> None:
        self.credential_cache = credential_cache
        self.routes: dict[int, HeadRoute] = {}
        self.session: aiohttp.ClientSession | None = None
        self.gcs: GcsClient | None = None
        self.subscriber: GcsClient | None = None


class HeadConnections:
    """Connects only to a cluster's own running head, and disconnects when it stops. The caller must call `close`.

    Kubernetes gives the IP of a pod that has ended to another pod, possibly in another namespace.
    """

    def __init__(
        self, client: KubeClient, pods: Indexer[Pod], secrets: Indexer[Unstructured], *, always_tunnel: bool = False
    ) -> None:
        self._client = client
        self._pods = pods
        self._secrets = secrets
        self._always_tunnel = always_tunnel
        self._heads: dict[str, _HeadConnection] = {}
        self._closing: set[asyncio.Task[None]] = set()
        pods.on_change(self._on_pod_change)

    async def get_endpoint(self, cluster: RayCluster, head: Pod, port: int) -> HeadEndpoint:
        """Return the endpoint for `port` of `head`. Its route and credentials are cached after the first success.

        Raises RayError if the head is not running, the port does not respond or the credentials are missing.
        """
        connection = self._get_connection(cluster, head)
        if port not in connection.routes:
            connection.routes[port] = HeadRoute(self._client, head, port, always_tunnel=self._always_tunnel)
        tls = is_head_tls_enabled(cluster, head) and port == get_gcs_port(cluster.spec, head)
        host = await connection.routes[port].resolve_host(head, tls=tls)
        credentials = await connection.credential_cache.get_credentials(cluster, head)
        if self._get_connection(cluster, head) is not connection:  # The head can stop during either await.
            raise PortClosedError("The head has restarted")
        return HeadEndpoint(host=host, port=port, credentials=credentials)

    async def get_dashboard(self, cluster: RayCluster, head: Pod) -> DashboardClient:
        """Return a client that calls `record_failure` itself. Get one per reconcile, to use any updated endpoint."""
        port = get_dashboard_port(cluster.spec)
        endpoint = await self.get_endpoint(cluster, head, port)
        connection = self._get_connection(cluster, head)
        if endpoint.tunnelled:
            session = connection.routes[port].get_tunnel_session()
        else:
            session = connection.session = connection.session or create_session()
        return DashboardClient(
            session, endpoint, partial(self.record_failure, head, port), partial(self._require_running, cluster, head)
        )

    def connect_gcs(self, cluster: RayCluster, head: Pod, endpoint: HeadEndpoint) -> GcsClient:
        """Create a client for `endpoint`. The caller must close the previous one, or gRPC keeps reconnecting it."""
        connection = self._get_connection(cluster, head)
        connection.gcs = GcsClient(endpoint)
        return connection.gcs

    def connect_subscriber(self, cluster: RayCluster, head: Pod, endpoint: HeadEndpoint) -> GcsClient:
        """Like `connect_gcs`, for a second client, whose lifetime is independent of the poller's."""
        connection = self._get_connection(cluster, head)
        connection.subscriber = GcsClient(endpoint)
        return connection.subscriber

    def record_failure(self, head: Pod, port: int, error: RayError) -> None:
        """Invalidate the credentials of `head` or its route to `port`, depending on `error`."""
        if connection := self._heads.get(head.metadata.uid):
            if isinstance(error, AuthenticationError):
                connection.credential_cache.invalidate_credentials(token=True)
            elif isinstance(error, UnreachableError) and port in connection.routes:
                connection.credential_cache.invalidate_credentials(token=False)
                connection.routes[port].invalidate_host()

    async def close(self) -> None:
        for uid in list(self._heads):
            self._remove_connection(uid)
        await asyncio.gather(*self._closing)

    def _get_connection(self, cluster: RayCluster, head: Pod) -> _HeadConnection:
        self._require_running(cluster, head)
        if head.metadata.uid not in self._heads:
            self._heads[head.metadata.uid] = _HeadConnection(CredentialCache(self._client, self._secrets))
        return self._heads[head.metadata.uid]

    def _require_running(self, cluster: RayCluster, head: Pod) -> None:
        """Raise PortClosedError unless `head` is `cluster`'s running head. `head` may be stale, so check the cache."""
        current = self._pods.get(head.metadata.key)
        if current is None or current.metadata.uid != head.metadata.uid:
            raise PortClosedError("The head pod no longer exists")
        cluster_key = build_uid_key(cluster.metadata.namespace, cluster.metadata.uid)
        if not current.head or get_owner_key(current) != cluster_key:
            raise PortClosedError(f"Pod {head.name} is not the head of RayCluster {cluster.metadata.name}")
        if not head.ip:
            raise PortClosedError("The head pod has no address yet")
        if not current.running:
            raise PortClosedError("The head pod's Ray container is not running")
        if current.ip != head.ip:
            raise PortClosedError("The head pod's IP has changed")

    def _on_pod_change(self, old: Pod | None, new: Pod | None) -> None:
        if old and old.metadata.uid in self._heads:
            unchanged = new and new.head and new.running and _get_identity(new) == _get_identity(old)
            if not unchanged:
                self._remove_connection(old.metadata.uid)

    def _remove_connection(self, uid: str) -> None:
        """Close every connection to the head `uid`, which aborts in-flight requests and their retries."""
        if connection := self._heads.pop(uid, None):
            clients = connection.session, connection.gcs, connection.subscriber
            for resource in filter(None, (*clients, *connection.routes.values())):
                closing = asyncio.create_task(resource.close())
                self._closing.add(closing)
                closing.add_done_callback(self._closing.discard)


def _get_identity(pod: Pod) -> tuple[str, str, str | None]:
    return pod.metadata.uid, pod.ip, get_owner_key(pod)
