"""Explains an unschedulable pod by its cause; the scheduler only counts the nodes that each filter rejected."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from rayward.api.meta import Manifest
from rayward.api.quantity import format_quantity, parse_quantity
from rayward.api.well_known import UNSCHEDULABLE_TAINT
from rayward.core.formatting import format_count, format_list
from rayward.core.label_selectors import matches_requirement
from rayward.core.pods.scheduling import compute_effective_requests, tolerates_taint


class SchedulingDiagnosis(NamedTuple):
    cause: str
    hint: str


def format_requests(pod_spec: Manifest) -> str:
    amounts = [_format_amount(name, amount) for name, amount in compute_effective_requests(pod_spec).items()]
    return format_list(amounts, 5) or "no resources"


def explain_unschedulable(
    pod_spec: Manifest, nodes: Sequence[Manifest], scheduler_message: str, template_path: str
) -> SchedulingDiagnosis:
    """Filter `nodes` by labels, then capacity, then taints. `template_path` is the field path of the pod template."""
    if not nodes:
        return SchedulingDiagnosis(
            "The cluster has no nodes.", "Add a node pool, or check why the node autoscaler adds no node."
        )
    selected = [node for node in nodes if _selects_node(pod_spec, node)]
    if not selected:
        return _explain_selector_mismatch(pod_spec, nodes, template_path)
    requests = compute_effective_requests(pod_spec)
    large_enough = [node for node in selected if not _find_insufficient_resources(requests, node)]
    if not large_enough:
        qualifier = "that it selects " if len(selected) < len(nodes) else ""
        return _explain_insufficient_capacity(requests, selected, qualifier, template_path)
    feasible_nodes = [node for node in large_enough if not _list_untolerated_taints(pod_spec, node)]
    if not feasible_nodes:
        return _explain_taints(pod_spec, large_enough, template_path)
    node_names = list(map(_get_node_name, feasible_nodes))
    feasible_text = f"{format_count(len(node_names), 'node')} could run it ({format_list(node_names)})"
    if "Insufficient" in scheduler_message or "Too many pods" in scheduler_message:
        return SchedulingDiagnosis(
            f"{feasible_text}, but other pods use the capacity.",
            f"Add nodes, or free some capacity: `kubectl describe node {node_names[0]}` lists what runs there.",
        )
    return SchedulingDiagnosis(
        f"{feasible_text} by capacity, labels and taints, so another constraint excludes it.",
        f"Follow the scheduler's message: look at the volumes, pod affinity and topology spread in {template_path}.",
    )


def describe_node_fault(node: Manifest) -> str:
    """Describe an unhealthy condition of `node`; empty if it has none."""
    for condition in node.get("status", {}).get("conditions", ()):
        condition_type, status = condition["type"], condition["status"]
        if (condition_type == "Ready" and status != "True") or (
            condition_type.endswith("Pressure") and status == "True"
        ):
            state = "is not ready" if condition_type == "Ready" else f"has {condition_type}"
            message = condition.get("message") or condition.get("reason") or status
            return f"Its node, {_get_node_name(node)}, {state}: {message}"
    return ""


def _explain_selector_mismatch(
    pod_spec: Manifest, nodes: Sequence[Manifest], template_path: str
) -> SchedulingDiagnosis:
    for key, value in (pod_spec.get("nodeSelector") or {}).items():
        values = sorted({_get_node_labels(node)[key] for node in nodes if key in _get_node_labels(node)})
        if value not in values:
            existing_text = f"there are only {format_list(values, 5)}" if values else "none has that label at all"
            return SchedulingDiagnosis(
                f"No node is labelled {key}={value}; {existing_text}.",
                f"Correct {template_path}.spec.nodeSelector, or add a node pool with that label.",
            )
    return SchedulingDiagnosis(
        f"None of the {format_count(len(nodes), 'node')} matches both its nodeSelector and its node affinity.",
        f"Relax them in {template_path}.spec, or add a node pool that matches them.",
    )


def _explain_insufficient_capacity(
    requests: Mapping[str, Fraction], nodes: Sequence[Manifest], qualifier: str, template_path: str
) -> SchedulingDiagnosis:
    def compute_deficit(node: Manifest) -> Fraction:
        # An absent resource outweighs several insufficient ones, each of which counts less than 1.
        insufficient = _find_insufficient_resources(requests, node)
        return Fraction(
            sum(1 - capacity / requests[name] if capacity else 5 for name, capacity in insufficient.items())
        )

    nearest = min(nodes, key=compute_deficit)
    insufficient = _find_insufficient_resources(requests, nearest)
    capacities = [
        f"only {_format_amount(name, capacity)}" if capacity else f"no {name}"
        for name, capacity in insufficient.items()
    ]
    cause = (
        f"No node {qualifier}is large enough, even when empty. "
        f"The nearest, {_get_node_name(nearest)}, offers pods {format_list(capacities, 3, ' and ')}."
    )
    if missing := [name for name, capacity in insufficient.items() if not capacity]:
        return SchedulingDiagnosis(
            cause, f"Add nodes that have {missing[0]}; if some should, check their device plug-in."
        )
    limit_text = format_list([_format_amount(name, capacity) for name, capacity in insufficient.items()], 3, " and ")
    return SchedulingDiagnosis(
        cause, f"In {template_path}, request at most {limit_text}, minus DaemonSet requests; or add larger nodes."
    )


def _explain_taints(pod_spec: Manifest, nodes: Sequence[Manifest], template_path: str) -> SchedulingDiagnosis:
    node = min(nodes, key=lambda node: len(_list_untolerated_taints(pod_spec, node)))
    taint, name = _list_untolerated_taints(pod_spec, node)[0], _get_node_name(node)
    prefix = "The one node that fits" if len(nodes) == 1 else f"All {len(nodes):,} nodes that fit are tainted. One"
    if taint["key"] == UNSCHEDULABLE_TAINT:
        return SchedulingDiagnosis(f"{prefix}, {name}, is cordoned.", f"Run `kubectl uncordon {name}`, or add nodes.")
    value = f"={taint['value']}" if taint.get("value") else ""
    cause = f"{prefix}, {name}, has the taint {taint['key']}{value}:{taint['effect']}, which the pod does not tolerate."
    if taint["key"].startswith("node.kubernetes.io/"):
        return SchedulingDiagnosis(cause, f"The node is unhealthy: see `kubectl describe node {name}`.")
    return SchedulingDiagnosis(
        cause, f"Add {{key: {taint['key']}, operator: Exists}} to {template_path}.spec.tolerations."
    )


def _selects_node(pod_spec: Manifest, node: Manifest) -> bool:
    if not (pod_spec.get("nodeSelector") or {}).items() <= _get_node_labels(node).items():
        return False
    affinity = pod_spec.get("affinity", {}).get("nodeAffinity", {})
    terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {}).get("nodeSelectorTerms")
    return not terms or any(
        term
        and _matches_all(term.get("matchExpressions", ()), _get_node_labels(node))
        and _matches_all(term.get("matchFields", ()), {"metadata.name": _get_node_name(node)})
        for term in terms
    )


def _matches_all(requirements: Sequence[Manifest], labels: Mapping[str, str]) -> bool:
    return all(
        matches_requirement(requirement["key"], requirement["operator"], requirement.get("values", ()), labels)
        for requirement in requirements
    )


def _list_untolerated_taints(pod_spec: Manifest, node: Manifest) -> list[Manifest]:
    spec = node.get("spec", {})
    cordon = [{"key": UNSCHEDULABLE_TAINT, "effect": "NoSchedule"}] if spec.get("unschedulable") else []
    return [
        taint
        for taint in (*cordon, *spec.get("taints", ()))
        if taint["effect"] != "PreferNoSchedule"
        and not tolerates_taint(pod_spec, taint["key"], taint.get("value", ""), taint["effect"])
    ]


def _find_insufficient_resources(requests: Mapping[str, Fraction], node: Manifest) -> dict[str, Fraction]:
    """Return the allocatable amount on `node` of each resource that is below its amount in `requests`."""
    allocatable = node.get("status", {}).get("allocatable", {})
    amounts = {name: parse_quantity(allocatable.get(name, 0)) for name in requests}
    return {name: capacity for name, capacity in amounts.items() if capacity < requests[name]}


def _format_amount(name: str, amount: Fraction) -> str:
    if name in ("memory", "ephemeral-storage") and amount >= 2**20:
        return f"{format_quantity(amount // 2**20 * 2**20, binary=True)} {name}"
    return f"{float(amount):g} {'CPU' if name == 'cpu' else name}"


def _get_node_name(node: Manifest) -> str:
    return str(node["metadata"]["name"])


def _get_node_labels(node: Manifest) -> dict[str, str]:
    return node["metadata"].get("labels") or {}
