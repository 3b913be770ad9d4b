import pytest
from msgspec import structs

from rayward.core.packing.model import MAX_GANG_SHAPES, MAX_SHAPES
from rayward.core.packing.planner import pack_demand
from rayward.core.packing.types import PackingResult, UnmetRequest
from rayward.core.ray.state import ResourceDemand
from tests.harness.packing import (
    GIB,
    IMPLICIT,
    PackingSimulator,
    build_existing_node,
    build_gang,
    build_in_constraint,
    build_node_type,
    build_not_in_constraint,
    build_shape,
    build_tpu_slice,
)

ONE_CPU = build_shape(CPU=1)


def plan_packing(shapes=None, node_types=(), hosts=(), limits=None, gangs=(), requested=None):
    demand = ResourceDemand(shapes=shapes or {}, gangs=tuple(gangs), requested=requested or {})
    return pack_demand(demand, hosts, node_types, frozendict(limits or {}))


class TestTasks:
    def test_result_is_empty_when_there_is_no_demand(self):
        assert (
            plan_packing({}, [build_node_type("a", CPU=1)], [build_existing_node("h", "a", CPU=1, starting=True)])
            == PackingResult()
        )

    def test_burst_launches_at_once_and_reports_served_requests(self):
        packing = plan_packing({ONE_CPU: 101}, [build_node_type("a", CPU=2)])
        assert packing == PackingResult(launch={"a": 51}, served={"a": (("1 CPU", 101),)})

    def test_run_time_is_independent_of_request_count(self):
        shapes = {build_shape(CPU=3): 2 * 10**9, ONE_CPU: 2 * 10**9}
        assert plan_packing(shapes, [build_node_type("a", CPU=4)]).launch == {"a": 2 * 10**9}

    def test_free_capacity_is_used_first_in_host_order(self):
        hosts = [
            build_existing_node("busy", CPU=4, free={"CPU": 1}),
            build_existing_node("full", CPU=4, free={}),
            *(build_existing_node(n, CPU=2) for n in "xyz"),
        ]
        assert plan_packing({ONE_CPU: 4}, [build_node_type("a", CPU=2)], hosts) == PackingResult(
            needed={"busy", "x", "y"}
        )

    def test_starting_hosts_count_as_capacity_once(self):
        hosts = [build_existing_node(name, "a", CPU=2, starting=True) for name in "xy"]
        packing = plan_packing({ONE_CPU: 5}, [build_node_type("a", CPU=2)], hosts)
        assert (packing.launch, packing.needed) == ({"a": 1}, {"x", "y"})

    def test_fractional_cpus_use_ray_precision(self):
        assert plan_packing({build_shape(CPU=0.1): 10}, [build_node_type("a", CPU=1)]).launch == {"a": 1}
        assert plan_packing({build_shape(CPU=0.3333): 4}, [build_node_type("a", CPU=1)]).launch == {"a": 2}

    def test_empty_request_needs_one_matching_host(self):
        node_types = [build_node_type("a", CPU=1, labels={"zone": "a"})]
        assert plan_packing(
            {build_shape([build_in_constraint("zone", "a")]): 500}, node_types, [build_existing_node("head")]
        ).launch == {"a": 1}

    def test_custom_resources_select_the_group(self):
        node_types = [build_node_type("a", CPU=8), build_node_type("b", CPU=8, licence=2)]
        assert plan_packing({build_shape(CPU=1, licence=1): 3}, node_types).launch == {"b": 2}

    def test_implicit_resource_is_available_on_every_host_unless_used(self):
        hosts = [build_existing_node("new", CPU=8), build_existing_node("taken", CPU=8, free={"CPU": 6, IMPLICIT: 0})]
        packing = plan_packing({build_shape(CPU=1, **{IMPLICIT: 0.5}): 5}, [build_node_type("a", CPU=8)], hosts)
        assert (packing.launch, packing.needed) == ({"a": 2}, {"new"})

    def test_request_with_fewest_feasible_groups_is_packed_first(self):
        pinned = build_shape(CPU=1, disk=1)
        packing = plan_packing(
            {build_shape(CPU=2): 1, pinned: 1}, [build_node_type("a", CPU=2)], [build_existing_node("h", CPU=2, disk=1)]
        )
        assert (packing.launch, packing.unmet) == ({"a": 1}, ())


