"""Turns observations of pods, clusters, jobs and Ray's nodes into usage intervals.

Each pod has a commit time that only advances. `take_intervals` returns the intervals between its old and its new value,
so intervals neither overlap nor leave a gap. The tracker is serializable, so that another process can resume it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.cluster import RayCluster
from rayward.api.job import RayJob
from rayward.api.meta import NamespacedName, OwnerReference
from rayward.api.metered import MeteredPod
from rayward.core.accounting.attribution import ClusterIdentity, JobRun, build_job_run, split_by_runs
from rayward.core.accounting.prices import Rate
from rayward.core.accounting.timeline import HOUR_SECONDS, PodState, PodTimeline
from rayward.core.ray.state import ObservedRayState, find_ray_node, is_node_idle
from rayward.core.standby_marks import get_claim_time

COMMIT_DELAY_SECONDS = 15.0
"""How long an interval can still be corrected: Ray's idle times and a job's status arrive after the fact."""
MAX_BACKFILL_SECONDS = 7 * 24 * HOUR_SECONDS
_DELETED_RETENTION_SECONDS = 600.0
# A pod's node, cluster and policy come from other watches, which can deliver them later than the pod.
_WATCH_SKEW_SECONDS = 2.0
_MAX_REPORT_DELAY_SECONDS = 5.0
_STALE_SAMPLE_SECONDS = 30.0


class UsageInterval(Struct, frozen=True, kw_only=True, gc=False):
    """A period of one pod with one state and rate, within one UTC hour, and one job's share of it."""

    namespace: str
    pod: str
    pod_uid: str
    node: str
    group_name: str
    cluster: str
    cluster_uid: str
    cluster_labels: dict[str, str]
    service: str
    job: str
    job_uid: str
    job_labels: dict[str, str]
    """Only set while the job runs. A cluster inherits the labels of the job that owns it."""
    state: str
    started_at: float
    ended_at: float
    share: float
    cpu: float
    memory: float
    gpu: float
    price_per_hour: float
    estimated: bool
    cost: float
    batch: int


