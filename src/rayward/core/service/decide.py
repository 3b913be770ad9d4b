"""Computes the plan for one reconcile of a RayService."""

from msgspec.structs import replace

from rayward.api import kinds
from rayward.core import kueue
from rayward.core.name_conflicts import can_rename, list_conflicts, plan_renames
from rayward.core.ownership import set_finalizer
from rayward.core.plan import Action, Cause, find_earliest
from rayward.core.ray.serve import ServePollRequest, ServicePlan
from rayward.core.records import RecordError
from rayward.core.service import clusters, gateway, readiness, rolling, routing, secrets, shared_endpoints, status
from rayward.core.service.adoption import plan_orphan_adoption
from rayward.core.service.applied_config import decode_applied_config, is_invalid_config_in_use, plan_config_update
from rayward.core.service.capacity_shortage import describe_shortage, list_shortage_deadlines
from rayward.core.service.cluster_drain import delete_cluster, get_retired_at, plan_drain
from rayward.core.service.desired_config import (
    compute_desired_config,
    compute_draining_config,
    find_matching_cluster,
    get_hold_deadline,
)
from rayward.core.service.promotion import (
    ClusterAssignment,
    compute_next_assignment,
    get_next_migration_time,
    is_rolling_back,
)
from rayward.core.service.rolling_start import get_preparation_deadline
from rayward.core.service.snapshot import ManagedCluster, ServiceSnapshot
from rayward.core.service.suspension import FINALIZER, plan_finalization, plan_suspension

# Intervals between polls of a head's Serve API.
_STARTUP_POLL_SECONDS, _UPGRADE_POLL_SECONDS, _STEADY_POLL_SECONDS = 0.15, 0.5, 5.0


def decide_service(snapshot: ServiceSnapshot) -> ServicePlan:
    metadata = snapshot.service.metadata
    if metadata.deletion_timestamp:
        return plan_finalization(snapshot)
    if FINALIZER not in metadata.finalizers:
        return ServicePlan(stages=[[set_finalizer(kinds.RAY_SERVICE, metadata, FINALIZER, present=True)]])
    if adoptions := plan_orphan_adoption(snapshot):
        return ServicePlan(stages=[adoptions])
    if plan := plan_suspension(snapshot):
        return plan
    if renames := _plan_renames(snapshot):
        return ServicePlan(stages=[renames])
    snapshot = replace(snapshot, record_errors=_find_record_errors(snapshot))
    snapshot = replace(snapshot, is_serve_config_in_use=is_invalid_config_in_use(snapshot))
    deadline = status.get_initializing_deadline(snapshot)
    if status.has_timed_out(snapshot) or (
        deadline and snapshot.now >= deadline and not routing.count_endpoints(snapshot)
    ):
        return _plan_timeout(snapshot)
    if snapshot.can_apply_spec and (adoption_patches := clusters.plan_adoption(snapshot)):
        # Adoption reads the previous operator's status, so the status is not written until adoption succeeds.
        return ServicePlan(stages=[adoption_patches])
    if assignment := compute_next_assignment(snapshot):
        return _plan_promotion(snapshot, assignment)
    return _plan_active_service(snapshot)


def _plan_renames(snapshot: ServiceSnapshot) -> list[Action]:
    """Give alternative names to the objects that are named after the service, if their names are taken."""
    conflicts, service = list_conflicts(snapshot.failures), snapshot.service
    if not conflicts:
        return []
    generated_keys = {
        *routing.list_generated_keys(snapshot),
        (kinds.SECRET, secrets.get_service_token_secret_name(service)),
    }
    keys = [
        conflict.key
        for conflict in conflicts
        if conflict.key in generated_keys and can_rename(conflict, kinds.RAY_SERVICE, service.metadata)
    ]
    return plan_renames(kinds.RAY_SERVICE, service.metadata, keys, snapshot.failures)


def _find_record_errors(snapshot: ServiceSnapshot) -> dict[str, str]:
    errors = {}
    for managed_cluster in filter(None, (snapshot.active, snapshot.pending, *snapshot.retired)):
        try:
            clusters.decode_cluster_records(managed_cluster)
            decode_applied_config(snapshot, managed_cluster)
            get_retired_at(managed_cluster)
        except RecordError as error:
            errors[managed_cluster.name] = str(error)
    return errors


def _plan_timeout(snapshot: ServiceSnapshot) -> ServicePlan:
    """Report the initializing timeout. The cluster remains for the deletion delay, so that its logs can be read."""
    timeout_status, events = status.build_timeout_status(snapshot)
    if not status.has_timed_out(snapshot):
        return ServicePlan(status=timeout_status, events=events)
    drain, _ = _plan_retired_clusters(snapshot)
    actions = routing.delete_ingress_objects(snapshot, "the service timed out") + secrets.prune_secrets(snapshot)
    return replace(drain, stages=[[*actions, *drain.stages[0]]], status=timeout_status, events=events)


