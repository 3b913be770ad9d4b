"""Stage 2, scale-down: replicas that the demand does not need are retained as spares, cancelled, or time out."""

from collections.abc import Sequence, Set

from msgspec import Struct
from msgspec.structs import replace

from rayward.api import well_known
from rayward.core.formatting import format_count
from rayward.core.packing.limits import RemainingLimits
from rayward.core.plan import Cause
from rayward.core.scaling.disruption import compute_surge
from rayward.core.scaling.group_backoff import StalledReplicas
from rayward.core.scaling.idle_timeout import compute_idle_starts, get_idle_timeout
from rayward.core.scaling.inputs import ScalingInput
from rayward.core.scaling.limits import reserve_replicas
from rayward.core.scaling.packing_input import get_retention_key
from rayward.core.scaling.ranking import rank_victims
from rayward.core.scaling.removal import is_draining_for_rollout, plan_idle_removal
from rayward.core.scaling.replica import Replica
from rayward.core.scaling.results import NO_EFFECTS, Effect, Effects, Target, apply_removals, merge_effects
from rayward.core.timers import TimerCheck, check_deadline, check_timer

# Demand drops between two batches of tasks, and the replacement of a cancelled pod restarts the image pull.
_CANCELLATION_DELAY_SECONDS = 5
# Ray reschedules a deleted worker's actors and bundles only after its health checks of that node have failed.
_RESCHEDULING_SECONDS = 30


class Retention(Struct, frozen=True, kw_only=True):
    target: Target
    unneeded: tuple[Replica, ...]
    """The active replicas that are not busy, needed by the demand, or spare."""
    remaining_limits: RemainingLimits
    effects: Effects


class Cancellation(Struct, frozen=True, kw_only=True):
    target: Target
    stall_cause: Cause | None = None
    """Set if a stalled replica is cancelled, which requires a backoff of its group."""
    effects: Effects = NO_EFFECTS


def plan_retention(inputs: ScalingInput, target: Target, needed_hosts: Set[str], limits: RemainingLimits) -> Retention:
    """Retain the replicas with a pod in `needed_hosts` and the spares, and add the missing spares to `target`."""
    needed_cause = Cause("Needed", "waiting work or request_resources is planned onto it")
    retained = dict(target.retained)
    unused: list[Replica] = []
    unneeded: list[Replica] = []
    for replica in target.selection.active:
        if needed_hosts and any(pod.name in needed_hosts for pod in replica.pods):
            retained[replica.name] = needed_cause
        elif not (replica.busy or replica.name in retained):
            # An enlarged replica is no spare.
            (unneeded if target.group.enlarged_pods and replica.size else unused).append(replica)
    # Each busy replica that is being disrupted requires one more spare, on which its work can be rescheduled.
    disrupted_count = sum(
        replica.busy and bool(replica.disruption or replica.on_terminating_spot_node)
        for replica in target.selection.removed
    )
    policy_count = inputs.policy.get_group_policy(target.group.name).spare_workers or 0
    if target.group.upgrade_size is not None:  # The size includes the cluster's share of the spares.
        policy_count = 0
    replaced_count = _count_rollout_replacements(inputs, target)
    replacements: list[Replica] = []
    if spare_count := policy_count + disrupted_count + replaced_count:
        unused.sort(key=lambda replica: (bool(replaced_count) and replica.needs_rollout, get_retention_key(replica)))
        replacements = unused[: disrupted_count + replaced_count]
        purpose = f"to keep {policy_count} spare"
        if disrupted_count or replaced_count:
            purpose = f"to replace {format_count(disrupted_count + replaced_count, 'worker')} being disrupted"
        spare_names = (replica.name for replica in unused[:spare_count])
        retained |= dict.fromkeys(spare_names, Cause("Spare", f"it is retained {purpose}"))
        # Pending replicas that were not launched for demand will become spares.
        future_spare_count = max(target.pending_count - target.cancellable_count, 0)
        deficit = max(spare_count - replaced_count - len(unused) - future_spare_count, 0)
        reservation = reserve_replicas(limits, target.group, min(deficit, target.compute_headroom()))
        limits = reservation.remaining_limits
        missing_count = min(deficit, target.compute_headroom()) - reservation.replica_count
        target = replace(
            target,
            pending_spare_count=reservation.replica_count,
            missing_spare_count=target.missing_spare_count + missing_count,
        )
        if reservation.replica_count:
            target = replace(
                target,
                replicas=target.replicas + reservation.replica_count,
                cancellable_count=target.cancellable_count + reservation.replica_count,
                launch_reason=f"{target.launch_reason}, and {purpose}" if target.launch_reason else purpose,
            )
    # These timers restart at each reconcile, and so run from when the replaced worker is deleted.
    timers = [start_replacement_timer(inputs, replica.name) for replica in replacements]
    for replica in unused[spare_count:]:
        if (key := f"replacement/{replica.name}") in inputs.timers:
            timer = check_timer(inputs.now, inputs.timers, key, _RESCHEDULING_SECONDS)
            if not timer.expired:
                timers.append(timer)
                retained[replica.name] = Cause("Spare", "it is retained for the work of a worker that was removed")
                continue
        unneeded.append(replica)
    target = replace(target, retained=frozendict(retained))
    return Retention(target=target, unneeded=tuple(unneeded), remaining_limits=limits, effects=merge_effects(timers))


