"""Placement groups with a `topology_strategy`, whose bundles must all be on nodes with one value of a label.

Each value is a domain. Such a group is rewritten to have one alternative per domain, which the planner tries in order.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from rayward.core.packing.assignment import Assignment
from rayward.core.packing.feasibility import TPU_SLICE_LABEL
from rayward.core.packing.launch_options import LaunchLimits
from rayward.core.packing.model import PackingModel
from rayward.core.packing.pending_nodes import build_pending_nodes
from rayward.core.packing.selector_index import UNKNOWN_LABEL_VALUE
from rayward.core.packing.types import ExistingNode, NodeType
from rayward.core.ray.state import GangRequest, LabelConstraint, ResourceShape

_MAX_EXISTING_DOMAINS = 64


def assign_replica_domains(
    keys: Iterable[str], hosts: Sequence[ExistingNode], node_types: Sequence[NodeType]
) -> tuple[Sequence[ExistingNode], Sequence[NodeType]]:
    """Give each new replica a domain of its own, in the groups for which one of `keys` is unpredictable."""
    for key in keys:
        groups = {node_type.name for node_type in node_types if _has_replica_domains(node_type, key)}
        joined = {host.replica: host.labels[key] for host in hosts if not host.starting and key in host.labels}
        hosts = [
            replace(host, labels={**host.labels, key: joined.get(host.replica, f"<{host.replica}>")})
            if host.starting and host.group in groups
            else host
            for host in hosts
        ]
        node_types = [
            replace(
                node_type,
                labels={**node_type.labels, key: f"<new {node_type.name}>"},
                varying_labels=node_type.varying_labels | {key},
            )
            if node_type.name in groups
            else node_type
            for node_type in node_types
        ]
    return hosts, node_types


def expand_domains(gang: GangRequest, hosts: Sequence[ExistingNode], node_types: Sequence[NodeType]) -> GangRequest:
    """Return `gang` with an alternative per domain: those that cannot grow first, then the least used ones."""
    key = gang.topology_label
    if not key:
        return gang
    names = {name for bundle in gang.options[0] for name, _ in bundle.resources}
    free_hosts = Counter[str]()
    for host in hosts:
        if key in host.labels:
            free_hosts[host.labels[key]] += all(host.free.get(name, 0) > 0 for name in names)
    preferred = sorted(node_types, key=lambda entry: (bool(entry.accelerators), -entry.priority, entry.price))
    launchable = dict.fromkeys(
        node_type.labels[key]
        for node_type in preferred
        if key in node_type.labels and (not _has_replica_domains(node_type, key) or _fits_one_replica(gang, node_type))
    )
    fixed = [value for value, _ in free_hosts.most_common() if value not in launchable][:_MAX_EXISTING_DOMAINS]
    # The hosts that are launched for a domain move it to the front, so the next decision chooses it again.
    domains = [*fixed, *sorted(launchable, key=lambda value: -free_hosts[value])]
    # Without a domain, the one alternative matches no host.
    domains = [value for value in domains if value != UNKNOWN_LABEL_VALUE] or ["<none>"]
    options = tuple(
        _require_label(bundles, LabelConstraint(key, frozenset([value])))
        for bundles in gang.options
        for value in domains
    )
    return replace(gang, options=options, topology_label="")


def _require_label(bundles: Sequence[ResourceShape], rule: LabelConstraint) -> tuple[ResourceShape, ...]:
    constrained = {bundle: bundle.with_constraints((rule,)) for bundle in set(bundles)}
    return tuple(constrained[bundle] for bundle in bundles)


def _has_replica_domains(node_type: NodeType, key: str) -> bool:
    if key == TPU_SLICE_LABEL and key not in node_type.labels:
        return bool(node_type.resources.get("TPU")) and key not in node_type.missing_labels
    return key in node_type.varying_labels


def _fits_one_replica(gang: GangRequest, node_type: NodeType) -> bool:
    model = PackingModel({}, [gang], build_pending_nodes(node_type, ""), ())
    assignment = Assignment(model, model.build_bins(use_total=True), LaunchLimits({}, frozendict()))
    return not assignment.with_demand().unplaced_gangs
