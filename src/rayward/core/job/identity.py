"""Decides whether Ray's record of a job ID belongs to this attempt. Others can use the same `spec.jobId`."""

from rayward.api.cluster import RayCluster
from rayward.api.job import RayJob
from rayward.api.job_states import JobDeploymentStatus, SubmissionMode
from rayward.api.meta import Manifest, to_timestamp
from rayward.core.job.snapshot import JobDetails, JobSnapshot
from rayward.core.job.submission_record import decode_last_attempt_id, decode_submission_record, get_attempt_id
from rayward.core.ownership import is_owned_by
from rayward.core.ray.jobs import build_submission_request
from rayward.core.standby_marks import is_standby

ATTEMPT_KEY = "rayward.io/attempt"
"""The key in Ray's job metadata that identifies the attempt. A generated job ID is unique, and needs none."""
_LATE_SUBMISSION_SECONDS = 60
"""How long after a RayJob ended its submission can arrive: a pod's default grace period, plus the request's latency."""


def build_attempt_request(snapshot: JobSnapshot, job_id: str) -> Manifest:
    request = build_submission_request(snapshot.spec, job_id)
    if job_id == snapshot.spec.job_id:
        request["metadata"] = snapshot.spec.metadata | {ATTEMPT_KEY: get_attempt_id(snapshot)}
    return request


def is_attempt_cluster(job: RayJob, cluster: RayCluster) -> bool:
    """Return whether the attempt of `job` uses `cluster`, which its status names."""
    metadata = cluster.metadata
    if is_standby(metadata):  # It must be unused when a job claims it.
        return False
    if job.spec.cluster_selector or is_owned_by(metadata, job.metadata.uid):
        return True
    # A submitted program stays on its cluster when `clusterSelector` is removed, or when the cluster is orphaned.
    return bool(job.status.job_status) or decode_last_attempt_id(job.metadata).endswith(f"/{metadata.name}")


def is_possibly_submitted(snapshot: JobSnapshot) -> bool:
    """Return whether this attempt was submitted or can be submitted without a further action of the operator."""
    return bool(
        snapshot.job.status.job_status
        or snapshot.spec.submission_mode in (SubmissionMode.SIDECAR, SubmissionMode.INTERACTIVE)
        or snapshot.submitter_job
        or decode_submission_record(snapshot)
    )


def is_foreign_job(snapshot: JobSnapshot, details: JobDetails) -> bool:
    """Return whether `details` describes a job that another RayJob, attempt or client submitted."""
    spec, status = snapshot.spec, snapshot.job.status
    is_interactive = spec.submission_mode == SubmissionMode.INTERACTIVE
    if not is_interactive and (attempt_id := (details.metadata or {}).get(ATTEMPT_KEY)):
        return attempt_id != get_attempt_id(snapshot)
    # Custom submitter commands, KubeRay and earlier versions of Rayward do not set ATTEMPT_KEY.
    started_at = to_timestamp(details.start_time / 1000) if details.start_time else None
    if started_at and status.ray_job_info.start_time:
        return started_at != status.ray_job_info.start_time
    if started_at and _is_after_last_submission(snapshot, started_at.timestamp()):
        return True
    if status.job_status or is_interactive:
        return False
    if is_possibly_submitted(snapshot):
        # The ID was free when the head was recorded, but a client may have used it before the submitter did.
        sets_attempt_key = status.job_id == spec.job_id and not _has_custom_command(snapshot)
        return sets_attempt_key and details.entrypoint not in (None, spec.entrypoint)
    # In HTTPMode, KubeRay submits after it has stored `Running`, and records nothing until its next poll.
    is_adopted = (
        status.job_deployment_status == JobDeploymentStatus.RUNNING and not status.job_status_check_failure_start_time
    )
    return not (is_adopted and started_at and status.start_time and started_at >= status.start_time)


def _is_after_last_submission(snapshot: JobSnapshot, started_at: float) -> bool:
    """Return whether a job that started at `started_at` reuses `spec.jobId` on a shared cluster after this RayJob."""
    status = snapshot.job.status
    if status.end_time is None or snapshot.owned_cluster or snapshot.job_id != snapshot.spec.job_id:
        return False
    has_live_submitter = any(not pod.ended for pod in snapshot.submitter_pods)
    return not has_live_submitter and started_at > status.end_time.timestamp() + _LATE_SUBMISSION_SECONDS


def _has_custom_command(snapshot: JobSnapshot) -> bool:
    containers = ((snapshot.spec.submitter_pod_template or {}).get("spec") or {}).get("containers")
    return bool(containers and containers[0].get("command"))