def start_replacement_timer(inputs: ScalingInput, replica_name: str) -> TimerCheck:
    """Restart the timer that retains an unused replica for the work of one that is removed."""
    return check_timer(inputs.now, {}, f"replacement/{replica_name}", 0)


def has_replacement_timer(inputs: ScalingInput, replica: Replica) -> bool:
    return f"replacement/{replica.name}" in inputs.timers


def plan_cancellation(
    inputs: ScalingInput, target: Target, unneeded: Sequence[Replica], stalled: StalledReplicas, minimum: int
) -> Cancellation:
    """Cancel the `unneeded` replicas that were launched for demand, down to `minimum`.

    A replica in which Ray may be starting could receive work at any moment, so it is only cancelled if it is stalled.
    """
    surplus = [
        replica
        for replica in unneeded
        if (not replica.started or replica.name in stalled) and replica.find_annotation(well_known.LAUNCHED_FOR_DEMAND)
    ]
    surplus.sort(key=lambda replica: (replica.name in stalled, get_retention_key(replica)), reverse=True)
    surplus = surplus[: max(target.replicas - minimum, 0)]
    if not surplus:
        return Cancellation(target=target)
    delay = check_timer(inputs.now, inputs.timers, f"surplus/{target.group.name}", _CANCELLATION_DELAY_SECONDS)
    if not delay.expired:
        return Cancellation(target=target, effects=merge_effects([delay]))
    stall_cause = stalled.get(surplus[0].name)
    message = f"no longer needed, and {stall_cause.message}" if stall_cause else "no longer needed"
    removal = plan_idle_removal(target.group, surplus, message)
    selection = apply_removals(target.selection, [removal])
    return Cancellation(
        target=replace(target, replicas=target.replicas - len(surplus), selection=selection),
        stall_cause=stall_cause,
        effects=merge_effects([delay, removal.effects]),
    )


def plan_idle_timeouts(
    inputs: ScalingInput, target: Target, unneeded: Sequence[Replica], minimum: int
) -> tuple[Target, Effects]:
    """Remove the `unneeded` replicas whose idle timeout has expired, down to `minimum`."""
    group, active = target.group, target.selection.active
    timeout, idle_starts = get_idle_timeout(inputs, group), compute_idle_starts(target, unneeded)
    message = f"idle, and not required for {timeout} s" if target.idle_history else f"idle for {timeout} s"
    effects: list[Effect] = []
    expired = []
    for replica in unneeded:
        if replica.name in idle_starts and not replica.do_not_disrupt:
            effects.append(check := check_deadline(inputs.now, idle_starts[replica.name] + timeout))
            if check.expired:
                expired.append(replica)
    if group.enlarged_pods and (enlarged := [replica for replica in expired if replica.size]):
        # They do not count towards the minimum. The next reconcile handles the others.
        removal = plan_idle_removal(group, enlarged, message)
        remaining_count = max(target.replicas - len(enlarged), group.min_replicas)
        target = replace(target, replicas=remaining_count, selection=apply_removals(target.selection, [removal]))
        return target, merge_effects([*effects, removal.effects])
    replica_count = target.replicas
    if minimum > max(len(active), group.min_replicas):
        # A quota or a limit may keep the group below a raised `replicas` forever. That must not retain idle workers.
        effects.append(deficit_timer := check_timer(inputs.now, inputs.timers, f"deficit/{group.name}", timeout))
        if deficit_timer.expired:
            replica_count = min(replica_count, len(active) + target.cancellable_count)
            minimum = group.min_replicas
    if not expired:
        return target, merge_effects(effects)
    count_above_minimum = min(replica_count, len(active)) - minimum
    joined_above_minimum = sum(replica.joined for replica in active) - group.min_replicas
    removable_count = max(min(count_above_minimum, joined_above_minimum), 0)
    if 0 < removable_count < len(expired):
        expired, queries = rank_victims(inputs, group, expired, active)
        effects += queries
    minimum_cause = Cause("Minimum", f"it is idle, but the group's minimum is {minimum:,}")
    retained = {replica.name: minimum_cause for replica in expired[removable_count:]}
    target = replace(target, retained=target.retained | retained)
    if victims := expired[:removable_count]:
        removal = plan_idle_removal(group, victims, message)
        effects.append(removal.effects)
        selection = apply_removals(target.selection, [removal])
        target = replace(target, replicas=replica_count - len(victims), selection=selection)
    return target, merge_effects(effects)


def _count_rollout_replacements(inputs: ScalingInput, target: Target) -> int:
    """Count the replicas that a rollout starts for busy ones. They have no demand until Ray moves the work."""
    draining_count = sum(replica.busy and is_draining_for_rollout(replica) for replica in target.selection.removed)
    if not (surge := compute_surge(inputs, target, target.replicas)):
        return draining_count
    outdated_count = sum(replica.busy and replica.needs_rollout for replica in target.selection.active)
    return max(draining_count, min(draining_count + outdated_count, surge))
