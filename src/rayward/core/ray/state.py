"""The state that a Ray head reports and the requests that it accepts, as plain values."""

import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

from rayward.api.pod import Pod
from rayward.core.plan import RayAction

OBJECT_STORE = "object_store_memory"
ACCELERATORS = ("GPU", "TPU", "neuron_cores", "NPU", "HPU", "MLU", "RBLN", "FURIOSA", "MBLT", "TTNPU")
"""The resources of the accelerators that Ray detects."""
ACCELERATOR_TYPE_PREFIX = "accelerator_type:"
PLACEMENT_GROUP_RESOURCE = re.compile(r"_group_(\d+_)?[0-9a-f]{36}$")

type Resources = Mapping[str, float]
"""Ray's resources by Ray's names: CPU, GPU, memory in bytes, and custom ones."""


class LabelConstraint(NamedTuple):
    key: str
    values: frozenset[str]
    negated: bool = False


type RayLabelSelector = tuple[LabelConstraint, ...]


class ResourceShape(NamedTuple):
    """The resources and label selectors that one task, actor or bundle requests."""

    resources: tuple[tuple[str, float], ...]
    """Pairs of resource name and amount, sorted by name."""
    selectors: tuple[RayLabelSelector, ...] = ()
    """The preferred selector, then its fallbacks. An empty tuple matches any node."""

    def with_constraints(self, rules: RayLabelSelector) -> ResourceShape:
        """Return the shape with `rules` added to each of its selectors."""
        return self._replace(selectors=tuple((*selector, *rules) for selector in self.selectors or [()]))


class GangRequest(Struct, frozen=True, kw_only=True):
    """A pending placement group. Its bundles are placed atomically."""

    id: str
    strategy: Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]
    options: tuple[tuple[ResourceShape, ...], ...]
    """The preferred bundles, then their fallbacks."""
    topology_label: str = ""
    """The label of which the nodes of all bundles must have the same value, if any."""


class ResourceDemand(Struct, frozen=True, kw_only=True):
    shapes: Mapping[ResourceShape, int] = {}
    """Counts of pending tasks and actors, excluding those in a placement group."""
    gangs: tuple[GangRequest, ...] = ()
    requested: Mapping[ResourceShape, int] = {}
    """Counts from `request_resources`, which are compared with total capacity regardless of usage."""
    gang_tasks: Mapping[str, frozenset[ResourceShape]] = {}
    """By the ID of a placement group that was never placed, the shapes of the tasks and actors that wait for it."""

    @property
    def pending_count(self) -> int:
        return sum(self.shapes.values()) + len(self.gangs)

    def iterate_shapes(self) -> Iterator[ResourceShape]:
        yield from self.shapes
        yield from self.requested
        yield from (bundle for gang in self.gangs for option in gang.options for bundle in option)

    def __bool__(self) -> bool:
        return bool(self.shapes or self.gangs or self.requested)


class RayNode(Struct, frozen=True, kw_only=True):
    id: bytes
    pod: str
    ip: str
    state: Literal["RUNNING", "IDLE", "DRAINING", "DEAD"]
    total: Resources = {}
    available: Resources = {}
    labels: Mapping[str, str] = {}
    placement_groups: frozenset[str] = frozenset()
    idle_seconds: float = 0.0


class ClusterResourceState(Struct, frozen=True, kw_only=True):
    nodes: Mapping[str, RayNode] = {}
    """Ray nodes by pod name. A pod's live node takes precedence over its dead ones."""
    demand: ResourceDemand = ResourceDemand()
    session: str = ""
    """Ray's session name, by which its Grafana dashboards filter."""


class DriverList(Struct, frozen=True, kw_only=True):
    """The live drivers, without Ray's internal ones."""

    ips: frozenset[str] = frozenset()
    last_ended_at: float = 0.0
    """The end time of the most recently finished driver, by the head's clock."""


class DriverlessWork(Struct, frozen=True, kw_only=True):
    """Whether a submitted job is pending or running, or a Serve application is deployed. Neither needs a driver."""

    exists: bool
    requested_at: float


class ActorCounts(Struct, frozen=True, kw_only=True):
    """The live actors of one node."""

    restartable: int = 0
    unrestartable: int = 0
    serve_replicas: int = 0
    """How many of them are Serve replicas."""
    serve_proxies: int = 0
    starting: int = 0
    """The actors that are being created or restarted on the node. The other counts exclude them."""

    @property
    def has_user_actors(self) -> bool:
        """Whether the node has an actor that Serve would not start elsewhere."""
        return self.starting + self.restartable + self.unrestartable > self.serve_replicas + self.serve_proxies


