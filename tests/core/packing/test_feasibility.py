import subprocess
import sys
from fractions import Fraction

import pytest

from rayward.core.packing.feasibility import describe_request, estimate_price, explain_infeasible, list_feasible_groups
from tests.harness.packing import (
    GIB,
    IMPLICIT,
    build_gang,
    build_in_constraint,
    build_node_type,
    build_not_in_constraint,
    build_shape,
    build_tpu_slice,
)

NODE_TYPES = [
    build_node_type("small", CPU=1, memory=2 * GIB),
    build_node_type("large", CPU=8, memory=32 * GIB, labels={"zone": "a"}),
    build_node_type("gpu", CPU=4, memory=16 * GIB, GPU=2),
]


@pytest.mark.parametrize(
    ("request_", "text"),
    [
        (build_shape([build_in_constraint("zone", "a")], CPU=2, memory=4 * GIB), "2 CPU, 4Gi memory with zone=a"),
        (build_shape(GPU=0.25, CPU=0.5, disk=1), "0.5 CPU, 0.25 GPU, 1 disk"),
        (build_shape(memory=10**9), "1G memory"),
        (build_shape(memory=1.5 * GIB + 1), "1537Mi memory"),
        (build_shape(), "no resources"),
        (build_shape(CPU=1, **{IMPLICIT: 0.3333}), "1 CPU, at most 3 to a node"),
        (
            build_shape(
                [build_in_constraint("zone", "b", "a"), build_not_in_constraint("spot", "yes")],
                [build_not_in_constraint("zone", "c", "d")],
                [],
                CPU=1,
            ),
            "1 CPU with zone in (a, b) and spot!=yes, or else zone not in (c, d), or else any labels",
        ),
        (
            build_gang("PACK", build_shape(CPU=1), build_shape(GPU=1), build_shape(GPU=1)),
            "a PACK placement group of 2 x (1 GPU) + 1 x (1 CPU)",
        ),
    ],
)
def test_describe_request_uses_manifest_notation(request_, text):
    assert describe_request(request_) == text


def test_description_length_is_bounded():
    wide = build_shape(
        [build_in_constraint("k" * 9000, *map(str, range(9000)))],
        **{f"{'r' * 500}{index}": 2.0**62 for index in range(500)},
    )
    assert len(describe_request(wide)) <= 240
    assert len(explain_infeasible(wide, NODE_TYPES)) < 1500


@pytest.mark.parametrize(
    ("request_", "groups"),
    [
        (build_shape(CPU=1), ("small", "large", "gpu")),
        (build_shape(CPU=1, **{IMPLICIT: 1}), ("small", "large", "gpu")),
        (build_shape(CPU=8), ("large",)),
        (build_shape(CPU=8, GPU=1), ()),
        (build_shape([build_not_in_constraint("zone", "a")], CPU=2), ("gpu",)),
        (build_shape([build_in_constraint("zone", "b")], [build_in_constraint("zone", "a")], CPU=1), ("large",)),
        (build_shape([build_in_constraint("ray.io/node-group", "small")]), ("small",)),
        (build_gang("SPREAD", build_shape(CPU=8), build_shape(GPU=1)), ("large", "gpu")),
        (build_gang("STRICT_PACK", build_shape(CPU=8), build_shape(GPU=1)), ()),
        (build_gang("STRICT_PACK", build_shape(GPU=0.6), build_shape(GPU=0.6)), ("gpu",)),
        (build_gang("STRICT_PACK", build_shape(GPU=0.6), build_shape(GPU=0.6), build_shape(GPU=0.6)), ()),
        (build_gang("PACK", build_shape(CPU=9), fallbacks=[[build_shape(CPU=5)]]), ("large",)),
    ],
)
def test_list_feasible_groups_returns_groups_that_fit(request_, groups):
    assert list_feasible_groups(request_, NODE_TYPES) == groups
    assert bool(explain_infeasible(request_, NODE_TYPES)) == (not groups)


