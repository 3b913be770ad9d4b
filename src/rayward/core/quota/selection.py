"""Which quotas and teams select a cluster."""

from collections.abc import Container, Iterable, Mapping

from rayward.api import well_known
from rayward.api.meta import ObjectMeta
from rayward.api.quota import QuotaTeam, RayQuota, list_amounts
from rayward.core.label_selectors import matches_selector
from rayward.core.plan import Cause
from rayward.core.pods.records import parse_int
from rayward.core.quota.amounts import parse_amounts
from rayward.core.quota.types import Quota

_MAX_PRIORITY = 10**9


def select_teams(
    quotas: Iterable[RayQuota],
    namespace_labels: Mapping[str, str],
    cluster_labels: Mapping[str, str] | None,
    retaining_quotas: Container[str] = (),
) -> dict[str, str]:
    """Return the cluster's team, or "", by the name of each of `quotas` that selects it.

    `cluster_labels` is None for pods whose cluster is unknown. They count in every quota that selects the namespace.
    The cluster remains in the quotas that `retaining_quotas` names even if their `selector` no longer matches.
    """
    return {
        quota.metadata.name: next(
            (team.name for team in quota.spec.teams if _is_in_team(team, namespace_labels, cluster_labels or {})), ""
        )
        for quota in quotas
        if matches_selector(quota.spec.namespace_selector, namespace_labels)
        and (
            cluster_labels is None
            or quota.metadata.name in retaining_quotas
            or matches_selector(quota.spec.selector, cluster_labels)
        )
    }


def build_quota(quota: RayQuota, blocker: Cause | None = None) -> Quota:
    limits = parse_amounts(list_amounts(quota.spec.limits))
    shares = {team.name: parse_amounts(list_amounts(team.guaranteed)) for team in reversed(quota.spec.teams)}
    return Quota(
        name=quota.metadata.name,
        limits=limits,
        shares={team: {name: share[name] for name in limits if name in share} for team, share in shares.items()},
        can_preempt=quota.spec.preemption == "Borrowed",
        blocker=blocker,
    )


def list_gpu_types(quotas: Iterable[RayQuota]) -> tuple[str, ...]:
    return tuple(sorted({name.upper() for quota in quotas for name in quota.spec.limits.gpu_types}))


def get_priority(cluster: ObjectMeta) -> int:
    priority = parse_int(cluster.annotations.get(well_known.PRIORITY) or cluster.labels.get(well_known.PRIORITY))
    return max(-_MAX_PRIORITY, min(priority, _MAX_PRIORITY))


def _is_in_team(team: QuotaTeam, namespace_labels: Mapping[str, str], cluster_labels: Mapping[str, str]) -> bool:
    if team.namespace_selector is None and team.selector is None:
        return namespace_labels.get(well_known.NAMESPACE_NAME) == team.name
    return (team.namespace_selector is None or matches_selector(team.namespace_selector, namespace_labels)) and (
        team.selector is None or matches_selector(team.selector, cluster_labels)
    )
