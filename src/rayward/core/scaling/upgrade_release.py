"""Stage 3 during a RayService's rolling upgrade: release the workers above a group's size, and interrupt no work.

Serve chooses the replicas that stop, so the victims are the workers that it leaves empty, not those of a ranking.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from rayward.api import well_known
from rayward.api.ray_version import is_ray_version_at_least
from rayward.core.scaling.inputs import ScalingInput
from rayward.core.scaling.removal import RemovalReason, plan_deletion, plan_graceful_removal, plan_idle_removal
from rayward.core.scaling.replica import Replica
from rayward.core.scaling.results import NO_EFFECTS, POLL_RAY, Effect, Effects, Target, apply_removals, merge_effects
from rayward.core.timers import check_deadline, check_timer

_MESSAGE = "the rolling upgrade of its RayService needs the capacity"
# A worker that has just joined is idle until Ray schedules the replica that it was launched for.
_IDLE_SECONDS = 2
# Gives Serve time to stop the replicas that it has chosen, which usually leaves whole workers without replicas.
_CONSOLIDATION_DELAY_SECONDS = 15
# From this version on, Serve moves the replicas of a draining node.
_MIGRATES_REPLICAS = (2, 61)


def plan_upgrade_release(inputs: ScalingInput, target: Target) -> tuple[Target, Effects]:
    """Remove the unused replicas above the group's size. If too few are unused, drain one whose work fits another."""
    group, active, autoscaled = target.group, target.selection.active, inputs.mode == "BuiltIn"
    surplus_count = len(active) - (group.min_replicas if autoscaled else target.replicas)
    if surplus_count <= 0:
        return target, NO_EFFECTS
    effects: list[Effect] = [POLL_RAY]
    unjoined, idle = [], []
    for replica in active:
        if inputs.ray_state is None:
            if not (replica.ready or (inputs.head and inputs.head.running)):
                unjoined.append(replica)
        elif replica.busy or replica.name in target.retained:
            continue
        elif replica.idle_since is not None:
            effects.append(timeout := check_deadline(inputs.now, replica.idle_since + _IDLE_SECONDS))
            idle += [replica] * timeout.expired
        elif not replica.joined and not (group.min_replicas and _was_launched_for_demand(replica)):
            unjoined.append(replica)
    unjoined = unjoined[:surplus_count]
    removals = [
        plan_deletion(group, unjoined, _MESSAGE),
        plan_idle_removal(group, idle[: surplus_count - len(unjoined)], _MESSAGE),
    ]
    can_consolidate = inputs.ray_state is not None and is_ray_version_at_least(inputs.cluster.spec, _MIGRATES_REPLICAS)
    if can_consolidate and not (unjoined or idle or target.selection.removed):
        timer = check_timer(inputs.now, inputs.timers, f"consolidation/{group.name}", _CONSOLIDATION_DELAY_SECONDS)
        effects.append(timer)
        if timer.expired and (victim := _find_movable_replica(active)):
            removals.append(plan_graceful_removal(inputs, group, [victim], RemovalReason.ROLLOUT, _MESSAGE))
    selection = apply_removals(target.selection, removals)
    removed_count = len(active) - len(selection.active) if autoscaled else 0
    effects += (removal.effects for removal in removals)
    return replace(target, selection=selection, replicas=target.replicas - removed_count), merge_effects(effects)


def _was_launched_for_demand(replica: Replica) -> bool:
    """Return whether the autoscaler cancels `replica` itself, with a backoff if it is stalled."""
    return replica.find_annotation(well_known.LAUNCHED_FOR_DEMAND) is not None


def _find_movable_replica(replicas: Sequence[Replica]) -> Replica | None:
    """Find the least used of `replicas` whose work fits on another. Serve starts a replica there before it stops one.

    A placement group may belong to a Serve replica on another worker, so its bundles are never moved.
    """
    usage = {replica.name: replica.compute_used_resources() for replica in replicas}
    candidates = [
        replica
        for replica in replicas
        if replica.busy
        and not (replica.do_not_disrupt or replica.driver_node_ids)
        and not any(node.placement_groups for node in replica.nodes)
    ]
    candidates.sort(key=lambda replica: (usage[replica.name].get("GPU", 0), usage[replica.name].get("CPU", 0)))
    for victim in candidates[:1]:
        # An idle worker is about to be released itself.
        for node in (node for replica in replicas if replica.busy and replica is not victim for node in replica.nodes):
            if all(node.available.get(name, 0) >= amount for name, amount in usage[victim.name].items()):
                return victim
    return None
