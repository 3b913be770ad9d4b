"""Several simulated clusters under the real quota tracker. Every pod creation is checked against the limits."""

from typing import override

import msgspec
from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.meta import to_timestamp
from rayward.api.quota import RayQuota
from rayward.core.cluster.quota import compute_cluster_usage
from rayward.core.plan import Create
from rayward.core.pods.devices import DeviceObjects
from rayward.core.pods.sizes import format_size_key
from rayward.core.quota.selection import build_quota, list_gpu_types, select_teams
from rayward.core.quota.tracker import QuotaTracker
from rayward.core.quota.types import NO_CLAIM, ClusterUsage
from rayward.simulator.reconciler import ActionRejectedError
from tests.core.cluster.simulator import START_TIME, ClusterSimulator
from tests.harness.quotas import build_ray_quota

_MAX_ROUNDS = 200


class MemberSimulator(ClusterSimulator):
    def __init__(self, fleet, key, *groups, **fields):
        super().__init__(*groups, **fields)
        self.fleet, self.key = fleet, key
        self.store.now = fleet.now
        self.manifest["metadata"]["creationTimestamp"] = msgspec.to_builtins(to_timestamp(fleet.now))
        self._allocation = None

    @property
    def quota_message(self):
        return self.get_condition("QuotaGranted").message

    def set_all_busy(self):
        for name in self.list_workers():
            self.set_busy(name)
        return self

    @override
    def build_snapshot(self):
        return replace(super().build_snapshot(), quota=self._allocation)

    @override
    def decide_plan(self):
        tracker, state = self.fleet.tracker, self.reconcile_state
        self.fleet.refresh_members()
        tracker.start_claim(self.key)
        self._allocation = tracker.get_allocation(self.key)
        for _ in range(3):
            self.reconcile_state = state
            plan = super().decide_plan()
            tracker.submit_claim(self.key, plan.quota_claim or NO_CLAIM)
            self.fleet.unclaimed_keys.discard(self.key)
            self.fleet.decide_grants()
            if self._allocation == (allocation := tracker.get_allocation(self.key)):
                break
            self._allocation = allocation
        return plan

    @override
    def apply_action(self, action):
        tracker = self.fleet.tracker
        if not (isinstance(action, Create) and action.kind == kinds.POD and self.key in tracker.members):
            super().apply_action(action)
            return
        name, metadata = action.key[1], action.body["metadata"]
        group_name = format_size_key(metadata["labels"][well_known.GROUP], metadata["annotations"])
        if not tracker.reserve_pod(self.key, name, group_name):
            raise ActionRejectedError("the pod is not granted", 0)
        before = self.fleet.compute_usage()
        try:
            super().apply_action(action)
            tracker.observe_pod(self.key, name)
        finally:
            tracker.release_pod(self.key, name)
        for quota_name, used in self.fleet.compute_usage().items():
            for limit_name, limit in tracker.quotas[quota_name].limits.items():
                assert used[limit_name] <= max(limit + 1e-6, before[quota_name][limit_name]), "a limit is exceeded"


class FleetSimulator:
    def __init__(self, **spec):
        self.now = START_TIME
        self.clusters, self.quotas, self.blockers = {}, {}, {}
        self.tracker = QuotaTracker()
        self.unclaimed_keys = set()
        self.enqueued_keys = set()
        self._usage_cache = {}
        if spec:
            self.set_quota(**spec)

    def set_quota(self, name="quota", *namespaces, blocker=None, **spec):
        self.quotas[name] = msgspec.convert(build_ray_quota(name, *namespaces, **spec), RayQuota)
        self.blockers[name] = blocker
        self._load_quotas()

    def add_cluster(self, name, *groups, namespace=None, owner="", priority=0, autoscaling=True, **fields):
        """Add a cluster, by default in a namespace of its own name. `owner` is the kind of its controller."""
        key = namespace or name, name
        cluster = self.clusters[key] = MemberSimulator(
            self, key, *groups, enableInTreeAutoscaling=autoscaling, **fields
        )
        metadata = cluster.manifest["metadata"]
        metadata["annotations"] = {well_known.PRIORITY: str(priority)}
        if owner:
            metadata["ownerReferences"] = [{"kind": owner, "name": name, "uid": name, "controller": True}]
        return cluster

    def add_job(self, name, *groups, autoscaling=False, **options):
        return self.add_cluster(name, *groups, owner="RayJob", autoscaling=autoscaling, **options)

    def delete_cluster(self, cluster):
        del self.clusters[cluster.key]
        self.unclaimed_keys.discard(cluster.key)
        self.tracker.update_member(cluster.key, {}, ClusterUsage())

    def restart_operator(self):
        self.tracker = QuotaTracker()
        self._load_quotas()
        for cluster in self.clusters.values():
            cluster.restart_operator()

    def refresh_members(self):
        for key, cluster in self.clusters.items():
            owners = cluster.manifest["metadata"].get("ownerReferences", ())
            is_service = any(owner["kind"] == "RayService" for owner in owners)
            self.tracker.update_member(
                key, self._select_teams(key), self._get_usage(cluster), pod_names=cluster.pods, is_permanent=is_service
            )

    def decide_grants(self):
        postponed_quotas = {name for key in self.unclaimed_keys for name in self._select_teams(key)}
        self.enqueued_keys |= self.tracker.decide_grants(self.now, postponed_quotas)

    def compute_usage(self):
        """Return each quota's usage of its limits, computed from the pods alone."""
        return {
            name: {
                limit_name: sum(
                    self._get_usage(cluster).used.get(limit_name, 0)
                    for key, cluster in self.clusters.items()
                    if name in self._select_teams(key)
                )
                for limit_name in quota.limits
            }
            for name, quota in self.tracker.quotas.items()
        }

    def advance_clock(self, seconds):
        self.now += seconds
        for cluster in self.clusters.values():
            cluster.now = self.now
        return self

    def run_until_stable(self, *, start_pods=True):
        quiet_count = 0
        for _ in range(_MAX_ROUNDS):
            has_changed = False
            for cluster in self.clusters.values():
                has_changed |= cluster.run_step()
                if start_pods and any(pod.phase == "Pending" and not pod.terminating for pod in cluster.pods.values()):
                    cluster.start_all()
                    has_changed = True
            # A claim is no write, but it can change what an earlier cluster of the round must do.
            quiet_count = 0 if has_changed else quiet_count + 1
            if quiet_count == 2:
                return self
        raise AssertionError(f"the clusters still change after {_MAX_ROUNDS} rounds")

    def _load_quotas(self):
        quotas = [build_quota(quota, self.blockers[name]) for name, quota in self.quotas.items()]
        self.tracker.set_quotas(quotas, list_gpu_types(self.quotas.values()))
        self.unclaimed_keys = set(self.clusters)

    def _select_teams(self, key):
        return select_teams(self.quotas.values(), {well_known.NAMESPACE_NAME: key[0]}, {})

    def _get_usage(self, cluster):
        inputs = tuple(cluster.pods.values()), self.tracker.gpu_types, self.now
        cached_inputs, usage = self._usage_cache.get(cluster.key, (None, None))
        if cached_inputs != inputs:
            pods, gpu_types, now = inputs
            obj = cluster.get_object() if gpu_types else None
            usage = compute_cluster_usage(obj, pods, cluster.policy, DeviceObjects(), cluster.nodes, gpu_types, now)
            self._usage_cache[cluster.key] = inputs, usage
        return usage
