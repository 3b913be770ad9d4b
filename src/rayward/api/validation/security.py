"""Validate authentication, TLS and network policy."""

from rayward.api.cluster import NetworkPolicyRules, RayClusterSpec
from rayward.api.feature_gates import FeatureGate
from rayward.api.ray_version import (
    TOKEN_AUTH_VERSION,
    format_version,
    is_head_version_at_least,
    is_ray_version_at_least,
    may_support_tokens,
    parse_image_release,
    parse_release,
)
from rayward.api.validation.errors import FieldError, FieldErrors, FieldPath, Severity, ValidationContext, format_value
from rayward.api.validation.field_rules import (
    RAY_CONTAINER,
    list_groups_with_paths,
    validate_feature_gate,
    validate_not_reserved,
)
from rayward.api.validation.names import is_dns_label

_TLS_VARIABLES = ("RAY_USE_TLS", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT")
_TLS_MOUNT = ("ray-tls", "/etc/ray/tls")


def validate_auth(spec: RayClusterSpec, path: FieldPath) -> FieldErrors:
    yield from _validate_token_support(spec, path)
    yield from _validate_mode_variable(spec, path)
    if not (auth := spec.auth_options):
        return
    field_path = (*path, "authOptions")
    if auth.mode == "token" and not may_support_tokens(spec):
        yield FieldError(
            (*field_path, "mode"), "is token, which needs Ray 2.52", "upgrade Ray and rayVersion, or remove it"
        )
    if auth.mode == "disabled" and spec.head_group_spec.enable_ingress:
        message = "is disabled, so any client that reaches the Ingress can run code on the cluster"
        yield FieldError((*field_path, "mode"), message, "set it to token", Severity.WARNING)
    if not auth.enable_k8s_token_auth:
        return
    if auth.mode != "token":
        yield FieldError((*field_path, "enableK8sTokenAuth"), "needs token authentication", "set mode: token")
    if not is_ray_version_at_least(spec, (2, 55)):
        yield FieldError(
            (*field_path, "enableK8sTokenAuth"), "needs Ray 2.55", "upgrade Ray and rayVersion, or remove it"
        )
    if auth.secret_name:
        yield FieldError((*field_path, "secretName"), "is set together with enableK8sTokenAuth", "remove one")


def _validate_token_support(spec: RayClusterSpec, path: FieldPath) -> FieldErrors:
    """Warn if the Ray version may leave the cluster unauthenticated although `spec` does not disable authentication."""
    mode = spec.auth_options.mode if spec.auth_options else ""
    if mode == "disabled" or (mode == "token" and not may_support_tokens(spec)):
        return
    if not is_head_version_at_least(spec, TOKEN_AUTH_VERSION):
        release = parse_image_release(spec.head_group_spec)
        field = (*path, "headGroupSpec", *RAY_CONTAINER, "image") if release else (*path, "rayVersion")
        condition = "if that is what runs," if may_support_tokens(spec) else "so"
        message = (
            f"names Ray {format_version(release or parse_release(spec.ray_version))} and tokens need 2.52; "
            f"{condition} the cluster has no authentication"
        )
        hint = "use and name Ray 2.52 or later, or accept this with authOptions.mode: disabled"
        yield FieldError(field, message, hint, Severity.WARNING)
    elif not mode and not is_ray_version_at_least(spec, TOKEN_AUTH_VERSION):
        message = (
            "is older than 2.52: a new head gets the default, but one started without a token has no authentication"
        )
        yield FieldError((*path, "rayVersion"), message, "correct it, and replace such a head", Severity.WARNING)


def _validate_mode_variable(spec: RayClusterSpec, path: FieldPath) -> FieldErrors:
    """Check the head's own RAY_AUTH_MODE, which overrides `authOptions`."""
    variable = spec.head_group_spec.ray_env.get("RAY_AUTH_MODE")
    if variable is None or (value := str(variable.get("value") or "")).lower() == "token":
        return
    field = (*path, "headGroupSpec", *RAY_CONTAINER, "env")
    requires_token = spec.auth_options is not None and spec.auth_options.mode == "token"
    if variable.get("valueFrom"):
        message = "takes RAY_AUTH_MODE from a reference; unless that is token, the cluster has no authentication"
        yield FieldError(field, message, "write the value itself, or use authOptions.mode", Severity.WARNING)
    elif requires_token or value.lower() != "disabled":
        message = f"sets RAY_AUTH_MODE to {format_value(value)}, so the cluster has no authentication"
        yield FieldError(field, message, "remove the variable, and use authOptions.mode", Severity.ERROR_ON_CREATE)


def validate_tls(spec: RayClusterSpec, path: FieldPath, context: ValidationContext) -> FieldErrors:
    if spec.tls_options:
        yield from validate_feature_gate(FeatureGate.MTLS, context, (*path, "tlsOptions"))
    if not spec.tls_enabled:
        return
    containers = [
        ((*field_path, *RAY_CONTAINER), group.ray_container) for field_path, group in list_groups_with_paths(spec, path)
    ]
    if options := spec.autoscaler_options:
        containers.append(((*path, "autoscalerOptions"), {"env": options.env, "volumeMounts": options.volume_mounts}))
    cause = "which the operator sets under tlsOptions"
    for field_path, container in containers:
        yield from validate_not_reserved(container.get("env"), _TLS_VARIABLES, (*field_path, "env"), cause)
        yield from validate_not_reserved(
            container.get("volumeMounts"), _TLS_MOUNT, (*field_path, "volumeMounts"), cause
        )


def validate_network_policy(spec: RayClusterSpec, path: FieldPath, context: ValidationContext) -> FieldErrors:
    if not (policy := spec.network_policy):
        return
    field_path = (*path, "networkPolicy")
    yield from validate_feature_gate(FeatureGate.NETWORK_POLICY, context, field_path)
    yield from _validate_rule_directions(policy.head, policy.mode, (*field_path, "head"))
    yield from _validate_rule_directions(policy.worker, policy.mode, (*field_path, "worker"))
    for index, group in enumerate(spec.worker_group_specs):
        if not is_dns_label(group.group_name):
            message = f"is {format_value(group.group_name)}, which cannot be part of a NetworkPolicy's name"
            hint = "use lower-case letters, digits and dashes"
            yield FieldError((*path, "workerGroupSpecs", index, "groupName"), message, hint)
    without_rules = {group.group_name for group in spec.worker_group_specs}
    for index, rules in enumerate(policy.worker_groups):
        yield from _validate_rule_directions(rules, policy.mode, (*field_path, "workerGroups", index))
        if rules.group_name not in without_rules:
            message = f"is {format_value(rules.group_name)}, which is not a worker group, or already has rules"
            yield FieldError(
                (*field_path, "workerGroups", index, "groupName"), message, "name each group once, by its groupName"
            )
        without_rules.discard(rules.group_name)


def _validate_rule_directions(rules: NetworkPolicyRules | None, mode: str, path: FieldPath) -> FieldErrors:
    message, hint = f"has no effect, since mode {mode} leaves that direction open", "set mode: DenyAll, or remove it"
    if rules and rules.ingress_rules and mode == "DenyAllEgress":
        yield FieldError((*path, "ingressRules"), message, hint)
    if rules and rules.egress_rules and mode == "DenyAllIngress":
        yield FieldError((*path, "egressRules"), message, hint)
