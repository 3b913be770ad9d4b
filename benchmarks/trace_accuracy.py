"""Runs a short part of a trace on real Ray and in the replay: `python -m benchmarks.trace_accuracy FILE`."""

import json
import subprocess
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import click
import msgspec

from benchmarks.manifests import build_sized_spec
from benchmarks.operators import IMAGE, RAY_VERSION, build_rayward_operator, create_environment
from benchmarks.ray_environment import TIMEOUT_SECONDS, start_driver_on_head
from benchmarks.trace_inputs import TRACES
from rayward.api import kinds
from rayward.api.meta import Manifest
from rayward.api.policy import RayPolicy
from rayward.local.options import Options
from rayward.simulator.replay.autoscaler import replay_workload
from rayward.simulator.replay.workload import Task, Workload
from tests.harness.client import BlockingKubeClient
from tests.harness.fixtures import create_test_namespace
from tests.harness.manifests import build_ray_policy, build_resource
from tests.harness.polling import wait_until

_TASK_COUNT, _WINDOW_SECONDS, _SPEEDUP = 24, 320, 4
_MAX_ERROR = 0.1
_SUBMISSION_PROGRAM = """
@ray.remote(num_cpus=1)
def run_task(seconds):
    started_at = time.time()
    time.sleep(seconds)
    return started_at, os.environ["RAY_CLOUD_INSTANCE_ID"]

origin, submissions = time.time(), []
for arrival, seconds in {tasks}:
    time.sleep(max(origin + arrival - time.time(), 0))
    submissions.append((time.time(), run_task.remote(seconds)))
[(submitted_at, *ray.get(reference)) for submitted_at, reference in submissions]
"""


class RealRun(NamedTuple):
    task_runs: list[tuple[float, float, str]]
    """The submission time, start time and pod of each task."""
    pod_times: dict[str, dict[str, float]]
    """By pod name and type of watch event, when the event arrived."""


def select_tasks(path: Path) -> list[Task]:
    """Select the first `_TASK_COUNT` requests of the second half that arrive within `_WINDOW_SECONDS`."""
    tasks = TRACES["images"].read_half(path, 2)
    windows = (tasks[index : index + _TASK_COUNT] for index in range(len(tasks)))
    window = next(window for window in windows if window[-1][0] - window[0][0] <= _WINDOW_SECONDS)
    return [Task((task[0] - window[0][0]) / _SPEEDUP, task[1] / _SPEEDUP, (("CPU", 1.0),)) for task in window]


def build_manifest() -> Manifest:
    spec = build_sized_spec(0, enableInTreeAutoscaling=True)
    group = spec["workerGroupSpecs"][0]
    group |= {"maxReplicas": 4, "idleTimeoutSeconds": 8}
    # Stands for the provisioning of a node.
    group["template"]["spec"]["initContainers"] = [{"name": "delay", "image": IMAGE, "command": ["sleep", "5"]}]
    return build_resource("RayCluster", "c", spec)


@contextmanager
def _watch_workers(kube: BlockingKubeClient) -> Generator[dict[str, dict[str, float]]]:
    path = f"{kinds.POD.build_path(kube.namespace)}?watch=1&labelSelector=ray.io/node-type=worker"
    pod_times: dict[str, dict[str, float]] = {}

    def record_events() -> None:
        for event in map(json.loads, watch.stdout or ()):
            pod_times.setdefault(event["object"]["metadata"]["name"], {})[event["type"]] = time.time()

    argv = [*kube.cluster.kubectl_argv, "get", "--raw", path]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as watch, ThreadPoolExecutor() as executor:
        executor.submit(record_events)
        try:
            yield pod_times
        finally:
            watch.kill()


def run_on_ray(tasks: Sequence[Task]) -> RealRun:
    with (
        create_environment(build_rayward_operator(), Options(ray_versions=(RAY_VERSION,))) as environment,
        create_test_namespace(environment.cluster) as kube,
        _watch_workers(kube) as pod_times,
    ):
        kube.create(build_manifest())
        wait_until(lambda: kube.get_status(kinds.RAY_CLUSTER, "c")["state"] == "ready", TIMEOUT_SECONDS)
        with start_driver_on_head(kube) as driver:
            task_runs = driver(_SUBMISSION_PROGRAM.format(tasks=[task[:2] for task in tasks]))
            wait_until(lambda: all("DELETED" in times for times in list(pod_times.values())), 60)
    return RealRun(task_runs, pod_times)


def compare_with_replay(tasks: Sequence[Task], run: RealRun) -> bool:
    """Print the real and the replayed figures, and return whether both errors are within the target."""
    first_starts = {pod: started_at for _, started_at, pod in sorted(run.task_runs, key=lambda task: -task[1])}
    startup_seconds = median(started_at - run.pod_times[pod]["ADDED"] for pod, started_at in first_starts.items())
    manifest = build_manifest()
    prices = [{"name": manifest["spec"]["workerGroupSpecs"][0]["groupName"], "pricePerHour": 3600}]
    policy = msgspec.convert(build_ray_policy(groups=prices), RayPolicy)
    result = replay_workload(Workload(tasks=tasks, startup_seconds=startup_seconds), manifest, [policy])
    figures = {
        "Cost (pod-seconds)": (sum(times["DELETED"] - times["ADDED"] for times in run.pod_times.values()), result.cost),
        "Mean wait (s)": (mean(task[1] - task[0] for task in run.task_runs), result.wait_seconds.mean),
    }
    replayed_pod_count = result.cold_starts + result.cancelled_pods
    click.echo(f"Median start-up: {startup_seconds:.1f} s. Pods: {len(run.pod_times)}, replayed {replayed_pod_count}")
    for name, (real, replayed) in figures.items():
        click.echo(f"{name}: {real:.2f}, replayed {replayed:.2f}, error {replayed / real - 1:+.1%}")
    return all(abs(replayed / real - 1) <= _MAX_ERROR for real, replayed in figures.values())


@click.command()
@click.argument("path", metavar="lora_request_trace.csv", type=click.Path(exists=True, path_type=Path))
def main(path: Path) -> None:
    """Report the error of the replay's cost and wait. Exits with status 1 if one is above 10%."""
    tasks = select_tasks(path)
    raise SystemExit(not compare_with_replay(tasks, run_on_ray(tasks)))


if __name__ == "__main__":
    main()
