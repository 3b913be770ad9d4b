"""Keeps the members of the quota tracker, and their usage, equal to the cached clusters and pods."""

import asyncio
from collections.abc import Callable, Mapping, Sequence, Set

from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.cluster import RayCluster
from rayward.api.job import RayJob
from rayward.api.meta import NamespacedName, ObjectMeta
from rayward.api.pod import Pod
from rayward.api.policy import LabelSelector
from rayward.api.quota import QuotaSelection, RayQuota
from rayward.controllers.context import ReconcilerContext
from rayward.controllers.quota.catalog import QuotaCatalog
from rayward.controllers.quota.clusters import ClusterController
from rayward.controllers.quota.kueue import KueueAdmissions
from rayward.controllers.quota.pods import PodIndex, get_holder_key
from rayward.core.cluster.quota import compute_cluster_usage
from rayward.core.job.deletion_rules import retains_workers
from rayward.core.pods.devices import DeviceObjects
from rayward.core.quota.decide import FIRST_HOLD_SECONDS
from rayward.core.quota.selection import select_teams
from rayward.core.quota.status import ClusterIdentity
from rayward.core.quota.tracker import QuotaTracker
from rayward.core.quota.types import ClusterUsage
from rayward.core.standby_marks import is_standby


class MemberTracker:
    """`on_change` follows each addition to `stale_keys` that a watch causes."""

    def __init__(
        self,
        context: ReconcilerContext,
        catalog: QuotaCatalog,
        tracker: QuotaTracker,
        clusters: ClusterController,
        on_change: Callable[[], None],
    ) -> None:
        self._cache, self._catalog, self._tracker = context.cache, catalog, tracker
        self._settings, self._clusters, self._on_change = context.settings, clusters, on_change
        self._kueue = KueueAdmissions(context, self.invalidate_namespace)
        self.stale_keys: set[NamespacedName] = set()
        self.kueue_keys: set[NamespacedName] = set()
        """The members that Kueue has admitted, which are only counted."""
        self.unclaimed_keys: set[NamespacedName] = set()
        """The members that have not claimed since one of their quotas was edited."""
        self._deleted_clusters: dict[NamespacedName, RayCluster] = {}
        """The deleted clusters that still have pods, which count where the cluster did."""
        self._selections: dict[str, tuple[LabelSelector, set[str]]] = {}
        """By the UID of each quota with a `selector`: that selector, and the UIDs of the clusters that it holds."""
        self.pods = PodIndex(context, self._invalidate_member)
        self._cache.pods.on_change(self._on_pod_change)
        self._cache.clusters.on_change(self._on_cluster_change)
        self._cache.jobs.on_change(self._on_job_change)

    async def run(self) -> None:
        await asyncio.gather(self._kueue.run(), self.pods.run())

    def load_selections(self) -> None:
        """Start each new quota from its stored selection. An edit of its `selector` discards the selection."""
        previous, self._selections = self._selections, {}
        for quota in self._catalog.quotas:
            uid, selector, stored = quota.metadata.uid, quota.spec.selector, quota.status.selection
            if uid in previous and previous[uid][0] == selector:
                self._selections[uid] = previous[uid]
            elif selector != LabelSelector():
                is_current = stored and stored.selector == selector and uid not in previous
                self._selections[uid] = selector, set(stored.cluster_uids if stored and is_current else ())

    def build_selection(self, quota: RayQuota) -> QuotaSelection | None:
        if quota.metadata.uid not in self._selections:
            return None
        selector, uids = self._selections[quota.metadata.uid]
        uids &= {
            cluster.metadata.uid for cluster in (*self._cache.clusters.list_all(), *self._deleted_clusters.values())
        }
        return QuotaSelection(selector=selector, cluster_uids=tuple(sorted(uids)))

    def invalidate_all(self) -> None:
        self.stale_keys.update(self._tracker.members, self._tracker.list_reserving_keys())
        self.stale_keys.update(cluster.metadata.key for cluster in self._cache.clusters.list_all())
        self.stale_keys.update(self.pods.list_holder_keys())

    def request_claims(self, quota_names: Set[str]) -> None:
        """Reconcile the members of the quotas `quota_names`, and add them to `unclaimed_keys`."""
        for key, member in self._tracker.members.items():
            cluster = self._cache.clusters.get(key)
            if cluster and self._clusters.is_managed(cluster) and not quota_names.isdisjoint(member.teams):
                self.unclaimed_keys.add(key)
                self._clusters.enqueue_key(key)

    def refresh_member(self, key: NamespacedName, now: float) -> None:
        cache, tracker = self._cache, self._tracker
        self.stale_keys.discard(key)
        pods, namespace = self.pods.list_pods(key), self._catalog.namespaces.get(("", key[0]))
        cluster = cache.clusters.get(key)
        if not pods:
            self._deleted_clusters.pop(key, None)
        exists = cluster or pods or tracker.has_reservation(key)
        cluster = cluster or self._deleted_clusters.get(key)
        teams = self._select_teams(cluster, namespace.metadata.labels, pods) if exists and namespace else {}
        is_managed_by_kueue = teams and cluster and self._kueue.is_admitted(cluster)
        if bool(is_managed_by_kueue) != (key in self.kueue_keys) or (key in tracker.members) != bool(teams):
            self._clusters.enqueue_debounced(key)
        (self.kueue_keys.add if is_managed_by_kueue else self.kueue_keys.discard)(key)
        if not teams:
            self.unclaimed_keys.discard(key)
            tracker.update_member(key, teams, ClusterUsage())
            return
        claims = [claim for pod in pods for claim in pod.claims]
        usage = compute_cluster_usage(
            cluster,
            pods,
            cache.get_effective_policy(cluster.metadata if cluster else ObjectMeta(namespace=key[0])),
            self._clusters.get_devices(key, claims) if claims else DeviceObjects(),
            {pod.node: cache.nodes.get(("", pod.node)) for pod in pods} if tracker.gpu_types else {},
            tracker.gpu_types,
            now,
        )
        if (
            cluster
            and is_standby(cluster.metadata)
            and (cluster.metadata.deletion_timestamp or key in self._deleted_clusters)
        ):
            # The garbage collector has yet to delete its pods. Meanwhile, nothing else is reclaimed in their place.
            is_collected = any(pod.metadata.controller and not pod.terminating for pod in pods)
            usage = replace(usage, releasing=usage.used) if is_collected else usage
        owner = cluster and cluster.metadata.controller
        job = cache.jobs.get((key[0], owner.name)) if owner and owner.kind == kinds.RAY_JOB.name else None
        tracker.update_member(
            key,
            teams,
            usage,
            pod_names=(pod.name for pod in pods),
            is_permanent=bool(owner and owner.kind == kinds.RAY_SERVICE.name)
            or (job is not None and retains_workers(job, self._settings, FIRST_HOLD_SECONDS)),
        )
        if cluster and self._clusters.is_managed(cluster):
            self.pods.restore_labels(key, cluster.metadata.uid)

    def find_identity(self, key: NamespacedName) -> ClusterIdentity | None:
        cluster = self._cache.clusters.get(key)
        return ClusterIdentity(cluster.metadata.controller, key in self.kueue_keys) if cluster else None

    def _select_teams(
        self, cluster: RayCluster | None, namespace_labels: Mapping[str, str], pods: Sequence[Pod]
    ) -> dict[str, str]:
        """Select the teams of `cluster`, which cannot leave a quota by an edit of its labels while it has workers."""
        quotas = self._catalog.quotas
        if cluster is None or not self._selections:
            return select_teams(quotas, namespace_labels, cluster.metadata.labels if cluster else None)
        uid, member = cluster.metadata.uid, self._tracker.members.get(cluster.metadata.key)
        has_workers = any(not pod.head for pod in pods) or len(pods) > 1 or bool(member and member.unobserved)
        selections = {
            quota.metadata.name: selection[1]
            for quota in quotas
            if (selection := self._selections.get(quota.metadata.uid))
        }
        retaining_quotas = [name for name, uids in selections.items() if has_workers and uid in uids]
        teams = select_teams(quotas, namespace_labels, cluster.metadata.labels, retaining_quotas)
        for name, uids in selections.items():
            (uids.add if name in teams else uids.discard)(uid)
        return teams

    def _invalidate_member(self, key: NamespacedName) -> None:
        if self._catalog.quotas:
            self.stale_keys.add(key)
            self._on_change()

    def invalidate_namespace(self, namespace: str) -> None:
        for cluster in self._cache.clusters.list_all():
            if cluster.metadata.namespace == namespace:
                self._invalidate_member(cluster.metadata.key)
                self._clusters.enqueue_debounced(cluster.metadata.key)

    def _on_pod_change(self, old: Pod | None, new: Pod | None) -> None:
        if new and not old:
            self._tracker.observe_pod(get_holder_key(new), new.name)

    def _on_cluster_change(self, old: RayCluster | None, new: RayCluster | None) -> None:
        if old and not new and self._catalog.quotas:
            self._deleted_clusters[old.metadata.key] = old
        if (cluster := new or old) and not (old and new and old.metadata.labels == new.metadata.labels):
            self._invalidate_member(cluster.metadata.key)

    def _on_job_change(self, old: RayJob | None, new: RayJob | None) -> None:
        if old and new and old.status.job_deployment_status != new.status.job_deployment_status:
            self._invalidate_member((new.metadata.namespace, new.status.ray_cluster_name))
