"""RayClusterTemplate: a named cluster spec that a platform team publishes in a namespace."""

from typing import Annotated

from msgspec import field

from rayward.api.cluster import RayClusterSpec
from rayward.api.fields import ConditionList, ObservedGeneration, RayResource, describe_field
from rayward.api.meta import ApiModel

STANDBY_READY = "StandbyReady"
MAX_STANDBY_CLUSTERS, MIN_STANDBY_TTL_SECONDS = 100, 1


class RayClusterTemplateSpec(ApiModel, frozen=True, kw_only=True):
    ray_cluster_spec: Annotated[
        RayClusterSpec, describe_field("The spec that is copied into each job, cluster or service.", required=True)
    ] = field(default_factory=RayClusterSpec)
    standby_clusters: Annotated[
        int,
        describe_field(
            "How many clusters are kept ready. A RayJob with the same cluster spec claims one.",
            minimum=0,
            maximum=MAX_STANDBY_CLUSTERS,
        ),
    ] = 0
    standby_ttl_seconds: Annotated[
        int, describe_field("The age at which an unclaimed standby is replaced.", minimum=MIN_STANDBY_TTL_SECONDS)
    ] = 3600


class RayClusterTemplateStatus(ApiModel, frozen=True, kw_only=True):
    observed_generation: ObservedGeneration = 0
    conditions: ConditionList = ()
    standby_clusters: Annotated[int, describe_field("The number of unclaimed standby clusters.")] = 0
    ready_standby_clusters: Annotated[int, describe_field("How many of them a job can claim now.")] = 0


class RayClusterTemplate(RayResource, frozen=True, kw_only=True):
    """A cluster spec that `rayward run` and the SDK select by name, or as the default of its namespace."""

    spec: Annotated[RayClusterTemplateSpec, describe_field("The template.")] = field(
        default_factory=RayClusterTemplateSpec
    )
    status: Annotated[RayClusterTemplateStatus, describe_field("The standby clusters.")] = field(
        default_factory=RayClusterTemplateStatus
    )
