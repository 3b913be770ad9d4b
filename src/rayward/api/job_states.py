"""The values of a RayJob's status. Kueue, Flyte and others parse them into closed enums, so none may be added."""

from enum import StrEnum


class JobDeploymentStatus(StrEnum):
    """The values of `status.jobDeploymentStatus`."""

    NEW = ""
    INITIALIZING = "Initializing"
    WAITING = "Waiting"
    RUNNING = "Running"
    COMPLETE = "Complete"
    FAILED = "Failed"
    RETRYING = "Retrying"
    SUSPENDING = "Suspending"
    SUSPENDED = "Suspended"
    INVALID = "ValidationFailed"


class JobFailedReason(StrEnum):
    APP_FAILED = "AppFailed"
    SUBMISSION_FAILED = "SubmissionFailed"
    DEADLINE = "DeadlineExceeded"
    PRE_RUNNING_DEADLINE = "PreRunningDeadlineExceeded"
    GRACE_PERIOD = "JobDeploymentStatusTransitionGracePeriodExceeded"
    STATUS_CHECK_TIMEOUT = "JobStatusCheckTimeoutExceeded"
    INVALID = "ValidationFailed"


class SubmissionMode(StrEnum):
    K8S_JOB = "K8sJobMode"
    HTTP = "HTTPMode"
    SIDECAR = "SidecarMode"
    INTERACTIVE = "InteractiveMode"


ACTIVE_PHASES = (JobDeploymentStatus.INITIALIZING, JobDeploymentStatus.WAITING, JobDeploymentStatus.RUNNING)
TERMINAL_PHASES = (JobDeploymentStatus.COMPLETE, JobDeploymentStatus.FAILED)
TERMINAL_RAY_STATUSES = ("SUCCEEDED", "FAILED", "STOPPED")
