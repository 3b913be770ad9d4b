"""RayJob: one Ray program, on a dedicated or an existing cluster."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import field

from rayward.api.cluster import RayClusterSpec, RayClusterStatus
from rayward.api.fields import (
    ConditionList,
    ManagedBy,
    ObservedGeneration,
    RayResource,
    build_cel_rules,
    describe_field,
)
from rayward.api.job_states import SubmissionMode
from rayward.api.meta import ApiModel, Manifest
from rayward.sdk.attempts import get_attempt_number

STANDBY_CLAIMED = "StandbyClaimed"
"""The condition of a RayJob in a namespace with standby clusters."""
SUBMISSION_MODES = tuple(mode.value for mode in SubmissionMode)
type DeletionPolicyType = Literal["", "DeleteCluster", "DeleteWorkers", "DeleteSelf", "DeleteNone"]


class DeletionPolicy(ApiModel, frozen=True, kw_only=True):
    policy: Annotated[DeletionPolicyType, describe_field("What to delete.")] = ""


class DeletionCondition(ApiModel, frozen=True, kw_only=True):
    job_status: Annotated[Literal["", "SUCCEEDED", "FAILED"], describe_field("The final status of the job in Ray.")] = (
        ""
    )
    job_deployment_status: Annotated[
        Literal["", "Failed"], describe_field("The final status of the RayJob, regardless of Ray's job status.")
    ] = ""
    ttl_seconds: Annotated[
        int, describe_field("Seconds between the job's end and the deletion.", default=0, minimum=0)
    ] = 0


class DeletionRule(ApiModel, frozen=True, kw_only=True):
    policy: Annotated[DeletionPolicyType, describe_field("What to delete.", required=True)] = ""
    condition: Annotated[
        DeletionCondition,
        describe_field(
            "When to delete it.",
            required=True,
            **build_cel_rules(
                (
                    "has(self.jobStatus) != has(self.jobDeploymentStatus)",
                    "a deletion condition takes exactly one of jobStatus and jobDeploymentStatus",
                )
            ),
        ),
    ] = field(default_factory=DeletionCondition)


class DeletionStrategy(ApiModel, frozen=True, kw_only=True):
    deletion_rules: Annotated[
        tuple[DeletionRule, ...], describe_field("Cleanup rules, each with its own delay.", minItems=1)
    ] = ()
    on_success: Annotated[DeletionPolicy | None, describe_field("Legacy form: what to delete after success.")] = None
    on_failure: Annotated[DeletionPolicy | None, describe_field("Legacy form: what to delete after failure.")] = None


class SubmitterConfig(ApiModel, frozen=True, kw_only=True):
    backoff_limit: Annotated[
        int | None, describe_field("How many times a failed submitter pod is replaced. 2 when unset.")
    ] = None


class RayJobSpec(ApiModel, frozen=True, kw_only=True):
    entrypoint: Annotated[str, describe_field("The shell command that Ray runs.")] = ""
    runtime_env_yaml: Annotated[str, describe_field("Ray's runtime environment for the job, as YAML text.")] = field(
        default="", name="runtimeEnvYAML"
    )
    job_id: Annotated[str, describe_field("The job's submission ID in Ray. Generated when unset.")] = ""
    metadata: Annotated[dict[str, str], describe_field("Metadata that Ray stores with the job.")] = {}
    entrypoint_num_cpus: Annotated[float, describe_field("CPUs to reserve for the entrypoint itself.")] = 0.0
    entrypoint_num_gpus: Annotated[float, describe_field("GPUs to reserve for the entrypoint itself.")] = 0.0
    entrypoint_resources: Annotated[str, describe_field("Other resources to reserve for it, as a JSON object.")] = ""
    ray_cluster_spec: Annotated[RayClusterSpec | None, describe_field("A cluster to create for this job.")] = None
    cluster_selector: Annotated[
        dict[str, str], describe_field("An existing cluster, named by the key `ray.io/cluster`.")
    ] = {}
    submission_mode: Annotated[
        str,
        describe_field(
            "Who submits: a Kubernetes Job (`K8sJobMode`), the operator (`HTTPMode`), "
            "a container of the head (`SidecarMode`) or you (`InteractiveMode`).",
            default="K8sJobMode",
        ),
    ] = "K8sJobMode"
    submitter_pod_template: Annotated[
        Manifest | None, describe_field("The submitter's pod in `K8sJobMode`.", kubernetes="PodTemplateSpec")
    ] = None
    submitter_config: Annotated[SubmitterConfig | None, describe_field("The submitter's Job in `K8sJobMode`.")] = None
    suspend: Annotated[bool, describe_field("Delete the job's cluster and wait. Resuming restarts the job.")] = False
    backoff_limit: Annotated[
        int, describe_field("How many times a failed job is retried, on a new cluster.", default=0)
    ] = 0
    active_deadline_seconds: Annotated[
        int | None, describe_field("Fail the job this long after an attempt starts.")
    ] = None
    pre_running_deadline_seconds: Annotated[
        int | None, describe_field("Fail the job if it is not running after this long.", minimum=1)
    ] = None
    shutdown_after_job_finishes: Annotated[bool, describe_field("Delete the job's cluster when the job ends.")] = False
    ttl_seconds_after_finished: Annotated[
        int, describe_field("The delay of `shutdownAfterJobFinishes`.", default=0)
    ] = 0
    deletion_strategy: Annotated[
        DeletionStrategy | None,
        describe_field(
            "What to delete after the job ends, by outcome.",
            **build_cel_rules(
                (
                    "!has(self.deletionRules) || !(has(self.onSuccess) || has(self.onFailure))",
                    "deletionRules cannot be mixed with onSuccess or onFailure",
                ),
                (
                    "has(self.deletionRules) || (has(self.onSuccess) && has(self.onFailure))",
                    "deletionStrategy needs deletionRules, or both onSuccess and onFailure",
                ),
            ),
        ),
    ] = None
    managed_by: ManagedBy = ""


class RayJobInfo(ApiModel, frozen=True, kw_only=True):
    start_time: Annotated[datetime | None, describe_field("When Ray started the job.")] = None
    end_time: Annotated[datetime | None, describe_field("When it ended in Ray.")] = None


class JobCost(ApiModel, frozen=True, kw_only=True):
    total: Annotated[float, describe_field("The cost of all attempts, in the unit of the RayPolicy's prices.")]
    idle: Annotated[float, describe_field("The part of `total` for idle workers.")] = 0.0
    head: Annotated[float, describe_field("The part of `total` for the head.")] = 0.0
    gpu_hours: Annotated[float, describe_field("Requested GPUs multiplied by hours.")] = 0.0
    estimated: Annotated[bool, describe_field("Whether a price was estimated from a pod's requests.")] = False
    final: Annotated[bool, describe_field("Whether no pod of the job's own cluster remained at `time`.")] = False
    time: Annotated[datetime, describe_field("The time up to which the cost is counted.")]


class RayJobStatus(ApiModel, frozen=True, kw_only=True):
    job_deployment_status: Annotated[
        str,
        describe_field(
            "`Initializing`, `Waiting`, `Running`, `Complete`, `Failed`, `Retrying`, `Suspending`, `Suspended` "
            "or `ValidationFailed`."
        ),
    ] = ""
    job_status: Annotated[
        str, describe_field("The status in Ray: `PENDING`, `RUNNING`, `STOPPED`, `SUCCEEDED` or `FAILED`.")
    ] = ""
    reason: Annotated[str, describe_field("A machine-readable reason for the failure.")] = ""
    message: Annotated[str, describe_field("What the job waits for, or why it failed.")] = ""
    exit_code: Annotated[
        int | None, describe_field("The entrypoint's exit code, 128 + N after signal N. Unset if Ray reports none.")
    ] = None
    conditions: ConditionList = ()
    attempt: Annotated[int, describe_field("This attempt's number, from 1. A retry or a resumption adds one.")] = 0
    job_id: Annotated[str, describe_field("This attempt's submission ID in Ray.")] = ""
    ray_cluster_name: Annotated[str, describe_field("The cluster that runs this attempt.")] = ""
    dashboard_url: Annotated[str, describe_field("That cluster's dashboard.")] = field(default="", name="dashboardURL")
    start_time: Annotated[datetime | None, describe_field("When this attempt began.")] = None
    end_time: Annotated[datetime | None, describe_field("When the job became `Complete` or `Failed`.")] = None
    succeeded: Annotated[int, describe_field("Attempts that succeeded.", default=0)] = 0
    failed: Annotated[int, describe_field("Attempts that failed.", default=0)] = 0
    ray_job_info: Annotated[RayJobInfo, describe_field("The start and end times that Ray reports.")] = field(
        default_factory=RayJobInfo
    )
    ray_cluster_status: Annotated[RayClusterStatus, describe_field("The cluster's status.")] = field(
        default_factory=RayClusterStatus
    )
    job_status_check_failure_start_time: Annotated[
        datetime | None, describe_field("When status queries to Ray started to fail.")
    ] = None
    cost: Annotated[
        JobCost | None, describe_field("What the job cost. The history service sets it when the job has ended.")
    ] = None
    observed_generation: ObservedGeneration = 0

    @property
    def attempt_number(self) -> int:
        return get_attempt_number(self.attempt, self.failed, self.job_deployment_status)


class RayJob(RayResource, frozen=True, kw_only=True):
    """One run of a Ray program, on a dedicated or an existing cluster."""

    spec: Annotated[RayJobSpec, describe_field("The job to run.")] = field(default_factory=RayJobSpec)
    status: Annotated[RayJobStatus, describe_field("The job's observed state.")] = field(default_factory=RayJobStatus)
