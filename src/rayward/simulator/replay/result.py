"""The measurements of one replay."""

import math
from collections.abc import Sequence

from rayward.api.meta import ApiModel


class WaitSeconds(ApiModel, frozen=True, kw_only=True):
    """The distribution of the time that a finished task spent queued."""

    mean: float = 0.0
    p50: float = 0.0
    p90: float = 0.0
    p95: float = 0.0
    p99: float = 0.0
    max: float = 0.0


class ReplayResult(ApiModel, frozen=True, kw_only=True):
    cost: float
    """The price of the workers, each from its scheduling until its deletion."""
    idle_cost: float
    """The part of `cost` during which a worker had joined Ray and ran no task."""
    startup_cost: float
    """The part of `cost` before a worker had joined Ray."""
    head_cost: float
    """The price of the head over `duration_seconds`, which is not part of `cost`."""
    cost_by_group: dict[str, float]
    cold_starts: int
    """The workers that joined Ray during the replay."""
    cancelled_pods: int
    """The pods that were deleted before they joined."""
    peak_workers: int
    wait_seconds: WaitSeconds
    wait_cost: float
    """Each task's wait, at the price of the share of a worker on which it then ran."""
    tasks: int
    unfinished_tasks: int
    """The tasks that no worker could run."""
    interrupted_tasks: int
    """How often a task lost its worker and restarted."""
    duration_seconds: float
    """From the start of the replay until the last task finished."""


def summarize_waits(waits: Sequence[float]) -> WaitSeconds:
    """Compute the mean and the nearest-rank percentiles of `waits`."""
    if not waits:
        return WaitSeconds()
    ordered = sorted(waits)
    ranks = {f"p{percent}": math.ceil(len(ordered) * percent / 100) for percent in (50, 90, 95, 99)}
    percentiles = {name: round(ordered[rank - 1], 3) for name, rank in ranks.items()}
    return WaitSeconds(mean=round(math.fsum(ordered) / len(ordered), 3), max=round(ordered[-1], 3), **percentiles)
