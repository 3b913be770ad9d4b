"""Releasing replicas to a quota: idle ones at once, and a busy one if another team reclaims its share."""

from collections.abc import Sequence

from msgspec.structs import replace

from rayward.core.formatting import format_list
from rayward.core.quota.types import PREEMPTION_DRAIN_CAUSE
from rayward.core.scaling.idle import has_replacement_timer
from rayward.core.scaling.inputs import ScalingInput
from rayward.core.scaling.limits import count_required_replicas, is_starting_job
from rayward.core.scaling.ranking import rank_victims
from rayward.core.scaling.removal import (
    RemovalReason,
    check_ray_observed,
    is_returning,
    plan_graceful_removal,
    plan_idle_removal,
)
from rayward.core.scaling.replica import Replica
from rayward.core.scaling.results import NO_EFFECTS, Effects, Target, apply_removals, merge_effects


def plan_idle_release(inputs: ScalingInput, target: Target, unneeded: Sequence[Replica]) -> tuple[Target, Effects]:
    """Count the idle replicas above `minReplicas`, spares included, and remove as many as the quotas reclaim."""
    quota, group, active = inputs.quota, target.group, target.selection.active
    if quota is None or not quota.is_enforced or is_starting_job(inputs):
        return target, NO_EFFECTS
    spares = (
        replica
        for replica in active
        if (cause := target.retained.get(replica.name))
        and cause.reason == "Spare"
        and not has_replacement_timer(inputs, replica)
    )
    idle = [replica for replica in (*unneeded, *spares) if replica.idle_since is not None]
    idle = [replica for replica in idle if not replica.do_not_disrupt]
    surplus_count = sum(replica.joined for replica in active) - group.min_replicas
    if group.enlarged_pods:  # They do not count towards the minimum.
        surplus_count -= sum(replica.busy and replica.size is not None for replica in active)
    reclaimable_count = max(min(len(idle), surplus_count), 0)
    target = replace(target, reclaimable_count=reclaimable_count)
    victim_count = min(quota.idle_removals.get(group.name, 0), reclaimable_count)
    if not victim_count:
        return target, NO_EFFECTS
    ranked, queries = rank_victims(inputs, group, idle, active if victim_count < len(idle) else None)
    message = f"idle while other work waits for RayQuota {format_list(quota.quota_names)}"
    removal = plan_idle_removal(group, ranked[:victim_count], message)
    # This also ends a raised `replicas`. Otherwise two idle clusters could reclaim from each other forever.
    replica_count = min(target.replicas, len(active) + target.cancellable_count) - victim_count
    target = replace(target, replicas=replica_count, selection=apply_removals(target.selection, [removal]))
    return target, merge_effects([*queries, removal.effects])


def plan_preemption(inputs: ScalingInput, target: Target) -> tuple[Target, Effects]:
    """Count the replicas that may be preempted, and drain the first in victim order if a quota requests it."""
    quota, group, active, head = inputs.quota, target.group, target.selection.active, inputs.head
    ray = inputs.ray
    # While the drivers are unknown, any worker could be a driver's.
    if not (quota and quota.is_enforced and head and head.ready) or ray.error or ray.drivers_error:
        return target, NO_EFFECTS
    candidates = [
        replica
        for replica in active
        if (replica.joined if inputs.ray_state else replica.ready)
        and not (replica.do_not_disrupt or replica.driver_node_ids)
    ]
    surplus_count = len(active) - count_required_replicas(inputs, group)
    returning = list(filter(is_returning, target.selection.removed))
    target = replace(target, preemptible_count=max(min(len(candidates), surplus_count), 0) + len(returning))
    if quota.preempted_group != group.name or not target.preemptible_count:
        return target, NO_EFFECTS
    if returning and inputs.ray_state is not None:  # It takes no new work already, and now gets a deadline.
        removal = plan_graceful_removal(inputs, group, returning[:1], RemovalReason.PREEMPTION, PREEMPTION_DRAIN_CAUSE)
        return target, removal.effects
    observed, poll_effects = check_ray_observed(inputs, group.name, candidates, needs_actors=len(candidates) > 1)
    if not observed or inputs.ray_state is None:
        return target, poll_effects
    ranked, queries = rank_victims(inputs, group, candidates, active)
    removal = plan_graceful_removal(inputs, group, ranked[:1], RemovalReason.PREEMPTION, PREEMPTION_DRAIN_CAUSE)
    target = replace(
        target,
        replicas=target.replicas - (inputs.mode == "BuiltIn"),
        selection=apply_removals(target.selection, [removal]),
    )
    return target, merge_effects([poll_effects, *queries, removal.effects])
