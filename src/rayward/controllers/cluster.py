"""The RayCluster controller."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import override

from msgspec.structs import replace

from rayward.api.cluster import RayCluster
from rayward.api.meta import NamespacedName, to_timestamp
from rayward.api.node import Node, NodeProvisioningEvent
from rayward.api.pod import Pod
from rayward.api.policy import RayPolicy
from rayward.api.scaling_status import ScalingDecision
from rayward.controllers.admission_sampler import AdmissionSampler
from rayward.controllers.cache import get_cluster_key
from rayward.controllers.context import ReconcilerContext
from rayward.controllers.device_cache import DeviceCache
from rayward.controllers.imported_env import fetch_imported_credentials
from rayward.controllers.plugin_host import PluginError, PluginRegistry
from rayward.controllers.quota.clusters import ClusterController
from rayward.controllers.quota.enforcer import QuotaEnforcer
from rayward.controllers.reconciler import Reconciler, create_random_source, decide_with_queries
from rayward.controllers.validation_cache import ValidationCache
from rayward.core.cluster.decide import decide_cluster
from rayward.core.cluster.name_generations import is_pod_live
from rayward.core.cluster.snapshot import ClusterPlan, ClusterSnapshot, ReconcileState
from rayward.core.cluster.spec_analysis import analyze_spec
from rayward.core.cluster.status import MAX_DECISIONS
from rayward.core.formatting import truncate_text
from rayward.core.plan import ActionFailures, Cause, Create, RayAction
from rayward.core.ray.state import DrainNode, ObservedRayState
from rayward.core.scaling.ranking import Candidate, RankingQuery
from rayward.heads.connections import HeadConnections
from rayward.heads.pollers import PollerManager
from rayward.kube.informer import get_controller_uid
from rayward.sdk.kube.errors import KubeError

# Above this many pods or distinct demands, a decision runs in a thread, so that it does not delay other clusters.
_MAX_INLINE_PODS, _MAX_INLINE_DEMANDS = 500, 1
_ENV_FROM_RETRY_SECONDS = 2
_MAX_CLAIM_ROUNDS = 3


@dataclass(slots=True)
class _ClusterState:
    admission_sampler: AdmissionSampler | None = None
    reconcile_state: ReconcileState = field(default_factory=ReconcileState)
    decisions: tuple[ScalingDecision, ...] = ()
    lost_node_types: frozenset[str] = frozenset()
    # Both counts are from the latest plan, and are copied into the decisions that its actions record.
    pending_demand_count: int = 0
    desired_worker_count: int = 0

    def cancel_queries(self) -> None:
        if self.admission_sampler:
            self.admission_sampler.cancel_queries()


class ClusterReconciler(Reconciler[RayCluster]):
    is_level_triggered = True

    def __init__(self, context: ReconcilerContext, connections: HeadConnections) -> None:
        super().__init__(context, context.cache.clusters)
        self.pollers = PollerManager(connections, self.enqueue_key)
        self._plugins = PluginRegistry()
        self._states: dict[NamespacedName, _ClusterState] = {}
        self._validation_cache = ValidationCache(analyze_spec)
        self._devices = DeviceCache(context.client, self.cache.namespaces, self.queue.add_debounced)
        controller = ClusterController(
            enqueue_key=self.enqueue_key,
            enqueue_debounced=self.queue.add_debounced,
            is_managed=self.is_managed,
            get_devices=self._devices.get_objects,
        )
        self.quotas = QuotaEnforcer(context, controller)
        self.cache.pods.on_change(self._on_pod_change)
        self.cache.nodes.on_change(self._on_node_change)
        self.cache.policies.on_change(self._on_policy_change)
        self.cache.node_events.on_change(self._on_provisioning_event)

    @override
    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._devices.run())
                group.create_task(self.quotas.run())
                await super().run()
        finally:
            for state in self._states.values():
                state.cancel_queries()
            await asyncio.gather(self.pollers.close(), self._plugins.close())

    @override
    async def decide_plan(self, obj: RayCluster, failures: ActionFailures, now: float) -> ClusterPlan:
        key = obj.metadata.key
        state = self._states.setdefault(key, _ClusterState())
        head = self.cache.find_head_pod(obj)
        snapshot = self._build_snapshot(obj, head, state, failures, now)
        state.lost_node_types = frozenset()
        if claims := snapshot.list_claims():
            snapshot = replace(snapshot, devices=self._devices.get_objects(key, claims))
        if head is None and obj.spec.enable_in_tree_autoscaling and not (obj.spec.suspend or obj.spec.idle_suspend):
            try:
                imported = await fetch_imported_credentials(self.context.client, obj)
            except KubeError as error:
                message = f"The head is not created until its envFrom sources can be read: {error}"
                self.record_event(obj, Cause("FailedToReadEnvFrom", message, warning=True))
                return ClusterPlan(requeue_at=now + _ENV_FROM_RETRY_SECONDS)
            snapshot = replace(snapshot, imported_credentials=imported)
        snapshot, plan = await self._decide_within_quotas(snapshot)
        state.reconcile_state = plan.reconcile_state
        self.quotas.plan_pods(key, plan.stages)
        if plan.admission_queries:
            if state.admission_sampler is None:
                state.admission_sampler = AdmissionSampler(self.context.client, key[0], partial(self.enqueue_key, key))
            state.admission_sampler.start_queries(plan.admission_queries)
        status = plan.status or obj.status
        state.pending_demand_count = status.autoscaler.waiting if status.autoscaler else 0
        state.desired_worker_count = sum(group.desired for group in status.worker_groups)
        self.context.recorder.record_decision(snapshot, plan)
        poll_request = plan.poll_request
        if poll_request and self.context.dry_run_executor:
            # A report is a write: Ray stores it, overwriting that of the autoscaler sidecar, which is still running.
            poll_request = replace(poll_request, report=None, messages=(), deletes_config=False)
        if poll_request and head and head.ip and head.phase == "Running":
            self.pollers.poll_head(obj, head, poll_request)
        else:
            self.pollers.stop_polling(key)
        return plan

    @override
    async def perform_ray_action(self, obj: RayCluster, action: RayAction) -> None:
        assert isinstance(action, DrainNode)
        result = "refused"
        try:
            await self.pollers.drain_node(obj.metadata.key, action)
            result = "accepted"
        finally:
            self.context.recorder.drains["idle" if action.deadline is None else "deadline", result] += 1

    @override
    def guard_creation(self, obj: RayCluster, action: Create) -> AbstractAsyncContextManager[None]:
        return self.quotas.guard_creation(obj.metadata.key, action)

    @override
    def record_event(self, obj: RayCluster, cause: Cause) -> None:
        super().record_event(obj, cause)
        state = self._states.get(obj.metadata.key)
        if state and not cause.warning and cause.reason.endswith(("Pod", "Cluster")):
            decision = ScalingDecision(
                time=to_timestamp(time.time()),
                reason=cause.reason,
                message=truncate_text(cause.message, 400),
                waiting=state.pending_demand_count,
                workers=state.desired_worker_count,
            )
            state.decisions = (*state.decisions, decision)[-MAX_DECISIONS:]

    @override
    def forget_object(self, key: NamespacedName) -> None:
        super().forget_object(key)
        if state := self._states.pop(key, None):
            state.cancel_queries()
        self._devices.forget_cluster(key)
        self.quotas.forget_cluster(key)
        self._validation_cache.forget_object(key)
        self.context.recorder.clusters.pop(key, None)
        self.pollers.stop_polling(key)

    def _build_snapshot(
        self, cluster: RayCluster, head: Pod | None, state: _ClusterState, failures: ActionFailures, now: float
    ) -> ClusterSnapshot:
        cache, metadata = self.cache, cluster.metadata
        validation_context = self.context.build_validation_context(metadata, head)
        pods: list[Pod] = []
        unowned_pods: list[Pod] = []
        for pod in cache.pods.list_by_index(metadata.key):
            (pods if get_controller_uid(pod) == metadata.uid else unowned_pods).append(pod)
        node_names = {pod.node for pod in pods if pod.node} if cache.nodes.is_current() else ()
        return ClusterSnapshot(
            cluster=cluster,
            spec_analysis=self._validation_cache.get_result(cluster, validation_context),
            settings=self.context.settings,
            now=now,
            random_source=create_random_source(),
            policy=cache.get_effective_policy(metadata),
            quota=self.quotas.start_claim(metadata.key),
            pods=tuple(pods),
            unowned_pods=tuple(unowned_pods),
            lost_node_types=state.lost_node_types,
            owned_objects=cache.get_owned_objects(metadata),
            orphans=cache.get_orphans(self.kind, metadata),
            is_storage_shared=cache.is_storage_shared(cluster),
            nodes={name: cache.nodes.get(("", name)) for name in node_names},
            node_events=tuple(event for pod in pods for event in cache.node_events.list_by_index(pod.metadata.uid))
            if any(pod.unscheduled for pod in pods)
            else (),
            ray=self.pollers.get_observed_state(metadata.key, head) if head else ObservedRayState(),
            admission_samples=state.admission_sampler.consume_samples() if state.admission_sampler else frozendict(),
            failures=frozendict(failures),
            reconcile_state=state.reconcile_state,
            decisions=state.decisions,
        )

    async def _decide_within_quotas(self, snapshot: ClusterSnapshot) -> tuple[ClusterSnapshot, ClusterPlan]:
        """Decide again while the plan's claim changes the allocation. The guard on each creation is the last check."""
        for _ in range(_MAX_CLAIM_ROUNDS):
            snapshot, plan = await decide_with_queries(snapshot, self._run_decision, self._resolve_queries)
            if snapshot.quota is None:
                break
            allocation = await self.quotas.submit_claim(snapshot.cluster.metadata.key, plan.quota_claim, snapshot.quota)
            if allocation == snapshot.quota:
                break
            snapshot = replace(snapshot, quota=allocation)
        return snapshot, plan

    @staticmethod
    async def _run_decision(snapshot: ClusterSnapshot) -> ClusterPlan:
        demand = snapshot.ray.state and snapshot.ray.state.demand
        demand_count = len(demand.shapes) + len(demand.gangs) + len(demand.requested) if demand else 0
        if len(snapshot.pods) > _MAX_INLINE_PODS or demand_count > _MAX_INLINE_DEMANDS:
            return await asyncio.to_thread(decide_cluster, snapshot)
        return decide_cluster(snapshot)

    async def _resolve_queries(self, snapshot: ClusterSnapshot, queries: Sequence[RankingQuery]) -> ClusterSnapshot:
        answers = {
            query.key: tuple(await self._rank_candidates(snapshot.cluster, query.plugin, query.candidates))
            for query in queries
        }
        return replace(snapshot, answers=snapshot.answers | answers)

    async def _rank_candidates(
        self, cluster: RayCluster, plugin: str, candidates: Sequence[Candidate]
    ) -> Sequence[str]:
        try:
            return await self._plugins.rank_candidates(plugin, candidates)
        except PluginError as error:
            self.record_event(cluster, Cause("VictimPluginFailed", f"{error}. The default order is used", warning=True))
            return ()

    def _on_pod_change(self, old: Pod | None, new: Pod | None) -> None:
        is_lost = old and is_pod_live(old) and not (new and is_pod_live(new))
        if old and is_lost and (state := self._states.get(get_cluster_key(old))):
            state.lost_node_types |= {"head" if old.head else "worker"}
        enqueue = self.enqueue_key if new and (new.ended or new.disruption) else self.queue.add_debounced
        for key in {get_cluster_key(pod) for pod in (old, new) if pod}:
            enqueue(key)

    def _on_node_change(self, old: Node | None, new: Node | None) -> None:
        # Heartbeats and new nodes do not affect scheduled pods.
        if old is not None and (
            new is None or new.spec != old.spec or new.metadata.deletion_timestamp != old.metadata.deletion_timestamp
        ):
            for key in {get_cluster_key(pod) for pod in self.cache.pods.list_all() if pod.node == old.metadata.name}:
                self.enqueue_key(key)

    def _on_policy_change(self, old: RayPolicy | None, new: RayPolicy | None) -> None:
        if policy := new or old:
            self._enqueue_namespace(policy.metadata.namespace)

    def _on_provisioning_event(self, old: NodeProvisioningEvent | None, new: NodeProvisioningEvent | None) -> None:
        if new is not None and new.provisioning is not None:
            pod = self.cache.pods.get((new.metadata.namespace, new.involved_object.name))
            self._on_pod_change(None, pod)

    def _enqueue_namespace(self, namespace: str) -> None:
        for cluster in self.objects.list_all():
            if cluster.metadata.namespace == namespace:
                self.enqueue_key(cluster.metadata.key)
