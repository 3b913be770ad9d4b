"""The resources and labels that Ray may register for a group's workers although its spec does not determine them."""

from msgspec import Struct

from rayward.api import well_known
from rayward.api.cluster import GroupSpec, RayCluster
from rayward.core.builders import accelerators
from rayward.core.builders.resources import (
    FLAG_BY_RESOURCE,
    LABELS_FROM_ENV,
    compute_ray_labels,
    get_declared_resources,
    parse_custom_resources,
    parse_numeric_param,
)
from rayward.core.builders.start_command import has_custom_start_command
from rayward.core.ray.state import ACCELERATOR_TYPE_PREFIX, ACCELERATORS, is_first_host_resource


class UndeclaredShape(Struct, frozen=True, kw_only=True):
    resources: frozenset[str] = frozenset()
    """The resources whose amount Ray detects, or reads from a variable of the pod."""
    overridden: bool = False
    """Whether a custom `ray start` or RAY_OVERRIDE_RESOURCES may replace any amount."""
    custom_resources: bool = False
    """Whether any resource other than CPU, GPU and memory may exist."""
    accelerator_type: bool = False
    """Whether the workers may have an accelerator of a model that no node selector names."""
    labels: frozenset[str] = frozenset()
    """The keys of the labels whose value is unknown."""
    custom_labels: bool = False
    """Whether any other label may exist."""

    def __bool__(self) -> bool:
        return self != _FULLY_DECLARED

    def contains_resource(self, name: str) -> bool:
        if name.startswith("node:"):
            return False
        return (
            name in self.resources
            or self.overridden
            or (self.custom_resources and name not in FLAG_BY_RESOURCE)
            or (self.accelerator_type and name.startswith(ACCELERATOR_TYPE_PREFIX))
            or (well_known.TPU_POD_TYPE in self.labels and is_first_host_resource(name))
        )


_FULLY_DECLARED = UndeclaredShape()


def find_undeclared_shape(cluster: RayCluster, group: GroupSpec) -> UndeclaredShape:
    declared, env, params = get_declared_resources(group), group.ray_env, group.ray_start_params
    custom_command = has_custom_start_command(cluster, group)
    overridden = custom_command or "RAY_OVERRIDE_RESOURCES" in env
    resources = {"CPU", "memory", *accelerators.list_detectable_accelerators(group)} - declared.keys()
    resources.update(
        name for name, flag in FLAG_BY_RESOURCE.items() if flag in params and parse_numeric_param(group, flag) is None
    )
    possible = {name for name in ACCELERATORS if name in resources or declared.get(name)}
    accelerator_type = bool(possible) and not accelerators.predict_node_labels(group)
    labels = {label for name, label in LABELS_FROM_ENV.items() if name in env}
    if accelerator_type:
        labels.add(well_known.ACCELERATOR_TYPE)
        if "TPU" in possible:
            labels |= {well_known.TPU_POD_TYPE, well_known.TPU_TOPOLOGY}
    return UndeclaredShape(
        resources=frozenset(resources),
        custom_resources=overridden or parse_custom_resources(group) is None,
        overridden=overridden,
        accelerator_type=accelerator_type,
        labels=frozenset(labels - compute_ray_labels(group).keys()),
        custom_labels=custom_command or "RAY_OVERRIDE_LABELS" in env or "labels-file" in params,
    )
