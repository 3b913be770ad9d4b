"""A RayService and its RayClusters under a pod quota, with Serve's replicas on the workers.

It checks the quota at every creation, and that no worker with a replica is removed.
"""

from collections import Counter
from typing import override

import msgspec

from rayward.api import kinds, well_known
from rayward.api.policy import RayPolicy
from rayward.core.plan import Delete
from rayward.core.ray.state import (
    ClusterResourceState,
    DriverList,
    ObservedRayState,
    RayNode,
    ResourceDemand,
    ResourceShape,
)
from rayward.simulator.cluster import ClusterSimulator
from rayward.simulator.reconciler import ActionRejectedError
from tests.core.service.manifests import build_cluster_spec, build_group, build_serve_config
from tests.core.service.simulator import ServiceSimulator
from tests.harness.manifests import build_ray_policy
from tests.harness.stub_serve import FakeServeController


class _Cluster(ClusterSimulator):
    def __init__(self, service, name):
        super().__init__(service.store, name, service.settings)
        self.service, self.serve, self.idle_since = service, FakeServeController(), {}
        self.serve.list_slots = self._list_slots

    @property
    def pods(self):
        return [pod for pod in self.store.pods.values() if pod.metadata.labels[well_known.CLUSTER] == self.name]

    def _list_worker_replicas(self):
        replicas = {}
        for pod in self.pods:
            if not pod.head and pod.ip:
                replicas.setdefault(pod.metadata.labels.get(well_known.REPLICA_NAME, pod.name), []).append(pod)
        return [pods for pods in replicas.values() if len(pods) == self.service.host_count]

    def _list_slots(self):
        return [
            pods[0].ip
            for pods in self._list_worker_replicas()
            if well_known.DRAIN_CAUSE not in pods[0].metadata.annotations
            for _ in range(self.service.slot_count)
        ]

    def list_busy_pods(self):
        used = {*self.serve.list_used_nodes(), *self.serve.list_used_nodes("stopping")}
        return {pod.name for pods in self._list_worker_replicas() if pods[0].ip in used for pod in pods}

    @override
    def observe_ray(self, head):
        busy, now, nodes = self.list_busy_pods(), self.store.now, {}
        for pod in filter(lambda pod: pod.ip, self.pods):
            if pod.name in busy or pod.name not in self.idle_since:
                self.idle_since[pod.name] = now
            total = {} if pod.head else {"CPU": 1.0}
            nodes[pod.name] = RayNode(
                id=pod.name.encode(),
                pod=pod.name,
                ip=pod.ip,
                state="RUNNING" if pod.name in busy else "IDLE",
                total=total,
                available={} if pod.name in busy else total,
                idle_seconds=now - self.idle_since[pod.name],
            )
        deployment = self.serve.get_deployment() if self.serve.has_routes else {"target": 0, "running": 0}
        missing_count = (deployment["target"] - deployment["running"]) // self.service.slot_count
        demand = ResourceDemand(shapes={ResourceShape((("CPU", 1.0),)): missing_count} if missing_count > 0 else {})
        state = ClusterResourceState(nodes=nodes, demand=demand)
        return ObservedRayState(state=state, observed_at=now, drivers=DriverList(), actors={})

    @override
    def admit_pod(self, manifest):
        if len(self.store.pods) >= self.service.pod_quota:
            self.service.rejection_count += 1
            raise ActionRejectedError("exceeded quota: compute, requested: pods=1")
        return manifest

    @override
    def apply_action(self, action):
        if isinstance(action, Delete) and action.kind == kinds.POD:
            assert action.name not in self.list_busy_pods(), "deleted a worker that has a replica"
        super().apply_action(action)

    @override
    def perform_ray_action(self, action):
        assert action.node.pod not in self.list_busy_pods(), "drained a worker that has a replica"


