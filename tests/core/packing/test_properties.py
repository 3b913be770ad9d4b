"""Properties of the planner for any demand: it respects limits, launches enough, and is stable."""

from collections import Counter
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import structs

from benchmarks.planning_bound import compute_lower_bound
from benchmarks.planning_input import build_planning_input
from benchmarks.planning_instances import format_group_name, generate_instance, generate_small_instance
from rayward.core.packing import column_generation
from rayward.core.packing.feasibility import list_feasible_groups, matches_selectors
from rayward.core.packing.selector_index import SelectorIndex
from rayward.core.ray.state import LabelConstraint, ResourceDemand
from tests.harness.packing import (
    GIB,
    PackingSimulator,
    build_existing_node,
    build_gang,
    build_in_constraint,
    build_node_type,
    build_not_in_constraint,
    build_shape,
)

quick_settings = settings(
    max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def build_amounts_strategy(**choices):
    drawn = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in choices.items()})
    return drawn.map(lambda resources: {name: amount for name, amount in resources.items() if amount})


SELECTORS = [
    (),
    (),
    (),
    ([build_in_constraint("zone", "a")],),
    ([build_not_in_constraint("zone", "a")],),
    ([build_in_constraint("zone", "c")], [build_in_constraint("zone", "b")]),
]
shapes = st.builds(
    lambda selectors, resources: build_shape(*selectors, **resources),
    st.sampled_from(SELECTORS),
    build_amounts_strategy(CPU=[1, 2, 0.5, 3, 5], memory=[0, GIB, 3 * GIB, 8 * GIB], GPU=[0, 0, 0, 0, 1, 0.5, 0.6]),
)
gangs = st.lists(
    st.tuples(
        st.sampled_from(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]),
        st.lists(shapes, min_size=1, max_size=3),
        st.integers(1, 3),
    ),
    max_size=2,
).map(
    lambda drawn: tuple(
        build_gang(strategy, *bundles * repeat_count, name=str(index))
        for index, (strategy, bundles, repeat_count) in enumerate(drawn)
    )
)
counts = st.dictionaries(shapes, st.integers(1, 30), max_size=4)
demands = st.builds(ResourceDemand, shapes=counts, gangs=gangs, requested=st.just({}) | counts)


@st.composite
def simulators(draw):
    node_types = [
        build_node_type(
            f"g{index}",
            price=draw(st.sampled_from([None, None, 1, 0])),
            priority=draw(st.sampled_from([0, 0, 1])),
            headroom=draw(st.sampled_from([2**31, 2**31, 0, 2, 7])),
            hosts=draw(st.sampled_from([1, 1, 1, 2])),
            labels=draw(st.sampled_from([{}, {"zone": "a"}, {"zone": "b"}])),
            **draw(build_amounts_strategy(CPU=[8, 2, 4, 6], memory=[16 * GIB, 4 * GIB, 8 * GIB], GPU=[0, 0, 1, 2])),
        )
        for index in range(draw(st.integers(1, 4)))
    ]
    running = draw(st.lists(st.tuples(st.sampled_from(node_types), st.sampled_from([0, 0.5, 1])), max_size=3))
    hosts = [
        build_existing_node(
            f"live-{index}-{number}",
            entry.name,
            replica=f"live-{index}",
            labels=entry.labels,
            free={name: amount * share for name, amount in entry.resources.items()},
            **entry.resources,
        )
        for index, (entry, share) in enumerate(running)
        for number in range(entry.hosts)
    ]
    return PackingSimulator(node_types, hosts, draw(st.sampled_from([{}, {}, {"cpu": 30}, {"gpu": 3, "price": 9.5}])))


@quick_settings
@given(demands, simulators())
def test_launches_respect_headroom_and_limits(demand, simulator):
    packing = simulator.plan_packing(demand)
    assert packing.served.keys() == packing.launch.keys()
    assert all(count > 0 for count in packing.launch.values())
    assert packing.needed <= {entry.name for entry in simulator.hosts}
    simulator.launch_replicas(packing.launch)
    assert min(entry.headroom for entry in simulator.node_types) >= 0
    assert min(simulator.limits.values(), default=0) >= -1e-6


