"""Infers tasks from a cluster's recorded demand, which holds only the resources in use and the queue lengths."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from rayward.api.meta import ApiModel
from rayward.core.accounting.demand import GroupSample, PendingGang, RequestCount
from rayward.core.formatting import format_count
from rayward.simulator.replay.errors import ReplayInputError
from rayward.simulator.replay.workload import MAX_TASKS, RESOURCE_DECIMALS, Task, TaskResources, Workload

MAX_SAMPLE_AGE_SECONDS = 600
"""Twice the interval at which an unchanged demand is recorded. After that, the demand is unknown."""

# A head that misses a few polls has not lost its tasks.
_MAX_BRIDGED_SECONDS = 60
_MAX_RECENT_SHAPES = 10
_TOLERANCE = 1e-3
_HEAD = ""
_LIMITATIONS = (
    "Recorded demand has the resources in use and the queue lengths about once a second, not single tasks. Tasks are "
    "inferred from their changes: consecutive ones merge, shorter ones are missed, and waits are per inferred task.",
    "It cannot tell when a program would have submitted its next task, had the previous one waited more or less.",
    "It cannot tell which workers were retained by objects, drivers or actors without resources. They count as idle.",
)


class RecordedSample(ApiModel, frozen=True, kw_only=True):
    """A row of the history service's table `demand`."""

    time: float
    known: bool
    pending: tuple[RequestCount, ...] = ()
    gangs: tuple[PendingGang, ...] = ()
    requested: tuple[RequestCount, ...] = ()
    used: dict[str, float] = {}
    groups: tuple[GroupSample, ...] = ()


class Recording(NamedTuple):
    workload: Workload
    notes: list[str]


def infer_workload(samples: Sequence[RecordedSample], since: float, until: float) -> Recording:
    """Infer the tasks from `samples`, which are sorted by time and include a known one. Raises ReplayInputError."""
    timeline = _build_timeline(samples, since, until)
    tracker = _TaskTracker()
    for time, sample in timeline:
        tracker.observe_sample(time, sample)
    workload = Workload(
        tasks=sorted(tracker.tasks),
        start_seconds=timeline[0][0],
        end_seconds=timeline[-1][0],
        group_startup_seconds=_measure_startup_seconds(timeline),
    )
    notes = list(_LIMITATIONS)
    unknown_seconds = sum(end - start for (start, sample), (end, _) in pairwise(timeline) if sample is None)
    if unknown_seconds:
        notes.append(
            f"Nothing is recorded for {unknown_seconds:,.0f} s of the period, which are replayed as no demand."
        )
    if tracker.unstarted_count:
        notes.append(f"Omitted: {format_count(tracker.unstarted_count, 'request')} that never started.")
    if any(sample.gangs for sample in samples):
        notes.append("The bundles of placement groups are replayed as independent tasks.")
    if any(request.selectors for sample in samples for request in sample.pending):
        notes.append("Label selectors are not replayed: a task runs in any group that has its resources.")
    if any(sample.requested for sample in samples):
        notes.append("Calls of request_resources are not replayed.")
    return Recording(workload, notes)


type _Timeline = list[tuple[float, RecordedSample | None]]


def _build_timeline(samples: Sequence[RecordedSample], since: float, until: float) -> _Timeline:
    """List the known samples, with None from where the demand is unknown. The last entry is None."""
    timeline: _Timeline = []
    valid_until = -math.inf
    for sample, following in pairwise([*samples, None]):
        if sample and sample.known:
            if timeline and sample.time - valid_until > _MAX_BRIDGED_SECONDS:
                timeline.append((max(valid_until, since), None))
            timeline.append((max(sample.time, since), sample))
            valid_until = min(following.time if following else until, sample.time + MAX_SAMPLE_AGE_SECONDS)
    return [*timeline, (max(valid_until, timeline[-1][0]), None)]


def _measure_startup_seconds(timeline: _Timeline) -> dict[str, float]:
    """Divide the time that each group's pods spent starting by the number that joined Ray."""
    starting_seconds: defaultdict[str, float] = defaultdict(float)
    join_counts: Counter[str] = Counter()
    for (start, sample), (end, following) in pairwise(timeline):
        if sample and following:
            joined_counts = {group.name: group.busy + group.idle for group in following.groups}
            for group in sample.groups:
                starting_seconds[group.name] += group.starting * (end - start)
                join_count = joined_counts.get(group.name, 0) - group.busy - group.idle
                join_counts[group.name] += max(min(join_count, group.starting), 0)
    return {name: round(starting_seconds[name] / count, 1) for name, count in join_counts.items() if count}


