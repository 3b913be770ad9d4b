"""A group's Ray resources, labels, ports and pod requests: the one source for both `ray start` and the planner."""

import math
import re
import shlex
from contextlib import suppress
from fractions import Fraction
from string import Template

import msgspec

from rayward.api import well_known
from rayward.api.cluster import GroupSpec, WorkerGroupSpec
from rayward.api.meta import Manifest
from rayward.core.builders import accelerators
from rayward.core.builders.metadata import get_group_name
from rayward.core.pods.devices import is_gpu_name
from rayward.core.pods.scheduling import compute_effective_requests, get_quantities, parse_quantities
from rayward.core.ray.state import ACCELERATOR_TYPE_PREFIX

FLAG_BY_RESOURCE = frozendict({"CPU": "num-cpus", "GPU": "num-gpus", "memory": "memory"})
_CUSTOM_ACCELERATORS = frozendict({"aws.amazon.com/neuroncore": "neuron_cores", "google.com/tpu": "TPU"})
_GPU_RESOURCE_PATTERN = re.compile(r"(gpu|nvidia\.com/mig-\d+g\.\d+gb)$")
_DEVICE_CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
LABELS_FROM_ENV = frozendict(
    {
        "RAY_NODE_MARKET_TYPE": "ray.io/market-type",
        "RAY_NODE_REGION": "ray.io/availability-region",
        "RAY_NODE_ZONE": "ray.io/availability-zone",
    }
)


def compute_ray_resources(group: GroupSpec) -> dict[str, float]:
    """Compute the non-zero resources of each node of `group`. An amount that Ray auto-detects is a lower bound."""
    minimums = {
        "CPU": 1.0,
        "memory": float(get_quantities(group.ray_container, "requests").get("memory", 0)),
    }
    # Ray derives this resource from the device. A label of the group does not create it.
    if accelerator_type := accelerators.predict_node_labels(group).get(well_known.ACCELERATOR_TYPE):
        minimums[ACCELERATOR_TYPE_PREFIX + accelerator_type] = 1.0
    return {name: amount for name, amount in (minimums | get_declared_resources(group)).items() if amount > 0}


def build_resource_flags(group: GroupSpec) -> dict[str, str]:
    """Build the `ray start` flags that declare the resources of `group`, unless the user's parameters already do."""
    declared, params = get_declared_resources(group), group.ray_start_params
    flags = {
        flag: str(int(declared[name]))
        for name, flag in FLAG_BY_RESOURCE.items()
        if name in declared and flag not in params
    }
    custom = {
        name: int(size) if size.is_integer() else size
        for name, size in declared.items()
        if name not in FLAG_BY_RESOURCE
    }
    user_resources = parse_custom_resources(group)
    if user_resources is not None and custom != user_resources:
        flags["resources"] = shlex.quote(msgspec.json.encode(custom, order="sorted").decode())
    return flags


def compute_ray_labels(group: GroupSpec) -> dict[str, str]:
    """Compute the Ray node labels of `group` that are known before a node starts."""
    env = _get_literal_env(group)
    return {
        well_known.NODE_GROUP: get_group_name(group),
        **{label: env[name] for name, label in LABELS_FROM_ENV.items() if name in env},
        **accelerators.predict_node_labels(group),
        **group.labels,
    }


def compute_first_host_resources(group: GroupSpec) -> dict[str, float]:
    """Compute the resources that Ray adds only on host 0 of a replica."""
    slice_type = accelerators.get_tpu_slice_type(group)
    return {f"TPU-{slice_type}-head": 1.0} if slice_type and get_declared_resources(group).get("TPU") else {}


def compute_pod_requests(pod_spec: Manifest) -> dict[str, Fraction]:
    """Return a pod's effective requests as `cpu`, `memory`, `gpu` and `tpu`, each of which is always present."""
    total = dict.fromkeys(("cpu", "memory", "gpu", "tpu"), Fraction(0))
    for name, amount in compute_effective_requests(pod_spec).items():
        is_gpu = is_gpu_name(name) if name.startswith(_DEVICE_CLASS_PREFIX) else _GPU_RESOURCE_PATTERN.search(name)
        key = "gpu" if is_gpu else "tpu" if name == "google.com/tpu" else name
        if key in total:
            total[key] += amount
    return total


def count_desired_pods(group: WorkerGroupSpec, *, at_minimum: bool = False) -> int:
    replicas = max(group.min_replicas, 0 if at_minimum else min(group.replicas, group.max_replicas))
    return 0 if group.suspend else replicas * group.num_of_hosts


def get_declared_resources(group: GroupSpec) -> dict[str, float]:
    """Merge, in increasing precedence, the container's limits, the start parameters and the group's `resources`."""
    limits = get_quantities(group.ray_container, "limits")
    custom = parse_custom_resources(group) or {}
    declared = _derive_container_resources(limits, get_quantities(group.ray_container, "requests")) | custom
    declared |= {
        name: number
        for name, flag in FLAG_BY_RESOURCE.items()
        if (number := parse_numeric_param(group, flag)) is not None
    }
    for name, amount in parse_quantities(group.resources).items():
        built_in = (
            "GPU"
            if _GPU_RESOURCE_PATTERN.search(name.lower())
            else {"cpu": "CPU", "memory": "memory"}.get(name.lower())
        )
        declared[built_in or name] = float(math.ceil(amount) if built_in else amount)
    if declared.keys().isdisjoint(_CUSTOM_ACCELERATORS.values()):
        accelerator_amounts = [
            (name, float(limits[key])) for key, name in _CUSTOM_ACCELERATORS.items() if limits.get(key)
        ]
        declared.update(accelerator_amounts[:1])
    return declared


def find_gpu_limit_name(limits: dict[str, Fraction]) -> str:
    """Return the name of the limit that gives a container its GPUs, or an empty string."""
    return next((key for key in sorted(limits) if limits[key] and _GPU_RESOURCE_PATTERN.search(key)), "")


def _derive_container_resources(limits: dict[str, Fraction], requests: dict[str, Fraction]) -> dict[str, float]:
    amounts = {
        "CPU": limits.get("cpu") or requests.get("cpu"),
        "memory": limits.get("memory"),
        "GPU": limits.get(find_gpu_limit_name(limits)),
    }
    return {name: float(math.ceil(amount)) for name, amount in amounts.items() if amount}


def parse_custom_resources(group: GroupSpec) -> dict[str, float] | None:
    """Parse the `resources` parameter. Return `None` if its value is only known after expansion in the pod."""
    if "resources" not in group.ray_start_params:
        return {}
    try:
        return msgspec.json.decode(_expand_param(group, "resources"), type=dict[str, float])
    except msgspec.DecodeError:
        return None


def parse_numeric_param(group: GroupSpec, flag: str) -> float | None:
    try:
        number = float(_expand_param(group, flag)) if flag in group.ray_start_params else math.nan
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _expand_param(group: GroupSpec, flag: str) -> str:
    """Unquote parameter `flag` and expand the container's literal variables in it, as the shell will."""
    text = group.ray_start_params[flag]
    if "'" in text or '"' in text:
        with suppress(ValueError):
            text = " ".join(shlex.split(text))
    if "$" in text:
        text = Template(re.sub(r"\$\((\w+)\)", r"${\1}", text)).safe_substitute(_get_literal_env(group))
    return text


def _get_literal_env(group: GroupSpec) -> dict[str, str]:
    return {name: entry["value"] for name, entry in group.ray_env.items() if entry.get("value")}