@quick_settings
@given(counts, simulators())
def test_tasks_are_unmet_only_when_no_feasible_group_can_launch(pending, simulator):
    packing = simulator.plan_packing(ResourceDemand(shapes=pending))
    simulator.launch_replicas(packing.launch)
    growable = {
        entry.name
        for entry in simulator.node_types
        if entry.headroom
        and all(entry.usage.get(limit_name, 0) <= remaining for limit_name, remaining in simulator.limits.items())
    }
    for unmet in packing.unmet:
        assert unmet.groups == list_feasible_groups(unmet.request, simulator.node_types)
        assert unmet.infeasible == (not unmet.groups)
        assert growable.isdisjoint(unmet.groups)


@quick_settings
@given(demands, simulators(), st.integers(0, 9))
def test_same_demand_launches_and_cancels_nothing_when_already_launched(demand, simulator, seed):
    simulator.launch_replicas(simulator.plan_packing(demand).launch, Random(seed))
    packing = simulator.plan_packing(demand)
    assert packing.launch == {}
    assert simulator.cancel_unneeded(packing) == {}


@quick_settings
@given(st.lists(demands, min_size=2, max_size=3), simulators(), st.integers(0, 9))
def test_plan_converges_when_demand_changes(history, simulator, seed):
    for demand in history:
        for _ in range(3):
            packing = simulator.plan_packing(demand)
            simulator.cancel_unneeded(packing)
            simulator.launch_replicas(packing.launch, Random(seed))
        packing = simulator.plan_packing(demand)
        assert (packing.launch, simulator.cancel_unneeded(packing)) == ({}, {})


@quick_settings
@given(demands, simulators())
def test_result_is_independent_of_shape_order(demand, simulator):
    packing = simulator.plan_packing(demand)
    column_generation.solve_cutting_stock.cache_clear()
    assert simulator.plan_packing(structs.replace(demand, shapes=dict(reversed(demand.shapes.items())))) == packing


rules = st.builds(LabelConstraint, st.sampled_from("xy"), st.frozensets(st.sampled_from("abc")), st.booleans())


@quick_settings
@given(
    st.lists(st.lists(rules, max_size=3).map(tuple), max_size=4),
    st.dictionaries(st.sampled_from("xy"), st.sampled_from("abd")),
)
def test_selector_index_agrees_with_matches_selectors(selectors, labels):
    selector_index = SelectorIndex(selectors)
    for subset in (selectors, *([entry] for entry in selectors)):
        assert bool(selector_index.match_labels(labels) & selector_index.encode_selectors(subset)) == matches_selectors(
            subset, labels
        )


def can_fit(pending, free_capacities):
    """Search exhaustively, per GPU device. Each of `free_capacities` is a CPU count and free GPU fractions."""
    if not pending:
        return True
    (cpus, gpu), remainder = pending[0], pending[1:]
    return any(
        can_fit(
            remainder,
            [
                *free_capacities[:node_index],
                (free - cpus, (*gpus[:device], remaining - gpu, *gpus[device + 1 :])),
                *free_capacities[node_index + 1 :],
            ],
        )
        for node_index, (free, gpus) in enumerate(free_capacities)
        for device, remaining in enumerate(gpus)
        if free >= cpus and remaining >= gpu - 1e-9 and (free, gpus) not in free_capacities[:node_index]
    )


@quick_settings
@given(
    st.lists(st.tuples(st.integers(1, 5), st.sampled_from([0, 0.3, 0.4, 0.6, 0.7, 1])), min_size=1, max_size=7),
    st.lists(st.tuples(st.integers(5, 9), st.integers(1, 2)), min_size=1, max_size=3),
)
def test_launched_replicas_hold_the_demand(tasks, pods):
    simulator = PackingSimulator(
        build_node_type(f"g{index}", CPU=cpus, GPU=gpus) for index, (cpus, gpus) in enumerate(pods)
    )
    simulator.launch_replicas(
        simulator.plan_packing(
            ResourceDemand(shapes=Counter(build_shape(CPU=cpus, GPU=gpu) for cpus, gpu in tasks))
        ).launch
    )
    assert can_fit(
        sorted(tasks, reverse=True), [(host.total["CPU"], (1,) * host.total["GPU"]) for host in simulator.hosts]
    )


