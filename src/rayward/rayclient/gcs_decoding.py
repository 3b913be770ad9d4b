"""Decodes the GCS's replies.

Users' code runs on the head, so a reply is untrusted. An invalid value is omitted, or replaced with a default that
causes no worker to be removed.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, Literal

from google.protobuf.message import DecodeError

from rayward.core.ray.serve import REPLICA_ACTOR_PREFIX
from rayward.core.ray.state import (
    PLACEMENT_GROUP_RESOURCE,
    ActorCounts,
    ClusterResourceState,
    DriverList,
    GangRequest,
    LabelConstraint,
    RayLabelSelector,
    RayNode,
    ResourceDemand,
    ResourceShape,
)
from rayward.rayclient import protobufs
from rayward.rayclient.errors import InvalidResponseError, RejectedError
from rayward.rayclient.protobufs import wire

_MAX_ENTRIES = 50_000
_PROXY_ACTOR_PREFIX = "SERVE_PROXY_ACTOR-"
_MAX_AMOUNT = 2.0**63
_MAX_COUNT = 2**31 - 1
_PLACEMENT_GROUP_LABEL = "_PG_"
_GANG_DETAILS = re.compile(r"([^:]+):(PACK|SPREAD|STRICT_PACK|STRICT_SPREAD)\|")
_INTERNAL_NAMESPACE = "_ray_internal_"
_STATES: Mapping[int, Literal["RUNNING", "IDLE", "DRAINING"]] = frozendict(
    {protobufs.NODE_IDLE: "IDLE", protobufs.NODE_DRAINING: "DRAINING"}
)
# A restarted container has two live nodes until Ray detects the old one's failure. The busier state wins.
_PRECEDENCE = frozendict(DEAD=0, IDLE=1, DRAINING=2, RUNNING=3)
_NO_PLACEMENT_GROUPS: frozenset[str] = frozenset()

type _ShapeDecoder = Callable[[bytes], ResourceShape | None]


def parse_message(message: Any, reply: bytes) -> Any:
    try:
        return message.FromString(reply)
    except DecodeError:
        raise InvalidResponseError("Ray's GCS sent a response that cannot be decoded") from None


def decode_state(reply: bytes) -> ClusterResourceState:
    """Decode `reply`. Nodes are keyed by pod name, or by IP if they have none, as under Ray's autoscaler v1."""
    state = parse_message(wire.StateReply, reply).state
    nodes: dict[str, RayNode] = {}
    if len(state.nodes) > _MAX_ENTRIES:
        raise InvalidResponseError(f"Ray's GCS sent a list of more than {_MAX_ENTRIES:,} nodes")
    for node in map(_decode_node, state.nodes):
        existing = nodes.setdefault(key := node.pod or node.ip, node)
        if existing is not node and (_PRECEDENCE[node.state], node.id) > (_PRECEDENCE[existing.state], existing.id):
            nodes[key] = node
    has_demand = state.requests or state.gangs or state.constraints
    return ClusterResourceState(
        nodes=nodes, demand=_decode_demand(state) if has_demand else ResourceDemand(), session=state.session[:100]
    )


def decode_cluster_id(reply: bytes) -> bytes:
    cluster_id: bytes = _parse_successful_reply(wire.ClusterIdReply, reply).cluster_id
    if not 0 < len(cluster_id) <= 64:
        raise InvalidResponseError(f"Ray's GCS sent a cluster ID of {len(cluster_id)} bytes; expected 1 to 64")
    return cluster_id


def decode_drivers(reply: bytes) -> DriverList:
    ips, last_ended_ms = set(), 0
    for job in _parse_successful_reply(wire.JobsReply, reply).jobs:
        if job.config.namespace.startswith(_INTERNAL_NAMESPACE):
            continue
        if job.is_dead:
            last_ended_ms = max(last_ended_ms, job.end_ms)
        else:
            ips.add(job.driver_address.ip or job.driver_ip)
    return DriverList(ips=frozenset(ips), last_ended_at=last_ended_ms / 1000)


def decode_actors(reply: bytes) -> dict[bytes, ActorCounts]:
    counts: defaultdict[bytes, Counter[str]] = defaultdict(Counter)
    for actor in _parse_successful_reply(wire.ActorsReply, reply).actors:
        if actor.state == protobufs.ACTOR_ALIVE:
            restartable = actor.max_restarts == -1 or actor.restarts - actor.preemptions < actor.max_restarts
            node_counts = counts[actor.address.node_id]
            node_counts["restartable" if restartable else "unrestartable"] += 1
            node_counts["serve_replicas"] += actor.name.startswith(REPLICA_ACTOR_PREFIX)
            node_counts["serve_proxies"] += actor.name.startswith(_PROXY_ACTOR_PREFIX)
    return {node_id: ActorCounts(**node_counts) for node_id, node_counts in counts.items()}


def decode_starting_actor_nodes(reply: bytes) -> list[bytes]:
    """List the node of each actor that is being created or restarted, if it has one."""
    actors = _parse_successful_reply(wire.ActorsReply, reply).actors
    return [
        node_id
        for actor in actors
        if actor.state in protobufs.ACTOR_STARTING_STATES and (node_id := actor.address.node_id)
    ]


def decode_actor_names(reply: bytes) -> list[str]:
    return [actor.name for actor in _parse_successful_reply(wire.NamedActorsReply, reply).actors]


