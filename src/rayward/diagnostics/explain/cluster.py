"""Explains a RayCluster: its pending demand and pods, its retained workers, and its scaling decisions."""

from collections import defaultdict
from collections.abc import Iterator

from rayward.api import well_known
from rayward.api.cluster import RayCluster
from rayward.api.meta import KubeObject, to_timestamp
from rayward.api.pod import Pod
from rayward.api.quota import QUOTA_GRANTED
from rayward.api.scaling_status import AutoscalerStatus, WorkerGroupStatus
from rayward.core.conditions import find_condition, is_condition_true
from rayward.core.formatting import format_count, format_list
from rayward.core.message_markers import format_target_group
from rayward.core.packing.feasibility import describe_request
from rayward.core.pods.program_output import clean_output
from rayward.core.pods.records import parse_int
from rayward.core.pods.sizes import PodSize, find_pod_size
from rayward.core.quota.types import QUOTA_LIMIT
from rayward.core.ray.state import ResourceShape
from rayward.core.scaling.idle_timeout import describe_idle_timeout
from rayward.core.standby_marks import is_standby
from rayward.diagnostics.explain.collector import CollectedObjects
from rayward.diagnostics.explain.job_hints import QUOTA_HINTS
from rayward.diagnostics.explain.model import Entry, Explanation, Section, drop_empty_sections, format_sentence
from rayward.diagnostics.explain.pods import explain_pods
from rayward.diagnostics.formatting import format_age
from rayward.diagnostics.health import (
    FAULT_CONDITIONS,
    STALE,
    STALE_GENERATION_MESSAGE,
    HealthLevel,
    is_generation_stale,
    match_conditions,
)
from rayward.diagnostics.lookup import RayObject
from rayward.diagnostics.summary import ObjectSummary, summarize_object

_MAX_WARNINGS = 5
_MAX_DRAINING_PODS = _MAX_LISTED_PODS = 10
_MAX_WARNING_AGE_SECONDS = 3600
# These events duplicate a condition that is shown while it holds, and would mislead once it no longer does.
_REASONS_COVERED_BY_CONDITIONS = ("ScalingLimited", "DemandInfeasible", "InvalidRayClusterSpec", "SpecHasWarnings")
_SPEC_PATH_BY_OWNER_KIND = frozendict({"RayJob": "spec.rayClusterSpec", "RayService": "spec.rayClusterConfig"})
_STATE_DESCRIPTIONS = frozendict(
    {
        "Ready": "is ready",
        "Starting": "is starting",
        "Scaling": "is adding workers",
        "Suspended": "is suspended",
        "Suspending": "is being suspended",
        "Deleting": "is being deleted",
        "Paused": "is paused",
        "Invalid": "has an invalid spec",
        "Infeasible": "has work that no group can run",
        "New": "has not been started",
        STALE: "has a stale status",
        "Elsewhere": "runs on another Kubernetes cluster",
    }
)
_STATES_COVERED_BY_SUMMARY = ("Suspended", "Suspending", "Deleting", "Paused", "New", "Elsewhere")


def explain_cluster(collected: CollectedObjects, cluster: RayCluster, now: float) -> Explanation:
    summary = summarize_object(cluster, collected.related_objects, now)
    autoscaler = cluster.status.autoscaler or AutoscalerStatus(mode="")
    pending_entries = [
        *_explain_faults(cluster),
        *_explain_demand(cluster, autoscaler),
        *_explain_cluster_pods(collected, cluster, now),
    ]
    if any(entry.level == "problem" for entry in pending_entries):
        pending_entries += _explain_spec_owner(cluster)
    pending_entries[:0] = explain_stale_status(cluster, summary)
    if not pending_entries and summary.state == "Ready":
        qualifier = " Its pods were not read, so that is according to its status." if collected.pods is None else ""
        pending_entries = [Entry(text=_describe_healthy_cluster(autoscaler, summary) + qualifier, level="ok")]
    sections = drop_empty_sections(
        Section("What is waiting", pending_entries),
        Section(
            "Why each worker is kept",
            [] if summary.state == STALE else list(_explain_retained_workers(collected, cluster)),
        ),
        Section(
            "Latest decisions",
            [Entry(text=decision.message, time=decision.time) for decision in reversed(autoscaler.decisions)],
        ),
        Section("Recent warnings", list_recent_warnings(collected, cluster, now, _REASONS_COVERED_BY_CONDITIONS)),
        Section("Its quota", list(_explain_quota_condition(cluster))),
        Section("How it is scaled", list(_explain_scaling_settings(cluster, autoscaler, now))),
    )
    return Explanation(summary=summary, headline=_format_headline(cluster, summary), sections=sections)


