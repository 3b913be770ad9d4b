"""`rayward report`."""

import os
import sys
import time

import click

from rayward.cli.completion import complete_names
from rayward.cli.kube_flags import KubeFlags, add_kube_flags
from rayward.cli.terminal import print_warnings
lazy from rayward.diagnostics.bundle.collect import build_bundle_files, write_archive
lazy from rayward.diagnostics.lookup import find_object


@click.command("report")
@click.argument("name", metavar="[KIND/]NAME", shell_complete=complete_names)
@click.option(
    "-f",
    "--file",
    type=click.Path(dir_okay=False, allow_dash=True),
    help="The output file, or - for standard output. Defaults to rayward-NAME-TIME.tar.gz. Never overwritten.",
)
@add_kube_flags()
def command(kube_flags: KubeFlags, name: str, file: str | None) -> None:
    """Write a support bundle with secrets redacted.

    It contains the object, its clusters, pods, events and policies, and the explanation. No Secret or log is read.
    """
    namespace, now = kube_flags.namespace, time.time()
    root_object = find_object(kube_flags.client, namespace, name)
    files, warnings = build_bundle_files(kube_flags.client, root_object, now)
    directory = f"rayward-{root_object.metadata.name[:63]}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}"
    print_warnings(warnings)
    if file == "-":
        write_archive(sys.stdout.buffer, directory, files, now)
        return
    path = file or f"{directory}.tar.gz"
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
            write_archive(stream, directory, files, now)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
    click.echo(path)
