"""The what-ifs of a replay: each combination of settings and policies."""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from rayward.api import kinds
from rayward.api.autoscaler_mode import get_sidecar_reason
from rayward.api.cluster import RayCluster
from rayward.api.meta import Manifest, ObjectMeta
from rayward.api.policy import LabelSelector, RayPolicy, RayPolicySpec
from rayward.api.validation import ValidationContext
from rayward.api.validation.errors import format_value
from rayward.api.validation.manifest import validate_manifest
from rayward.core.builders.resources import count_desired_pods
from rayward.core.cluster.autoscaler_mode import get_sidecar_request
from rayward.core.formatting import format_list
from rayward.core.policy import get_effective_policy
from rayward.core.scaling.idle_history import DEFAULT_IDLE_TIMEOUT_SECONDS
from rayward.core.settings import Settings
from rayward.simulator.replay.errors import ReplayInputError
from rayward.simulator.replay.workload import MAX_WORKERS, Workload

MAX_VARIANTS = 64
MAX_STARTUP_SECONDS = 86_400
ADAPTIVE = "adaptive"

_IDLE_TIMEOUT, _STARTUP, _AUTOSCALING = "idleTimeoutSeconds", "startupSeconds", "enableInTreeAutoscaling"
_GROUP_FIELDS = (_IDLE_TIMEOUT, "minReplicas", "maxReplicas", "replicas", "priority")
_POLICY_FIELDS = ("spareWorkers", "pricePerHour")
_CHOICES: Mapping[str, Mapping[str, object]] = frozendict(
    {
        _AUTOSCALING: {"true": True, "false": False},
        "upscalingMode": {name.lower(): name for name in ("Default", "Aggressive", "Conservative")},
    }
)
_MAX_NUMBER = 2**31 - 1


class Setting(NamedTuple):
    group: str
    """Empty for all groups."""
    field: str
    value: Any

    @property
    def key(self) -> str:
        return f"{self.group}.{self.field}" if self.group else self.field


class Variant(NamedTuple):
    name: str
    settings: dict[str, Any]
    """The values of `--set` by key, and the file of `--policy`."""
    manifest: Manifest
    policy: RayPolicy
    workload: Workload


def parse_settings(text: str) -> list[Setting]:
    """Parse `[GROUP.]FIELD=VALUE,...` into one setting per value. Raises ValueError."""
    key, equals, values = text.partition("=")
    group, _, field = key.strip().rpartition(".")
    fields = (*_GROUP_FIELDS, *_POLICY_FIELDS, _STARTUP, *_CHOICES)
    if not equals:
        raise ValueError(f"{format_value(text)} is not [GROUP.]FIELD=VALUE,..., such as {_IDLE_TIMEOUT}=10,30,300")
    if field not in fields:
        raise ValueError(f"{format_value(field)} is not a field that can be set; use one of {', '.join(fields)}")
    if group and field in _CHOICES:
        raise ValueError(f"{field} applies to the whole cluster; remove {format_value(group)}")
    return [Setting(group, field, _parse_value(field, value.strip())) for value in values.split(",")]


def _parse_value(field: str, text: str) -> object:
    if choices := _CHOICES.get(field):
        if text.lower() not in choices:
            raise ValueError(f"{field} is {format_value(text)}; use {' or '.join(choices)}")
        return choices[text.lower()]
    if field == _IDLE_TIMEOUT and text.lower() == ADAPTIVE:
        return ADAPTIVE
    is_integer = field not in (_STARTUP, "pricePerHour")
    minimum, maximum = -_MAX_NUMBER * (field == "priority"), MAX_STARTUP_SECONDS if field == _STARTUP else _MAX_NUMBER
    try:
        value = int(text) if is_integer else float(text)
    except ValueError:
        value = math.nan
    if not minimum <= value <= maximum:
        noun, alternative = "an integer" if is_integer else "a number", f", or {ADAPTIVE}" * (field == _IDLE_TIMEOUT)
        raise ValueError(f"{field} is {format_value(text)}; use {noun} from {minimum:,} to {maximum:,}{alternative}")
    return int(value) if value == int(value) else value


def build_variants(
    cluster: RayCluster,
    policies: Sequence[RayPolicy],
    workload: Workload,
    settings: Sequence[Sequence[Setting]],
    policy_files: Mapping[str, Sequence[RayPolicy]],
) -> list[Variant]:
    """Combine each of `policy_files` with one value from each of `settings`. Raises ReplayInputError."""
    if (count := math.prod(map(len, settings)) * max(len(policy_files), 1)) > MAX_VARIANTS:
        raise ReplayInputError(f"--set and --policy make {count:,} variants, above the limit of {MAX_VARIANTS}")
    keys = [values[0].key for values in settings]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ReplayInputError(f"--set has {repeated[0]} twice; list its values in one option, separated by commas")
    return [
        _build_variant(cluster, _merge_policies(cluster, policies, overrides), workload, combination, file_name)
        for file_name, overrides in policy_files.items() or [("", ())]
        for combination in itertools.product(*settings)
    ]


