"""Validate autoscaling. Ray's sidecar supports less than the built-in autoscaler, so it has additional rules."""

from rayward.api.autoscaler_mode import get_sidecar_reason
from rayward.api.cluster import AutoscalerOptions, RayClusterSpec, WorkerGroupSpec
from rayward.api.feature_gates import FeatureGate
from rayward.api.ray_version import is_ray_version_at_least
from rayward.api.validation.errors import FieldError, FieldErrors, FieldPath, Severity, ValidationContext, format_value
from rayward.api.validation.field_rules import (
    RAY_CONTAINER,
    list_groups_with_paths,
    validate_feature_gate,
    validate_minimum,
    validate_not_reserved,
)
from rayward.api.validation.groups import validate_never_restarts
from rayward.api.well_known import HEAD_GROUP

_V2_ENV_VAR = "RAY_enable_autoscaler_v2"
_ENABLE_AUTOSCALING_HINT = "set enableInTreeAutoscaling: true, or remove it"


def validate_autoscaling(spec: RayClusterSpec, path: FieldPath, context: ValidationContext) -> FieldErrors:
    options, field_path = spec.autoscaler_options or AutoscalerOptions(), (*path, "autoscalerOptions")
    yield from validate_minimum(0, options.idle_timeout_seconds, (*field_path, "idleTimeoutSeconds"))
    yield from validate_not_reserved(
        options.env, ["KUBERAY_GEN_AUTOSCALER_START_CMD"], (*field_path, "env"), "which the operator sets"
    )
    if spec.idle_termination_options and spec.idle_termination_options.timeout_seconds is None:
        yield FieldError(
            (*path, "idleTerminationOptions", "timeoutSeconds"), "is missing", "add it", Severity.ERROR_ON_CREATE
        )
    yield from (
        _validate_enabled(spec, options, path) if spec.enable_in_tree_autoscaling else _validate_disabled(spec, path)
    )

    sidecar = get_sidecar_reason(spec, context.sidecar_requested)
    for index, group in enumerate(spec.worker_group_specs):
        field_path = (*path, "workerGroupSpecs", index)
        if group.suspend:
            yield from validate_feature_gate(FeatureGate.JOB_DELETION_POLICY, context, (*field_path, "suspend"))
        if sidecar:
            yield from _validate_sidecar_group(spec, group, field_path, sidecar)


def _validate_enabled(spec: RayClusterSpec, options: AutoscalerOptions, path: FieldPath) -> FieldErrors:
    if options.version:
        yield from _validate_v2_env_unset(spec, path, "which autoscalerOptions.version also decides")
    if options.version == "v2":
        for field_path, group in list_groups_with_paths(spec, path):
            yield from validate_never_restarts(group, field_path, "autoscaler v2 needs each pod to run Ray only once")
    for index, worker in enumerate(spec.worker_group_specs):
        if worker.group_name == HEAD_GROUP:
            message = f"is {HEAD_GROUP}, which is the head's node type in Ray"
            yield FieldError(
                (*path, "workerGroupSpecs", index, "groupName"), message, "rename it", Severity.ERROR_ON_CREATE
            )


def _validate_disabled(spec: RayClusterSpec, path: FieldPath) -> FieldErrors:
    if _is_v2_env_enabled(spec):
        yield from _validate_v2_env_unset(spec, path, "but autoscaling is off", _ENABLE_AUTOSCALING_HINT)
    ignored_paths: list[FieldPath] = [(*path, "autoscalerOptions")] if spec.autoscaler_options else []
    if spec.idle_termination_options:
        ignored_paths.append((*path, "idleTerminationOptions"))
    for index, group in enumerate(spec.worker_group_specs):
        if group.idle_timeout_seconds is not None:
            ignored_paths.append((*path, "workerGroupSpecs", index, "idleTimeoutSeconds"))
        if group.priority:
            ignored_paths.append((*path, "workerGroupSpecs", index, "priority"))
    for field_path in ignored_paths:
        yield FieldError(field_path, "has no effect without autoscaling", _ENABLE_AUTOSCALING_HINT, Severity.WARNING)


def _validate_sidecar_group(spec: RayClusterSpec, group: WorkerGroupSpec, path: FieldPath, reason: str) -> FieldErrors:
    sidecar_description = f"Ray's autoscaler sidecar, which runs here because {reason}"
    if group.suspend:
        message = f"cannot suspend worker group {format_value(group.group_name)} under {sidecar_description}"
        yield FieldError((*path, "suspend"), message, "set the group's minReplicas and maxReplicas to 0 instead")
    is_v2 = bool(spec.autoscaler_options and spec.autoscaler_options.version == "v2") or _is_v2_env_enabled(spec)
    for name, is_set in (("idleTimeoutSeconds", group.idle_timeout_seconds is not None), ("priority", group.priority)):
        if is_set and not is_v2:
            yield FieldError(
                (*path, name), f"needs v2 of {sidecar_description}", "set autoscalerOptions.version: v2, or remove it"
            )
    if group.priority and not is_ray_version_at_least(spec, (2, 56)):
        yield FieldError(
            (*path, "priority"), f"needs Ray 2.56 under {sidecar_description}", "upgrade Ray, or remove it"
        )


def _is_v2_env_enabled(spec: RayClusterSpec) -> bool:
    return spec.head_group_spec.ray_env.get(_V2_ENV_VAR, {}).get("value") in ("1", "true")


def _validate_v2_env_unset(spec: RayClusterSpec, path: FieldPath, cause: str, hint: str = "remove it") -> FieldErrors:
    field_path = (*path, "headGroupSpec", *RAY_CONTAINER, "env")
    return validate_not_reserved(spec.head_group_spec.ray_container.get("env"), [_V2_ENV_VAR], field_path, cause, hint)
