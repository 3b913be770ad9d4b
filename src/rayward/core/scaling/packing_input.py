"""Converting groups and replicas to the input of the packing planner."""

from collections.abc import Iterable, Iterator, Mapping

from rayward.core.packing.types import ExistingNode, NodeType
from rayward.core.pods.sizes import PodSize
from rayward.core.ray.state import ClusterResourceState, RayNode, ResourceDemand, find_ray_node
from rayward.core.scaling.inputs import ScalingInput, WorkerGroup
from rayward.core.scaling.replica import Replica
from rayward.core.timers import TimerCheck, check_deadline

# Ray reports a new node's usage before it drops the demand that the node received. Counting both would launch twice,
# so a node counts as empty for this long after it joins.
_JOIN_GRACE_SECONDS = 2.0
# The planner can exchange a replica for a cheaper one only if all of its hosts are built.
_MIN_BUILT_HOSTS = 256

type ObservedHosts = tuple[list[ExistingNode], list[TimerCheck]]
"""Hosts, and one unexpired check for each that is counted as empty because it has just joined."""


def build_node_type(group: WorkerGroup, headroom: int) -> NodeType:
    return NodeType(
        name=group.name,
        resources=group.template.resources,
        labels=group.template.labels,
        missing_labels=group.template.missing_labels,
        varying_labels=frozenset(group.registered_shape.varying_labels if group.registered_shape else ()),
        undeclared_resources=group.template.undeclared.resources,
        hosts=group.host_count,
        first_host_resources=group.template.first_host_resources,
        price=group.price * group.host_count,
        priority=group.spec.priority,
        headroom=headroom,
        usage={name: amount * group.host_count for name, amount in group.pod_usage.items()},
    )


def get_retention_key(replica: Replica) -> tuple[int, float]:
    """Return a sort key. Demand is packed onto the first replicas, so that the last become idle or are cancelled."""
    if replica.joined:
        return (0, 0) if replica.idle_since is None else (1, -replica.idle_since)
    if replica.started:
        return 2, replica.created_at
    scheduled = bool(replica.pods[0].node)
    return 3 if scheduled else 4, replica.created_at


def build_non_worker_hosts(inputs: ScalingInput, state: ClusterResourceState) -> ObservedHosts:
    """Build the hosts of the head and of any node that joined from outside the cluster."""
    worker_ids = {node.id for group in inputs.groups for replica in group.replicas for node in replica.nodes}
    nodes = [node for node in state.nodes.values() if node.state in ("RUNNING", "IDLE") and node.id not in worker_ids]
    hosts, checks = [], []
    for node in nodes:
        if grace_period := _find_join_grace_period(inputs, node):
            checks.append(grace_period)
        hosts.append(_build_joined_host(node, node.pod, "", node.pod, as_empty=grace_period is not None))
    return hosts, checks


def build_replica_hosts(inputs: ScalingInput, replicas: Iterable[tuple[WorkerGroup, Replica]]) -> ObservedHosts:
    """Build the hosts of `replicas` in retention order, including the hosts that have no pod yet."""
    hosts, checks = [], []
    max_hosts = _count_useful_hosts(inputs)
    for group, replica in sorted(replicas, key=lambda pair: get_retention_key(pair[1])):
        for index in range(max(min(group.host_count, max_hosts), len(replica.pods))):
            pod = replica.pods[index] if index < len(replica.pods) else None
            node = find_ray_node(inputs.ray_state, pod) if pod else None
            name = pod.name if pod else f"{replica.name}/{index}"
            if node is None:
                hosts.append(_build_starting_host(group, name, replica.name, index, replica.size))
            elif node.state != "DRAINING":
                if grace_period := _find_join_grace_period(inputs, node):
                    checks.append(grace_period)
                hosts.append(
                    _build_joined_host(node, name, group.name, replica.name, as_empty=grace_period is not None)
                )
    return hosts, checks


def build_planned_hosts(
    inputs: ScalingInput, groups: Iterable[WorkerGroup], replica_counts: Mapping[str, int], prefix: str
) -> Iterator[ExistingNode]:
    """Yield the hosts of replicas that have no pods yet. `prefix` makes their names unique."""
    max_hosts = _count_useful_hosts(inputs)
    for group in groups:
        for replica_index in range(replica_counts.get(group.name, 0)):
            replica_name = f"{prefix}/{group.name}/{replica_index}"
            for index in range(min(group.host_count, max_hosts)):
                yield _build_starting_host(group, f"{replica_name}/{index}", replica_name, index)


def _count_useful_hosts(inputs: ScalingInput) -> int:
    """Bound the hosts that are built for a replica without pods. Each request occupies at most one."""
    demand = inputs.ray_state.demand if inputs.ray_state else ResourceDemand()
    bundle_count = sum(max(map(len, gang.options), default=0) for gang in demand.gangs)
    return max(sum(demand.shapes.values()) + sum(demand.requested.values()) + bundle_count, _MIN_BUILT_HOSTS)


def _find_join_grace_period(inputs: ScalingInput, node: RayNode) -> TimerCheck | None:
    joined_at = inputs.ray.joined_at.get(node.pod)
    if joined_at is None:
        return None
    check = check_deadline(inputs.now, joined_at + _JOIN_GRACE_SECONDS)
    return None if check.expired else check


def _build_starting_host(
    group: WorkerGroup, name: str, replica_name: str, host_index: int, size: PodSize | None = None
) -> ExistingNode:
    template = group.template
    total = template.resources | size.resources if size else template.resources
    if host_index == 0 and template.first_host_resources:
        total = total | template.first_host_resources
    return ExistingNode(
        name=name,
        group=group.name,
        replica=replica_name,
        total=total,
        free=total,
        labels=template.labels,
        starting=True,
    )


def _build_joined_host(node: RayNode, name: str, group_name: str, replica_name: str, *, as_empty: bool) -> ExistingNode:
    return ExistingNode(
        name=name,
        group=group_name,
        replica=replica_name,
        total=node.total,
        free=node.total if as_empty else node.available,
        labels=node.labels,
        placement_groups=node.placement_groups,
    )
