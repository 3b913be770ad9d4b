"""Stage 2: compute each group's desired size."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.scaling_status import GroupBackoff
from rayward.core import kueue
from rayward.core.packing.types import PackingResult
from rayward.core.ray.state import ClusterResourceState
from rayward.core.records import RecordError
from rayward.core.scaling.disruption import compute_surge, find_rollout
from rayward.core.scaling.fallback import annotate_fallback_launch, list_returnable_replicas
from rayward.core.scaling.group_backoff import find_stalled_replicas, plan_backoff, prune_backoffs
from rayward.core.scaling.idle import plan_cancellation, plan_idle_timeouts, plan_retention
from rayward.core.scaling.idle_timeout import observe_demand
from rayward.core.scaling.inputs import ScalingInput, WorkerGroup
from rayward.core.scaling.limits import limit_job_size
from rayward.core.scaling.provisioning import add_demand_replicas, pack_for_status, plan_provisioning
from rayward.core.scaling.quota_release import plan_idle_release
from rayward.core.scaling.replicas_sync import (
    ReplicasRecord,
    decode_replicas_records,
    get_recorded_size,
    get_replicas_record,
    get_requested_replicas,
    plan_replicas_sync,
)
from rayward.core.scaling.results import NO_EFFECTS, Effect, Effects, Selection, Target, merge_effects
from rayward.core.scaling.shapes import infer_shape
from rayward.core.scaling.trials import plan_trials
from rayward.core.timers import check_deadline, check_timer
lazy from rayward.core.scaling.pod_sizing import EnlargedLaunch, apply_enlarged_launch, plan_pod_sizes
lazy from rayward.core.scaling.preferred_return import plan_returns

_FIRST_POLL_TIMEOUT_SECONDS = 5


class Sizing(Struct, frozen=True, kw_only=True):
    targets: tuple[Target, ...]
    """One target per group, in the order of `ScalingInput.groups`."""
    backoffs: frozendict[str, GroupBackoff]
    packing: PackingResult | None = None
    """The packing of Ray's demand, or None if the demand is unknown."""
    effects: Effects = NO_EFFECTS


def compute_targets(inputs: ScalingInput, selections: Sequence[Selection]) -> Sizing:
    """Compute a target for each of `inputs.groups`, whose `selections` are in the same order."""
    targets = tuple(
        Target(group=group, selection=selection, replicas=_get_desired_replicas(inputs, group))
        for group, selection in zip(inputs.groups, selections, strict=True)
    )
    if inputs.mode == "BuiltIn":
        return _compute_autoscaled_targets(inputs, [infer_shape(inputs, target) for target in targets])
    if inputs.mode == "Sidecar" and inputs.ray_state is not None:
        packing, effects = pack_for_status(inputs, inputs.ray_state, targets)
        return Sizing(targets=targets, backoffs=inputs.backoffs, packing=packing, effects=effects)
    cluster = inputs.cluster
    patches = kueue.plan_replicas_update(kinds.RAY_CLUSTER, cluster.metadata, "/spec", cluster.spec)
    return Sizing(targets=targets, backoffs=inputs.backoffs, effects=merge_effects(patches))


def _get_desired_replicas(inputs: ScalingInput, group: WorkerGroup) -> int:
    has_sidecar_demand = inputs.mode == "Sidecar" and group.spec.replicas > group.spec.min_replicas
    is_upgrading = group.upgrade_size is not None and not has_sidecar_demand
    return group.min_replicas if is_upgrading else group.clamp_replicas(group.spec.replicas)


def _compute_autoscaled_targets(inputs: ScalingInput, spec_targets: Sequence[Target]) -> Sizing:
    try:
        records, records_valid = decode_replicas_records(inputs.cluster), True
    except RecordError:
        # The RecordsValid condition reports the error. Until it is fixed, `replicas` is a minimum, rollouts are
        # paused, and neither the field nor the annotation is overwritten.
        records, records_valid = {}, False
    effects: list[Effect] = []
    targets, minimums, fallback_sizes = [], {}, {}
    for target in spec_targets:
        group = target.group
        if group.upgrade_size is not None:  # `replicas` is neither read nor written until the upgrade ends.
            minimums[group.name], records_valid = group.min_replicas, False
            targets.append(replace(target, replicas=group.clamp_replicas(len(target.selection.active))))
            continue
        record = get_replicas_record(records, group)
        effects.append(pause := check_deadline(inputs.now, record.paused_until))
        target = replace(target, can_roll_out=pause.expired and records_valid)
        requested_count = limit_job_size(inputs, target, get_requested_replicas(record, group, inputs.now))
        minimums[group.name] = max(group.min_replicas + _count_enlarged_replicas(target), requested_count)
        replica_count = group.clamp_replicas(max(_count_current_replicas(inputs, target, record), minimums[group.name]))
        targets.append(replace(target, replicas=replica_count))
        # Without Ray's state, failed workers are replaced up to `replicas`; with it, only if the demand requires them.
        # While writes are paused, the field holds a tool's value rather than the autoscaler's.
        recorded_size = limit_job_size(inputs, target, get_recorded_size(record, group))
        if inputs.ray_state is None and pause.expired and recorded_size > replica_count:
            fallback_sizes[group.name] = recorded_size
    backoffs, backoff_effects = prune_backoffs(inputs, targets)
    effects.append(backoff_effects)

    if inputs.ray_state is not None:
        sizing = _compute_demand_targets(inputs, inputs.ray_state, targets, minimums, backoffs)
    else:
        head = inputs.head
        if fallback_sizes and head and head.ready and not inputs.ray.error:
            # A restarted operator has not polled Ray yet, and its predecessor may have left `replicas` out of date.
            first_poll = check_timer(inputs.now, inputs.timers, f"first-poll/{head.name}", _FIRST_POLL_TIMEOUT_SECONDS)
            effects.append(first_poll)
            if not first_poll.expired:
                return Sizing(targets=tuple(targets), backoffs=backoffs, effects=merge_effects(effects))
        restored = (_restore_size(inputs, target, fallback_sizes.get(target.group.name)) for target in targets)
        sizing = Sizing(targets=tuple(restored), backoffs=backoffs)
    effects.append(sizing.effects)
    if records_valid:
        effects.append(plan_replicas_sync(inputs, records, sizing.targets))
    return replace(sizing, effects=merge_effects(effects))


