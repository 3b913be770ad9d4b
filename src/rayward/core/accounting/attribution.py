"""Which RayJobs are charged for a pod's time."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec import Struct

from rayward.api import kinds
from rayward.api.job import RayJob
from rayward.api.job_states import ACTIVE_PHASES
from rayward.api.meta import OwnerReference

# Kubernetes truncates a time to the second, so an end can be up to this much later than its timestamp.
_TIMESTAMP_PRECISION_SECONDS = 1.0


class ClusterIdentity(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    labels: dict[str, str] = {}
    owner: OwnerReference | None = None
    claimed_at: float = 0.0
    """Until this time the cluster was a standby, which no job is charged for."""
    standby_labels: dict[str, str] = {}
    """Its labels until `claimed_at`."""

    @property
    def owner_job(self) -> OwnerReference | None:
        return self.owner if self.owner and self.owner.kind == kinds.RAY_JOB.name else None


class JobRun(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The period in which the program of one attempt ran."""

    namespace: str
    name: str
    uid: str
    labels: dict[str, str] = {}
    cluster: str
    started_at: float
    ended_at: float | None = None


def build_job_run(job: RayJob, now: float) -> JobRun | None:
    """Return the run of the current attempt of `job`, or None if its program has not been submitted."""
    metadata, status = job.metadata, job.status
    start_time = status.ray_job_info.start_time or (status.start_time if status.job_status else None)
    if start_time is None:
        return None
    ended_at = None
    if end_time := status.ray_job_info.end_time or status.end_time:
        ended_at = end_time.timestamp() + _TIMESTAMP_PRECISION_SECONDS
    elif status.job_deployment_status not in ACTIVE_PHASES:
        ended_at = now
    return JobRun(
        namespace=metadata.namespace,
        name=metadata.name,
        uid=metadata.uid,
        labels=metadata.labels,
        cluster=status.ray_cluster_name,
        started_at=start_time.timestamp(),
        ended_at=ended_at,
    )


def split_by_runs(start: float, end: float, runs: Sequence[JobRun]) -> Iterator[tuple[float, float, list[JobRun]]]:
    """Split the period from `start` to `end` where a run starts or ends. Yield each part with one run per job."""
    runs = [run for run in runs if run.started_at < end and (run.ended_at is None or run.ended_at > start)]
    times = {time for run in runs for time in (run.started_at, run.ended_at) if time and start < time < end}
    for part_start, part_end in pairwise([start, *sorted(times), end]):
        runs_by_job = {
            run.uid: run
            for run in runs
            if run.started_at <= part_start and (run.ended_at is None or run.ended_at >= part_end)
        }
        yield part_start, part_end, list(runs_by_job.values())
