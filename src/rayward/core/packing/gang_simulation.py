"""Simulating Ray's placement of a placement group, to check that Ray finds the packing that the planner found.

Ray places bundles greedily, the largest on the node with the most free resources, and never backtracks. With unequal
bundles it can miss a feasible packing, and the group would stay pending although the hosts appear sufficient.
"""

from collections.abc import Sequence

from rayward.core.packing.feasibility import PRECISION, matches_selectors
from rayward.core.packing.types import ExistingNode
from rayward.core.ray.state import GangRequest, ResourceShape

_BUILT_IN_RESOURCES = ("GPU", "memory", "CPU")


def needs_simulation(gang: GangRequest) -> bool:
    if gang.strategy == "STRICT_PACK" or len(gang.options) != 1:
        return False
    return any(bundle != gang.options[0][0] for bundle in gang.options[0])


def simulate_placement(gang: GangRequest, hosts: Sequence[ExistingNode]) -> tuple[set[str], ResourceShape | None]:
    """Return the `hosts` that Ray would use for `gang`, and the bundle at which it would fail, if any."""
    strict = gang.strategy == "STRICT_SPREAD"
    unused = [_SimulatedNode(host) for host in hosts if not (strict and gang.id in host.placement_groups)]
    used: list[_SimulatedNode] = []
    bundles = sorted(gang.options[0], key=_get_sort_key, reverse=True)
    while bundles:
        bundle = bundles.pop(0)
        if node := _find_best_node(bundle, unused):
            unused.remove(node)
            used.append(node)
        elif gang.strategy != "SPREAD" or not (node := _find_best_node(bundle, used)):
            return {entry.host.name for entry in used}, bundle
        node.try_allocate(bundle)
        if gang.strategy == "PACK":
            bundles = [entry for entry in bundles if not node.try_allocate(entry)]
    return {entry.host.name for entry in used}, None


class _SimulatedNode:
    def __init__(self, host: ExistingNode) -> None:
        self.host, self.free = host, dict(host.free)

    def score_bundle(self, bundle: ResourceShape) -> float:
        """Sum the fractions of the free resources that remain after `bundle`. Return -1 if it does not fit."""
        score = 0.0
        for name, amount in bundle.resources:
            free = self.free.get(name, 0)
            if amount > free + 0.5 / PRECISION:
                return -1
            score += max(1 - amount / free, 0) if free > 0 else 0
        return score if matches_selectors(bundle.selectors, self.host.labels) else -1

    def try_allocate(self, bundle: ResourceShape) -> bool:
        if fits := self.score_bundle(bundle) >= 0:
            self.free.update({name: self.free.get(name, 0) - amount for name, amount in bundle.resources})
        return fits


def _find_best_node(bundle: ResourceShape, nodes: Sequence[_SimulatedNode]) -> _SimulatedNode | None:
    best = max(nodes, key=lambda node: node.score_bundle(bundle), default=None)
    return best if best and best.score_bundle(bundle) >= 0 else None


def _get_sort_key(bundle: ResourceShape) -> tuple[float, ...]:
    """Return Ray's sort key: GPUs, then custom resources, memory and CPUs."""
    amounts = dict(bundle.resources)
    gpus, memory, cpus = (amounts.pop(name, 0.0) for name in _BUILT_IN_RESOURCES)
    return gpus, sum(amounts.values()), memory, cpus
