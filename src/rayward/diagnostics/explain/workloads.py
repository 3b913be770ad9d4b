"""Explains a Ray object of any kind. The explanation of a job or a service includes those of its clusters."""

from collections.abc import Iterator

from rayward.api.cluster import RayCluster
from rayward.api.cron import RayCronJob
from rayward.api.job import STANDBY_CLAIMED, RayJob
from rayward.api.service import RayService, ServeClusterStatus
from rayward.core.formatting import format_count
from rayward.diagnostics.explain.cluster import explain_cluster, explain_stale_status, list_recent_warnings
from rayward.diagnostics.explain.collector import CollectedObjects
from rayward.diagnostics.explain.job_hints import build_job_hint
from rayward.diagnostics.explain.model import Entry, Explanation, Section, drop_empty_sections, format_sentence
from rayward.diagnostics.explain.pods import explain_pods
from rayward.diagnostics.formatting import format_age
from rayward.diagnostics.health import STALE, HealthLevel, match_conditions
from rayward.diagnostics.messages import format_output_tail, split_message
from rayward.diagnostics.summary import ObjectSummary, summarize_object
from rayward.sdk.redaction import redact_fields

# Attribute names, not the JSON keys that some of them are encoded under.
_TEXT_FIELDS = ("message", "headline", "text", "details", "excerpt", "warnings")
_MAX_JOBS = 10
_JOB_STATES = frozendict(
    {
        "New": "has not been started",
        "Initializing": "waits for its cluster",
        "Waiting": "waits for you to submit it",
        "Complete": "is complete",
        "Failed": "failed",
        "Retrying": "is about to be retried",
        "ValidationFailed": "has an invalid spec",
        "Suspending": "is being suspended",
        "Deleting": "is being deleted",
        STALE: "has a stale status",
        "Elsewhere": "runs on another Kubernetes cluster",
    }
)
_SERVE_LEVELS: frozendict[str, HealthLevel] = frozendict(
    {
        "RUNNING": "ok",
        "HEALTHY": "ok",
        "DEPLOY_FAILED": "problem",
        "UNHEALTHY": "problem",
    }
)


def explain_object(collected: CollectedObjects, now: float) -> Explanation:
    root_object = collected.root_object
    match root_object:
        case RayCluster():
            explanation = explain_cluster(collected, root_object, now)
        case RayJob():
            explanation = _explain_job(collected, root_object, now)
        case RayService():
            explanation = _explain_service(collected, root_object, now)
        case RayCronJob():
            explanation = _explain_cron_job(collected, root_object, now)
    explanation.clusters = [
        explain_cluster(collected, cluster, now) for cluster in collected.clusters if cluster is not root_object
    ]
    explanation.warnings = collected.warnings
    return redact_fields(explanation, _TEXT_FIELDS)


def _build_excerpt_entry(message: str, level: HealthLevel) -> Entry:
    cause, excerpt = split_message(message)
    return Entry(text=format_sentence(cause), level=level, excerpt=excerpt)


def _explain_job(collected: CollectedObjects, job: RayJob, now: float) -> Explanation:
    summary, status = summarize_object(job, collected.related_objects, now), job.status
    entries = explain_stale_status(job, summary)
    if summary.state in ("Failed", "Retrying", "ValidationFailed"):
        entries.append(_build_excerpt_entry(status.message or status.reason, summary.level))
        entries[-1].hint = build_job_hint(collected, job)
    elif summary.message and summary.state != STALE:
        entries.append(Entry(text=format_sentence(summary.message), level=summary.level))
        entries[-1].excerpt = split_message(status.message)[1]
    if summary.state == "Suspended":
        queued = "kueue.x-k8s.io/queue-name" in job.metadata.labels
        entries.append(
            Entry(text="Kueue starts it when its queue has quota." if queued else "Clear spec.suspend to run it.")
        )
    if not status.end_time:
        entries += explain_pods(collected, collected.list_submitter_pods(), "spec.submitterPodTemplate", now)
    for retried in match_conditions(status.conditions, [("Retried", "True")]):
        entries.append(Entry(text=format_sentence(retried.message)))
    for standby in match_conditions(status.conditions, [(STANDBY_CLAIMED, "True"), (STANDBY_CLAIMED, "False")]):
        entries.append(Entry(text=format_sentence(standby.message)))
    if status.end_time and collected.clusters and not job.spec.cluster_selector and not _has_cleanup_policy(job):
        hint = "Delete the RayJob, or set spec.shutdownAfterJobFinishes in future ones."
        entries.append(Entry(text="The job has ended, but its cluster is kept.", level="pending", hint=hint))
    sections = drop_empty_sections(
        Section("What happened" if status.end_time else "What it is doing", entries),
        Section("Recent warnings", list_recent_warnings(collected, job, now, (status.reason,))),
    )
    return Explanation(summary=summary, headline=_format_job_headline(job, summary, now), sections=sections)


