"""A RayCluster's conditions. Each function returns updates, which `build_cluster_status` applies in order."""

from collections.abc import Sequence

from msgspec import Struct

from rayward.api import kinds
from rayward.api.pod import Pod
from rayward.api.scaling_status import UnmetDemand
from rayward.api.validation import summarize_errors
from rayward.core.cluster.head import HEAD_CREATION_KEY
from rayward.core.cluster.snapshot import ClusterSnapshot
from rayward.core.conditions import SPEC_VALID, build_invalid_spec_cause, find_condition, is_condition_true
from rayward.core.formatting import format_list
from rayward.core.plan import ActionFailure, Cause
from rayward.core.pods.diagnosis import diagnose_pod
from rayward.core.scaling.inputs import ScalingInput
from rayward.core.scaling.replica import is_pod_outdated
from rayward.core.scaling.results import Target
from rayward.core.scaling.status import INFEASIBLE, find_deficit_cause, find_scaling_limit
from rayward.core.timers import check_deadline

PROVISIONED = "RayClusterProvisioned"
# A head that is briefly slow should not cost two status writes and an event.
_UNREACHABLE_TIMEOUT_SECONDS = 3
# Condition reasons by event reason, in order of precedence.
_REPLICA_FAILURES = frozendict(
    {
        "FailedToCreateHeadPod": "FailedCreateHeadPod",
        "FailedToCreateWorkerPod": "FailedCreateWorkerPod",
        "FailedToDeleteHeadPod": "FailedDeleteHeadPod",
        "FailedToDeleteWorkerPod": "FailedDeleteWorkerPod",
    }
)


class ConditionUpdate(Struct, frozen=True, kw_only=True):
    type: str
    status: bool | None
    """None means Unknown."""
    cause: Cause
    events: tuple[Cause, ...] = ()
    record_change: bool = False
    """Whether `cause` is also recorded as an event if the condition changes."""


class ConditionRemoval(Struct, frozen=True, kw_only=True):
    type: str


type ConditionChange = ConditionUpdate | ConditionRemoval

AUTOSCALER_REMOVALS = (ConditionRemoval(type="AutoscalerReady"), ConditionRemoval(type="DemandInfeasible"))


def build_condition(condition_type: str, status: bool | None, reason: str, message: str = "") -> ConditionUpdate:
    return ConditionUpdate(type=condition_type, status=status, cause=Cause(reason, message))


def build_spec_condition(snapshot: ClusterSnapshot) -> ConditionUpdate:
    """Build SpecValid, which is true if the spec may be acted on."""
    running = bool(snapshot.pods or snapshot.cluster.status.state == "ready")
    errors = snapshot.spec_analysis.errors
    if blocking := [error for error in errors if error.is_blocking(running=running)]:
        cause = build_invalid_spec_cause(kinds.RAY_CLUSTER, blocking)
    elif errors:
        cause = Cause("SpecHasWarnings", summarize_errors(errors), warning=True)
    else:
        cause = Cause("SpecValid", "")
    return ConditionUpdate(type=SPEC_VALID, status=not blocking, cause=cause, record_change=cause.warning)


def build_head_condition(snapshot: ClusterSnapshot, head: Pod | None, blocker: Cause | None = None) -> ConditionUpdate:
    if head and head.ready and not blocker:
        message = ""
        if is_pod_outdated(head, snapshot.spec_analysis.head.template_hash):
            message = f"The template of head pod {head.name} is out of date; the edit applies once that pod is replaced"
        return build_condition("HeadPodReady", True, "HeadPodRunningAndReady", message)
    if head and not (blocker and blocker.reason == "MultipleHeadPods"):
        diagnosis = diagnose_pod(head)
        cause = Cause(diagnosis.reason, f"Head pod {head.name} {diagnosis.clause}")
    elif failure := snapshot.failures.get(HEAD_CREATION_KEY):
        cause = Cause("HeadPodNotFound", f"The head pod was rejected: {failure.message}")
    else:
        cause = blocker or Cause("HeadPodNotFound", "Head Pod not found")
    return ConditionUpdate(type="HeadPodReady", status=False, cause=cause)


def find_write_failure(snapshot: ClusterSnapshot) -> ActionFailure | None:
    """Return a rejected write other than the creation or deletion of a pod."""
    return next((failure for failure in _list_rejections(snapshot) if failure.reason not in _REPLICA_FAILURES), None)


def build_failure_conditions(snapshot: ClusterSnapshot, *, deleting_all: bool = False) -> tuple[ConditionChange, ...]:
    failures = _list_rejections(snapshot)
    replica_change: ConditionChange = ConditionRemoval(type="ReplicaFailure")
    pod_failures = (failure for reason in _REPLICA_FAILURES for failure in failures if failure.reason == reason)
    if pod_failure := next(pod_failures, None):
        reason = "FailedDeleteAllPods" if deleting_all else _REPLICA_FAILURES[pod_failure.reason]
        replica_change = build_condition("ReplicaFailure", True, reason, pod_failure.message)
    if write_failure := find_write_failure(snapshot):
        return replica_change, build_condition("WriteFailure", True, write_failure.reason, write_failure.message)
    return replica_change, ConditionRemoval(type="WriteFailure")


