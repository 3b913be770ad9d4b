"""`rayward simulate`."""

import sys
import time
from collections.abc import Sequence
from functools import partial

import click
from click.core import ParameterSource

from rayward.cli.completion import complete_names
from rayward.cli.kube_flags import KubeFlags, add_kube_flags
from rayward.cli.output import format_diagnostic, print_value, structured_output_option
from rayward.cli.time_flags import TimeType
lazy from rayward.api import kinds
lazy from rayward.api.meta import KubeObject
lazy from rayward.api.policy import RayPolicy
lazy from rayward.api.validation import ValidationContext
lazy from rayward.diagnostics.formatting import format_single_line
lazy from rayward.diagnostics.lookup import parse_kinds, split_name
lazy from rayward.diagnostics.simulation.results import replay_variant
lazy from rayward.diagnostics.simulation.sources import fetch_cluster, fetch_samples, select_cluster
lazy from rayward.diagnostics.simulation.text import render_results
lazy from rayward.manifests.checker import check_files
lazy from rayward.simulator.replay.errors import ReplayInputError
lazy from rayward.simulator.replay.recording import RecordedSample, infer_workload
lazy from rayward.simulator.replay.trace_csv import read_trace
lazy from rayward.simulator.replay.variants import Setting, build_variants, parse_settings
lazy from rayward.simulator.replay.workload import Workload

_FILE = click.Path(exists=True, allow_dash=True, dir_okay=False)
_FILE_OR_DIRECTORY = click.Path(exists=True, allow_dash=True)


def _parse_settings(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[list[Setting]]:
    try:
        return [parse_settings(text) for text in texts]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command("simulate")
@click.argument("name", required=False, shell_complete=complete_names)
@click.option("--since", type=TimeType(), default="7d", show_default=True, help="A duration before now, or a UTC date.")
@click.option("--until", type=TimeType(), help="The end of the period, in the same form. Now by default.")
@click.option(
    "-f", "--filename", "paths", type=_FILE_OR_DIRECTORY, multiple=True, help="The cluster's manifest and RayPolicies."
)
@click.option(
    "--trace",
    "trace_path",
    type=_FILE,
    help="A CSV file with the columns arrival_seconds, duration_seconds, cpu, and optionally gpu and memory.",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="[GROUP.]FIELD=VALUE,...",
    callback=_parse_settings,
    help="Replay each value, such as idleTimeoutSeconds=10,30,adaptive. Several options combine.",
)
@click.option("--policy", "policy_paths", type=_FILE, multiple=True, help="Replay with the RayPolicies in this file.")
@structured_output_option
@add_kube_flags()
def command(
    kube_flags: KubeFlags,
    name: str | None,
    since: float,
    until: float | None,
    paths: tuple[str, ...],
    trace_path: str | None,
    settings: list[list[Setting]],
    policy_paths: tuple[str, ...],
    output: str | None,
) -> None:
    """Replay a workload through the autoscaler, and show its cost and wait.

    Replays the recorded demand of the RayCluster NAME, or --trace on the manifest in -f, which needs no Kubernetes
    cluster. Nothing is changed.
    """
    if not (name or (paths and trace_path)):
        raise click.UsageError("Pass a cluster's NAME, or both -f and --trace.")
    has_since = click.get_current_context().get_parameter_source("since") is not ParameterSource.DEFAULT
    if trace_path and (has_since or until is not None):
        raise click.UsageError("--since and --until select recorded demand, and do not apply to --trace.")
    if [*paths, trace_path, *policy_paths].count("-") > 1:
        raise click.UsageError("Only one file can be standard input.")
    until = min(time.time(), sys.float_info.max if until is None else until)
    if since > until:
        raise click.UsageError("--since is later than --until, or than now.")
    name = _parse_cluster_name(name) if name else ""
    try:
        source = select_cluster(_read_objects(paths), name) if paths else None
        policy_files = {click.format_filename(path): _read_policies(path) for path in policy_paths}
        samples: list[RecordedSample] = []
        if trace_path:
            with click.open_file(trace_path, "rb") as file:
                tasks, notes = read_trace(file, click.format_filename(trace_path))
            workload = Workload(tasks=tasks)
        else:
            samples = kube_flags.sdk_client.run_operation(partial(fetch_samples, name=name, since=since, until=until))
            workload, notes = infer_workload(samples, since, until)
        source = source or fetch_cluster(kube_flags.client, kube_flags.namespace, name, samples)
        variants = build_variants(source.cluster, source.policies, workload, settings, policy_files)
        results = [replay_variant(variant, [*notes, *source.notes]) for variant in variants]
    except ReplayInputError as error:
        raise click.ClickException(format_single_line(str(error))) from None
    if output:
        print_value(results, output)
    else:
        click.echo("\n".join(render_results(results)))


def _parse_cluster_name(target: str) -> str:
    kind_name, name = split_name(target)
    if kinds.RAY_CLUSTER not in parse_kinds(kind_name):
        raise click.UsageError(f"{target} is not a RayCluster. `rayward status` shows the name of its cluster.")
    return name


def _read_objects(paths: Sequence[str]) -> list[KubeObject]:
    result = check_files(paths, ValidationContext(gates_known=False))
    for diagnostic in result.diagnostics:
        click.echo(format_diagnostic(diagnostic), err=True)
    if result.count_severity("error"):
        sys.exit(1)
    return [source.resource for source in result.valid_objects]


def _read_policies(path: str) -> list[RayPolicy]:
    policies = [resource for resource in _read_objects([path]) if isinstance(resource, RayPolicy)]
    if not policies:
        raise ReplayInputError(f"{click.format_filename(path)} has no RayPolicy")
    return policies
