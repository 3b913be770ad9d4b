"""The hourly price of a scheduled pod."""

from collections.abc import Mapping
from typing import NamedTuple

from rayward.api.metered import MeteredNode
from rayward.api.pod import Pod
from rayward.api.policy import NodePrice
from rayward.core.builders.resources import compute_pod_requests
from rayward.core.packing.feasibility import estimate_price
from rayward.core.pods.devices import DeviceObjects
from rayward.core.pods.sizes import sum_price_factors
from rayward.core.policy import EffectivePolicy
from rayward.core.scaling.usage import sum_requests


class Rate(NamedTuple):
    """What a pod requests, and what it costs."""

    price_per_hour: float
    estimated: bool
    cpu: float = 0.0
    memory: float = 0.0
    gpu: float = 0.0


def compute_rate(pod: Pod, node: MeteredNode | None, policy: EffectivePolicy) -> Rate:
    """Price `pod` by the first rule that matches `node`, else as a head or by its group, else by an estimate."""
    requests = sum_requests([pod], DeviceObjects()).compute_amounts()
    price = _find_node_price(pod, requests, node, policy) if node else None
    if price is None:
        pod_policy = policy.spec.head if pod.head else policy.get_group_policy(pod.group)
        price = _scale_price(pod_policy.price_per_hour if pod_policy else None, pod)
    return Rate(
        price_per_hour=estimate_price(requests) if price is None else price,
        estimated=price is None,
        cpu=requests["cpu"],
        memory=requests["memory"],
        gpu=requests["gpu"],
    )


def _scale_price(price_per_pod: float | None, pod: Pod) -> float | None:
    return price_per_pod and price_per_pod * sum_price_factors([pod])


def _find_node_price(
    pod: Pod, requests: Mapping[str, float], node: MeteredNode, policy: EffectivePolicy
) -> float | None:
    for rule in policy.spec.node_prices or ():
        if rule.node_selector.items() <= node.metadata.labels.items():
            return _compute_rule_price(rule, pod, requests, node)
    return None


def _compute_rule_price(rule: NodePrice, pod: Pod, requests: Mapping[str, float], node: MeteredNode) -> float | None:
    if rule.node_price_per_hour is None:
        return _scale_price(rule.price_per_hour, pod)
    # The largest pod that fits, so that the node's resources are classified as the pod's are.
    allocatable = compute_pod_requests({"containers": [{"resources": {"requests": node.status.allocatable}}]})
    shares = [requests[name] / amount for name, amount in allocatable.items() if amount]
    return rule.node_price_per_hour * min(max(shares), 1.0) if shares else None
