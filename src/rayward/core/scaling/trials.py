"""Stage 2, trials: one replica for unmet demand that a group of unknown shape may satisfy.

Once the replica has joined Ray, the group's shape is known (see `shapes`), so a template has at most one trial.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, islice

from msgspec import Struct
from msgspec.structs import replace

from rayward.api import well_known
from rayward.core.builders.undeclared import UndeclaredShape
from rayward.core.packing.feasibility import (
    NODE_IDENTITY_LABELS,
    describe_request,
    is_cpu_request,
    iterate_host_shapes,
    list_feasible_groups,
)
from rayward.core.packing.limits import RemainingLimits
from rayward.core.packing.types import NodeType, PackingResult, UnmetRequest
from rayward.core.ray.state import (
    ACCELERATOR_TYPE_PREFIX,
    ClusterResourceState,
    GangRequest,
    LabelConstraint,
    ResourceDemand,
    ResourceShape,
)
from rayward.core.scaling.group_backoff import StalledReplicas, check_backoff, find_creation_blocker
from rayward.core.scaling.inputs import ScalingInput
from rayward.core.scaling.limits import reserve_replicas
from rayward.core.scaling.packing_input import build_node_type, build_non_worker_hosts, get_retention_key
from rayward.core.scaling.replica import Replica
from rayward.core.scaling.results import Target

# Bounds the time of one decision. Later requests are considered once the groups for these have been tried.
_MAX_CHECKS = 5000


class Trials(Struct, frozen=True, kw_only=True):
    packing: PackingResult
    """The packing with the trials' launches and hosts, and without the infeasible requests that wait for a trial."""
    remaining_limits: RemainingLimits
    launched_groups: frozenset[str] = frozenset()


class _Candidate(Struct, frozen=True, kw_only=True):
    """A group whose shape is unknown."""

    target: Target
    node_type: NodeType
    undeclared: UndeclaredShape
    replica: Replica | None
    """The starting replica that will show the shape."""
    started: bool
    """Whether such a replica exists or is about to be created."""
    failing: bool


