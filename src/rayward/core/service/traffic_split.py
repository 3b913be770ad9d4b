"""The state machine of an upgrade in steps. A rollback uses the same steps with source and target swapped.

Each strategy computes a goal from what it observes. `advance_split` moves towards that goal in the only safe order.
"""

from typing import NamedTuple

from rayward.api.service import ClusterUpgradeOptions


class TrafficSplit(NamedTuple):
    """Traffic and capacity percentages. The source cluster receives `100 - migrated_percent` of the traffic."""

    migrated_percent: int
    source_capacity: int
    target_capacity: int


class StepGoal(NamedTuple):
    split: TrafficSplit
    """The split that the strategy's limits allow now."""
    traffic_settled: bool = False
    """Whether requests follow the current `migrated_percent`, so that the source can lose capacity."""
    source_released: bool = False
    """Whether the source has released what its current capacity does not need, so that the target can use it."""
    is_complete: bool = False


def advance_split(split: TrafficSplit, goal: StepGoal) -> TrafficSplit:
    """Advance `split` by one step: move traffic, else lower the source's capacity, else raise the target's."""
    desired = goal.split
    if desired.source_capacity > split.source_capacity or desired.target_capacity < split.target_capacity:
        return desired  # The target has failed, and the source takes its traffic at once.
    if desired.migrated_percent != split.migrated_percent:
        return split._replace(migrated_percent=desired.migrated_percent)
    if desired.source_capacity < split.source_capacity and goal.traffic_settled:
        return split._replace(source_capacity=desired.source_capacity)
    return split._replace(target_capacity=desired.target_capacity) if goal.source_released else split


class TrafficState(NamedTuple):
    """What an incremental upgrade observes."""

    source_serving: bool
    source_resized: bool
    """Whether Serve on the source has applied `source_capacity`."""
    target_serving: bool
    target_ready: bool
    """Whether the target runs all the replicas that `target_capacity` requires."""
    can_migrate: bool
    """Whether the gateway has accepted the weights and `intervalSeconds` has elapsed since the last step."""


def compute_incremental_goal(split: TrafficSplit, state: TrafficState, options: ClusterUpgradeOptions) -> StepGoal:
    """Compute the goal in which traffic never exceeds capacity, and total capacity stays within the surge limit."""
    migrated_percent, source_capacity, target_capacity = split
    if migrated_percent < 100 and not state.source_serving:
        # Requests to the source are already failing, so a gradual migration has no benefit.
        traffic = 100 if state.target_serving and target_capacity == 100 else migrated_percent
        return StepGoal(TrafficSplit(traffic, source_capacity, 100), source_released=True)
    if migrated_percent and not state.target_serving and state.source_serving:
        return StepGoal(TrafficSplit(0, 100, min(target_capacity, options.max_surge_percent)))
    if migrated_percent < target_capacity:
        step = min(options.step_size_percent, target_capacity - migrated_percent)
        can_step = state.can_migrate and state.target_ready
        return StepGoal(split._replace(migrated_percent=migrated_percent + step) if can_step else split)
    # The source is not scaled to zero: Serve would abort its long requests, whereas the drain waits for them.
    if migrated_percent == 100:
        return StepGoal(split, is_complete=state.can_migrate)
    is_settled = state.can_migrate or not migrated_percent
    return StepGoal(
        TrafficSplit(
            migrated_percent,
            min(source_capacity, 100 - migrated_percent),
            min(100, migrated_percent + options.max_surge_percent),
        ),
        traffic_settled=is_settled,
        source_released=is_settled and (state.source_resized or not migrated_percent),
    )