def _plan_promotion(snapshot: ServiceSnapshot, assignment: ClusterAssignment) -> ServicePlan:
    stored = snapshot.status
    changed = replace(stored, active_service_status=assignment.active, pending_service_status=assignment.pending)
    next_snapshot = replace(snapshot, service=replace(snapshot.service, status=changed))
    plan = _plan_active_service(next_snapshot)
    return replace(
        plan,
        status=status.set_last_update_time(snapshot, plan.status or changed),
        status_delay_seconds=0,
        stages=[[delete_cluster(assignment.unused, "it never received traffic")]] if assignment.unused else [],
        events=[*plan.events, assignment.cause] if assignment.cause else plan.events,
    )


def _plan_active_service(snapshot: ServiceSnapshot) -> ServicePlan:
    """Plan all actions in one stage, so that a failure on one cluster does not block the other."""
    matching_cluster = find_matching_cluster(snapshot)
    actions, blockers, poll_requests = secrets.prune_secrets(snapshot), {}, {}
    rolling_back, rolling_plan = is_rolling_back(snapshot, matching_cluster), rolling.RollingPlan([])
    if snapshot.can_apply_spec:
        rolling_plan = rolling.plan_rolling_upgrade(snapshot, matching_cluster, forward=not rolling_back)
        actions += _plan_spec_changes(snapshot, matching_cluster) + rolling_plan.actions
    actions += shared_endpoints.plan_endpoint_labels(snapshot)
    for managed_cluster in filter(None, (snapshot.active, snapshot.pending)):
        desired = compute_desired_config(snapshot, managed_cluster, matching_cluster)
        blockers[managed_cluster.name] = readiness.find_blocker(snapshot, managed_cluster, desired)
        actions += routing.plan_head_label(snapshot, managed_cluster) + (
            plan_config_update(snapshot, managed_cluster, desired) if desired else []
        )
        interval = (
            _STARTUP_POLL_SECONDS
            if blockers[managed_cluster.name]
            else _UPGRADE_POLL_SECONDS
            if snapshot.pending_name
            else _STEADY_POLL_SECONDS
        )
        poll_requests[managed_cluster.name] = ServePollRequest(
            interval=interval, proxy_port=routing.get_proxy_port(snapshot, managed_cluster)
        )
    if job := rolling_plan.job:
        poll_requests[job.cluster] = replace(poll_requests[job.cluster], drain_job=job.id)
    drain, drain_messages = _plan_retired_clusters(snapshot)
    target_name = snapshot.active_name if rolling_back else snapshot.pending_name or snapshot.active_name
    status_input = status.StatusInput(
        endpoints=routing.count_endpoints(snapshot),
        blocker=blockers[target_name]
        if target_name in blockers
        else readiness.describe_missing_cluster(snapshot, target_name),
        rolling_back=rolling_back,
        routing_error=routing.describe_service_failure(snapshot),
        progress=_describe_progress(snapshot, rolling_plan),
        upgrade_blocker=rolling_plan.blocker or _find_upgrade_shortage(snapshot),
        is_upgrade_observed=rolling_plan.is_observed,
        messages=drain_messages
        + _describe_unapplied_spec(snapshot, matching_cluster)
        + _describe_routing_errors(snapshot),
    )
    new_status, events = status.build_service_status(snapshot, status_input)
    deadlines = (time for time in _list_deadlines(snapshot) if time and time > snapshot.now)
    return ServicePlan(
        stages=[[*actions, *drain.stages[0]]],
        status=status.set_last_update_time(snapshot, new_status),
        status_delay_seconds=status.compute_status_delay(snapshot.status, new_status),
        events=events,
        requeue_at=find_earliest(drain.requeue_at, *deadlines),
        poll_requests=frozendict(poll_requests) | drain.poll_requests,
    )


def _plan_spec_changes(snapshot: ServiceSnapshot, matching_cluster: ManagedCluster | None) -> list[Action]:
    actions = routing.plan_ingress_objects(snapshot)
    needs_creation = snapshot.pending_name and snapshot.pending_name not in snapshot.clusters
    actions += [clusters.plan_create_cluster(snapshot)] if needs_creation else secrets.adopt_token(snapshot)
    if matching_cluster:
        actions += clusters.edit_in_place(snapshot, matching_cluster) or clusters.plan_metadata_update(
            snapshot, matching_cluster
        )
    # Kueue reads the autoscaled `replicas` of the active cluster only, so the first cluster's are copied to the spec.
    first_cluster = matching_cluster.cluster if matching_cluster and not snapshot.active_name else None
    service = snapshot.service
    return actions + kueue.plan_replicas_update(
        kinds.RAY_SERVICE, service.metadata, "/spec/rayClusterConfig", service.spec.ray_cluster_config, first_cluster
    )


