"""The planner's input and output types."""

from collections.abc import Mapping

from msgspec import Struct

from rayward.core.ray.state import ACCELERATORS, GangRequest, Resources, ResourceShape


class NodeType(Struct, frozen=True, kw_only=True):
    """A worker group whose replicas the planner can launch."""

    name: str
    resources: Resources
    """The resources of one host."""
    labels: Mapping[str, str] = frozendict()
    missing_labels: frozenset[str] = frozenset()
    """The labels that Ray usually adds, but that these hosts lack."""
    varying_labels: frozenset[str] = frozenset()
    """The labels whose value has differed between replicas."""
    undeclared_resources: frozenset[str] = frozenset()
    """The resources that the hosts may have, in an unknown amount."""
    hosts: int = 1
    """The number of hosts in one replica."""
    first_host_resources: Resources = frozendict()
    """The additional resources of host 0, such as `TPU-v4-16-head`."""
    price: float = 0.0
    """The hourly price of one replica."""
    priority: int = 0
    headroom: int = 2**31
    """The number of replicas that may still be launched."""
    usage: Mapping[str, float] = frozendict()
    """The amount that one replica counts against each of the cluster's limits."""

    @property
    def accelerators(self) -> frozenset[str]:
        """The accelerators that the hosts have or may have."""
        return frozenset(name for name in ACCELERATORS if self.resources.get(name) or name in self.undeclared_resources)


class ExistingNode(Struct, frozen=True, kw_only=True):
    """A live Ray node, or a pod that has not joined Ray yet."""

    name: str
    group: str
    replica: str
    """Shared by the hosts of one replica."""
    total: Resources
    free: Resources
    labels: Mapping[str, str] = frozendict()
    placement_groups: frozenset[str] = frozenset()
    starting: bool = False


class UnmetRequest(Struct, frozen=True, kw_only=True):
    """Demand that fits on neither the existing nodes nor the launched replicas."""

    request: ResourceShape | GangRequest
    """For identical placement groups, the first of them."""
    count: int
    requested: bool = False
    """Whether the demand comes from `request_resources`."""
    groups: tuple[str, ...] = ()
    """The groups that could run the request if they had headroom."""
    excluded_groups: tuple[str, ...] = ()
    """The groups with accelerators that fit the request, but that `request_resources` does not launch for it."""
    infeasible: bool = False
    """Whether the request fits no group, regardless of headroom, and no existing node's total resources."""
    blocking_limit: str = ""
    """The name of the limit that prevented a launch, if any."""
    needs_enlarged_pod: bool = False
    """Whether `groups` could run the request only in pods that are larger than their templates."""
    skipped: bool = False
    """Whether the requests exceed the limit on shapes. `request` is then the first of them, and they may differ."""


class PackingResult(Struct, frozen=True, kw_only=True):
    launch: frozendict[str, int] = frozendict()
    """The number of replicas to launch, by group."""
    served: frozendict[str, tuple[tuple[str, int], ...]] = frozendict()
    """For each launched group, the description and count of its most numerous requests."""
    needed: frozenset[str] = frozenset()
    """The hosts that pending demand or `request_resources` requires, and the other hosts of their replicas."""
    unmet: tuple[UnmetRequest, ...] = ()