class UsageTracker(Struct, kw_only=True):
    pods: dict[str, PodTimeline] = {}
    """By UID."""
    clusters: dict[str, ClusterIdentity] = {}
    """By `namespace/uid`, because a pod can name any UID as its owner."""
    runs: dict[str, list[JobRun]] = {}
    """By the job's UID, oldest first."""
    forgotten_until: float = 0.0
    """The latest commit time of a pod that is no longer in `pods`. A new pod is not charged for an earlier time."""
    batch: int = 0
    """The number of the next result of `take_intervals`."""

    def observe_cluster(self, cluster: RayCluster) -> None:
        metadata = cluster.metadata
        identity = ClusterIdentity(name=metadata.name, labels=metadata.labels, owner=metadata.controller)
        key = f"{metadata.namespace}/{metadata.uid}"
        # An orphaned cluster's uncommitted intervals still belong to its job.
        known = self.clusters.get(key)
        if claimed_at := get_claim_time(metadata):
            labels = (known.standby_labels if known.claimed_at else known.labels) if known else {}
            identity = replace(identity, claimed_at=claimed_at, standby_labels=labels)
        self.clusters[key] = replace(identity, owner=known.owner) if known and not identity.owner else identity

    def observe_job(self, job: RayJob, now: float) -> None:
        uid, run = job.metadata.uid, build_job_run(job, now)
        runs = self.runs.get(uid)
        if run and runs and (runs[-1].cluster, runs[-1].started_at) == (run.cluster, run.started_at):
            runs[-1] = replace(run, ended_at=runs[-1].ended_at or run.ended_at)
            return
        self.end_job_run(uid, now)
        if run:
            self.runs.setdefault(uid, []).append(run)

    def end_job_run(self, uid: str, now: float) -> None:
        if (runs := self.runs.get(uid)) and runs[-1].ended_at is None:
            runs[-1] = replace(runs[-1], ended_at=now)

    def observe_pod(self, pod: MeteredPod, rate: Rate | None, now: float) -> None:
        """Record the existing `pod`. A `rate` of None leaves the rate of a known pod unchanged."""
        timeline = self.pods.get(pod.metadata.uid) or (self._add_pod(pod, rate, now) if rate else None)
        if timeline is None:
            return
        is_terminal = pod.phase in ("Failed", "Succeeded")
        if timeline.deleted_at is not None and not is_terminal:  # Its labels were removed and restored.
            timeline.ended_at = timeline.deleted_at = None
        if rate and rate != timeline.rates[-1][1]:
            timeline.set_rate(0.0 if now - timeline.first_seen_at < _WATCH_SKEW_SECONDS else now, rate)
        if pod.ready_at and not timeline.has_been_ready:
            timeline.has_been_ready = True
            # Without Ray's state, nothing shows that the worker is idle.
            if timeline.state == PodState.STARTING and now - timeline.sampled_at > _STALE_SAMPLE_SECONDS:
                timeline.set_state(pod.ready_at, PodState.BUSY)
        if is_terminal and timeline.ended_at is None:
            # The scheduler counts a pod until the report, which is also more precise than a timestamp.
            is_late = pod.finished_at and now - pod.finished_at > _MAX_REPORT_DELAY_SECONDS
            timeline.ended_at = pod.finished_at if is_late else now

    def delete_pod(self, uid: str, ended_at: float, now: float) -> None:
        """Record that pod `uid` no longer exists. `ended_at` applies unless the pod had ended before."""
        if (timeline := self.pods.get(uid)) and timeline.deleted_at is None:
            timeline.ended_at, timeline.deleted_at = timeline.clamp_to_end(ended_at), now

    def observe_ray_node(self, pod: MeteredPod, ray: ObservedRayState) -> None:
        """Set the state of the worker `pod` from the sample `ray`."""
        timeline, now = self.pods.get(pod.metadata.uid), ray.observed_at
        if timeline is None or timeline.state == PodState.HEAD or now <= timeline.sampled_at:
            return
        previous_at, timeline.sampled_at = timeline.sampled_at, now
        node = find_ray_node(ray.state, pod)
        if node is None:
            if not (pod.terminating or pod.ended):
                timeline.set_state(now, PodState.STARTING)
        elif is_node_idle(ray, node):
            idle_since = max(now - node.idle_seconds, timeline.busy_at)
            if timeline.state == PodState.IDLE and (idle_since <= previous_at or not node.idle_seconds):
                return
            if timeline.state == PodState.IDLE:  # Work started and ended between two samples.
                timeline.set_state((previous_at + idle_since) / 2, PodState.BUSY)
            timeline.set_state(idle_since, PodState.IDLE)
        # Ray reports a node that only hosts a driver as idle, so an idle node is ambiguous without the driver list.
        elif ray.drivers is not None or node.state != "IDLE":
            timeline.busy_at = now
            if timeline.state != PodState.BUSY:
                timeline.set_state((previous_at + now) / 2 if previous_at else now, PodState.BUSY)

    def iterate_intervals(self, since: float, until: float, namespace: str = "") -> Iterator[UsageInterval]:
        """Yield the uncommitted intervals between `since` and `until`. An empty `namespace` selects all."""
        runs = self._build_run_index()
        for uid, timeline in self.pods.items():
            if namespace in ("", timeline.namespace):
                yield from self._iterate_pod_intervals(uid, runs, since, until)

    def take_intervals(self, now: float, max_count: int) -> list[UsageInterval]:
        """Commit and return the complete intervals, pod by pod, until there are at least `max_count`."""
        intervals: list[UsageInterval] = []
        runs = self._build_run_index()
        for uid, timeline in self.pods.items():
            until = timeline.find_commit_time(now - COMMIT_DELAY_SECONDS)
            intervals += self._iterate_pod_intervals(uid, runs, 0.0, until)
            timeline.commit_until(until)
            if len(intervals) >= max_count:
                break
        self.batch += 1
        return intervals

    def take_excess(self, now: float, max_changes: int) -> list[UsageInterval]:
        """If more than `max_changes` are uncommitted, commit and return the intervals of the oldest, as needed.

        A change is a pod's end, a change of its state or rate, or the end of a job's run.
        """
        times = [run.ended_at for runs in self.runs.values() for run in runs if run.ended_at is not None]
        for timeline in self.pods.values():
            times += timeline.list_uncommitted_changes()
        if len(times) <= max_changes:
            return []
        # The margin keeps each later call from dropping a few more.
        cutoff = min(sorted(times)[-(max_changes * 9 // 10) - 1], now - COMMIT_DELAY_SECONDS)
        intervals = list(self.iterate_intervals(0.0, cutoff))
        for timeline in self.pods.values():
            timeline.commit_until(max(timeline.clamp_to_end(cutoff), timeline.committed_until))
        return intervals

    def forget_committed(self, now: float, existing_cluster_keys: frozenset[str]) -> None:
        """Drop the deleted pods, deleted clusters and ended runs that no further interval can refer to."""
        committed_until: dict[NamespacedName, float] = {}
        cluster_keys = set(existing_cluster_keys)
        for uid, timeline in list(self.pods.items()):
            is_complete = timeline.ended_at is not None and timeline.committed_until >= timeline.ended_at
            if is_complete and timeline.deleted_at and now - timeline.deleted_at > _DELETED_RETENTION_SECONDS:
                self.forgotten_until = max(self.forgotten_until, self.pods.pop(uid).committed_until)
                continue
            cluster_keys.add(f"{timeline.namespace}/{timeline.cluster_uid}")
            if not is_complete:
                key = timeline.namespace, self.get_cluster(timeline).name
                committed_until[key] = min(timeline.committed_until, committed_until.get(key, now))
        self.clusters = {key: cluster for key, cluster in self.clusters.items() if key in cluster_keys}
        for uid, runs in list(self.runs.items()):
            runs[:] = [
                run
                for run in runs
                if run.ended_at is None or run.ended_at > committed_until.get((run.namespace, run.cluster), now)
            ]
            if not runs:
                del self.runs[uid]

    def list_owners_with_pods(self) -> frozenset[str]:
        """Return the UIDs of the RayJobs whose own cluster has a pod that has not ended."""
        owners = (self.get_cluster(timeline).owner_job for timeline in self.pods.values() if timeline.ended_at is None)
        return frozenset(owner.uid for owner in owners if owner)

    def get_cluster(self, timeline: PodTimeline) -> ClusterIdentity:
        return self.clusters[f"{timeline.namespace}/{timeline.cluster_uid}"]

    def _add_pod(self, pod: MeteredPod, rate: Rate, now: float) -> PodTimeline | None:
        metadata, owner = pod.metadata, pod.metadata.controller
        if not pod.bound_at or owner is None or owner.kind != kinds.RAY_CLUSTER.name:
            return None
        self.clusters.setdefault(f"{metadata.namespace}/{owner.uid}", ClusterIdentity(name=owner.name))
        start = max(pod.bound_at, self.forgotten_until, now - MAX_BACKFILL_SECONDS)
        timeline = self.pods[metadata.uid] = PodTimeline(
            namespace=metadata.namespace,
            name=pod.name,
            cluster_uid=owner.uid,
            group=well_known.HEAD_GROUP if pod.head else pod.group,
            node=pod.node,
            committed_until=start,
            states=[(start, PodState.HEAD if pod.head else PodState.STARTING)],
            rates=[(start, rate)],
            first_seen_at=now,
        )
        return timeline

    def _build_run_index(self) -> dict[NamespacedName, list[JobRun]]:
        runs_by_cluster = defaultdict(list)
        for runs in self.runs.values():
            for run in runs:
                runs_by_cluster[run.namespace, run.cluster].append(run)
        return runs_by_cluster

    def _iterate_pod_intervals(
        self, uid: str, runs: Mapping[NamespacedName, Sequence[JobRun]], since: float, until: float
    ) -> Iterator[UsageInterval]:
        timeline = self.pods[uid]
        cluster = self.get_cluster(timeline)
        owner, cluster_runs = cluster.owner_job, runs.get((timeline.namespace, cluster.name), ())
        service = cluster.owner.name if cluster.owner and cluster.owner.kind == kinds.RAY_SERVICE.name else ""
        claimed_at = min(max(cluster.claimed_at, since), until)
        segments = chain(timeline.iterate_segments(since, claimed_at), timeline.iterate_segments(claimed_at, until))
        for segment_start, segment_end, state, rate in segments:
            is_standby = segment_start < claimed_at
            sharing_runs = cluster_runs if state == PodState.BUSY else ()
            for start, end, active_runs in split_by_runs(segment_start, segment_end, sharing_runs):
                jobs: Sequence[JobRun | OwnerReference | None] = [None] if is_standby else active_runs or [owner]
                for job in jobs:
                    yield UsageInterval(
                        namespace=timeline.namespace,
                        pod=timeline.name,
                        pod_uid=uid,
                        node=timeline.node,
                        group_name=timeline.group,
                        cluster=cluster.name,
                        cluster_uid=timeline.cluster_uid,
                        cluster_labels=cluster.standby_labels if is_standby else cluster.labels,
                        service=service,
                        job=job.name if job else "",
                        job_uid=job.uid if job else "",
                        job_labels=job.labels if isinstance(job, JobRun) else {},
                        state=state.value,
                        started_at=start,
                        ended_at=end,
                        share=1 / len(jobs),
                        cpu=rate.cpu,
                        memory=rate.memory,
                        gpu=rate.gpu,
                        price_per_hour=rate.price_per_hour,
                        estimated=rate.estimated,
                        cost=rate.price_per_hour * (end - start) / HOUR_SECONDS / len(jobs),
                        batch=self.batch,
                    )
