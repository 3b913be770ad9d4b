"""The RayService controller."""

from collections.abc import Mapping
from functools import partial
from typing import override

from rayward.api import kinds, well_known
from rayward.api.cluster import RayCluster
from rayward.api.endpoint_slice import EndpointSlice
from rayward.api.meta import KubeObject, NamespacedName, ObjectMeta
from rayward.api.policy import RayPolicy, ScaleDown
from rayward.api.service import RayService
from rayward.api.validation import validate_object
from rayward.controllers.cache import get_cluster_key
from rayward.controllers.context import ReconcilerContext
from rayward.controllers.reconciler import Reconciler, create_random_source
from rayward.controllers.validation_cache import ValidationCache
from rayward.core.plan import ActionFailures, RayAction
from rayward.core.ray.serve import DeployApplications, ServeAction, ServePollRequest, ServicePlan, StartDrainJob
from rayward.core.service.decide import decide_service
from rayward.core.service.snapshot import ManagedCluster, ServiceSnapshot
from rayward.heads.connections import HeadConnections
from rayward.heads.serve_poller import ServePoller
from rayward.rayclient import serve
from rayward.rayclient.errors import PortClosedError


class ServiceReconciler(Reconciler[RayService]):
    def __init__(self, context: ReconcilerContext, connections: HeadConnections) -> None:
        super().__init__(context, context.cache.services)
        self._connections = connections
        self._pollers: dict[NamespacedName, dict[str, ServePoller]] = {}
        """Indexed by RayService key, then by RayCluster name."""
        self._validation_cache = ValidationCache(validate_object)
        self.cache.clusters.on_change(self.enqueue_owner)
        self.cache.pods.on_change(self._on_pod_change)
        self.cache.policies.on_change(self._on_policy_change)
        self.cache.endpoint_slices.on_change(self._on_endpoints_change)
        for kind in (kinds.SERVICE, kinds.SECRET):
            self.cache.child_caches[kind].on_change(self._on_cluster_child_change)

    @override
    async def decide_plan(self, obj: RayService, failures: ActionFailures, now: float) -> ServicePlan:
        cache, metadata = self.cache, obj.metadata
        managed_clusters = {
            cluster.metadata.name: self._build_managed_cluster(metadata.key, cluster)
            for cluster in cache.clusters.list_owned(metadata)
        }
        children = cache.get_owned_objects(metadata)
        services = [
            child.metadata
            for owned in (children, *(managed_cluster.owned_objects for managed_cluster in managed_clusters.values()))
            for (kind, _), child in owned.items()
            if kind == kinds.SERVICE
        ]
        policy = cache.get_effective_policy(metadata).spec
        snapshot = ServiceSnapshot(
            service=obj,
            clusters=managed_clusters,
            owned_objects=children,
            orphans=cache.get_orphans(self.kind, metadata),
            endpoints={service.uid: self._get_ready_pod_uids(service) for service in services},
            validation_errors=self._validation_cache.get_result(obj, self.context.build_validation_context(metadata)),
            drain_seconds=(policy.scale_down or ScaleDown()).drain_seconds,
            service_upgrade=policy.service_upgrade,
            failures=failures,
            settings=self.context.settings,
            random_source=create_random_source(),
            now=now,
        )
        plan = decide_service(snapshot)
        self._sync_pollers(metadata.key, managed_clusters, plan.poll_requests)
        return plan

    @override
    async def perform_ray_action(self, obj: RayService, action: RayAction) -> None:
        assert isinstance(action, ServeAction)
        poller = self._pollers.get(obj.metadata.key, {}).get(action.cluster)
        if poller is None:
            raise PortClosedError(f"RayCluster {action.cluster} has no running head")
        dashboard = await poller.get_dashboard()
        match action:
            case DeployApplications():
                await serve.deploy_applications(dashboard, action.config)
            case StartDrainJob():
                await serve.start_drain_job(dashboard, action)
        poller.invalidate_state()

    @override
    def forget_object(self, key: NamespacedName) -> None:
        super().forget_object(key)
        self._sync_pollers(key, {}, {})
        self._validation_cache.forget_object(key)

    @override
    async def run(self) -> None:
        try:
            await super().run()
        finally:
            for key in list(self._pollers):
                self._sync_pollers(key, {}, {})

    def _build_managed_cluster(self, service: NamespacedName, cluster: RayCluster) -> ManagedCluster:
        head, poller = self.cache.find_head_pod(cluster), self._pollers.get(service, {}).get(cluster.metadata.name)
        if not (head and poller and poller.matches_head(head)):
            poller = None
        return ManagedCluster(
            cluster=cluster,
            pods=self.cache.list_owned_pods(cluster),
            owned_objects=self.cache.get_owned_objects(cluster.metadata),
            serve_state=poller.serve_state if poller else None,
            proxy_healthy=poller.proxy_healthy if poller else None,
        )

    def _sync_pollers(
        self,
        service: NamespacedName,
        managed_clusters: Mapping[str, ManagedCluster],
        poll_requests: Mapping[str, ServePollRequest],
    ) -> None:
        previous_pollers, pollers = self._pollers.pop(service, {}), {}
        for name, poll_request in poll_requests.items():
            managed_cluster = managed_clusters[name]
            if not (head := managed_cluster.head) or not managed_cluster.head_started:
                continue
            if name in previous_pollers and previous_pollers[name].matches_head(head):
                pollers[name] = previous_pollers.pop(name)
                pollers[name].set_poll_request(managed_cluster.cluster, head, poll_request)
            else:
                pollers[name] = ServePoller(
                    self._connections, managed_cluster.cluster, head, poll_request, partial(self.enqueue_key, service)
                )
        for poller in previous_pollers.values():
            poller.stop()
        if pollers:
            self._pollers[service] = pollers

    def _get_ready_pod_uids(self, service: ObjectMeta) -> frozenset[str]:
        """Return the UIDs of the ready endpoints of `service`. A dual-stack pod appears in two EndpointSlices."""
        return frozenset(
            endpoint.target_ref.uid
            for endpoint_slice in self.cache.endpoint_slices.list_owned(service)
            for endpoint in endpoint_slice.endpoints or ()
            if endpoint.conditions.ready and endpoint.target_ref
        )

    def _on_pod_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        if (pod := new or old) and well_known.SERVE in pod.metadata.labels:
            self.enqueue_owner(None, self.cache.clusters.get(get_cluster_key(pod)))

    def _on_cluster_child_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        if (child := new or old) and (owner := child.metadata.controller) and owner.kind == kinds.RAY_CLUSTER.name:
            self.enqueue_owner(None, self.cache.clusters.get((child.metadata.namespace, owner.name)))

    def _on_endpoints_change(self, old: EndpointSlice | None, new: EndpointSlice | None) -> None:
        if (changed := new or old) and (owner := changed.metadata.controller):
            service = self.cache.child_caches[kinds.SERVICE].get((changed.metadata.namespace, owner.name))
            self.enqueue_owner(None, service)
            self._on_cluster_child_change(None, service)

    def _on_policy_change(self, old: RayPolicy | None, new: RayPolicy | None) -> None:
        if policy := new or old:
            for service in self.cache.services.list_all():
                if service.metadata.namespace == policy.metadata.namespace:
                    self.enqueue_key(service.metadata.key)
