"""`rayward explain`."""

import shutil
import sys
import time
from functools import partial

import click

from rayward.cli.completion import complete_names
from rayward.cli.kube_flags import KubeFlags, add_kube_flags
from rayward.cli.output import print_value, structured_output_option
from rayward.cli.terminal import apply_style, print_warnings
lazy from rayward.api.job import RayJob
lazy from rayward.diagnostics.explain.collector import collect_objects
lazy from rayward.diagnostics.explain.job_history import explain_deleted_job, fetch_history_sections, fetch_job_records
lazy from rayward.diagnostics.explain.model import Explanation
lazy from rayward.diagnostics.explain.text import ExplanationPrinter
lazy from rayward.diagnostics.explain.workloads import explain_object
lazy from rayward.diagnostics.lookup import find_object, parse_kinds, resolve_requested_name, split_name
lazy from rayward.diagnostics.quota_text import explain_quota
lazy from rayward.diagnostics.quotas import fetch_cluster_quotas
lazy from rayward.sdk.errors import HistoryUnavailableError, KubeError, NotFoundError, PermissionDeniedError


@click.command("explain")
@click.argument("name", metavar="[KIND/]NAME", shell_complete=complete_names)
@structured_output_option
@add_kube_flags()
def command(kube_flags: KubeFlags, name: str, output: str | None) -> None:
    """Show what is pending and why, and what to change.

    Traces pending tasks through their pods to the nodes, and shows why each worker is retained, which would be removed
    next, and the latest scaling decisions. Accepts a cluster, a job, a service or a cron job. A deleted
    job is explained from its history.
    """
    name = resolve_requested_name(name)
    try:
        target = find_object(kube_flags.client, kube_flags.namespace, name)
    except KubeError as error:
        explanation = _explain_missing_object(kube_flags, name, error)
    else:
        collected = collect_objects(kube_flags.client, target)
        explanation = explain_object(collected, time.time())
        quotas = fetch_cluster_quotas(kube_flags.client, collected.clusters)
        explanation.sections += [explain_quota(quota, time.time()) for quota in quotas]
        if isinstance(target, RayJob):
            fetch_sections = partial(fetch_history_sections, job=target, has_cluster=bool(collected.clusters))
            explanation.sections += kube_flags.sdk_client.run_operation(fetch_sections)
    now = time.time()
    if output:
        print_value(explanation, output)
    else:
        width = min(max(shutil.get_terminal_size().columns, 40), 110) if sys.stdout.isatty() else None
        click.echo("\n".join(ExplanationPrinter(now, width, apply_style).render_lines(explanation)))
    print_warnings(explanation.warnings)


def _explain_missing_object(kube_flags: KubeFlags, target: str, lookup_error: KubeError) -> Explanation:
    kind_name, name = split_name(target)
    if lookup_error.code != 404 or "RayJob" not in (kind.name for kind in parse_kinds(kind_name)):
        raise lookup_error
    try:
        records = kube_flags.sdk_client.run_operation(partial(fetch_job_records, name=name))
    except NotFoundError:
        raise lookup_error from None
    except (HistoryUnavailableError, PermissionDeniedError) as error:
        raise KubeError(f"{lookup_error}. A deleted job cannot be looked up: {error}", 404) from None
    return explain_deleted_job(records, time.time())
