"""The phases of an attempt before submission: `Initializing` and `Waiting`."""

from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.cluster import RayCluster
from rayward.api.job import STANDBY_CLAIMED, RayJobStatus
from rayward.api.job_states import JobDeploymentStatus, JobFailedReason, SubmissionMode
from rayward.api.meta import to_timestamp
from rayward.core import conditions, kueue
from rayward.core.builders.names import is_owned_cluster_name
from rayward.core.job import owned_objects
from rayward.core.job.completion import (
    describe_deadline_exceeded,
    fail_attempt,
    fail_unstarted_attempt,
    get_active_deadline,
    get_pre_running_deadline,
    is_expired,
)
from rayward.core.job.head_failure import describe_crash_loop, describe_head_loss
from rayward.core.job.log_collection import LOGS_STORED
from rayward.core.job.snapshot import JobPlan, JobSnapshot
from rayward.core.job.standby import choose_standby, is_claim_settled
from rayward.core.job.stopping import PROGRAM_STOPPED
from rayward.core.job.submission_record import (
    decode_submission_record,
    find_restored_attempt_id,
    plan_submission_record,
)
from rayward.core.job.submitter import get_submitter_state
from rayward.core.plan import Action, Cause, Plan, find_earliest

_ATTEMPT_CONDITIONS = (PROGRAM_STOPPED, LOGS_STORED, STANDBY_CLAIMED)


def reset_attempt_status(snapshot: JobSnapshot, phase: JobDeploymentStatus) -> RayJobStatus:
    """Return a status in `phase` with all per-attempt fields cleared."""
    stored = snapshot.job.status
    return RayJobStatus(
        job_deployment_status=phase,
        succeeded=stored.succeeded,
        failed=stored.failed,
        attempt=stored.attempt_number if stored.ray_cluster_name else stored.attempt,
        conditions=tuple(condition for condition in stored.conditions if condition.type not in _ATTEMPT_CONDITIONS),
        start_time=stored.start_time,
        # The history service writes a suspended job's cost, and would write it again after each removal.
        cost=stored.cost if phase == stored.job_deployment_status == JobDeploymentStatus.SUSPENDED else None,
    )


def start_attempt(snapshot: JobSnapshot) -> JobPlan:
    """Record the cluster name and job ID in the status before any object is created with them."""
    spec, name = snapshot.spec, snapshot.job.metadata.name
    if spec.suspend:
        return Plan(status=reset_attempt_status(snapshot, JobDeploymentStatus.SUSPENDED))
    standby = choose_standby(snapshot)
    if standby.claim:
        return Plan(stages=[[standby.claim]])
    status = reset_attempt_status(snapshot, JobDeploymentStatus.INITIALIZING)
    updated = conditions.ConditionSet(status.conditions, snapshot.job.metadata.generation, snapshot.now)
    if standby.cause:
        updated.set(STANDBY_CLAIMED, bool(standby.cluster_name), standby.cause)
    job_id = spec.job_id or f"{name}-{snapshot.random_source.derive_suffix('job')}"
    stored = snapshot.job.status
    # An attempt whose cluster selection changed starts again under its number. Older statuses count only failures.
    is_restart = stored.job_deployment_status == JobDeploymentStatus.INITIALIZING and stored.attempt
    return Plan(
        status=replace(
            status,
            conditions=updated.to_tuple(),
            attempt=stored.attempt if is_restart else (stored.attempt or stored.failed) + 1,
            job_id="" if spec.submission_mode == SubmissionMode.INTERACTIVE else job_id,
            ray_cluster_name=spec.cluster_selector.get(well_known.CLUSTER)
            or standby.cluster_name
            or f"{name}-{snapshot.random_source.derive_suffix('cluster')}",
            start_time=to_timestamp(snapshot.now),
        )
    )


def is_cluster_selection_outdated(snapshot: JobSnapshot) -> bool:
    """Return whether `clusterSelector` was edited while the attempt has neither its own cluster nor a submission."""
    status = snapshot.job.status
    if status.job_deployment_status != JobDeploymentStatus.INITIALIZING or status.job_status or snapshot.owned_cluster:
        return False
    if decode_submission_record(snapshot) or find_restored_attempt_id(snapshot):
        return False
    if selected_name := snapshot.spec.cluster_selector.get(well_known.CLUSTER):
        return selected_name != status.ray_cluster_name
    return not is_owned_cluster_name(snapshot.job.metadata.name, status.ray_cluster_name)


def can_submit(snapshot: JobSnapshot) -> bool:
    cluster = snapshot.cluster
    # A sidecar does not wait for the workers, and once it has exited its pod is never ready.
    started = (
        get_submitter_state(snapshot).ended
        if snapshot.spec.submission_mode == SubmissionMode.SIDECAR
        else decode_submission_record(snapshot) is not None
    )
    is_ready = bool(cluster and cluster.status.state == "ready" and not cluster.metadata.deletion_timestamp)
    if cluster and snapshot.owned_cluster:
        is_ready = is_ready and is_claim_settled(cluster)
    return started or (is_ready and find_budget_blocker(snapshot) is None)


