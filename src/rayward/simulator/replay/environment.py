"""The event loop of a replay: task arrivals, pod start-up, spot capacity and billing."""

import heapq
import itertools
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

from rayward.simulator.replay.errors import ReplayInputError
from rayward.simulator.replay.result import ReplayResult, summarize_waits
from rayward.simulator.replay.scheduler import ModelNode, SchedulerModel, TaskRun
from rayward.simulator.replay.workload import MAX_WORKERS, TaskResources, Workload

START_TIME = 1_800_000_000.0
"""The virtual time at which every replay starts."""

_SECONDS_PER_HOUR = 3600
# Ends a replay in which only the autoscaler's periodic timers remain.
_MAX_TRAILING_RECONCILES = 5000
_COST_DECIMALS = 6


class WorkerEvent(Enum):
    UNSCHEDULABLE = auto()
    SCHEDULED = auto()
    JOINED = auto()
    NOTICE = auto()
    LOST = auto()


@dataclass(slots=True, eq=False)
class Worker:
    name: str
    group: str
    resources: Mapping[str, float]
    price_per_second: float
    scheduled_at: float | None = None
    joined_at: float | None = None
    has_notice: bool = False


class Autoscaler(Protocol):
    """Adds and removes the workers of a `ReplayEnvironment`, and calls its `request_reconcile`."""

    def reconcile(self) -> None: ...

    def on_worker_event(self, worker: Worker, event: WorkerEvent) -> None: ...

    def on_task_event(self, resources: TaskResources, *, node_state_changed: bool) -> None:
        """Observe that a task arrived or finished, and whether a node became busy or idle, or exited."""


