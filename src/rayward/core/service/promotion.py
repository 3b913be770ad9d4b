"""Assigns the active and pending clusters and the traffic split between them.

    no cluster --name--> pending --ready--> active --spec changed--> active + pending --ready--> active + retired
                                                                       '--spec changed again--> active

The status stores the assignment. A reconcile that changes it does nothing else; other writes follow the stored status.
"""

from typing import NamedTuple

from msgspec.structs import replace

from rayward.api.meta import to_timestamp
from rayward.api.service import ClusterUpgradeOptions, ServeClusterStatus
from rayward.core.plan import Cause
from rayward.core.service import applied_config, gateway, rolling, routing
from rayward.core.service.adoption import find_unassigned_cluster
from rayward.core.service.desired_config import compute_desired_config, find_matching_cluster
from rayward.core.service.readiness import find_blocker, has_failed
from rayward.core.service.snapshot import ManagedCluster, ServiceSnapshot
from rayward.core.service.traffic_split import (
    TrafficState,
    advance_split,
    compute_incremental_goal,
)

NO_CLUSTER = ServeClusterStatus()


class ClusterAssignment(NamedTuple):
    active: ServeClusterStatus
    pending: ServeClusterStatus
    cause: Cause | None = None
    unused: ManagedCluster | None = None
    """An abandoned cluster that never received traffic, and is deleted without a drain."""


def compute_next_assignment(snapshot: ServiceSnapshot) -> ClusterAssignment | None:
    """Return the next assignment, or `None` if the stored one is unchanged."""
    stored = ClusterAssignment(snapshot.status.active_service_status, snapshot.status.pending_service_status)
    assignment = _assign_after_cluster_loss(snapshot, stored) or (
        _assign_from_spec(snapshot, stored) if snapshot.can_apply_spec else None
    )
    return assignment if assignment and assignment[:2] != stored[:2] else None


def get_next_migration_time(snapshot: ServiceSnapshot, upgrade_options: ClusterUpgradeOptions) -> float:
    cluster_statuses = (snapshot.status.active_service_status, snapshot.status.pending_service_status)
    last_migration_time = snapshot.status.pending_service_status.last_traffic_migrated_time
    times = [
        cluster_status.last_traffic_migrated_time.timestamp()
        for cluster_status in cluster_statuses
        if cluster_status.last_traffic_migrated_time
    ]
    return max(times) + upgrade_options.interval_seconds if last_migration_time else 0.0


def is_rolling_back(snapshot: ServiceSnapshot, matching_cluster: ManagedCluster | None) -> bool:
    """Detect a rollback. If neither cluster matches the spec, traffic moves to the active one if it is healthy."""
    active, pending = snapshot.active, snapshot.pending
    record = snapshot.rolling_record
    if not (active and pending and (snapshot.upgrade_options or record) and snapshot.can_apply_spec):
        return False
    if record and record.failure:
        return True
    if matching_cluster is pending:
        return False
    if record and not snapshot.has_pending_served:
        return True
    is_unhealthy = not active.serving or has_failed(active)
    return matching_cluster is active or not (is_unhealthy and pending.serving and not has_failed(pending))


def _assign_after_cluster_loss(snapshot: ServiceSnapshot, stored: ClusterAssignment) -> ClusterAssignment | None:
    pending = snapshot.pending
    if pending and snapshot.active_name and routing.get_selected_cluster(snapshot) == pending.name:
        # KubeRay updates the Service selector before the status, and may have stopped between the two writes.
        return _promote_pending(snapshot, stored)
    if snapshot.active_name and not snapshot.active:
        cause = Cause("LostRayCluster", f"The active RayCluster {snapshot.active_name} was deleted", warning=True)
        if pending and stored.pending.traffic_routed_percent:
            return _promote_pending(snapshot, stored)._replace(cause=cause)
        return ClusterAssignment(NO_CLUSTER, _reset_traffic_split(snapshot, stored.pending, traffic=None), cause)
    if snapshot.pending_name in snapshot.clusters and not pending:
        return ClusterAssignment(_reset_traffic_split(snapshot, stored.active), NO_CLUSTER)
    return None


def _assign_from_spec(snapshot: ServiceSnapshot, stored: ClusterAssignment) -> ClusterAssignment | None:
    active, pending, matching_cluster = snapshot.active, snapshot.pending, find_matching_cluster(snapshot)
    if not snapshot.pending_name:
        return ClusterAssignment(
            _reset_traffic_split(snapshot, stored.active),
            NO_CLUSTER if matching_cluster else _build_pending_status(snapshot),
        )
    if not pending and matching_cluster:
        return ClusterAssignment(_reset_traffic_split(snapshot, stored.active), NO_CLUSTER)
    had_traffic = snapshot.has_pending_served
    has_steps = active and (snapshot.upgrade_options or snapshot.rolling_limits)
    has_started = had_traffic if snapshot.upgrade_options else snapshot.rolling_record is not None
    if has_steps and (has_started or not pending or matching_cluster is pending):
        return _advance_upgrade(snapshot, stored, matching_cluster)
    if pending and matching_cluster is not pending:
        cause = Cause("AbandonedUpgrade", f"The spec no longer describes the pending RayCluster {pending.name}")
        return ClusterAssignment(
            _reset_traffic_split(snapshot, stored.active), NO_CLUSTER, cause, None if had_traffic else pending
        )
    unsplit = ClusterAssignment(
        _reset_traffic_split(snapshot, stored.active), _reset_traffic_split(snapshot, stored.pending, traffic=None)
    )
    if (
        unsplit == stored
        and pending
        and not find_blocker(snapshot, pending, compute_desired_config(snapshot, pending, matching_cluster))
    ):
        return _promote_pending(snapshot, stored)
    return unsplit


