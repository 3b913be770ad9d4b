"""Rayward polling 1,000 autoscaling clusters, each with a stub GCS."""

import asyncio
import random
from statistics import median

from benchmarks.fleet_environment import (
    FleetEnvironment,
    create_fleet_environment,
    is_head,
    measure_seconds_until,
    run_concurrently,
    wait_until,
)
from benchmarks.manifests import build_cluster
from benchmarks.operators import BenchmarkEnvironment
from benchmarks.targets import AUTOSCALER_MEMORY
from rayward.api import well_known
from rayward.api.meta import KubeObject, Manifest
from tests.harness.stub_gcs import StubGcs, build_shape

_NAMES = [f"c{number}" for number in range(1000)]
_BUSY, _WITH_A_DRIVER, _IDLE = _NAMES[:50], _NAMES[50:59], _NAMES[-9:]
_QUIET = _NAMES[-18:-9]
_WORKERS = 8
_WARM_UP_SECONDS, _WINDOW_SECONDS = 15, 10


async def measure_many_heads(environment: BenchmarkEnvironment) -> dict[str, float]:
    heads: dict[str, StubGcs] = {}

    def start_head(pod: KubeObject, ip: str) -> None:
        heads[pod.metadata.labels[well_known.CLUSTER]] = StubGcs(ip, head=pod.metadata.name)

    baseline_mebibytes = environment.read_peak_mebibytes()
    async with create_fleet_environment(environment) as fleet, asyncio.TaskGroup() as tasks:
        fleet.on_head = start_head
        await run_concurrently(map(_build_manifest, _NAMES), fleet.create)
        await wait_until(lambda: len(fleet.clusters.list_by_index("ready")) == len(_NAMES))
        await wait_until(lambda: all(gcs.reports for gcs in heads.values()))
        for name in (*_BUSY, *_WITH_A_DRIVER):
            heads[name].set_drivers(heads[name].head)
        load_task = tasks.create_task(_keep_busy(fleet, heads))
        await asyncio.sleep(_WARM_UP_SECONDS)
        cpu = environment.read_cpu_seconds()
        await asyncio.sleep(_WINDOW_SECONDS)
        cores = (environment.read_cpu_seconds() - cpu) / _WINDOW_SECONDS
        driver_latencies = [await _measure_scale_up_latency(fleet, name, heads[name]) for name in _WITH_A_DRIVER]
        idle_latencies = [await _measure_scale_up_latency(fleet, name, heads[name]) for name in _IDLE]
        quiet_latencies = [
            await _measure_scale_up_latency(fleet, name, heads[name], starts_driver=True) for name in _QUIET
        ]
        load_task.cancel()
    for gcs in heads.values():
        gcs.close()
    return {
        AUTOSCALER_MEMORY: (environment.read_peak_mebibytes() - baseline_mebibytes) / len(_NAMES),
        "1,000 autoscaling clusters, 50 busy: operator cores": cores,
        "1,000 autoscaling clusters: peak memory (MiB)": environment.read_peak_mebibytes(),
        "1,000 autoscaling clusters: demand to pod, with a driver (s)": median(driver_latencies),
        "1,000 autoscaling clusters: demand to pod, in a quiet cluster; the target is 0.5 (s)": median(quiet_latencies),
        "1,000 autoscaling clusters: demand to pod, from a detached actor with no driver (s)": median(idle_latencies),
    }


def _build_manifest(name: str) -> Manifest:
    manifest = build_cluster(name, 0, enableInTreeAutoscaling=True)
    if name in _BUSY:
        manifest["spec"]["workerGroupSpecs"][0] |= dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), _WORKERS)
    return manifest


async def _keep_busy(fleet: FleetEnvironment, heads: dict[str, StubGcs]) -> None:
    """Mark every worker as busy, and change the number of pending tasks ten times per second."""
    for name in _BUSY:
        for pod in fleet.pods.list_by_index(name):
            if not is_head(pod):
                heads[name].add_node(pod.metadata.name)
                heads[name].set_busy(pod.metadata.name)
    while True:
        for name in _BUSY:
            heads[name].set_demand({build_shape(CPU=1): random.randint(100, 1000)})
        await asyncio.sleep(0.1)


async def _measure_scale_up_latency(
    fleet: FleetEnvironment, name: str, gcs: StubGcs, *, starts_driver: bool = False
) -> float:
    """With `starts_driver`, the demand appears in the same instant as its driver, which is the worst case."""

    def submit_task() -> None:
        if starts_driver:
            gcs.set_drivers(gcs.head)
        gcs.set_demand({build_shape(CPU=1): 1})

    await asyncio.sleep(random.uniform(0.2, 0.7))
    return await measure_seconds_until(asyncio.to_thread(submit_task), lambda: len(fleet.pods.list_by_index(name)) > 1)