def test_tpu_slice_has_head_resource_only_on_worker_0():
    def list_groups_for_head(worker):
        rules = [
            build_in_constraint("ray.io/tpu-worker-id", worker),
            build_in_constraint("ray.io/tpu-pod-type", "v4-16"),
        ]
        return list_feasible_groups(build_shape(rules, **{"TPU-v4-16-head": 1}), [build_tpu_slice()])

    assert (list_groups_for_head("0"), list_groups_for_head("1")) == (("tpu",), ())


@pytest.mark.parametrize(
    ("request_", "phrases"),
    [
        (build_shape(CPU=9), ["nearest group, large, has 8 CPU of the 9 CPU needed", "[large]", "limits.cpu to 9"]),
        (build_shape(CPU=8.5), ["limits.cpu to 9"]),
        (build_shape(CPU=6, GPU=1), ["nearest group, gpu, has 4 CPU of the 6 CPU needed"]),
        (build_shape(GPU=4), ["nearest group, gpu,", "limits.nvidia.com/gpu to 4"]),
        (build_shape(memory=64 * GIB), ["32Gi memory of the 64Gi memory needed", "limits.memory to 64Gi"]),
        (build_shape(CPU=8, licence=1), ["large, has no licence", "set resources.licence to 1"]),
        (
            build_shape([build_in_constraint("zone", "b")], CPU=8),
            ["large, does not match zone=b", "set labels.zone to b"],
        ),
        (build_shape([build_not_in_constraint("zone", "a")], CPU=8), ["remove or change labels.zone"]),
        (
            build_shape([build_in_constraint("ray.io/node-id", "ab12")], CPU=1),
            ["tied to one node or slice (ray.io/node-id=ab12)"],
        ),
        (build_shape(**{"node:127.0.0.9": 0.001}), ["tied to one node or slice (node:127.0.0.9)"]),
        (
            build_gang("STRICT_PACK", *[build_shape(CPU=3)] * 3),
            ["STRICT_PACK needs one pod with 9 CPU", "limits.cpu to 9"],
        ),
        (
            build_gang("SPREAD", build_shape(CPU=1), build_shape(GPU=8)),
            ["One bundle needs 8 GPU", "nearest group, gpu"],
        ),
    ],
)
def test_explanation_names_group_deficit_and_field(request_, phrases):
    explanation = explain_infeasible(request_, NODE_TYPES)
    assert [phrase for phrase in phrases if phrase not in explanation] == [], explanation


def test_explanation_suggests_adding_group_when_none_exists():
    assert "Add one to spec.workerGroupSpecs" in explain_infeasible(build_shape(CPU=1), [])


def test_price_is_estimated_from_requests():
    assert estimate_price({"cpu": Fraction(8), "memory": Fraction(32 * GIB), "gpu": 1.0}) == pytest.approx(2.368)
    assert estimate_price({"tpu": 4}) > estimate_price({"cpu": 64, "memory": 256 * GIB})
    assert estimate_price({}) == 0


def test_solver_is_imported_only_when_required():
    program = """
import sys
from rayward.core.packing.planner import pack_demand
from rayward.core.ray.state import ResourceDemand
from tests.harness.packing import build_gang, build_node_type, build_shape

node_types = [build_node_type("a", CPU=3), build_node_type("b", CPU=8), build_node_type("c", CPU=8, GPU=1)]
for demand in (
    ResourceDemand(shapes={build_shape(CPU=2): 100_001}),
    ResourceDemand(shapes={build_shape(CPU=1): 5, build_shape(CPU=2): 7, build_shape(GPU=1): 3}),
    ResourceDemand(gangs=(build_gang("PACK", build_shape(CPU=1), *[build_shape(CPU=4, GPU=1)] * 64),)),
):
    assert pack_demand(demand, [], node_types, frozendict()).launch
print(sorted({"numpy", "highspy"} & sys.modules.keys()))

demand = ResourceDemand(shapes={build_shape(CPU=2 + index / 100): 10 for index in range(100)})
assert pack_demand(demand, [], node_types, frozendict()).launch
print(sorted({"numpy", "highspy"} & sys.modules.keys()))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == ["[]", "['highspy', 'numpy']"]