class AutoscalingState(Struct, frozen=True, kw_only=True):
    """The autoscaler state that `ray status` and the dashboard display."""

    starting: tuple[tuple[str, str, str, str], ...] = ()
    """Pod name, group name, IP address and the reason why the pod is pending."""
    launching: tuple[tuple[str, int], ...] = ()
    """Group name and the number of pods still to be created."""
    failed: tuple[tuple[str, str, float], ...] = ()
    """Group name, error message and timestamp. A timestamp of 0 stands for the time of each report."""
    infeasible: tuple[ResourceShape, ...] = ()
    """A Ray with early exit enabled fails every pending task and actor that has the resources of one of these."""
    infeasible_gangs: tuple[GangRequest, ...] = ()
    infeasible_requested: tuple[tuple[ResourceShape, int], ...] = ()


class DriverMessage(Struct, frozen=True, kw_only=True):
    """A line for the output of every driver: a decision that was executed, or a blocker that persists."""

    key: str
    """The identity for rate limiting. A blocker keeps its key when the counts or pod names in `text` change."""
    text: str
    decided_at: float | None = None
    """The time of a decision; None for a blocker."""


class ObservedRayState(Struct, frozen=True, kw_only=True):
    """The last observed state of one head. `state` and `drivers` are `None` unless the latest poll succeeded."""

    state: ClusterResourceState | None = None
    drivers: DriverList | None = None
    observed_at: float = 0.0
    """When the request for `state` was sent."""
    drivers_age_seconds: float = 0.0
    """The age of `drivers` at `observed_at`. A long driver list is fetched less often."""
    drivers_error: str = ""
    """The error from listing drivers while `state` is readable. `drivers` then holds the last fetched list."""
    actors: Mapping[bytes, ActorCounts] | None = None
    """Actor counts by node ID. Only fetched if `PollRequest.actors` is set."""
    driverless_work: DriverlessWork | None = None
    """Only fetched if `PollRequest.driverless_work` is set. None if the latest request for it failed."""
    joined_at: Mapping[str, float] = {}
    """By pod name, when its node was first observed. Only for nodes that joined while the head was polled."""
    error: str = ""
    """The error from the latest poll."""
    error_since: float = 0.0


class PollRequest(Struct, frozen=True, kw_only=True):
    """What to poll from a head, at which rate, and what to report to it."""

    poll_rate: Literal["scaling", "read-only", "background"]
    """`scaling` while autoscaling or draining, `read-only` under Ray's sidecar, `background` for fixed-size groups."""
    actors: bool = False
    driverless_work: bool = False
    report: AutoscalingState | None = None
    messages: tuple[DriverMessage, ...] = ()
    deletes_config: bool = False
    """Whether to delete the cluster config that earlier versions of Rayward stored in Ray."""
    backlog: frozenset[ResourceShape] = frozenset()
    """Shapes whose pending count cannot cause a launch or a cancellation."""


class DrainNode(RayAction, frozen=True, kw_only=True):
    """A drain request. Without `deadline`, Ray accepts it only for an idle node, which then stops immediately."""

    node: RayNode
    deadline: float | None = None
    unless_user_actors: bool = False
    """Whether the actors are listed once more, and the request is not sent if `ActorCounts.has_user_actors`."""


def is_first_host_resource(name: str) -> bool:
    """Return whether Ray registers resource `name` only on host 0 of a TPU slice."""
    return name.startswith("TPU-") and name.endswith("-head")


def find_ray_node(state: ClusterResourceState | None, pod: Pod) -> RayNode | None:
    """Return the live Ray node of `pod`. A node that was started without its pod's name is keyed by IP address."""
    node = state and (state.nodes.get(pod.name) or state.nodes.get(pod.ip))
    return node if node and node.state != "DEAD" else None


def is_node_idle(ray: ObservedRayState, node: RayNode) -> bool:
    """Return whether `node` has no task, actor, driver, placement group bundle or stored object."""
    # Ray reports a node that only hosts a driver as idle.
    return node.state == "IDLE" and not (has_driver(ray, node) or node.placement_groups or compute_object_bytes(node))


def has_driver(ray: ObservedRayState, node: RayNode) -> bool:
    """Return whether a driver runs on `node`, or might because the drivers are unknown."""
    return ray.drivers is None or node.ip in ray.drivers.ips


def compute_object_bytes(node: RayNode) -> int:
    return max(int(node.total.get(OBJECT_STORE, 0) - node.available.get(OBJECT_STORE, 0)), 0)
