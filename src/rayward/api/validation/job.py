"""Validate a RayJob, and the job template of a RayCronJob."""

from rayward.api.job import SUBMISSION_MODES, RayJob, RayJobSpec
from rayward.api.job_size import OVERSIZED_HINT, OVERSIZED_MESSAGE, list_oversized_fields
from rayward.api.memoization import memoize_by_digest
from rayward.api.runtime_env import parse_entrypoint_resources
from rayward.api.schema import build_kubernetes_schema
from rayward.api.validation.cluster import validate_embedded_cluster
from rayward.api.validation.deletion import validate_deletion
from rayward.api.validation.embedded_yaml import validate_embedded_yaml
from rayward.api.validation.errors import FieldError, FieldErrors, FieldPath, Severity, ValidationContext, format_value
from rayward.api.validation.field_rules import validate_minimum
from rayward.api.validation.groups import validate_never_restarts, validate_pod_template
from rayward.api.validation.names import validate_name
from rayward.api.validation.openapi import validate_against_schema
from rayward.api.well_known import CLUSTER
from rayward.api.yaml_codec import YamlError, load_mapping
from rayward.sdk.limits import MAX_NAME_LENGTH
from rayward.sdk.url_path import InvalidNameError, encode_path_segment


def validate_job(job: RayJob, context: ValidationContext) -> FieldErrors:
    yield from validate_name(job.metadata, MAX_NAME_LENGTH)
    yield from validate_job_spec(job.spec, job.metadata.annotations, ("spec",), context)


def validate_job_spec(
    spec: RayJobSpec, annotations: dict[str, str], path: FieldPath, context: ValidationContext
) -> FieldErrors:
    yield from validate_minimum(0, spec.backoff_limit, (*path, "backoffLimit"))
    yield from validate_minimum(1, spec.active_deadline_seconds, (*path, "activeDeadlineSeconds"))
    yield from validate_minimum(1, spec.pre_running_deadline_seconds, (*path, "preRunningDeadlineSeconds"))
    if spec.suspend and not spec.shutdown_after_job_finishes:
        yield FieldError((*path, "suspend"), "needs shutdownAfterJobFinishes", "set that to true")
    yield from _validate_job_id(spec.job_id, (*path, "jobId"))
    yield from _validate_entrypoint(spec, path)
    yield from _validate_runtime_env(spec.runtime_env_yaml, (*path, "runtimeEnvYAML"))
    yield from _validate_working_dir(spec, (*path, "runtimeEnvYAML"))
    yield from _validate_submitter(spec, path)
    yield from validate_deletion(spec, path, context)
    if spec.cluster_selector:
        yield from _validate_cluster_selector(spec, path)
    elif not spec.ray_cluster_spec:
        yield FieldError((*path, "rayClusterSpec"), "is missing", "add it, or name a cluster in clusterSelector")
    if spec.ray_cluster_spec:
        field_path = (*path, "rayClusterSpec")
        yield from validate_embedded_cluster(spec.ray_cluster_spec, "RayJob", annotations, field_path, context)


def _validate_job_id(job_id: str, path: FieldPath) -> FieldErrors:
    if not job_id:
        return
    try:
        encode_path_segment(job_id, "job ID")
    except InvalidNameError:
        yield FieldError(
            path, f"is {format_value(job_id)}, which cannot be a URL path segment", "choose another job ID"
        )


def _validate_entrypoint(spec: RayJobSpec, path: FieldPath) -> FieldErrors:
    if not spec.entrypoint.strip() and spec.submission_mode != "InteractiveMode" and not spec.submitter_pod_template:
        yield FieldError((*path, "entrypoint"), "is missing", "add the command to run", Severity.WARNING)
    yield from validate_minimum(0, spec.entrypoint_num_cpus, (*path, "entrypointNumCpus"), Severity.ERROR_ON_CREATE)
    yield from validate_minimum(0, spec.entrypoint_num_gpus, (*path, "entrypointNumGpus"), Severity.ERROR_ON_CREATE)
    for name in list_oversized_fields(spec):
        yield FieldError((*path, name), OVERSIZED_MESSAGE, OVERSIZED_HINT, Severity.WARNING)
    try:
        parse_entrypoint_resources(spec.entrypoint_resources)
    except ValueError as error:
        message = f"is not a JSON object of numbers ({error})"
        yield FieldError(
            (*path, "entrypointResources"), message, """write it as '{"name": 1}'""", Severity.ERROR_ON_CREATE
        )


