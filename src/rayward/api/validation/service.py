"""Validate a RayService."""

from rayward.api.duration import parse_timeout
from rayward.api.feature_gates import FeatureGate
from rayward.api.memoization import memoize_by_digest
from rayward.api.serve_config import (
    EVERY_NODE,
    NO_PROXY,
    get_proxy_location,
    get_serve_port,
    parse_serve_config,
    read_serve_config,
)
from rayward.api.service import UPGRADE_TYPES, ClusterUpgradeOptions, RayService, RayServiceSpec
from rayward.api.validation.cluster import validate_embedded_cluster
from rayward.api.validation.embedded_yaml import validate_embedded_yaml
from rayward.api.validation.errors import FieldError, FieldErrors, Severity, ValidationContext, format_value
from rayward.api.validation.field_rules import list_groups_with_paths, validate_minimum
from rayward.api.validation.names import validate_name
from rayward.api.validation.service_names import validate_service_name
from rayward.api.well_known import INITIALIZING_TIMEOUT
from rayward.api.yaml_codec import YamlDocument, YamlError
from rayward.sdk.limits import MAX_NAME_LENGTH

_CLUSTER_PATH = ("spec", "rayClusterConfig")
_STRATEGY_PATH = ("spec", "upgradeStrategy")
_CONFIG_PATH = ("spec", "serveConfigV2")

EMPTY_SERVE_CONFIG = FieldError(
    _CONFIG_PATH,
    "is empty, so it has no applications to serve",
    "add one, or write `applications: []` to delete them all",
    Severity.WARNING,
)
"""A warning for a new service. The webhook rejects it in an update, which would discard the configuration."""


def validate_service(service: RayService, context: ValidationContext) -> FieldErrors:
    spec, annotations = service.spec, service.metadata.annotations
    yield from validate_name(service.metadata, MAX_NAME_LENGTH)
    if timeout := annotations.get(INITIALIZING_TIMEOUT):
        try:
            parse_timeout(timeout)
        except ValueError:
            hint = "write a duration above zero, such as 10m or 600"
            yield FieldError(("metadata", "annotations", INITIALIZING_TIMEOUT), f"is {format_value(timeout)}", hint)
    yield from validate_minimum(0, spec.ray_cluster_deletion_delay_seconds, ("spec", "rayClusterDeletionDelaySeconds"))
    yield from _validate_serve_config(spec.serve_config_v2)
    yield from _validate_http_port(spec)
    yield from _validate_upgrade_strategy(spec, context)
    yield from _validate_cluster_config(spec)
    yield from validate_service_name(
        spec.serve_service, ("spec", "serveService"), [f"{service.metadata.name}-head-svc"]
    )
    yield from validate_embedded_cluster(spec.ray_cluster_config, "RayService", annotations, _CLUSTER_PATH, context)


def _validate_cluster_config(spec: RayServiceSpec) -> FieldErrors:
    match spec.ray_cluster_config.head_group_spec.head_service:
        case {"metadata": {"name": name}} if name:
            field_path = (*_CLUSTER_PATH, "headGroupSpec", "headService", "metadata", "name")
            yield FieldError(field_path, "would be shared by the two clusters of an upgrade", "remove it")
    if spec.ray_cluster_config.idle_termination_options:
        message = "would stop a cluster that serves, since Ray Serve needs no driver"
        yield FieldError((*_CLUSTER_PATH, "idleTerminationOptions"), message, "remove it", Severity.ERROR_ON_CREATE)


def _validate_http_port(spec: RayServiceSpec) -> FieldErrors:
    """Warn if Serve listens on another port than the one that the probes and the Services take from the templates."""
    try:
        config = parse_serve_config(spec.serve_config_v2) if "http_options" in spec.serve_config_v2 else {}
    except YamlError:
        return  # `_validate_serve_config` reports it.
    options, location = config.get("http_options"), get_proxy_location(config)
    if not isinstance(options, dict) or not isinstance(port := options.get("port"), int) or location == NO_PROXY:
        return
    groups = list(list_groups_with_paths(spec.ray_cluster_config, _CLUSTER_PATH))
    for _, group in groups if location == EVERY_NODE else groups[:1]:
        if get_serve_port(group) != port:
            message = f"sets http_options.port to {port}, but the probes and Services use port {get_serve_port(group)}"
            hint = f"declare containerPort {port} with the name serve in the Ray container of every group"
            yield FieldError(_CONFIG_PATH, message, hint, Severity.WARNING)
            return


