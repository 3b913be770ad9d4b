"""`rayward check`."""

import sys

import click

from rayward.cli.manifest_flags import gates_option, paths_argument
from rayward.cli.output import format_diagnostic, print_value, structured_output_option
lazy from rayward.api.validation import ValidationContext
lazy from rayward.core.formatting import format_count
lazy from rayward.core.ray.state import ResourceShape
lazy from rayward.manifests.checker import CheckResult, check_files
lazy from rayward.manifests.feasibility import check_feasibility, parse_resource_shape


@click.command("check")
@paths_argument
@click.option(
    "--needs",
    metavar="CPU=2,GPU=1",
    multiple=True,
    type=lambda text: parse_resource_shape(text),  # The lambda defers the import until the flag is used.
    help="List the groups that could run such a task. It is an error if none could. Repeatable.",
)
@gates_option
@structured_output_option
def command(
    paths: tuple[str, ...], needs: tuple[ResourceShape, ...], context: ValidationContext, output: str | None
) -> None:
    """Validate manifests, without a cluster.

    Accepts files, directories and - for standard input, and skips objects of other kinds.
    Exits with 1 if there is an error. Warnings do not change the exit code.
    """
    result = check_files(paths, context)
    feasibility_results = [
        feasibility for shape in needs for feasibility in check_feasibility(result.valid_objects, shape)
    ]
    result.diagnostics += [feasibility.as_error() for feasibility in feasibility_results if not feasibility.groups]
    if output:
        report = {"objects": result.objects, "problems": result.diagnostics}
        print_value(report | ({"needs": feasibility_results} if needs else {}), output)
    else:
        lines = [format_diagnostic(diagnostic) for diagnostic in result.diagnostics]
        lines += [str(feasibility) for feasibility in feasibility_results if feasibility.groups]
        click.echo("\n".join([*lines, _format_totals(result)]))
    sys.exit(1 if result.count_severity("error") else 0)


def _format_totals(result: CheckResult) -> str:
    totals = ", ".join(format_count(result.count_severity(severity), severity) for severity in ("error", "warning"))
    return f"Checked {format_count(result.objects, 'Ray object')} in {format_count(result.files, 'file')}: {totals}."