def explain_stale_status(obj: RayObject, summary: ObjectSummary) -> list[Entry]:
    """Return an entry if the status of `obj`, which the other entries repeat, is out of date."""
    hint = "If this persists, check that the operator runs and watches this namespace, and read its log."
    if summary.state == STALE:
        return [Entry(text=format_sentence(summary.message), level=summary.level, hint=hint)]
    if is_generation_stale(obj) and summary.state not in ("Complete", "Failed", "Deleting", "Paused", "Elsewhere"):
        return [Entry(text=format_sentence(STALE_GENERATION_MESSAGE), level="pending", hint=hint)]
    return []


def list_recent_warnings(
    collected: CollectedObjects, obj: KubeObject, now: float, excluded_reasons: tuple[str, ...] = ()
) -> list[Entry]:
    """List the newest recent Warning event of `obj` for each reason that is not in `excluded_reasons`."""
    entries_by_reason = {}
    for event in reversed(collected.list_events(obj)):
        is_recent = event.time and now - event.time.timestamp() < _MAX_WARNING_AGE_SECONDS
        if (
            event.type == "Warning"
            and event.reason not in excluded_reasons
            and is_recent
            and event.reason not in entries_by_reason
        ):
            entries_by_reason[event.reason] = Entry(
                text=f"{event.reason}: {clean_output(event.message)}", time=event.time
            )
    return list(entries_by_reason.values())[:_MAX_WARNINGS]


def _format_headline(cluster: RayCluster, summary: ObjectSummary) -> str:
    state = _STATE_DESCRIPTIONS.get(summary.state) or ("is blocked" if summary.level == "problem" else "is at a limit")
    parts = [f"RayCluster {summary.name} {state}."]
    if summary.state in _STATES_COVERED_BY_SUMMARY or cluster.status.autoscaler is None:
        repeats_state = summary.state == "Suspended" and (cluster.spec.suspend or not cluster.spec.idle_suspend)
        if not repeats_state and summary.state != STALE:
            parts.append(format_sentence(summary.message))
    elif summary.desired or summary.price_per_hour:
        cost = f", at {summary.price_per_hour:.2f} an hour" if summary.price_per_hour else ""
        parts.append(f"It has {summary.ready:,} of {format_count(summary.desired or 0, 'worker')} ready{cost}.")
    else:
        parts.append("It has no workers.")
    return " ".join(filter(None, parts))


def _describe_healthy_cluster(autoscaler: AutoscalerStatus, summary: ObjectSummary) -> str:
    if autoscaler.mode in ("Off", ""):
        return "No pod is waiting. Without autoscaling, Ray's demand is not read: `ray status` on the head shows it."
    if summary.waiting is None:
        return "Every pod is ready. Ray's demand is unknown, because the operator has no current report from the head."
    return "Nothing. Every pod is ready, and no task, actor or placement group waits for resources."


def _explain_faults(cluster: RayCluster) -> Iterator[Entry]:
    for condition in match_conditions(cluster.status.conditions, FAULT_CONDITIONS):
        entry = Entry(text=format_sentence(condition.message), level="problem")
        if "exceeded quota" in condition.message:
            namespace = cluster.metadata.namespace
            entry.hint = f"Raise the quota, or free some of it: `kubectl describe resourcequota -n {namespace}`."
        elif condition.type == "SpecValid":
            entry.details.append("Running pods are left as they are, and nothing is scaled, until the spec is fixed.")
        elif condition.reason == "HeadUnreachable":
            entry.hint = "Check that the head has enough CPU and memory, and that the operator can reach its GCS port."
        yield entry


def _explain_quota_condition(cluster: RayCluster) -> Iterator[Entry]:
    if condition := find_condition(cluster.status.conditions, QUOTA_GRANTED):
        level: HealthLevel = "ok" if condition.status == "True" else "pending"
        yield Entry(text=format_sentence(condition.message), level=level, hint=QUOTA_HINTS.get(condition.reason, ""))