class TestNodeTypeSelection:
    @pytest.mark.parametrize(
        ("count", "launch"),
        [
            (1, {"three": 1}),
            (5, {"five": 1}),
            (6, {"three": 2}),
            (8, {"three": 1, "five": 1}),
            (51, {"three": 2, "five": 9}),
        ],
    )
    def test_cheapest_combination_is_launched(self, count, launch):
        node_types = [build_node_type("three", CPU=3, price=3), build_node_type("five", CPU=5, price=4.9)]
        assert plan_packing({ONE_CPU: count}, node_types).launch == launch

    def test_complementary_shapes_share_pods(self):
        shapes = {build_shape(CPU=3, memory=GIB): 40, build_shape(CPU=1, memory=15 * GIB): 40}
        node_types = [build_node_type("cpu", CPU=6, memory=2 * GIB), build_node_type("even", CPU=8, memory=32 * GIB)]
        assert plan_packing(shapes, node_types).launch == {"even": 20}

    def test_fewer_pods_are_preferred_when_prices_are_equal(self):
        assert plan_packing({ONE_CPU: 9}, [build_node_type("one", CPU=1), build_node_type("eight", CPU=8)]).launch == {
            "one": 1,
            "eight": 1,
        }

    def test_smaller_group_is_preferred_when_prices_are_zero(self):
        assert plan_packing(
            {ONE_CPU: 1}, [build_node_type("big", CPU=64, price=0), build_node_type("one", CPU=1, price=0)]
        ).launch == {"one": 1}

    def test_priority_precedes_price_until_headroom_is_exhausted(self):
        node_types = [
            build_node_type("cheap", CPU=4, price=1),
            build_node_type("reserved", CPU=2, price=9, priority=1, headroom=3),
        ]
        assert plan_packing({ONE_CPU: 6}, node_types).launch == {"reserved": 3}
        assert plan_packing({ONE_CPU: 7}, node_types).launch == {"reserved": 3, "cheap": 1}

    def test_cpu_request_avoids_accelerators_when_cpu_group_has_headroom(self):
        accelerated = [
            build_node_type("gpu", CPU=8, GPU=1, price=0.01, priority=9),
            build_tpu_slice(price=0.02, priority=9),
        ]
        assert plan_packing({ONE_CPU: 8}, [*accelerated, build_node_type("cpu", CPU=1)]).launch == {"cpu": 8}
        assert plan_packing({ONE_CPU: 8}, [*accelerated, build_node_type("cpu", CPU=1, headroom=2)]).launch == {
            "cpu": 2,
            "gpu": 1,
        }

    def test_spare_launched_capacity_precedes_priority(self):
        node_types = [build_node_type("preferred", CPU=1, priority=1), build_node_type("large", CPU=8)]
        assert plan_packing({ONE_CPU: 3, build_shape(CPU=6): 1}, node_types).launch == {"large": 1, "preferred": 1}

    def test_limit_is_consumed_by_higher_priority_group(self):
        node_types = [build_node_type("low", CPU=4, red=1), build_node_type("high", CPU=4, blue=1, priority=1)]
        assert plan_packing({build_shape(red=1): 2, build_shape(blue=1): 2}, node_types, limits={"cpu": 8}).launch == {
            "high": 2
        }

    def test_gpu_request_shares_gpu_pod_that_cpu_request_requires(self):
        node_types = [build_node_type("small", CPU=2, GPU=1), build_node_type("large", CPU=16, GPU=2)]
        assert plan_packing({build_shape(CPU=8): 1, build_shape(CPU=1, GPU=1): 2}, node_types).launch == {"large": 1}

    def test_cpu_request_uses_spare_capacity_of_gpu_pods(self):
        node_types = [build_node_type("cpu", CPU=4), build_node_type("gpu", CPU=8, GPU=1)]
        assert plan_packing({ONE_CPU: 16, build_shape(CPU=2, GPU=1): 2}, node_types).launch == {"gpu": 2, "cpu": 1}


