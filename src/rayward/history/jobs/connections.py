"""Connections to the dashboard and the node agents of an attempt's cluster."""

import time
from contextlib import suppress

import aiohttp
import msgspec

from rayward.api.cluster import RayCluster
from rayward.api.job import RayJob
from rayward.api.pod import Pod
from rayward.core.builders.ports import get_dashboard_port, get_port
from rayward.core.job.identity import is_attempt_cluster
from rayward.core.pods.lookup import find_head_pod
from rayward.core.ray.endpoint import HeadEndpoint
from rayward.heads.route import HeadRoute
from rayward.history.context import HistoryContext
from rayward.rayclient import jobs
from rayward.rayclient.errors import NotFoundError, PortClosedError, RayError
from rayward.sdk.node_logs import AgentEndpoint, NodeLogClient, NodeLogError
from rayward.sdk.ports import AGENT

_TOKEN_CACHE_SECONDS = 60


class DriverDetails(msgspec.Struct):
    """The part of Ray's record of a job that locates its logs."""

    status: str
    driver_agent_http_address: str | None = None
    job_id: str | None = None
    """The ID of the entrypoint's latest driver, not of the submission."""


class ClusterConnection:
    """The cluster of one attempt. Its pods remain reachable after the RayCluster or the head has been deleted."""

    def __init__(self, context: HistoryContext, session: aiohttp.ClientSession) -> None:
        self.cluster: RayCluster | None = None
        self._context = context
        self._session = session
        self._token: str | None = None
        self._token_expires_at = 0.0
        self._routes: dict[str, HeadRoute] = {}

    def refresh_cluster(self, job: RayJob) -> None:
        cluster = self._context.cache.clusters.get((job.metadata.namespace, job.status.ray_cluster_name))
        if cluster and is_attempt_cluster(job, cluster):
            self.cluster = cluster

    def list_pods(self) -> list[Pod]:
        return self._context.cache.list_owned_pods(self.cluster) if self.cluster else []

    def find_running_head(self) -> Pod | None:
        head = find_head_pod(self.list_pods(), include_terminating=True)
        return head if head and head.running else None

    async def fetch_job(self, submission_id: str) -> DriverDetails | None:
        """Fetch the job `submission_id`, or None if Ray has none. Raises RayError."""
        head = self.find_running_head()
        if self.cluster is None or head is None:
            raise PortClosedError("The cluster's head is not running")
        dashboard = await self._context.heads.get_dashboard(self.cluster, head)
        with suppress(NotFoundError):
            path = jobs.build_job_path(submission_id)
            return await dashboard.request_as(DriverDetails, "GET", path, timeout=jobs.TIMEOUT_SECONDS)
        return None

    def create_log_client(self, pod: Pod, port: int = 0) -> NodeLogClient:
        """Create a client of the agent of `pod`, at `port` or else at the port of its group."""
        port = port or self._get_agent_port(pod)
        return NodeLogClient(lambda: self._resolve_agent(pod, port))

    async def close_route(self, pod: Pod) -> None:
        for key in [key for key in self._routes if key.startswith(pod.metadata.uid)]:
            await self._routes.pop(key).close()

    async def close(self) -> None:
        while self._routes:
            await self._routes.popitem()[1].close()

    def _get_agent_port(self, pod: Pod) -> int:
        assert self.cluster
        spec = self.cluster.spec
        groups = (group for group in spec.worker_group_specs if group.group_name == pod.group)
        group = spec.head_group_spec if pod.head else next(groups, None)
        return get_port(group, AGENT) if group else AGENT.default

    async def _resolve_agent(self, pod: Pod, port: int) -> AgentEndpoint:
        current = self._get_running_pod(pod)
        key = f"{pod.metadata.uid}/{current.ip}/{port}"
        if key not in self._routes:
            always_tunnel = self._context.options.use_kubernetes_proxy
            self._routes[key] = HeadRoute(self._context.client, current, port, always_tunnel=always_tunnel)
        route = self._routes[key]
        try:
            token = await self._get_token()
            endpoint = HeadEndpoint(host=await route.resolve_host(current, tls=False), port=port)
            session = route.get_tunnel_session() if endpoint.tunnelled else self._session
        except RayError:
            raise NodeLogError(f"Ray's agent in pod {pod.name} cannot be reached on port {port}") from None
        self._get_running_pod(pod)  # The pod can end during either await.
        return AgentEndpoint(session, f"http://{endpoint.authority}", token)

    def _get_running_pod(self, pod: Pod) -> Pod:
        """Return the current state of `pod`. Kubernetes gives the IP of one that has ended to another pod."""
        current = self._context.cache.pods.get(pod.metadata.key)
        if current is None or current.metadata.uid != pod.metadata.uid or not current.running:
            raise NodeLogError(f"Pod {pod.name} is no longer running")
        return current

    async def _get_token(self) -> str:
        """Return the cluster's token. It is kept for a minute, or for as long as the head is gone."""
        is_due = self._token is None or time.monotonic() >= self._token_expires_at
        if is_due and self.cluster and (head := self.find_running_head()):
            self._token_expires_at = time.monotonic() + _TOKEN_CACHE_SECONDS
            with suppress(RayError):
                port = get_dashboard_port(self.cluster.spec)
                self._token = (await self._context.heads.get_endpoint(self.cluster, head, port)).credentials.token
        if self._token is None:
            raise PortClosedError("The cluster's head has not responded")
        return self._token
