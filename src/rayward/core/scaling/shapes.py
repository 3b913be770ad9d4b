"""Learning a group's shape: the resources and labels that its workers register with Ray.

The spec only predicts them. The differences that the newest worker showed are stored in the status, by template hash,
so that they outlive that worker and the operator.
"""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from rayward.api import well_known
from rayward.api.meta import to_timestamp
from rayward.api.scaling_status import RegisteredShape
from rayward.core.builders.undeclared import UndeclaredShape
from rayward.core.packing.feasibility import NODE_IDENTITY_LABELS, TPU_SLICE_LABEL, TPU_WORKER_LABEL
from rayward.core.packing.selector_index import UNKNOWN_LABEL_VALUE
from rayward.core.ray.state import (
    ACCELERATOR_TYPE_PREFIX,
    ACCELERATORS,
    OBJECT_STORE,
    PLACEMENT_GROUP_RESOURCE,
    is_first_host_resource,
)
from rayward.core.scaling.inputs import GroupTemplate, ScalingInput, WorkerGroup
from rayward.core.scaling.replica import Replica
from rayward.core.scaling.results import Target

MAX_ADDITIONS_PER_GROUP = 32
"""The number of unpredicted resources, and of unpredicted labels, that a record holds."""
_MAX_ADDITIONS_PER_CLUSTER = 256
_MIN_ADDITIONS_PER_GROUP = 4
# The longest valid label key and value together.
_MAX_ENTRY_LENGTH = 380
# The planner assumes these on any TPU host.
_ASSUMED_TPU_LABELS = frozenset({TPU_WORKER_LABEL, TPU_SLICE_LABEL, well_known.TPU_POD_TYPE})


def infer_shape(inputs: ScalingInput, target: Target) -> Target:
    """Return `target` with its group corrected by the stored record, or by a newer worker that differs from that."""
    group = target.group
    shape = inputs.shapes.get(group.name)
    if shape and shape.template_hash != group.template.template_hash:
        shape = None
    newest = max(list_samples(target), key=lambda replica: (replica.created_at, replica.name), default=None)
    # An older worker must not undo a correction: the pods that caused it would be launched again.
    if newest and not (shape and (newest.created_at, newest.name) < (shape.created_at.timestamp(), shape.pod)):
        observed = build_shape(inputs, group, newest, shape)
        differences = _get_differences(observed)
        # A template that determines its shape, and whose workers match it, costs no record.
        if differences != _get_differences(shape) if shape else group.template.undeclared or any(differences):
            shape = observed
    return replace(target, group=apply_shape(group, shape))


def list_samples(target: Target) -> list[Replica]:
    """List the joined replicas that were created from the current template.

    A pod without a requests record was adopted from another operator, and may come from any earlier template.
    """
    group = target.group
    return [
        replica
        for replica in target.selection.active
        if replica.joined
        and not replica.outdated
        and not (group.enlarged_pods and replica.size)
        and len(replica.pods) == group.host_count
        and well_known.REQUESTS in replica.pods[0].metadata.annotations
    ]


def apply_shape(group: WorkerGroup, shape: RegisteredShape | None) -> WorkerGroup:
    """Return `group` with its predicted template corrected by `shape`, or with its unknown labels marked."""
    template = group.template
    if shape is None:
        if not template.undeclared.labels:
            return group
        unknown_labels = dict.fromkeys(template.undeclared.labels, UNKNOWN_LABEL_VALUE)
        return replace(group, template=replace(template, labels=template.labels | unknown_labels))
    resources = {**template.resources, **template.first_host_resources, **shape.resources}
    resources = {name: amount for name, amount in resources.items() if amount > 0}
    labels = {key: value for key, value in template.labels.items() if key not in shape.missing_labels}
    template = replace(
        template,
        resources=frozendict({name: amount for name, amount in resources.items() if not is_first_host_resource(name)}),
        first_host_resources=frozendict(
            {name: amount for name, amount in resources.items() if is_first_host_resource(name)}
        ),
        labels=frozendict(labels | shape.labels),
        missing_labels=frozenset(shape.missing_labels),
        undeclared=UndeclaredShape(),
    )
    return replace(group, template=template, registered_shape=shape)