def _explain_demand(cluster: RayCluster, autoscaler: AutoscalerStatus) -> Iterator[Entry]:
    for unmet in autoscaler.unmet:
        yield Entry(text=format_sentence(unmet.message), level="problem" if unmet.reason == "Infeasible" else "pending")
    other_demand_count = autoscaler.waiting - sum(item.count for item in autoscaler.unmet)
    if other_demand_count <= 0:
        return
    qualifier = " more" if other_demand_count < autoscaler.waiting else ""
    demand_text = (
        f"1{qualifier} task, actor or placement group waits"
        if other_demand_count == 1
        else f"{other_demand_count:,}{qualifier} tasks or actors wait"
    )
    pending_groups = [group for group in cluster.status.worker_groups if group.ready < group.desired]
    if not pending_groups:
        yield Entry(text=f"{demand_text} for resources, and no new worker is starting for that.", level="pending")
        return
    deficit_text = format_list([f"{group.desired - group.ready:,} in group {group.name}" for group in pending_groups])
    entry = Entry(
        text=f"{demand_text} for resources. Workers are requested and not ready yet: {deficit_text}.", level="pending"
    )
    for group in pending_groups:
        group_decisions = (
            item for item in reversed(autoscaler.decisions) if format_target_group(group.name) in item.message
        )
        entry.details += [format_sentence(item.message) for item in group_decisions][:1]
    yield entry


def _explain_cluster_pods(collected: CollectedObjects, cluster: RayCluster, now: float) -> Iterator[Entry]:
    pods, owner = collected.list_cluster_pods(cluster), cluster.metadata.controller
    spec = _SPEC_PATH_BY_OWNER_KIND.get(owner.kind, "spec") if owner else "spec"
    heads = [pod for pod in pods if pod.head]
    yield from explain_pods(collected, heads, f"{spec}.headGroupSpec.template", now)
    head = find_condition(cluster.status.conditions, "HeadPodReady")
    if head and head.status != "True" and cluster.status.state != "suspended" and len(heads) != 1:
        is_expected = head.reason in ("ContainersNotReady", QUOTA_LIMIT)
        yield Entry(text=format_sentence(head.message), level="pending" if is_expected else "problem")
    for group in cluster.status.worker_groups:
        group_pods = [pod for pod in pods if pod.group == group.name and not pod.head]
        entries = explain_pods(collected, group_pods, f"{spec}.workerGroupSpecs[{group.name}].template", now)
        yield from entries
        # The group's message would duplicate a pod's entry, unless it reports pods that could not be created.
        has_missing_pods = group.starting + group.ready < group.desired
        is_creation_rejected = has_missing_pods and is_condition_true(cluster.status.conditions, "ReplicaFailure")
        if group.message and (is_creation_rejected or not entries):
            yield Entry(text=format_sentence(f"Group {group.name}: {group.message}"), level="pending")
        if (backoff := group.unavailable) and backoff.until.timestamp() > now:
            text = f"Other groups are preferred to {group.name} for {format_age(backoff.until.timestamp() - now)} more."
            cause = format_sentence(f"It failed to provision a worker: {backoff.message}")
            yield Entry(text=text, level="pending", details=[cause])


def _explain_spec_owner(cluster: RayCluster) -> list[Entry]:
    owner = cluster.metadata.controller
    if owner and is_standby(cluster.metadata):
        return [
            Entry(text=f"This cluster is a standby of {owner.kind} {owner.name}, and waits for a RayJob to claim it.")
        ]
    if owner is None or owner.kind not in _SPEC_PATH_BY_OWNER_KIND:
        return []
    origin_text = f"This cluster is created from {_SPEC_PATH_BY_OWNER_KIND[owner.kind]} of {owner.kind} {owner.name}"
    suffix = (
        "; an edit there takes effect on the job's next attempt." if owner.kind == "RayJob" else ", so edit it there."
    )
    return [Entry(text=origin_text + suffix)]