def build_realistic_problem(problem):
    node_types = [
        build_node_type(format_group_name(index), price=pod.price, **pod.resources)
        for index, pod in enumerate(problem.groups)
    ]
    hosts = [
        build_existing_node(
            f"live-{index}", format_group_name(group), free=free.resources, **problem.groups[group].resources
        )
        for index, (group, free) in enumerate(problem.nodes)
    ]
    return PackingSimulator(node_types, hosts), {
        build_shape(**size.resources): count for size, count in problem.requests.items()
    }


def test_launch_cost_is_near_lower_bound():
    ratios = []
    for problem in (generate_small_instance(seed, gpus=seed % 2 == 0) for seed in range(20)):
        simulator, pending = build_realistic_problem(problem)
        ratios.append(
            problem.compute_cost(simulator.plan_packing(ResourceDemand(shapes=pending)).launch)
            / compute_lower_bound(problem)
        )
    assert min(ratios) >= 1 - 1e-6
    assert sum(ratios) / len(ratios) <= 1.04
    assert max(ratios) <= 1.2


def test_full_decision_from_gcs_reply_matches_planner():
    problem = generate_instance(1, requests=300, shapes=6, groups=4, nodes=30)
    simulator, pending = build_realistic_problem(problem)
    assert (
        +Counter(build_planning_input(problem).decide_plan())
        == simulator.plan_packing(ResourceDemand(shapes=pending)).launch
    )


@pytest.mark.parametrize("seed", range(12))
def test_growing_demand_causes_no_churn(seed):
    large = generate_instance(seed, requests=5000, shapes=40, groups=12, nodes=200)
    simulator, pending = build_realistic_problem(
        large if seed < 2 else generate_small_instance(seed, gpus=seed % 2 == 0)
    )
    random = Random(seed)
    for share in (0.1, 0.6, 1):
        demand = ResourceDemand(shapes={entry: max(1, int(count * share)) for entry, count in pending.items()})
        simulator.launch_replicas(simulator.plan_packing(demand).launch, random)
        packing = simulator.plan_packing(demand)
        assert (packing.launch, packing.unmet, simulator.cancel_unneeded(packing)) == ({}, (), {})


def schedule_fitting_tasks(joining, pending, random):
    """Fill `joining` as Ray fills a new node: shapes in random order, as many of each as fit."""
    free = dict(joining.free)
    for entry in random.sample(list(pending), len(pending)):
        running = min(pending[entry], *(int(free.get(name, 0) // amount) for name, amount in entry.resources))
        pending[entry] -= running
        free |= {name: free.get(name, 0) - amount * running for name, amount in entry.resources}
    return structs.replace(joining, free=free, starting=False)


@pytest.mark.parametrize("seed", range(12))
def test_demand_drains_without_relaunching_cancelled_groups_when_ray_packs_differently(seed):
    simulator, pending = build_realistic_problem(generate_small_instance(seed, gpus=seed % 2 == 0))
    random, cancelled = Random(seed), Counter()
    while demand := ResourceDemand(shapes=+Counter(pending)):
        packing = simulator.plan_packing(demand)
        assert cancelled.keys().isdisjoint(packing.launch)
        cancelled += simulator.cancel_unneeded(packing)
        simulator.launch_replicas(packing.launch, random)
        starting = [index for index, entry in enumerate(simulator.hosts) if entry.starting]
        assert starting
        for index in starting[: 1 + len(starting) // 3]:
            simulator.hosts[index] = schedule_fitting_tasks(simulator.hosts[index], pending, random)


@pytest.mark.parametrize("seed", range(6))
def test_request_resources_stays_satisfied_when_hosts_are_busy(seed):
    simulator, requested = build_realistic_problem(generate_small_instance(seed, gpus=seed % 2 == 0))
    demand = ResourceDemand(requested=requested)
    simulator.launch_replicas(simulator.plan_packing(demand).launch, Random(seed))
    simulator.hosts = [structs.replace(entry, free={}, starting=False) for entry in simulator.hosts]
    packing = simulator.plan_packing(demand)
    assert (packing.launch, packing.needed) == ({}, {entry.name for entry in simulator.hosts})
