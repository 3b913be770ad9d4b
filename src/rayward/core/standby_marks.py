"""How a standby cluster, and one that a RayJob has claimed, are recognized."""

from datetime import datetime

from rayward.api import kinds
from rayward.api.meta import ObjectMeta

STANDBY_LABEL = "rayward.io/standby-of"
"""On an unclaimed standby cluster: the name of its RayClusterTemplate."""
STANDBY_HASH = "rayward.io/standby-hash"
"""On a standby cluster, claimed or not: the hash of the cluster spec that it was created for."""
CLAIMED_AT = "rayward.io/claimed-at"
"""On a cluster that a RayJob has claimed: the time of the claim."""


def is_standby(cluster: ObjectMeta) -> bool:
    owner = cluster.controller if STANDBY_LABEL in cluster.labels else None
    return owner is not None and owner.kind == kinds.RAY_CLUSTER_TEMPLATE.name


def get_claim_time(cluster: ObjectMeta) -> float:
    """Return when a RayJob claimed `cluster`, or 0."""
    try:
        return datetime.fromisoformat(text).timestamp() if (text := cluster.annotations.get(CLAIMED_AT)) else 0.0
    except ValueError:
        return 0.0
