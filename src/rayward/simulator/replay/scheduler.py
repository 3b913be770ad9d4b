"""A model of how Ray queues tasks and selects their nodes."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from rayward.simulator.replay.workload import RESOURCE_DECIMALS, Task, TaskResources

# Ray's defaults: scheduler_spread_threshold, scheduler_top_k_fraction and max_resource_shapes_per_load_report.
_SPREAD_THRESHOLD = 0.5
_TOP_FRACTION = 0.2
_MAX_REPORTED_SHAPES = 100


@dataclass(slots=True, eq=False)
class TaskRun:
    """A task from its arrival until it finishes."""

    task: Task
    queued_at: float
    wait_seconds: float = 0.0


@dataclass(slots=True, eq=False)
class ModelNode:
    name: str
    total: Mapping[str, float]
    available: dict[str, float]
    rank: float
    """Stands for the node's random ID, by which Ray breaks ties."""
    idle_since: float
    """When it joined, or its latest task finished."""
    is_draining: bool = False
    runs: dict[TaskRun, None] = field(default_factory=dict)

    def can_fit(self, resources: TaskResources) -> bool:
        available = self.available
        for name, amount in resources:  # noqa: SIM110 - A generator doubles the time of the innermost loop.
            if available.get(name, 0.0) < amount:
                return False
        return True


class SchedulerModel:
    """One FIFO queue per resource shape, and Ray's hybrid policy. It calls `on_start` for each task that it places."""

    def __init__(self, shapes: Iterable[TaskResources], on_start: Callable[[TaskRun, ModelNode], None]) -> None:
        self.nodes: dict[str, ModelNode] = {}
        self.queues: dict[TaskResources, deque[TaskRun]] = {}
        self._on_start = on_start
        self._random = random.Random(0)
        self._min_request = _compute_min_request(shapes)
        self._open_nodes: dict[ModelNode, None] = {}
        """The nodes that are not draining and can fit `_min_request`."""

    def count_demand(self) -> dict[TaskResources, int]:
        """Count the queued tasks of the shapes that Ray reports to an autoscaler."""
        return {shape: len(queue) for shape, queue in islice(self.queues.items(), _MAX_REPORTED_SHAPES)}

    def submit_task(self, run: TaskRun) -> bool:
        """Start `run`, or else queue it and return false."""
        resources = run.task.resources
        if resources not in self.queues and (node := self._select_node(resources)):
            self._start_run(run, node)
            return True
        self.queues.setdefault(resources, deque()).append(run)
        return False

    def add_node(self, name: str, resources: Mapping[str, float], now: float) -> None:
        node = self.nodes[name] = ModelNode(name, resources, dict(resources), self._random.random(), now)
        self._fill_node(node)

    def drain_node(self, node: ModelNode) -> None:
        node.is_draining = True
        self._open_nodes.pop(node, None)

    def remove_node(self, node: ModelNode, now: float) -> None:
        """Remove `node`, and submit its tasks again."""
        del self.nodes[node.name]
        self._open_nodes.pop(node, None)
        runs, node.runs = node.runs, {}
        for run in runs:
            run.queued_at = now
            self.submit_task(run)

    def finish_run(self, run: TaskRun, node: ModelNode, now: float) -> None:
        del node.runs[run]
        resources = run.task.resources
        for name, amount in resources:
            node.available[name] = round(node.available[name] + amount, RESOURCE_DECIMALS)
        node.idle_since = now
        if not node.is_draining:
            if resources in self.queues:  # A worker's lease is reused for the next task of the same shape.
                self._start_queued_runs(resources, node)
            self._fill_node(node)

    def _fill_node(self, node: ModelNode) -> None:
        if not node.can_fit(self._min_request):
            return
        self._open_nodes[node] = None
        while node in self._open_nodes and (shape := next(filter(node.can_fit, self.queues), None)) is not None:
            self._start_queued_runs(shape, node)

    def _start_queued_runs(self, resources: TaskResources, node: ModelNode) -> None:
        queue = self.queues[resources]
        while queue and node.can_fit(resources):
            self._start_run(queue.popleft(), node)
        if not queue:
            del self.queues[resources]

    def _start_run(self, run: TaskRun, node: ModelNode) -> None:
        self._on_start(run, node)
        node.runs[run] = None
        for name, amount in run.task.resources:
            node.available[name] = round(node.available[name] - amount, RESOURCE_DECIMALS)
        if not node.can_fit(self._min_request):
            self._open_nodes.pop(node, None)

    def _select_node(self, resources: TaskResources) -> ModelNode | None:
        candidates = [node for node in self._open_nodes if node.can_fit(resources)]
        if len(candidates) <= 1:
            return candidates[0] if candidates else None
        # Only a task without GPUs can have candidates without them, which it prefers.
        candidates = [node for node in candidates if not node.total.get("GPU")] or candidates
        candidates.sort(key=lambda node: (_compute_score(node), node.rank))
        return self._random.choice(candidates[: max(int(len(self.nodes) * _TOP_FRACTION), 1)])


def _compute_score(node: ModelNode) -> float:
    """Compute the higher of the CPU and memory utilization, which counts as 0 below the spread threshold."""
    if not node.runs:
        return 0.0
    utilization = 0.0
    for name in ("CPU", "memory"):
        if total := node.total.get(name):
            utilization = max(utilization, 1 - node.available[name] / total)
    return utilization if utilization >= _SPREAD_THRESHOLD else 0.0


def _compute_min_request(shapes: Iterable[TaskResources]) -> TaskResources:
    """Compute the largest request that is contained in all of `shapes`."""
    requests = [dict(shape) for shape in shapes]
    return tuple((name, min(request.get(name, 0.0) for request in requests)) for name in next(iter(requests), ()))
