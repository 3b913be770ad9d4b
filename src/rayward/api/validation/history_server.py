"""Validate the options of the history server's collector."""

from rayward.api.cluster import RayClusterSpec
from rayward.api.feature_gates import FeatureGate
from rayward.api.meta import Manifest
from rayward.api.validation.errors import FieldError, FieldErrors, FieldPath, ValidationContext
from rayward.api.validation.field_rules import (
    POD_SPEC,
    list_groups_with_paths,
    validate_feature_gate,
    validate_not_reserved,
)

_INJECTED_ENV_VARS = (
    "POD_IP",
    "FQ_RAY_IP",
    "RAY_CLUSTER_NAME",
    "RAY_CLUSTER_NAMESPACE",
    "RAY_ROLE",
    "OWNER_KIND",
    "OWNER_NAME",
    "EVENTS_PORT",
)
_BACKEND_REQUIRED_ENV = frozendict(
    {
        "GCS": ["GCS_BUCKET"],
        "S3": ["S3_REGION"],
        "ALIYUNOSS": ["OSS_BUCKET", "OSS_ENDPOINT", "OSS_REGION"],
    }
)
_AZURE_STRING, _AZURE_URL = "AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_ACCOUNT_URL"
_AZURE_REQUIRED_ENV = frozendict(
    {"connection_string": [_AZURE_STRING], "workload_identity": [_AZURE_URL], "default": [_AZURE_URL]}
)


def validate_history_server(spec: RayClusterSpec, path: FieldPath, context: ValidationContext) -> FieldErrors:
    if not spec.history_server_options:
        return
    yield from validate_feature_gate(FeatureGate.HISTORY_SERVER, context, (*path, "historyServerOptions"))
    for field_path, group in list_groups_with_paths(spec, path):
        containers, cause = group.pod_spec.get("containers"), "the name of the container that the operator adds"
        yield from validate_not_reserved(
            containers, ["ray-history-collector"], (*field_path, *POD_SPEC, "containers"), cause, "rename it"
        )
    field_path = (*path, "historyServerOptions", "collectorOptions")
    if not (collector := spec.history_server_options.collector_options):
        yield FieldError(field_path, "is missing", "add it, with the collector's image and storage")
        return
    if not collector.image:
        yield FieldError((*field_path, "image"), "is missing", "add the collector's image")
    yield from validate_not_reserved(collector.env, _INJECTED_ENV_VARS, (*field_path, "env"), "which the operator sets")
    yield from _validate_storage_env(
        {variable.get("name"): variable for variable in collector.env}, (*field_path, "env")
    )


def _validate_storage_env(env: dict[str | None, Manifest], path: FieldPath) -> FieldErrors:
    def get_literal(name: str) -> str:
        return str(env.get(name, {}).get("value") or "")

    backend = get_literal("STORAGE_BACKEND").upper()
    if not backend:
        yield FieldError(path, "lacks a literal STORAGE_BACKEND", "set it to GCS, S3, AZUREBLOB or ALIYUNOSS")
    required_env = [[name] for name in _BACKEND_REQUIRED_ENV.get(backend, ())]
    if backend == "AZUREBLOB":
        required_env = [
            _AZURE_REQUIRED_ENV.get(get_literal("AZURE_STORAGE_AUTH_MODE").strip().lower(), [_AZURE_STRING, _AZURE_URL])
        ]
    for choices in required_env:
        if not any(get_literal(name) or env.get(name, {}).get("valueFrom") for name in choices):
            yield FieldError(path, f"lacks {' or '.join(choices)}, which the backend {backend} needs", "add it")
