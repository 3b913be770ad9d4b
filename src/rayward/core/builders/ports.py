"""A group's ports: the one source for `ray start`, containers, probes, Services and the operator's connections."""

from rayward.api.cluster import GroupSpec, RayClusterSpec, WorkerGroupSpec
from rayward.api.meta import Manifest
from rayward.api.pod import Pod
from rayward.api.serve_config import get_serve_port
from rayward.core.builders.resources import parse_numeric_param
from rayward.sdk.ports import AGENT, CLIENT, DASHBOARD, GCS, METRICS, RayPort

_NODE_PORTS = (METRICS, AGENT)
_HEAD_PORTS = (GCS, DASHBOARD, CLIENT)


def get_port(group: GroupSpec, ray_port: RayPort) -> int:
    """Return the start parameter, else the named container port, else the default."""
    if number := _find_port_param(group, ray_port):
        return number
    for port in group.ray_container.get("ports") or ():
        number = port.get("containerPort") or 0
        if port.get("name") in ray_port.names and 0 < number < 2**16 and not _is_sidecar_port(group, number):
            return number
    return ray_port.default


def get_gcs_port(spec: RayClusterSpec, head: Pod | None = None) -> int:
    """Return the GCS port, preferring that of the running `head`, because `spec` may have changed."""
    running_port = head.head.env.get("RAY_PORT", {}).get("value", "") if head and head.head else ""
    if running_port.isdecimal() and "RAY_PORT" not in spec.head_group_spec.ray_env:
        return int(running_port)
    return get_port(spec.head_group_spec, GCS)


def get_dashboard_port(spec: RayClusterSpec) -> int:
    return get_port(spec.head_group_spec, DASHBOARD)


def build_port_flags(group: GroupSpec) -> dict[str, str]:
    """Build the port flags of `ray start`. Ray picks a random metrics port unless it is passed one."""
    numbers = {ray_port: get_port(group, ray_port) for ray_port in _list_ray_ports(group)}
    return {
        ray_port.flag: str(number)
        for ray_port, number in numbers.items()
        if ray_port in _NODE_PORTS or number != ray_port.default
    }


def build_container_ports(group: GroupSpec) -> list[Manifest]:
    """Build the Ray container's ports: the declared ones, corrected to the start parameters, and one for metrics."""
    ports = [_resolve_port(group, port) for port in group.ray_container.get("ports") or ()]
    number = get_port(group, METRICS)
    is_number_unknown = METRICS.flag in group.ray_start_params and not _find_port_param(group, METRICS)
    is_number_declared = any(port.get("containerPort") == number for port in ports)
    # Under `hostNetwork`, each container port reserves that port on the node, and may be declared only once.
    is_conflict = group.pod_spec.get("hostNetwork") and (is_number_unknown or is_number_declared)
    if is_conflict or any(port.get("name") == "metrics" for port in ports):
        return ports
    return [*ports, {"name": "metrics", "containerPort": number}]


def get_head_ports(spec: RayClusterSpec) -> dict[str, int]:
    """Return the head container's ports by name, or Ray's ports if it declares none."""
    head = spec.head_group_spec
    declared = [_resolve_port(head, port) for port in head.ray_container.get("ports") or ()]
    ports = {port.get("name") or f"{port.get('containerPort')}-port": port["containerPort"] for port in declared}
    ports = ports or {"serve": get_serve_port(head), **{port.names[0]: get_port(head, port) for port in _HEAD_PORTS}}
    if (metrics_port := get_port(head, METRICS)) not in ports.values():
        ports.setdefault("metrics", metrics_port)
    return dict(sorted(ports.items()))


def _list_ray_ports(group: GroupSpec) -> tuple[RayPort, ...]:
    return _NODE_PORTS if isinstance(group, WorkerGroupSpec) else (*_NODE_PORTS, *_HEAD_PORTS)


def _find_port_param(group: GroupSpec, ray_port: RayPort) -> int | None:
    number = int(parse_numeric_param(group, ray_port.flag) or 0)
    return number if 0 < number < 2**16 else None


def _resolve_port(group: GroupSpec, port: Manifest) -> Manifest:
    """Return the declared `port` with the number that a start parameter sets for its name."""
    declared_number = port.get("containerPort", 0)
    ray_port = next((ray_port for ray_port in _list_ray_ports(group) if port.get("name") in ray_port.names), None)
    number = (ray_port and _find_port_param(group, ray_port)) or declared_number
    # The declared port may be that of an authenticating proxy, which a Service must not bypass.
    may_be_proxy = _is_sidecar_port(group, declared_number) or (ray_port == DASHBOARD and _list_sidecars(group))
    is_taken = any(other.get("containerPort") == number for other in group.ray_container["ports"])
    if may_be_proxy or is_taken:
        number = declared_number
    host_port = {"hostPort": number} if port.get("hostPort") == declared_number else {}
    return port | {"containerPort": number} | host_port


def _list_sidecars(group: GroupSpec) -> list[Manifest]:
    native = [item for item in group.pod_spec.get("initContainers") or () if item.get("restartPolicy") == "Always"]
    return [*(group.pod_spec.get("containers") or ())[1:], *native]


def _is_sidecar_port(group: GroupSpec, number: int) -> bool:
    ports = (port for container in _list_sidecars(group) for port in container.get("ports") or ())
    return any(port.get("containerPort") == number for port in ports)
