"""The cluster simulator with a model of Ray and the kubelet. It checks the invariants at every action."""

import copy
from collections import Counter
from typing import override

import msgspec
from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.meta import ObjectMeta, ObjectReference, to_timestamp
from rayward.api.node import EventSource, Node, NodeProvisioningEvent, NodeSpec, Taint
from rayward.api.pod import (
    ContainerState,
    ContainerStateTerminated,
    ContainerStateWaiting,
    ContainerStatus,
    PodCondition,
)
from rayward.api.policy import RayPolicy
from rayward.core.conditions import find_condition
from rayward.core.plan import Create, Delete, Patch
from rayward.core.pods.sizes import PodSize, find_pod_size
from rayward.core.ray.state import (
    ActorCounts,
    ClusterResourceState,
    DriverlessWork,
    DriverList,
    ObservedRayState,
    RayNode,
    ResourceDemand,
    ResourceShape,
)
from rayward.core.settings import Settings
from rayward.simulator import cluster
from rayward.simulator.reconciler import ActionRejectedError
from rayward.simulator.store import ObjectStore
from tests.core.simulation import StoreAccessors
from tests.harness.manifests import build_ray_cluster, build_ray_policy

START_TIME = 1_800_000_000.0
OBJECT_STORE = {"object_store_memory": 1000.0}


def build_task_demand(count, **resources):
    return {ResourceShape(tuple(sorted((name, float(amount)) for name, amount in resources.items()))): count}


def drop_none(values):
    return {key: value for key, value in values.items() if value is not None}


