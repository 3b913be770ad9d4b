"""Explaining a finished decision: why demand waits, why a group is below its target, and why each worker remains."""

from collections import Counter
from collections.abc import Sequence

from rayward.api.quantity import format_quantity
from rayward.api.scaling_status import GroupBackoff, RetainedWorker, UnmetDemand, WorkerGroupStatus
from rayward.core.formatting import format_count, format_list, truncate_text
from rayward.core.packing.feasibility import describe_request, explain_infeasible
from rayward.core.packing.model import MAX_GANG_SHAPES, MAX_SHAPES
from rayward.core.packing.planner import count_missing_requests
from rayward.core.packing.types import ExistingNode, PackingResult, UnmetRequest
from rayward.core.plan import Cause
from rayward.core.pods.diagnosis import diagnose_pod
from rayward.core.ray.state import ClusterResourceState, GangRequest, compute_object_bytes
from rayward.core.scaling.fallback import is_pending_replacement
from rayward.core.scaling.group_backoff import find_creation_blocker
from rayward.core.scaling.idle_timeout import get_idle_timeout
from rayward.core.scaling.inputs import ScalingInput
from rayward.core.scaling.limits import build_limit_cause, build_max_replicas_cause
from rayward.core.scaling.packing_input import build_node_type
from rayward.core.scaling.ranking import rank_victims
from rayward.core.scaling.removal import find_idle_stop_rejection
from rayward.core.scaling.replica import Replica, is_pod_outdated, is_user_resource
from rayward.core.scaling.results import GroupDecision, Target
from rayward.core.scaling.shape_mismatch import explain_shape_mismatch
lazy from rayward.core.scaling.pod_sizing import explain_ceiling

INFEASIBLE = "Infeasible"
WORKERS_STARTING = "WorkersStarting"
_MAX_UNMET_REQUESTS = 10
_MAX_RESOURCES = 6
# Both apply to the whole cluster, and are divided among its groups.
_MAX_LISTED_WORKERS, _MAX_RANKED_WORKERS = 40, 200


def list_unmet_demand(
    inputs: ScalingInput, decisions: Sequence[GroupDecision], packing: PackingResult
) -> tuple[UnmetDemand, ...]:
    """List unplanned requests first, then infeasible ones. A request that only waits for a busy node is omitted."""
    decisions = [decision for decision in decisions if decision.target.group.index is not None]
    targets = [decision.target for decision in decisions]
    blocked: list[UnmetRequest] = []
    waiting: list[UnmetRequest] = []
    for unmet in packing.unmet:
        (blocked if unmet.infeasible or unmet.groups or unmet.excluded_groups or unmet.skipped else waiting).append(
            unmet
        )
    blocked += [
        unmet for unmet in waiting[:_MAX_UNMET_REQUESTS] if explain_shape_mismatch(inputs, targets, unmet.request)
    ]
    blocked.sort(key=lambda unmet: (not unmet.skipped, not unmet.infeasible, -unmet.count))
    return tuple(_build_unmet_demand(inputs, decisions, unmet) for unmet in blocked[:_MAX_UNMET_REQUESTS])


def count_waiting_requests(state: ClusterResourceState) -> int:
    """Count the pending requests, and the bundles of `request_resources` for which Ray has no capacity yet."""
    if not state.demand.requested:
        return state.demand.pending_count
    hosts = [
        ExistingNode(name=name, group="", replica=name, total=node.total, free=node.total, labels=node.labels)
        for name, node in state.nodes.items()
        if node.state in ("RUNNING", "IDLE")
    ]
    return state.demand.pending_count + count_missing_requests(state.demand.requested, hosts)


def find_scaling_limit(inputs: ScalingInput, target: Target) -> Cause | None:
    """Return the cause that limits the group of `target` to less than its requested size."""
    if blocker := _find_effective_blocker(inputs, target):
        return blocker
    unscheduled = [(replica, pod) for replica in target.selection.active for pod in replica.pods if pod.unscheduled]
    for replica, pod in unscheduled:
        if not (pod.node or pod.gated or is_pending_replacement(target, replica)):
            provisioning = (
                " A node is being provisioned." if pod.metadata.uid in inputs.node_hints.awaiting_uids else ""
            )
            return Cause("Unschedulable", f"pod {pod.name} {diagnose_pod(pod).clause}.{provisioning}".rstrip("."))
    group = target.group
    if inputs.mode != "BuiltIn" and not group.inactive_reason and group.spec.replicas > group.max_replicas:
        cause = build_max_replicas_cause(target)
        return Cause(cause.reason, f"replicas is {group.spec.replicas:,}, but {cause.message}")
    return None


