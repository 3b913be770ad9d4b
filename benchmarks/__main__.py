"""Runs the same workloads on Rayward and on KubeRay, alternately: `make bench ARGS="--help"`."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from inspect import iscoroutine
from pathlib import Path
from typing import Any, NamedTuple

import click
import uvloop
from rich.console import Console

from benchmarks import (
    baseline,
    fleet,
    gcs_polling,
    history,
    job_command,
    log_collection,
    quota_handover,
    real_ray,
    scalability,
    standby,
)
from benchmarks.operators import (
    BASELINE,
    KUBERAY,
    RAY_VERSION,
    TUNED,
    BenchmarkEnvironment,
    OperatorUnderTest,
    build_kuberay_operators,
    build_noop_operator,
    build_rayward_operator,
    create_environment,
    with_webhook,
)
from benchmarks.report import Results, build_table
from rayward.local import images
from rayward.local.options import Options

REAL_PODS = Options(ray_versions=(RAY_VERSION,))
REAL_PODS_AND_HISTORY = Options(ray_versions=(RAY_VERSION,), host_mounts=images.list_rayward_directories())
# The controller manager is disabled so that it takes no CPU from the measured processes.
API_SERVER = Options(node=False, controller_manager=False)


class BenchmarkScenario(NamedTuple):
    run: Callable[[BenchmarkEnvironment], Any]
    cluster: Options
    compared_operators: tuple[str, ...] = ()
    baseline: Callable[[BenchmarkEnvironment], Any] | None = None
    on_host: bool = False
    webhook: bool = False


SCENARIOS = {
    "cluster": BenchmarkScenario(real_ray.measure_cluster_ready, REAL_PODS, (KUBERAY,), baseline.measure_cluster_ready),
    "first-result": BenchmarkScenario(
        real_ray.measure_first_result, REAL_PODS, (KUBERAY,), baseline.measure_first_result
    ),
    "reaction": BenchmarkScenario(
        real_ray.measure_scale_up_latency, REAL_PODS, (KUBERAY, TUNED), baseline.measure_scale_up_latency
    ),
    "jobs": BenchmarkScenario(real_ray.measure_jobs, REAL_PODS, (KUBERAY,), baseline.measure_jobs),
    "standby": BenchmarkScenario(standby.measure_standby_jobs, REAL_PODS, (KUBERAY,)),
    "first-line": BenchmarkScenario(job_command.measure_first_line, REAL_PODS_AND_HISTORY, (KUBERAY,)),
    "service": BenchmarkScenario(real_ray.measure_service, REAL_PODS, (KUBERAY,), baseline.measure_service),
    "handover": BenchmarkScenario(quota_handover.measure_handover, REAL_PODS, (KUBERAY,)),
    "many-clusters": BenchmarkScenario(
        fleet.measure_many_clusters, API_SERVER, (KUBERAY, TUNED), baseline.measure_many_clusters
    ),
    "large-clusters": BenchmarkScenario(
        fleet.measure_large_clusters, API_SERVER, (TUNED,), baseline.measure_large_clusters
    ),
    "fairness": BenchmarkScenario(fleet.measure_fairness, API_SERVER, (KUBERAY, TUNED)),
    "many-heads": BenchmarkScenario(gcs_polling.measure_many_heads, API_SERVER, on_host=True),
    **{
        f"life-{count}": BenchmarkScenario(
            partial(scalability.measure_cluster_lifecycle, count), Options(node=False), on_host=True
        )
        for count in (100, 1000)
    },
    **{
        f"jobs-{count}": BenchmarkScenario(partial(scalability.measure_job_fleet, count), API_SERVER, on_host=True)
        for count in (20, 200)
    },
    **{
        f"services-{count}": BenchmarkScenario(
            partial(scalability.measure_service_fleet, count), API_SERVER, on_host=True
        )
        for count in (20, 200)
    },
    "history-queries": BenchmarkScenario(history.measure_queries, API_SERVER, on_host=True),
    "history-log": BenchmarkScenario(log_collection.measure_large_log, Options(node=False), on_host=True),
    "history-reaction": BenchmarkScenario(history.measure_scale_up_latency, REAL_PODS),
    "webhook": BenchmarkScenario(scalability.measure_webhook, API_SERVER, webhook=True),
    "check": BenchmarkScenario(scalability.measure_check, API_SERVER),
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--kuberay", "binary", type=click.Path(exists=True, path_type=Path), help="A KubeRay 1.7 operator.")
@click.option("--kuberay-crds", type=click.Path(exists=True, path_type=Path), help="The directory of its CRDs.")
@click.option("--kubectl-ray", type=click.Path(exists=True, resolve_path=True, path_type=Path), help="Its plug-in.")
@click.option("--runs", default=3, show_default=True, type=click.IntRange(1))
def main(
    names: tuple[str, ...], binary: Path | None, kuberay_crds: Path | None, kubectl_ray: Path | None, runs: int
) -> None:
    """Run the named scenarios, or all. Lower is better in every row."""
    if bool(binary) != bool(kuberay_crds):
        raise click.UsageError("--kuberay and --kuberay-crds must be given together")
    kuberay_variants = build_kuberay_operators(binary, kuberay_crds, kubectl_ray) if binary and kuberay_crds else []
    results: Results = defaultdict(lambda: defaultdict(list))
    for scenario in (SCENARIOS[name] for name in names or SCENARIOS):
        rayward_operator = with_webhook(build_rayward_operator()) if scenario.webhook else build_rayward_operator()
        baselines = [build_noop_operator()] if scenario.baseline else []
        variants = [variant for variant in kuberay_variants if variant.name in scenario.compared_operators]
        for operator in [rayward_operator, *baselines, *variants] * runs:
            _run_scenario(scenario, operator, results)
    console = Console()
    console.width = max(console.width, 140)
    console.print(build_table(results))


def _run_scenario(scenario: BenchmarkScenario, operator: OperatorUnderTest, results: Results) -> None:
    with create_environment(operator, scenario.cluster, on_host=scenario.on_host) as environment:
        measurements = (scenario.baseline if operator.name == BASELINE else scenario.run)(environment)
        for metric, value in (uvloop.run(measurements) if iscoroutine(measurements) else measurements).items():
            results[metric][operator.name].append(value)
            click.echo(f"{operator.name}: {metric}: {value:.3g}", err=True)


main()
