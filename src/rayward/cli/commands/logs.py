"""`rayward logs`."""

import contextlib
import sys

import click

from rayward.cli.completion import complete_names
from rayward.cli.kube_flags import KubeFlags, add_kube_flags
from rayward.cli.terminal import print_warnings
lazy from rayward.diagnostics.lookup import InvalidTargetError, parse_kinds


@click.command("logs")
@click.argument("name", shell_complete=complete_names)
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job has ended, through its retries.")
@click.option(
    "--attempt", type=click.IntRange(1, 1_000_000), metavar="N", help="The attempt, from 1. The latest by default."
)
@click.option("--worker", metavar="POD", help="Print this worker's log instead of the driver's.")
@add_kube_flags()
def command(kube_flags: KubeFlags, name: str, follow: bool, attempt: int | None, worker: str | None) -> None:
    """Print a job's log, while it runs or after it has been deleted.

    `rayward explain NAME` lists a job's attempts and workers. Notices, such as what is missing, go to standard error.
    """
    kind_name, _, job_name = name.rpartition("/")
    if kind_name and parse_kinds(kind_name)[0].name != "RayJob":
        raise InvalidTargetError(f"{name} is not a job; only a RayJob has a log")
    chunks = kube_flags.sdk_client.stream_logs(
        job_name, follow=follow, attempt=attempt, worker=worker, on_notice=lambda text: print_warnings([text])
    )
    with contextlib.suppress(KeyboardInterrupt):
        for chunk in chunks:
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        return
    raise click.exceptions.Exit(130)
