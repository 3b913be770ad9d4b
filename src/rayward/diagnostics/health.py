"""Evaluates an object's health from its status, and verifies that status against its generation and dependents."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

from rayward.api import well_known
from rayward.api.cluster import RayCluster, RayClusterStatus
from rayward.api.cron import RayCronJob
from rayward.api.fields import MULTIKUEUE
from rayward.api.job import RayJob
from rayward.api.meta import Condition
from rayward.api.pod import Pod
from rayward.api.quota import QUOTA_GRANTED
from rayward.api.service import RayService
from rayward.core.conditions import find_condition
from rayward.core.formatting import format_count
from rayward.core.pods.diagnosis import diagnose_pod
from rayward.core.quota.types import QUOTA_LIMIT
from rayward.diagnostics.lookup import RayObject
from rayward.diagnostics.messages import split_message
from rayward.diagnostics.related import RelatedObjects
lazy from rayward.api.schedule import parse_schedule
lazy from rayward.core.scaling.spec_feasibility import describe_infeasible_entrypoint

type HealthLevel = Literal["problem", "pending", "ok", "off"]

LEVELS: tuple[HealthLevel, ...] = ("problem", "pending", "ok", "off")
FAULT_CONDITIONS = (
    ("SpecValid", "False"),
    ("RecordsValid", "False"),
    ("WriteFailure", "True"),
    ("ReplicaFailure", "True"),
    ("AutoscalerReady", "False"),
)
"""A cluster's fault conditions, as (type, status), other than those about its pods and its demand."""

STALE = "Stale"
"""The state of an object whose status is behind its spec, or is contradicted by its dependents."""
STALE_GENERATION_MESSAGE = "The operator has not yet reported on the latest change of the spec"

_MAX_TICK_DELAY_SECONDS = 120
_INVALID_RECORDS = (("RecordsValid", "False"),)
_TRANSIENT_REASONS = ("ContainersNotReady", "WorkersStarting", "Terminating", "HeadNotReady", "SchedulingGated")
_SERVICE_PROGRESS_REASONS = (
    "ClusterStarting",
    "Deploying",
    "WaitingForReplicas",
    "Unseen",
    "LoadUnknown",
    "NoReadyProxy",
)
_JOB_LEVELS: frozendict[str, HealthLevel] = frozendict(
    {
        "Running": "ok",
        "Complete": "off",
        "Suspended": "off",
        "Failed": "problem",
        "ValidationFailed": "problem",
    }
)


class Health(NamedTuple):
    state: str
    level: HealthLevel
    message: str = ""


def evaluate_health(obj: RayObject, related: RelatedObjects, now: float) -> Health:
    if health := _get_unmanaged_health(obj):
        return health
    match obj:
        case RayCluster():
            health = _evaluate_cluster(obj, related)
        case RayJob():
            health = _evaluate_job(obj, related, now)
        case RayService():
            health = _evaluate_service(obj, related, now)
        case RayCronJob():
            health = _evaluate_cron_job(obj, related, now)
    if health.level in ("ok", "off") and health.state != "Complete" and is_generation_stale(obj):
        return Health(STALE, "pending", STALE_GENERATION_MESSAGE)
    return health


def is_generation_stale(obj: RayObject) -> bool:
    """Return whether the status of `obj` is of an earlier spec. KubeRay records no generation for some kinds."""
    observed_generation = (
        max((condition.observed_generation for condition in obj.status.conditions), default=0)
        if isinstance(obj, RayCronJob)
        else obj.status.observed_generation
    )
    return 0 < observed_generation < obj.metadata.generation


def count_ready_workers(pods: Iterable[Pod]) -> Counter[str]:
    return Counter(pod.group for pod in pods if pod.ready and not pod.head and not pod.terminating)


def match_conditions(conditions: Iterable[Condition], expected: Iterable[tuple[str, str]]) -> list[Condition]:
    """Return the `conditions` that match an `expected` (type, status) pair and whose reason is not transient."""
    matches = (
        (find_condition(conditions, condition_type), expected_status) for condition_type, expected_status in expected
    )
    return [
        condition
        for condition, expected_status in matches
        if condition and condition.status == expected_status and condition.reason not in _TRANSIENT_REASONS
    ]


