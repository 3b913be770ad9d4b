"""Deletes a RayService's owned objects when it is suspended or deleted."""

from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.service import RayServiceStatus
from rayward.core import kueue
from rayward.core.conditions import ConditionSet, is_condition_true
from rayward.core.formatting import format_list
from rayward.core.ownership import set_finalizer
from rayward.core.plan import Action, Cause
from rayward.core.ray.serve import ServicePlan
from rayward.core.service import routing, secrets
from rayward.core.service.cluster_drain import delete_cluster
from rayward.core.service.snapshot import ServiceSnapshot
from rayward.core.service.status import set_last_update_time

FINALIZER = "ray.io/rayservice-finalizer"


def plan_finalization(snapshot: ServiceSnapshot) -> ServicePlan:
    """Delete the clusters before removing the finalizer, since Redis cleanup needs the service's Secrets."""
    metadata = snapshot.service.metadata
    if FINALIZER not in metadata.finalizers:
        return ServicePlan()
    # `kubectl delete --cascade=orphan` preserves the clusters.
    if snapshot.clusters and "orphan" not in metadata.finalizers:
        return ServicePlan(stages=[_delete_clusters(snapshot, "its RayService is being deleted")])
    return ServicePlan(stages=[[set_finalizer(kinds.RAY_SERVICE, metadata, FINALIZER, present=False)]])


def plan_suspension(snapshot: ServiceSnapshot) -> ServicePlan | None:
    """Return `None` if the service should run. A recorded suspension completes even if `suspend` is cleared."""
    stored, requested = snapshot.status.conditions, snapshot.service.spec.suspended
    if is_condition_true(stored, "Suspending"):
        return _plan_suspension_teardown(snapshot)
    if is_condition_true(stored, "Suspended"):
        return _build_status_plan(snapshot, _copy_conditions(snapshot)) if requested else _plan_resume(snapshot)
    trigger = _find_suspension_trigger(snapshot)
    return _start_suspension(snapshot, trigger) if trigger else None


def _find_suspension_trigger(snapshot: ServiceSnapshot) -> str | None:
    spec = snapshot.service.spec
    if spec.suspended:
        return "spec.suspend is set" if spec.suspend else "spec.rayClusterConfig.suspend is set"
    for managed_cluster in filter(None, (snapshot.active, snapshot.pending)):
        if kueue.is_cluster_evicted(spec.ray_cluster_config, managed_cluster.cluster):
            return f"Kueue suspended RayCluster {managed_cluster.name}"
    return None


def _copy_conditions(snapshot: ServiceSnapshot) -> ConditionSet:
    return ConditionSet(snapshot.status.conditions, snapshot.service.metadata.generation, snapshot.now)


def _build_status_plan(snapshot: ServiceSnapshot, conditions: ConditionSet) -> ServicePlan:
    status = RayServiceStatus(
        conditions=conditions.to_tuple(), observed_generation=snapshot.service.metadata.generation
    )
    return ServicePlan(status=set_last_update_time(snapshot, status))


def _clear_conditions(conditions: ConditionSet, cause: Cause) -> None:
    for condition_type in ("Ready", "UpgradeInProgress", "RollbackInProgress"):
        conditions.set(condition_type, False, cause)
    conditions.remove("ApplicationsReady")
    conditions.remove("UpgradeBlocked")


def _start_suspension(snapshot: ServiceSnapshot, trigger: str) -> ServicePlan:
    conditions = _copy_conditions(snapshot)
    cause = Cause("SuspendRequested", f"{trigger}, so the clusters and Services are deleted")
    conditions.set("Suspending", True, cause)
    _clear_conditions(conditions, Cause("SuspendInProgress", "The service is being suspended"))
    # Objects that KubeRay created are not in the cache until they are adopted, and would otherwise be leaked.
    adoption_actions = [] if snapshot.blocking_errors else routing.plan_ingress_objects(snapshot)
    return replace(_build_status_plan(snapshot, conditions), stages=[adoption_actions], events=[cause])


def _plan_suspension_teardown(snapshot: ServiceSnapshot) -> ServicePlan:
    deletion_message, conditions = "the service is suspended", _copy_conditions(snapshot)
    deletions = _delete_clusters(snapshot, deletion_message) + secrets.prune_secrets(snapshot)
    deletions += routing.delete_ingress_objects(snapshot, deletion_message)
    remaining = [f"RayCluster {name}" for name in snapshot.clusters]
    remaining += [
        f"{kind.name} {ingress_object.metadata.name}" for kind, ingress_object in routing.list_ingress_objects(snapshot)
    ]
    if remaining:
        conditions.set(
            "Suspending",
            True,
            Cause("SuspendInProgress", f"Waiting for {format_list(sorted(remaining))} to be deleted"),
        )
        return replace(_build_status_plan(snapshot, conditions), stages=[deletions], status_delay_seconds=2)
    if deletions:
        return ServicePlan(stages=[deletions])
    cause = Cause("SuspendComplete", "The service is suspended")
    conditions.set("Suspending", False, cause)
    conditions.set("Suspended", True, cause)
    _clear_conditions(conditions, cause)
    return replace(_build_status_plan(snapshot, conditions), events=[cause])


def _plan_resume(snapshot: ServiceSnapshot) -> ServicePlan:
    conditions, cause = _copy_conditions(snapshot), Cause("RayServiceResumed", "The service is no longer suspended")
    conditions.set("Suspended", False, cause)
    for condition_type in ("Ready", "UpgradeInProgress", "RollbackInProgress"):
        conditions.remove(condition_type)  # The initializing timeout counts from Ready's transition.
    return replace(_build_status_plan(snapshot, conditions), events=[cause])


def _delete_clusters(snapshot: ServiceSnapshot, cause: str) -> list[Action]:
    return [
        delete_cluster(managed_cluster, cause)
        for managed_cluster in snapshot.clusters.values()
        if not managed_cluster.terminating
    ]