class TestLabels:
    NODE_TYPES = [
        build_node_type("a", CPU=1, labels={"zone": "a"}, headroom=2),
        build_node_type("b", CPU=1, labels={"zone": "b"}, price=0),
    ]

    def test_in_and_not_in_constraints_select_the_group(self):
        assert plan_packing(
            {build_shape([build_in_constraint("zone", "a", "c")], CPU=1): 1}, self.NODE_TYPES
        ).launch == {"a": 1}
        assert plan_packing(
            {build_shape([build_not_in_constraint("zone", "b")], CPU=1): 1}, self.NODE_TYPES
        ).launch == {"a": 1}

    def test_fallback_selector_is_used_only_when_preferred_group_is_exhausted(self):
        prefers_a = build_shape([build_in_constraint("zone", "a")], [build_in_constraint("zone", "b")], CPU=1)
        assert plan_packing({prefers_a: 2}, self.NODE_TYPES).launch == {"a": 2}
        assert plan_packing({prefers_a: 3}, self.NODE_TYPES).launch == {"a": 2, "b": 1}

    def test_starting_host_matches_its_group_label(self):
        hosts = [build_existing_node("h", "a", CPU=1, starting=True)]
        assert plan_packing(
            {build_shape([build_in_constraint("ray.io/node-group", "a")], CPU=1): 1}, self.NODE_TYPES, hosts
        ) == PackingResult(needed={"h"})

    def test_node_id_selector_launches_nothing(self):
        pinned = build_shape([build_in_constraint("ray.io/node-id", "n1")], CPU=1)
        busy = build_existing_node("h", "a", CPU=1, free={}, labels={"ray.io/node-id": "n1"})
        assert plan_packing({pinned: 2}, self.NODE_TYPES, [busy]) == PackingResult(
            unmet=(UnmetRequest(request=pinned, count=2),)
        )
        assert plan_packing({pinned: 2}, self.NODE_TYPES) == PackingResult(
            unmet=(UnmetRequest(request=pinned, count=2, infeasible=True),)
        )


class TestFractionalGpus:
    @pytest.mark.parametrize(
        ("shares", "pods"),
        [
            ({0.5: 4}, 1),
            ({0.6: 3}, 2),
            ({0.4: 5}, 2),
            ({0.6: 2, 0.4: 2}, 1),
            ({0.6: 2, 0.5: 1}, 2),
            ({1: 1, 0.25: 4}, 1),
            ({2: 1, 0.1: 1}, 2),
            ({0.6: 40, 0.4: 40}, 20),
            ({0.6: 40, 0.3: 100}, 30),
        ],
    )
    def test_fraction_does_not_span_devices(self, shares, pods):
        shapes = {build_shape(GPU=share): count for share, count in shares.items()}
        assert plan_packing(shapes, [build_node_type("two", GPU=2)]).launch == {"two": pods}

    @pytest.mark.parametrize(
        ("total", "free", "requested", "fits"),
        [
            (2, 0.8, 0.6, False),
            (5, 2.0, 0.6, False),
            (2, 0.6, 0.5, False),
            (2, 1.2, 1, False),
            (2, 1.4, 0.6, True),
            (4, 0.5, 0.25, True),
            (8, 2.0, 2, True),
        ],
    )
    def test_bundle_does_not_fit_in_sum_of_free_fractions(self, total, free, requested, fits):
        hosts = [build_existing_node("h", GPU=total, free={"GPU": free})]
        packing = plan_packing(
            {}, [build_node_type("two", GPU=2)], hosts, gangs=[build_gang("PACK", build_shape(GPU=requested))]
        )
        assert packing.launch == ({} if fits else {"two": 1})

    def test_task_launches_nothing_when_it_fits_sum_of_free_fractions(self):
        hosts = [build_existing_node("h", GPU=2, free={"GPU": 0.8})]
        assert plan_packing({build_shape(GPU=0.6): 1}, [build_node_type("two", GPU=2)], hosts) == PackingResult(
            needed={"h"}
        )
        assert plan_packing({build_shape(GPU=0.6): 2}, [build_node_type("two", GPU=2)], hosts).launch == {"two": 1}