def _explain_retained_workers(collected: CollectedObjects, cluster: RayCluster) -> Iterator[Entry]:
    for group in cluster.status.worker_groups:
        if group.kept:
            yield _explain_group_retention(group)
        if group.return_message:
            yield Entry(text=format_sentence(f"Group {group.name} has {group.return_message}"))
    enlarged = [pod for pod in collected.list_cluster_pods(cluster) if find_pod_size(pod)]
    if enlarged:
        text = f"maxPodSize has allowed {format_count(len(enlarged), 'pod')} larger than the group's template."
        yield Entry(
            text=text, details=[f"{pod.name}: {_describe_pod_size(pod)}" for pod in enlarged[:_MAX_LISTED_PODS]]
        )
    draining = [pod for pod in collected.list_cluster_pods(cluster) if describe_drain(pod)]
    for pod in draining[:_MAX_DRAINING_PODS]:
        yield Entry(text=format_sentence(f"Pod {pod.name} {describe_drain(pod)}"), level="pending")
    if len(draining) > _MAX_DRAINING_PODS:
        yield Entry(text=f"{len(draining) - _MAX_DRAINING_PODS:,} more are draining.", level="pending")


def _describe_pod_size(pod: Pod) -> str:
    size = find_pod_size(pod) or PodSize()
    return describe_request(ResourceShape(tuple(sorted(size.resources.items()))))


def describe_drain(pod: Pod) -> str:
    """Return a clause about the drain of `pod`, to follow its name; empty if it is not draining."""
    annotations = pod.metadata.annotations
    if well_known.DRAIN_CAUSE not in annotations or pod.terminating:
        return ""
    deadline = parse_int(annotations.get(well_known.DRAIN_DEADLINE))
    until = f", and is deleted when empty or at {to_timestamp(deadline):%H:%M:%S} UTC" if 0 < deadline < 2**32 else ""
    if not until and well_known.RETURNING_SINCE in annotations:
        until = ", and is deleted only when its work has ended"
    return f"is draining ({annotations[well_known.DRAIN_CAUSE]}){until}"


def _explain_group_retention(group: WorkerGroupStatus) -> Entry:
    total, next_removals = sum(group.kept.values()), group.next_to_go
    details = [f"{worker.pod}: {worker.message}" for worker in next_removals]
    remaining_counts = {
        reason: count - sum(worker.reason == reason for worker in next_removals) for reason, count in group.kept.items()
    }
    if counts_text := ", ".join(f"{count:,} {reason}" for reason, count in remaining_counts.items() if count > 0):
        details.append(f"{'Others' if next_removals else 'By reason'}: {counts_text}")
    order = f" On scale-down, {next_removals[0].pod} is removed first." if next_removals and total > 1 else ""
    return Entry(text=f"Group {group.name} keeps {format_count(total, 'replica')}.{order}", details=details)


def _explain_idle_timeouts(cluster: RayCluster) -> Iterator[Entry]:
    names_by_timeout = defaultdict(list)
    for group in cluster.spec.worker_group_specs:
        names_by_timeout[describe_idle_timeout(cluster, group)].append(group.group_name)
    for (seconds, cause), names in names_by_timeout.items():
        subject = f"The {'adaptive ' * (cause.reason == 'Adaptive')}idle timeout of group{'s' * (len(names) > 1)}"
        yield Entry(text=f"{subject} {format_list(names)} is {seconds:,} s: {cause.message}.")


def _explain_scaling_settings(cluster: RayCluster, autoscaler: AutoscalerStatus, now: float) -> Iterator[Entry]:
    if autoscaler.message:
        yield Entry(text=format_sentence(autoscaler.message) + " It chooses the workers to add and remove.")
    elif autoscaler.mode == "Off":
        yield Entry(text="Each group follows its `replicas`. Set enableInTreeAutoscaling to follow Ray's demand.")
    elif autoscaler.mode == "BuiltIn":
        yield from _explain_idle_timeouts(cluster)
    if autoscaler.policies:
        yield Entry(text=f"RayPolicies in effect, highest precedence first: {', '.join(autoscaler.policies)}.")
    if autoscaler.no_driver_since and (options := cluster.spec.idle_termination_options):
        outcome = "suspended" if options.policy == "Suspend" else "deleted"
        since = format_age(now - autoscaler.no_driver_since.timestamp())
        yield Entry(text=f"No driver has run for {since}. After {options.timeout_seconds} s the cluster is {outcome}.")
    if (
        spec_condition := find_condition(cluster.status.conditions, "SpecValid")
    ) and spec_condition.reason == "SpecHasWarnings":
        yield Entry(text=format_sentence(f"Its spec has warnings: {spec_condition.message}"), level="pending")
