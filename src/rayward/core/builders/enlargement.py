"""Enlarging the Ray container of a worker group's template."""

import math
from collections.abc import Mapping
from fractions import Fraction

from msgspec.structs import replace

from rayward.api.cluster import WorkerGroupSpec
from rayward.api.meta import Manifest
from rayward.api.quantity import format_quantity
from rayward.core.builders.containers import copy_json
from rayward.core.builders.resources import FLAG_BY_RESOURCE, find_gpu_limit_name, get_declared_resources
from rayward.core.pods.scheduling import get_quantities

_MEBIBYTE = 2**20
# Ray's own processes need memory too, and Ray kills a task when the container reaches 95% of its limit.
_MEMORY_FACTOR, _MEMORY_OVERHEAD_BYTES = Fraction(11, 10), 512 * _MEBIBYTE


def enlarge_group(
    group: WorkerGroupSpec, required: Mapping[str, float], ceiling: Mapping[str, Fraction]
) -> WorkerGroupSpec:
    """Return `group` with at least the `required` Ray resources, and with container amounts within `ceiling`.

    Both are keyed by `CPU`, `GPU` and `memory`. Every other resource keeps the template's amount.
    """
    template, declared = copy_json(group.template), get_declared_resources(group)
    pod_spec = template["spec"]
    container = pod_spec["containers"][0]
    limits = get_quantities(container, "limits")
    current_amounts = get_quantities(container, "requests") | limits
    resources, params = dict(group.resources), dict(group.ray_start_params)
    for name, required_amount in required.items():
        key = (find_gpu_limit_name(limits) or "nvidia.com/gpu") if name == "GPU" else name.lower()
        current = current_amounts.get(key, Fraction(0))
        # A template that declares less than its container has keeps that difference, as for an object store.
        reserved = max(current - Fraction(declared.get(name, current)), Fraction(0))
        amount = Fraction(math.ceil(required_amount))
        if name == "memory":
            amount = math.ceil((amount * _MEMORY_FACTOR + _MEMORY_OVERHEAD_BYTES) / _MEBIBYTE) * Fraction(_MEBIBYTE)
        container_amount = max(min(amount + reserved, ceiling[name]), current)
        increase = container_amount - (limits | get_quantities(container, "requests")).get(key, 0)
        _set_amount(container, "requests", key, container_amount)
        if key in limits or name == "GPU":
            _set_amount(container, "limits", key, container_amount)
        for section in ("requests", "limits"):
            if (pod_amount := get_quantities(pod_spec, section).get(key)) is not None:
                _set_amount(pod_spec, section, key, pod_amount + increase)
        params.pop(FLAG_BY_RESOURCE[name], None)
        # Of several spellings of one resource, the last applies.
        resources.pop(name, None)
        resources[name] = str(max(math.ceil(container_amount - reserved), math.ceil(required_amount)))
    return replace(group, template=template, resources=resources, ray_start_params=params)


def _set_amount(owner: Manifest, section: str, key: str, amount: Fraction) -> None:
    resources = owner.get("resources") or {}
    quantities = (resources.get(section) or {}) | {key: format_quantity(amount, binary=key == "memory")}
    owner["resources"] = resources | {section: quantities}