@memoize_by_digest(max_entries=128)
def _validate_runtime_env(text: str, path: FieldPath) -> tuple[FieldError, ...]:
    try:
        document = load_mapping(text)
        # An ignored key deletes nothing here, and an error would reject every job of a stored RayCronJob.
        field_errors = [
            error._replace(severity=Severity.WARNING)
            for error in validate_embedded_yaml(text, document, "runtime_env", path)
        ]
    except YamlError as error:
        return (FieldError(path, f"cannot be read at its {error}", error.hint, text_line=error.line),)
    variables = document.value.get("env_vars")
    for name, value in variables.items() if isinstance(variables, dict) else ():
        if not isinstance(value, str):
            line = document.find_line(["env_vars", name])
            message = f"sets the variable {format_value(name)} to something other than text at its line {line}"
            field_errors.append(FieldError(path, message, "put the value in quotes", Severity.ERROR_ON_CREATE, line))
    return tuple(field_errors)


def _validate_working_dir(spec: RayJobSpec, path: FieldPath) -> FieldErrors:
    """Warn about a local `working_dir`, which names a directory of the submitter, not one beside the manifest."""
    if "working_dir" not in spec.runtime_env_yaml or spec.submission_mode == "InteractiveMode":
        return
    try:
        document = load_mapping(spec.runtime_env_yaml)
    except YamlError:
        return
    directory = document.value.get("working_dir")
    if not isinstance(directory, str) or not directory or "://" in directory:
        return
    if spec.submission_mode == "HTTPMode":
        cause = "but HTTPMode has no submitter that could upload a local path"
    elif directory.startswith("/") or _can_submitter_have_files(spec):
        return
    else:
        cause = "a relative path in the submitter's container, which has only the files of its image"
    message = f"sets working_dir to {format_value(directory)}, {cause}"
    hint = "upload the directory with `rayward run`, or use the URL of a zip file"
    yield FieldError(path, message, hint, Severity.WARNING, document.find_line(["working_dir"]))


def _can_submitter_have_files(spec: RayJobSpec) -> bool:
    match spec.submitter_pod_template:
        case {"spec": {"containers": [dict(container), *_]}}:
            return any(map(container.get, ("volumeMounts", "workingDir", "command")))
    return False


def _validate_submitter(spec: RayJobSpec, path: FieldPath) -> FieldErrors:
    mode = spec.submission_mode
    if mode not in SUBMISSION_MODES:
        hint = f"use one of {', '.join(SUBMISSION_MODES)}"
        yield FieldError((*path, "submissionMode"), f"is {format_value(mode)}", hint, Severity.ERROR_ON_CREATE)
    if mode == "InteractiveMode" and spec.backoff_limit > 0:
        yield FieldError((*path, "backoffLimit"), "cannot retry a job that you submit in InteractiveMode", "remove it")
    if mode == "SidecarMode" and spec.ray_cluster_spec:
        head, field_path = spec.ray_cluster_spec.head_group_spec, (*path, "rayClusterSpec", "headGroupSpec")
        if isinstance(head.template.get("spec"), dict):
            yield from validate_never_restarts(head, field_path, "a restart would submit the job again in SidecarMode")
    for name, value in (
        ("submitterPodTemplate", spec.submitter_pod_template),
        ("submitterConfig", spec.submitter_config),
    ):
        if value is not None and mode != "K8sJobMode":
            severity = Severity.ERROR if mode == "SidecarMode" else Severity.WARNING
            yield FieldError((*path, name), "is only for K8sJobMode", "remove it, or change submissionMode", severity)
    if mode == "K8sJobMode":
        yield from _validate_submitter_job(spec, path)


def _validate_submitter_job(spec: RayJobSpec, path: FieldPath) -> FieldErrors:
    if config := spec.submitter_config:
        yield from validate_minimum(
            0, config.backoff_limit, (*path, "submitterConfig", "backoffLimit"), Severity.ERROR_ON_CREATE
        )
    if spec.submitter_pod_template is not None:
        field_path = (*path, "submitterPodTemplate")
        schema_errors = validate_against_schema(
            spec.submitter_pod_template, build_kubernetes_schema("PodTemplateSpec"), field_path
        )
        yield from schema_errors
        if not any(field_error.severity is Severity.ERROR for field_error in schema_errors):
            yield from validate_pod_template(spec.submitter_pod_template, field_path)


def _validate_cluster_selector(spec: RayJobSpec, path: FieldPath) -> FieldErrors:
    if not spec.cluster_selector.get(CLUSTER):
        yield FieldError((*path, "clusterSelector"), f"lacks the key {CLUSTER}", "set that to the cluster's name")
    conflicts = {
        "suspend": spec.suspend,
        "submissionMode": spec.submission_mode == "SidecarMode",
        "backoffLimit": spec.backoff_limit > 0,
    }
    for name, is_set in conflicts.items():
        if is_set:
            message = "needs a cluster of the job's own, but clusterSelector names a shared one"
            yield FieldError((*path, name), message, "remove it, or use rayClusterSpec")
    if spec.ray_cluster_spec:
        yield FieldError(
            (*path, "rayClusterSpec"), "is ignored because clusterSelector is set", "remove one", Severity.WARNING
        )
