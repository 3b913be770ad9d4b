"""Validate a RayClusterTemplate."""

from rayward.api import kinds
from rayward.api.template import MAX_STANDBY_CLUSTERS, MIN_STANDBY_TTL_SECONDS, RayClusterTemplate
from rayward.api.validation.cluster import validate_embedded_cluster
from rayward.api.validation.errors import FieldError, FieldErrors, Severity, ValidationContext, format_value
from rayward.api.well_known import DEFAULT_TEMPLATE


def validate_cluster_template(template: RayClusterTemplate, context: ValidationContext) -> FieldErrors:
    metadata, spec, path = template.metadata, template.spec.ray_cluster_spec, ("spec", "rayClusterSpec")
    if not metadata.name:
        yield FieldError(("metadata", "name"), "is missing", "add it")
    if (is_default := metadata.annotations.get(DEFAULT_TEMPLATE, "false")) not in ("true", "false"):
        yield FieldError(
            ("metadata", "annotations", DEFAULT_TEMPLATE), f"is {format_value(is_default)}", 'write "true" or "false"'
        )
    if not 0 <= (count := template.spec.standby_clusters) <= MAX_STANDBY_CLUSTERS:
        yield FieldError(("spec", "standbyClusters"), f"is {count}", f"use 0 to {MAX_STANDBY_CLUSTERS}")
    if (seconds := template.spec.standby_ttl_seconds) < MIN_STANDBY_TTL_SECONDS:
        yield FieldError(("spec", "standbyTtlSeconds"), f"is {seconds}", f"use at least {MIN_STANDBY_TTL_SECONDS}")
    for name, is_set in (("suspend", spec.suspend), ("idleSuspend", spec.idle_suspend)):
        if is_set:
            yield FieldError((*path, name), "is true, so no cluster of this template would start", "remove it")
    if isinstance(service := (spec.head_group_spec.head_service or {}).get("metadata"), dict) and service.get("name"):
        yield FieldError(
            (*path, "headGroupSpec", "headService", "metadata", "name"),
            "would be the same for every cluster of this template",
            "remove it",
            Severity.WARNING,
        )
    # Clusters do not inherit the template's annotations.
    yield from validate_embedded_cluster(spec, kinds.RAY_CLUSTER_TEMPLATE.name, {}, path, context)