def _build_pending_status(snapshot: ServiceSnapshot) -> ServeClusterStatus:
    name = f"{snapshot.service.metadata.name}-{snapshot.random_source.derive_suffix('cluster')}"
    if not snapshot.active and (adopted := find_unassigned_cluster(snapshot)):
        name = adopted.name
    if snapshot.active and snapshot.upgrade_options:
        surge = snapshot.upgrade_options.max_surge_percent
        return ServeClusterStatus(ray_cluster_name=name, target_capacity=surge, traffic_routed_percent=0)
    if snapshot.rolling_limits:
        return ServeClusterStatus(ray_cluster_name=name, target_capacity=0, traffic_routed_percent=0)
    return _reset_traffic_split(snapshot, ServeClusterStatus(ray_cluster_name=name), traffic=None)


def _reset_traffic_split(
    snapshot: ServiceSnapshot, cluster_status: ServeClusterStatus, traffic: int | None = 100
) -> ServeClusterStatus:
    """Reset `cluster_status` to full capacity and `traffic` percent. Only the incremental strategy reports these."""
    if not cluster_status.ray_cluster_name:
        return NO_CLUSTER
    if snapshot.upgrade_options:
        return replace(cluster_status, target_capacity=100, traffic_routed_percent=traffic)
    return replace(cluster_status, target_capacity=None, traffic_routed_percent=None)


def _promote_pending(snapshot: ServiceSnapshot, stored: ClusterAssignment) -> ClusterAssignment:
    previous = f" in place of {snapshot.active_name}" if snapshot.active_name else ""
    cause = Cause("PromotedRayCluster", f"RayCluster {snapshot.pending_name} now serves{previous}")
    return ClusterAssignment(_reset_traffic_split(snapshot, stored.pending), NO_CLUSTER, cause)


def _advance_upgrade(
    snapshot: ServiceSnapshot, stored: ClusterAssignment, matching_cluster: ManagedCluster | None
) -> ClusterAssignment:
    """Take the next step of an incremental or rolling upgrade, or end it."""
    forward = not is_rolling_back(snapshot, matching_cluster)
    split, record, has_served = rolling.get_split(snapshot, forward=forward), snapshot.rolling_record, True
    if upgrade_options := snapshot.upgrade_options:
        source, target = (snapshot.active, snapshot.pending) if forward else (snapshot.pending, snapshot.active)
        if forward and not split.migrated_percent:  # The upgrade may have started under a different strategy.
            max_capacity = upgrade_options.max_surge_percent if source and source.serving else 100
            split = split._replace(target_capacity=min(split.target_capacity, max_capacity))
        traffic_state = _build_traffic_state(snapshot, upgrade_options, source, target, matching_cluster)
        goal = compute_incremental_goal(split, traffic_state, upgrade_options)
    elif record:
        step = rolling.observe_step(snapshot, record, matching_cluster, forward=forward)
        # Before an outage, traffic leaves the active cluster although the pending one cannot serve yet.
        goal, has_served = step.goal, snapshot.has_pending_served or (forward and step.target_ready_steps > 0)
    else:  # Before its first step, a rolling upgrade takes back what another strategy gave the pending cluster.
        return ClusterAssignment(
            replace(stored.active, target_capacity=100, traffic_routed_percent=100),
            replace(stored.pending, target_capacity=0, traffic_routed_percent=0, last_traffic_migrated_time=None),
        )
    if goal.is_complete and forward:
        return _promote_pending(snapshot, stored)
    # After a failed first step the pending cluster remains, so that it is not created again and its logs can be read.
    if goal.is_complete and matching_cluster is not snapshot.pending:
        cause = Cause("RolledBack", f"All traffic is back on RayCluster {snapshot.active_name}")
        return ClusterAssignment(_reset_traffic_split(snapshot, stored.active), NO_CLUSTER, cause)
    next_split = advance_split(split, goal)
    old, new = stored[:2] if forward else (stored.pending, stored.active)
    old = replace(
        old, target_capacity=next_split.source_capacity, traffic_routed_percent=100 - next_split.migrated_percent
    )
    new = replace(new, target_capacity=next_split.target_capacity, traffic_routed_percent=next_split.migrated_percent)
    is_first_traffic = record is not None and next_split.migrated_percent > 0 and not snapshot.has_pending_served
    if has_served and (next_split.migrated_percent != split.migrated_percent or is_first_traffic):
        old, new = (
            replace(cluster_status, last_traffic_migrated_time=to_timestamp(snapshot.now))
            for cluster_status in (old, new)
        )
    return ClusterAssignment(old, new) if forward else ClusterAssignment(new, old)


def _build_traffic_state(
    snapshot: ServiceSnapshot,
    upgrade_options: ClusterUpgradeOptions,
    source: ManagedCluster | None,
    target: ManagedCluster | None,
    matching_cluster: ManagedCluster | None,
) -> TrafficState:
    source_config = source and compute_desired_config(snapshot, source, matching_cluster)
    return TrafficState(
        source_serving=bool(source and source.serving),
        source_resized=not source
        or not source_config
        or applied_config.is_config_applied(snapshot, source, source_config),
        target_serving=bool(target and target.serving),
        target_ready=bool(
            target and not find_blocker(snapshot, target, compute_desired_config(snapshot, target, matching_cluster))
        ),
        can_migrate=not gateway.describe_blocker(snapshot)
        and snapshot.now >= get_next_migration_time(snapshot, upgrade_options),
    )
