"""Builders for the planner's inputs, and a simulated cluster that applies its results."""

from collections import Counter
from itertools import count

from msgspec import structs

from rayward.core.packing.feasibility import IMPLICIT_PREFIX, estimate_price
from rayward.core.packing.pending_nodes import build_pending_nodes
from rayward.core.packing.planner import pack_demand
from rayward.core.packing.types import ExistingNode, NodeType
from rayward.core.ray.state import GangRequest, LabelConstraint, ResourceShape

GIB = 2**30
IMPLICIT = IMPLICIT_PREFIX + "app:deployment"


def build_in_constraint(key, *values):
    return LabelConstraint(key, frozenset(values))


def build_not_in_constraint(key, *values):
    return LabelConstraint(key, frozenset(values), negated=True)


def build_shape(*selectors, **resources):
    return ResourceShape(tuple(sorted(resources.items())), tuple(map(tuple, selectors)))


def build_gang(strategy, *bundles, name="pg", fallbacks=()):
    return GangRequest(id=name, strategy=strategy, options=(bundles, *map(tuple, fallbacks)))


def build_node_type(name, *, price=None, priority=0, headroom=2**31, hosts=1, labels=None, **resources):
    """Build a node type that counts against the limits `cpu`, `gpu` and `price`."""
    usage = {key.lower(): amount * hosts for key, amount in resources.items()}
    price = estimate_price(usage) if price is None else price
    return NodeType(
        name=name,
        resources=resources,
        labels=labels or {},
        hosts=hosts,
        price=price,
        priority=priority,
        headroom=headroom,
        usage={**usage, "price": price},
    )


def build_tpu_slice(**options):
    return structs.replace(
        build_node_type("tpu", hosts=2, CPU=8, TPU=4, **options), first_host_resources={"TPU-v4-16-head": 1}
    )


def build_existing_node(
    name, group="", *, free=None, labels=None, placement_groups=(), starting=False, replica="", **total
):
    return ExistingNode(
        name=name,
        group=group,
        replica=replica or name,
        total=total,
        free=total if free is None else free,
        labels=labels or {},
        placement_groups=frozenset(placement_groups),
        starting=starting,
    )


class PackingSimulator:
    """Tracks hosts, headrooms and limits as replicas are launched and cancelled."""

    def __init__(self, node_types, hosts=(), limits=None):
        self.node_types, self.hosts, self.limits = list(node_types), list(hosts), dict(limits or {})
        self._replica_counter = count()

    def plan_packing(self, demand):
        return pack_demand(demand, self.hosts, self.node_types, frozendict(self.limits))

    def launch_replicas(self, replicas, random=None):
        """Add `replicas` as starting hosts, shuffled by `random` if it is provided."""
        new_replicas = [
            build_pending_nodes(node_type, f"{node_type.name}-{next(self._replica_counter)}")
            for node_type in self.node_types
            for _ in range(replicas.get(node_type.name, 0))
        ]
        if random:
            random.shuffle(new_replicas)
        self.hosts += [node for replica in new_replicas for node in replica]
        self._consume_limits(replicas)

    def cancel_unneeded(self, packing):
        """Remove the starting hosts that `packing` does not need, and return the replica counts by group."""
        unneeded = [node for node in self.hosts if node.starting and node.name not in packing.needed]
        self.hosts = [node for node in self.hosts if not node.starting or node.name in packing.needed]
        cancelled = Counter(group for group, _ in {(node.group, node.replica) for node in unneeded})
        self._consume_limits({group: -replicas for group, replicas in cancelled.items()})
        return cancelled

    def _consume_limits(self, replicas):
        for index, node_type in enumerate(self.node_types):
            replica_count = replicas.get(node_type.name, 0)
            self.node_types[index] = structs.replace(node_type, headroom=node_type.headroom - replica_count)
            self.limits = {
                name: remaining - node_type.usage.get(name, 0) * replica_count
                for name, remaining in self.limits.items()
            }
