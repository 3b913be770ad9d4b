"""A worker group's ceiling per pod, and the group as it would be with pods of a larger size."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fractions import Fraction

from msgspec.structs import replace

from rayward.api import well_known
from rayward.api.quantity import parse_quantity, to_nanos
from rayward.core.builders.enlargement import enlarge_group
from rayward.core.builders.resources import FLAG_BY_RESOURCE, compute_pod_requests, get_declared_resources
from rayward.core.builders.start_command import has_explicit_ray_start
from rayward.core.packing.feasibility import estimate_price
from rayward.core.packing.types import NodeType
from rayward.core.pods.devices import DeviceObjects
from rayward.core.pods.sizes import PodSize, encode_pod_size
from rayward.core.ray.state import ResourceShape
from rayward.core.scaling.inputs import ScalingInput, WorkerGroup, build_pod_usage
from rayward.core.scaling.packing_input import build_node_type
from rayward.core.scaling.results import Target
from rayward.core.scaling.usage import sum_requests

type Ceiling = Mapping[str, Fraction]
"""The maximum amounts by Ray resource name. A resource that is absent is never raised."""


def get_ceiling(inputs: ScalingInput, group: WorkerGroup) -> Ceiling:
    """Return the group's `maxPodSize`, without invalid quantities and the resources that cannot be raised."""
    size = inputs.policy.get_group_policy(group.name).max_pod_size
    if size is None:
        return {}
    ceiling = {}
    for name in list_raisable_resources(group):
        with suppress(ValueError):
            if (quantity := getattr(size, name.lower())) is not None and (amount := parse_quantity(quantity)) > 0:
                ceiling[name] = amount if name == "CPU" else Fraction(math.floor(amount))
    return ceiling


def list_raisable_resources(group: WorkerGroup) -> list[str]:
    """List Ray's built-in resources, except those that the group sets to 0 and the GPUs that it may claim."""
    declared = get_declared_resources(group.spec)
    return [
        name for name in FLAG_BY_RESOURCE if declared.get(name) != 0 and not (name == "GPU" and group.template.claims)
    ]


def find_enlargement_blocker(target: Target) -> str:
    """Return why no pod of the group is enlarged, whatever its ceiling, or an empty string."""
    group = target.group
    if group.host_count > 1:
        return "its replicas have several hosts"
    if has_explicit_ray_start(group.spec) or "RAY_OVERRIDE_RESOURCES" in group.spec.ray_env:
        return "its own `ray start` or RAY_OVERRIDE_RESOURCES sets its Ray resources"
    for replica in target.selection.active if group.enlarged_pods else ():
        if replica.joined and not replica.outdated and (size := replica.size):
            for name, amount in size.resources.items():
                if replica.nodes[0].total.get(name, 0) < amount:
                    return f"its enlarged pod {replica.name} registered less {name} with Ray than it was given"
    return ""


def build_ceiling_type(group: WorkerGroup, ceiling: Mapping[str, Fraction | float]) -> NodeType:
    """Build the node type of the largest pod that `ceiling` allows."""
    resources = group.template.resources
    raised = {name: max(float(amount), resources.get(name, 0.0)) for name, amount in ceiling.items()}
    return replace(build_node_type(group, 0), resources=resources | raised)


def build_enlarged_group(
    inputs: ScalingInput, group: WorkerGroup, shapes: Iterable[ResourceShape], ceiling: Ceiling
) -> WorkerGroup:
    """Return `group` with a next pod that fits each of `shapes`, all of which must fit `ceiling`."""
    template = group.template
    required: dict[str, float] = {}
    for name, amount in (entry for shape in shapes for entry in shape.resources):
        if name in ceiling and amount > required.get(name, template.resources.get(name, 0.0)):
            required[name] = amount
    spec = enlarge_group(group.spec, required, ceiling)
    declared, nanos = get_declared_resources(spec), dict(group.next_requests.nanos)
    # The increase is added to the prediction, which includes what admission adds to the group's pods.
    for name, requested in compute_pod_requests(spec.pod_spec).items():
        nanos[name] = nanos.get(name, 0) + to_nanos(requested) - template.request_nanos.get(name, 0)
    requests = replace(group.next_requests, nanos=frozendict(nanos))
    template_price = estimate_price(group.next_requests.compute_amounts()) or estimate_price({"cpu": 1})
    size = PodSize(
        resources={name: declared[name] for name in required},
        price_factor=max(round(estimate_price(requests.compute_amounts()) / template_price, 4), 1.0),
    )
    enlarged = replace(
        group,
        spec=spec,
        template=replace(template, resources=template.resources | size.resources),
        # The pod has its group's template hash, so that a rollout replaces it only when that changes.
        size_annotations=frozendict(
            {well_known.POD_SIZE: encode_pod_size(size), well_known.TEMPLATE_HASH: template.template_hash}
        ),
    )
    sample = group.enlarged_samples.get(enlarged.size_key)
    if sample and sample.template_hash != template.template_hash:
        sample = None
    if sample and sample.pod:
        admitted = sum_requests([replace(sample.pod, claims=())], DeviceObjects()).nanos
        requests = replace(requests, nanos=frozendict({name: max(nanos[name], admitted[name]) for name in nanos}))
    fixed_price = inputs.policy.get_group_policy(group.name).price_per_hour
    price, pod_usage, quota_amounts = build_pod_usage(
        requests,
        group.total_requests.shared_gpus,
        None if fixed_price is None else fixed_price * size.price_factor,
        template.gpu_type,
        inputs.quota,
    )
    return replace(
        enlarged,
        price=price,
        next_requests=requests,
        pod_usage=pod_usage,
        quota_amounts=quota_amounts,
        admission_sample=sample,
    )