def _get_unmanaged_health(obj: RayObject) -> Health | None:
    metadata = obj.metadata
    if metadata.deletion_timestamp:
        message = (
            f"Its deletion waits for the finalizers {', '.join(metadata.finalizers)}" if metadata.finalizers else ""
        )
        return Health("Deleting", "pending", message)
    if metadata.annotations.get(well_known.PAUSED) == "true":
        return Health(
            "Paused", "pending", f"Rayward does not reconcile it while it has the annotation {well_known.PAUSED}"
        )
    if getattr(obj.spec, "managed_by", "") == MULTIKUEUE:
        return Health("Elsewhere", "off", "MultiKueue runs it on another cluster")
    if obj.status == type(obj.status)():
        return Health(
            "New", "pending", "No operator has written its status; if this persists, none watches this namespace"
        )
    return None


def _evaluate_cluster(cluster: RayCluster, related: RelatedObjects) -> Health:
    health, pods = evaluate_cluster_status(cluster.status), related.find_pods(cluster)
    if pods is None or health.level == "problem":
        return health
    pods = [pod for pod in pods if not pod.terminating]
    if health.level == "off" and pods:
        return Health(STALE, "pending", f"Its status is suspended, but it has {format_count(len(pods), 'pod')}")
    if cluster.status.state != "ready" and health.level != "ok":
        return health
    head_condition = find_condition(cluster.status.conditions, "HeadPodReady")
    reports_ready_head = health.level == "ok" or (head_condition and head_condition.status == "True")
    if reports_ready_head and not any(pod.head and pod.ready for pod in pods):
        heads = (f"head pod {pod.name} {diagnose_pod(pod).clause}" for pod in pods if pod.head)
        return Health(STALE, "problem", f"Its status is out of date: {next(heads, 'it has no head pod')}")
    ready_counts, groups = count_ready_workers(pods), cluster.status.worker_groups
    missing_count = (
        sum(max(group.ready - ready_counts[group.name], 0) for group in groups)
        if groups
        else cluster.status.ready_worker_replicas - ready_counts.total()
    )
    if missing_count > 0:
        message = f"Its status is out of date: it counts {format_count(missing_count, 'more ready worker')} than exist"
        return Health(STALE, "problem" if any(map(_is_stalled, pods)) else "pending", message)
    return health


def _is_stalled(pod: Pod) -> bool:
    return not pod.ready and not pod.gated and diagnose_pod(pod).stalled


def evaluate_cluster_status(status: RayClusterStatus) -> Health:
    conditions = status.conditions
    ready = find_condition(conditions, "Ready")
    if invalid := match_conditions(conditions, FAULT_CONDITIONS[:1]):
        return Health("Invalid", "problem", invalid[0].message)
    if ready is None:
        state = status.state
        level: HealthLevel = "ok" if state == "ready" else "off" if state == "suspended" else "pending"
        return Health(state.capitalize() or "Starting", level, "Rayward has not written this status")
    if ready.reason == "Suspended":
        suspending = match_conditions(conditions, [("RayClusterSuspending", "True")])
        return (
            Health("Suspending", "pending", suspending[0].message)
            if suspending
            else Health("Suspended", "off", ready.message)
        )
    # A missing head pod is pending, not failed; if its creation was rejected, ReplicaFailure reports that.
    is_expected = ready.reason in ("HeadPodNotFound", QUOTA_LIMIT)
    readiness_faults = match_conditions(conditions, [] if is_expected else [("Ready", "False")])
    if faults := readiness_faults or match_conditions(conditions, FAULT_CONDITIONS):
        return Health(faults[0].reason, "problem", faults[0].message)
    if infeasible := match_conditions(conditions, [("DemandInfeasible", "True")]):
        return Health("Infeasible", "problem", infeasible[0].message)
    if limits := match_conditions(conditions, [(QUOTA_GRANTED, "False"), ("ScalingLimited", "True")]):
        return Health(limits[0].reason, "pending", limits[0].message)
    if ready.status != "True":
        return Health("Scaling" if status.state == "ready" else "Starting", "pending", ready.message)
    return Health("Ready", "ok")