def _merge_policies(cluster: RayCluster, policies: Sequence[RayPolicy], overrides: Sequence[RayPolicy]) -> Manifest:
    """Return the effective policy's spec. `overrides` apply whatever their selectors, and outrank `policies`."""
    replaced_names = {policy.metadata.name for policy in overrides}
    merged = [policy for policy in policies if policy.metadata.name not in replaced_names]
    for policy in overrides:
        spec = replace(policy.spec, selector=LabelSelector(), precedence=policy.spec.precedence + 2**65)
        merged.append(replace(policy, spec=spec))
    spec = replace(get_effective_policy(cluster.metadata.labels, merged).spec, selector=LabelSelector(), precedence=0)
    return msgspec.json.decode(msgspec.json.encode(spec), type=dict[str, Any])


def _build_variant(
    cluster: RayCluster, policy_spec: Manifest, workload: Workload, settings: Sequence[Setting], policy_file: str
) -> Variant:
    spec: Manifest = msgspec.json.decode(msgspec.json.encode(cluster.spec))
    for field in ("suspend", "idleSuspend", "managedBy"):
        spec.pop(field, None)
    policy_spec = copy.deepcopy(policy_spec)
    for setting in sorted(settings, key=lambda setting: bool(setting.group)):
        workload = _apply_setting(setting, spec, policy_spec, workload)
    values = ({"policy": policy_file} if policy_file else {}) | {setting.key: setting.value for setting in settings}
    labels = (f"{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in values.items())
    name = " ".join(labels) or "as configured"
    # The operator's own annotations describe the running cluster's past.
    annotations = {key: value for key, value in cluster.metadata.annotations.items() if key.startswith("ray.io/")}
    metadata = {"name": cluster.metadata.name, "labels": cluster.metadata.labels, "annotations": annotations}
    manifest = {"apiVersion": kinds.RAY_CLUSTER.api_version, "kind": "RayCluster", "metadata": metadata, "spec": spec}
    policy = RayPolicy(metadata=ObjectMeta(name="variant"), spec=msgspec.convert(policy_spec, RayPolicySpec))
    _validate_variant(name, manifest, policy)
    return Variant(name, values, manifest, policy, workload)


def _apply_setting(setting: Setting, spec: Manifest, policy_spec: Manifest, workload: Workload) -> Workload:
    """Edit `spec` or `policy_spec`, and return `workload`, which holds the start-up times."""
    _, field, value = setting
    all_groups = spec.get("workerGroupSpecs", [])
    groups = [group for group in all_groups if setting.group in ("", group["groupName"])]
    if setting.group and not groups:
        names = format_list([group["groupName"] for group in all_groups], 10) or "none"
        raise ReplayInputError(f"--set names the group {format_value(setting.group)}; the cluster's groups are {names}")
    if field == _STARTUP:
        startup_seconds = {**workload.group_startup_seconds, **{group["groupName"]: value for group in groups}}
        return replace(workload, group_startup_seconds=startup_seconds)
    if field == _AUTOSCALING:
        spec[field] = value
    elif field in _CHOICES:
        spec.setdefault("autoscalerOptions", {})[field] = value
    elif field in _POLICY_FIELDS:
        group_policies = {group["name"]: group for group in policy_spec.get("groups", ())}
        for group in groups:
            group_policies.setdefault(group["groupName"], {"name": group["groupName"]})[field] = value
        policy_spec["groups"] = list(group_policies.values())
    elif value == ADAPTIVE:
        # The policy applies to every group without an explicit timeout, so the other groups' become explicit.
        scale_down = policy_spec.setdefault("scaleDown", {})
        default = None if scale_down.get("idleTimeout") == "Adaptive" else DEFAULT_IDLE_TIMEOUT_SECONDS
        inherited = spec.get("autoscalerOptions", {}).pop(field, default)
        for group in all_groups:
            group[field] = None if group in groups else group.get(field, inherited)
        scale_down["idleTimeout"] = "Adaptive"
    else:
        for group in groups:
            group[field] = value
    return workload


def _validate_variant(name: str, manifest: Manifest, policy: RayPolicy) -> None:
    cluster, errors = validate_manifest(manifest, ValidationContext(gates_known=False))
    if blocking := [error for error in errors if error.is_blocking(running=True)]:
        raise ReplayInputError(f"The cluster is invalid ({name}): {blocking[0]}")
    assert isinstance(cluster, RayCluster)
    if (pod_count := sum(map(count_desired_pods, cluster.spec.worker_group_specs))) > MAX_WORKERS:
        raise ReplayInputError(f"The cluster starts with {pod_count:,} workers, above the limit of {MAX_WORKERS:,}")
    request = get_sidecar_request(Settings(), get_effective_policy({}, [policy]), None)
    if reason := get_sidecar_reason(cluster.spec, request):
        raise ReplayInputError(f"Only the built-in autoscaler can be replayed. Ray's sidecar runs because {reason}")
