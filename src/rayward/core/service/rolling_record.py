"""The record of a rolling upgrade in progress, which is an annotation of the pending cluster."""

from typing import Annotated

from msgspec import Meta

from rayward.api.cluster import RayCluster
from rayward.api.meta import ApiModel
from rayward.api.policy import ServiceUpgrade
from rayward.core.records import decode_json_annotation

ROLLING_UPGRADE = "rayward.io/rolling-upgrade"
MAX_STEP_COUNT = 100
"""The status holds each capacity as a whole percentage."""


class RollingRecord(ApiModel, frozen=True, kw_only=True):
    """The active cluster's size before the first step, which no later observation can recover. A stored format."""

    step_count: Annotated[int, Meta(ge=1, le=MAX_STEP_COUNT)]
    replicas: dict[str, dict[str, int]]
    """Serve's replicas by application and deployment."""
    workers: dict[str, int]
    """Worker replicas by group."""
    released_groups: tuple[str, ...]
    """The groups whose workers must be deleted before the other cluster grows."""
    started_at: int
    limits: ServiceUpgrade
    """The policy at the start, which applies if the RayPolicy is deleted before the end."""
    failure: str = ""
    """Why the first step did not become healthy."""
    failed_generation: int = 0
    reverted: bool = False
    """Whether the active cluster has recovered its capacity after `failure`."""


def decode_rolling_record(cluster: RayCluster) -> RollingRecord | None:
    metadata = cluster.metadata
    return decode_json_annotation(metadata.annotations, ROLLING_UPGRADE, RollingRecord, f"RayCluster {metadata.name}")
