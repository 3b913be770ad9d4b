"""Building a RayCluster's status, and deciding how soon it must be written."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.autoscaler_mode import get_sidecar_reason
from rayward.api.cluster import HeadInfo, RayClusterStatus
from rayward.api.fields import INT32_MAX
from rayward.api.meta import Unstructured, to_timestamp
from rayward.api.pod import Pod
from rayward.api.quantity import format_nanos, to_nanos
from rayward.api.quota import QUOTA_GRANTED
from rayward.api.scaling_status import AutoscalerStatus, UnmetDemand
from rayward.core.builders import names
from rayward.core.builders.context import BuildContext
from rayward.core.cluster.autoscaler_mode import get_sidecar_request, has_sidecar
from rayward.core.cluster.conditions import ConditionChange, ConditionRemoval
from rayward.core.cluster.head_silence import find_last_response
from rayward.core.cluster.snapshot import ClusterSnapshot
from rayward.core.conditions import SPEC_VALID, ConditionSet
from rayward.core.plan import Cause
from rayward.core.records import set_records_condition
from rayward.core.scaling.idle_history import list_tuned_timeouts
from rayward.core.scaling.inputs import WorkerGroup
from rayward.core.scaling.usage import sum_requests

MAX_DECISIONS = 10
_MAX_POLICIES = 10
_INT64_MAX = 2**63 - 1
# A status write costs the API server as much as several pods. Only transitions that clients wait for are immediate.
_URGENT_TRANSITIONS = frozenset(
    {("Ready", "True"), (SPEC_VALID, "False"), ("RayClusterSuspending", "True"), (QUOTA_GRANTED, "False")}
)
_IMPLICIT_STATUSES = frozendict({"ReplicaFailure": "False", "WriteFailure": "False"})
_SUMMARY_DELAY_SECONDS, _DETAIL_DELAY_SECONDS = 1.0, 10.0


class StatusWrite(Struct, frozen=True, kw_only=True):
    status: RayClusterStatus
    events: tuple[Cause, ...]
    delay_seconds: float = 0
    routine: bool = False
    """Whether the write records no event and changes no condition's status."""


def find_head_service(snapshot: ClusterSnapshot) -> Unstructured | None:
    return snapshot.owned_objects.get((kinds.SERVICE, names.get_head_service_name(snapshot.cluster)))


def build_observed_status(snapshot: ClusterSnapshot, head: Pod | None) -> RayClusterStatus:
    """Return the stored status with the observed pod counts and head addresses."""
    running = [pod for pod in snapshot.pods if not pod.head and not pod.terminating and pod.phase == "Running"]
    service = find_head_service(snapshot)
    service_spec, pod_ip = service.spec if service else {}, head.ip if head else ""
    cluster_ip = service_spec.get("clusterIP", "")
    return replace(
        snapshot.cluster.status,
        available_worker_replicas=len(running),
        ready_worker_replicas=sum(pod.ready for pod in running),
        head=HeadInfo(
            pod_name=head.name if head else "",
            pod_ip=pod_ip,
            service_name=service.metadata.name if service else "",
            service_ip=pod_ip if cluster_ip == "None" else cluster_ip,
        ),
        endpoints={
            port["name"]: str(port.get("nodePort") or port.get("targetPort") or port["port"])
            for port in service_spec.get("ports", ())
            if "name" in port
        },
    )


def add_state_transition(status: RayClusterStatus, state: str, now: float) -> RayClusterStatus:
    if state == status.state:
        return status
    return replace(
        status, state=state, state_transition_times={**status.state_transition_times, state: to_timestamp(now)}
    )


def add_desired_counts(
    status: RayClusterStatus, snapshot: ClusterSnapshot, replica_counts: Sequence[tuple[WorkerGroup, int]]
) -> RayClusterStatus:
    """Return `status` with the pod counts and resource totals that follow from `replica_counts`."""
    groups = [group for group, _ in replica_counts]
    worker_counts = [(group.next_requests, count * group.host_count) for group, count in replica_counts]
    heads = (pod for pod in snapshot.pods if pod.head)
    pod_counts = [(snapshot.spec_analysis.head.predict_requests(heads, snapshot.devices), 1), *worker_counts]
    for group, count in replica_counts:
        if group.enlarged_pods and (enlarged := [pod for pod in group.enlarged_pods if not pod.terminating][:count]):
            pod_counts += [(sum_requests(enlarged, snapshot.devices), 1), (group.next_requests, -len(enlarged))]
    shared_gpus = {name: gpus for requests, count in pod_counts if count for name, gpus in requests.shared_gpus.items()}

    def sum_nanos(resource: str, maximum: int) -> int:
        nanos = sum(requests.nanos.get(resource, 0) * count for requests, count in pod_counts)
        return min(nanos + (to_nanos(sum(shared_gpus.values())) if resource == "gpu" else 0), to_nanos(maximum))

    return replace(
        status,
        desired_worker_replicas=min(sum(count for _, count in worker_counts), INT32_MAX),
        min_worker_replicas=min(sum(group.min_replicas * group.host_count for group in groups), INT32_MAX),
        max_worker_replicas=min(sum(group.max_replicas * group.host_count for group in groups), INT32_MAX),
        desired_cpu=format_nanos(sum_nanos("cpu", INT32_MAX)),
        desired_memory=format_nanos(sum_nanos("memory", _INT64_MAX), binary=True),
        desired_gpu=format_nanos(sum_nanos("gpu", INT32_MAX)),
        desired_tpu=format_nanos(sum_nanos("tpu", INT32_MAX)),
    )