def find_deficit_cause(inputs: ScalingInput, target: Target) -> Cause | None:
    """Return the cause if fewer than `target.replicas` replicas are ready."""
    active = target.selection.active
    ready_count = sum([replica.ready and target.group.is_complete(replica) for replica in active])
    if ready_count >= target.replicas:
        return None
    # No work waits for the replacements of a fallback group's workers.
    if inputs.mode == "BuiltIn" and len(inputs.groups) > 1:
        active = tuple(replica for replica in active if replica.ready or not is_pending_replacement(target, replica))
    optional_count = len(target.selection.active) - len(active) + target.pending_replacement_count
    if ready_count >= target.replicas - optional_count:
        return None
    if blocker := _find_effective_blocker(inputs, target):
        return blocker
    for pod in (pod for replica in active for pod in replica.pods if not pod.ready):
        if (diagnosis := diagnose_pod(pod)).stalled:
            return Cause(diagnosis.reason, f"pod {pod.name} {diagnosis.clause}")
    return Cause(WORKERS_STARTING, "its workers are starting")


def build_group_status(
    inputs: ScalingInput, decision: GroupDecision, backoff: GroupBackoff | None
) -> WorkerGroupStatus:
    target = decision.target
    group, active = target.group, target.selection.active
    active_pods = [pod for replica in active for pod in replica.pods]
    removed_pods = [pod for replica in target.selection.removed for pod in replica.pods]
    remaining_pods = [pod for pod in group.pods if not pod.terminating]
    ready_count = sum(pod.ready for pod in active_pods)
    cause = find_scaling_limit(inputs, target) or find_deficit_cause(inputs, target) or _find_rejection(inputs, target)
    inactive_message = f"it {group.inactive_reason}" if group.inactive_reason else ""
    retention_causes = {replica.name: _explain_retention(inputs, target, replica) for replica in active}
    ranked_count = max(_MAX_RANKED_WORKERS * len(group.pods) // max(inputs.pod_count, 1), 10)
    listed_count = min(_MAX_LISTED_WORKERS // len(inputs.groups), 10)
    victims, _ = rank_victims(inputs, group, sorted(active, key=lambda replica: replica.busy)[:ranked_count], None)
    next_victims = [(replica.name, retention_causes[replica.name]) for replica in victims[:listed_count]]
    return WorkerGroupStatus(
        name=group.name,
        desired=target.replicas * group.host_count,
        starting=len(active_pods) - ready_count,
        ready=ready_count,
        draining=sum(not pod.terminating and not pod.ended for pod in removed_pods),
        terminating=len(group.pods) - len(remaining_pods),
        outdated=sum(is_pod_outdated(pod, group.template.template_hash) for pod in remaining_pods),
        price_per_hour=round(group.total_usage["pricePerHour"], 4),
        used=_format_resource_usage(active),
        kept=dict(sorted(Counter(retention.reason for retention in retention_causes.values()).items())),
        next_to_go=tuple(
            RetainedWorker(pod=name, reason=retention.reason, message=retention.message)
            for name, retention in next_victims
        ),
        message=decision.rollout_status or (cause.message if cause else inactive_message),
        return_message=target.return_status,
        unavailable=backoff,
    )


def _build_unmet_demand(inputs: ScalingInput, decisions: Sequence[GroupDecision], unmet: UnmetRequest) -> UnmetDemand:
    request = describe_request(unmet.request)
    if unmet.requested:
        demand = f"request_resources asks for {unmet.count:,} x ({request})"
    elif isinstance(unmet.request, GangRequest):
        demand = f"{format_count(unmet.count, 'placement group')} waiting ({request})"
    else:
        demand = f"{unmet.count:,} {'task or actor' if unmet.count == 1 else 'tasks or actors'} waiting for {request}"
    if unmet.skipped:
        limit = MAX_GANG_SHAPES if isinstance(unmet.request, GangRequest) else MAX_SHAPES
        cause = Cause(
            "TooManyShapes",
            f"No worker is launched yet for {format_count(unmet.count, 'request')} such as {request}: the demand has "
            f"more than {limit:,} different shapes. Round resource amounts, such as memory, to fewer values.",
        )
    elif unmet.excluded_groups and not unmet.groups:
        cause = Cause(
            "AcceleratorsExcluded",
            f"{demand} more than the cluster can provide, so no accelerator is launched for it. Request less, or add "
            f"a group without accelerators beside {format_list(unmet.excluded_groups)}.",
        )
    elif not unmet.groups and (
        mismatch := explain_shape_mismatch(inputs, [decision.target for decision in decisions], unmet.request)
    ):
        cause = Cause(INFEASIBLE if unmet.infeasible else "WorkersDiffer", f"{demand}. {mismatch}")
    elif unmet.infeasible:
        node_types = [build_node_type(decision.target.group, 0) for decision in decisions]
        ceiling_hint = explain_ceiling(inputs, [decision.target for decision in decisions], unmet.request)
        cause = Cause(INFEASIBLE, f"{demand}. {explain_infeasible(unmet.request, node_types)}{ceiling_hint}")
    else:
        blockers = {
            decision.target.group.name: _explain_missing_headroom(inputs, decision, unmet)
            for decision in decisions
            if decision.target.group.name in unmet.groups
        }
        clauses = [f"group {name} could run that, but {blocker.message}" for name, blocker in blockers.items()]
        cause = Cause(next(iter(blockers.values())).reason, f"{demand}: {format_list(clauses, 3, '; ')}.")
    return UnmetDemand(
        request=request, count=unmet.count, reason=cause.reason, message=truncate_text(cause.message, 900)
    )


def _explain_missing_headroom(inputs: ScalingInput, decision: GroupDecision, unmet: UnmetRequest) -> Cause:
    if decision.target.group.inactive_reason:
        return Cause("GroupSuspended", "it is suspended; remove its `suspend` to resume it")
    if unmet.blocking_limit and decision.target.compute_headroom(decision.created_pod_count):
        return build_limit_cause(inputs, decision.target.group, unmet.blocking_limit)
    return build_max_replicas_cause(decision.target)


def _find_effective_blocker(inputs: ScalingInput, target: Target) -> Cause | None:
    """Return the creation blocker only if the group lacks complete replicas."""
    if not (inputs.failures or target.selection.blocker):
        return None
    blocker = find_creation_blocker(inputs, target.launch_group, target.selection)
    required_count = target.replicas - target.pending_replacement_count
    return blocker if blocker and sum(map(target.group.is_complete, target.selection.active)) < required_count else None


def _find_rejection(inputs: ScalingInput, target: Target) -> Cause | None:
    for replica in target.selection.removed:
        if rejection := find_idle_stop_rejection(inputs, replica):
            message = truncate_text(rejection.message, 300)
            return Cause("DrainRefused", f"pod {replica.name} is reported idle, but was not stopped: {message}")
    return None


def _explain_retention(inputs: ScalingInput, target: Target, replica: Replica) -> Cause:
    if replica.do_not_disrupt:
        return Cause("DoNotDisrupt", "it is annotated rayward.io/do-not-disrupt")
    if inputs.mode != "BuiltIn":
        return Cause("Replicas", "the group's replicas asks for it")
    if inputs.ray_state is None:
        return Cause("RayUnknown", "Ray's state is not known, so nothing is removed as idle")
    if not replica.joined:
        return Cause("Starting", "it has not joined Ray yet")
    if replica.busy:
        return _explain_busy(replica)
    if error := inputs.ray.drivers_error:
        return Cause("RayUnknown", f"Ray's drivers cannot be listed, so nothing is removed as idle: {error}")
    if cause := target.retained.get(replica.name):
        return cause
    timeout = get_idle_timeout(inputs, target.group)
    return Cause("IdleTimeout", f"it is idle, and will be removed after {timeout} s")


def _explain_busy(replica: Replica) -> Cause:
    if replica.driver_node_ids:
        return Cause("Driver", "a driver runs on it")
    if any(node.placement_groups for node in replica.nodes):
        return Cause("PlacementGroup", "it holds a placement group")
    if any(map(compute_object_bytes, replica.nodes)) and not replica.compute_used_resources():
        return Cause("Objects", "it holds objects that are still referenced")
    return Cause("Busy", "it runs tasks or actors")


def _format_resource_usage(replicas: Sequence[Replica]) -> dict[str, str]:
    nodes = [node for replica in replicas for node in replica.nodes]
    names = sorted(filter(is_user_resource, set().union(*[node.total for node in nodes])))
    usage = {}
    for name in names[:_MAX_RESOURCES]:
        total = sum([node.total.get(name, 0) for node in nodes])
        used = total - sum([node.available.get(name, 0) for node in nodes])
        usage[name] = f"{_format_amount(name, max(used, 0))}/{_format_amount(name, total)}"
    return usage


def _format_amount(resource_name: str, amount: float) -> str:
    return format_quantity(int(amount), binary=True) if resource_name == "memory" else f"{amount:g}"
