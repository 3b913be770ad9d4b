"""Reads RayQuotas for display, without the names from namespaces that the user cannot read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

from msgspec.structs import replace

from rayward.api import kinds, well_known
from rayward.api.cluster import RayCluster
from rayward.api.decoding import decode_resource
from rayward.api.meta import KubeObject, ObjectMeta
from rayward.api.policy import LabelSelector
from rayward.api.quota import QUOTA_GRANTED, ClusterEntry, RayQuota
from rayward.core.conditions import find_condition
from rayward.core.label_selectors import matches_selector
from rayward.kube.sync_client import SyncKubeClient
from rayward.sdk.kube.errors import KubeError


def fetch_quotas(client: SyncKubeClient, namespace: str = "", clusters: Sequence[ObjectMeta] = ()) -> list[RayQuota]:
    """Fetch the quotas that select `namespace`, or all. Return none if they are not installed or may not be listed."""
    try:
        quotas = [decode_resource(RayQuota, raw) for raw in client.list(kinds.RAY_QUOTA)]
    except KubeError as error:
        if error.code not in (403, 404):
            raise
        return []
    if clusters:
        quotas = [quota for quota in quotas if any(_selects_cluster(quota, cluster) for cluster in clusters)]
    if quotas and namespace:
        labels = _fetch_namespace_labels(client, namespace)
        quotas = [quota for quota in quotas if _selects_namespace(quota, namespace, labels)]

    @cache
    def can_read(name: str) -> bool:
        try:
            client.request(kinds.RAY_CLUSTER.build_path(name), limit="1", fieldSelector="metadata.name=none")
        except KubeError as error:
            if error.code != 403:
                raise
            return False
        return True

    return quotas if not quotas or can_read("") else [redact_unreadable_names(quota, can_read) for quota in quotas]


def fetch_cluster_quotas(client: SyncKubeClient, clusters: Iterable[RayCluster]) -> list[RayQuota]:
    """Fetch the quotas that select one of `clusters`, which are in one namespace."""
    selected = [cluster.metadata for cluster in clusters if find_condition(cluster.status.conditions, QUOTA_GRANTED)]
    return fetch_quotas(client, selected[0].namespace, selected) if selected else []


def redact_unreadable_names(quota: RayQuota, can_read: Callable[[str], bool]) -> RayQuota:
    """Blank the names of the clusters in namespaces for which `can_read` is false, and of teams with no other cluster.

    A team is often named after its namespace, and selectors and annotations can name namespaces too.
    """
    status = quota.status
    entries: tuple[ClusterEntry, ...] = (*status.holders, *status.waiting)
    visible_teams = {entry.team for entry in entries if entry.namespace and can_read(entry.namespace)}

    def redact_entries[Entry: ClusterEntry](entries: Iterable[Entry]) -> tuple[Entry, ...]:
        return tuple(
            entry
            if entry.namespace and can_read(entry.namespace)
            else replace(entry, namespace="", name="", owner_name="", team=entry.team * (entry.team in visible_teams))
            for entry in entries
        )

    return RayQuota(
        metadata=ObjectMeta(name=quota.metadata.name, uid=quota.metadata.uid, generation=quota.metadata.generation),
        spec=replace(quota.spec, namespace_selector=LabelSelector(), selector=LabelSelector(), teams=()),
        status=replace(
            status,
            conditions=tuple(condition for condition in status.conditions if condition.type != "SpecValid"),
            teams=tuple(team if team.name in visible_teams else replace(team, name="") for team in status.teams),
            holders=redact_entries(status.holders),
            waiting=redact_entries(status.waiting),
            reservations=(),
            selection=None,
        ),
    )


def _selects_cluster(quota: RayQuota, cluster: ObjectMeta) -> bool:
    retained_uids = quota.status.selection.cluster_uids if quota.status.selection else ()
    return matches_selector(quota.spec.selector, cluster.labels) or cluster.uid in retained_uids


def _selects_namespace(quota: RayQuota, namespace: str, labels: Mapping[str, str]) -> bool:
    entries: tuple[ClusterEntry, ...] = (*quota.status.holders, *quota.status.waiting)
    return matches_selector(quota.spec.namespace_selector, labels) or any(
        entry.namespace == namespace for entry in entries
    )


def _fetch_namespace_labels(client: SyncKubeClient, namespace: str) -> Mapping[str, str]:
    try:
        raw = client.get(kinds.NAMESPACE, "", namespace)
    except KubeError as error:
        if error.code != 403:
            raise
        raw = None
    return decode_resource(KubeObject, raw).metadata.labels if raw else {well_known.NAMESPACE_NAME: namespace}
