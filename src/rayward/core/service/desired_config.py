"""Computes the Serve config that each cluster of a RayService should run."""

from rayward.api.meta import Manifest
from rayward.api.ray_version import is_ray_version_at_least
from rayward.core import conditions
from rayward.core.service import applied_config
from rayward.core.service.applied_config import AppliedServeConfig, ReplicaCounts
from rayward.core.service.clusters import matches_spec
from rayward.core.service.prescaling import (
    apply_min_replicas,
    count_running_replicas,
    pin_replicas,
    restore_suspended_autoscaling,
)
from rayward.core.service.snapshot import ManagedCluster, ServiceSnapshot

# Serve's default look-back period. Until it has elapsed, Serve's average underestimates the load.
HOLD_SECONDS = 30
# From this version on, an option that a config omits returns to its value in the code.
_RESETS_OVERRIDES = (2, 61)


def find_matching_cluster(snapshot: ServiceSnapshot) -> ManagedCluster | None:
    """Return the cluster to which spec changes apply. A cluster that is being replaced keeps its current config."""
    active, pending = snapshot.active, snapshot.pending
    if not snapshot.can_apply_spec:
        return None
    if active and matches_spec(snapshot, active):
        return active
    if pending and matches_spec(snapshot, pending):
        return pending
    return None if snapshot.creates_new_clusters else active


def get_hold_deadline(snapshot: ServiceSnapshot) -> float:
    """Return the time at which the promoted cluster's raised `min_replicas` values are restored."""
    upgrade = conditions.find_condition(snapshot.status.conditions, "UpgradeInProgress")
    return upgrade.last_transition_time.timestamp() + HOLD_SECONDS if upgrade else 0.0


def compute_desired_config(
    snapshot: ServiceSnapshot, managed_cluster: ManagedCluster, matching_cluster: ManagedCluster | None
) -> AppliedServeConfig | None:
    """Return the config for `managed_cluster`, or `None` to leave its current config unchanged."""
    if managed_cluster.name in snapshot.record_errors:
        return None
    recorded = applied_config.decode_applied_config(snapshot, managed_cluster)
    if not snapshot.can_apply_spec:
        return recorded
    is_pending = managed_cluster.name == snapshot.pending_name
    cluster_status = snapshot.status.pending_service_status if is_pending else snapshot.status.active_service_status
    capacity = snapshot.get_serve_capacity(managed_cluster.name)
    config = (
        snapshot.serve_config
        if managed_cluster is matching_cluster
        else _get_existing_config(snapshot, managed_cluster, recorded, capacity)
    )
    config = _find_fallback_config(snapshot, managed_cluster, recorded) or config
    if config is None:
        return None
    applications = managed_cluster.applications or {}
    if snapshot.is_rolling and (record := snapshot.rolling_record):
        # Without replicas, the pending cluster takes an override at no cost. It needs one to hold them after promotion.
        desired = apply_min_replicas(
            config, capacity, record.replicas, recorded, applications, prescaling=is_pending and not capacity
        )
        return pin_replicas(desired, record.replicas, recorded, {} if is_pending else applications)
    if (
        recorded
        and recorded.suspended_autoscaling
        and not is_ray_version_at_least(managed_cluster.cluster.spec, _RESETS_OVERRIDES)
    ):
        recorded = restore_suspended_autoscaling(recorded)
    min_replicas = recorded.min_replicas if recorded else {}
    prescaling = is_pending and managed_cluster is matching_cluster and not cluster_status.traffic_routed_percent
    demand = (
        _get_active_replica_counts(snapshot, config, min_replicas)
        if prescaling
        else min_replicas
        if is_pending
        else _get_retained_minimums(snapshot, managed_cluster, min_replicas)
    )
    return apply_min_replicas(config, capacity, demand, recorded, applications, prescaling=prescaling)


def compute_draining_config(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster) -> AppliedServeConfig | None:
    """Hold the replica counts of `managed_cluster`, since a scale-down would stop replicas with long requests."""
    recorded = applied_config.decode_applied_config(snapshot, managed_cluster)
    if not recorded or not managed_cluster.applications:
        return None
    if recorded.pinned_replicas:
        return recorded
    demand = recorded.min_replicas or count_running_replicas(managed_cluster.applications, recorded.config)
    return apply_min_replicas(
        recorded.config, recorded.target_capacity, demand, recorded, managed_cluster.applications, prescaling=False
    )


def _find_fallback_config(
    snapshot: ServiceSnapshot, managed_cluster: ManagedCluster, recorded: AppliedServeConfig | None
) -> Manifest | None:
    """Return the previous config if a new head rejects the current one. Retries alternate, in case it rejects both."""
    previous_config = recorded.last_applied_config if recorded else None
    if not (previous_config and previous_config.get("applications") and managed_cluster.applications == {}):
        return None
    rejected = applied_config.was_rejected(snapshot, managed_cluster)
    return (
        previous_config
        if rejected and snapshot.failures[applied_config.build_serve_backoff_key(managed_cluster.name)].count % 2
        else None
    )


def _get_active_replica_counts(snapshot: ServiceSnapshot, config: Manifest, last_known: ReplicaCounts) -> ReplicaCounts:
    active = snapshot.active
    if not active or not active.serving:
        return {}
    return last_known if active.applications is None else count_running_replicas(active.applications, config)


def _get_retained_minimums(
    snapshot: ServiceSnapshot, active: ManagedCluster, min_replicas: ReplicaCounts
) -> ReplicaCounts:
    """Return the minimums for `active`. In a rollback these are the pending cluster's, whose load returns to it."""
    if not snapshot.pending_name:
        return min_replicas if snapshot.now < get_hold_deadline(snapshot) else {}
    pending_config = (
        snapshot.pending
        and matches_spec(snapshot, active)
        and applied_config.decode_applied_config(snapshot, snapshot.pending)
    )
    return pending_config.min_replicas if pending_config else {}


def _get_existing_config(
    snapshot: ServiceSnapshot, managed_cluster: ManagedCluster, recorded: AppliedServeConfig | None, capacity: float
) -> Manifest | None:
    """Return the `recorded` config, or the one Serve reports if KubeRay sent it or Serve rejected `recorded`."""
    if (
        not managed_cluster.serve_state
        or not managed_cluster.applications
        or (recorded and not applied_config.was_rejected(snapshot, managed_cluster))
    ):
        return recorded.config if recorded else None
    if not recorded and managed_cluster.serve_state.target_capacity == capacity:
        return None
    base = recorded.config if recorded else snapshot.serve_config
    return {
        **base,
        "applications": [
            application.config
            for application in managed_cluster.applications.values()
            if application.status != "DELETING"
        ],
    }
