"""The price of a pod under a RayPolicy."""

import msgspec
import pytest

from rayward.api.metered import MeteredNode
from rayward.api.policy import RayPolicy
from rayward.api.validation.policy import validate_policy
from rayward.core.accounting.prices import compute_rate
from rayward.core.policy import get_effective_policy
from tests.core.accounting.factories import build_pod
from tests.harness.manifests import build_ray_policy

NODE = msgspec.convert(
    {
        "metadata": {"labels": {"capacity": "spot", "type": "large"}},
        "status": {"allocatable": {"cpu": "16", "memory": "64Gi", "nvidia.com/gpu": "4", "pods": "110"}},
    },
    MeteredNode,
)
GROUPS = [{"name": "workers", "pricePerHour": 3}]


def decode_policy(**spec):
    return msgspec.convert(build_ray_policy(**spec), RayPolicy)


@pytest.mark.parametrize(
    ("spec", "pod_options", "expected"),
    [
        ({}, {"gpu": 1}, (2.034, True)),
        ({"groups": GROUPS}, {}, (3, False)),
        ({"groups": [{"name": "workers", "pricePerHour": 0}]}, {}, (0, False)),
        ({"groups": GROUPS}, {"head": True}, (0.034, True)),
        ({"head": {"pricePerHour": 0.5}}, {"head": True}, (0.5, False)),
        ({"groups": GROUPS, "nodePrices": [{"nodeSelector": {"type": "small"}, "pricePerHour": 1}]}, {}, (3, False)),
        (
            {
                "groups": GROUPS,
                "nodePrices": [{"nodeSelector": {"capacity": "spot"}, "pricePerHour": 1}, {"pricePerHour": 2}],
            },
            {},
            (1, False),
        ),
        ({"nodePrices": [{"nodePricePerHour": 8}]}, {"gpu": 2}, (4, False)),
        ({"nodePrices": [{"nodePricePerHour": 8}]}, {"memory": "16Gi", "head": True}, (2, False)),
    ],
)
def test_rate_uses_the_price_of_highest_precedence(spec, pod_options, expected):
    rate = compute_rate(build_pod("pod", **pod_options), NODE, get_effective_policy({}, [decode_policy(**spec)]))
    assert (rate.price_per_hour, rate.estimated) == (pytest.approx(expected[0]), expected[1])


def test_node_prices_apply_when_a_higher_policy_does_not_set_them():
    policies = [decode_policy(name="a", precedence=1, groups=GROUPS), decode_policy(nodePrices=[{"pricePerHour": 1}])]
    assert compute_rate(build_pod("pod"), NODE, get_effective_policy({}, policies)).price_per_hour == 1


@pytest.mark.parametrize("rule", [{}, {"pricePerHour": 1, "nodePricePerHour": 2}])
def test_node_price_is_invalid_without_exactly_one_price(rule):
    (error,) = validate_policy(decode_policy(nodePrices=[rule]))
    assert error.path[:3] == ("spec", "nodePrices", 0)
