"""The RayJob's state machine.

new -> Initializing -> (Waiting) -> Running -> Complete | Failed
       any of those three -> Suspending -> Suspended -> Initializing
       any of those three -> Retrying -> Initializing
new | Suspended <-> ValidationFailed
any phase before the end -> Complete, when the job is cancelled
"""

from itertools import chain

from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.job import RayJobStatus
from rayward.api.job_states import (
    ACTIVE_PHASES,
    TERMINAL_PHASES,
    TERMINAL_RAY_STATUSES,
    JobDeploymentStatus,
    JobFailedReason,
    SubmissionMode,
)
from rayward.api.validation import summarize_errors
from rayward.core import kueue
from rayward.core.job import cancellation, cleanup, initializing, owned_objects, restore, running, stopping
from rayward.core.job.log_collection import delay_deletion
from rayward.core.job.snapshot import JobPlan, JobSnapshot
from rayward.core.job.standby import delete_unused_claims
from rayward.core.job.status import copy_cluster_status, finalize_status, list_blocking_errors
from rayward.core.job.submission_record import find_restored_attempt_id
from rayward.core.ownership import set_finalizer
from rayward.core.plan import Plan


def decide_job(snapshot: JobSnapshot) -> JobPlan:
    if snapshot.job.metadata.deletion_timestamp:
        return cleanup.plan_finalization(snapshot)
    if restore_plan := restore.plan_restore(snapshot):
        return restore_plan
    if renames := owned_objects.plan_job_renames(snapshot):
        return Plan(stages=[renames])
    plan = _plan_phase(snapshot)
    return (
        plan
        if plan.queries
        else delete_unused_claims(snapshot, finalize_status(snapshot, delay_deletion(snapshot, plan)))
    )


def _plan_phase(snapshot: JobSnapshot) -> JobPlan:
    phase = snapshot.job.status.job_deployment_status
    if phase in (JobDeploymentStatus.SUSPENDING, JobDeploymentStatus.RETRYING):
        return _plan_attempt_teardown(snapshot)
    if phase not in TERMINAL_PHASES and cancellation.is_cancel_requested(snapshot):
        return cancellation.plan_cancellation(snapshot, copy_cluster_status(snapshot))
    if errors := list_blocking_errors(snapshot):
        return _plan_invalid_spec(snapshot, summarize_errors(errors))
    if phase in ACTIVE_PHASES:
        return _plan_attempt(snapshot, copy_cluster_status(snapshot))
    if phase in TERMINAL_PHASES:
        return cleanup.plan_cleanup(snapshot)
    if cleanup.FINALIZER not in snapshot.job.metadata.finalizers:
        return Plan(stages=[[set_finalizer(kinds.RAY_JOB, snapshot.job.metadata, cleanup.FINALIZER, present=True)]])
    if phase == JobDeploymentStatus.INVALID and snapshot.job.status.ray_cluster_name:
        return Plan(status=_restore_status(snapshot.job.status))
    return initializing.start_attempt(snapshot)


def _plan_attempt(snapshot: JobSnapshot, status: RayJobStatus) -> JobPlan:
    spec = snapshot.spec
    if find_restored_attempt_id(snapshot) and (plan := restore.plan_unknown_outcome(snapshot)):
        return plan
    if spec.suspend or kueue.is_cluster_evicted(spec.ray_cluster_spec, snapshot.owned_cluster):
        return _plan_suspension(snapshot, status)
    if status.job_status in TERMINAL_RAY_STATUSES:
        return running.plan_completion(snapshot, status)
    if status.job_deployment_status != JobDeploymentStatus.RUNNING:
        if initializing.is_cluster_selection_outdated(snapshot):
            return initializing.start_attempt(snapshot)
        if not initializing.can_submit(snapshot):
            return initializing.plan_initialization(snapshot, status)
        if snapshot.cluster:
            status = replace(status, dashboard_url=owned_objects.get_dashboard_address(snapshot, snapshot.cluster))
        if spec.submission_mode == SubmissionMode.INTERACTIVE and not spec.job_id:
            return initializing.wait_for_job_id(snapshot, status)
        status = replace(status, job_deployment_status=JobDeploymentStatus.RUNNING)
    return running.plan_running(snapshot, replace(status, job_id=status.job_id or spec.job_id))


def _plan_suspension(snapshot: JobSnapshot, status: RayJobStatus) -> JobPlan:
    """Enter `Suspending`, unless the job has ended. Once that is stored, clearing `suspend` does not cancel it."""
    if plan := running.plan_result_check(snapshot, status):
        return plan
    message = f"Waiting for RayCluster {status.ray_cluster_name}, and any submitter, to be deleted."
    return Plan(status=replace(status, job_deployment_status=JobDeploymentStatus.SUSPENDING, message=message))


def _plan_attempt_teardown(snapshot: JobSnapshot) -> JobPlan:
    status = snapshot.job.status
    suspending = status.job_deployment_status == JobDeploymentStatus.SUSPENDING
    # After `clusterSelector` was removed, the attempt can be on a cluster that is not deleted with it.
    plan = Plan() if snapshot.owned_cluster else stopping.plan_stop(snapshot)
    if plan.queries:
        return plan
    if plan.requeue_at is not None or not cleanup.is_torn_down(snapshot):
        teardown = cleanup.plan_teardown(snapshot, "the job is suspended" if suspending else "the attempt failed")
        return replace(plan, stages=((*chain(*plan.stages), *teardown),))
    if suspending or list_blocking_errors(snapshot):
        return Plan(
            status=initializing.reset_attempt_status(
                snapshot, JobDeploymentStatus.SUSPENDED if suspending else JobDeploymentStatus.NEW
            )
        )
    return initializing.start_attempt(snapshot)


def _plan_invalid_spec(snapshot: JobSnapshot, error_summary: str) -> JobPlan:
    """Report an invalid spec. A running attempt continues, and is reconciled again once the spec is fixed."""
    status = snapshot.job.status
    phase = status.job_deployment_status
    if phase in TERMINAL_PHASES:
        return cleanup.plan_cleanup(snapshot, is_spec_valid=False)
    if phase == JobDeploymentStatus.SUSPENDED and snapshot.spec.suspend:
        return Plan()
    if phase not in ACTIVE_PHASES:
        return Plan(
            status=replace(
                status,
                job_deployment_status=JobDeploymentStatus.INVALID,
                reason=JobFailedReason.INVALID,
                message=error_summary,
            )
        )
    # Kueue evicts a job by suspending it, so `spec.suspend` applies unless that field itself is invalid.
    if snapshot.spec.suspend and not any(error.path == ("spec", "suspend") for error in list_blocking_errors(snapshot)):
        return _plan_suspension(snapshot, status)
    return Plan(status=replace(status, message=f"This job is not reconciled until its spec is fixed. {error_summary}"))


def _restore_status(status: RayJobStatus) -> RayJobStatus:
    """Restore the phase that KubeRay overwrote with `ValidationFailed`. A new attempt would run the job twice."""
    if status.end_time:
        phase = (
            JobDeploymentStatus.COMPLETE
            if status.job_status in ("SUCCEEDED", "STOPPED")
            else JobDeploymentStatus.FAILED
        )
    else:
        phase = (
            JobDeploymentStatus.RUNNING if status.dashboard_url and status.job_id else JobDeploymentStatus.INITIALIZING
        )
    return replace(status, job_deployment_status=phase, reason="", message="")
