"""Validate a RayPolicy."""

import re
from ipaddress import ip_network

from rayward.api.policy import LabelSelector, MaxPodSize, NodePrice, RayPolicy, RayPolicySpec, VictimRule
from rayward.api.quantity import parse_quantity
from rayward.api.validation.errors import FieldError, FieldErrors, FieldPath, format_value
from rayward.api.validation.field_rules import validate_quantity
from rayward.api.validation.names import validate_labels

_POLICIES_WITH_VALUES = ("NodeName", "HostIPRange", "NodeLabel", "Plugin")


def validate_policy(policy: RayPolicy) -> FieldErrors:
    spec = policy.spec
    if not policy.metadata.name:
        yield FieldError(("metadata", "name"), "is missing", "add it")
    yield from validate_selector(spec.selector, ("spec", "selector"))
    names = set()
    for index, group in enumerate(spec.groups):
        if group.name in names:
            yield FieldError(
                ("spec", "groups", index, "name"), f"repeats {format_value(group.name)}", "merge the two entries"
            )
        names.add(group.name)
        if group.max_pod_size:
            yield from _validate_max_pod_size(group.max_pod_size, ("spec", "groups", index, "maxPodSize"))
    for index, node_price in enumerate(spec.node_prices or ()):
        yield from _validate_node_price(node_price, ("spec", "nodePrices", index))
    for name in ("cpu", "memory", "gpu"):
        if (limit := getattr(spec.limits, name, None)) is not None:
            yield from validate_quantity(limit, ("spec", "limits", name))
    for index, rule in enumerate(spec.scale_down.order if spec.scale_down else ()):
        yield from _validate_victim_rule(rule, ("spec", "scaleDown", "order", index, "values"))
    yield from _validate_disruption(spec)


def validate_selector(selector: LabelSelector, path: FieldPath) -> FieldErrors:
    yield from validate_labels(selector.match_labels, (*path, "matchLabels"))
    for index, requirement in enumerate(selector.match_expressions):
        field_path = (*path, "matchExpressions", index, "values")
        if requirement.operator in ("In", "NotIn") and not requirement.values:
            yield FieldError(
                field_path, f"is missing, and {requirement.operator} needs it", "add the values to compare with"
            )
        if requirement.operator in ("Exists", "DoesNotExist") and requirement.values:
            yield FieldError(field_path, f"is not used by {requirement.operator}", "remove it")


def _validate_max_pod_size(size: MaxPodSize, path: FieldPath) -> FieldErrors:
    for name in ("cpu", "memory", "gpu"):
        if (quantity := getattr(size, name)) is None:
            continue
        if errors := list(validate_quantity(quantity, (*path, name))):
            yield from errors
        elif name == "gpu" and not parse_quantity(quantity).is_integer():
            yield FieldError((*path, name), f"is {format_value(quantity)}", "write a whole number of GPUs")


def _validate_node_price(rule: NodePrice, path: FieldPath) -> FieldErrors:
    yield from validate_labels(rule.node_selector, (*path, "nodeSelector"))
    if rule.price_per_hour is None and rule.node_price_per_hour is None:
        yield FieldError(path, "has no price", "set pricePerHour for one pod, or nodePricePerHour for the whole node")
    if rule.price_per_hour is not None and rule.node_price_per_hour is not None:
        yield FieldError((*path, "nodePricePerHour"), "is set together with pricePerHour", "remove one of them")


def _validate_victim_rule(rule: VictimRule, path: FieldPath) -> FieldErrors:
    if rule.policy not in _POLICIES_WITH_VALUES:
        if rule.values:
            yield FieldError(path, f"is not used by {rule.policy}", "remove it")
    elif not rule.values:
        yield FieldError(path, f"is missing, and {rule.policy} needs it", "add it")
    elif rule.policy == "Plugin" and len(rule.values) > 1:
        yield FieldError(path, "names several plug-ins", "write one Plugin rule for each")
    elif rule.policy == "HostIPRange":
        for index, value in enumerate(rule.values):
            try:
                ip_network(value, strict=False)
            except ValueError:
                yield FieldError((*path, index), f"is {format_value(value)}", "write a range such as 10.0.0.0/16")


def _validate_disruption(spec: RayPolicySpec) -> FieldErrors:
    if budget := spec.disruption_budget:
        yield from _validate_int_or_percent(budget.max_unavailable, ("spec", "disruptionBudget", "maxUnavailable"))
    for name, limits in (("rollout", spec.rollout), ("serviceUpgrade", spec.service_upgrade)):
        if limits is None:
            continue
        yield from _validate_int_or_percent(limits.max_surge, ("spec", name, "maxSurge"))
        yield from _validate_int_or_percent(limits.max_unavailable, ("spec", name, "maxUnavailable"))
        if {limits.max_surge, limits.max_unavailable} <= {0, "0%"}:
            message = "is 0, and so is maxSurge, so no worker could be replaced"
            yield FieldError(("spec", name, "maxUnavailable"), message, "raise one of them")


def _validate_int_or_percent(value: int | str, path: FieldPath) -> FieldErrors:
    if not (value >= 0 if isinstance(value, int) else re.fullmatch(r"(100|[1-9]?[0-9])%", value)):
        yield FieldError(
            path, f"is {format_value(value)}", "write a whole number without quotes, or a percentage such as 25%"
        )
