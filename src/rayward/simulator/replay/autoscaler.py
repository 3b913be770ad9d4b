"""Runs the operator's decisions as the autoscaler of a replay."""

from collections.abc import Sequence
from typing import override

from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.cluster import RayCluster
from rayward.api.meta import Manifest, ObjectMeta, to_timestamp
from rayward.api.node import Node, NodeSpec, Taint
from rayward.api.pod import Pod, PodCondition
from rayward.api.policy import RayPolicy
from rayward.core.accounting.prices import compute_rate
from rayward.core.cluster.decide import decide_workers
from rayward.core.cluster.snapshot import ClusterPlan, ClusterSnapshot
from rayward.core.plan import Action, Create, Delete, Patch, RayAction
from rayward.core.pods.lookup import find_head_pod
from rayward.core.pods.sizes import find_pod_size
from rayward.core.ray.state import (
    ClusterResourceState,
    DrainNode,
    DriverList,
    ObservedRayState,
    RayNode,
    ResourceDemand,
    ResourceShape,
)
from rayward.core.scaling.idle_timeout import describe_idle_timeout
from rayward.core.scaling.inputs import get_host_index
from rayward.core.settings import Settings
from rayward.simulator.cluster import ClusterSimulator
from rayward.simulator.reconciler import ActionRejectedError
from rayward.simulator.replay.environment import ReplayEnvironment, Worker, WorkerEvent
from rayward.simulator.replay.result import ReplayResult
from rayward.simulator.replay.scheduler import ModelNode
from rayward.simulator.replay.workload import TaskResources, Workload
from rayward.simulator.store import ObjectStore

# From a change in Ray to the operator's write: Ray's load report, the poll and the reconcile.
_REACTION_SECONDS = 0.2
# Changes are combined for this long while no task waits, which saves most reconciles of a busy cluster.
_DEBOUNCE_SECONDS = 1.0
_USAGE_DEBOUNCE_SECONDS = 3.0
# A reconcile's time is linear in the workers, so a large cluster gets fewer, lest a replay's time be quadratic.
_WORKERS_PER_REACTION = 100
_INTERRUPTED_NODE = NodeSpec(taints=(Taint(key="aws-node-termination-handler/spot-itn"),))
# With a user's own values, the operator does not patch these whenever a worker becomes busy or idle.
_PROTECTION_ANNOTATIONS = frozendict({well_known.KARPENTER_DO_NOT_DISRUPT: "true", well_known.SAFE_TO_EVICT: "false"})


