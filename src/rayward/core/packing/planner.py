"""The planner's entry point: which replicas to launch, which hosts to retain, and which requests are unmet."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from msgspec import structs

from rayward.core.packing import results
from rayward.core.packing.feasibility import describe_request, is_cpu_request
from rayward.core.packing.gang_simulation import needs_simulation, simulate_placement
from rayward.core.packing.launch_options import LaunchLimits
from rayward.core.packing.limits import RemainingLimits, subtract_usage
from rayward.core.packing.model import AcceleratorUse, PackingModel
from rayward.core.packing.pending_nodes import build_pending_nodes, with_predicted_labels
from rayward.core.packing.stabilization import compute_stable_assignment
from rayward.core.packing.topology import assign_replica_domains, expand_domains
from rayward.core.packing.types import ExistingNode, NodeType, PackingResult
from rayward.core.ray.state import GangRequest, ResourceDemand, ResourceShape

MAX_SIMULATION_STEPS = 50_000
"""The maximum of bundles times hosts, summed over one decision's simulations of Ray's placement."""


class _PackingInput(NamedTuple):
    hosts: Sequence[ExistingNode]
    node_types: Sequence[NodeType]
    remaining_limits: RemainingLimits

    def subtract_launches(self, replicas: Mapping[str, int]) -> _PackingInput:
        """Subtract `replicas` from the headrooms and limits. A negative count is a cancellation."""
        limits, node_types = self.remaining_limits, []
        for node_type in self.node_types:
            replica_count = replicas.get(node_type.name, 0)
            limits = subtract_usage(limits, node_type.usage, replica_count)
            node_types.append(structs.replace(node_type, headroom=node_type.headroom - replica_count))
        return _PackingInput(self.hosts, node_types, limits)


def pack_demand(
    demand: ResourceDemand,
    hosts: Sequence[ExistingNode],
    node_types: Sequence[NodeType],
    remaining_limits: RemainingLimits,
) -> PackingResult:
    """Pack `demand` onto `hosts`, which are in retention order, then onto new replicas within `remaining_limits`.

    The result is deterministic and stable: once its launches are among `hosts`, the same demand launches nothing.
    """
    if not demand:
        return PackingResult()
    if any(gang.topology_label for gang in demand.gangs):
        return _pack_topology_demand(demand, hosts, node_types, remaining_limits)
    if any(shape.selectors for shape in demand.iterate_shapes()):
        hosts = with_predicted_labels(hosts, node_types)
    cluster = _PackingInput(hosts, node_types, remaining_limits)
    packing = _add_gang_replicas(_pack_all_stages(demand, cluster), demand, cluster)
    needed = packing.needed
    if multi_host_groups := {node_type.name for node_type in node_types if node_type.hosts > 1}:
        replicas = {(host.group, host.replica) for host in hosts if host.name in needed}
        needed |= {
            host.name for host in hosts if host.group in multi_host_groups and (host.group, host.replica) in replicas
        }
    if not packing.launch and any(host.starting and host.name not in needed for host in hosts):
        needed |= _find_required_pending_nodes(demand, cluster)
    return structs.replace(packing, needed=needed)


def count_missing_requests(requested: Mapping[ResourceShape, int], hosts: Sequence[ExistingNode]) -> int:
    """Count the bundles of `requested` that exceed the total resources of `hosts`."""
    model = PackingModel(requested, (), hosts, ())
    remaining = dict(model.tasks)
    model.encoding.pack_bins(model.build_bins(use_total=True), remaining)
    return sum(remaining.values()) + sum(unmet.count for unmet in model.skipped)


def _pack_topology_demand(
    demand: ResourceDemand, hosts: Sequence[ExistingNode], node_types: Sequence[NodeType], limits: RemainingLimits
) -> PackingResult:
    keys = sorted({gang.topology_label for gang in demand.gangs} - {""})
    hosts, node_types = assign_replica_domains(keys, hosts, node_types)
    expand = cache(lambda gang: expand_domains(gang, hosts, node_types))
    gangs = tuple(structs.replace(expand(structs.replace(gang, id="")), id=gang.id) for gang in demand.gangs)
    packing = pack_demand(structs.replace(demand, gangs=gangs), hosts, node_types, limits)
    originals = {gang.id: gang for gang in demand.gangs}
    unmet = tuple(
        structs.replace(entry, request=originals[entry.request.id]) if isinstance(entry.request, GangRequest) else entry
        for entry in packing.unmet
    )
    return structs.replace(packing, unmet=unmet)


def _pack_all_stages(demand: ResourceDemand, cluster: _PackingInput) -> PackingResult:
    """Pack `request_resources` and pending work onto the same nodes: one counts total capacity, the other free."""
    if not demand.requested:
        return _pack_stage(demand, cluster, requested=False)
    if not demand.shapes and not demand.gangs:
        return _pack_stage(demand, cluster, requested=True)
    packing = _pack_both_stages(demand, cluster, requested_first=True)
    if len(packing.launch) < 2:
        return packing
    prices = {node_type.name: node_type.price for node_type in cluster.node_types}

    def compute_score(result: PackingResult) -> tuple[int, float]:
        unmet_count = sum(unmet.count for unmet in result.unmet)
        return unmet_count, sum(prices[group] * count for group, count in result.launch.items())

    return min(packing, _pack_both_stages(demand, cluster, requested_first=False), key=compute_score)


def _pack_both_stages(demand: ResourceDemand, cluster: _PackingInput, *, requested_first: bool) -> PackingResult:
    first = _pack_stage(demand, cluster, requested=requested_first)
    second = _pack_stage(demand, cluster, requested=not requested_first, pending_launches=first.launch)
    launch = Counter(first.launch) + Counter(second.launch)
    served = {
        group: (*first.served.get(group, ()), *second.served.get(group, ()))[: results.MAX_REPORTED_REQUESTS]
        for group in launch
    }
    return PackingResult(
        launch=frozendict(launch),
        served=frozendict(served),
        needed=first.needed | second.needed,
        unmet=first.unmet + second.unmet,
    )


def _pack_stage(
    demand: ResourceDemand,
    cluster: _PackingInput,
    *,
    requested: bool,
    pending_launches: Mapping[str, int] = frozendict(),
) -> PackingResult:
    if not requested:
        model = PackingModel(demand.shapes, demand.gangs, cluster.hosts, cluster.node_types)
        return _pack_model(model, cluster, pending_launches, requested=False)

    def pack_requested(accelerator_use: AcceleratorUse) -> PackingResult:
        model = PackingModel(demand.requested, (), cluster.hosts, cluster.node_types, accelerator_use)
        return _pack_model(model, cluster, pending_launches, requested=True)

    # No work waits for this capacity, and libraries request more than they can get. So it buys no accelerator where
    # another group fits, nor for CPUs of which it would still get too few.
    packing = pack_requested("if-only-fit")
    lacks_cpus = any(
        isinstance(unmet.request, ResourceShape) and is_cpu_request(unmet.request) for unmet in packing.unmet
    )
    if lacks_cpus and any(node_type.accelerators for node_type in cluster.node_types):
        return pack_requested("never")
    return packing


def _pack_model(
    model: PackingModel, cluster: _PackingInput, pending_launches: Mapping[str, int], *, requested: bool
) -> PackingResult:
    launch_limits = LaunchLimits(
        {launch_option: max(launch_option.node_type.headroom, 0) for launch_option in model.launch_options},
        cluster.remaining_limits,
    )
    pending_by_option = {
        launch_option: pending_launches[launch_option.node_type.name]
        for launch_option in model.launch_options
        if launch_option.node_type.name in pending_launches
    }
    stable = compute_stable_assignment(model, model.build_bins(use_total=requested), launch_limits, pending_by_option)
    launch = {
        launch_option.node_type.name: stable.launch[launch_option]
        for launch_option in model.launch_options
        if launch_option in stable.launch
    }
    return PackingResult(
        launch=frozendict(launch),
        served=frozendict(results.summarize_served(stable.assignments, launch) if launch else {}),
        needed=frozenset(stable.needed),
        unmet=tuple(results.list_unmet(stable.assignments[-1], requested=requested)),
    )


def _add_gang_replicas(packing: PackingResult, demand: ResourceDemand, cluster: _PackingInput) -> PackingResult:
    """Return `packing` with the additional replicas that Ray's greedy placement of `demand.gangs` requires.

    Each placement group is simulated independently. Once Ray places one, the next decision simulates the others again.
    """
    gangs = {(gang.strategy, gang.options): gang for gang in demand.gangs if needs_simulation(gang)}
    for unmet in packing.unmet:
        if isinstance(unmet.request, GangRequest):
            gangs.pop((unmet.request.strategy, unmet.request.options), None)
    remaining_steps = MAX_SIMULATION_STEPS
    for gang in gangs.values():
        while True:
            launches = [(node_type, packing.launch.get(node_type.name, 0)) for node_type in cluster.node_types]
            host_count = len(cluster.hosts) + sum(node_type.hosts * count for node_type, count in launches)
            remaining_steps -= len(gang.options[0]) * host_count
            if remaining_steps < 0:
                return packing
            new_hosts = [
                host
                for node_type, count in launches
                for _ in range(count)
                for host in build_pending_nodes(node_type, "")
            ]
            previous_launch = packing.launch
            packing = _simulate_and_extend(packing, gang, new_hosts, cluster)
            if packing.launch == previous_launch:
                break
    return packing


def _simulate_and_extend(
    packing: PackingResult, gang: GangRequest, new_hosts: list[ExistingNode], cluster: _PackingInput
) -> PackingResult:
    """Simulate the placement of `gang`, and add a replica to `packing` for the bundle at which Ray would fail."""
    used, unplaced = simulate_placement(gang, [*cluster.hosts, *new_hosts])
    needed_hosts = [host for host in cluster.hosts if host.name in packing.needed]
    # Placement must still succeed after the hosts that are not needed have been removed.
    if unplaced or simulate_placement(gang, [*needed_hosts, *new_hosts])[1]:
        used_names = used.intersection(host.name for host in cluster.hosts)
        packing = structs.replace(packing, needed=packing.needed | used_names)
    if not unplaced:
        return packing
    additional = _pack_all_stages(
        ResourceDemand(shapes=frozendict({unplaced: 1})), cluster.subtract_launches(packing.launch)._replace(hosts=())
    )
    served = {group: ((describe_request(gang), 1),) for group in additional.launch if group not in packing.served}
    return PackingResult(
        launch=frozendict(Counter(packing.launch) + Counter(additional.launch)),
        served=packing.served | served,
        needed=packing.needed,
        unmet=(*packing.unmet, *(structs.replace(unmet, request=gang, infeasible=False) for unmet in additional.unmet)),
    )


def _find_required_pending_nodes(demand: ResourceDemand, cluster: _PackingInput) -> set[str]:
    """Return the starting hosts if they are exactly what `demand` would launch without them.

    Packed in a different order than at their launch, fewer of them can be sufficient. That must not cancel one.
    """
    sizes = {node_type.name: node_type.hosts for node_type in cluster.node_types}
    starting = {host.name: host.group for host in cluster.hosts if host.starting and host.group in sizes}
    counts = {group: hosts // sizes[group] for group, hosts in Counter(starting.values()).items()}
    before = cluster.subtract_launches({group: -count for group, count in counts.items()})
    before = before._replace(hosts=[host for host in cluster.hosts if host.name not in starting])
    packing = _add_gang_replicas(_pack_all_stages(demand, before), demand, before)
    return {*starting, *packing.needed} if packing.launch == counts else set()
