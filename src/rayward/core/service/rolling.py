"""Observes a rolling upgrade, and plans its writes. `promotion` stores its steps in the status."""

import math
from typing import NamedTuple

from msgspec.structs import replace

from rayward.api import well_known
from rayward.api.policy import ServiceUpgrade
from rayward.core.formatting import format_count, truncate_text
from rayward.core.plan import Action, Cause
from rayward.core.ray.serve import StartDrainJob, scale_replicas
from rayward.core.service import applied_config, clusters, rolling_start, routing
from rayward.core.service.capacity_shortage import describe_shortage
from rayward.core.service.cluster_drain import build_drain_backoff_key, delete_cluster
from rayward.core.service.desired_config import compute_desired_config
from rayward.core.service.readiness import find_blocker, has_failed
from rayward.core.service.rolling_record import ROLLING_UPGRADE, RollingRecord
from rayward.core.service.rolling_steps import (
    ClusterCapacity,
    compute_rolling_split,
    compute_step_cost,
    convert_to_steps,
    resolve_fraction,
)
from rayward.core.service.snapshot import ManagedCluster, ServiceSnapshot
from rayward.core.service.traffic_split import StepGoal, TrafficSplit

_MAX_JOB_SUBMISSIONS = 3
_MAX_FAILURE_LENGTH = 1000


class RollingStep(NamedTuple):
    goal: StepGoal
    target_ready_steps: int = 0
    message: str = ""
    """What the step waits for, unless that is the target's replicas."""
    blocker: Cause | None = None
    """Set if the limits allow no further step."""
    job: StartDrainJob | None = None
    """The job that moves the source's connections before its capacity is lowered."""
    is_observed: bool = True


class RollingPlan(NamedTuple):
    actions: list[Action]
    message: str = ""
    blocker: Cause | None = None
    job: StartDrainJob | None = None
    is_observed: bool = True
    """False while Serve's state is unknown. The stored blocker then still applies."""


def get_split(snapshot: ServiceSnapshot, *, forward: bool) -> TrafficSplit:
    """Return the stored split, with the pending cluster as the target if `forward`."""
    active, pending = (snapshot.get_capacity(name) for name in (snapshot.active_name, snapshot.pending_name))
    traffic = snapshot.status.pending_service_status.traffic_routed_percent or 0
    return TrafficSplit(traffic, active, pending) if forward else TrafficSplit(100 - traffic, pending, active)


def observe_step(
    snapshot: ServiceSnapshot, record: RollingRecord, matching_cluster: ManagedCluster | None, *, forward: bool
) -> RollingStep:
    assert snapshot.active and snapshot.pending
    source, target = (snapshot.active, snapshot.pending) if forward else (snapshot.pending, snapshot.active)
    split, step_count = get_split(snapshot, forward=forward), record.step_count
    if _is_state_unknown(source) or _is_state_unknown(target):
        return RollingStep(StepGoal(split), is_observed=False)
    source_capacity, target_capacity = (_observe_capacity(snapshot, entry, step_count) for entry in (source, target))
    desired = compute_rolling_split(
        split, source_capacity, target_capacity, snapshot.rolling_limits or record.limits, step_count
    )
    source_config = compute_desired_config(snapshot, source, matching_cluster)
    is_applied = (
        source.applications is None
        or source_config is None
        or applied_config.is_config_applied(snapshot, source, source_config)
    )
    is_routed = routing.is_split_applied(snapshot)
    job = None
    if desired.source_capacity < split.source_capacity and is_routed and not source_capacity.is_down:
        job = _build_pending_job(snapshot, source, record, split)
    retained = _describe_retained_capacity(snapshot, source, record) if is_applied else ""
    if desired == split and split.migrated_percent == split.target_capacity == 100:
        target_blocker = find_blocker(snapshot, target, compute_desired_config(snapshot, target, matching_cluster))
        # A rollback does not wait for a broken active cluster, which the next upgrade may replace.
        is_broken = has_failed(target) or (matching_cluster is None and target_capacity.is_down)
        if not target_blocker or (is_broken and not (forward or split.source_capacity)):
            return RollingStep(StepGoal(split, is_complete=True), target_capacity.ready_steps)
    is_target_ready = target_capacity.ready_steps == convert_to_steps(split.target_capacity, step_count)
    is_blocked = desired == split and is_target_ready and split.target_capacity < 100
    source_steps = convert_to_steps(split.source_capacity, step_count)
    return RollingStep(
        StepGoal(
            desired, traffic_settled=is_applied and is_routed and not job, source_released=is_applied and not retained
        ),
        target_capacity.ready_steps,
        f"Moving the connections of {source.name}" if job else retained,
        _describe_large_step(source_capacity, target_capacity, source_steps, step_count) if is_blocked else None,
        job,
    )


