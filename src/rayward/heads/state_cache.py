"""Caches the observed state of one head, and determines which changes require a reconcile."""

from collections.abc import Mapping
from typing import Literal

from msgspec.structs import replace

from rayward.core.ray.state import (
    ActorCounts,
    ClusterResourceState,
    DriverlessWork,
    DriverList,
    ObservedRayState,
    PollRequest,
    RayNode,
    ResourceDemand,
)

_USAGE_DEBOUNCE_SECONDS = 3.0
_STALE_STATE_SECONDS = 5.0


class RayStateCache:
    """Each method that returns a bool returns whether the update can change a decision."""

    def __init__(self) -> None:
        self.observed_state = ObservedRayState()
        self._previous_nodes: Mapping[str, RayNode] | None = None
        """The nodes of the latest state, which are retained across a failed poll."""
        self._drain_states: dict[bytes, Literal["DRAINING", "DEAD"]] = {}
        self._usage_changed = False
        self._notified_at = 0.0
        self._drivers_requested_at = 0.0

    def update_state(self, state: ClusterResourceState, requested_at: float, poll_request: PollRequest) -> bool:
        old, is_background = self.observed_state, poll_request.poll_rate == "background"
        state = self._apply_drains(state)
        same_nodes, same_usage = _compare_nodes(old.state.nodes if old.state else None, state.nodes)
        joined_at = old.joined_at if same_nodes else self._compute_join_times(state.nodes, requested_at)
        self._previous_nodes = state.nodes
        age = max(requested_at - self._drivers_requested_at, 0.0)
        self.observed_state = replace(
            old, state=state, observed_at=requested_at, drivers_age_seconds=age, joined_at=joined_at
        )
        if old.state is None:
            self.observed_state = replace(self.observed_state, error="", error_since=0.0)
        old_demand = old.state.demand if old.state else ResourceDemand()
        self._usage_changed |= not is_background and not (same_usage and state.demand == old_demand)
        new_demand = _exclude_backlog(state.demand, poll_request)
        same_demand = (
            new_demand == _exclude_backlog(old_demand, poll_request)
            and state.demand.shapes.keys() == old_demand.shapes.keys()
        )
        changed = (
            old.state is None
            or not same_nodes
            or (not is_background and not same_demand)
            # A reconcile that saw a stale state waits for a fresh one, even if its content is the same.
            or (not is_background and requested_at - old.observed_at > _STALE_STATE_SECONDS)
            or (
                self._usage_changed
                and (bool(new_demand) or requested_at - self._notified_at >= _USAGE_DEBOUNCE_SECONDS)
            )
        )
        if changed:
            self._usage_changed, self._notified_at = False, requested_at
        return changed

    def update_drivers(self, drivers: DriverList, requested_at: float) -> bool:
        old, self._drivers_requested_at = self.observed_state, requested_at
        self.observed_state = replace(
            old, drivers=drivers, drivers_age_seconds=max(old.observed_at - requested_at, 0.0), drivers_error=""
        )
        return drivers != old.drivers or bool(old.drivers_error)

    def record_drivers_error(self, error_message: str) -> bool:
        """Record that listing drivers failed. Scale-up does not need the list and continues."""
        old = self.observed_state
        self.observed_state = replace(old, drivers=old.drivers or DriverList(), drivers_error=error_message)
        return error_message != old.drivers_error

    def update_actors(self, actors: Mapping[bytes, ActorCounts] | None) -> bool:
        old, self.observed_state = self.observed_state, replace(self.observed_state, actors=actors)
        return actors != old.actors

    def update_driverless_work(self, observation: DriverlessWork | None) -> bool:
        old = self.observed_state.driverless_work
        self.observed_state = replace(self.observed_state, driverless_work=observation)
        return (observation and observation.exists) != (old and old.exists)

    def record_failure(self, error_message: str, now: float) -> bool:
        old = self.observed_state
        self.observed_state = ObservedRayState(
            joined_at=old.joined_at, error=error_message, error_since=old.error_since or now
        )
        return error_message != old.error

    def record_drain(self, node_id: bytes, state: Literal["DRAINING", "DEAD"]) -> None:
        """Override the `state` of `node_id`: Ray's state lags behind an accepted drain, and a poll may be in flight."""
        self._drain_states[node_id] = state
        if self.observed_state.state:
            self.observed_state = replace(self.observed_state, state=self._apply_drains(self.observed_state.state))

    def _apply_drains(self, state: ClusterResourceState) -> ClusterResourceState:
        if not self._drain_states:
            return state
        names_by_id = {node.id: name for name, node in state.nodes.items() if node.state != "DEAD"}
        self._drain_states = {
            node_id: drain_state for node_id, drain_state in self._drain_states.items() if node_id in names_by_id
        }
        nodes = dict(state.nodes)
        for node_id, drain_state in self._drain_states.items():
            node = nodes[names_by_id[node_id]]
            dead = RayNode(id=node.id, pod=node.pod, ip=node.ip, state="DEAD")
            nodes[names_by_id[node_id]] = (
                dead if drain_state == "DEAD" else replace(node, state=drain_state, idle_seconds=0.0)
            )
        return replace(state, nodes=nodes)

    def _compute_join_times(self, nodes: Mapping[str, RayNode], now: float) -> dict[str, float]:
        if self._previous_nodes is None:
            return {}
        joined_at = {name: joined_time for name, joined_time in self.observed_state.joined_at.items() if name in nodes}
        for name, node in nodes.items():
            previous_node = self._previous_nodes.get(name)
            if node.state != "DEAD" and (previous_node is None or previous_node.id != node.id):
                joined_at[name] = now
        return joined_at


def _exclude_backlog(demand: ResourceDemand, poll_request: PollRequest) -> ResourceDemand:
    """Remove `poll_request.backlog` from `demand`. Those counts change at every poll and affect only the status."""
    if not poll_request.backlog:
        return demand
    return replace(
        demand, shapes={shape: count for shape, count in demand.shapes.items() if shape not in poll_request.backlog}
    )


def _compare_nodes(old: Mapping[str, RayNode] | None, new: Mapping[str, RayNode]) -> tuple[bool, bool]:
    """Return whether `old` and `new` have the same nodes, and the same available resources. Ignores idle time."""
    if old is None or old.keys() != new.keys():
        return False, False
    same_usage = True
    for name, node in new.items():
        old_node = old[name]
        if (
            node.state != old_node.state
            or node.id != old_node.id
            or node.total != old_node.total
            or node.labels != old_node.labels
            or node.placement_groups != old_node.placement_groups
        ):
            return False, False
        same_usage = same_usage and node.available == old_node.available
    return True, same_usage