def build_autoscaler_status(
    snapshot: ClusterSnapshot,
    context: BuildContext,
    waiting_count: int = 0,
    unmet: tuple[UnmetDemand, ...] = (),
    no_driver_since: datetime | None = None,
) -> AutoscalerStatus:
    reason = get_sidecar_reason(
        snapshot.cluster.spec,
        get_sidecar_request(
            snapshot.settings, snapshot.policy, context.head, imports_credentials=context.imports_credentials
        ),
    )
    message = f"Ray's sidecar runs because {reason}" if reason else ""
    if reason and context.head and not has_sidecar(context.head):
        message = f"Nothing scales until the head is replaced by one with Ray's sidecar, needed because {reason}"
    stored = snapshot.cluster.status.autoscaler
    older_decisions = [
        decision for decision in (stored.decisions if stored else ()) if decision not in snapshot.decisions
    ]
    last_response = find_last_response(snapshot, context.head)
    return AutoscalerStatus(
        mode=context.autoscaler,
        message=message,
        policies=snapshot.policy.names[:_MAX_POLICIES],
        waiting=min(waiting_count, INT32_MAX),
        unmet=unmet,
        shapes=tuple(snapshot.shapes.values()),
        idle_timeouts=list_tuned_timeouts(snapshot.idle_histories),
        decisions=(*older_decisions, *snapshot.decisions)[-MAX_DECISIONS:],
        pod_names=dict(context.name_generations),
        no_driver_since=no_driver_since,
        responding_head=last_response.head_id if last_response else "",
    )


def build_cluster_status(
    snapshot: ClusterSnapshot,
    status: RayClusterStatus,
    changes: Iterable[ConditionChange],
    record_errors: Sequence[str],
) -> StatusWrite:
    """Complete `status` with the condition `changes` and `record_errors`, and compare it with the stored status."""
    stored, generation = snapshot.cluster.status, snapshot.cluster.metadata.generation
    conditions = ConditionSet(stored.conditions, generation, snapshot.now)
    events: list[Cause] = []
    for change in changes:
        if isinstance(change, ConditionRemoval):
            conditions.remove(change.type)
            continue
        if conditions.set(change.type, change.status, change.cause) and change.record_change:
            events.append(change.cause)
        events += change.events
    events += set_records_condition(conditions, record_errors)
    status = replace(status, conditions=conditions.to_tuple(), observed_generation=generation)
    if status == stored:
        return StatusWrite(status=status, events=tuple(events))
    delay_seconds = _compute_write_delay(stored, status, has_events=bool(events))
    previous = _IMPLICIT_STATUSES | {condition.type: condition.status for condition in stored.conditions}
    transitioned = any(
        previous.get(condition.type, condition.status) != condition.status for condition in status.conditions
    )
    return StatusWrite(
        status=replace(status, last_update_time=to_timestamp(snapshot.now)),
        events=tuple(events),
        delay_seconds=delay_seconds,
        routine=bool(delay_seconds) and not events and not transitioned,
    )


def _compute_write_delay(stored: RayClusterStatus, status: RayClusterStatus, *, has_events: bool) -> float:
    transitions = _collect_condition_keys(status) - _collect_condition_keys(stored)
    # Clients wait for the first readiness only.
    urgent = _URGENT_TRANSITIONS - {("Ready", "True")} if stored.state else _URGENT_TRANSITIONS
    if status.state != stored.state or any(transition[:2] in urgent for transition in transitions):
        return 0
    details = {"conditions": (), "worker_groups": (), "autoscaler": None}
    summary_changed = replace(status, **details) != replace(stored, **details)
    details_changed = _list_significant_details(status) != _list_significant_details(stored)
    return (
        _SUMMARY_DELAY_SECONDS
        if transitions or summary_changed or details_changed or has_events
        else _DETAIL_DELAY_SECONDS
    )


def _collect_condition_keys(status: RayClusterStatus) -> set[tuple[str, str, str]]:
    return {(condition.type, condition.status, condition.reason) for condition in status.conditions}


def _list_significant_details(status: RayClusterStatus) -> list[object]:
    autoscaler = status.autoscaler
    return [
        len(status.conditions),
        [condition.message for condition in status.conditions if condition.type == QUOTA_GRANTED],
        autoscaler and (autoscaler.mode, autoscaler.policies, autoscaler.decisions, autoscaler.no_driver_since),
        autoscaler and autoscaler.responding_head,
        autoscaler and autoscaler.shapes,
        *(
            (group.name, group.draining, group.terminating, group.outdated, group.unavailable)
            for group in status.worker_groups
        ),
    ]
