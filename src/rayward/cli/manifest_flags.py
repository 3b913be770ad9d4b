"""The arguments that `check` and `render` share."""

import click

lazy from rayward.api.feature_gates import FeatureGates
lazy from rayward.api.validation import ValidationContext


def _parse_gates(ctx: click.Context, param: click.Parameter, text: str | None) -> ValidationContext:
    try:
        return ValidationContext(FeatureGates.from_string(text or ""), gates_known=text is not None)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


paths_argument = click.argument(
    "paths", metavar="FILE...", nargs=-1, required=True, type=click.Path(exists=True, allow_dash=True, readable=False)
)

gates_option = click.option(
    "--feature-gates",
    "context",
    metavar="GATE=BOOL,...",
    callback=_parse_gates,
    help="The operator's feature gates. Without this flag, a field that requires a disabled gate is only a warning.",
)
