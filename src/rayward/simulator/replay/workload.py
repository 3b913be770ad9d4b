"""The input of a replay: the tasks, and the parameters of the pod model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

DEFAULT_STARTUP_SECONDS = 60.0
MAX_TASKS = 1_000_000
MAX_WORKERS = 5000
RESOURCE_DECIMALS = 4
"""The precision with which Ray stores amounts."""

type TaskResources = tuple[tuple[str, float], ...]
"""Pairs of a Ray resource's name and its positive amount, sorted by name."""


class Task(NamedTuple):
    arrival_seconds: float
    duration_seconds: float
    resources: TaskResources


class CapacityStep(NamedTuple):
    """From `time_seconds`, on the time axis of the arrivals, a group has nodes for `pod_count` pods."""

    time_seconds: float
    pod_count: int


class Workload(Struct, frozen=True, kw_only=True):
    tasks: Sequence[Task]
    """Sorted by arrival."""
    start_seconds: float | None = None
    """When the replay starts. None stands for the first arrival."""
    end_seconds: float | None = None
    """The earliest end of the replay. It continues until the last task has finished."""
    startup_seconds: float = DEFAULT_STARTUP_SECONDS
    """The time from a pod's scheduling until its Ray node accepts tasks."""
    group_startup_seconds: Mapping[str, float] = frozendict()
    """By group name, a value that overrides `startup_seconds`."""
    capacity: Mapping[str, Sequence[CapacityStep]] = frozendict()
    """By group name, its capacity over time. It is unlimited for other groups, and before the first step."""
    notice_seconds: float = 120.0
    """The time from a spot interruption's notice until the pod is lost."""
