"""Stage 2, sizing: pods that are larger than their template, for demand that fits only a group's `maxPodSize`.

A group launches pods of one size in a reconcile. Their creation starts the next one, which handles the next size.
"""

import math
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rayward.api.scaling_status import GroupBackoff
from rayward.core.packing.feasibility import estimate_price, iterate_host_shapes, list_feasible_groups
from rayward.core.packing.limits import RemainingLimits
from rayward.core.packing.planner import pack_demand
from rayward.core.packing.types import ExistingNode, NodeType, PackingResult, UnmetRequest
from rayward.core.ray.state import ClusterResourceState, GangRequest, ResourceDemand, ResourceShape
from rayward.core.scaling.enlarged_group import (
    Ceiling,
    build_ceiling_type,
    build_enlarged_group,
    find_enlargement_blocker,
    get_ceiling,
    list_raisable_resources,
)
from rayward.core.scaling.group_backoff import StalledReplicas, check_backoff, find_creation_blocker
from rayward.core.scaling.inputs import QUOTA_LIMIT_PREFIX, ScalingInput, WorkerGroup
from rayward.core.scaling.limits import reserve_replicas
from rayward.core.scaling.packing_input import build_node_type, build_non_worker_hosts, build_replica_hosts
from rayward.core.scaling.results import Target

# Bounds the time of one decision. Later requests are planned once these have pods.
_MAX_PLANNED_REQUESTS = 32
_ENLARGED_SUFFIX = "/enlarged"
# A group's two node types share its headroom through a limit of this name.
_HEADROOM_PREFIX = "headroom/"


class EnlargedLaunch(Struct, frozen=True, kw_only=True):
    group: WorkerGroup
    """The group with the size of its next pods."""
    blocked_count: int = 0
    """How many more such pods only a quota prevents."""


class PodSizing(Struct, frozen=True, kw_only=True):
    packing: PackingResult
    """The packing with the enlarged pods among its launches, and without their requests among the unmet ones."""
    remaining_limits: RemainingLimits
    launches: frozendict[str, EnlargedLaunch] = frozendict()


class _Candidate(Struct, frozen=True, kw_only=True):
    """A group whose pods may be enlarged."""

    target: Target
    ceiling: Ceiling
    ceiling_type: NodeType


def plan_pod_sizes(
    inputs: ScalingInput,
    state: ClusterResourceState,
    targets: Sequence[Target],
    packing: PackingResult,
    limits: RemainingLimits,
    stalled: StalledReplicas,
    backoffs: Mapping[str, GroupBackoff],
) -> PodSizing:
    """Launch enlarged pods for those of `packing.unmet` that fit no template, but fit a ceiling."""
    sizing = PodSizing(packing=packing, remaining_limits=limits)
    targets = [target for target in targets if target.group.index is not None]
    candidates = [
        _Candidate(target=target, ceiling=ceiling, ceiling_type=build_ceiling_type(target.group, ceiling))
        for target in targets
        if (ceiling := get_ceiling(inputs, target.group)) and not find_enlargement_blocker(target)
    ]
    if not candidates:
        return sizing
    template_types = [build_node_type(target.group, 0) for target in targets]
    ceiling_types = [candidate.ceiling_type for candidate in candidates]
    oversized, others = [], []
    for unmet in packing.unmet:
        if not unmet.skipped and (shapes := _list_oversized_shapes(unmet.request, template_types, ceiling_types)):
            oversized.append((unmet, shapes))
        else:
            others.append(unmet)
    # Smaller requests can share the largest pods. But a size that admission rejects must not block the smaller ones.
    is_rejected = any(
        candidate.target.group.enlarged_creation_backoff_key in inputs.failures for candidate in candidates
    )
    oversized.sort(key=lambda entry: max(map(_estimate_shape_price, entry[1])), reverse=not is_rejected)
    sizing = replace(sizing, packing=replace(packing, unmet=tuple(others)))
    for unmet, shapes in oversized[:_MAX_PLANNED_REQUESTS]:
        enlarged = [
            (candidate.target, build_enlarged_group(inputs, candidate.target.group, fitting, candidate.ceiling))
            for candidate in candidates
            if (fitting := [shape for shape in shapes if list_feasible_groups(shape, [candidate.ceiling_type])])
        ]
        sizing = _plan_request(inputs, state, targets, sizing, unmet, enlarged, stalled, backoffs)
    return sizing