def _evaluate_named_cluster(
    owner: RayJob | RayService, name: str, related: RelatedObjects, now: float
) -> Health | None:
    """Return the health of the cluster that `owner` runs on, or None if that cannot be read."""
    if related.clusters is None or not name:
        return None
    cluster = related.find_cluster(owner.metadata.namespace, name)
    if cluster is None:
        return Health(STALE, "problem", f"Its status is out of date: RayCluster {name} does not exist")
    health = evaluate_health(cluster, related, now)
    return health._replace(message=f"RayCluster {name}: {health.message or health.state}")


def _evaluate_job(job: RayJob, related: RelatedObjects, now: float) -> Health:
    status = job.status
    phase = status.job_deployment_status or "New"
    health = Health(phase, _JOB_LEVELS.get(phase, "pending"), split_message(status.message)[0])
    if health.level == "off":
        return health
    if errors := match_conditions(status.conditions, _INVALID_RECORDS):
        return Health(phase, "problem", errors[0].message)
    if health.level == "problem" or match_conditions(status.conditions, FAULT_CONDITIONS[:1]):
        return health._replace(level="problem")
    mirrored = evaluate_cluster_status(status.ray_cluster_status)
    if phase != "Running":
        if waits := match_conditions(status.conditions, [(QUOTA_GRANTED, "False")]):
            return Health(phase, "pending" if waits[0].reason == QUOTA_LIMIT else "problem", waits[0].message)
        return health._replace(level="problem") if mirrored.level == "problem" else health
    is_starting = status.job_status in ("", "PENDING")
    if is_starting and (blocker := describe_entrypoint_blocker(job, related)):
        return Health(phase, "problem", blocker)
    cluster = _evaluate_named_cluster(job, status.ray_cluster_name, related, now) or mirrored
    # On a shared cluster, the infeasible demand may be another job's.
    is_unrelated = cluster.state == "Infeasible" and job.spec.cluster_selector and not is_starting
    if cluster.level == "problem" and not is_unrelated:
        return Health(STALE if cluster.state == STALE else phase, "problem", cluster.message)
    if status.job_status_check_failure_start_time or status.job_status in ("FAILED", "STOPPED"):
        return health._replace(level="problem")
    if is_starting or cluster.state in ("Suspended", "Suspending", "Deleting"):
        return Health(phase, "pending", health.message if is_starting else cluster.message)
    return health


def describe_entrypoint_blocker(job: RayJob, related: RelatedObjects) -> str:
    """Return why no group could run the entrypoint of `job`, or an empty string."""
    spec = job.spec
    if not (spec.entrypoint_num_cpus or spec.entrypoint_num_gpus or spec.entrypoint_resources):
        return ""
    cluster = related.find_cluster(job.metadata.namespace, job.status.ray_cluster_name)
    autoscaler = cluster and cluster.status.autoscaler
    if autoscaler and autoscaler.mode == "BuiltIn" and autoscaler.policies:
        return ""  # A policy's maxPodSize may fit it. Otherwise the cluster reports DemandInfeasible.
    cluster_spec = cluster.spec if cluster else spec.ray_cluster_spec
    spec_path = "spec.rayClusterSpec" if spec.ray_cluster_spec else "spec"
    return describe_infeasible_entrypoint(spec, cluster_spec, spec_path) if cluster_spec else ""


def _evaluate_service(service: RayService, related: RelatedObjects, now: float) -> Health:
    health, active = _evaluate_service_status(service), service.status.active_service_status
    if health.level in ("problem", "off") or not service.status.service_status:
        return health
    for name, application in active.application_statuses.items():
        if application.status in ("DEPLOY_FAILED", "UNHEALTHY"):
            return Health("ApplicationFailed", "problem", f"Application {name} is {application.status}")
    cluster = _evaluate_named_cluster(service, active.ray_cluster_name, related, now)
    cluster = cluster or evaluate_cluster_status(active.ray_cluster_status)
    if cluster.level == "problem":
        return Health(STALE if cluster.state == STALE else "Degraded", "problem", cluster.message)
    return health


