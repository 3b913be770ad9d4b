"""The poll request for a head, with the autoscaling state that Ray and `ray status` read."""

from collections.abc import Sequence

from msgspec.structs import replace

from rayward.api.scaling_status import AutoscalerStatus, UnmetDemand
from rayward.core.packing.feasibility import list_feasible_groups
from rayward.core.packing.types import NodeType, PackingResult, UnmetRequest
from rayward.core.pods.diagnosis import diagnose_pod
from rayward.core.ray.state import AutoscalingState, ClusterResourceState, GangRequest, PollRequest, ResourceShape
from rayward.core.scaling.driver_messages import list_driver_messages
from rayward.core.scaling.group_backoff import compute_backoff_start, find_creation_blocker
from rayward.core.scaling.inputs import ScalingInput
from rayward.core.scaling.packing_input import build_node_type
from rayward.core.scaling.pipeline import ScalingResult
from rayward.core.scaling.results import Target
from rayward.core.scaling.status import INFEASIBLE


def build_poll_request(
    inputs: ScalingInput, result: ScalingResult, status: AutoscalerStatus, *, was_autoscaled: bool
) -> PollRequest | None:
    """Build the request. `was_autoscaled` is whether the head was started for the built-in autoscaler."""
    targets, packing = result.targets, result.packing
    if inputs.mode == "BuiltIn":
        return PollRequest(
            poll_rate="scaling",
            actors=result.effects.needs_actors,
            driverless_work=inputs.cluster.spec.idle_termination_options is not None,
            report=None if packing is None else _build_autoscaling_state(inputs, result, packing, status.unmet),
            messages=list_driver_messages(inputs, status, targets),
            deletes_config=True,
            backlog=compute_backlog(result),
        )
    if inputs.mode == "Sidecar" and not result.effects.needs_ray_state:
        return PollRequest(poll_rate="read-only")
    # Once autoscaling is turned off, an empty report replaces the last one.
    is_off = inputs.mode == "Off"
    report = AutoscalingState() if is_off and was_autoscaled else None
    if result.effects.needs_ray_state:
        return PollRequest(
            poll_rate="scaling", actors=result.effects.needs_actors, report=report, deletes_config=is_off
        )
    if report or any(target.selection.active for target in targets):
        return PollRequest(poll_rate="background", report=report, deletes_config=True)
    return None


def compute_backlog(result: ScalingResult) -> frozenset[ResourceShape]:
    """Return the shapes whose count cannot affect the decision. While a replica is starting, every count can."""
    if (packing := result.packing) is None or any(
        sum(replica.joined for replica in target.selection.active) < target.replicas for target in result.targets
    ):
        return frozenset()
    return frozenset(
        unmet.request for unmet in packing.unmet if isinstance(unmet.request, ResourceShape) and not unmet.requested
    )


def _build_autoscaling_state(
    inputs: ScalingInput, result: ScalingResult, packing: PackingResult, unmet_demand: Sequence[UnmetDemand]
) -> AutoscalingState:
    infeasible = [unmet for unmet in packing.unmet if unmet.infeasible]
    shapes = [(unmet.request, unmet) for unmet in infeasible if isinstance(unmet.request, ResourceShape)]
    state, targets = inputs.ray_state, result.targets
    # `ray status` prints failures but not infeasible requests, so those are also reported as failures.
    failures = [(name, backoff.message, compute_backoff_start(backoff)) for name, backoff in result.backoffs.items()]
    failures += [
        (f"infeasible ({demand.request})", demand.message, 0.0)
        for demand in unmet_demand
        if demand.reason == INFEASIBLE
    ]
    # A policy that cannot be read may have a maxPodSize that fits the requests.
    is_policy_known = not inputs.policy.read_error
    return AutoscalingState(
        starting=tuple(
            (pod.name, target.group.name, pod.ip, diagnose_pod(pod).clause)
            for target in targets
            for replica in target.selection.active
            for pod in replica.unjoined_pods
        ),
        launching=tuple(
            (target.group.name, target.pending_count * target.group.host_count)
            for target in targets
            if target.pending_count and not find_creation_blocker(inputs, target.group, target.selection)
        ),
        failed=tuple(failures),
        infeasible=_list_early_exit_shapes(state, targets, infeasible)
        if state and infeasible and is_policy_known
        else (),
        infeasible_gangs=tuple(unmet.request for unmet in infeasible if isinstance(unmet.request, GangRequest)),
        infeasible_requested=tuple((shape, unmet.count) for shape, unmet in shapes if unmet.requested),
    )


def _list_early_exit_shapes(
    state: ClusterResourceState, targets: Sequence[Target], infeasible: Sequence[UnmetRequest]
) -> tuple[ResourceShape, ...]:
    """List the shapes for the only list that Ray acts on. It compares resources and ignores label selectors.

    So a shape is omitted while a feasible request with the same resources is pending, which Ray would fail too.
    """
    requests = [unmet.request for unmet in infeasible if not unmet.requested]
    shapes = dict.fromkeys(request for request in requests if isinstance(request, ResourceShape))
    feasible_resources = {shape.resources for shape in state.demand.shapes if shape not in shapes}
    if gangs := dict.fromkeys(replace(request, id="") for request in requests if isinstance(request, GangRequest)):
        node_types = [build_node_type(target.group, 0) for target in targets if target.group.index is not None]
        node_types += [NodeType(name=name, resources=node.total) for name, node in state.nodes.items()]
        bundles = dict.fromkeys(ResourceShape(bundle.resources) for gang in gangs for bundle in gang.options[0])
        shapes |= dict.fromkeys(bundle for bundle in bundles if not list_feasible_groups(bundle, node_types))
        for gang in state.demand.gangs:
            if gang.id in state.demand.gang_tasks and replace(gang, id="") in gangs:
                shapes |= dict.fromkeys(sorted(state.demand.gang_tasks[gang.id]))
    return tuple(shape for shape in shapes if shape.resources not in feasible_resources)
