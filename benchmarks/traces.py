"""Cost and wait on public traces, under Rayward and under Ray's v2 scheduler: `python -m benchmarks.traces --help`.

Replays are deterministic, so each runs once. Exits with status 1 if a target is missed.
"""

import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import click
import msgspec

from benchmarks.trace_baseline import RayAutoscaler, Scheduler, compute_lower_bound, start_ray_scheduler
from benchmarks.trace_inputs import TRACES
from rayward.api.policy import RayPolicy
from rayward.core.scaling.idle_history import DEFAULT_IDLE_TIMEOUT_SECONDS, GAP_BOUNDS_SECONDS
from rayward.simulator.replay.autoscaler import replay_workload
from rayward.simulator.replay.environment import ReplayEnvironment
from rayward.simulator.replay.result import ReplayResult
from rayward.simulator.replay.workload import Workload
from tests.harness.manifests import build_ray_policy

MAX_EXCESS_RATIO, MAX_REGRET = 0.5, 1.05
_FIXED_TIMEOUTS = (0, *GAP_BOUNDS_SECONDS)
_ADAPTIVE_POLICY = msgspec.convert(build_ray_policy(scaleDown={"idleTimeout": "Adaptive"}), RayPolicy)
_PATH = click.Path(exists=True, dir_okay=False, path_type=Path)


class Comparison(NamedTuple):
    lower_bound: float
    baseline: ReplayResult
    default: ReplayResult
    adaptive: ReplayResult
    best_timeout_seconds: int
    best_fixed: ReplayResult

    def compute_excess_ratio(self, result: ReplayResult) -> float:
        return (result.cost - self.lower_bound) / (self.baseline.cost - self.lower_bound)

    def compute_regret(self, result: ReplayResult) -> float:
        return compute_total_cost(result) / compute_total_cost(self.best_fixed)


def compute_total_cost(result: ReplayResult) -> float:
    """Count a second of a task's wait as much as a second of its running time."""
    return result.cost + result.wait_cost


def find_best_timeout(replay_fixed: Callable[[int], ReplayResult], initial_seconds: int) -> int:
    """Move from `initial_seconds` to a cheaper neighbour in `_FIXED_TIMEOUTS` until there is none."""
    index = _FIXED_TIMEOUTS.index(initial_seconds)
    while True:
        adjacent_timeouts = _FIXED_TIMEOUTS[max(index - 1, 0) : index + 2]
        best_seconds = min(adjacent_timeouts, key=lambda seconds: compute_total_cost(replay_fixed(seconds)))
        if best_seconds == _FIXED_TIMEOUTS[index]:
            return best_seconds
        index = _FIXED_TIMEOUTS.index(best_seconds)


def compare_autoscalers(trace_name: str, workload: Workload, scheduler: Scheduler) -> Comparison:
    trace = TRACES[trace_name]

    @cache
    def replay_fixed(seconds: int) -> ReplayResult:
        return replay_workload(workload, trace.build_manifest(seconds))

    environment = ReplayEnvironment(workload)
    baseline = environment.run(RayAutoscaler(environment, trace.worker_types, scheduler))
    initial_seconds = min(_FIXED_TIMEOUTS, key=lambda seconds: abs(seconds - workload.startup_seconds))
    best_seconds = find_best_timeout(replay_fixed, initial_seconds)
    comparison = Comparison(
        lower_bound=compute_lower_bound(workload.tasks, trace.worker_types),
        baseline=baseline,
        default=replay_fixed(DEFAULT_IDLE_TIMEOUT_SECONDS),
        adaptive=replay_workload(workload, trace.build_manifest(None), [_ADAPTIVE_POLICY]),
        best_timeout_seconds=best_seconds,
        best_fixed=replay_fixed(best_seconds),
    )
    assert not any(result.unfinished_tasks for result in comparison if isinstance(result, ReplayResult))
    return comparison


def print_comparison(title: str, comparison: Comparison) -> None:
    click.echo(f"{title}: lower bound {comparison.lower_bound:,.1f}")
    for name, result in (
        ("Ray", comparison.baseline),
        ("Rayward, 60 s", comparison.default),
        ("Rayward, adaptive", comparison.adaptive),
        (f"Best fixed, {comparison.best_timeout_seconds} s", comparison.best_fixed),
    ):
        click.echo(
            f"  {name:20}cost {result.cost:9,.1f}  mean wait {result.wait_seconds.mean:6.2f} s  "
            f"excess {comparison.compute_excess_ratio(result):.2f} x Ray's  "
            f"cost and wait {comparison.compute_regret(result) - 1:+.1%} of the best fixed"
        )


def check_targets(comparisons: Sequence[Comparison]) -> bool:
    is_excess_met = False
    for name in ("default", "adaptive"):
        pairs = [(comparison, getattr(comparison, name)) for comparison in comparisons]
        ratio = geometric_mean(comparison.compute_excess_ratio(result) for comparison, result in pairs)
        waits = [result.wait_seconds.mean / comparison.baseline.wait_seconds.mean for comparison, result in pairs]
        click.echo(
            f"{name}: excess {ratio:.2f} x Ray's (target {MAX_EXCESS_RATIO}), mean wait {geometric_mean(waits):.2f} x, "
            f"higher in {sum(wait > 1 for wait in waits)} of {len(waits)}"
        )
        is_excess_met |= ratio <= MAX_EXCESS_RATIO and max(waits) <= 1
    regret = max(comparison.compute_regret(comparison.adaptive) for comparison in comparisons)
    click.echo(f"adaptive: at most {regret - 1:+.1%} of the best fixed timeout (target {MAX_REGRET - 1:.0%})")
    return is_excess_met and regret <= MAX_REGRET


@click.command()
@click.option("--llm", type=_PATH, help="AzureLLMInferenceTrace_conv.csv")
@click.option("--images", type=_PATH, help="lora_request_trace.csv")
@click.option("--pods", type=_PATH, help="openb_pod_list_default.csv")
@click.option("--half", default=2, show_default=True, type=click.IntRange(1, 2), help="Tune on 1, and report 2.")
@click.option("--startup", "startup_times", multiple=True, default=(10, 60, 300), type=click.IntRange(1))
def main(half: int, startup_times: tuple[int, ...], **paths: Path | None) -> None:
    """Replay each trace whose file is given, for each start-up time in seconds."""
    if not any(paths.values()):
        raise click.UsageError("Pass the file of at least one trace.")
    comparisons = []
    with start_ray_scheduler() as scheduler:
        for name, tasks in ((name, TRACES[name].read_half(path, half)) for name, path in paths.items() if path):
            for seconds in startup_times:
                started = time.process_time()
                comparisons.append(compare_autoscalers(name, Workload(tasks=tasks, startup_seconds=seconds), scheduler))
                title = (
                    f"{name}, {len(tasks):,} tasks, start-up {seconds} s ({time.process_time() - started:.0f} CPU s)"
                )
                print_comparison(title, comparisons[-1])
    raise SystemExit(not check_targets(comparisons))


if __name__ == "__main__":
    main()