class TestLimits:
    def test_headroom_is_not_exceeded(self):
        packing = plan_packing(
            {ONE_CPU: 10}, [build_node_type("a", CPU=2, headroom=3), build_node_type("suspended", CPU=2, headroom=0)]
        )
        assert packing.launch == {"a": 3}
        assert packing.unmet == (UnmetRequest(request=ONE_CPU, count=4, groups=("a", "suspended")),)

    def test_limit_is_shared_between_groups_and_reported(self):
        packing = plan_packing(
            {ONE_CPU: 20}, [build_node_type("four", CPU=4), build_node_type("one", CPU=1)], limits={"cpu": 10, "gpu": 0}
        )
        assert packing.launch == {"four": 2, "one": 2}
        assert packing.unmet == (UnmetRequest(request=ONE_CPU, count=10, groups=("four", "one"), blocking_limit="cpu"),)

    def test_price_limit_tolerates_rounding_error(self):
        assert plan_packing({ONE_CPU: 9}, [build_node_type("a", CPU=1, price=0.1)], limits={"price": 0.3}).launch == {
            "a": 3
        }

    def test_exceeded_limit_blocks_only_groups_that_use_it(self):
        packing = plan_packing(
            {ONE_CPU: 1, build_shape(GPU=1): 1},
            [build_node_type("a", CPU=1), build_node_type("g", GPU=1)],
            limits={"gpu": -2},
        )
        assert (packing.launch, [unmet.blocking_limit for unmet in packing.unmet]) == ({"a": 1}, ["gpu"])

    def test_infeasible_shape_does_not_block_others(self):
        packing = plan_packing({build_shape(CPU=2): 7, ONE_CPU: 1}, [build_node_type("a", CPU=1)])
        assert (packing.launch, packing.unmet) == (
            {"a": 1},
            (UnmetRequest(request=build_shape(CPU=2), count=7, infeasible=True),),
        )

    def test_highest_counts_are_served_when_shapes_exceed_limit(self):
        shapes = {build_shape(CPU=1, memory=index + 1): 1 for index in range(MAX_SHAPES + 50)} | {build_shape(GPU=1): 2}
        packing = plan_packing(shapes, [build_node_type("a", CPU=1, memory=GIB), build_node_type("g", GPU=1)])
        assert packing.launch == {"a": MAX_SHAPES - 1, "g": 2}
        assert [(unmet.count, unmet.skipped) for unmet in packing.unmet] == [(51, True)]

    def test_first_gangs_are_served_when_bundle_shapes_exceed_limit(self):
        gangs = [build_gang("PACK", build_shape(CPU=1, memory=n + 1), name=str(n)) for n in range(MAX_GANG_SHAPES + 50)]
        packing = plan_packing({}, [build_node_type("a", CPU=1, memory=GIB)], gangs=gangs)
        assert packing.launch == {"a": MAX_GANG_SHAPES}
        assert [(unmet.count, unmet.skipped) for unmet in packing.unmet] == [(50, True)]