def find_budget_blocker(snapshot: JobSnapshot) -> Cause | None:
    """Return why the job must not start on a shared cluster. A job with its own cluster waits for its head instead."""
    is_waiting = snapshot.job.status.job_deployment_status == JobDeploymentStatus.INITIALIZING
    if is_waiting and snapshot.spec.cluster_selector and decode_submission_record(snapshot) is None:
        return snapshot.budget_blocker
    return None


def plan_initialization(snapshot: JobSnapshot, status: RayJobStatus) -> JobPlan:
    status = replace(status, job_deployment_status=JobDeploymentStatus.INITIALIZING)
    if decode_submission_record(snapshot) and (loss := describe_head_loss(snapshot)):
        return fail_attempt(snapshot, status, JobFailedReason.SUBMISSION_FAILED, loss)
    if snapshot.owned_cluster and snapshot.head and (crash := describe_crash_loop(snapshot.head)):
        return fail_attempt(snapshot, status, JobFailedReason.SUBMISSION_FAILED, crash)
    if snapshot.spec.cluster_selector and snapshot.cluster is None:
        message = f"RayCluster {status.ray_cluster_name}, which clusterSelector names, does not exist; create it."
        if status.ray_cluster_name in (
            entry.cluster.metadata.name for pool in snapshot.standby_pools for entry in pool.candidates
        ):
            message = f"RayCluster {status.ray_cluster_name} is a standby, which clusterSelector cannot select."
        event = Cause("RayClusterNotFound", message, warning=True)
        return replace(
            _plan_wait(snapshot, status, message, []), events=[event] * (snapshot.job.status.message != message)
        )
    stages = [
        owned_objects.plan_pod_group(snapshot),
        owned_objects.plan_create_cluster(snapshot) + plan_sidecar_submission_record(snapshot),
    ]
    if cluster_spec := snapshot.spec.ray_cluster_spec:
        metadata = snapshot.job.metadata
        stages[-1] += kueue.plan_replicas_update(kinds.RAY_JOB, metadata, "/spec/rayClusterSpec", cluster_spec)
    return _plan_wait(snapshot, status, _describe_blocker(snapshot), stages)


def wait_for_job_id(snapshot: JobSnapshot, status: RayJobStatus) -> JobPlan:
    message = "The cluster is ready. Submit a job to it, and set spec.jobId to that job's submission ID."
    return _plan_wait(snapshot, replace(status, job_deployment_status=JobDeploymentStatus.WAITING), message, [])


def plan_sidecar_submission_record(snapshot: JobSnapshot) -> list[Action]:
    """Record the head once it is scheduled, since its sidecar may then submit the job at any time."""
    head = snapshot.head
    if (
        snapshot.spec.submission_mode == SubmissionMode.SIDECAR
        and head
        and head.node
        and not decode_submission_record(snapshot)
    ):
        return [plan_submission_record(snapshot, head.metadata.uid, "")]
    return []


def list_scaling_warnings(cluster: RayCluster) -> list[str]:
    candidates = (
        conditions.find_condition(cluster.status.conditions, condition_type)
        for condition_type in ("DemandInfeasible", "ScalingLimited")
    )
    return [condition.message for condition in candidates if condition and condition.status == "True"]


def _plan_wait(snapshot: JobSnapshot, status: RayJobStatus, message: str, stages: list[list[Action]]) -> JobPlan:
    active_deadline, pre_running_deadline = get_active_deadline(snapshot), get_pre_running_deadline(snapshot)
    if is_expired(snapshot, active_deadline):
        return fail_attempt(
            snapshot, status, JobFailedReason.DEADLINE, f"{describe_deadline_exceeded(snapshot)} {message}"
        )
    if is_expired(snapshot, pre_running_deadline):
        return fail_unstarted_attempt(snapshot, status, message)
    return Plan(
        stages=stages,
        status=replace(status, message=message),
        requeue_at=find_earliest(active_deadline, pre_running_deadline),
    )


def _describe_blocker(snapshot: JobSnapshot) -> str:
    cluster, name = snapshot.cluster, snapshot.job.status.ray_cluster_name
    if cluster is None:
        errors = [failure.message for failure in snapshot.failures.values()]
        return f"RayCluster {name} cannot be created: {errors[0]}" if errors else f"Waiting for RayCluster {name}."
    if cluster.metadata.deletion_timestamp:
        return f"RayCluster {name} is being deleted."
    if blocker := find_budget_blocker(snapshot):
        return f"The job is not submitted, as {blocker.message}."
    candidates = (
        conditions.find_condition(cluster.status.conditions, condition_type)
        for condition_type in ("SpecValid", "Ready")
    )
    cause = next((condition.message for condition in candidates if condition and condition.status == "False"), "")
    return f"Waiting for RayCluster {name}: {cause}" if cause else f"Waiting for RayCluster {name}."
