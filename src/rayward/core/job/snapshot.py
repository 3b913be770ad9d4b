"""The input of `decide_job`."""

from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct

from rayward.api import kinds
from rayward.api.cluster import RayCluster
from rayward.api.job import RayJob, RayJobSpec, RayJobStatus
from rayward.api.job_states import SubmissionMode
from rayward.api.meta import Unstructured
from rayward.api.pod import Pod
from rayward.api.ray_version import is_ray_version_at_least
from rayward.api.template import RayClusterTemplate
from rayward.api.validation import FieldError
from rayward.core.builders.names import get_submitter_name
from rayward.core.owned_objects import OwnedObjects
from rayward.core.plan import ActionFailures, Cause, Plan
from rayward.core.random_source import RandomSource
from rayward.core.settings import Settings


class JobDetails(Struct, frozen=True, kw_only=True):
    """Ray's record of a job. Timestamps are in milliseconds."""

    status: str
    message: str | None = None
    start_time: float | None = None
    end_time: float | None = None
    driver_node_id: str | None = None
    driver_exit_code: int | None = None
    entrypoint: str | None = None
    metadata: dict[str, str] | None = None

    @property
    def exit_code(self) -> int | None:
        """The entrypoint's exit code as a shell reports it. Ray reports signal N as -N."""
        code = self.driver_exit_code
        if code is None:
            return 0 if self.status == "SUCCEEDED" else None
        return 128 - code if code < 0 else code


class JobQueryResult(Struct, frozen=True, kw_only=True):
    """The result of a job query: the job's record, the ID of a head that has no such job, or an error."""

    details: JobDetails | None = None
    head_node: str = ""
    lacks_code: bool = False
    """Whether that head lacks the package that the annotation `rayward.io/code-digest` names."""
    error: str = ""


class Query(Enum):
    """Input that a plan requests from Ray. The reconciler fetches it, adds it to the snapshot, and decides again.

    Ray is therefore queried only when the result is needed, and the result is newer than the rest of the snapshot.
    """

    JOB_DETAILS = auto()
    LOG_TAIL = auto()


class StandbyCandidate(Struct, frozen=True, kw_only=True):
    cluster: RayCluster
    blocker: str = ""
    """Why a policy or a quota prevents this job from claiming it, as a clause."""
    is_under_quota: bool = False


class StandbyPool(Struct, frozen=True, kw_only=True):
    template: RayClusterTemplate
    candidates: Sequence[StandbyCandidate] = ()


class JobSnapshot(Struct, frozen=True, kw_only=True):
    job: RayJob
    validation_errors: Sequence[FieldError] = ()
    cluster: RayCluster | None = None
    """The RayCluster named in the status, if the job owns or selects it."""
    head: Pod | None = None
    owned_objects: OwnedObjects = frozendict()
    orphans: OwnedObjects = frozendict()
    """Objects without an owner whose labels name a RayJob of this name."""
    submitter_pods: Sequence[Pod] = ()
    """The pods of the submitter Job, and those that a deleted Job of that name has left."""
    failures: ActionFailures = frozendict()
    budget_blocker: Cause | None = None
    """Set while the budget of a RayQuota that selects `cluster` is exhausted."""
    standby_pools: Sequence[StandbyPool] = ()
    """The namespace's templates that keep standby clusters. Only needed while an attempt can start."""
    claimed_clusters: Sequence[RayCluster] = ()
    """The former standby clusters that the job owns."""
    settings: Settings
    program: str
    """The source code of the program that submitter containers run."""
    random_source: RandomSource
    now: float
    query_result: JobQueryResult | None = None
    log_tail: str | None = None

    @property
    def spec(self) -> RayJobSpec:
        return self.job.spec

    @property
    def job_id(self) -> str:
        """The attempt's submission ID. In InteractiveMode it is in the spec before it is in the status."""
        is_interactive = self.spec.submission_mode == SubmissionMode.INTERACTIVE
        return self.job.status.job_id or (self.spec.job_id if is_interactive else "")

    @property
    def submitter_job(self) -> Unstructured | None:
        return self.owned_objects.get((kinds.JOB, get_submitter_name(self.job.metadata)))

    @property
    def log_node(self) -> str:
        """The ID of the node with the driver's log, if readable. Ray before 2.46 adds status bytes to the stream."""
        details = self.query_result and self.query_result.details
        readable = self.cluster is not None and is_ray_version_at_least(self.cluster.spec, (2, 46))
        return (details.driver_node_id or "") if details and readable else ""

    @property
    def owned_cluster(self) -> RayCluster | None:
        """The cluster, if the job owns it. Uses the owner reference because the spec may have changed."""
        owner = self.cluster and self.cluster.metadata.controller
        return self.cluster if owner and owner.uid == self.job.metadata.uid else None


type JobPlan = Plan[RayJobStatus]