def apply_enlarged_launch(target: Target, launch: EnlargedLaunch) -> Target:
    """Return `target` with its pending replicas at the size of `launch`."""
    return replace(
        target,
        enlarged_group=launch.group,
        annotated_count=target.pending_count,
        blocked_enlarged_count=launch.blocked_count,
        launch_reason=target.launch_reason and f"{target.launch_reason}, enlarged beyond its template",
    )


def explain_ceiling(inputs: ScalingInput, targets: Sequence[Target], request: ResourceShape | GangRequest) -> str:
    """Return a sentence on how `maxPodSize` could make the infeasible `request` run, or "" if no size would."""
    if inputs.mode != "BuiltIn":
        return ""
    template_types = [build_node_type(target.group, 0) for target in targets]
    matches = [
        target
        for target in targets
        if _list_oversized_shapes(
            request,
            template_types,
            [build_ceiling_type(target.group, dict.fromkeys(list_raisable_resources(target.group), math.inf))],
        )
    ]
    for target in matches:
        if inputs.policy.get_group_policy(name := target.group.name).max_pod_size:
            if blocker := find_enlargement_blocker(target):
                return f" The RayPolicy's maxPodSize does not apply to group {name}: {blocker}."
            return f" Or raise the RayPolicy's groups[{name}].maxPodSize, which is too small for it."
    if any(not find_enlargement_blocker(target) for target in matches):
        return " Or set groups[].maxPodSize in a RayPolicy, which allows larger pods for such requests."
    return ""


def _list_oversized_shapes(
    request: ResourceShape | GangRequest, template_types: Sequence[NodeType], ceiling_types: Sequence[NodeType]
) -> list[ResourceShape]:
    """List the shapes that fit only a ceiling, in the first alternative of `request` whose shapes all fit."""
    if list_feasible_groups(request, template_types):
        return []
    for shapes in iterate_host_shapes(request):
        oversized = [shape for shape in shapes if not list_feasible_groups(shape, template_types)]
        if all(list_feasible_groups(shape, ceiling_types) for shape in oversized):
            return oversized
    return []


def _estimate_shape_price(shape: ResourceShape) -> float:
    return estimate_price({name.lower(): amount for name, amount in shape.resources})


