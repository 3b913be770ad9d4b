"""Rules that apply to many fields."""

from collections.abc import Collection, Iterable

from rayward.api.cluster import GroupSpec, RayClusterSpec
from rayward.api.feature_gates import FeatureGate
from rayward.api.meta import Manifest
from rayward.api.quantity import parse_quantity
from rayward.api.validation.errors import FieldError, FieldErrors, FieldPath, Severity, ValidationContext, format_value
from rayward.api.validation.openapi import build_quantity_error

POD_SPEC = ("template", "spec")
RAY_CONTAINER = (*POD_SPEC, "containers", 0)


def list_groups_with_paths(spec: RayClusterSpec, path: FieldPath) -> list[tuple[FieldPath, GroupSpec]]:
    """Return the head group and then each worker group of `spec`, with its field path under `path`."""
    workers = [((*path, "workerGroupSpecs", index), group) for index, group in enumerate(spec.worker_group_specs)]
    return [((*path, "headGroupSpec"), spec.head_group_spec), *workers]


def validate_minimum(
    minimum: int, value: float | None, path: FieldPath, severity: Severity = Severity.ERROR
) -> FieldErrors:
    if value is not None and value < minimum:
        yield FieldError(path, f"is {value}", f"set it to {minimum} or more", severity)


def validate_feature_gate(gate: FeatureGate, context: ValidationContext, path: FieldPath) -> FieldErrors:
    if gate not in context.gates:
        severity = Severity.ERROR if context.gates_known else Severity.WARNING
        hint = f"run the operator with --feature-gates={gate}=true"
        yield FieldError(path, f"needs the feature gate {gate}", hint, severity)


def validate_quantity(value: str | int, path: FieldPath) -> FieldErrors:
    """Require a non-negative quantity. KubeRay does not check these fields, so the severity is ERROR_ON_CREATE."""
    try:
        if parse_quantity(value) < 0:
            yield FieldError(path, f"is {format_value(value)}", "set it to 0 or more", Severity.ERROR_ON_CREATE)
    except ValueError:
        yield build_quantity_error(path, value, Severity.ERROR_ON_CREATE)


def validate_not_reserved(
    entries: Iterable[Manifest] | None, names: Collection[str], path: FieldPath, cause: str, hint: str = "remove it"
) -> FieldErrors:
    """Reject `entries` (variables, volumes, mounts or containers) whose name or mount path is in `names`."""
    for index, entry in enumerate(entries or ()):
        reserved_name = next((entry[key] for key in ("name", "mountPath") if entry.get(key) in names), None)
        if reserved_name:
            yield FieldError((*path, index), f"sets {reserved_name}, {cause}", hint)
