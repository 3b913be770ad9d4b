"""`rayward cost`."""

from contextlib import suppress
lazy from datetime import UTC, datetime

import click
lazy import msgspec

from rayward.cli.kube_flags import KubeFlags, add_kube_flags
from rayward.cli.output import print_value
from rayward.cli.terminal import print_warnings
from rayward.cli.time_flags import TimeType
lazy from rayward.api.validation.names import is_qualified_name
lazy from rayward.diagnostics.cost import render_cost_csv, render_cost_table
lazy from rayward.sdk.cost import CostReport
lazy from rayward.sdk.errors import HistoryUnavailableError, PermissionDeniedError

_GROUPINGS = ("namespace", "job", "cluster", "group")
_LABEL_PREFIX = "label:"
_TABLE_ROW_LIMIT = 100


def _validate_grouping(ctx: click.Context, param: click.Parameter, by: str) -> str:
    if by not in _GROUPINGS and not (
        by.startswith(_LABEL_PREFIX) and is_qualified_name(by.removeprefix(_LABEL_PREFIX))
    ):
        raise click.BadParameter(f"{by[:80]!r} is not {', '.join(_GROUPINGS)}, or label:KEY with a valid label key")
    return by


@click.command("cost")
@click.option("--since", type=TimeType(), default="7d", show_default=True, help="A duration before now, or a UTC date.")
@click.option("--until", type=TimeType(), help="The end of the range, in the same form. Now by default.")
@click.option(
    "--by",
    default="namespace",
    show_default=True,
    callback=_validate_grouping,
    metavar="namespace|job|cluster|group|label:KEY",
    help="What each row is.",
)
@click.option(
    "-o", "--output", type=click.Choice(["table", "json", "yaml", "csv"]), default="table", help="The format."
)
@click.option(
    "--limit",
    type=click.IntRange(1, 2**31 - 1),
    help=f"Show only the highest rows. {_TABLE_ROW_LIMIT} in a table, and all in other formats.",
)
@add_kube_flags(all_namespaces=True)
def command(kube_flags: KubeFlags, since: float, until: float | None, by: str, output: str, limit: int | None) -> None:
    """Show spend, idle spend, head spend and GPU-hours, of running and deleted clusters.

    By namespace and without -n, it covers all namespaces if you may read them all.
    """
    if until is not None and since > until:
        raise click.UsageError("--since is later than --until.")
    report = _fetch_report(kube_flags, by, since, until, limit or (_TABLE_ROW_LIMIT if output == "table" else None))
    if output == "csv":
        click.echo(render_cost_csv(report), nl=False)
    elif output != "table":
        times = {name: datetime.fromtimestamp(round(getattr(report, name)), UTC) for name in ("since", "until")}
        print_value(msgspec.to_builtins(report) | times, output)
    elif report.rows:
        click.echo("\n".join(render_cost_table(report, show_namespaces=not kube_flags.namespace)))
    else:
        scope = f" in namespace {kube_flags.namespace}" if kube_flags.namespace else ""
        print_warnings([f"No usage is recorded{scope} for that time."])
    print_warnings(report.warnings)


def _fetch_report(kube_flags: KubeFlags, by: str, since: float, until: float | None, limit: int | None) -> CostReport:
    client = kube_flags.sdk_client
    if by == "namespace" and not kube_flags.has_namespace_flag:
        with suppress(PermissionDeniedError, HistoryUnavailableError):
            return client.get_cost(by=by, since=since, until=until, limit=limit, all_namespaces=True)
    return client.get_cost(by=by, since=since, until=until, limit=limit, all_namespaces=not kube_flags.namespace)