def build_shape(
    inputs: ScalingInput, group: WorkerGroup, replica: Replica, previous: RegisteredShape | None = None
) -> RegisteredShape:
    """Build the differences between `replica` and the prediction in `group.template`."""
    template = group.template
    predicted = template.resources | template.first_host_resources
    resources, labels = _collect_resources(template, replica), _collect_labels(template, replica)
    max_count = max(
        min(_MAX_ADDITIONS_PER_CLUSTER // len(inputs.groups), MAX_ADDITIONS_PER_GROUP), _MIN_ADDITIONS_PER_GROUP
    )
    added_resources = [name for name in resources if name not in predicted and len(name) <= _MAX_ENTRY_LENGTH]
    added_labels = [key for key in labels if key not in template.labels]
    if max(len(added_resources), len(added_labels)) > max_count:
        preferred = (_collect_demanded_names(inputs), {*previous.resources, *previous.labels} if previous else set())
        added_resources = _select_names(added_resources, preferred, max_count)
        added_labels = _select_names(added_labels, preferred, max_count)
    varying_labels = set(previous.varying_labels if previous else ())
    if previous:
        previous_labels = template.labels | previous.labels
        varying_labels.update(key for key, value in labels.items() if previous_labels.get(key, value) != value)
    missing_labels = template.labels.keys() - labels.keys()
    if "TPU" in resources:
        missing_labels |= _ASSUMED_TPU_LABELS - replica.nodes[0].labels.keys()
    # An old Ray version reports no labels at all, which shows nothing unless it leaves a selector unsatisfied.
    if not (replica.nodes[0].labels or _is_unused_despite_selectors(inputs, replica)):
        missing_labels = set(previous.missing_labels if previous else ())
    return RegisteredShape(
        group=group.name,
        template_hash=template.template_hash,
        pod=replica.name,
        created_at=to_timestamp(replica.created_at),
        resources={
            name: resources.get(name, 0.0)
            for name in sorted([*predicted, *added_resources])
            if resources.get(name, 0.0) != round(predicted.get(name, 0.0), 4)
        },
        labels={
            key: labels[key]
            for key in sorted([*template.labels, *added_labels])
            if key in labels and labels[key] != template.labels.get(key)
        },
        varying_labels=tuple(key for key in sorted(labels) if key in varying_labels)[:max_count],
        missing_labels=tuple(sorted(missing_labels)),
    )


def _get_differences(shape: RegisteredShape) -> tuple[object, ...]:
    return shape.resources, shape.labels, shape.missing_labels


def _collect_resources(template: GroupTemplate, replica: Replica) -> dict[str, float]:
    """Collect the amounts that every host of `replica` has, without those that identify one node or TPU slice."""
    nodes, resources = replica.nodes, {}
    for name in {name for node in nodes for name in node.total}:
        if name in template.resources or not _is_node_specific(template, replica, name):
            amounts = [node.total.get(name, 0.0) for node in nodes]
            if amount := round(max(amounts) if is_first_host_resource(name) else min(amounts), 4):
                resources[name] = amount
    return resources


def _is_node_specific(template: GroupTemplate, replica: Replica, name: str) -> bool:
    if name == OBJECT_STORE or name.startswith("node:") or replica.name in name:
        return True
    node = replica.nodes[0]
    if "TPU" in node.total and TPU_SLICE_LABEL not in node.labels and not template.undeclared.custom_resources:
        # Each slice has a resource of its own name, which an old Ray version does not identify in a label.
        return not (name in ("CPU", "memory", *ACCELERATORS) or name.startswith((ACCELERATOR_TYPE_PREFIX, "TPU-")))
    return name == node.labels.get(TPU_SLICE_LABEL) or PLACEMENT_GROUP_RESOURCE.search(name) is not None


def _collect_labels(template: GroupTemplate, replica: Replica) -> dict[str, str]:
    """Collect the labels that every host of `replica` has, without those that identify one node or TPU slice."""
    first, *others = replica.nodes
    return {
        key: value
        for key, value in first.labels.items()
        if len(key) + len(value) <= _MAX_ENTRY_LENGTH
        and all(node.labels.get(key) == value for node in others)
        and (
            key in template.labels
            or (key not in (*NODE_IDENTITY_LABELS, TPU_WORKER_LABEL) and value not in (replica.name, first.ip))
        )
    }


def _is_unused_despite_selectors(inputs: ScalingInput, replica: Replica) -> bool:
    if replica.busy or inputs.ray_state is None or not replica.find_annotation(well_known.LAUNCHED_FOR_DEMAND):
        return False
    return any(shape.selectors for shape in inputs.ray_state.demand.iterate_shapes())


def _collect_demanded_names(inputs: ScalingInput) -> set[str]:
    names: set[str] = set()
    for shape in inputs.ray_state.demand.iterate_shapes() if inputs.ray_state else ():
        names.update(name for name, _ in shape.resources)
        names.update(rule.key for selector in shape.selectors for rule in selector)
    return names


def _select_names(names: Iterable[str], preferred: Sequence[Collection[str]], max_count: int) -> list[str]:
    """Select `max_count` of `names`: those in each of `preferred` in turn, then Ray's own, then alphabetically."""
    collections = (*preferred, ("memory", *ACCELERATORS))
    return sorted(names, key=lambda name: ([name not in collection for collection in collections], name))[:max_count]
