"""Stage 3: remove replicas, busy ones included, to reach a lower target or to roll out a new template."""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from rayward.api.policy import Rollout
from rayward.core import kueue
from rayward.core.formatting import format_count
from rayward.core.pods.diagnosis import diagnose_pod
from rayward.core.scaling.inputs import ScalingInput
from rayward.core.scaling.ranking import rank_victims
from rayward.core.scaling.removal import (
    ROLLOUT_DRAIN_CAUSE,
    RemovalReason,
    cancel_deferred_removals,
    check_ray_observed,
    get_drain_seconds,
    is_draining_for_rollout,
    plan_deferred_removal,
    plan_graceful_removal,
)
from rayward.core.scaling.replica import Replica
from rayward.core.scaling.results import NO_EFFECTS, Effect, Effects, Target, apply_removals, merge_effects
from rayward.core.scaling.upgrade_release import plan_upgrade_release
from rayward.core.timers import check_timer

# Ray's sidecar selects its own victims under a lowered maximum. Selecting others concurrently would remove too many.
_SIDECAR_TIMEOUT_SECONDS = 30


class Disruption(Struct, frozen=True, kw_only=True):
    target: Target
    """The updated target, whose selection excludes this stage's victims."""
    surge: int = 0
    """Replicas to create above the target. Negative while more replicas drain than the rollout's surge allows."""
    rollout_status: str = ""
    effects: Effects = NO_EFFECTS


def plan_disruption(inputs: ScalingInput, target: Target) -> Disruption:
    if target.group.upgrade_size is not None and len(target.selection.active) <= target.group.max_replicas:
        target, release_effects = plan_upgrade_release(inputs, target)
        return Disruption(target=target, effects=release_effects)
    target, scale_down_effects = _plan_scale_down(inputs, target)
    rollout = find_rollout(inputs, target)
    if rollout is None:
        return Disruption(target=target, effects=scale_down_effects)
    disruption = _plan_rollout(inputs, target, rollout)
    return replace(disruption, effects=merge_effects([scale_down_effects, disruption.effects]))


def find_rollout(inputs: ScalingInput, target: Target) -> Rollout | None:
    """Return the policy's rollout while the group has a replica, active or not, that the rollout replaces."""
    rollout = inputs.policy.spec.rollout
    if not (rollout and rollout.enabled) or target.group.inactive_reason or not target.can_roll_out:
        return None
    if target.group.upgrade_size is not None:
        return None
    return rollout if any(replica.needs_rollout for replica in target.group.replicas) else None


def compute_surge(inputs: ScalingInput, target: Target, replica_count: int) -> int:
    """Compute the rollout's surge for a group of `replica_count` replicas."""
    rollout = find_rollout(inputs, target)
    # Ray's sidecar would adopt a surge as the group's new size.
    if rollout is None or inputs.mode == "Sidecar":
        return 0
    # Kueue would keep a surge gated, since only the built-in autoscaler adds it to `replicas`.
    if inputs.mode == "Off" and kueue.is_elastic(inputs.cluster.metadata):
        return 0
    return math.ceil(resolve_int_or_percent(rollout.max_surge, replica_count))


def _plan_scale_down(inputs: ScalingInput, target: Target) -> tuple[Target, Effects]:
    group, active = target.group, target.selection.active
    if inputs.mode == "Sidecar" and not (group.inactive_reason or inputs.settings.random_pod_delete):
        if len(active) <= group.max_replicas:
            return target, cancel_deferred_removals(active)
        seconds = min(_SIDECAR_TIMEOUT_SECONDS, get_drain_seconds(inputs))
        timer = check_timer(inputs.now, inputs.timers, f"above-maximum/{group.name}", seconds)
        surplus_count = len(active) - group.max_replicas if timer.expired else 0
        target, effects = _remove_victims(inputs, target, active, surplus_count, RemovalReason.SCALE_DOWN)
        return target, merge_effects([timer, effects])
    allowed_count = min(target.replicas + compute_surge(inputs, target, target.replicas), group.max_replicas)
    if len(active) <= allowed_count:
        return target, cancel_deferred_removals(active)
    return _remove_victims(inputs, target, active, len(active) - allowed_count, RemovalReason.SCALE_DOWN)