def _count_enlarged_replicas(target: Target) -> int:
    """Count the replicas that are added to `minReplicas`, so that each can be removed as soon as it is idle."""
    return sum(replica.size is not None for replica in target.selection.active) if target.group.enlarged_pods else 0


def _count_current_replicas(inputs: ScalingInput, target: Target, record: ReplicasRecord) -> int:
    """Count the active replicas. During a rollout some are a surge and some are missing, so `record` is used too."""
    active = target.selection.active
    if not record.rolling and find_rollout(inputs, target) is None:
        return len(active)
    updated_count = sum(not replica.needs_rollout for replica in active)
    recorded_size = record.replicas - record.extra_replicas
    return max(recorded_size, updated_count, len(active) - compute_surge(inputs, target, recorded_size))


def _restore_size(inputs: ScalingInput, target: Target, replica_count: int | None) -> Target:
    if replica_count is None:
        return target
    # Workers that start together with the head, as after a suspension, were requested by the user.
    head_ready = inputs.head is not None and inputs.head.ready
    return replace(
        target, replicas=replica_count, cancellable_count=replica_count - target.replicas if head_ready else 0
    )


def _compute_demand_targets(
    inputs: ScalingInput,
    state: ClusterResourceState,
    current_targets: Sequence[Target],
    minimums: Mapping[str, int],
    backoffs: frozendict[str, GroupBackoff],
) -> Sizing:
    stalled, stall_effects = find_stalled_replicas(inputs, current_targets)
    provisioning = plan_provisioning(inputs, state, current_targets, stalled, backoffs)
    trials = plan_trials(inputs, state, current_targets, provisioning.packing, provisioning.remaining_limits, stalled)
    packing, limits, next_backoffs = trials.packing, trials.remaining_limits, dict(provisioning.backoffs)
    effects = [stall_effects, provisioning.effects]
    enlarged_launches: Mapping[str, EnlargedLaunch] = frozendict()
    if packing.unmet and any(group.max_pod_size for group in inputs.policy.spec.groups):
        sizing = plan_pod_sizes(inputs, state, current_targets, packing, limits, stalled, next_backoffs)
        packing, limits, enlarged_launches = sizing.packing, sizing.remaining_limits, sizing.launches
    if sources := list_returnable_replicas(inputs):
        returns = plan_returns(inputs, sources, current_targets, packing, limits, stalled, next_backoffs, minimums)
        current_targets, limits, next_backoffs = returns.targets, returns.remaining_limits, dict(returns.backoffs)
        effects.append(returns.effects)
    targets = []
    for target in current_targets:
        name = target.group.name
        # A group above its maximum is reduced by the disruption stage, which removes idle replicas first anyway.
        if len(target.selection.active) <= target.group.max_replicas:
            target = add_demand_replicas(inputs, target, packing, stalled, next_backoffs)
            if name in trials.launched_groups and target.launch_reason:
                target = replace(target, launch_reason=f"{target.launch_reason}, as a trial of what its pods provide")
            if name in enlarged_launches:
                target = apply_enlarged_launch(target, enlarged_launches[name])
            elif name in provisioning.fallbacks:
                target = annotate_fallback_launch(target, provisioning.fallbacks[name])
            retention = plan_retention(inputs, target, packing.needed, limits)
            target = observe_demand(inputs, retention.target, retention.unneeded, minimums[name])
            limits = retention.remaining_limits
            effects.append(retention.effects)
            # With overstated capacity, a pending replica can seem unneeded although the demand requires it.
            if not provisioning.capacity_overstated:
                minimum = minimums[name] - _count_enlarged_replicas(target)
                cancellation = plan_cancellation(inputs, target, retention.unneeded, stalled, minimum)
                target = cancellation.target
                effects.append(cancellation.effects)
                if cause := cancellation.stall_cause:
                    next_backoffs[name], backoff_effects = plan_backoff(inputs.now, next_backoffs.get(name), cause)
                    effects.append(backoff_effects)
            unneeded = retention.unneeded
            if inputs.quota and not provisioning.capacity_overstated:
                target, release_effects = plan_idle_release(inputs, target, unneeded)
                effects.append(release_effects)
                active_names = {replica.name for replica in target.selection.active}
                unneeded = tuple(replica for replica in unneeded if replica.name in active_names)
            target, idle_effects = plan_idle_timeouts(inputs, target, unneeded, minimums[name])
            effects.append(idle_effects)
        targets.append(target)
    return Sizing(
        targets=tuple(targets), backoffs=frozendict(next_backoffs), packing=packing, effects=merge_effects(effects)
    )
