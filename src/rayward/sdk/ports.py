"""Ray's ports, for the client and the operator."""

from typing import NamedTuple


class RayPort(NamedTuple):
    flag: str
    """Its name in `rayStartParams`."""
    names: tuple[str, ...]
    """The names of a container port that declares it."""
    default: int


GCS = RayPort("port", ("gcs-server", "gcs"), 6379)
DASHBOARD = RayPort("dashboard-port", ("dashboard",), 8265)
CLIENT = RayPort("ray-client-server-port", ("client",), 10001)
METRICS = RayPort("metrics-export-port", ("metrics",), 8080)
AGENT = RayPort("dashboard-agent-listen-port", ("dashboard-agent",), 52365)