def _plan_rollout(inputs: ScalingInput, target: Target, rollout: Rollout) -> Disruption:
    selection = target.selection
    if blocker := selection.blocker or selection.crash_cause:
        return Disruption(target=target, rollout_status=f"its rollout has stopped: {blocker.message}")
    outdated = [replica for replica in selection.active if replica.needs_rollout]
    updated = [replica for replica in selection.active if not replica.needs_rollout]
    headroom = max(target.group.max_replicas - target.replicas, 0)
    max_surge = min(compute_surge(inputs, target, target.replicas), headroom)
    max_unavailable = math.floor(resolve_int_or_percent(rollout.max_unavailable, target.replicas))
    if not max_surge and rollout.max_unavailable not in (0, "0%"):
        max_unavailable = max(max_unavailable, 1)
    if unready := [replica for replica in outdated if not replica.ready and not replica.busy]:
        # These serve no work, but replacing all of them with pods that also fail would gain nothing.
        unready_updated_count = sum(not replica.ready for replica in updated)
        candidates, victim_count = unready, max_surge + max_unavailable - unready_updated_count
    else:
        min_ready_count = target.replicas - max_unavailable
        candidates, victim_count = outdated, sum(replica.ready for replica in selection.active) - min_ready_count
    # A draining replica still holds its resources, so it counts against the surge.
    draining_count = sum(map(is_draining_for_rollout, selection.removed))
    target, effects = _remove_victims(inputs, target, candidates, victim_count, RemovalReason.ROLLOUT)
    remaining_outdated_count = sum(replica.needs_rollout for replica in target.selection.active)
    return Disruption(
        target=target,
        surge=min(max_surge - draining_count, remaining_outdated_count),
        rollout_status=_describe_rollout(outdated, updated, can_progress=bool(max_surge or max_unavailable)),
        effects=effects,
    )


def _remove_victims(
    inputs: ScalingInput, target: Target, candidates: Sequence[Replica], victim_count: int, reason: RemovalReason
) -> tuple[Target, Effects]:
    """Remove the first `victim_count` of `candidates` in victim order, once Ray's state has been observed."""
    if victim_count <= 0 or not candidates:
        return target, NO_EFFECTS
    group, needs_ranking = target.group, victim_count < len(candidates)
    observed, poll_effects = check_ray_observed(inputs, group.name, candidates, needs_actors=needs_ranking)
    if not observed:
        return target, poll_effects
    effects: list[Effect] = [poll_effects]
    if needs_ranking:
        candidates, queries = rank_victims(inputs, group, candidates, target.selection.active)
        effects += queries
    message = ROLLOUT_DRAIN_CAUSE if reason is RemovalReason.ROLLOUT else _describe_scale_down(target)
    if inputs.head_silent and reason is RemovalReason.SCALE_DOWN:
        # Exchanging a started victim for another restarts the deadline, so only do-not-disrupt causes that.
        candidates = sorted(
            candidates, key=lambda replica: (replica.do_not_disrupt, replica.started, replica.drain_deadline is None)
        )
        removal = plan_deferred_removal(inputs, group, candidates[:victim_count], message)
    else:
        removal = plan_graceful_removal(inputs, group, candidates[:victim_count], reason, message)
    selection = apply_removals(target.selection, [removal])
    effects.append(cancel_deferred_removals(selection.active))
    return replace(target, selection=selection), merge_effects([*effects, removal.effects])


def resolve_int_or_percent(amount: int | str, total: int) -> float:
    return amount if isinstance(amount, int) else float(amount.removesuffix("%")) * total / 100


def _describe_rollout(outdated: Sequence[Replica], updated: Sequence[Replica], *, can_progress: bool) -> str:
    if not can_progress:
        return "its rollout cannot start: maxReplicas allows no surge, and maxUnavailable is 0"
    for pod in (pod for replica in updated for pod in replica.pods if not pod.ready):
        if (diagnosis := diagnose_pod(pod)).stalled:
            return f"its rollout has stopped: new pod {pod.name} {diagnosis.clause}"
    return f"it is rolling out, with {format_count(len(outdated), 'replica')} to go"


def _describe_scale_down(target: Target) -> str:
    group = target.group
    if group.inactive_reason:
        return f"the group {group.inactive_reason}"
    if target.replicas == group.max_replicas:
        return f"maxReplicas is {group.max_replicas:,}"
    return f"replicas is {target.replicas:,}"
