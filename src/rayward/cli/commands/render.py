"""`rayward render`."""

import sys
import time

import click

from rayward.cli.manifest_flags import gates_option, paths_argument
from rayward.cli.output import format_diagnostic, output_option, print_manifests
from rayward.core.settings import BATCH_SCHEDULERS, Settings
lazy from rayward.api.policy import RayPolicy
lazy from rayward.api.validation import ValidationContext
lazy from rayward.manifests.checker import check_files
lazy from rayward.manifests.renderer import Renderer, TooManyPodsError


@click.command("render")
@paths_argument
@click.option("--one-per-group", is_flag=True, help="Print one replica of every worker group, even an empty one.")
@click.option("-n", "--namespace", default="default", show_default=True, help="For objects without a namespace.")
@gates_option
@click.option(
    "--batch-scheduler",
    type=click.Choice(BATCH_SCHEDULERS[1:]),
    help="The operator's batch scheduler.",
)
@output_option
def command(
    paths: tuple[str, ...],
    one_per_group: bool,
    namespace: str,
    context: ValidationContext,
    batch_scheduler: str | None,
    output: str,
) -> None:
    """Print the objects that the operator would create, without a cluster.

    Accepts files, directories and - for standard input. RayPolicies among them apply. Secret values are omitted.
    """
    result = check_files(paths, context)
    for diagnostic in result.diagnostics:
        click.echo(format_diagnostic(diagnostic), err=True)
    if result.count_severity("error"):
        sys.exit(1)
    resources = [source.resource for source in result.valid_objects]
    renderer = Renderer(
        settings=Settings(gates=context.gates, batch_scheduler=batch_scheduler or ""),
        policies=[resource for resource in resources if isinstance(resource, RayPolicy)],
        namespace=namespace,
        one_per_group=one_per_group,
        now=time.time(),
    )
    try:
        objects = [body for resource in resources for body in renderer.render_objects(resource)]
    except TooManyPodsError as error:
        raise click.ClickException(f"{error}; pass --one-per-group") from None
    if not objects:
        click.echo("Nothing to print: no Ray object here is active and has a cluster of its own.", err=True)
    print_manifests(objects, output)