@memoize_by_digest(max_entries=128)
def _validate_serve_config(text: str) -> tuple[FieldError, ...]:
    """Validate `text`. No result is an ERROR, because a running service keeps serving its last valid configuration."""
    try:
        config = read_serve_config(text)
        ignored = tuple(validate_embedded_yaml(text, config, "serveConfigV2", _CONFIG_PATH))
        return ignored or tuple(_validate_applications(config))
    except YamlError as error:
        return (
            FieldError(
                _CONFIG_PATH, f"cannot be read at its {error}", error.hint, Severity.ERROR_ON_CREATE, error.line
            ),
        )


def _validate_applications(config: YamlDocument) -> FieldErrors:
    applications = config.value.get("applications")
    if not config.value:
        yield EMPTY_SERVE_CONFIG
    elif applications is None:
        line = config.find_line([next(iter(config.value))])
        message = f"lacks the key applications in the mapping at its line {line}"
        yield FieldError(
            _CONFIG_PATH, message, "add it; `applications: []` deletes them all", Severity.ERROR_ON_CREATE, line
        )
    elif not applications:
        yield FieldError(
            _CONFIG_PATH, "has no applications, so the service will never be ready", "add one", Severity.WARNING
        )
    used_values = set()
    for index, application in enumerate(applications or ()):
        if not application.get("import_path"):
            line = config.find_line(["applications", index])
            message = f"has an application without import_path at its line {line}"
            yield FieldError(_CONFIG_PATH, message, "add one such as module:app", Severity.ERROR_ON_CREATE, line)
        for field, value in (
            ("name", application.get("name", "default")),
            ("route_prefix", application.get("route_prefix")),
        ):
            if value is not None and (field, str(value)) in used_values:
                line = config.find_line(["applications", index, field])
                message = f"repeats the {field} {format_value(value)} at its line {line}"
                yield FieldError(
                    _CONFIG_PATH, message, f"give each application its own {field}", Severity.ERROR_ON_CREATE, line
                )
            used_values.add((field, str(value)))


def _validate_upgrade_strategy(spec: RayServiceSpec, context: ValidationContext) -> FieldErrors:
    if not (strategy := spec.upgrade_strategy) or not strategy.type:
        return
    field_path = (*_STRATEGY_PATH, "type")
    if strategy.type not in UPGRADE_TYPES:
        yield FieldError(field_path, f"is {format_value(strategy.type)}", f"use one of {', '.join(UPGRADE_TYPES)}")
    if strategy.type != "NewClusterWithIncrementalUpgrade":
        return
    if FeatureGate.INCREMENTAL_UPGRADE not in context.gates:
        message = f"is incremental, but the feature gate {FeatureGate.INCREMENTAL_UPGRADE} is off"
        yield FieldError(field_path, message, "turn it on, or use NewCluster", Severity.WARNING)
        return
    if not spec.ray_cluster_config.enable_in_tree_autoscaling:
        yield FieldError(
            (*_CLUSTER_PATH, "enableInTreeAutoscaling"), "is needed by an incremental upgrade", "set it to true"
        )
    yield from _validate_upgrade_options(strategy.cluster_upgrade_options)


def _validate_upgrade_options(options: ClusterUpgradeOptions | None) -> FieldErrors:
    path = (*_STRATEGY_PATH, "clusterUpgradeOptions")
    if not options:
        yield FieldError(path, "is missing", "add gatewayClassName, stepSizePercent and intervalSeconds")
        return
    surge, step = options.max_surge_percent, options.step_size_percent
    if not 0 <= surge <= 100:
        yield FieldError((*path, "maxSurgePercent"), f"is {surge}", "set it between 1 and 100")
    elif not 0 <= step <= surge:
        yield FieldError((*path, "stepSizePercent"), f"is {step}", f"set it between 1 and maxSurgePercent, {surge}")
    elif step == 0:
        yield FieldError(
            (*path, "stepSizePercent"), "is 0, so no upgrade would end", "set it to 1 or more", Severity.WARNING
        )
    yield from validate_minimum(1, options.interval_seconds, (*path, "intervalSeconds"))
    if not options.gateway_class_name:
        yield FieldError((*path, "gatewayClassName"), "is missing", "name one of your GatewayClasses")
