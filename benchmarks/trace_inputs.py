"""Converts each public trace to tasks, and defines the cluster that runs them."""

import csv
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from rayward.api.meta import Manifest
from rayward.core.packing.feasibility import estimate_price
from rayward.simulator.replay.workload import Task

GIB = 2**30
_SECONDS_PER_CONTEXT_TOKEN, _SECONDS_PER_GENERATED_TOKEN = 0.0002, 0.04
_FIRST_POD_SECONDS = 115 * 86_400


class WorkerType(NamedTuple):
    cpu: int
    memory_gib: int
    gpu: int
    max_replicas: int

    @property
    def name(self) -> str:
        return f"cpu{self.cpu}-gpu{self.gpu}"

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpu, "memory": self.memory_gib * GIB} | ({"GPU": self.gpu} if self.gpu else {})

    @property
    def price_per_hour(self) -> float:
        return estimate_price({"cpu": self.cpu, "memory": self.memory_gib * GIB, "gpu": self.gpu})


class Trace(NamedTuple):
    convert_row: Callable[[dict[str, str]], Iterator[Task]]
    worker_types: tuple[WorkerType, ...]

    def read_half(self, path: Path, half: int) -> list[Task]:
        """Read the tasks that arrive in the first (`half` is 1) or second half of the trace's duration."""
        with path.open(newline="") as file:
            tasks = sorted(task for row in csv.DictReader(file) for task in self.convert_row(row))
        middle = (tasks[0].arrival_seconds + tasks[-1].arrival_seconds) / 2
        return [task for task in tasks if (task.arrival_seconds < middle) == (half == 1)]

    def build_manifest(self, idle_timeout_seconds: int | None) -> Manifest:
        def build_template(cpu: int, memory_gib: int, gpu: int) -> Manifest:
            limits = {"cpu": cpu, "memory": f"{memory_gib}Gi", "nvidia.com/gpu": gpu}
            container = {"name": "ray", "image": "rayproject/ray:2.61.0", "resources": {"limits": limits}}
            return {"spec": {"containers": [container]}}

        groups = [
            {"groupName": worker.name, "maxReplicas": worker.max_replicas, "template": build_template(*worker[:3])}
            for worker in self.worker_types
        ]
        spec = {
            "enableInTreeAutoscaling": True,
            "autoscalerOptions": {"idleTimeoutSeconds": idle_timeout_seconds},
            "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": build_template(2, 8, 0)},
            "workerGroupSpecs": groups,
        }
        return {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": "trace"}, "spec": spec}


def _parse_time(text: str) -> float:
    return datetime.fromisoformat(f"{text}Z").timestamp()


def _convert_llm_request(row: dict[str, str]) -> Iterator[Task]:
    """The trace has no durations, so they are derived from the token counts. A GPU serves 8 requests at a time."""
    seconds = int(row["ContextTokens"]) * _SECONDS_PER_CONTEXT_TOKEN
    seconds += int(row["GeneratedTokens"]) * _SECONDS_PER_GENERATED_TOKEN
    yield Task(_parse_time(row["TIMESTAMP"]), seconds, (("CPU", 1.0), ("GPU", 0.125)))


def _convert_image_request(row: dict[str, str]) -> Iterator[Task]:
    yield Task(_parse_time(row["gmt_create"]), float(row["exec_time_seconds"]), (("CPU", 1.0), ("GPU", 1.0)))


def _convert_pod(row: dict[str, str]) -> Iterator[Task]:
    """Omit the pods that were never scheduled, which have no duration."""
    if row["scheduled_time"] and int(row["creation_time"]) >= _FIRST_POD_SECONDS:
        amounts = {
            "CPU": int(row["cpu_milli"]) / 1000,
            "GPU": int(row["num_gpu"]) * int(row["gpu_milli"]) / 1000,
            "memory": float(row["memory_mib"]) * 2**20,
        }
        seconds = int(row["deletion_time"]) - int(row["scheduled_time"])
        yield Task(float(row["creation_time"]), seconds, tuple(item for item in amounts.items() if item[1]))


TRACES = frozendict(
    llm=Trace(_convert_llm_request, (WorkerType(8, 32, 1, 32),)),
    images=Trace(_convert_image_request, (WorkerType(8, 32, 1, 32),)),
    # The six most common node types of the cluster in which the trace was recorded.
    pods=Trace(
        _convert_pod,
        tuple(
            WorkerType(*size, max_replicas=64)
            for size in ((96, 384, 8), (104, 512, 2), (32, 256, 0), (16, 120, 2), (96, 512, 0), (128, 768, 8))
        ),
    ),
)
