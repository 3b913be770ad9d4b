"""One autoscaling decision, by Rayward and by Ray's v2 scheduler: `python -m benchmarks.planning`.

Rayward is timed from the bytes of the GCS's reply to the finished plan, with default settings, and solves each instance
once. Times are CPU seconds, to limit the effect of other load. Exits with status 1 if a target is missed.
"""

import base64
import gc
import json
import secrets
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import click

from benchmarks.planning_bound import compute_lower_bound
from benchmarks.planning_input import build_planning_input
from benchmarks.planning_instances import ProblemInstance, format_group_name, generate_instance, generate_small_instance
from rayward.local.ray_env import ensure_environment

RAY_VERSION = "2.61.0"
LARGE = {"nodes": 1000, "requests": 10_000, "shapes": 50, "groups": 16}
HUGE = {"nodes": 2000, "requests": 100_000, "shapes": 100, "groups": 20}
SMALL_INSTANCES = 60
MIN_SPEEDUP, MAX_TIME_RATIO, MAX_MEAN_COST, MAX_WORST_COST = 200, 5, 1.04, 1.20


class Measurement(NamedTuple):
    seconds: float
    cost: float
    """The launch cost divided by its lower bound."""


class ResultRow(NamedTuple):
    rayward_runs: list[Measurement]
    ray_runs: list[Measurement | None]
    """None for a run in which Ray reached the time limit."""


def run_rayward(problem: ProblemInstance) -> tuple[float, float]:
    planning_input = build_planning_input(problem)
    gc.collect()
    start = time.process_time()
    launch = planning_input.decide_plan()
    return time.process_time() - start, problem.compute_cost(launch)


def run_ray(problems: Sequence[ProblemInstance], limit: float) -> list[tuple[float, float] | None]:
    jobs = [
        {
            "reply": base64.b64encode(build_planning_input(problem).reply).decode(),
            "groups": {format_group_name(index): pod.resources for index, pod in enumerate(problem.groups)},
            "limit": limit,
        }
        for problem in problems
    ]
    command = [ensure_environment(RAY_VERSION) / "bin/python", "-I", Path(__file__).with_name("planning_ray.py")]
    lines = subprocess.check_output(command, input="\n".join(map(json.dumps, jobs)), text=True).splitlines()
    return [
        response and (response["seconds"], problem.compute_cost(response["launch"]))
        for problem, response in zip(problems, map(json.loads, lines), strict=True)
    ]


def measure_instances(problems: Sequence[ProblemInstance], ray_instance_count: int, limit: float) -> ResultRow:
    rayward_runs, ray_runs = list(map(run_rayward, problems)), run_ray(problems[:ray_instance_count], limit)
    bounds = list(map(compute_lower_bound, problems))
    return ResultRow(
        [Measurement(seconds, cost / bound) for (seconds, cost), bound in zip(rayward_runs, bounds, strict=True)],
        [run and Measurement(run[0], run[1] / bound) for run, bound in zip(ray_runs, bounds, strict=False)],
    )


def compute_median_seconds(runs: Sequence[Measurement | None], limit: float) -> float:
    return median(run.seconds if run else limit for run in runs)


def format_cells(runs: Sequence[Measurement | None], limit: float) -> str:
    costs = [run.cost for run in runs if run]
    duration = f"{'' if all(runs) else 'over '}{compute_median_seconds(runs, limit) * 1000:,.1f} ms"
    return f"{duration} | {f'{mean(costs):.3f}, {max(costs):.3f}' if costs else 'none'}"


@click.command(help=__doc__)
@click.option("--seed", type=int, help="The first seed. Random by default.")
@click.option("--repeats", default=3, type=click.IntRange(1), show_default=True, help="Instances of each large size.")
@click.option("--ray-limit", default=120, type=click.FloatRange(1), show_default=True, help="CPU seconds for Ray.")
def main(seed: int | None, repeats: int, ray_limit: float) -> None:
    seed = secrets.randbelow(10**9) if seed is None else seed
    cold_start_seconds, _ = run_rayward(generate_instance(seed - 1, **LARGE))
    print(f"Seed {seed}. The first large decision, which loads the solver, took {cold_start_seconds * 1000:,.0f} ms.\n")
    print("| Instances | Ray: median time | Cost over bound: mean, worst | Rayward: median time | Cost over bound |")
    print("|---|---|---|---|---|")

    def print_row(title: str, problems: list[ProblemInstance], ray_instance_count: int) -> ResultRow:
        result = measure_instances(problems, ray_instance_count, ray_limit)
        ray_cells, rayward_cells = (format_cells(runs, ray_limit) for runs in (result.ray_runs, result.rayward_runs))
        print(f"| {title} | {ray_cells} | {rayward_cells} |", flush=True)
        return result

    title = "{nodes:,} nodes, {requests:,} requests, {shapes} shapes, {groups} groups"
    large = print_row(title.format(**LARGE), [generate_instance(seed + n, **LARGE) for n in range(repeats)], repeats)
    huge = print_row(title.format(**HUGE), [generate_instance(seed + n, **HUGE) for n in range(repeats)], 1)
    small_instances = [generate_small_instance(seed + n, gpus=n % 2 == 0) for n in range(SMALL_INSTANCES)]
    small = print_row(
        f"{SMALL_INSTANCES} empty clusters, 50 to 600 requests, half with GPUs", small_instances, SMALL_INSTANCES
    )

    large_seconds = compute_median_seconds(large.rayward_runs, ray_limit)
    speed_up = compute_median_seconds(large.ray_runs, ray_limit) / large_seconds
    ratio = compute_median_seconds(huge.rayward_runs, ray_limit) / large_seconds
    costs = [run.cost for run in small.rayward_runs]
    targets = {
        f"The first row is {speed_up:,.0f} times faster than Ray (at least {MIN_SPEEDUP})": speed_up >= MIN_SPEEDUP,
        f"The second takes {ratio:.1f} times as long as the first (at most {MAX_TIME_RATIO})": ratio <= MAX_TIME_RATIO,
        f"The third costs {mean(costs):.3f} of the bound (at most {MAX_MEAN_COST})": mean(costs) <= MAX_MEAN_COST,
        f"Its worst costs {max(costs):.3f} (at most {MAX_WORST_COST})": max(costs) <= MAX_WORST_COST,
    }
    print("", *(f"{'met' if met else 'MISSED':7}{text}" for text, met in targets.items()), sep="\n")
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    main()
