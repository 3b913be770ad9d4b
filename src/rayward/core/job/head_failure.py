"""Detects unrecoverable failures of an attempt's head pod."""

from rayward.api import well_known
from rayward.api.job_states import SubmissionMode
from rayward.api.pod import Pod
from rayward.core.builders.fault_tolerance import get_storage_backend
from rayward.core.job.snapshot import JobSnapshot
from rayward.core.job.submission_record import SubmissionRecord, decode_submission_record
from rayward.core.pods.diagnosis import diagnose_pod
from rayward.core.records import RecordError, parse_int_annotation

MAX_HEAD_FAILURES = 3


def describe_crash_loop(head: Pod) -> str:
    """Describe the crash loop if `head` is down and has reached the failure limit, counting earlier pods."""
    ray = head.ray
    between_restarts = ray is not None and ray.restart_count > 0 and ray.state.waiting is not None
    if not (head.ended or between_restarts or (ray and ray.state.terminated)) or head.disruption or head.terminating:
        return ""
    try:
        previous_failures = parse_int_annotation(
            head.metadata.annotations, well_known.PREVIOUS_FAILURES, f"pod {head.name}"
        )
    except RecordError:
        return ""  # The RayCluster reports the error. A job is not failed on an unknown count.
    failures = (previous_failures or 0) + (ray.restart_count if ray else 0) + 1
    return (
        f"The head failed {failures} times in a row. {describe_pod_failure(head)}".strip()
        if failures >= MAX_HEAD_FAILURES
        else ""
    )


def describe_head_loss(snapshot: JobSnapshot) -> str:
    """Describe the Kubernetes state that shows a possibly submitted job was lost, or return an empty string."""
    head, record, status = snapshot.head, decode_submission_record(snapshot), snapshot.job.status
    if snapshot.cluster is None or snapshot.cluster.metadata.deletion_timestamp:
        return f"RayCluster {status.ray_cluster_name} was deleted before the job ended."
    # A sidecar terminates with its head pod, which is not replaced.
    if snapshot.spec.submission_mode != SubmissionMode.SIDECAR and (
        get_storage_backend(snapshot.cluster) or not (record or status.job_status)
    ):
        return ""
    if head is None or _is_replacement(head, record):
        return "The head pod was deleted, so the job was lost."
    return f"The head stopped, so the job was lost. {describe_pod_failure(head)}".strip() if head.ended else ""


def _is_replacement(head: Pod, record: SubmissionRecord | RecordError | None) -> bool:
    if isinstance(record, RecordError):
        return not head.node  # Only a scheduled head is ever recorded.
    return record is not None and record.head_pod_uid != head.metadata.uid


def describe_pod_failure(pod: Pod) -> str:
    """Describe why `pod` is not running or last terminated, or return an empty string."""
    diagnosis = diagnose_pod(pod)
    return f"Pod {pod.name} {diagnosis.clause}." if diagnosis.stalled else ""