def _plan_retired_clusters(snapshot: ServiceSnapshot) -> tuple[ServicePlan, tuple[str, ...]]:
    """Return a one-stage plan that drains the retired clusters, and a status message for each of them."""
    actions: list[Action] = []
    messages, poll_requests, requeue_at = [], {}, None
    for managed_cluster in () if snapshot.service.malformed else snapshot.retired:
        if managed_cluster.name in snapshot.record_errors:
            continue
        drain_plan = plan_drain(snapshot, managed_cluster, routed=routing.has_route_to(snapshot, managed_cluster.name))
        desired = compute_draining_config(snapshot, managed_cluster)
        actions += drain_plan.actions or (plan_config_update(snapshot, managed_cluster, desired) if desired else [])
        poll_requests[managed_cluster.name] = ServePollRequest(
            interval=_UPGRADE_POLL_SECONDS, drain_job=drain_plan.drain_job
        )
        requeue_at = find_earliest(requeue_at, drain_plan.requeue_at)
        messages.append(drain_plan.message)
    plan = ServicePlan(stages=[actions], requeue_at=requeue_at, poll_requests=frozendict(poll_requests))
    return plan, tuple(messages)


def _describe_unapplied_spec(snapshot: ServiceSnapshot, matching_cluster: ManagedCluster | None) -> tuple[str, ...]:
    if matching_cluster is None or clusters.matches_spec(snapshot, matching_cluster):
        return ()
    return ("It does not have the latest rayClusterConfig, and will not until upgradeStrategy.type is NewCluster",)


def _describe_routing_errors(snapshot: ServiceSnapshot) -> tuple[str, ...]:
    """Describe Service and Gateway errors, which `Ready` does not report because it only counts endpoints."""
    if cause := routing.describe_service_failure(snapshot):
        return (f"A Service cannot be written: {cause}",)
    return (cause,) if snapshot.upgrade_options and (cause := gateway.describe_blocker(snapshot)) else ()


def _find_upgrade_shortage(snapshot: ServiceSnapshot) -> Cause | None:
    """Report a default upgrade whose second cluster has no capacity."""
    pending = snapshot.pending
    if not (pending and snapshot.active) or snapshot.upgrade_options or snapshot.rolling_limits:
        return None
    if not (shortage := describe_shortage(pending, snapshot.now)):
        return None
    message = (
        "There is no capacity for a second cluster. To upgrade in steps within the capacity of the first, "
        "create a RayPolicy with `serviceUpgrade: {maxSurge: 0, maxUnavailable: 25%}`. "
        f"On {pending.name}: {shortage}"
    )
    return Cause("InsufficientCapacity", message, warning=True)


def _describe_progress(snapshot: ServiceSnapshot, rolling_plan: rolling.RollingPlan) -> str:
    pending = snapshot.status.pending_service_status
    if snapshot.rolling_limits and snapshot.pending:
        shares = (
            f"{snapshot.active_name} has {snapshot.get_capacity(snapshot.active_name)}% of the capacity, and "
            f"{snapshot.pending_name} has {pending.target_capacity or 0}% of it and "
            f"{pending.traffic_routed_percent or 0}% of the traffic"
        )
        return ". ".join(filter(None, (shares, rolling_plan.message)))
    if not snapshot.upgrade_options or not snapshot.active or not snapshot.pending:
        return ""
    share = f"{pending.ray_cluster_name} has {pending.traffic_routed_percent or 0}% of the traffic"
    return ". ".join(filter(None, (share, gateway.describe_blocker(snapshot))))


def _list_deadlines(snapshot: ServiceSnapshot) -> list[float | None]:
    pending, upgrade_options = snapshot.pending, snapshot.upgrade_options
    record, limits = snapshot.rolling_record, snapshot.rolling_limits
    return [
        *(list_shortage_deadlines(pending) if pending and snapshot.active else ()),
        get_preparation_deadline(pending) if pending and limits else None,
        record.started_at + limits.progress_deadline_seconds if record and limits else None,
        status.get_initializing_deadline(snapshot),
        get_hold_deadline(snapshot),
        pending.cluster.metadata.created_at + readiness.LOAD_UNKNOWN_TIMEOUT_SECONDS if pending else None,
        get_next_migration_time(snapshot, upgrade_options) if pending and upgrade_options else None,
    ]