class _TaskTracker:
    """Follows each shape's queue in FIFO order, with the fewest arrivals and completions that explain the samples."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.unstarted_count = 0
        self._arrival_count = 0
        self._queued: dict[TaskResources, deque[float]] = {}
        """By shape, the arrival times of the queued tasks."""
        self._running: dict[TaskResources, deque[tuple[float, float]]] = {}
        """By shape, the arrival and start times of the running tasks."""
        self._counts_by_group: dict[str, Counter[TaskResources]] = {}
        self._recent_shapes: dict[TaskResources, None] = {}

    def observe_sample(self, time: float, sample: RecordedSample | None) -> None:
        pending: Counter[TaskResources] = Counter()
        if sample:
            for request in (*sample.pending, *(bundle for gang in sample.gangs for bundle in gang.bundles)):
                pending[_to_shape(request.resources)] += request.count
        running = self._count_running(sample, pending) if sample else Counter()
        for shape in dict.fromkeys([*self._queued, *self._running, *pending, *running]):
            self._update_shape(time, shape, pending[shape], running[shape], is_known=sample is not None)
        self._recent_shapes = dict.fromkeys([*dict.fromkeys([*pending, *self._recent_shapes])][:_MAX_RECENT_SHAPES])

    def _count_running(self, sample: RecordedSample, pending: Counter[TaskResources]) -> Counter[TaskResources]:
        """Explain each group's usage by the tasks that left the queue, those that ran before, then recent shapes."""
        dequeued = Counter({shape: len(queue) for shape, queue in self._queued.items()}) - pending
        usages = [(group.name, group.used, group.resources) for group in sample.groups]
        head_usage = {
            name: amount - sum(group.used.get(name, 0) for group in sample.groups)
            for name, amount in sample.used.items()
        }
        previous, self._counts_by_group = self._counts_by_group, {}
        for name, used, capacity in (*usages, (_HEAD, head_usage, head_usage)):
            remainder = dict(used)
            counts = _take_shapes(remainder, capacity, dequeued.items())
            dequeued -= counts
            counts += _take_shapes(remainder, capacity, previous.get(name, {}).items())
            counts += _take_shapes(remainder, capacity, ((shape, math.inf) for shape in self._recent_shapes))
            self._counts_by_group[name] = counts + _split_usage(remainder, capacity)
        return sum(self._counts_by_group.values(), Counter())

    def _update_shape(
        self, time: float, shape: TaskResources, pending_count: int, running_count: int, *, is_known: bool
    ) -> None:
        queued, running = self._queued.pop(shape, deque()), self._running.pop(shape, deque())
        if not (is_known and (running or running_count)):  # Such requests were cancelled, or nothing could run them.
            while len(queued) > pending_count:
                queued.popleft()
                self.unstarted_count += 1
        start_count = max(running_count - len(running), len(queued) - pending_count, 0)
        arrival_count = pending_count + start_count - len(queued)
        self._arrival_count += arrival_count
        if self._arrival_count > MAX_TASKS:
            raise ReplayInputError(
                f"The period has more than the limit of {MAX_TASKS:,} tasks; shorten it with --since"
            )
        queued += [time] * arrival_count
        running += [(queued.popleft(), time) for _ in range(start_count)]
        while len(running) > running_count:
            arrived_at, started_at = running.popleft()
            self.tasks.append(Task(arrived_at, time - started_at, shape))
        if queued:
            self._queued[shape] = queued
        if running:
            self._running[shape] = running


def _to_shape(resources: Mapping[str, float]) -> TaskResources:
    return tuple(sorted((name, amount) for name, amount in resources.items() if amount > 0))


def _take_shapes(
    remainder: dict[str, float], capacity: Mapping[str, float], max_counts: Iterable[tuple[TaskResources, float]]
) -> Counter[TaskResources]:
    """Subtract from `remainder` as many tasks as it holds of each shape that fits a worker with `capacity`."""
    counts: Counter[TaskResources] = Counter()
    for shape, max_count in max_counts:
        if shape and all(amount <= capacity.get(name, 0) for name, amount in shape):
            count = int(min(max_count, *(remainder.get(name, 0) / amount + _TOLERANCE for name, amount in shape)))
            if count > 0:
                counts[shape] = count
                for name, amount in shape:
                    remainder[name] -= count * amount
    return counts


def _split_usage(used: Mapping[str, float], capacity: Mapping[str, float]) -> Counter[TaskResources]:
    """Split usage that was never queued into equal tasks: one per GPU, or else per CPU, and none above `capacity`."""
    used = {name: amount for name, amount in used.items() if amount > _TOLERANCE}
    if not used:
        return Counter()
    worker_count = max(amount / (capacity.get(name) or amount) for name, amount in used.items())
    count = max(math.ceil(max(used.get("GPU") or used.get("CPU", 0), worker_count) - _TOLERANCE), 1)
    scale = 10**RESOURCE_DECIMALS
    amounts = {name: math.floor(amount / count * scale + _TOLERANCE) / scale for name, amount in used.items()}
    return Counter({_to_shape(amounts): count})
