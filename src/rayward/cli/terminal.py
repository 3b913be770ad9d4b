"""Colors and warnings on a terminal."""

import os
import sys

import click

from rayward.diagnostics.formatting import format_single_line

_COLORS = frozendict(problem="red", pending="yellow", ok="green")


def apply_style(text: str, level: str = "", *, bold: bool = False) -> str:
    if os.environ.get("NO_COLOR") or not sys.stdout.isatty():
        return text
    return click.style(text, fg=_COLORS.get(level), bold=bold or None, dim=level == "off" or None)


def print_warnings(lines: list[str]) -> None:
    for line in lines:
        click.echo(format_single_line(line), err=True)