class RollingSimulator(ServiceSimulator):
    def __init__(
        self, workers=4, upgrade=None, *, slot_count=1, host_count=1, spare_pods=1, autoscaled=False, config=None
    ):
        """`spare_pods` is the quota beyond the first cluster. Serve has `slot_count` replicas for each of `workers`."""
        self.workers, self.slot_count, self.host_count, self.autoscaled = workers, slot_count, host_count, autoscaled
        self.replica_count, self.ray_version = workers * slot_count, "2.55.0"
        super().__init__(
            rayClusterConfig=self.build_spec("a"),
            serveConfigV2=config or build_serve_config(num_replicas=self.replica_count),
            rayClusterDeletionDelaySeconds=5,
        )
        self.pod_quota, self.rejection_count = 1 + workers * host_count + spare_pods, 0
        self.cluster_simulators, self.unstarted_clusters = {}, set()
        self.ready_counts, self.pod_counts, self.traffic_samples = [], [], []
        self.set_upgrade_policy(upgrade).run_for(8)
        if config:
            self.serve_controllers[self.active].set_load(self.replica_count)
            self.run_for(6)
        assert self.count_ready_replicas() == self.replica_count
        self.ready_counts, self.rejection_count = [], 0

    def build_spec(self, image):
        size = {"replicas": 1, "minReplicas": 1} if self.autoscaled else {"replicas": self.workers}
        group = build_group(image=image, maxReplicas=self.workers * 2, numOfHosts=self.host_count, **size)
        group["template"]["spec"]["containers"][0]["resources"] = {"limits": {"cpu": 1}}
        return build_cluster_spec(
            image, workerGroupSpecs=[group], enableInTreeAutoscaling=self.autoscaled, rayVersion=self.ray_version
        )

    def set_upgrade_policy(self, upgrade):
        policy = build_ray_policy(serviceUpgrade=upgrade)
        self.policies = [] if upgrade is None else [msgspec.convert(policy, RayPolicy)]
        return self

    @override
    def upgrade_cluster(self, image="b", **spec):
        return self.edit_spec(rayClusterConfig=self.build_spec(image), **spec)

    def run_for(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.run_step()
            self.run_step()
        return self

    def run_until(self, condition, timeout=400):
        for _ in range(timeout * 2):
            if condition():
                return self
            self.now += 0.5
            self.run_step()
        raise AssertionError(self.status.conditions)

    def finish_upgrade(self):
        self.run_for(1)
        return self.run_until(lambda: not self.pending and self.clusters == [self.active])

    def list_endpoints(self):
        selector = self.objects[kinds.SERVICE, "shop-serve-svc"]["spec"]["selector"]
        return [
            pod for pod in self.store.pods.values() if pod.ready and selector.items() <= pod.metadata.labels.items()
        ]

    def count_replicas(self):
        return {name: len(model.list_used_nodes()) for name, model in self.serve_controllers.items()}

    def count_ready_replicas(self):
        return sum(self.count_replicas().values())

    @override
    def get_traffic(self):
        counts = Counter(pod.metadata.labels[well_known.CLUSTER] for pod in self.list_endpoints())
        return {name: 100 * count / counts.total() for name, count in counts.items()}

    @override
    def apply_action(self, action):
        if isinstance(action, Delete) and action.kind == kinds.RAY_CLUSTER and "outage" in action.cause.message:
            self.remove(action.name)
        else:
            super().apply_action(action)

    @override
    def restart_operator(self):
        for cluster in self.cluster_simulators.values():
            cluster.restart_operator()
        return super().restart_operator()

    @override
    def observe_serve(self, cluster_name):
        model, poll_request = self.serve_controllers.get(cluster_name), self.poll_requests.get(cluster_name)
        is_checked = model and poll_request and poll_request.proxy_port
        return self.serve_states.get(cluster_name), model.has_routes if is_checked else None

    @override
    def perform_ray_action(self, action):
        super().perform_ray_action(action)
        self.serve_states.pop(action.cluster, None)

    @property
    @override
    def heads(self):
        """Every cluster, so that the base class starts no head: the cluster simulators create them."""
        return self.clusters

    @override
    def _advance_environment(self):
        for name in self.clusters:
            if name not in self.cluster_simulators:
                self.cluster_simulators[name] = _Cluster(self, name)
            cluster = self.cluster_simulators[name]
            for pod in cluster.pods:
                if not pod.ip and (pod.head or name not in self.unstarted_clusters):
                    self.store.start_pod(pod.name)
                if pod.head and name not in self.serve_controllers:
                    self.serve_controllers[name] = cluster.serve
                    self.on_serve_start(cluster.serve)
            cluster.run_step()
        super()._advance_environment()
        for name in self.clusters:  # A worker is ready while its proxy is, which needs a replica on that worker.
            cluster = self.cluster_simulators[name]
            for pod in cluster.pods:
                if not pod.head and pod.ready != (ready := pod.ip in cluster.serve.list_used_nodes()):
                    self.store.update_pod(pod.name, ready=ready)
        self.ready_counts.append(self.count_ready_replicas())
        self.pod_counts.append(len(self.store.pods))
        if self.active and (kinds.SERVICE, "shop-serve-svc") in self.objects:
            self.traffic_samples.append((self.get_traffic(), self.count_replicas()))