def _plan_request(
    inputs: ScalingInput,
    state: ClusterResourceState,
    targets: Sequence[Target],
    sizing: PodSizing,
    unmet: UnmetRequest,
    enlarged: Sequence[tuple[Target, WorkerGroup]],
    stalled: StalledReplicas,
    backoffs: Mapping[str, GroupBackoff],
) -> PodSizing:
    """Add to `sizing` the pods for `unmet`, which each of `enlarged` fits wholly or in part."""
    packing, limits, request = sizing.packing, sizing.remaining_limits, unmet.request
    headrooms = {
        target.group.name: max(target.compute_headroom() - packing.launch.get(target.group.name, 0), 0)
        for target in targets
    }
    healthy = [
        (target, group)
        for target, group in enlarged
        if headrooms[group.name]
        and reserve_replicas(limits, group, 1).replica_count
        and not _is_failing(inputs, target, group, stalled, backoffs)
    ]
    hosts: list[ExistingNode] = []
    node_types: list[NodeType] = []
    if isinstance(request, GangRequest):
        demand = ResourceDemand(gangs=tuple(replace(request, id=f"{request.id}/{n}") for n in range(unmet.count)))
        # A gang's other bundles need hosts too. The next reconcile launches them, once the gang is feasible.
        hosts += build_non_worker_hosts(inputs, state)[0]
        node_types += (_build_shared_type(target.group, "", headrooms) for target in targets)
    elif unmet.requested:
        demand = ResourceDemand(requested={request: unmet.count})
    else:
        demand = ResourceDemand(shapes={request: unmet.count})
    # Stalled pods count as capacity only where no other group can provision.
    replicas = (
        (target.group, replica)
        for target in targets
        for replica in target.selection.active
        if (not healthy if replica.name in stalled else bool(demand.gangs))
    )
    hosts = [host for host in (*hosts, *build_replica_hosts(inputs, replicas)[0]) if host.name not in packing.needed]
    shared_limits = limits | {_HEADROOM_PREFIX + name: float(count) for name, count in headrooms.items()}

    def pack_onto(groups: Sequence[tuple[Target, WorkerGroup]], remaining: RemainingLimits) -> PackingResult:
        enlarged_types = [_build_shared_type(group, _ENLARGED_SUFFIX, headrooms) for _, group in groups]
        return pack_demand(demand, hosts, [*node_types, *enlarged_types], remaining)

    result = pack_onto(healthy or enlarged, shared_limits)
    if healthy and not result.launch and len(healthy) < len(enlarged):
        result = pack_onto(enlarged, shared_limits)
    unrestricted = result
    if any(entry.blocking_limit.startswith(QUOTA_LIMIT_PREFIX) for entry in result.unmet):
        own_limits = {name: amount for name, amount in shared_limits.items() if not name.startswith(QUOTA_LIMIT_PREFIX)}
        unrestricted = pack_onto(healthy or enlarged, frozendict(own_limits))

    launch, served, launches = dict(packing.launch), dict(packing.served), dict(sizing.launches)
    quota_blocked_names = {
        name for entry in packing.unmet if entry.blocking_limit.startswith(QUOTA_LIMIT_PREFIX) for name in entry.groups
    }
    for target, group in enlarged:
        name, type_name = group.name, group.name + _ENLARGED_SUFFIX
        count = result.launch.get(type_name, 0)
        # A quota claim holds one size per group.
        blocked_count = 0 if name in quota_blocked_names else max(unrestricted.launch.get(type_name, 0) - count, 0)
        is_launching = name in launch or target.pending_count or (name in launches and not count)
        if (count or blocked_count) and not is_launching:
            launches[name] = EnlargedLaunch(group=group, blocked_count=blocked_count)
            if count:
                launch[name], served[name] = count, result.served.get(type_name, ())
                limits = reserve_replicas(limits, group, count).remaining_limits
    # A group that was left out as unhealthy is tried once the others are full.
    remaining = () if result.launch else tuple(_restore_names(entry, request) for entry in result.unmet)
    packing = PackingResult(
        launch=frozendict(launch),
        served=frozendict(served),
        needed=packing.needed | result.needed,
        unmet=(*packing.unmet, *remaining),
    )
    return PodSizing(packing=packing, remaining_limits=limits, launches=frozendict(launches))


def _is_failing(
    inputs: ScalingInput,
    target: Target,
    enlarged_group: WorkerGroup,
    stalled: StalledReplicas,
    backoffs: Mapping[str, GroupBackoff],
) -> bool:
    return (
        check_backoff(inputs.now, backoffs.get(enlarged_group.name))[0]
        or any(find_creation_blocker(inputs, group, target.selection) for group in (target.group, enlarged_group))
        or any(replica.name in stalled for replica in target.selection.active)
    )


def _build_shared_type(group: WorkerGroup, suffix: str, headrooms: Mapping[str, int]) -> NodeType:
    node_type = build_node_type(group, headrooms[group.name])
    return replace(node_type, name=group.name + suffix, usage={**node_type.usage, _HEADROOM_PREFIX + group.name: 1.0})


def _restore_names(unmet: UnmetRequest, request: ResourceShape | GangRequest) -> UnmetRequest:
    """Replace the names that only `_plan_request` uses."""
    return replace(
        unmet,
        request=request,
        groups=tuple(dict.fromkeys(name.removesuffix(_ENLARGED_SUFFIX) for name in unmet.groups)),
        excluded_groups=tuple(name.removesuffix(_ENLARGED_SUFFIX) for name in unmet.excluded_groups),
        blocking_limit="" if unmet.blocking_limit.startswith(_HEADROOM_PREFIX) else unmet.blocking_limit,
        needs_enlarged_pod=True,
    )
