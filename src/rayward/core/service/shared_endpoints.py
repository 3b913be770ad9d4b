"""Splits traffic through the serve Service, which during a rolling upgrade selects labelled pods of both clusters.

A Service gives each endpoint an equal share, and a proxy calls only the replicas of its own cluster. So the ratio of
the two clusters' endpoints has to be that of their capacity.
"""

from collections.abc import Iterator

from rayward.api import kinds
from rayward.api.meta import Unstructured
from rayward.api.pod import Pod
from rayward.core.owned_objects import build_backoff_key
from rayward.core.patches import patch_object
from rayward.core.plan import Action, Cause
from rayward.core.service.snapshot import ManagedCluster, ServiceSnapshot

ENDPOINT_LABEL = "rayward.io/upgrade-endpoint"
"""Its value is the pending cluster's name, so the labels of an earlier upgrade need no removal."""


def compute_endpoint_counts(active_count: int, pending_count: int, pending_percent: int) -> tuple[int, int]:
    """Return how many of each cluster's proxies to select, so that neither is further above its share than needed."""
    if pending_percent in (0, 100):
        return (0, pending_count) if pending_percent else (active_count, 0)
    if not (active_count and pending_count):
        return active_count, pending_count

    def compute_overload(counts: tuple[int, int]) -> float:
        share = 100 * counts[1] / sum(counts)
        return round(max(share / pending_percent, (100 - share) / (100 - pending_percent)), 2)

    # One cluster keeps all its proxies, so that a few proxies never carry the whole load.
    choices = [(active_count, count) for count in range(pending_count + 1)]
    choices += [(count, pending_count) for count in range(active_count)]
    return min(choices, key=lambda counts: (compute_overload(counts), -sum(counts)))


def is_shared_selector_due(snapshot: ServiceSnapshot, services: list[Unstructured]) -> bool:
    """Return whether the serve `services` should select by the label. Its pods get the label first."""
    if not snapshot.is_rolling:
        return False
    is_shared = any(get_selector_value(service) == snapshot.pending_name for service in services)
    return is_shared or not plan_endpoint_labels(snapshot)


def get_selector_value(service: Unstructured) -> str:
    return str((service.spec.get("selector") or {}).get(ENDPOINT_LABEL, ""))


def selects_cluster(service: Unstructured, managed_cluster: ManagedCluster) -> bool:
    value = get_selector_value(service)
    return bool(value) and any(pod.metadata.labels.get(ENDPOINT_LABEL) == value for pod in managed_cluster.pods)


def plan_endpoint_labels(snapshot: ServiceSnapshot) -> list[Action]:
    """Label the pods that get traffic. Labels are removed only after all are added, so that an endpoint remains."""
    active, pending, value = snapshot.active, snapshot.pending, snapshot.pending_name
    if not (snapshot.is_rolling and active and pending):
        return []
    proxies = _list_proxies(active, value), _list_proxies(pending, value)
    pending_percent = snapshot.status.pending_service_status.traffic_routed_percent or 0
    counts = compute_endpoint_counts(len(proxies[0]), len(proxies[1]), pending_percent)
    selected = {pod.name: pod for pods, count in zip(proxies, counts, strict=True) for pod in pods[:count]}
    additions = [_plan_label(pod, value) for pod in selected.values() if not _has_label(pod, value)]
    return additions or [_plan_label(pod, None) for pod in _iter_labelled(snapshot) if pod.name not in selected]


def _iter_labelled(snapshot: ServiceSnapshot) -> Iterator[Pod]:
    for managed_cluster in filter(None, (snapshot.active, snapshot.pending)):
        yield from (pod for pod in managed_cluster.pods if _has_label(pod, snapshot.pending_name))


def _list_proxies(managed_cluster: ManagedCluster, value: str) -> list[Pod]:
    """List the healthy proxies, labelled ones first. The head's counts only if no worker has one."""
    pods = managed_cluster.serving_pods
    workers = [pod for pod in pods if not pod.head]
    return sorted(workers or pods, key=lambda pod: (not _has_label(pod, value), pod.name))


def _has_label(pod: Pod, value: str) -> bool:
    return pod.metadata.labels.get(ENDPOINT_LABEL) == value


def _plan_label(pod: Pod, value: str | None) -> Action:
    return patch_object(
        kinds.POD,
        pod.metadata,
        {"metadata": {"labels": {ENDPOINT_LABEL: value}}},
        cause=Cause("UpdatedServeEndpoint", f"Pod {pod.name} {'accepts' if value else 'accepts no'} new connections"),
        records_event=False,
        backoff_key=build_backoff_key(kinds.POD, pod.name),
        on_failure="FailedToUpdateServeEndpoint",
    )
