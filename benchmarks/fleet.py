"""Fleet scenarios that run on every operator."""

import asyncio

from benchmarks import targets
from benchmarks.fleet_environment import (
    FleetEnvironment,
    create_fleet_environment,
    measure_seconds_until,
    run_concurrently,
    wait_until,
)
from benchmarks.manifests import build_cluster
from benchmarks.operators import BenchmarkEnvironment

# Long enough to include the work that an operator defers, such as delayed status writes.
_COOLDOWN_SECONDS = 12


async def measure_many_clusters(environment: BenchmarkEnvironment) -> dict[str, float]:
    async with create_fleet_environment(environment) as fleet:
        writes, cpu = await fleet.count_writes(), environment.read_cpu_seconds()
        seconds = await _measure_fleet_startup(fleet, 1000, 3)
        await asyncio.sleep(_COOLDOWN_SECONDS)
        return {
            targets.MANY_CLUSTERS: seconds,
            targets.MANY_CPU: environment.read_cpu_seconds() - cpu,
            targets.MANY_MEMORY: environment.read_peak_mebibytes(),
            targets.MANY_WRITES: (await fleet.count_writes() - writes) / 1000,
        }


async def measure_large_clusters(environment: BenchmarkEnvironment) -> dict[str, float]:
    async with create_fleet_environment(environment) as fleet:
        return {
            targets.LARGE_CLUSTERS: await _measure_fleet_startup(fleet, 200, 99),
            targets.LARGE_MEMORY: environment.read_peak_mebibytes(),
        }


async def measure_fairness(environment: BenchmarkEnvironment) -> dict[str, float]:
    async with create_fleet_environment(environment) as fleet:
        await run_concurrently((build_cluster("huge", 0), build_cluster("small", 0)), fleet.create)
        await wait_until(lambda: len(fleet.clusters.list_by_index("ready")) == 2)
        await fleet.resize_cluster("huge", 2000)
        await wait_until(lambda: len(fleet.pods.list_by_index("huge")) > 100)
        seconds = await measure_seconds_until(
            fleet.resize_cluster("small", 1), lambda: len(fleet.pods.list_by_index("small")) == 2
        )
        return {targets.FAIRNESS: seconds}


async def _measure_fleet_startup(fleet: FleetEnvironment, clusters: int, workers: int) -> float:
    creating = run_concurrently((build_cluster(f"c{number}", workers) for number in range(clusters)), fleet.create)
    expected_counts = clusters, clusters * (workers + 1)
    return await measure_seconds_until(
        creating, lambda: (len(fleet.clusters.list_by_index("ready")), fleet.started) == expected_counts
    )