def _has_cleanup_policy(job: RayJob) -> bool:
    return job.spec.shutdown_after_job_finishes or job.spec.deletion_strategy is not None


def _format_job_headline(job: RayJob, summary: ObjectSummary, now: float) -> str:
    status = job.status
    state = _JOB_STATES.get(summary.state, f"is {summary.state.lower()}")
    if summary.state == "Running" and summary.level != "ok":
        state = "has a problem" if summary.level == "problem" else "waits to run"
    parts = [f"RayJob {summary.name} {state}."]
    if status.start_time and status.end_time:
        duration = format_age((status.end_time - status.start_time).total_seconds())
        parts.append(f"It ended {format_age(now - status.end_time.timestamp())} ago, after {duration}.")
    elif status.start_time:
        attempt = f"Attempt {status.failed + 1} of {job.spec.backoff_limit + 1}" if job.spec.backoff_limit else "It"
        parts.append(f"{attempt} began {format_age(now - status.start_time.timestamp())} ago.")
    if status.job_status and summary.state != STALE:
        parts.append(f"In Ray, job {status.job_id} is {status.job_status}.")
    return " ".join(parts)


def _explain_service(collected: CollectedObjects, service: RayService, now: float) -> Explanation:
    summary, status = summarize_object(service, collected.related_objects, now), service.status
    serving = f"serves from {format_count(status.num_serve_endpoints, 'pod')}" if status.num_serve_endpoints else ""
    upgrading = " It is being upgraded." if match_conditions(status.conditions, [("UpgradeInProgress", "True")]) else ""
    if match_conditions(status.conditions, [("UpgradeBlocked", "True")]):
        upgrading = " Its upgrade is blocked."
    entries = explain_stale_status(service, summary)
    if summary.message and summary.state != STALE:
        entries.append(_build_excerpt_entry(summary.message, summary.level))
    for condition in status.conditions:
        is_reported = any(condition.message in entry.text or condition.message in summary.message for entry in entries)
        if condition.type in ("UpgradeInProgress", "RollbackInProgress") and not is_reported:
            entries.append(_build_excerpt_entry(condition.message, "pending" if condition.status == "True" else "ok"))
    applications = [
        *_explain_applications(status.active_service_status),
        *_explain_applications(status.pending_service_status),
    ]
    sections = drop_empty_sections(
        Section("What it is doing", entries),
        Section("Applications", [] if summary.state == STALE else applications),
        Section("Recent warnings", list_recent_warnings(collected, service, now, (summary.state, "ApplicationFailed"))),
    )
    state = "has a stale status" if summary.state == STALE else serving or "does not serve"
    headline = f"RayService {summary.name} {state}.{upgrading}"
    return Explanation(summary=summary, headline=headline, sections=sections)


def _explain_applications(cluster_status: ServeClusterStatus) -> Iterator[Entry]:
    traffic_percent = cluster_status.traffic_routed_percent
    location = cluster_status.ray_cluster_name + (
        "" if traffic_percent is None else f", which gets {traffic_percent}% of the requests"
    )
    for name, application in cluster_status.application_statuses.items():
        unhealthy = {
            deployment_name: deployment_status
            for deployment_name, deployment_status in application.serve_deployment_statuses.items()
            if deployment_status.status != "HEALTHY"
        }
        message = next(
            (deployment_status.message for deployment_status in unhealthy.values() if deployment_status.message),
            application.message,
        )
        yield Entry(
            text=f"Application {name} is {application.status} on {location}.",
            level=_SERVE_LEVELS.get(application.status, "pending"),
            details=[
                f"Deployment {deployment} is {deployment_status.status}."
                for deployment, deployment_status in unhealthy.items()
            ],
            excerpt=format_output_tail(message),
        )


def _explain_cron_job(collected: CollectedObjects, cron_job: RayCronJob, now: float) -> Explanation:
    summary, jobs = summarize_object(cron_job, collected.related_objects, now), []
    for job in (summarize_object(job, now=now) for job in reversed(collected.jobs[-_MAX_JOBS:])):
        details = [format_sentence(job.message)] if job.message and job.level in ("problem", "pending") else []
        jobs.append(Entry(text=f"{job.reference}: {job.state}", level=job.level, time=job.created, details=details))
    sections = drop_empty_sections(
        Section("What it is doing", explain_stale_status(cron_job, summary)),
        Section("Latest jobs", jobs),
        Section("Recent warnings", list_recent_warnings(collected, cron_job, now)),
    )
    schedule = summary.extra_columns["schedule"]
    headline = f"RayCronJob {summary.name} has the schedule {schedule}. {format_sentence(summary.message)}"
    return Explanation(summary=summary, headline=headline.strip(), sections=sections)