def defer_cpu_demand(
    demand: ResourceDemand, targets: Sequence[Target], healthy_targets: Sequence[Target], limits: RemainingLimits
) -> tuple[ResourceDemand, tuple[UnmetRequest, ...]]:
    """Split off the CPU requests that would launch accelerators, although an untried group without any may fit them.

    Return the rest of `demand`, and those requests as input for `plan_trials`.
    """
    untried = [
        (node_type, group.template.undeclared)
        for target in healthy_targets
        if (group := target.group).template.undeclared
        and not (node_type := build_node_type(group, 0)).accelerators
        and (
            any(not (replica.joined or replica.outdated) for replica in target.selection.active)
            or (target.compute_headroom() and reserve_replicas(limits, group, 1).replica_count)
        )
    ]
    node_types = [build_node_type(target.group, 0) for target in targets] if untried else []
    cpu_types = [node_type for node_type in node_types if not node_type.accelerators]
    if len(cpu_types) == len(node_types):
        return demand, ()

    def is_deferred(request: ResourceShape | GangRequest) -> bool:
        shapes = next(iterate_host_shapes(request), [])
        if not all(map(is_cpu_request, shapes)):
            return False
        oversized = [shape for shape in shapes if not list_feasible_groups(shape, cpu_types)]
        return (
            bool(oversized)
            and bool(list_feasible_groups(request, node_types))
            and all(any(may_fit_undeclared(shape, *candidate) for candidate in untried) for shape in oversized)
        )

    requests = chain(
        (UnmetRequest(request=shape, count=count) for shape, count in demand.shapes.items()),
        (UnmetRequest(request=shape, count=count, requested=True) for shape, count in demand.requested.items()),
        (UnmetRequest(request=gang, count=1) for gang in demand.gangs),
    )
    deferred = tuple(entry for entry in islice(requests, _MAX_CHECKS // len(node_types)) if is_deferred(entry.request))
    if not deferred:
        return demand, ()
    keys = {(entry.request, entry.requested) for entry in deferred}
    remainder = replace(
        demand,
        shapes={shape: count for shape, count in demand.shapes.items() if (shape, False) not in keys},
        requested={shape: count for shape, count in demand.requested.items() if (shape, True) not in keys},
        gangs=tuple(gang for gang in demand.gangs if (gang, False) not in keys),
    )
    return remainder, deferred


def plan_trials(
    inputs: ScalingInput,
    state: ClusterResourceState,
    targets: Sequence[Target],
    packing: PackingResult,
    limits: RemainingLimits,
    stalled: StalledReplicas,
) -> Trials:
    """For each of `packing.unmet`, try one group at a time, and the next only if that one fails to provision."""
    unknown = [target for target in targets if target.group.template.undeclared]
    if not (unknown and packing.unmet):
        return Trials(packing=packing, remaining_limits=limits)
    candidates = [_build_candidate(inputs, target, packing, stalled) for target in unknown]
    candidates.sort(key=_get_preference_key)
    known_types = [build_node_type(target.group, 0) for target in targets]
    known_types += [
        NodeType(name="", resources=host.total, labels=host.labels) for host in build_non_worker_hosts(inputs, state)[0]
    ]
    served: dict[str, tuple[tuple[str, int], ...]] = {}
    needed, unmet_requests = set(packing.needed), []
    for index, unmet in enumerate(packing.unmet):
        checked = not unmet.skipped and index * len(candidates) < _MAX_CHECKS
        matches = _list_matches(unmet, candidates, known_types) if checked else []
        matches = [match for match in matches if not (unmet.excluded_groups and match.node_type.accelerators)]
        needed.update(pod.name for match in matches if match.replica for pod in match.replica.pods)
        launchable = [
            match
            for match in matches
            if match.started
            or match.node_type.name in served
            or (match.target.compute_headroom() and reserve_replicas(limits, match.target.group, 1).replica_count)
        ]
        if launchable and not any(match.node_type.name in served for match in launchable):
            healthy = [match for match in launchable if not match.failing]
            choice = min(healthy or launchable, key=lambda match: not match.started)
            if not choice.started:
                served[choice.node_type.name] = ((describe_request(unmet.request), unmet.count),)
                limits = reserve_replicas(limits, choice.target.group, 1).remaining_limits
        if not matches or unmet.groups:
            unmet_requests.append(unmet)
        elif not launchable:
            names = tuple(match.node_type.name for match in matches)
            limit = reserve_replicas(limits, matches[0].target.group, 1).exhausted_limit
            unmet_requests.append(replace(unmet, infeasible=False, groups=names, blocking_limit=limit))
    packing = PackingResult(
        launch=packing.launch | dict.fromkeys(served, 1),
        served=packing.served | served,
        needed=frozenset(needed),
        unmet=tuple(unmet_requests),
    )
    return Trials(packing=packing, remaining_limits=limits, launched_groups=frozenset(served))


def _build_candidate(
    inputs: ScalingInput, target: Target, packing: PackingResult, stalled: StalledReplicas
) -> _Candidate:
    group = target.group
    starting = (
        replica for replica in target.selection.active if not (replica.joined or replica.outdated or replica.size)
    )
    replica = min(starting, key=lambda replica: (replica.name in stalled, get_retention_key(replica)), default=None)
    if replica:
        failing = replica.name in stalled
    else:
        backed_off, _ = check_backoff(inputs.now, inputs.backoffs.get(group.name))
        failing = backed_off or find_creation_blocker(inputs, group, target.selection) is not None
    return _Candidate(
        target=target,
        node_type=build_node_type(group, 0),
        undeclared=group.template.undeclared,
        replica=replica,
        started=bool(replica or packing.launch.get(group.name) or (target.pending_count and group.pod_headroom)),
        failing=failing,
    )


def _get_preference_key(candidate: _Candidate) -> tuple[bool, int, float]:
    node_type = candidate.node_type
    return bool(node_type.accelerators), -node_type.priority, node_type.price


def _list_matches(
    unmet: UnmetRequest, candidates: Sequence[_Candidate], known_types: Sequence[NodeType]
) -> list[_Candidate]:
    """List the `candidates` that may fit `unmet.request`, or a bundle of it if each of the others has a group."""
    request = unmet.request
    for shapes in iterate_host_shapes(request):
        if isinstance(request, GangRequest) and (key := request.topology_label):
            domains = frozenset(node_type.labels[key] for node_type in known_types if key in node_type.labels)
            shapes = [shape.with_constraints((LabelConstraint(key, domains),)) for shape in shapes]
        matches = {
            shape: [entry for entry in candidates if may_fit_undeclared(shape, entry.node_type, entry.undeclared)]
            for shape in shapes
        }
        unplaceable = [shape for shape in shapes if not list_feasible_groups(shape, known_types)]
        if all(matches[shape] for shape in unplaceable):
            names = {match.node_type.name for shape in unplaceable or shapes for match in matches[shape]}
            if names:
                return [candidate for candidate in candidates if candidate.node_type.name in names]
    return []


def may_fit_undeclared(shape: ResourceShape, node_type: NodeType, undeclared: UndeclaredShape) -> bool:
    """Return whether it depends on `undeclared` if `shape` fits `node_type`, and a trial is worth its price."""
    labels = {key: value for key, value in node_type.labels.items() if key not in undeclared.labels}
    resources = tuple(
        (name, amount)
        for name, amount in shape.resources
        if not undeclared.contains_resource(name) or _selects_other_model(name, labels)
    )
    selectors = tuple(
        tuple(
            rule
            for rule in selector
            if rule.key not in undeclared.labels
            and (not undeclared.custom_labels or rule.key in labels or rule.key in NODE_IDENTITY_LABELS)
        )
        for selector in shape.selectors
    )
    if not list_feasible_groups(ResourceShape(resources, selectors), [node_type]):
        return False
    if list_feasible_groups(shape, [node_type]):
        return False
    if node_type.accelerators and is_cpu_request(shape):
        # The spec fits such a request, except that an unknown label may have a value that the request excludes.
        return bool(list_feasible_groups(shape, [replace(node_type, labels=labels)]))
    return True


def _selects_other_model(resource_name: str, labels: Mapping[str, str]) -> bool:
    """Return whether `resource_name` is an accelerator model other than the one in `labels`, in any spelling."""
    label = labels.get(well_known.ACCELERATOR_TYPE)
    if not (label and resource_name.startswith(ACCELERATOR_TYPE_PREFIX)):
        return False
    first, second = (
        re.sub(r"[\W_]", "", text).lower() for text in (label, resource_name.removeprefix(ACCELERATOR_TYPE_PREFIX))
    )
    return first not in second and second not in first
