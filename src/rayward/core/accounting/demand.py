"""A cluster's demand, usage and worker groups at one time, in the form that is stored for a replay."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter

from msgspec import Struct

from rayward.api.cluster import RayCluster, WorkerGroupSpec
from rayward.api.meta import ApiModel
from rayward.api.pod import Pod
from rayward.core.builders.resources import get_declared_resources
from rayward.core.ray.state import GangRequest, ObservedRayState, RayNode, ResourceShape, find_ray_node, is_node_idle
from rayward.core.scaling.idle_timeout import describe_idle_timeout
from rayward.core.scaling.replica import is_user_resource

MAX_ENTRIES = 100
"""The limit of each list in a sample: users' code controls the number of shapes, bundles and resources."""


class LabelRule(ApiModel, frozen=True, kw_only=True):
    key: str
    values: tuple[str, ...]
    negated: bool = False


class RequestCount(ApiModel, frozen=True, kw_only=True):
    resources: dict[str, float]
    selectors: tuple[tuple[LabelRule, ...], ...] = ()
    count: int


class PendingGang(ApiModel, frozen=True, kw_only=True):
    id: str
    strategy: str
    bundles: tuple[RequestCount, ...]


class GroupSample(ApiModel, frozen=True, kw_only=True):
    name: str
    min_replicas: int
    max_replicas: int
    hosts: int
    idle_timeout_seconds: int
    resources: dict[str, float]
    """Of one worker: as one registered them, or else as the spec declares them."""
    starting: int
    busy: int
    idle: int
    used: dict[str, float]


class DemandSample(Struct, frozen=True, kw_only=True):
    known: bool
    pending_count: int = 0
    pending: tuple[RequestCount, ...] = ()
    gangs: tuple[PendingGang, ...] = ()
    requested: tuple[RequestCount, ...] = ()
    used: dict[str, float] = {}
    total: dict[str, float] = {}
    groups: tuple[GroupSample, ...] = ()


def build_demand_sample(cluster: RayCluster, pods: Sequence[Pod], ray: ObservedRayState) -> DemandSample:
    if ray.state is None:
        return DemandSample(known=False)
    demand = ray.state.demand
    nodes = [node for node in ray.state.nodes.values() if node.state != "DEAD"]
    workers = [pod for pod in pods if not (pod.head or pod.terminating or pod.ended)]
    return DemandSample(
        known=True,
        pending_count=demand.pending_count,
        pending=_list_request_counts(demand.shapes),
        gangs=tuple(map(_build_pending_gang, demand.gangs[:MAX_ENTRIES])),
        requested=_list_request_counts(demand.requested),
        used=_sum_used_resources(nodes),
        total=_sum_resources(node.total for node in nodes),
        groups=tuple(
            _build_group_sample(cluster, group, [pod for pod in workers if pod.group == group.group_name], ray)
            for group in cluster.spec.worker_group_specs
        ),
    )


def _list_request_counts(counts: Mapping[ResourceShape, int]) -> tuple[RequestCount, ...]:
    top_entries = heapq.nlargest(MAX_ENTRIES, counts.items(), key=itemgetter(1))
    # Ray's order varies between polls, which must not count as a change.
    return tuple(
        RequestCount(
            resources=dict(shape.resources),
            selectors=tuple(
                tuple(
                    LabelRule(key=rule.key, values=tuple(sorted(rule.values)), negated=rule.negated) for rule in rules
                )
                for rules in shape.selectors
            ),
            count=count,
        )
        for shape, count in sorted(top_entries, key=lambda entry: (entry[0].resources, repr(entry[0].selectors)))
    )


def _build_pending_gang(gang: GangRequest) -> PendingGang:
    return PendingGang(id=gang.id, strategy=gang.strategy, bundles=_list_request_counts(Counter(gang.options[0])))


def _build_group_sample(
    cluster: RayCluster, group: WorkerGroupSpec, pods: Sequence[Pod], ray: ObservedRayState
) -> GroupSample:
    nodes = [node for pod in pods if (node := find_ray_node(ray.state, pod))]
    idle_count = sum(is_node_idle(ray, node) for node in nodes)
    return GroupSample(
        name=group.group_name,
        min_replicas=group.min_replicas,
        max_replicas=group.max_replicas,
        hosts=group.num_of_hosts,
        idle_timeout_seconds=describe_idle_timeout(cluster, group)[0],
        resources=_sum_resources([nodes[0].total if nodes else get_declared_resources(group)]),
        starting=len(pods) - len(nodes),
        busy=len(nodes) - idle_count,
        idle=idle_count,
        used=_sum_used_resources(nodes),
    )


def _sum_used_resources(nodes: Iterable[RayNode]) -> dict[str, float]:
    return _sum_resources(
        {name: amount - node.available.get(name, 0) for name, amount in node.total.items()} for node in nodes
    )


def _sum_resources(resource_maps: Iterable[Mapping[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for resources in resource_maps:
        for name, amount in resources.items():
            if amount > 0:
                totals[name] = totals.get(name, 0.0) + amount
    # Ray stores amounts with four decimals.
    return {name: round(totals[name], 4) for name in sorted(filter(is_user_resource, totals))[:MAX_ENTRIES]}