class TestPlacementGroups:
    FOUR_CPU_TYPES = [build_node_type("a", CPU=4)]

    @pytest.mark.parametrize(
        ("strategy", "pods"), [("PACK", 1), ("SPREAD", 1), ("STRICT_PACK", 1), ("STRICT_SPREAD", 3)]
    )
    def test_strategy_determines_pod_count(self, strategy, pods):
        packing = plan_packing({}, self.FOUR_CPU_TYPES, gangs=[build_gang(strategy, *[ONE_CPU] * 3)])
        assert packing.launch == {"a": pods}
        assert packing.served == {"a": ((f"a {strategy} placement group of 3 x (1 CPU)", 1),)}

    def test_strict_pack_requires_one_pod_for_all_bundles(self):
        gang = build_gang("STRICT_PACK", *[build_shape(CPU=2)] * 3)
        assert plan_packing({}, self.FOUR_CPU_TYPES, gangs=[gang]) == PackingResult(
            unmet=(UnmetRequest(request=gang, count=1, infeasible=True),)
        )
        assert plan_packing({}, [*self.FOUR_CPU_TYPES, build_node_type("b", CPU=8)], gangs=[gang]).launch == {"b": 1}

    def test_strict_spread_groups_share_hosts(self):
        gangs = [build_gang("STRICT_SPREAD", *[ONE_CPU] * 3, name=str(index)) for index in range(1000)]
        assert plan_packing({}, self.FOUR_CPU_TYPES, gangs=gangs).launch == {"a": 750}
        assert plan_packing({}, [build_node_type("huge", CPU=5000)], gangs=gangs).launch == {"huge": 3}

    def test_gang_launches_nothing_when_only_some_bundles_fit(self):
        gang = build_gang("PACK", *[build_shape(CPU=4)] * 3)
        packing = plan_packing(
            {}, [build_node_type("a", CPU=4, headroom=1)], [build_existing_node("idle", "a", CPU=4)], gangs=[gang]
        )
        assert packing == PackingResult(unmet=(UnmetRequest(request=gang, count=1, groups=("a",)),))

    @pytest.mark.parametrize("strategy", ["PACK", "STRICT_SPREAD"])
    def test_complete_gangs_are_packed_before_tasks(self, strategy):
        gangs = [build_gang(strategy, *[build_shape(CPU=4)] * 3, name=str(index)) for index in range(10)]
        packing = plan_packing({ONE_CPU: 100}, [build_node_type("a", CPU=4)], limits={"cpu": 4 * 14}, gangs=gangs)
        assert packing.launch == {"a": 14}
        assert [(unmet.request, unmet.count, unmet.blocking_limit) for unmet in packing.unmet] == [
            (gangs[0], 6, "cpu"),
            (ONE_CPU, 92, "cpu"),
        ]

    def test_rescheduled_strict_spread_bundle_avoids_hosts_of_its_group(self):
        hosts = [build_existing_node("holds", "a", CPU=4, free={"CPU": 3}, placement_groups=["pg"])]
        assert plan_packing({}, self.FOUR_CPU_TYPES, hosts, gangs=[build_gang("STRICT_SPREAD", ONE_CPU)]).launch == {
            "a": 1
        }
        assert (
            plan_packing(
                {}, self.FOUR_CPU_TYPES, hosts, gangs=[build_gang("STRICT_SPREAD", ONE_CPU, name="other")]
            ).launch
            == {}
        )
        assert plan_packing({}, self.FOUR_CPU_TYPES, hosts, gangs=[build_gang("SPREAD", ONE_CPU)]).launch == {}

    def test_fallback_bundles_are_used_when_first_option_does_not_fit(self):
        gang = build_gang("PACK", *[build_shape(GPU=1)] * 2, fallbacks=[[build_shape(CPU=4)] * 3])
        assert plan_packing(
            {}, [*self.FOUR_CPU_TYPES, build_node_type("g", GPU=1, headroom=2)], gangs=[gang]
        ).launch == {"g": 2}
        assert plan_packing(
            {}, [*self.FOUR_CPU_TYPES, build_node_type("g", GPU=1, headroom=1)], gangs=[gang]
        ).launch == {"a": 3}

    def test_head_only_bundles_must_fit_together(self):
        def list_infeasible(bundles):
            waiting = build_gang("PACK", *[build_shape(disk=1)] * bundles, ONE_CPU)
            packing = plan_packing(
                {}, self.FOUR_CPU_TYPES, [build_existing_node("head", disk=2, free={})], gangs=[waiting]
            )
            assert packing.launch == {}
            return [(unmet.infeasible, unmet.groups) for unmet in packing.unmet]

        assert (list_infeasible(2), list_infeasible(3)) == ([(False, ())], [(True, ())])

    def test_extra_host_is_launched_when_ray_would_miss_the_packing(self):
        """3 + 3 and 2 + 2 + 2 fit on two hosts, but SPREAD separates the 3-CPU bundles."""
        bundles = [build_shape(CPU=3)] * 2 + [build_shape(CPU=2)] * 3
        assert plan_packing({}, [build_node_type("a", CPU=6)], gangs=[build_gang("PACK", *bundles)]).launch == {"a": 2}
        spread = build_gang("SPREAD", *bundles)
        idle = [build_existing_node(name, "a", CPU=6) for name in "xyz"]
        assert plan_packing({}, [build_node_type("a", CPU=6)], gangs=[spread]).launch == {"a": 3}
        assert plan_packing({}, [build_node_type("a", CPU=6)], idle, gangs=[spread]) == PackingResult(
            needed={"x", "y", "z"}
        )
        stuck = plan_packing({}, [build_node_type("a", CPU=6, headroom=0)], idle[:2], gangs=[spread])
        assert stuck.unmet == (UnmetRequest(request=spread, count=1, groups=("a",)),)


