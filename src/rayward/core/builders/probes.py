"""Probes that detect within a second that Ray has started, and then have KubeRay's failure thresholds.

A worker's probe queries the GCS, so thousands of them must not run every second indefinitely. Only the startup probe
has the short period: when it succeeds, the kubelet immediately runs the readiness probe, which has the long period.
"""

from typing import NamedTuple

from rayward.api.cluster import GroupSpec, RayCluster, WorkerGroupSpec
from rayward.api.meta import Manifest
from rayward.api.ray_version import get_ray_version
from rayward.api.serve_config import get_serve_port
from rayward.core.builders.metadata import has_worker_proxies
from rayward.core.builders.ports import get_port
from rayward.core.builders.start_command import has_custom_start_command
from rayward.sdk.ports import AGENT, DASHBOARD

_UNIFIED_HEALTH_CHECK = (2, 53)
_SECONDS_UNTIL_UNREADY = 50
_SECONDS_UNTIL_RESTART = 600
_LIVENESS_DELAY_SECONDS = 30
_SLOW_PERIOD_SECONDS = 5


class _HttpCheck(NamedTuple):
    port: int
    path: str
    uses_localhost: bool = False
    """True for the dashboard, which listens on one IP family. The pod's IP may be of the other."""


def add_probes(cluster: RayCluster, group: GroupSpec, ray: Manifest) -> None:
    """Add to the container `ray` the probes that the user has not defined."""
    is_worker = isinstance(group, WorkerGroupSpec)
    timeout = 2 if is_worker else 5
    health_checks = _list_health_checks(cluster, group)
    probes = {
        "livenessProbe": _build_probe(
            health_checks, timeout, _SLOW_PERIOD_SECONDS, _SECONDS_UNTIL_RESTART, delay=_LIVENESS_DELAY_SECONDS
        ),
        "readinessProbe": _build_probe(health_checks, timeout, 1, _SECONDS_UNTIL_UNREADY),
    }
    if is_worker and has_worker_proxies(cluster):
        # Serve's proxy exits with its raylet, so one check covers both. A draining proxy must leave the Service soon.
        probes["readinessProbe"] = _build_probe([_HttpCheck(get_serve_port(group), "/-/healthz")], timeout, 1, 2)
    elif not any(ray.get(name) for name in (*probes, "startupProbe")):
        # A startup probe would delay user-defined probes and override their failure thresholds.
        startup_checks = (
            health_checks
            if is_worker or len(health_checks) > 1
            else _list_reachable_dashboard_checks(cluster) or health_checks
        )
        probes["startupProbe"] = _build_probe(
            startup_checks, timeout, 1, _LIVENESS_DELAY_SECONDS + _SECONDS_UNTIL_RESTART
        )
        if startup_checks == health_checks:
            probes["readinessProbe"] = _build_probe(
                health_checks, timeout, _SLOW_PERIOD_SECONDS, _SECONDS_UNTIL_UNREADY
            )
    ray.update({name: probe for name, probe in probes.items() if not ray.get(name)})


def _list_health_checks(cluster: RayCluster, group: GroupSpec) -> list[_HttpCheck]:
    """List the checks of the raylet and of a head's GCS. An unknown Ray version gets the older paths."""
    agent_port = get_port(group, AGENT)
    if (get_ray_version(cluster.spec) or (0, 0)) >= _UNIFIED_HEALTH_CHECK:
        return [_HttpCheck(agent_port, "/api/healthz")]
    raylet = _HttpCheck(agent_port, "/api/local_raylet_healthz")
    return [raylet] if isinstance(group, WorkerGroupSpec) else [raylet, *_list_dashboard_checks(group)]


def _list_dashboard_checks(head: GroupSpec) -> list[_HttpCheck]:
    if head.ray_start_params.get("include-dashboard", "").lower() == "false":
        return []
    return [_HttpCheck(get_port(head, DASHBOARD), "/api/gcs_healthz", uses_localhost=True)]


def _list_reachable_dashboard_checks(cluster: RayCluster) -> list[_HttpCheck]:
    head = cluster.spec.head_group_spec
    listens_on_all_interfaces = head.ray_start_params.get("dashboard-host", "::") in ("0.0.0.0", "::")
    return (
        _list_dashboard_checks(head)
        if listens_on_all_interfaces and not has_custom_start_command(cluster, head)
        else []
    )


def _build_probe(
    checks: list[_HttpCheck], timeout: int, period: int, failure_window_seconds: int, delay: int = 0
) -> Manifest:
    timing = {"timeoutSeconds": timeout, "periodSeconds": period, "failureThreshold": failure_window_seconds // period}
    if delay:
        timing["initialDelaySeconds"] = delay
    if len(checks) == 1 and not checks[0].uses_localhost:
        return {"httpGet": {"port": checks[0].port, "path": checks[0].path}, **timing}
    return {"exec": {"command": ["bash", "-c", " && ".join(map(_format_bash_request, checks))]}, **timing}


def _format_bash_request(check: _HttpCheck) -> str:
    """Format `check` for bash, since many images lack wget. Older dashboards reject a request without User-Agent."""
    request = rf"GET {check.path} HTTP/1.0\r\nHost: localhost\r\nUser-Agent: kube-probe\r\n\r\n"
    return (
        f"exec 3<>/dev/tcp/localhost/{check.port} && printf '{request}' >&3"
        f' && read -r -u 3 _ status _ && echo "{check.path}: $status" && [ "$status" = 200 ]'
    )
