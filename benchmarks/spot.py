"""Replays spot availability traces with and without the return to the preferred group.

`python -m benchmarks.spot DIRECTORY`, where DIRECTORY is `availability` of github.com/skypilot-org/spot-traces.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import click
import msgspec

from rayward.api.meta import Manifest
from rayward.api.policy import RayPolicy
from rayward.simulator.replay.autoscaler import replay_workload
from rayward.simulator.replay.result import ReplayResult
from rayward.simulator.replay.workload import CapacityStep, Task, Workload

SPOT_PRICE, ON_DEMAND_PRICE = 1.0, 3.0
# The pause between a slot's tasks is shorter than the idle timeout, so that no worker of a steady cluster times out.
PAUSE_SECONDS, IDLE_TIMEOUT_SECONDS = 30, 60


class Trace(NamedTuple):
    name: str
    interval_seconds: float
    instance_counts: Mapping[str, Sequence[int]]
    """By zone, the available instances in each interval. Each zone is a worker group."""
    slot_count: int
    """The number of instances that the trace's authors requested, and of concurrent tasks in the replay."""

    @property
    def total_counts(self) -> list[int]:
        return [min(sum(counts), self.slot_count) for counts in zip(*self.instance_counts.values(), strict=False)]

    @property
    def availability(self) -> float:
        return fmean(self.total_counts) / self.slot_count


def load_traces(paths: Iterable[Path], half: int, *, by_region: bool) -> Iterator[Trace]:
    """Load the first or second `half` of each of `paths`. With `by_region`, a region's zones form one trace."""
    zones: dict[tuple[Path, str, str], dict[str, Path]] = defaultdict(dict)
    for path in sorted(paths):
        zone, instance_type = path.stem.split("_", 1)
        zones[path.parent, zone[:-1] if by_region else zone, instance_type][zone] = path
    for (directory, location, instance_type), zone_paths in zones.items():
        contents = {zone: json.loads(path.read_text()) for zone, path in zone_paths.items()}
        middle = min(len(content["data"]) for content in contents.values()) // 2
        window = slice(middle) if half == 1 else slice(middle, None)
        yield Trace(
            name=f"{directory.name.removeprefix('aws-')} {location} {instance_type}",
            interval_seconds=next(iter(contents.values()))["metadata"]["gap_seconds"],
            instance_counts={zone: content["data"][window] for zone, content in contents.items()},
            slot_count=int(directory.parent.name.removesuffix("-node")),
        )


def build_workload(trace: Trace, startup_seconds: float, period_seconds: int) -> Workload:
    """Build a steady load: each slot gets a task every `period_seconds`, and the slots are evenly staggered."""
    capacity = {
        zone: [
            CapacityStep(index * trace.interval_seconds, count)
            for index, count in enumerate(counts)
            if not index or count != counts[index - 1]
        ]
        for zone, counts in trace.instance_counts.items()
    }
    spacing = period_seconds / trace.slot_count
    tasks = [
        Task(number * spacing, period_seconds - PAUSE_SECONDS, (("GPU", 1.0),))
        for number in range(int(len(trace.total_counts) * trace.interval_seconds / spacing))
    ]
    return Workload(tasks=tasks, startup_seconds=startup_seconds, capacity=capacity)


def build_cluster(group_names: Iterable[str], max_replicas: int) -> Manifest:
    def build_template(**limits: str) -> Manifest:
        resources = {"limits": {"cpu": "8", "memory": "32Gi", **limits}}
        return {"spec": {"containers": [{"name": "ray", "image": "rayproject/ray:2.61.0", "resources": resources}]}}

    groups = [
        {
            "groupName": name,
            "minReplicas": 0,
            "maxReplicas": max_replicas,
            "template": build_template(**{"nvidia.com/gpu": "1"}),
        }
        for name in group_names
    ]
    spec = {
        "enableInTreeAutoscaling": True,
        "autoscalerOptions": {"idleTimeoutSeconds": IDLE_TIMEOUT_SECONDS},
        "headGroupSpec": {"rayStartParams": {"num-cpus": "0"}, "template": build_template()},
        "workerGroupSpecs": groups,
    }
    return {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": "spot"}, "spec": spec}


def replay_trace(trace: Trace, workload: Workload, **policy_fields: object) -> ReplayResult:
    prices = dict.fromkeys(trace.instance_counts, SPOT_PRICE) | {"on-demand": ON_DEMAND_PRICE}
    groups = [{"name": name, "pricePerHour": price} for name, price in prices.items()]
    policy = msgspec.convert({"metadata": {"name": "spot"}, "spec": {"groups": groups, **policy_fields}}, RayPolicy)
    return replay_workload(workload, build_cluster(prices, 4 * trace.slot_count), [policy])


def compute_lower_bound(trace: Trace, workload: Workload) -> float:
    """Compute the cost of the tasks' run time alone, with spot instances whenever the trace has them."""
    price = trace.availability * SPOT_PRICE + (1 - trace.availability) * ON_DEMAND_PRICE
    return price * sum(task.duration_seconds for task in workload.tasks) / 3600


@click.command()
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--half", default=2, show_default=True, type=click.IntRange(1, 2), help="Tune on 1, and report 2.")
@click.option("--startup-seconds", "startups", multiple=True, default=(10, 60, 300), show_default=True, type=float)
@click.option("--period-seconds", default=1800, show_default=True, type=click.IntRange(2 * PAUSE_SECONDS))
@click.option("--pattern", default="*-node/*/*.json", show_default=True, help="The traces, relative to DIRECTORY.")
@click.option("--by-region", is_flag=True, help="Give the cluster a spot group in each zone of a region.")
def main(
    directory: Path, half: int, startups: Sequence[float], period_seconds: int, pattern: str, by_region: bool
) -> None:
    """Print one JSON line per trace and start-up time. Each pair holds the value without the return, then with it."""
    for trace in load_traces(directory.glob(pattern), half, by_region=by_region):
        for startup_seconds in startups:
            workload = build_workload(trace, startup_seconds, period_seconds)
            before, after = (
                replay_trace(trace, workload, fallback={"returnToPreferred": enabled}) for enabled in (False, True)
            )
            row = {
                "trace": trace.name,
                "slots": trace.slot_count,
                "availability": round(trace.availability, 3),
                "startupSeconds": startup_seconds,
                "saving": round(1 - after.cost / before.cost, 3),
                "maxSaving": round(1 - compute_lower_bound(trace, workload) / before.cost, 3),
                "cost": [round(before.cost, 1), round(after.cost, 1)],
                "meanWaitSeconds": [before.wait_seconds.mean, after.wait_seconds.mean],
                "interruptedTasks": [before.interrupted_tasks, after.interrupted_tasks],
                "tasks": len(workload.tasks),
            }
            click.echo(json.dumps(row))


if __name__ == "__main__":
    main()