class TestRequestedResources:
    def test_request_counts_total_capacity(self):
        hosts = [
            build_existing_node("head", CPU=1),
            build_existing_node("busy", "a", CPU=4, free={}),
            build_existing_node("idle", "a", CPU=4),
        ]
        assert plan_packing({}, [build_node_type("a", CPU=4)], hosts, requested={ONE_CPU: 5}) == PackingResult(
            needed={"head", "busy"}
        )
        assert plan_packing({}, [build_node_type("a", CPU=4)], hosts, requested={ONE_CPU: 10}).launch == {"a": 1}

    def test_request_shares_pods_with_pending_tasks(self):
        assert plan_packing({ONE_CPU: 8}, [build_node_type("a", CPU=4)], requested={ONE_CPU: 12}).launch == {"a": 3}
        assert plan_packing({ONE_CPU: 16}, [build_node_type("a", CPU=4)], requested={ONE_CPU: 12}).launch == {"a": 4}

    def test_pod_for_large_task_also_satisfies_small_request(self):
        node_types = [build_node_type("one", CPU=1), build_node_type("eight", CPU=8)]
        assert plan_packing({build_shape(CPU=8): 1}, node_types, requested={ONE_CPU: 1}).launch == {"eight": 1}

    def test_remainder_is_reported_when_request_exceeds_headroom(self):
        packing = plan_packing({}, [build_node_type("a", CPU=4, headroom=1)], requested={ONE_CPU: 10})
        assert packing.launch == {"a": 1}
        assert packing.unmet == (UnmetRequest(request=ONE_CPU, count=6, requested=True, groups=("a",)),)


class TestMultiHostReplicas:
    HEAD = build_shape(
        [build_in_constraint("ray.io/tpu-worker-id", "0"), build_in_constraint("ray.io/tpu-pod-type", "v4-16")],
        **{"TPU-v4-16-head": 1},
    )

    def test_launch_is_rounded_up_to_complete_replicas(self):
        assert plan_packing({build_shape(GPU=1): 9}, [build_node_type("a", hosts=4, GPU=2)]).launch == {"a": 2}

    def test_request_cannot_span_hosts(self):
        [unmet] = plan_packing({build_shape(TPU=8): 1}, [build_tpu_slice()]).unmet
        assert unmet.infeasible

    def test_slice_provides_one_head_resource(self):
        gangs = [build_gang("PACK", self.HEAD, name=str(index)) for index in range(3)]
        assert plan_packing({build_shape(TPU=4): 6}, [build_tpu_slice()], gangs=gangs).launch == {"tpu": 3}

    def test_starting_slice_matches_predicted_labels(self):
        simulator, demand = (
            PackingSimulator([build_tpu_slice()]),
            ResourceDemand(gangs=(build_gang("PACK", self.HEAD),)),
        )
        simulator.launch_replicas({"tpu": 2})
        simulator.hosts = [structs.replace(node, labels={}) for node in reversed(simulator.hosts)]
        assert simulator.plan_packing(demand) == PackingResult(needed={"tpu-1-0", "tpu-1-1"})

    def test_bundles_for_named_slice_wait_for_its_starting_hosts(self):
        def build_worker_shape(number):
            return build_shape(
                [
                    build_in_constraint("ray.io/tpu-slice-name", "s1"),
                    build_in_constraint("ray.io/tpu-worker-id", number),
                ],
                TPU=4,
            )

        labels = {"ray.io/tpu-slice-name": "s1", "ray.io/tpu-worker-id": "0"}
        hosts = [
            build_existing_node("joined", "tpu", replica="r", TPU=4, labels=labels),
            build_existing_node("starting", "tpu", replica="r", TPU=4, starting=True),
        ]
        packing = plan_packing(
            {},
            [build_tpu_slice()],
            hosts,
            gangs=[build_gang("SPREAD", build_worker_shape("0"), build_worker_shape("1"))],
        )
        assert packing == PackingResult(needed={"joined", "starting"})
