"""The Ray container's command."""

import re
import shlex

from rayward.api.cluster import GroupSpec, RayCluster, RayClusterSpec, WorkerGroupSpec
from rayward.api.meta import Manifest
from rayward.api.ray_version import is_head_version_at_least
from rayward.core.builders.containers import build_shell_command
from rayward.core.builders.context import BuildContext
from rayward.core.builders.fault_tolerance import build_redis_flags
from rayward.core.builders.metadata import get_template_metadata
from rayward.core.builders.ports import build_port_flags
from rayward.core.builders.resources import build_resource_flags
from rayward.core.builders.user_command import inline_start_command, parse_user_script, prepend_script
from rayward.core.settings import Settings

OVERWRITE = "ray.io/overwrite-container-cmd"
_IPV6_VERSION = (2, 51)

_FLAGS_WITH_A_BOOLEAN_VALUE = ("log-color", "include-dashboard", "include-log-monitor")


def build_ray_start_command(context: BuildContext, group: GroupSpec, gcs_address: str) -> str:
    params = build_port_flags(group)
    forced = {"block": "true", **build_resource_flags(group)}
    if group.labels:
        forced["labels"] = shlex.quote(",".join(f"{key}={value}" for key, value in sorted(group.labels.items())))
    if isinstance(group, WorkerGroupSpec):
        command, params["address"] = "ray start", gcs_address
    else:
        command, params["dashboard-host"] = (
            "ray start --head",
            "::" if uses_ipv6(context.settings, context.cluster.spec) else "0.0.0.0",
        )
        forced |= build_redis_flags(context.cluster)
        if context.autoscaler != "Off":
            forced["no-monitor"] = "true"
    flags = (_format_flag(name, value) for name, value in sorted((params | group.ray_start_params | forced).items()))
    return " ".join([command, *filter(None, flags)])


def uses_ipv6(settings: Settings, spec: RayClusterSpec) -> bool:
    """Return whether the dashboard binds `::`, which excludes IPv4. An older Ray works only on a pod's IPv4 address."""
    head = spec.head_group_spec
    if "dashboard-host" in head.ray_start_params:
        return "::" in head.ray_start_params["dashboard-host"]
    if "ray start" in (command := " ".join(_list_user_arguments(head))):
        return re.search(r"--dashboard-host\W+::", command) is not None
    return settings.ipv6 and is_head_version_at_least(spec, _IPV6_VERSION)


def set_command(context: BuildContext, group: GroupSpec, ray: Manifest, start_command: str) -> None:
    """Set the command of `ray` to the user's command followed by `start_command`, unless the former starts Ray."""
    if has_custom_start_command(context.cluster, group):
        for field in ray.keys() & {"command", "args"}:
            ray[field] = [inline_start_command(word, start_command) for word in ray[field] or ()]
        return
    script = parse_user_script(_list_user_arguments(group))
    ray["command"] = list(script.shell) or build_shell_command(context.settings)
    ray["args"] = [prepend_script(script, start_command), *script.parameters]


def has_custom_start_command(cluster: RayCluster, group: GroupSpec) -> bool:
    sources = (cluster.metadata.annotations, get_template_metadata(group, "annotations"))
    is_overwritten = any(annotations.get(OVERWRITE, "").lower() == "true" for annotations in sources)
    return is_overwritten or has_explicit_ray_start(group)


def has_explicit_ray_start(group: GroupSpec) -> bool:
    return "ray start" in " ".join(_list_user_arguments(group))


def _list_user_arguments(group: GroupSpec) -> list[str]:
    return [*(group.ray_container.get("command") or ()), *(group.ray_container.get("args") or ())]


def _format_flag(name: str, value: str) -> str:
    if name in _FLAGS_WITH_A_BOOLEAN_VALUE or value.lower() not in ("true", "false"):
        return f"--{name}={value}"
    return f"--{name}" if value.lower() == "true" else ""
