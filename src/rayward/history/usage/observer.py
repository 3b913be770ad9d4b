"""Feeds the changes of pods, clusters, jobs, nodes and policies to the usage tracker."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import msgspec

from rayward.api import kinds, well_known
from rayward.api.cluster import RayCluster
from rayward.api.decoding import decode_resource
from rayward.api.job import RayJob
from rayward.api.meta import KubeObject, ObjectMeta
from rayward.api.metered import MeteredNode, MeteredPod, decode_metered_pod
from rayward.api.policy import RayPolicy
from rayward.core.accounting.prices import Rate, compute_rate
from rayward.history.context import HistoryContext
from rayward.history.usage.journal import Checkpoint
from rayward.history.usage.replay import fetch_deleted_objects
from rayward.history.usage.table import USAGE
from rayward.kube.informer import Informer, build_uid_key, get_owner_key

_POD_SELECTORS = frozendict(labelSelector=f"{well_known.NODE_TYPE} in (head,worker)")
_MAX_EARLY_DELETIONS = 20_000
_MAX_BINDING_DELAY_SECONDS = 2.0
_MEAN_TRUNCATION_SECONDS = 0.5


class UsageObserver:
    def __init__(self, context: HistoryContext) -> None:
        self._client, self._cache, self._store = context.client, context.cache, context.store
        self.pods = Informer(
            context.client, kinds.POD, decode_metered_pod, namespaces=self._cache.namespaces, selectors=_POD_SELECTORS
        )
        self._nodes = Informer[MeteredNode](
            context.client, kinds.NODE, partial(decode_resource, MeteredNode), optional=True
        )
        self._cache.add_informer(self.pods)
        self._cache.add_informer(self._nodes)
        self.checkpoint: Checkpoint | None = None
        """Set once it has caught up with the informers."""
        self._early_deletions: deque[tuple[KubeObject, float]] = deque(maxlen=_MAX_EARLY_DELETIONS)
        self._has_policy_changed = False
        self._changed_node_names: set[str] = set()
        self.pods.on_change(self._on_object_change)
        self._cache.clusters.on_change(self._on_object_change)
        self._cache.jobs.on_change(self._on_object_change)
        self._nodes.on_change(self._on_node_change)
        self._cache.policies.on_change(self._on_policy_change)

    async def resume_from(self, checkpoint: Checkpoint) -> None:
        """Apply to `checkpoint` what has changed since it was saved, and from then on every change."""
        cache, tracker = self._cache, checkpoint.tracker
        replayed = await asyncio.gather(
            self._replay_deletions(checkpoint, cache.clusters, partial(decode_resource, RayCluster), {}),
            self._replay_deletions(checkpoint, cache.jobs, partial(decode_resource, RayJob), {}),
            self._replay_deletions(checkpoint, self.pods, decode_metered_pod, _POD_SELECTORS),
        )
        # No await below, so that no change is missed.
        now, saved_at = time.time(), checkpoint.observed_at
        deletions = [
            *self._early_deletions,
            *((obj, _estimate_deletion_time(obj, saved_at, now)) for objects in replayed for obj in objects),
        ]
        self._early_deletions.clear()
        self.checkpoint = checkpoint
        existing: list[KubeObject] = [*cache.clusters.list_all(), *cache.jobs.list_all(), *self.pods.list_all()]
        # A pod's price depends on its cluster's labels.
        for obj in sorted([*existing, *(obj for obj, _ in deletions)], key=lambda obj: isinstance(obj, MeteredPod)):
            self._observe_object(obj, now)
        for obj, deleted_at in deletions:
            self._end_object(obj.metadata.uid, deleted_at, now)
        for uid in (tracker.pods.keys() | tracker.runs.keys()) - {obj.metadata.uid for obj in existing}:
            self._end_object(uid, saved_at, now)
        for uid in checkpoint.stored_until.keys() & tracker.pods.keys():
            timeline = tracker.pods[uid]
            timeline.commit_until(max(timeline.committed_until, checkpoint.stored_until[uid]))
        checkpoint.stored_until = {}
        self.advance_time(now)

    def advance_time(self, now: float) -> None:
        """Record in the checkpoint that it reflects every change up to `now`."""
        if checkpoint := self.checkpoint:
            if self._has_policy_changed or self._changed_node_names:
                pods = self.pods.list_all()
                self._observe_pods(
                    (pod for pod in pods if self._has_policy_changed or pod.node in self._changed_node_names), now
                )
                self._has_policy_changed, self._changed_node_names = False, set()
            checkpoint.observed_at = now
            checkpoint.resource_versions = {
                informer.kind.name: informer.get_resource_versions()
                for informer in (self.pods, self._cache.clusters, self._cache.jobs)
            }

    def list_cluster_keys(self) -> frozenset[str]:
        clusters = (cluster.metadata for cluster in self._cache.clusters.list_all())
        return frozenset(build_uid_key(metadata.namespace, metadata.uid) for metadata in clusters)

    async def _replay_deletions[T: KubeObject](
        self,
        checkpoint: Checkpoint,
        informer: Informer[T],
        decode: Callable[[msgspec.Raw], T],
        selectors: Mapping[str, str],
    ) -> list[KubeObject]:
        saved_versions = checkpoint.resource_versions.get(informer.kind.name, {})
        results = await asyncio.gather(
            *(
                fetch_deleted_objects(self._client, informer.kind, decode, scope, saved_versions[scope], selectors)
                for scope in informer.get_resource_versions()
                if saved_versions.get(scope)
            )
        )
        return [obj for objects in results for obj in objects]

    def _on_object_change(self, old: KubeObject | None, new: KubeObject | None) -> None:
        now = time.time()
        if old and (new is None or new.metadata.uid != old.metadata.uid):
            if self.checkpoint:
                self._end_object(old.metadata.uid, now, now)
            else:
                self._add_early_deletion(old, now)
            old = None
        if new and self.checkpoint:
            self._observe_object(new, now)
            if isinstance(new, RayCluster) and (old is None or old.metadata.labels != new.metadata.labels):
                self._observe_pods(self.pods.list_owned(new.metadata), now)

    def _add_early_deletion(self, obj: KubeObject, now: float) -> None:
        if len(self._early_deletions) == self._early_deletions.maxlen:
            oldest, deleted_at = self._early_deletions[0]
            if isinstance(oldest, MeteredPod) and oldest.bound_at:
                self._store.record_loss(oldest.metadata.namespace, USAGE.name, period=(oldest.bound_at, deleted_at))
        self._early_deletions.append((obj, now))

    def _on_node_change(self, old: MeteredNode | None, new: MeteredNode | None) -> None:
        if new and (old is None or (old.metadata.labels, old.status) != (new.metadata.labels, new.status)):
            self._changed_node_names.add(new.metadata.name)

    def _on_policy_change(self, _: RayPolicy | None, __: RayPolicy | None) -> None:
        self._has_policy_changed = True

    def _observe_pods(self, pods: Iterable[MeteredPod], now: float) -> None:
        for pod in pods:
            self._observe_object(pod, now)

    def _observe_object(self, obj: KubeObject, now: float) -> None:
        assert self.checkpoint
        tracker = self.checkpoint.tracker
        match obj:
            case RayCluster():
                tracker.observe_cluster(obj)
            case RayJob():
                tracker.observe_job(obj, now)
            case MeteredPod() if obj.bound_at:
                tracker.observe_pod(_adjust_times(obj, now), self._find_rate(self.checkpoint, obj), now)

    def _end_object(self, uid: str, ended_at: float, now: float) -> None:
        assert self.checkpoint
        self.checkpoint.tracker.delete_pod(uid, ended_at, now)
        self.checkpoint.tracker.end_job_run(uid, ended_at)

    def _find_rate(self, checkpoint: Checkpoint, pod: MeteredPod) -> Rate | None:
        """Return the rate of `pod`, or None to keep it because its node or its policy may have been deleted first."""
        cluster = checkpoint.tracker.clusters.get(get_owner_key(pod) or "")
        metadata = ObjectMeta(namespace=pod.metadata.namespace, labels=cluster.labels if cluster else {})
        policy, node = self._cache.get_effective_policy(metadata), self._nodes.get(("", pod.node))
        is_node_deleted = node is None and policy.spec.node_prices and self._nodes.is_current()
        if (policy.read_error or is_node_deleted or pod.terminating) and pod.metadata.uid in checkpoint.tracker.pods:
            return None
        return compute_rate(pod, node, policy)


def _adjust_times(pod: MeteredPod, now: float) -> MeteredPod:
    """Undo the truncation of the timestamps of `pod`, which would overcharge a short-lived one by several percent."""
    delay = now - pod.bound_at
    fraction = min(delay, 1.0) if 0 <= delay < _MAX_BINDING_DELAY_SECONDS else _MEAN_TRUNCATION_SECONDS
    finished_at = pod.finished_at and pod.finished_at + _MEAN_TRUNCATION_SECONDS
    return msgspec.structs.replace(pod, bound_at=pod.bound_at + fraction, finished_at=finished_at)


def _estimate_deletion_time(obj: KubeObject, saved_at: float, now: float) -> float:
    """Return when `obj` was deleted, which was between `saved_at` and `now`."""
    timestamp = obj.metadata.deletion_timestamp
    finished_at = obj.finished_at if isinstance(obj, MeteredPod) else 0.0
    reported_at = finished_at or (timestamp.timestamp() if timestamp else 0.0)
    return min(max(reported_at + _MEAN_TRUNCATION_SECONDS, saved_at), now)