def plan_rolling_upgrade(
    snapshot: ServiceSnapshot, matching_cluster: ManagedCluster | None, *, forward: bool
) -> RollingPlan:
    """Plan the record, both clusters' group sizes and the job. Without a rolling upgrade, remove the annotations."""
    active, pending, limits, record = (
        snapshot.active,
        snapshot.pending,
        snapshot.rolling_limits,
        snapshot.rolling_record,
    )
    plan = RollingPlan([])
    if active and pending and limits:
        if record:
            record, plan = _plan_steps(snapshot, pending, record, limits, matching_cluster, forward=forward)
        elif matching_cluster is pending:
            record, plan = _plan_start(snapshot, active, pending, limits)
    patches = []
    for managed_cluster in filter(None, (active, pending)):
        stored_record = record if limits and managed_cluster is pending else None
        values = {
            ROLLING_UPGRADE: stored_record,
            well_known.UPGRADE_SIZES: _compute_group_sizes(snapshot, managed_cluster),
        }
        patches += clusters.plan_upgrade_annotations(managed_cluster, values)
    return plan._replace(actions=patches + plan.actions)


def _plan_start(
    snapshot: ServiceSnapshot, active: ManagedCluster, pending: ManagedCluster, limits: ServiceUpgrade
) -> tuple[RollingRecord | None, RollingPlan]:
    if _is_state_unknown(active):
        return None, RollingPlan([], is_observed=False)
    record = rolling_start.build_rolling_record(snapshot, active, limits)
    step_count = record.step_count
    # A cluster that an earlier upgrade replaced is about to release its head's capacity.
    lacks_head = not (pending.head and pending.head.node) and snapshot.clusters.keys() == {active.name, pending.name}
    if lacks_head and (shortage := describe_shortage(pending, snapshot.now)):
        if resolve_fraction(limits.max_unavailable, step_count) >= 1:
            cause = f"there is no capacity for the head of {pending.name}, and serviceUpgrade allows an outage"
            return None, RollingPlan([delete_cluster(active, cause)])
        message = (
            f"There is no capacity for the head of {pending.name}: {shortage}. Provide it, or set "
            "serviceUpgrade.maxUnavailable to 100% to replace the cluster with an outage"
        )
        return None, RollingPlan([], blocker=Cause("InsufficientCapacity", message, warning=True))
    sizes = {(name, key): count for name, counts in record.replicas.items() for key, count in counts.items()}
    observed = _observe_capacity(snapshot, active, step_count)
    # Replicas that are still starting would be missing from the step count.
    if observed.ready_steps < step_count and not observed.is_down and rolling_start.is_preparing(snapshot, pending):
        return None, RollingPlan([], f"Waiting for the replicas of {active.name}")
    source = ClusterCapacity(sizes, step_count, observed.is_down)
    target, split = ClusterCapacity({}, 0), TrafficSplit(0, 100, 0)
    if compute_rolling_split(split, source, target, limits, step_count) == split:
        return None, RollingPlan([], blocker=_describe_large_step(source, target, step_count, step_count))
    return record if rolling_start.is_pending_prepared(snapshot, pending) else None, RollingPlan([])


def _plan_steps(
    snapshot: ServiceSnapshot,
    pending: ManagedCluster,
    record: RollingRecord,
    limits: ServiceUpgrade,
    matching_cluster: ManagedCluster | None,
    *,
    forward: bool,
) -> tuple[RollingRecord | None, RollingPlan]:
    step, generation = (
        observe_step(snapshot, record, matching_cluster, forward=forward),
        snapshot.service.metadata.generation,
    )
    source = snapshot.active if forward else pending
    running_job = source and source.serve_state and source.serve_state.drain_job
    is_job_absent = step.job and running_job and (running_job.id, running_job.state) == (step.job.id, "absent")
    plan = RollingPlan(
        [step.job] if step.job and is_job_absent else [], step.message, step.blocker, step.job, step.is_observed
    )
    if record.failure:
        is_restored = snapshot.get_capacity(snapshot.active_name) == 100 and not snapshot.get_capacity(pending.name)
        if (
            is_restored
            and matching_cluster is pending
            and (generation, limits) != (record.failed_generation, record.limits)
        ):
            return None, plan  # An edit of the service or of the policy retries the upgrade.
        message = (
            f"The first step of {pending.name} did not become healthy, so {snapshot.active_name} gets its capacity "
            f"back. {record.failure.rstrip('.')}. Edit the RayService or its serviceUpgrade to try again"
        )
        is_reverted = record.reverted or (is_restored and step.target_ready_steps == record.step_count)
        blocker = Cause("FirstStepFailed", message, warning=True)
        return replace(record, reverted=is_reverted), plan._replace(blocker=blocker)
    is_first_step = forward and step.is_observed and not (snapshot.has_pending_served or step.target_ready_steps)
    if is_first_step and (
        failure := rolling_start.describe_first_step_failure(snapshot, pending, record, limits, step.message)
    ):
        failure = truncate_text(failure, _MAX_FAILURE_LENGTH)
        return replace(record, failure=failure, failed_generation=generation, limits=limits), plan
    return record, plan


def _has_endpoint(managed_cluster: ManagedCluster) -> bool:
    return managed_cluster.serving if managed_cluster.has_proxies else managed_cluster.head_started


def _is_state_unknown(managed_cluster: ManagedCluster) -> bool:
    """Return whether the cluster may have replicas that cannot be counted, as after each request to Serve."""
    if managed_cluster.head_started and managed_cluster.serve_state is None:
        return True
    return managed_cluster.applications is None and _has_endpoint(managed_cluster)


