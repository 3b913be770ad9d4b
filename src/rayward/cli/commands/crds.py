"""`rayward crds`."""

import click

from rayward.cli.kube_flags import run_with_client
from rayward.cli.output import output_option, print_manifests
lazy from rayward.api.crds import build_crds
lazy from rayward.install.crds import apply_crds


@click.command("crds")
@click.option("--apply", is_flag=True, help="Install or upgrade the CRDs, replacing KubeRay's if present.")
@click.option("--kubeconfig", help="The kubeconfig for --apply.")
@click.option("--context", help="The kubeconfig's context.")
@output_option
def command(apply: bool, kubeconfig: str | None, context: str | None, output: str) -> None:
    """Print or install the CustomResourceDefinitions.

    \b
    They are too large for a client-side apply. With kubectl, use:
      rayward crds | kubectl apply --server-side --force-conflicts -f -
    """
    if not apply:
        print_manifests(build_crds(), output)
        return
    for name in run_with_client(kubeconfig, context, apply_crds):
        click.echo(f"{name} is up to date")