def _evaluate_service_status(service: RayService) -> Health:
    status = service.status
    conditions = status.conditions
    for state, level in (("Suspended", "off"), ("Suspending", "pending")):
        if matches := match_conditions(conditions, [(state, "True")]):
            return Health(state, level, matches[0].message)  # type: ignore[arg-type]
    if invalid := match_conditions(conditions, FAULT_CONDITIONS[:1]):
        return Health("Invalid", "problem", invalid[0].message)
    if errors := match_conditions(conditions, _INVALID_RECORDS):
        return Health(errors[0].reason, "problem", errors[0].message)
    ready = find_condition(conditions, "Ready")
    applications = match_conditions(conditions, [("ApplicationsReady", "False")])
    cluster_statuses = status.active_service_status, status.pending_service_status
    has_failed_application = any(condition.reason not in _SERVICE_PROGRESS_REASONS for condition in applications)
    severity: HealthLevel = (
        "problem"
        if has_failed_application
        or match_conditions(conditions, [("UpgradeBlocked", "True")])
        or any(_has_cluster_fault(cluster_status.ray_cluster_status) for cluster_status in cluster_statuses)
        else "pending"
    )
    if ready and ready.status != "True":
        return Health(ready.reason, severity if ready.reason == "Initializing" else "problem", ready.message)
    if upgrade := match_conditions(conditions, [("UpgradeInProgress", "True")]):
        return Health("Upgrading", severity, upgrade[0].message)
    if applications:
        return Health(applications[0].reason, severity, applications[0].message)
    return Health("Running", "ok") if status.service_status else Health("Initializing", "pending")


def _has_cluster_fault(mirrored_status: RayClusterStatus) -> bool:
    return evaluate_cluster_status(mirrored_status).level == "problem"


def _evaluate_cron_job(cron_job: RayCronJob, related: RelatedObjects, now: float) -> Health:
    scheduled = find_condition(cron_job.status.conditions, "Scheduled")
    message = scheduled.message if scheduled else ""
    if cron_job.spec.suspend:
        return Health("Suspended", "off", message)
    if scheduled and scheduled.status != "True" and scheduled.reason != "JobAlreadyActive":
        return Health(scheduled.reason, "problem", message)
    if failure := _find_failed_run(cron_job, related, now):
        return failure
    if scheduled and scheduled.status != "True":
        return Health(scheduled.reason, "pending", message)
    if _is_tick_overdue(cron_job, now):
        return Health(STALE, "problem", "Its status is out of date: a job is overdue, and was not created")
    return Health("Scheduled", "ok", message)


def _find_failed_run(cron_job: RayCronJob, related: RelatedObjects, now: float) -> Health | None:
    """Return the health of `cron_job` if its latest finished job failed, or a later one is blocked."""
    spec, jobs, last_tick = cron_job.spec, related.find_jobs(cron_job), cron_job.status.last_schedule_time
    if jobs is None:
        return None
    jobs = sorted(jobs, key=lambda job: (job.metadata.created_at, job.metadata.name), reverse=True)
    if last_tick and not (jobs and jobs[0].metadata.created_at >= last_tick.timestamp() - 1):
        # The latest job is deleted, so only the history limits indicate its outcome.
        if spec.failed_jobs_history_limit == 0:
            message = "Its latest job may have failed: it is deleted, and spec.failedJobsHistoryLimit is 0"
            return Health(
                "LastRunUnknown", "pending" if spec.successful_jobs_history_limit == 0 else "problem", message
            )
        if spec.successful_jobs_history_limit == 0:
            return None
    for job in jobs:
        health = evaluate_health(job, related, now)
        if health.level == "problem":
            state, verb = ("LastRunFailed", "failed") if health.state == "Failed" else ("JobBlocked", "is blocked")
            return Health(state, "problem", f"RayJob {job.metadata.name} {verb}. {health.message}".strip())
        if health.state == "Complete" or spec.successful_jobs_history_limit == 0:
            break
    return None


def _is_tick_overdue(cron_job: RayCronJob, now: float) -> bool:
    status, spec = cron_job.status, cron_job.spec
    if is_generation_stale(cron_job):
        return False
    edit_time = status.observed_schedule.edit_time if status.observed_schedule else None
    times = filter(None, (status.last_schedule_time, edit_time))
    since = max((time.timestamp() for time in times), default=cron_job.metadata.created_at)
    with suppress(ValueError):
        tick = parse_schedule(spec.schedule, spec.time_zone).find_next_tick(since)
        return tick is not None and now > tick + _MAX_TICK_DELAY_SECONDS
    return False
