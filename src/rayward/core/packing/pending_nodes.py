"""The predicted resources and labels of hosts that have not joined Ray yet."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from rayward.api import well_known
from rayward.core.packing.feasibility import (
    TPU_SLICE_LABEL,
    TPU_WORKER_LABEL,
    build_host_templates,
)
from rayward.core.packing.types import ExistingNode, NodeType

_SLICE_LABELS = (TPU_SLICE_LABEL, well_known.TPU_POD_TYPE, well_known.TPU_TOPOLOGY, well_known.ACCELERATOR_TYPE)


def build_pending_nodes(node_type: NodeType, replica: str) -> list[ExistingNode]:
    """Build the hosts of one new replica of `node_type`."""
    hosts = [template for template in build_host_templates(node_type) for _ in range(template.copies)]
    return [
        ExistingNode(
            name=f"{replica}-{index}",
            group=node_type.name,
            replica=replica,
            total=resources,
            free=resources,
            labels=labels,
            starting=True,
        )
        for index, (resources, labels, _) in enumerate(hosts)
    ]


def with_predicted_labels(hosts: Sequence[ExistingNode], node_types: Sequence[NodeType]) -> list[ExistingNode]:
    """Add the labels that Ray sets at start-up, so that starting `hosts` match the requests that launched them."""
    tpus = {
        node_type.name: build_host_templates(node_type)[0].labels
        for node_type in node_types
        if node_type.resources.get("TPU")
    }
    slices: dict[tuple[str, str], list[ExistingNode]] = {}
    for host in hosts:
        if host.group in tpus:
            slices.setdefault((host.group, host.replica), []).append(host)
    predicted: dict[str, Mapping[str, str]] = {}
    for (group, _), members in slices.items():
        predicted |= _predict_slice_labels(members, tpus[group])
    return [
        structs.replace(host, labels={well_known.NODE_GROUP: host.group, **predicted.get(host.name, {}), **host.labels})
        if host.starting
        else host
        for host in hosts
    ]


def _predict_slice_labels(
    members: Sequence[ExistingNode], group_labels: Mapping[str, str]
) -> dict[str, Mapping[str, str]]:
    """Predict labels by host name. A joined member provides the slice name; worker 0 has extra resources."""
    shared = {key: host.labels[key] for host in members for key in _SLICE_LABELS if key in host.labels}
    used_ids = {host.labels.get(TPU_WORKER_LABEL) for host in members}
    numbers = (number for number in map(str, range(len(members))) if number not in used_ids)
    unnumbered = [host for host in members if host.starting and TPU_WORKER_LABEL not in host.labels]
    return {host.name: {**group_labels, **shared} for host in members} | {
        host.name: {**group_labels, **shared, TPU_WORKER_LABEL: number}
        for host, number in zip(sorted(unnumbered, key=lambda host: -len(host.total)), numbers, strict=False)
    }
