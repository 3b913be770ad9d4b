"""Stage 2, scale-up: pack Ray's demand onto existing and new replicas."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rayward.api.scaling_status import GroupBackoff
from rayward.core.formatting import format_list
from rayward.core.packing.limits import RemainingLimits
from rayward.core.packing.planner import pack_demand
from rayward.core.packing.types import PackingResult
from rayward.core.plan import Cause
from rayward.core.ray.state import ClusterResourceState
from rayward.core.scaling.fallback import FallbackLaunch, find_fallback_launches, is_return_enabled
from rayward.core.scaling.group_backoff import StalledReplicas, check_backoff, find_creation_blocker, plan_backoff
from rayward.core.scaling.inputs import ScalingInput, WorkerGroup
from rayward.core.scaling.limits import compute_remaining_limits, reserve_replicas
from rayward.core.scaling.packing_input import (
    build_node_type,
    build_non_worker_hosts,
    build_planned_hosts,
    build_replica_hosts,
)
from rayward.core.scaling.results import NO_EFFECTS, Effect, Effects, Target, merge_effects
from rayward.core.scaling.trials import defer_cpu_demand

# A group with more pending replicas than this is still being created, and covers any demand in the meantime.
_MAX_PLANNED_REPLICAS = 5000


class Provisioning(Struct, frozen=True, kw_only=True):
    packing: PackingResult
    remaining_limits: RemainingLimits
    backoffs: frozendict[str, GroupBackoff]
    fallbacks: frozendict[str, FallbackLaunch] = frozendict()
    """By group name, the launches that take the place of a failing group."""
    capacity_overstated: bool = False
    """Whether demand was packed onto nodes that have just joined, as if they were empty."""
    effects: Effects = NO_EFFECTS


def plan_provisioning(
    inputs: ScalingInput,
    state: ClusterResourceState,
    targets: Sequence[Target],
    stalled: StalledReplicas,
    backoffs: frozendict[str, GroupBackoff],
) -> Provisioning:
    """Pack the demand onto the healthy groups, then onto all groups if only an unhealthy one fits the remainder."""
    limits = compute_remaining_limits(inputs, targets)
    targets = [target for target in targets if target.group.index is not None]
    groups = [target.group for target in targets]
    pending_counts = {}
    for target in targets:
        group = target.group
        pending_count = min(target.pending_count, group.pod_headroom // group.host_count, _MAX_PLANNED_REPLICAS)
        reservation = reserve_replicas(limits, group, pending_count)
        pending_counts[group.name], limits = reservation.replica_count, reservation.remaining_limits
    if not state.demand:
        return Provisioning(packing=PackingResult(), remaining_limits=limits, backoffs=backoffs)

    effects: list[Effect] = []
    failing = [(target.group, cause) for target in targets if (cause := _find_failure(inputs, target, stalled))]
    unhealthy_names = {group.name for group, _ in failing}
    for group in groups:
        if group.name not in unhealthy_names:
            backed_off, backoff_effects = check_backoff(inputs.now, backoffs.get(group.name))
            effects.append(backoff_effects)
            if backed_off:
                unhealthy_names.add(group.name)
    healthy = [group for group in groups if group.name not in unhealthy_names]
    headrooms = {target.group.name: target.compute_headroom() for target in targets}
    replicas = [(target.group, replica) for target in targets for replica in target.selection.active]

    hosts, join_checks = build_non_worker_hosts(inputs, state)
    replica_hosts, checks = build_replica_hosts(inputs, (pair for pair in replicas if pair[1].name not in stalled))
    join_checks += checks
    hosts += [*replica_hosts, *build_planned_hosts(inputs, healthy, pending_counts, "pending")]
    node_types = [
        build_node_type(group, 0 if group.name in unhealthy_names else headrooms[group.name]) for group in groups
    ]
    # Waiting for a group whose backoff has just expired would cancel the pods that were launched in its place.
    failed_names = unhealthy_names | backoffs.keys()
    healthy_targets = [target for target in targets if target.group.name not in failed_names]
    demand, deferred = defer_cpu_demand(state.demand, targets, healthy_targets, limits)
    packing = pack_demand(demand, hosts, node_types, limits)
    fallbacks: frozendict[str, FallbackLaunch] = frozendict()
    if unhealthy_names and packing.launch and is_return_enabled(inputs):
        recovered_types = {
            target.group.name: build_node_type(target.group, _count_unprovisioned_replicas(target, stalled))
            for target in targets
            if target.group.name in unhealthy_names
        }

        def pack_with(name: str) -> Mapping[str, int]:
            types = [recovered_types[name] if node_type.name == name else node_type for node_type in node_types]
            return pack_demand(demand, hosts, types, limits).launch

        fallbacks = find_fallback_launches(packing.launch, list(recovered_types), pack_with)
    limits = _reserve_launches(limits, groups, packing)
    required_names = {name for unmet in packing.unmet for name in unmet.groups}
    # A backoff is only needed where the evidence of failure is about to disappear: stalled pods are cancelled once
    # another group launches, and a rejected creation is forgotten once it is no longer retried.
    groups_to_back_off = [
        (group, cause)
        for group, cause in failing
        if packing.launch or (group.name not in required_names and inputs.find_creation_failure(group))
    ]

    if required_names & unhealthy_names:
        stalled_hosts, checks = build_replica_hosts(inputs, (pair for pair in replicas if pair[1].name in stalled))
        join_checks += checks
        unhealthy = [group for group in groups if group.name in unhealthy_names]
        hosts += build_planned_hosts(inputs, healthy, packing.launch, "launched")
        hosts += [*stalled_hosts, *build_planned_hosts(inputs, unhealthy, pending_counts, "pending")]
        node_types = [
            build_node_type(group, headrooms[group.name] - packing.launch.get(group.name, 0)) for group in groups
        ]
        fallback = pack_demand(demand, hosts, node_types, limits)
        limits = _reserve_launches(limits, groups, fallback)
        groups_to_back_off += [
            (group, cause)
            for group, cause in failing
            if not (fallback.launch.get(group.name) or pending_counts[group.name])
            and inputs.find_creation_failure(group)
        ]
        launch = frozendict(Counter(packing.launch) + Counter(fallback.launch))
        packing = replace(fallback, launch=launch, served=fallback.served | packing.served)

    next_backoffs = dict(backoffs)
    for group, cause in groups_to_back_off:
        next_backoffs[group.name], backoff_effects = plan_backoff(inputs.now, next_backoffs.get(group.name), cause)
        effects.append(backoff_effects)
    return Provisioning(
        packing=replace(packing, unmet=(*deferred, *packing.unmet)),
        remaining_limits=limits,
        backoffs=frozendict(next_backoffs),
        fallbacks=fallbacks,
        capacity_overstated=bool(join_checks),
        effects=merge_effects([*effects, *join_checks]),
    )


def add_demand_replicas(
    inputs: ScalingInput,
    target: Target,
    packing: PackingResult,
    stalled: StalledReplicas,
    backoffs: Mapping[str, GroupBackoff],
) -> Target:
    """Return `target` raised by the replicas that `packing` launches in its group."""
    name = target.group.name
    launch_count = limit_to_upscaling_mode(inputs, target, stalled, packing.launch.get(name, 0))
    if not launch_count:
        return target
    requests = [f"{count:,} x ({request})" for request, count in packing.served.get(name, ())]
    skipped_groups = [
        f"group {group_name} cannot provision workers ({backoff.reason})"
        for group_name, backoff in backoffs.items()
        if group_name != name and backoff.until.timestamp() > inputs.now
    ]
    fallback_clause = f", as {format_list(skipped_groups)}" if skipped_groups else ""
    return replace(
        target,
        replicas=target.replicas + launch_count,
        cancellable_count=target.cancellable_count + launch_count,
        launch_reason=f"for {format_list(requests) or 'waiting work'}{fallback_clause}",
    )


def limit_to_upscaling_mode(inputs: ScalingInput, target: Target, stalled: StalledReplicas, launch_count: int) -> int:
    """Lower `launch_count` in Conservative mode, so that at most as many replicas are starting as have joined."""
    options, active = inputs.cluster.spec.autoscaler_options, target.selection.active
    if not (launch_count and options and options.upscaling_mode == "Conservative"):
        return launch_count
    joined_count = sum(replica.joined for replica in active)
    starting_count = target.replicas - joined_count - sum(replica.name in stalled for replica in active)
    return min(launch_count, max(max(joined_count, 1) - starting_count, 0))


def pack_for_status(
    inputs: ScalingInput, state: ClusterResourceState, targets: Iterable[Target]
) -> tuple[PackingResult, Effects]:
    """Pack the demand only to report what Ray's sidecar autoscaler will be unable to serve."""
    targets = [target for target in targets if target.group.index is not None]
    hosts, join_checks = build_non_worker_hosts(inputs, state)
    replicas = ((target.group, replica) for target in targets for replica in target.selection.active)
    replica_hosts, replica_checks = build_replica_hosts(inputs, replicas)
    groups = [target.group for target in targets]
    node_types = [build_node_type(group, group.pod_headroom // group.host_count) for group in groups]
    packing = pack_demand(state.demand, [*hosts, *replica_hosts], node_types, frozendict())
    return packing, merge_effects([*join_checks, *replica_checks])


def _find_failure(inputs: ScalingInput, target: Target, stalled: StalledReplicas) -> Cause | None:
    # An enlarged pod may fit no node although the template does.
    stall_causes = (
        stalled[replica.name] for replica in target.selection.active if replica.name in stalled and not replica.size
    )
    return find_creation_blocker(inputs, target.group, target.selection) or next(stall_causes, None)


def _count_unprovisioned_replicas(target: Target, stalled: StalledReplicas) -> int:
    """Count the replicas that the group could add if it provisioned them all."""
    return max(target.group.max_replicas - sum(replica.name not in stalled for replica in target.selection.active), 0)


def _reserve_launches(
    limits: RemainingLimits, groups: Iterable[WorkerGroup], packing: PackingResult
) -> RemainingLimits:
    for group in groups:
        limits = reserve_replicas(limits, group, packing.launch.get(group.name, 0)).remaining_limits
    return limits