class ReplayEnvironment:
    """Runs one `workload` once. An autoscaler is constructed on it, and then passed to `run`."""

    def __init__(self, workload: Workload) -> None:
        self.now = START_TIME
        self.workers: dict[str, Worker] = {}
        self.scheduler = SchedulerModel(dict.fromkeys(task.resources for task in workload.tasks), self._on_start)
        self.head_price_per_hour = 0.0
        self.workload = workload
        first_arrival = workload.tasks[0].arrival_seconds if workload.tasks else 0.0
        self._offset = START_TIME - (first_arrival if workload.start_seconds is None else workload.start_seconds)
        self._autoscaler: Autoscaler
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._sequence = itertools.count()
        self._reconcile_at = math.inf
        self._capacity: dict[str, int] = {}
        self._scheduled: defaultdict[str, dict[Worker, None]] = defaultdict(dict)
        """By group name, the workers that occupy its capacity, oldest first."""
        self._unscheduled: defaultdict[str, dict[Worker, None]] = defaultdict(dict)
        self._waits = array("d")
        self._costs: defaultdict[str, float] = defaultdict(float)
        self._group_costs: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._end_time = START_TIME if workload.end_seconds is None else workload.end_seconds + self._offset

    def request_reconcile(self, time: float) -> None:
        self._reconcile_at = min(self._reconcile_at, time)

    def add_worker(
        self, name: str, group: str, resources: Mapping[str, float], price_per_hour: float, *, is_running: bool = False
    ) -> None:
        """Create a worker's pod. With `is_running`, which is for the initial workers, it has already joined Ray."""
        if len(self.workers) == MAX_WORKERS:
            raise ReplayInputError(f"The cluster grows past the limit of {MAX_WORKERS:,} workers; lower maxReplicas")
        worker = self.workers[name] = Worker(name, group, resources, price_per_hour / _SECONDS_PER_HOUR)
        self._counts["peak"] = max(self._counts["peak"], len(self.workers))
        if is_running:
            worker.scheduled_at = worker.joined_at = self.now
            self._scheduled[group][worker] = None
            self.scheduler.add_node(name, resources, self.now)
            return
        self._unscheduled[group][worker] = None
        self._schedule_workers(group)
        if worker.scheduled_at is None:
            self._autoscaler.on_worker_event(worker, WorkerEvent.UNSCHEDULABLE)

    def drain_worker(self, name: str) -> None:
        """Stop placing tasks on the worker `name`. Its Ray node exits once it is empty; its pod remains."""
        if node := self.scheduler.nodes.get(name):
            self.scheduler.drain_node(node)
            if not node.runs:
                self._stop_node(node)

    def remove_worker(self, name: str) -> None:
        """Delete the pod `name`. Its tasks restart from their beginning."""
        if node := self.scheduler.nodes.get(name):
            self._stop_node(node)
        worker = self.workers.pop(name)
        self._charge_worker(worker)
        self._counts["cancelled"] += worker.joined_at is None
        self._scheduled[worker.group].pop(worker, None)
        self._unscheduled[worker.group].pop(worker, None)
        self._schedule_workers(worker.group)

    def run(self, autoscaler: Autoscaler) -> ReplayResult:
        """Process events until every task has finished or can never start, and the idle workers have been removed."""
        self._autoscaler, events = autoscaler, self._events
        for group, steps in self.workload.capacity.items():
            for step in steps:
                self._add_event(max(step.time_seconds + self._offset, self.now), self._set_capacity, group, step[1])
        task_count = len(self.workload.tasks)
        if task_count:
            self._add_arrival(0)
        trailing_count = 0
        while trailing_count < _MAX_TRAILING_RECONCILES:
            is_finished = len(self._waits) == task_count
            if events and events[0][0] <= self._reconcile_at and not (is_finished and self._reconcile_at == math.inf):
                self.now, _, handle_event, arguments = heapq.heappop(events)
                handle_event(*arguments)
            elif self._reconcile_at == math.inf:
                break
            else:
                trailing_count = trailing_count + 1 if is_finished or not events else 0
                self.now, self._reconcile_at = self._reconcile_at, math.inf
                autoscaler.reconcile()
        return self._build_result()

    def _add_event(self, time: float, handle_event: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (time, next(self._sequence), handle_event, arguments))

    def _add_arrival(self, index: int) -> None:
        # At equal times an arrival follows every other event, so that it can use the resources of a task that ends.
        time = self.workload.tasks[index].arrival_seconds + self._offset
        heapq.heappush(self._events, (time, 2**62, self._submit_task, (index,)))

    def _submit_task(self, index: int) -> None:
        task, busy_count = self.workload.tasks[index], self._counts["activated"]
        self._end_time = max(self._end_time, self.now)
        self.scheduler.submit_task(TaskRun(task, self.now))
        self._autoscaler.on_task_event(task.resources, node_state_changed=self._counts["activated"] != busy_count)
        if index + 1 < len(self.workload.tasks):
            self._add_arrival(index + 1)

    def _on_start(self, run: TaskRun, node: ModelNode) -> None:
        if not node.runs:
            self._counts["activated"] += 1
            self._charge_idle_time(node)
        if wait_seconds := self.now - run.queued_at:
            run.wait_seconds += wait_seconds
            if worker := self.workers.get(node.name):
                share = max((amount / node.total[name] for name, amount in run.task.resources), default=0.0)
                self._costs["wait"] += wait_seconds * share * worker.price_per_second
        self._add_event(self.now + run.task.duration_seconds, self._finish_run, run, node)

    def _finish_run(self, run: TaskRun, node: ModelNode) -> None:
        if run not in node.runs:  # The node was lost.
            return
        self._waits.append(run.wait_seconds)
        self._end_time = max(self._end_time, self.now)
        self.scheduler.finish_run(run, node, self.now)
        if node.is_draining and not node.runs:
            self._stop_node(node)
        self._autoscaler.on_task_event(run.task.resources, node_state_changed=not node.runs)

    def _stop_node(self, node: ModelNode) -> None:
        if not node.runs:
            self._charge_idle_time(node)
        self._counts["interrupted"] += len(node.runs)
        self.scheduler.remove_node(node, self.now)

    def _schedule_workers(self, group: str) -> None:
        scheduled, unscheduled = self._scheduled[group], self._unscheduled[group]
        startup_seconds = self.workload.group_startup_seconds.get(group, self.workload.startup_seconds)
        while unscheduled and len(scheduled) < self._capacity.get(group, math.inf):
            worker = next(iter(unscheduled))
            del unscheduled[worker]
            scheduled[worker], worker.scheduled_at = None, self.now
            self._add_event(self.now + startup_seconds, self._join_worker, worker)
            self._autoscaler.on_worker_event(worker, WorkerEvent.SCHEDULED)

    def _join_worker(self, worker: Worker) -> None:
        if self.workers.get(worker.name) is worker:
            worker.joined_at = self.now
            self._counts["joined"] += 1
            self.scheduler.add_node(worker.name, worker.resources, self.now)
            self._autoscaler.on_worker_event(worker, WorkerEvent.JOINED)

    def _set_capacity(self, group: str, pod_count: int) -> None:
        """Schedule the waiting pods of `group`, or give notice to its newest ones."""
        self._capacity[group], scheduled = pod_count, self._scheduled[group]
        while len(scheduled) > pod_count:
            worker, _ = scheduled.popitem()
            worker.has_notice = True
            self._add_event(self.now + self.workload.notice_seconds, self._terminate_worker, worker)
            self._autoscaler.on_worker_event(worker, WorkerEvent.NOTICE)
        self._schedule_workers(group)

    def _terminate_worker(self, worker: Worker) -> None:
        if self.workers.get(worker.name) is worker:
            self.remove_worker(worker.name)
            self._autoscaler.on_worker_event(worker, WorkerEvent.LOST)

    def _charge_idle_time(self, node: ModelNode) -> None:
        if worker := self.workers.get(node.name):
            self._costs["idle"] += max(self.now - node.idle_since, 0.0) * worker.price_per_second

    def _charge_worker(self, worker: Worker) -> None:
        if worker.scheduled_at is not None:
            started_at = self.now if worker.joined_at is None else min(worker.joined_at, self.now)
            self._group_costs[worker.group] += max(self.now - worker.scheduled_at, 0.0) * worker.price_per_second
            self._costs["startup"] += max(started_at - worker.scheduled_at, 0.0) * worker.price_per_second

    def _build_result(self) -> ReplayResult:
        """Bill the workers that remain, such as a group's minimum, until the last task finished."""
        self.now = self._end_time
        for worker in self.workers.values():
            self._charge_worker(worker)
            if node := self.scheduler.nodes.get(worker.name):
                self._charge_idle_time(node)
        duration_seconds = self._end_time - START_TIME
        return ReplayResult(
            cost=round(math.fsum(self._group_costs.values()), _COST_DECIMALS),
            idle_cost=round(self._costs["idle"], _COST_DECIMALS),
            startup_cost=round(self._costs["startup"], _COST_DECIMALS),
            head_cost=round(self.head_price_per_hour * duration_seconds / _SECONDS_PER_HOUR, _COST_DECIMALS),
            cost_by_group={name: round(cost, _COST_DECIMALS) for name, cost in sorted(self._group_costs.items())},
            cold_starts=self._counts["joined"],
            cancelled_pods=self._counts["cancelled"],
            peak_workers=self._counts["peak"],
            wait_seconds=summarize_waits(self._waits),
            wait_cost=round(self._costs["wait"], _COST_DECIMALS),
            tasks=len(self.workload.tasks),
            unfinished_tasks=len(self.workload.tasks) - len(self._waits),
            interrupted_tasks=self._counts["interrupted"],
            duration_seconds=round(duration_seconds, 3),
        )
