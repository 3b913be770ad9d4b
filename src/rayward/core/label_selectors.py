"""Kubernetes label selectors and node selector requirements."""

from collections.abc import Mapping, Sequence

from rayward.api.policy import LabelSelector


def matches_selector(selector: LabelSelector, labels: Mapping[str, str]) -> bool:
    """Return whether `labels` satisfy all of `selector`. An empty selector matches everything."""
    return selector.match_labels.items() <= labels.items() and all(
        matches_requirement(requirement.key, requirement.operator, requirement.values, labels)
        for requirement in selector.match_expressions
    )


def matches_requirement(key: str, operator: str, values: Sequence[str], labels: Mapping[str, str]) -> bool:
    """Return whether `labels` satisfy one requirement. An invalid requirement matches nothing."""
    match operator:
        case "In" | "NotIn":
            return (labels.get(key) in values) == (operator == "In")
        case "Exists" | "DoesNotExist":
            return (key in labels) == (operator == "Exists")
        case "Gt" | "Lt" if len(values) == 1:
            try:
                difference = int(labels.get(key, "")) - int(values[0])
            except ValueError:
                return False
            return difference > 0 if operator == "Gt" else difference < 0
    return False
