"""`rayward jobs`."""

import time
from functools import partial

import click

from rayward.cli.kube_flags import KubeFlags, add_kube_flags
from rayward.cli.output import print_value, structured_output_option
from rayward.cli.terminal import apply_style, print_warnings
from rayward.cli.time_flags import TimeType
lazy from rayward.diagnostics.job_runs import build_job_rows, summarize_existing_jobs
lazy from rayward.diagnostics.lookup import list_objects
lazy from rayward.diagnostics.tables import TablePrinter
lazy from rayward.sdk.errors import HistoryUnavailableError
lazy from rayward.sdk.names import resolve_job_name


@click.command("jobs")
@click.argument("name", required=False)
@click.option("--since", type=TimeType(), help="Only jobs created since then: 7d, 90m or a date.")
@click.option("--state", help="Only jobs in this state, such as Running, Succeeded or Failed.")
@click.option("--limit", type=click.IntRange(1, 9999), default=100, show_default=True, help="At most this many jobs.")
@structured_output_option
@add_kube_flags(all_namespaces=True)
def command(
    kube_flags: KubeFlags, name: str | None, since: float | None, state: str | None, limit: int, output: str | None
) -> None:
    """List past and running jobs, newest first, including deleted ones.

    With a name it lists the jobs that have had that name.
    """
    all_namespaces = not kube_flags.namespace
    warnings: list[str] = []
    try:
        jobs = kube_flags.sdk_client.list_job_runs(
            name, since=since, state=state, limit=limit + 1, all_namespaces=all_namespaces
        )
    except HistoryUnavailableError as error:
        existing, warnings = list_objects(kube_flags.client, kube_flags.namespace, kind_name="rayjob")
        name = name and kube_flags.sdk_client.run_operation(partial(resolve_job_name, name=name))
        jobs = summarize_existing_jobs(existing, name=name, since=since, state=state)
        warnings.append(f"Deleted jobs are missing from this list: {error}")
    if len(jobs) > limit:
        warnings.append(f"Only the newest {limit} jobs are listed; raise --limit to see more.")
    if output:
        print_value({"items": jobs[:limit]}, output)
    elif jobs:
        rows = build_job_rows(jobs[:limit], time.time(), show_namespaces=all_namespaces)
        click.echo("\n".join(TablePrinter(show_namespaces=all_namespaces, style=apply_style).align_rows(rows, {})))
    else:
        warnings.insert(0, "No jobs found" + ("." if all_namespaces else f" in namespace {kube_flags.namespace}."))
    print_warnings(warnings)