def _parse_successful_reply(message: Any, reply: bytes) -> Any:
    parsed = parse_message(message, reply)
    if parsed.status.code:
        raise RejectedError(f"Ray's GCS failed the request with its error code {parsed.status.code}")
    return parsed


def _decode_node(node: Any) -> RayNode:
    status = node.status
    if status == protobufs.NODE_DEAD:
        return RayNode(id=node.id, pod=node.instance_id, ip=node.ip, state="DEAD")
    total, available, labels, dynamic_labels = node.total, node.available, node.labels, node.dynamic_labels
    # Indexing protobuf's maps is faster than calling `items`.
    return RayNode(
        id=node.id,
        pod=node.instance_id,
        ip=node.ip,
        state=_STATES.get(status, "RUNNING"),
        total={name: amount for name in total if 0.0 <= (amount := total[name]) < _MAX_AMOUNT},
        available={name: amount for name in available if 0.0 <= (amount := available[name]) < _MAX_AMOUNT},
        labels={key: labels[key] for key in labels},
        placement_groups=_decode_placement_groups(dynamic_labels) if dynamic_labels else _NO_PLACEMENT_GROUPS,
        idle_seconds=max(node.idle_ms, 0) / 1000 if status == protobufs.NODE_IDLE else 0.0,
    )


def _decode_placement_groups(dynamic_labels: Iterable[str]) -> frozenset[str]:
    return frozenset(
        label.removeprefix(_PLACEMENT_GROUP_LABEL)
        for label in dynamic_labels
        if label.startswith(_PLACEMENT_GROUP_LABEL)
    )


def _decode_demand(state: Any) -> ResourceDemand:
    """Decode the first `_MAX_ENTRIES` of each kind of request. The others follow as these are scheduled."""
    decode_shape = lru_cache(_MAX_ENTRIES)(_decode_shape)
    gangs = islice(filter(None, (_decode_gang(gang, decode_shape) for gang in state.gangs)), _MAX_ENTRIES)
    requested = (request for constraint in state.constraints for request in constraint.requests)
    return ResourceDemand(
        shapes=_decode_counts(state.requests, decode_shape),
        gangs=tuple(sorted(gangs, key=lambda gang: gang.id)),
        requested=_decode_counts(requested, decode_shape),
        gang_tasks=_decode_gang_tasks(state) if state.gangs else {},
    )


def _decode_gang_tasks(state: Any) -> dict[str, frozenset[ResourceShape]]:
    """Decode the requests for the bundles of placement groups in state PENDING. A rescheduling one still runs tasks."""
    pending_ids = {gang.details.partition(":")[0] for gang in state.gangs if gang.details.endswith("|PENDING")}
    shapes: dict[str, set[ResourceShape]] = {}
    for request in state.requests:
        if b"_group_" in request.request:
            resources = tuple(sorted(parse_message(wire.Request, request.request).resources.items()))
            if all(0 <= amount < _MAX_AMOUNT for _, amount in resources):
                for gang_id in pending_ids.intersection(name.rpartition("_")[2] for name, _ in resources):
                    shapes.setdefault(gang_id, set()).add(ResourceShape(resources))
    return {gang_id: frozenset(gang_shapes) for gang_id, gang_shapes in shapes.items()}


def _decode_counts(requests: Any, decode_shape: _ShapeDecoder) -> dict[ResourceShape, int]:
    counts: dict[ResourceShape, int] = {}
    for request in requests:
        if request.count > 0 and (shape := decode_shape(request.request)):
            counts[shape] = min(counts.get(shape, 0) + request.count, _MAX_COUNT)
            if len(counts) == _MAX_ENTRIES:
                break
    return counts


def _decode_gang(gang: Any, decode_shape: _ShapeDecoder) -> GangRequest | None:
    details = _GANG_DETAILS.match(gang.details)
    options, topology_label = [], ""
    for option in gang.options or (wire.Bundles(requests=gang.requests),):
        bundles: Any = tuple(map(decode_shape, option.requests))
        if bundles and all(bundles):
            if option.locality.rule.strategy == protobufs.STRICT_PACK:
                topology_label = option.locality.rule.key
            # A group that lost a node is rescheduled in the domain of its other bundles.
            if rules := _decode_selector(option.locality.selector):
                bundles = tuple(bundle.with_constraints(rules) for bundle in bundles)
            options.append(bundles)
    if not details or not options:
        return None
    strategy: Any = details[2]
    return GangRequest(id=details[1], strategy=strategy, options=tuple(options), topology_label=topology_label)


def _decode_shape(raw: bytes) -> ResourceShape | None:
    """Decode the request `raw`. Return None if it targets a placement group's bundle or has an invalid amount."""
    request = parse_message(wire.Request, raw)
    resources = sorted(request.resources.items())
    if any(not 0 <= amount < _MAX_AMOUNT or PLACEMENT_GROUP_RESOURCE.search(name) for name, amount in resources):
        return None
    selectors = tuple(map(_decode_selector, request.selectors))
    # An empty selector matches every node, so the fallbacks after it are never used.
    return ResourceShape(
        tuple(entry for entry in resources if entry[1]), selectors if selectors and selectors[0] else ()
    )


def _decode_selector(selector: Any) -> RayLabelSelector:
    rules = (
        LabelConstraint(rule.key, frozenset(rule.values), rule.operator == protobufs.LABEL_NOT_IN)
        for rule in selector.rules
    )
    return tuple(sorted(rules, key=lambda rule: (rule.key, rule.negated, sorted(rule.values))))
