"""The arithmetic of a rolling upgrade, in whole steps. A step is the capacity of one worker replica."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from rayward.api.policy import ServiceUpgrade
from rayward.core.ray.serve import scale_replicas
from rayward.core.service.traffic_split import TrafficSplit

type DeploymentSizes = Mapping[tuple[str, str], int]
"""Replicas at full capacity, by application and deployment."""


class ClusterCapacity(NamedTuple):
    sizes: DeploymentSizes
    ready_steps: int
    """The capacity at which every deployment runs all its replicas."""
    is_down: bool = False
    """Whether the cluster serves nothing, so that its capacity can be removed at no cost."""


def convert_to_percent(steps: int, step_count: int) -> int:
    return 100 * steps // step_count


def convert_to_steps(percent: int, step_count: int) -> int:
    return -(-percent * step_count // 100)


def resolve_fraction(amount: int | str, step_count: int) -> Fraction:
    """Convert `amount`, a percentage or a number of steps, to a fraction of the full capacity."""
    return Fraction(amount, step_count) if isinstance(amount, int) else Fraction(int(amount.removesuffix("%")), 100)


def compute_rolling_split(
    split: TrafficSplit, source: ClusterCapacity, target: ClusterCapacity, limits: ServiceUpgrade, step_count: int
) -> TrafficSplit:
    """Compute the split that `limits` allow. As in a Deployment, only the target's ready capacity counts."""
    source_steps = convert_to_steps(split.source_capacity, step_count)
    required_steps = min(source_steps, _count_required_steps(source, target, limits, step_count))
    if target.ready_steps == step_count:
        # Until the promotion, the source keeps what it has. Its drain then waits for long requests.
        return split._replace(migrated_percent=100)
    surge_steps = math.ceil(resolve_fraction(limits.max_surge, step_count) * step_count)
    allowed_steps = min(step_count, step_count + surge_steps - source_steps)
    if not required_steps:
        migrated_percent = 100
    elif ready_steps := source.ready_steps + target.ready_steps:
        migrated_percent = round(100 * target.ready_steps / ready_steps)
    else:
        migrated_percent = split.migrated_percent
    return TrafficSplit(
        migrated_percent,
        min(split.source_capacity, convert_to_percent(required_steps, step_count)),
        max(split.target_capacity, convert_to_percent(allowed_steps, step_count)),
    )


def compute_step_cost(source: ClusterCapacity, target: ClusterCapacity, source_steps: int, step_count: int) -> Fraction:
    """Compute the fraction of capacity that is unavailable with `source_steps`, for the most affected deployment."""
    costs = []
    for key, size in source.sizes.items():
        target_share = _compute_share(target.sizes.get(key) or step_count, target.ready_steps, step_count)
        costs += [1 - _compute_share(size, source_steps, step_count) - target_share] * bool(size)
    return max(costs, default=1 - Fraction(source_steps + target.ready_steps, step_count))


def _count_required_steps(
    source: ClusterCapacity, target: ClusterCapacity, limits: ServiceUpgrade, step_count: int
) -> int:
    if source.is_down:
        return 0
    max_cost = resolve_fraction(limits.max_unavailable, step_count)
    return next(
        (steps for steps in range(step_count) if compute_step_cost(source, target, steps, step_count) <= max_cost),
        step_count,
    )


def _compute_share(size: int, steps: int, step_count: int) -> Fraction:
    return Fraction(scale_replicas(size, 100 * steps / step_count), size)