class ClusterSimulator(StoreAccessors, cluster.ClusterSimulator):
    def __init__(self, *groups, policy=None, settings=None, **fields):
        fields.setdefault("authOptions", {"mode": "disabled"})
        super().__init__(ObjectStore("ns", START_TIME), "c", settings or Settings())
        manifest = build_ray_cluster("c", *groups, **fields)
        self.store.create(self.kind, manifest | {"metadata": manifest["metadata"] | {"uid": "cluster"}})
        self.set_policy(policy)
        self.pods = self.store.pods
        self.nodes, self.ray_nodes, self.actors, self.idle_since, self.joined_at = {}, {}, {}, {}, {}
        self.drivers, self.node_events = set(), []
        self.demand = ResourceDemand()
        self.reachable = True
        self.has_driverless_work = False
        self.view_fields = {}
        self.delay_termination = False
        """Whether deleted pods remain in Terminating."""
        self.rejections = {}
        """By group, the message with which its pods are rejected."""
        self.registrations = {}
        """By group, the resources and labels that its next workers register over the prediction. None omits one."""
        self.before_drain = lambda pod: None
        self.interrupted_workers = []

    @property
    def cluster(self):
        return self.get_object()

    @property
    def writes(self):
        return self.write_count

    def set_policy(self, spec):
        self.policies = [msgspec.convert(build_ray_policy(**spec), RayPolicy)] if spec else []

    def edit_spec(self, index=None, **fields):
        spec = self.manifest["spec"]
        (spec if index is None else spec["workerGroupSpecs"][index]).update(copy.deepcopy(fields))
        self.manifest["metadata"]["generation"] += 1

    def list_workers(self, group=None, terminating=False):
        return [
            pod.name
            for pod in self.pods.values()
            if not pod.head and group in (None, pod.group) and (terminating or not pod.terminating)
        ]

    def count_workers(self):
        return dict(Counter(self.pods[name].group for name in self.list_workers()))

    def get_condition(self, condition_type):
        return find_condition(self.status.conditions, condition_type)

    def get_replicas(self, index=0):
        return self.manifest["spec"]["workerGroupSpecs"][index]["replicas"]

    def annotate_pod(self, name, annotations):
        self.store.patch(kinds.POD, name, {"metadata": {"annotations": annotations}})

    def update_pod(self, name, **fields):
        self.store.update_pod(name, **fields)

    def start(self, name, node="", host_ip="", node_labels=None):
        self.store.start_pod(name, node, host_ip)
        pod = self.pods[name]
        metadata = {"name": pod.node, "labels": node_labels or {}}
        self.nodes.setdefault(pod.node, msgspec.convert({"metadata": metadata}, Node))
        template = self.spec_analysis.groups.get(pod.group)
        resources, labels = self.registrations.get(pod.group, ({}, {}))
        size = find_pod_size(pod) or PodSize()
        total = drop_none({**(template.resources if template else {}), **size.resources, **OBJECT_STORE, **resources})
        labels = drop_none({**(template.labels if template else {}), "ray.io/node-id": f"id-{name}", **labels})
        self.ray_nodes[name] = RayNode(
            id=name.encode(), pod=name, ip=pod.ip, state="IDLE", total=total, available=total, labels=labels
        )
        self.idle_since[name] = self.now

    def start_all(self, group=None):
        for name, pod in list(self.pods.items()):
            if pod.phase == "Pending" and not pod.terminating and group in (None, pod.group):
                self.start(name)

    def set_unschedulable(self, name):
        self.update_pod(name, unscheduled=PodCondition(reason="Unschedulable", message="0/3 nodes are available"))

    def record_node_event(self, name, reason, component=""):
        event = NodeProvisioningEvent(
            metadata=ObjectMeta(resource_version=str(len(self.node_events))),
            involved_object=ObjectReference(name=name, uid=self.pods[name].metadata.uid),
            reason=reason,
            source=EventSource(component=component),
            last_timestamp=to_timestamp(self.now),
        )
        self.node_events += [event] if event.provisioning is not None else []

    def set_waiting(self, name, reason):
        self.update_pod(
            name, node="node", ray=ContainerStatus(state=ContainerState(waiting=ContainerStateWaiting(reason=reason)))
        )

    def fail_pod(self, name):
        terminated_state = ContainerState(
            terminated=ContainerStateTerminated(exit_code=1, finished_at=to_timestamp(self.now))
        )
        self.update_pod(name, phase="Failed", ready=False, ray=ContainerStatus(name="ray", state=terminated_state))
        self._set_node(name, state="DEAD")

    def taint_node(self, name, key="", cordon=False):
        node = self.pods[name].node
        self.nodes[node] = replace(self.nodes[node], spec=NodeSpec(unschedulable=cordon, taints=(Taint(key=key),)))

    def set_busy(self, name, *, restartable=0, unrestartable=0, objects=0, placement_group=False):
        node = self.ray_nodes[name]
        available = {**node.total, "object_store_memory": 1000.0 - objects} if objects else OBJECT_STORE
        state = "RUNNING" if node.state == "IDLE" else node.state
        self._set_node(name, state=state, available=available, placement_groups=frozenset(["pg"] * placement_group))
        self.actors[node.id] = ActorCounts(restartable=restartable, unrestartable=unrestartable)

    def set_idle(self, name):
        node = self.ray_nodes[name]
        state = "IDLE" if node.state in ("IDLE", "RUNNING") else "DEAD"
        self._set_node(name, state=state, available=node.total, placement_groups=frozenset())
        self.actors.pop(node.id, None)
        self.idle_since[name] = self.now

    def finish_terminating(self):
        for name in [name for name, pod in self.pods.items() if pod.terminating]:
            self._remove_pod(name)

    def run_until_ready(self):
        """Reconcile until nothing changes and every pod has started."""
        while self.run_until_stable() and any(
            pod.phase == "Pending" and not pod.terminating for pod in self.pods.values()
        ):
            self.start_all()
        return self

    @override
    def build_snapshot(self):
        node_events = [event for event in self.node_events if event.involved_object.name in self.pods]
        return replace(super().build_snapshot(), nodes=frozendict(self.nodes), node_events=node_events)

    @override
    def observe_ray(self, head):
        return self._build_ray_state(head)

    def _build_ray_state(self, head):
        if not (self.reachable and head and head.ready):
            return ObservedRayState(error="no answer", error_since=START_TIME - 60)
        nodes = {
            name: replace(node, idle_seconds=self.now - self.idle_since[name] if node.state == "IDLE" else 0)
            for name, node in self.ray_nodes.items()
        }
        drivers = DriverList(ips=frozenset(self.ray_nodes[name].ip for name in self.drivers))
        state = ClusterResourceState(nodes=nodes, demand=self.demand)
        observed = ObservedRayState(
            state=state,
            joined_at=self.joined_at,
            drivers=drivers,
            observed_at=self.now,
            actors=dict(self.actors),
            driverless_work=DriverlessWork(exists=self.has_driverless_work, requested_at=self.now),
        )
        return replace(observed, **self.view_fields)

    @override
    def apply_action(self, action):
        handlers = {Create: self._apply_create, Patch: self._apply_patch, Delete: self._apply_delete}
        if rejection := handlers.get(type(action), self._apply_drain)(action):
            raise ActionRejectedError(rejection)

    def _apply_create(self, action):
        group = action.body["metadata"]["labels"].get(well_known.GROUP) if action.kind == kinds.POD else None
        if group in self.rejections:
            return self.rejections[group]
        super().apply_action(action)
        if group:
            spec = {spec.group_name: spec for spec in self.cluster.spec.worker_group_specs}.get(group)
            is_head = self.pods[action.body["metadata"]["name"]].head
            max_pods = 1 if is_head else spec.max_replicas * spec.num_of_hosts
            assert sum(pod.group == group for pod in self.pods.values()) <= max_pods, "the maximum is exceeded"
        return None

    def _apply_patch(self, action):
        super().apply_action(action)

    def _apply_delete(self, action):
        if action.kind != kinds.POD:
            super().apply_action(action)
            return
        pod, node = self.pods[action.name], self.ray_nodes.get(action.name)
        assert action.uid == pod.metadata.uid
        if node and (node.state in ("RUNNING", "DRAINING") or (node.state == "IDLE" and pod.name in self.drivers)):
            self.interrupted_workers.append((pod.name, action.cause.message))
        self._set_node(pod.name, state="DEAD")
        self.update_pod(pod.name, metadata=replace(pod.metadata, deletion_timestamp=to_timestamp(self.now + 30)))
        if action.force or not self.delay_termination:
            self._remove_pod(pod.name)

    def _apply_drain(self, call):
        name = call.node.pod
        self.before_drain(name)
        state = self.ray_nodes[name].state
        if call.deadline is None and state in ("RUNNING", "DRAINING"):
            return "the node is not idle"
        assert name not in self.drivers, "Ray would stop the driver's node"
        return self._set_node(name, state="DRAINING" if state in ("RUNNING", "DRAINING") else "DEAD")

    def _remove_pod(self, name):
        if self.pods.pop(name).metadata.labels[well_known.NODE_TYPE] == "head":
            self.ray_nodes.clear()
            self.drivers.clear()
        self._set_node(name, state="DEAD")

    def _set_node(self, name, **fields):
        if name in self.ray_nodes:
            self.ray_nodes[name] = replace(self.ray_nodes[name], **fields)
        if fields["state"] == "DEAD":
            self.drivers.discard(name)


def start_autoscaling_cluster(*groups, **options):
    return ClusterSimulator(*groups, enableInTreeAutoscaling=True, **options).run_until_ready()
