"""Simulates the reconciler of a RayService."""

from typing import override

from rayward.api import kinds, well_known
from rayward.api.cluster import RayCluster
from rayward.api.meta import Unstructured
from rayward.api.policy import ScaleDown
from rayward.api.service import RayService
from rayward.api.validation import FieldError, validate_object
from rayward.core.plan import RayAction
from rayward.core.ray.serve import DeployApplications, ServeApplication, ServeState, ServicePlan
from rayward.core.service.applied_config import get_applications
from rayward.core.service.decide import decide_service
from rayward.core.service.snapshot import ManagedCluster, ServiceSnapshot
from rayward.simulator.reconciler import SimulatedReconciler


class ServiceSimulator(SimulatedReconciler[RayService]):
    """Simulates a RayService. Configs deploy instantly; override `observe_serve` and `perform_ray_action` to differ."""

    kind, model = kinds.RAY_SERVICE, RayService
    _applications: frozendict[str, frozendict[str, ServeApplication]] = frozendict()
    _validation: tuple[int, tuple[FieldError, ...]] = (0, ())

    def observe_serve(self, cluster_name: str) -> tuple[ServeState | None, bool | None]:
        """Return Serve's state on the cluster `cluster_name`, and whether its head's proxy is healthy."""
        applications = self._applications.get(cluster_name, frozendict())
        return ServeState(applications=applications), bool(applications)

    def build_snapshot(self) -> ServiceSnapshot:
        service = self.get_object()
        if self._validation[0] != service.metadata.generation:
            errors = validate_object(service, self.build_validation_context())
            self._validation = service.metadata.generation, tuple(errors)
        clusters = frozendict(
            (cluster.metadata.name, self._build_managed_cluster(cluster))
            for cluster in self.store.list_owned(kinds.RAY_CLUSTER, service.metadata, RayCluster)
        )
        owned_objects = self.store.get_owned_objects(service.metadata)
        return ServiceSnapshot(
            service=service,
            clusters=clusters,
            owned_objects=owned_objects,
            orphans=self.store.get_orphans(self.kind, service.metadata),
            endpoints=frozendict(
                (obj.metadata.uid, self._get_ready_pod_uids(obj))
                for objects in (owned_objects, *(cluster.owned_objects for cluster in clusters.values()))
                for (kind, _), obj in objects.items()
                if kind == kinds.SERVICE
            ),
            validation_errors=self._validation[1],
            drain_seconds=(self.policy.spec.scale_down or ScaleDown()).drain_seconds,
            service_upgrade=self.policy.spec.service_upgrade,
            failures=frozendict(self.failures),
            settings=self.settings,
            random_source=self.create_random_source(),
            now=self.store.now,
        )

    @override
    def decide_plan(self) -> ServicePlan:
        return decide_service(self.build_snapshot())

    @override
    def perform_ray_action(self, action: RayAction) -> None:
        if isinstance(action, DeployApplications):
            applications = frozendict(
                (name, ServeApplication(status="RUNNING", deployed_at=self.store.now, config=config))
                for name, config in get_applications(action.config).items()
            )
            self._applications |= {action.cluster: applications}
        else:
            super().perform_ray_action(action)

    def _build_managed_cluster(self, cluster: RayCluster) -> ManagedCluster:
        serve_state, proxy_healthy = self.observe_serve(cluster.metadata.name)
        return ManagedCluster(
            cluster=cluster,
            pods=self.store.list_owned_pods(cluster.metadata),
            owned_objects=self.store.get_owned_objects(cluster.metadata),
            serve_state=serve_state,
            proxy_healthy=proxy_healthy,
        )

    def _get_ready_pod_uids(self, service: Unstructured) -> frozenset[str]:
        """Return the ready pods that `service` selects, if it is a serve Service."""
        selector = service.spec.get("selector", {})
        return frozenset(
            pod.metadata.uid
            for pod in self.store.pods.values()
            if pod.ready and well_known.SERVE in selector and selector.items() <= pod.metadata.labels.items()
        )