def list_unready_causes(
    inputs: ScalingInput, targets: Sequence[Target], head_condition: ConditionUpdate
) -> list[Cause]:
    """List why the cluster is not ready: the head first, and the groups that are merely starting last."""
    group_causes = [
        Cause(cause.reason, f"Group {target.group.name}: {cause.message}")
        for target in targets
        if (cause := find_deficit_cause(inputs, target))
    ]
    group_causes.sort(key=lambda cause: cause.reason == "WorkersStarting")
    return group_causes if head_condition.status else [head_condition.cause, *group_causes]


def build_ready_conditions(snapshot: ClusterSnapshot, unready_causes: Sequence[Cause]) -> tuple[ConditionUpdate, ...]:
    if not unready_causes:
        return (
            build_condition("Ready", True, "AllPodsReady"),
            build_condition(PROVISIONED, True, "AllPodRunningAndReadyFirstTime", "All pods have been ready"),
        )
    specific = (cause for cause in unready_causes if cause.reason not in ("ContainersNotReady", "WorkersStarting"))
    message = format_list([cause.message for cause in unready_causes], 3, ". ")
    ready = build_condition("Ready", False, next(specific, unready_causes[0]).reason, message)
    if is_condition_true(snapshot.cluster.status.conditions, PROVISIONED):
        return (ready,)
    return ready, build_condition(PROVISIONED, False, "RayClusterPodsProvisioning", "Not all pods have been ready yet")


def build_limit_condition(
    inputs: ScalingInput, targets: Sequence[Target], unmet: Sequence[UnmetDemand]
) -> ConditionUpdate:
    causes = [Cause(demand.reason, demand.message) for demand in unmet if demand.reason != INFEASIBLE]
    causes += [
        Cause(cause.reason, f"Group {target.group.name}: {cause.message}.")
        for target in targets
        if (cause := find_scaling_limit(inputs, target))
    ]
    if not causes:
        return build_condition("ScalingLimited", False, "NotLimited")
    reason, message = causes[0].reason, format_list([cause.message for cause in causes], 3, " ")
    events = (
        (Cause("ScalingLimited", message, warning=True),) if _is_new_reason(inputs, "ScalingLimited", reason) else ()
    )
    return ConditionUpdate(type="ScalingLimited", status=True, cause=Cause(reason, message), events=events)


def build_demand_condition(inputs: ScalingInput, unmet: Sequence[UnmetDemand]) -> ConditionUpdate:
    infeasible = [demand for demand in unmet if demand.reason == INFEASIBLE]
    if not infeasible:
        return build_condition("DemandInfeasible", False, "DemandFits")
    stored = inputs.cluster.status.autoscaler
    reported = {demand.request for demand in (stored.unmet if stored else ()) if demand.reason == INFEASIBLE}
    events = [
        Cause("DemandInfeasible", demand.message, warning=True)
        for demand in infeasible
        if demand.request not in reported
    ]
    cause = Cause("NoGroupFits", format_list([demand.message for demand in infeasible], 2, " "))
    return ConditionUpdate(type="DemandInfeasible", status=True, cause=cause, events=tuple(events[:3]))


def check_head_connection(inputs: ScalingInput) -> tuple[Cause | None, float | None]:
    """Return why the connection to the head is lost, if it is, and when a failing one will count as lost."""
    if inputs.ray_state is not None:
        return None, None
    if inputs.head is None or not inputs.head.ready:
        return Cause("HeadNotReady", "The head is not ready"), None
    if not inputs.ray.error:
        return None, None
    timeout = check_deadline(inputs.now, inputs.ray.error_since + _UNREACHABLE_TIMEOUT_SECONDS)
    message = f"The head cannot be read, so nothing is removed as idle: {inputs.ray.error}"
    return Cause("HeadUnreachable", message, warning=True) if timeout.expired else None, timeout.requeue_at


def build_connection_conditions(inputs: ScalingInput, loss_cause: Cause | None) -> list[ConditionChange]:
    """Build the conditions that depend on polling the head. Before the first response, they do not change."""
    changes: list[ConditionChange] = []
    if inputs.mode != "BuiltIn":
        changes.append(ConditionRemoval(type="AutoscalerReady"))
    elif loss_cause:
        record_event = loss_cause.warning and _is_new_reason(inputs, "AutoscalerReady", loss_cause.reason)
        events = (loss_cause,) if record_event else ()
        changes.append(ConditionUpdate(type="AutoscalerReady", status=False, cause=loss_cause, events=events))
    elif inputs.ray_state is not None:
        changes.append(build_condition("AutoscalerReady", True, "FollowingHead"))
    if loss_cause:
        detail = inputs.ray.error if loss_cause.reason == "HeadUnreachable" else "the head is not ready"
        changes.append(
            build_condition("DemandInfeasible", None, "ReportUnavailable", f"Ray's demand cannot be read: {detail}")
        )
    return changes


def _is_new_reason(inputs: ScalingInput, condition_type: str, reason: str) -> bool:
    stored = find_condition(inputs.cluster.status.conditions, condition_type)
    return stored is None or stored.reason != reason


def _list_rejections(snapshot: ClusterSnapshot) -> list[ActionFailure]:
    return [failure for failure in snapshot.failures.values() if failure.reason and failure.code]
