"""Validate GCS fault tolerance: the options, the legacy annotations, and the environment variables that they set."""

from rayward.api.cluster import GcsFaultToleranceOptions, HeadGroupSpec, RayClusterSpec
from rayward.api.feature_gates import FeatureGate
from rayward.api.validation.errors import FieldError, FieldErrors, FieldPath, Severity, ValidationContext
from rayward.api.validation.field_rules import (
    POD_SPEC,
    RAY_CONTAINER,
    validate_feature_gate,
    validate_not_reserved,
    validate_quantity,
)
from rayward.api.well_known import FT_ENABLED, STORAGE_NAMESPACE

_OPTIONS = "gcsFaultToleranceOptions"


def validate_fault_tolerance(
    spec: RayClusterSpec, annotations: dict[str, str], path: FieldPath, context: ValidationContext
) -> FieldErrors:
    head, options = spec.head_group_spec, spec.gcs_fault_tolerance_options
    yield from _validate_legacy_setting_unset(head, path, "redisUsername", "REDIS_USERNAME", "redis-username")
    if options is None:
        if annotations.get(FT_ENABLED, "").lower() != "true":
            yield from _validate_legacy_setting_unset(head, path, "redisAddress", "RAY_REDIS_ADDRESS")
        return
    for key in (FT_ENABLED, STORAGE_NAMESPACE):
        if annotations.get(key):
            yield FieldError(
                ("metadata", "annotations", key), f"is set together with {_OPTIONS}", "remove the annotation"
            )
    yield from _validate_legacy_setting_unset(head, path, "redisAddress", "RAY_REDIS_ADDRESS")
    yield from _validate_legacy_setting_unset(head, path, "redisPassword", "REDIS_PASSWORD", "redis-password")
    if options.backend == "rocksdb":
        yield from validate_feature_gate(FeatureGate.EMBEDDED_STORAGE, context, (*path, _OPTIONS, "backend"))
        yield from _validate_rocksdb_options(options, (*path, _OPTIONS))
        yield from _validate_rocksdb_head(head, (*path, "headGroupSpec"))
    elif options.storage:
        yield FieldError((*path, _OPTIONS, "storage"), "is only for RocksDB", "set backend: rocksdb, or remove it")
    elif not options.redis_address:
        yield FieldError(
            (*path, _OPTIONS, "redisAddress"), "is missing", "add Redis's host and port", Severity.ERROR_ON_CREATE
        )


def _validate_legacy_setting_unset(
    head: HeadGroupSpec, path: FieldPath, option: str, variable: str, param: str = ""
) -> FieldErrors:
    field_path, hint = (*path, "headGroupSpec"), f"set {_OPTIONS}.{option} instead"
    env = head.ray_container.get("env")
    yield from validate_not_reserved(
        env, [variable], (*field_path, *RAY_CONTAINER, "env"), "which the operator sets", hint
    )
    if param and head.ray_start_params.get(param):
        yield FieldError((*field_path, "rayStartParams", param), "is set by the operator", hint)


def _validate_rocksdb_options(options: GcsFaultToleranceOptions, path: FieldPath) -> FieldErrors:
    redis_fields = {
        "redisAddress": options.redis_address,
        "redisUsername": options.redis_username,
        "redisPassword": options.redis_password,
        "externalStorageNamespace": options.external_storage_namespace,
    }
    for name, value in redis_fields.items():
        if value:
            yield FieldError((*path, name), "is only for Redis, and the backend is rocksdb", "remove it")
    if not (storage := options.storage):
        return
    if storage.size != "":
        yield from validate_quantity(storage.size, (*path, "storage", "size"))
    new_claim_fields = {
        "size": storage.size != "",
        "storageClassName": storage.storage_class_name is not None,
        "accessModes": bool(storage.access_modes),
    }
    for name, is_set in new_claim_fields.items():
        if is_set and storage.claim_name:
            yield FieldError(
                (*path, "storage", name), "is for a new claim, but claimName names an existing one", "remove one"
            )


def _validate_rocksdb_head(head: HeadGroupSpec, path: FieldPath) -> FieldErrors:
    cause, container = "which the operator sets for RocksDB", (*path, *RAY_CONTAINER)
    variables, volume = ("RAY_gcs_storage", "RAY_gcs_storage_path"), ("gcs-storage", "/data/gcs")
    yield from validate_not_reserved(head.ray_container.get("env"), variables, (*container, "env"), cause)
    yield from validate_not_reserved(
        head.ray_container.get("volumeMounts"), volume, (*container, "volumeMounts"), cause
    )
    yield from validate_not_reserved(head.pod_spec.get("volumes"), volume, (*path, *POD_SPEC, "volumes"), cause)
