"""The `[KIND/]NAME` argument of the commands that connect to a head."""

import click

from rayward.cli.completion import complete_names
lazy from rayward.api import kinds
lazy from rayward.diagnostics.lookup import parse_kinds
lazy from rayward.sdk.connection import TargetKind

type HeadTarget = tuple[str, TargetKind | None]
"""The name of a cluster, job or service, and its kind if one was specified."""


def parse_head_target(text: str) -> HeadTarget:
    kind_name, _, name = text.rpartition("/")
    if not kind_name:
        return name, None
    match parse_kinds(kind_name):
        case [kinds.RAY_CLUSTER]:
            return name, "cluster"
        case [kinds.RAY_JOB]:
            return name, "job"
        case [kinds.RAY_SERVICE]:
            return name, "service"
    raise ValueError(f"{text!r} has no head; name a cluster, a job or a service")


head_argument = click.argument("target", metavar="[KIND/]NAME", type=parse_head_target, shell_complete=complete_names)
