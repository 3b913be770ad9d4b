"""The state that Ray Serve reports and the requests that it accepts, as plain values."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from rayward.api.meta import Manifest
from rayward.api.service import RayServiceStatus
from rayward.core.plan import Plan, RayAction

REPLICA_ACTOR_PREFIX = "SERVE_REPLICA::"


class ServeDeployment(Struct, frozen=True, kw_only=True):
    status: str = ""
    message: str = ""
    running: int = 0
    stopping: int = 0
    node_ips: frozenset[str] = frozenset()
    """The addresses of the nodes with a running replica."""
    uses_accelerators: bool = False
    """Whether a replica requests a resource other than CPUs and memory."""
    min_replicas: int = 0
    """`min_replicas`, or `num_replicas` where that is fixed; before `target_capacity` scales it."""
    autoscaling: Manifest | None = None
    """The effective `autoscaling_config`, whether it comes from the Serve config or from the code."""
    gang_size: int = 1


class ServeApplication(Struct, frozen=True, kw_only=True):
    status: str = ""
    message: str = ""
    deployed_at: float = 0.0
    """When Serve last accepted a config, by the head's clock."""
    config: Manifest = {}
    deployments: Mapping[str, ServeDeployment] = {}


class DrainJob(Struct, frozen=True, kw_only=True):
    id: str
    state: Literal["absent", "running", "done", "failed"]
    message: str = ""


class ServeState(Struct, frozen=True, kw_only=True):
    """The result of one poll of a head, started after the last mutating request to it."""

    applications: Mapping[str, ServeApplication] = {}
    target_capacity: float = 100
    drain_job: DrainJob | None = None
    error: str = ""
    """The error, if the poll failed."""


class ServePollRequest(Struct, frozen=True, kw_only=True):
    """What to poll from one cluster's head, and at which interval."""

    interval: float
    proxy_port: int = 0
    """The port on which to check the health of the head's proxy, or 0 for no check."""
    drain_job: str = ""


class ServicePlan(Plan[RayServiceStatus], frozen=True, kw_only=True):
    poll_requests: frozendict[str, ServePollRequest] = frozendict()
    """Poll requests by cluster name. The heads of other clusters are not polled."""


class ServeAction(RayAction, frozen=True, kw_only=True):
    cluster: str


class DeployApplications(ServeAction, frozen=True, kw_only=True):
    config: Manifest


class StartDrainJob(ServeAction, frozen=True, kw_only=True):
    """Submit a job that disables keep-alive, and succeeds when no request is in flight at or after `not_before`."""

    id: str
    not_before: float = 0.0
    move_timeout: int | None = None
    """If set, keep-alive is disabled only while the job runs, and it waits for requests at most this many seconds."""


def scale_replicas(replicas: int, capacity: float) -> int:
    """Scale `replicas` by `capacity` percent, with the rounding that Serve uses for `target_capacity`."""
    return max(1, int(replicas * capacity / 100 + 0.5)) if replicas and capacity else 0
