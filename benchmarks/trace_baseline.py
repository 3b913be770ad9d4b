"""The references of the trace benchmark: Ray's own autoscaler in the replay, and the offline lower bound."""

import itertools
import json
import math
import subprocess
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import highspy

from benchmarks.trace_inputs import WorkerType
from rayward.local.ray_env import ensure_environment
from rayward.simulator.replay.environment import ReplayEnvironment, Worker, WorkerEvent
from rayward.simulator.replay.workload import Task, TaskResources

RAY_VERSION = "2.61.0"
# Ray's defaults: AUTOSCALER_UPDATE_INTERVAL_S, AUTOSCALER_MAX_CONCURRENT_LAUNCHES and idleTimeoutSeconds.
_ROUND_SECONDS, _MAX_LAUNCHES_PER_ROUND, _IDLE_TIMEOUT_SECONDS = 5, 10, 60

type Scheduler = Callable[[str], dict[str, Any]]


@contextmanager
def start_ray_scheduler() -> Iterator[Scheduler]:
    """Yield a function that sends a JSON request to Ray's scheduler. Its replies are cached, as it has no state."""
    command = [ensure_environment(RAY_VERSION) / "bin/python", "-I", Path(__file__).with_name("trace_ray.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        @lru_cache(maxsize=20_000)
        def send_request(request: str) -> dict[str, Any]:
            print(request, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield send_request


class RayAutoscaler:
    """Ray's loop around its scheduler. It omits the rounds that cannot act, and adds no delay for KubeRay."""

    def __init__(
        self, environment: ReplayEnvironment, worker_types: Sequence[WorkerType], scheduler: Scheduler
    ) -> None:
        self._environment, self._scheduler = environment, scheduler
        self._worker_types = {worker_type.name: worker_type for worker_type in worker_types}
        self._queued_groups: deque[str] = deque()
        self._numbers = itertools.count()

    def on_worker_event(self, worker: Worker, event: WorkerEvent) -> None:
        self._request_round(self._environment.now)

    def on_task_event(self, resources: TaskResources, *, node_state_changed: bool) -> None:
        self._request_round(self._environment.now)

    def reconcile(self) -> None:
        environment = self._environment
        nodes = environment.scheduler.nodes
        if environment.scheduler.queues or any(map(self._has_timed_out, nodes)):
            self._run_scheduler()
        for _ in range(min(len(self._queued_groups), _MAX_LAUNCHES_PER_ROUND)):
            worker_type = self._worker_types[self._queued_groups.popleft()]
            name = f"worker-{next(self._numbers)}"
            environment.add_worker(name, worker_type.name, worker_type.resources, worker_type.price_per_hour)
        if idle_times := [node.idle_since for node in nodes.values() if not node.runs]:
            self._request_round(max(min(idle_times) + _IDLE_TIMEOUT_SECONDS, environment.now))

    def _run_scheduler(self) -> None:
        environment = self._environment
        states = {name: self._describe_worker(worker) for name, worker in environment.workers.items()}
        names = sorted(states, key=lambda name: repr(states[name]))
        request = {
            "groups": [(name, worker.resources, worker.max_replicas) for name, worker in self._worker_types.items()],
            "idleTimeoutSeconds": _IDLE_TIMEOUT_SECONDS,
            "workers": [*map(states.get, names), *((group, None, 0) for group in self._queued_groups)],
            "demand": list(environment.scheduler.count_demand().items()),
        }
        reply = self._scheduler(json.dumps(request))
        for index in reply["terminate"]:
            environment.remove_worker(names[index])
            self._request_round(environment.now)
        self._queued_groups += (group for group, count in sorted(reply["launch"].items()) for _ in range(count))

    def _describe_worker(self, worker: Worker) -> tuple[str, list[tuple[str, float]] | None, int]:
        """Return the group, the available resources and an idle time that only tells whether it has timed out."""
        if (node := self._environment.scheduler.nodes.get(worker.name)) is None:
            return worker.group, None, 0
        idle_milliseconds = (_IDLE_TIMEOUT_SECONDS + 1) * 1000 if self._has_timed_out(worker.name) else 0
        return worker.group, [(name, float(amount)) for name, amount in node.available.items()], idle_milliseconds

    def _has_timed_out(self, name: str) -> bool:
        node = self._environment.scheduler.nodes[name]
        return not node.runs and self._environment.now - node.idle_since > _IDLE_TIMEOUT_SECONDS

    def _request_round(self, after: float) -> None:
        # Rounds are half a second out of phase with the whole-second arrivals of a trace.
        self._environment.request_reconcile((math.floor((after - 0.5) / _ROUND_SECONDS) + 1) * _ROUND_SECONDS + 0.5)


def compute_lower_bound(tasks: Sequence[Task], worker_types: Sequence[WorkerType]) -> float:
    """Compute the cost of `tasks` on perfectly packed workers that never start or idle. No schedule costs less."""
    hours_by_shape: defaultdict[TaskResources, float] = defaultdict(float)
    for task in tasks:
        hours_by_shape[task.resources] += task.duration_seconds / 3600
    solver = highspy.Highs()
    solver.silent()
    assigned = defaultdict(list)
    for worker_type in worker_types:
        worker_hours, total = solver.addVariable(obj=worker_type.price_per_hour), worker_type.resources
        shapes = [shape for shape in hours_by_shape if all(amount <= total.get(name, 0) for name, amount in shape)]
        task_hours = {shape: solver.addVariable() for shape in shapes}
        for shape, hours in task_hours.items():
            assigned[shape].append(hours)
        for name, capacity in total.items():
            shares = (dict(shape).get(name, 0) / capacity * hours for shape, hours in task_hours.items())
            solver.addConstr(solver.qsum(shares) <= worker_hours)
    for shape, hours in hours_by_shape.items():
        solver.addConstr(solver.qsum(assigned[shape]) >= hours)
    solver.run()
    return solver.getObjectiveValue()