def _observe_capacity(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster, step_count: int) -> ClusterCapacity:
    applications = managed_cluster.applications or {}
    deployments = {
        (name, key): deployment
        for name, application in applications.items()
        for key, deployment in application.deployments.items()
        if application.status != "DELETING"
    }
    sizes = {key: deployment.min_replicas for key, deployment in deployments.items()}
    has_replicas = any(deployment.running for deployment in deployments.values()) or not any(sizes.values())
    if not (deployments and has_replicas):
        return ClusterCapacity(sizes, 0, is_down=True)
    if not (_has_endpoint(managed_cluster) and all(application.deployments for application in applications.values())):
        return ClusterCapacity(sizes, 0)
    recorded = applied_config.decode_applied_config(snapshot, managed_cluster)
    step_percent = applied_config.get_user_capacity(recorded.config if recorded else {}) / step_count
    ready_steps = next(
        steps
        for steps in range(convert_to_steps(snapshot.get_capacity(managed_cluster.name), step_count), -1, -1)
        if all(
            entry.running >= scale_replicas(entry.min_replicas, steps * step_percent) for entry in deployments.values()
        )
    )
    return ClusterCapacity(sizes, ready_steps)


def _compute_group_sizes(snapshot: ServiceSnapshot, managed_cluster: ManagedCluster) -> dict[str, int] | None:
    """Compute the worker replicas of each group at the cluster's capacity, or None if its spec applies."""
    spec, record = managed_cluster.cluster.spec, snapshot.rolling_record
    if not (snapshot.is_rolling and record):
        is_waiting = snapshot.rolling_limits and managed_cluster is snapshot.pending
        return clusters.build_empty_sizes(spec) if is_waiting else None
    capacity = snapshot.get_serve_capacity(managed_cluster.name)
    sizes = {}
    for group in spec.worker_group_specs:
        full_size = record.workers.get(group.group_name, 0) if spec.enable_in_tree_autoscaling else group.replicas
        sizes[group.group_name] = scale_replicas(min(max(full_size, group.min_replicas), group.max_replicas), capacity)
    return sizes


def _describe_retained_capacity(snapshot: ServiceSnapshot, source: ManagedCluster, record: RollingRecord) -> str:
    """Describe the replicas or workers that `source` has beyond its capacity, or return an empty string."""
    if snapshot.get_capacity(source.name) == 100:
        return ""
    applications = (source.applications or {}).values()
    if stopping := sum(entry.stopping for application in applications for entry in application.deployments.values()):
        return f"Waiting for {format_count(stopping, 'replica')} of {source.name} to stop"
    for name, size in (_compute_group_sizes(snapshot, source) or {}).items():
        surplus = rolling_start.count_worker_replicas([pod for pod in source.pods if pod.group == name]) - size
        # Other groups may have to keep a worker, since Serve keeps a replica of every deployment.
        if surplus > 0 and (name in record.released_groups or (not size and not snapshot.get_capacity(source.name))):
            return f"Waiting for {source.name} to release {format_count(surplus, 'worker replica')} of group {name}"
    return ""


def _build_pending_job(
    snapshot: ServiceSnapshot, source: ManagedCluster, record: RollingRecord, split: TrafficSplit
) -> StartDrainJob | None:
    """Return the job that has to end before `source` loses capacity. A job that fails does not stop the upgrade."""
    migrated_at = snapshot.status.pending_service_status.last_traffic_migrated_time
    since = int(migrated_at.timestamp()) if migrated_at else record.started_at
    job_id = f"rayward-move-{since}-{split.source_capacity}-{split.migrated_percent}"
    backoff_key, job = build_drain_backoff_key(source.name), source.serve_state and source.serve_state.drain_job
    has_ended = job and job.id == job_id and job.state in ("done", "failed")
    is_rejected = backoff_key in snapshot.failures and snapshot.failures[backoff_key].count >= _MAX_JOB_SUBMISSIONS
    if has_ended or is_rejected or not (snapshot.drain_seconds and source.has_proxies):
        return None
    return StartDrainJob(
        cluster=source.name,
        id=job_id,
        # Without traffic the source can finish all its requests. With traffic, only its connections can move.
        move_timeout=snapshot.drain_seconds if split.migrated_percent == 100 else 0,
        cause=Cause("MovingConnections", f"Started Ray job {job_id} to move the connections of {source.name}"),
        backoff_key=backoff_key,
        on_failure="FailedToDrainRayCluster",
    )


def _describe_large_step(source: ClusterCapacity, target: ClusterCapacity, source_steps: int, step_count: int) -> Cause:
    percent = math.ceil(100 * compute_step_cost(source, target, source_steps - 1, step_count))
    outage = ", which replaces the cluster with an outage" * (percent == 100)
    message = (
        f"The next step would make {percent}% of the capacity unavailable. In the RayPolicy's serviceUpgrade, raise "
        f"maxSurge, or raise maxUnavailable to {percent}%{outage}"
    )
    return Cause("StepTooLarge", message, warning=True)