class OperatorAutoscaler(ClusterSimulator):
    """Starts the RayCluster `manifest` with all its initial pods running, and then reconciles its workers."""

    def __init__(
        self, environment: ReplayEnvironment, manifest: Manifest, policies: Sequence[RayPolicy], settings: Settings
    ) -> None:
        metadata = manifest["metadata"]
        store = ObjectStore(metadata.get("namespace") or "default", environment.now)
        super().__init__(store, metadata["name"], settings, policies, gates_known=False)
        self._environment = environment
        self._nodes: dict[str, Node] = {}
        self._joined_at: dict[str, float] = {}
        self._backlog: frozenset[TaskResources] = frozenset()
        self._demand_shape_count = 0
        self._reconciled_at = 0.0
        self._snapshot: ClusterSnapshot | None = None
        store.create(self.kind, manifest)
        self._start_cluster()
        self._debounce_seconds = self._compute_debounce_seconds()
        self._request_reconcile(environment.now + _REACTION_SECONDS)

    def reconcile(self) -> None:
        self.store.now = self._reconciled_at = self._environment.now
        if (requeue_at := self.run_until_stable().plan.requeue_at) is not None:
            self._request_reconcile(requeue_at)
        self.events.clear()

    def on_task_event(self, resources: TaskResources, *, node_state_changed: bool) -> None:
        environment = self._environment
        queues = environment.scheduler.queues
        if len(queues) != self._demand_shape_count or (queues and resources not in self._backlog):
            self._request_reconcile(environment.now + _REACTION_SECONDS)
        elif node_state_changed:
            self._request_reconcile(environment.now + self._debounce_seconds)
        elif self.reconcile_state.idle_histories:  # Only a tuned idle timeout depends on the usage of busy nodes.
            self._request_reconcile(environment.now + _USAGE_DEBOUNCE_SECONDS)

    def on_worker_event(self, worker: Worker, event: WorkerEvent) -> None:
        name, store = worker.name, self.store
        store.now = self._environment.now
        match event:
            case WorkerEvent.UNSCHEDULABLE:
                condition = PodCondition(reason="Unschedulable", last_transition_time=to_timestamp(store.now))
                store.update_pod(name, unscheduled=condition)
            case WorkerEvent.SCHEDULED:
                was_unschedulable = store.pods[name].unscheduled is not None
                store.update_pod(name, node=name, gated=False, unscheduled=None, scheduled_at=store.now)
                if not was_unschedulable:  # The reconcile that created the pod continues.
                    return
            case WorkerEvent.JOINED:
                store.start_pod(name, name)
                self._joined_at[name] = store.now
            case WorkerEvent.NOTICE:
                self._nodes[name] = Node(metadata=ObjectMeta(name=name), spec=_INTERRUPTED_NODE)
            case WorkerEvent.LOST:
                self._forget_pod(name)
        self._request_reconcile(store.now + _REACTION_SECONDS)

    @override
    def admit_pod(self, manifest: Manifest) -> Manifest:
        annotations = manifest["metadata"].get("annotations", {}) | _PROTECTION_ANNOTATIONS
        annotations = {key: value for key, value in annotations.items() if key != well_known.PROTECTED}
        return manifest | {"metadata": manifest["metadata"] | {"annotations": annotations}}

    @override
    def get_object(self) -> RayCluster:
        return self._snapshot.cluster if self._snapshot else super().get_object()

    @override
    def build_snapshot(self) -> ClusterSnapshot:
        if self._snapshot is None:
            return super().build_snapshot()
        # Only `replicas` changes in the spec, so its analysis is reused.
        return replace(
            self._snapshot,
            now=self.store.now,
            random_source=self.create_random_source(),
            pods=tuple(self.store.pods.values()),
            nodes=self._nodes,
            admission_samples=self._admission_samples,
            ray=self._build_ray_state(),
            failures=frozendict(self.failures),
            reconcile_state=self.reconcile_state,
        )

    @override
    def decide_snapshot(self, snapshot: ClusterSnapshot) -> ClusterPlan:
        if self._snapshot is None:
            return super().decide_snapshot(snapshot)
        plan = decide_workers(snapshot)
        self._backlog = frozenset(shape.resources for shape in (plan.poll_request.backlog if plan.poll_request else ()))
        self._demand_shape_count = len(self._environment.scheduler.queues)
        return plan

    @override
    def apply_action(self, action: Action) -> None:
        if self._snapshot is None:
            super().apply_action(action)
        elif isinstance(action, Delete):
            self._forget_pod(action.name)
            self._environment.remove_worker(action.name)
        else:
            super().apply_action(action)
            if isinstance(action, Create):
                self._add_worker(self.store.pods[action.key[1]], self._snapshot, is_running=False)
            elif isinstance(action, Patch) and action.kind == self.kind:
                self._snapshot = replace(self._snapshot, cluster=super().get_object())

    @override
    def perform_ray_action(self, action: RayAction) -> None:
        assert isinstance(action, DrainNode)
        node = self._environment.scheduler.nodes.get(action.node.pod)
        if node and node.runs and action.deadline is None:
            raise ActionRejectedError("The node is not idle")
        self._environment.drain_worker(action.node.pod)

    def _request_reconcile(self, time: float) -> None:
        interval_seconds = len(self._environment.workers) // _WORKERS_PER_REACTION * _REACTION_SECONDS
        self._environment.request_reconcile(max(time, self._reconciled_at + interval_seconds))

    def _start_cluster(self) -> None:
        snapshot = self.run_until_stable().build_snapshot()
        for name in list(self.store.pods):
            self.store.start_pod(name, name)
            if not self.store.pods[name].head:
                self._add_worker(self.store.pods[name], snapshot, is_running=True)
        head = find_head_pod(snapshot.pods)
        assert head, f"{kinds.RAY_CLUSTER.name} {self.name} is invalid or suspended"
        self._environment.scheduler.add_node(head.name, snapshot.spec_analysis.head.resources, self.store.now)
        self._environment.head_price_per_hour = compute_rate(head, None, snapshot.policy).price_per_hour
        self._snapshot = snapshot

    def _compute_debounce_seconds(self) -> float:
        """Where a node that becomes busy or idle affects only its fixed timeout, no decision is due before that."""
        cluster, policy = self.get_object(), self.policy.spec
        has_spares = any(group.spare_workers for group in policy.groups)
        if has_spares or self.reconcile_state.idle_histories or self._environment.workload.capacity:
            return _DEBOUNCE_SECONDS
        timeouts = (describe_idle_timeout(cluster, group)[0] for group in cluster.spec.worker_group_specs)
        return max(min(timeouts, default=0), _REACTION_SECONDS)

    def _add_worker(self, pod: Pod, snapshot: ClusterSnapshot, *, is_running: bool) -> None:
        template = snapshot.spec_analysis.groups[pod.group]
        resources = template.resources if get_host_index(pod) else template.resources | template.first_host_resources
        if size := find_pod_size(pod):
            resources |= size.resources
        price = compute_rate(pod, None, snapshot.policy).price_per_hour
        self._environment.add_worker(pod.name, pod.group, resources, price, is_running=is_running)

    def _forget_pod(self, name: str) -> None:
        del self.store.pods[name]
        self._nodes.pop(name, None)
        self._joined_at.pop(name, None)

    def _build_ray_state(self) -> ObservedRayState:
        scheduler = self._environment.scheduler
        demand = {ResourceShape(resources): count for resources, count in scheduler.count_demand().items()}
        nodes = {name: self._build_ray_node(node) for name, node in scheduler.nodes.items()}
        return ObservedRayState(
            state=ClusterResourceState(nodes=nodes, demand=ResourceDemand(shapes=demand)),
            drivers=DriverList(),
            actors={},
            observed_at=self.store.now,
            joined_at=dict(self._joined_at),
        )

    def _build_ray_node(self, node: ModelNode) -> RayNode:
        pod = self.store.pods[node.name]
        template = self.spec_analysis.groups.get(pod.group)
        return RayNode(
            id=pod.metadata.uid.encode(),
            pod=node.name,
            ip=pod.ip,
            state="DRAINING" if node.is_draining else "RUNNING" if node.runs else "IDLE",
            total=node.total,
            available=dict(node.available),
            labels={well_known.NODE_GROUP: pod.group, **(template.labels if template else {})},
            idle_seconds=0.0 if node.runs else self.store.now - node.idle_since,
        )


def replay_workload(
    workload: Workload, manifest: Manifest, policies: Sequence[RayPolicy] = (), settings: Settings | None = None
) -> ReplayResult:
    """Replay `workload` on the RayCluster `manifest`, which must be valid, not suspended and without Ray's sidecar."""
    environment = ReplayEnvironment(workload)
    return environment.run(OperatorAutoscaler(environment, manifest, policies, settings or Settings()))
