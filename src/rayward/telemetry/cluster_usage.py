"""Per-cluster metric state that the status does not hold: accumulated idle time and launch latencies."""

from collections.abc import Mapping

from rayward.api import kinds, well_known
from rayward.core.cluster.snapshot import ClusterPlan, ClusterSnapshot
from rayward.core.plan import Create
from rayward.core.ray.state import ClusterResourceState, find_ray_node, is_node_idle

_TRACKED_RESOURCES = ("CPU", "GPU", "TPU", "memory")


class ClusterUsage:
    __slots__ = (
        "_demand_increased_at",
        "_idle_resources",
        "_idle_seconds",
        "_pending_demand_count",
        "_pending_workers",
        "_updated_at",
        "analysis",
        "session",
        "status",
    )

    def __init__(self, snapshot: ClusterSnapshot) -> None:
        self.analysis = snapshot.spec_analysis
        self.status = snapshot.cluster.status
        """The latest plan's status: newer than the stored one, and complete even if an outdated CRD prunes fields."""
        self.session = ""
        self._updated_at = self._demand_increased_at = snapshot.now
        self._idle_resources: Mapping[str, float] = {}
        self._idle_seconds: Mapping[str, float] = {}
        self._pending_demand_count = 0
        self._pending_workers: dict[str, float] = {}
        """For each launched pod that has not joined Ray, the time of the demand for which it was launched."""

    def record_reconcile(self, snapshot: ClusterSnapshot, plan: ClusterPlan) -> list[float]:
        """Record a reconcile. Return the demand-to-join latency, in seconds, of each worker that has just joined."""
        state = snapshot.fresh_state
        self.analysis, self.status = snapshot.spec_analysis, plan.status or self.status
        self._idle_seconds, self._updated_at = self.compute_idle_seconds(snapshot.now), snapshot.now
        self._idle_resources = _sum_idle_resources(snapshot, state) if state else {}
        if state is None:
            return []
        self.session = state.session
        pending_demand_count = state.demand.pending_count + sum(state.demand.requested.values())
        if pending_demand_count > self._pending_demand_count:
            self._demand_increased_at = snapshot.ray.observed_at
        self._pending_demand_count = pending_demand_count
        latencies = self._collect_join_latencies(snapshot, state) if self._pending_workers else []
        if pending_demand_count:
            self._pending_workers |= dict.fromkeys(_list_pods_launched_for_demand(plan), self._demand_increased_at)
        return latencies

    def compute_idle_seconds(self, now: float) -> Mapping[str, float]:
        """Return, for each resource, its amount on idle workers integrated over time until `now`."""
        elapsed, sums = max(now - self._updated_at, 0), self._idle_seconds
        return {**sums, **{name: sums.get(name, 0) + amount * elapsed for name, amount in self._idle_resources.items()}}

    def _collect_join_latencies(self, snapshot: ClusterSnapshot, state: ClusterResourceState) -> list[float]:
        existing_pods = {pod.name for pod in snapshot.pods}
        latencies = [
            snapshot.ray.observed_at - demand_at
            for pod, demand_at in self._pending_workers.items()
            if pod in state.nodes
        ]
        self._pending_workers = {
            pod: demand_at
            for pod, demand_at in self._pending_workers.items()
            if pod in existing_pods and pod not in state.nodes
        }
        return latencies


def _sum_idle_resources(snapshot: ClusterSnapshot, state: ClusterResourceState) -> dict[str, float]:
    nodes = (find_ray_node(state, pod) for pod in snapshot.pods if not pod.head)
    idle_node_totals = [node.total for node in nodes if node and is_node_idle(snapshot.ray, node)]
    sums = {name: sum(total.get(name, 0) for total in idle_node_totals) for name in _TRACKED_RESOURCES}
    return {name: amount for name, amount in sums.items() if amount}


def _list_pods_launched_for_demand(plan: ClusterPlan) -> list[str]:
    creations = (
        action for stage in plan.stages for action in stage if isinstance(action, Create) and action.kind == kinds.POD
    )
    pods = (action.body["metadata"] for action in creations)
    return [pod["name"] for pod in pods if well_known.LAUNCHED_FOR_DEMAND in pod.get("annotations", ())]
