"""The capacity that the work of a fallback replica needs in a preferred group, and the capacity that this has.

Ray reports what a node uses, but not which tasks use it. So the usage is divided into equal parts that fit one host.
"""

import math
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from rayward.core.packing.limits import ROUNDING_TOLERANCE
from rayward.core.ray.state import ACCELERATORS, Resources
from rayward.core.scaling.inputs import WorkerGroup
from rayward.core.scaling.replica import Replica, is_user_resource

# A replica with more parts than this is not replaced.
_MAX_PARTS = 1024

type Footprint = list[Resources]
"""The parts of a replica's usage, each of which fits one host of the preferred group."""


class _Host(NamedTuple):
    replica_name: str
    free: Resources


def list_footprint(replica: Replica, preferred: WorkerGroup) -> Footprint:
    """List what `replica` uses, or its processors if it uses nothing. Empty if `preferred` lacks such a resource."""
    capacity = preferred.template.resources
    parts: Footprint = []
    for node in replica.nodes:
        used = {
            name: amount
            for name, total in node.total.items()
            if (amount := total - node.available.get(name, 0)) > 0 and is_user_resource(name)
        }
        used = used or _get_processors(node.total, capacity)
        load = _compute_load(used, capacity)
        if load > _MAX_PARTS:
            return []
        part_count = max(math.ceil(load - ROUNDING_TOLERANCE), 1)
        parts += [{name: amount / part_count for name, amount in used.items()}] * part_count
    return parts


def is_preferred(preferred: WorkerGroup, fallback: WorkerGroup, replica: Replica) -> bool:
    """Return whether the work of `replica` fits `preferred`, and whether that still ranks before `fallback`."""
    if not list_footprint(replica, preferred):
        return False
    if (rank := _compare_ranks(preferred, fallback)) is not None:
        return rank
    capacity = preferred.template.resources
    load = _compute_load(_get_processors(fallback.template.resources, capacity), capacity)
    return preferred.price * (load or 1) < fallback.price * (1 - ROUNDING_TOLERANCE)


def is_worth_launching(preferred: WorkerGroup, fallback: WorkerGroup, replicas: Sequence[Replica]) -> bool:
    """Return false if only its price makes `preferred` the better group, and whole replicas of it would cost more."""
    if _compare_ranks(preferred, fallback):
        return True
    capacity = preferred.template.resources
    load = sum(_compute_load(part, capacity) for replica in replicas for part in list_footprint(replica, preferred))
    host_count = max(math.ceil(load / preferred.host_count - ROUNDING_TOLERANCE), 1) * preferred.host_count
    return preferred.price * host_count < fallback.price * fallback.host_count * len(replicas)


class ReplacementPool:
    """The unclaimed capacity of one preferred group during one decision."""

    def __init__(self, group: WorkerGroup, replicas: Sequence[Replica], reserved_names: Set[str]) -> None:
        """The replicas in `reserved_names` only take the work of a replica that is already draining."""
        self.group = group
        self.retained_names: set[str] = set()
        self.retains_starting = False
        """Whether the replacements that have not joined are retained, claimed or not, since usage fluctuates."""
        self.launch_count = 0
        self.launch_annotations: Mapping[str, str] = {}
        self.missing_count = 0
        """The replacements that the limits reject."""
        self._reserved_names = reserved_names
        self._joined_names = {replica.name for replica in replicas if replica.joined} - reserved_names
        self._hosts = [
            _Host(replica.name, node.available)
            for replica in sorted(replicas, key=lambda replica: (replica.busy, replica.name not in reserved_names))
            if replica.joined
            for node in replica.nodes
            if node.state != "DRAINING"
        ]
        self._hosts += (host for replica in replicas if not replica.joined for host in self._build_hosts(replica.name))

    @property
    def has_capacity(self) -> bool:
        return any(host.replica_name not in self._reserved_names for host in self._hosts)

    def claim_joined(self, footprint: Footprint) -> set[str]:
        return self.claim_among(footprint, self._joined_names)

    def claim_among(self, footprint: Footprint, names: Set[str]) -> set[str]:
        """Claim all of `footprint`, or nothing, on the replicas in `names`. Return the names of those that hold it."""
        hosts, used_names = list(self._hosts), set()
        for part in footprint:
            index = next(
                (i for i, host in enumerate(hosts) if host.replica_name in names and _fits_host(part, host)), None
            )
            if index is None:
                return set()
            hosts[index] = _subtract_part(hosts[index], part)
            used_names.add(hosts[index].replica_name)
        self._hosts = hosts
        return used_names

    def claim_any(self, footprint: Footprint, *, max_launch_count: int) -> bool:
        """Claim `footprint` on any replicas, raising `launch_count` up to `max_launch_count`. Claim all or nothing."""
        hosts, used_names, launch_count = list(self._hosts), set(), self.launch_count
        for part in footprint:
            usable = (i for i, host in enumerate(hosts) if host.replica_name not in self._reserved_names)
            index = next((i for i in usable if _fits_host(part, hosts[i])), len(hosts))
            if index == len(hosts):
                if launch_count >= max_launch_count:
                    return False
                launch_count += 1
                hosts += self._build_hosts("")
            hosts[index] = _subtract_part(hosts[index], part)
            used_names.add(hosts[index].replica_name)
        self._hosts, self.launch_count = hosts, launch_count
        self.retained_names |= used_names
        return True

    def _build_hosts(self, replica_name: str) -> list[_Host]:
        return [_Host(replica_name, self.group.template.resources)] * min(self.group.host_count, _MAX_PARTS)


def _compare_ranks(preferred: WorkerGroup, fallback: WorkerGroup) -> bool | None:
    """Return whether `preferred` ranks before `fallback` regardless of prices, or `None` if prices decide."""
    first, second = (
        (any(name in group.template.resources for name in ACCELERATORS), -group.spec.priority)
        for group in (preferred, fallback)
    )
    return None if first == second else first < second


def _get_processors(total: Resources, capacity: Resources) -> dict[str, float]:
    """Return the accelerators in `total` that `capacity` has too, or else the CPUs."""
    accelerators = {name: total[name] for name in ACCELERATORS if total.get(name) and capacity.get(name)}
    return accelerators or ({"CPU": total["CPU"]} if total.get("CPU") and capacity.get("CPU") else {})


def _compute_load(used: Resources, capacity: Resources) -> float:
    """Return how many hosts with `capacity` hold `used`, as a fraction."""
    return max(
        (amount / capacity[name] if capacity.get(name) else math.inf for name, amount in used.items()), default=0
    )


def _fits_host(part: Resources, host: _Host) -> bool:
    return all(amount * (1 - ROUNDING_TOLERANCE) <= host.free.get(name, 0) for name, amount in part.items())


def _subtract_part(host: _Host, part: Resources) -> _Host:
    return _Host(host.replica_name, {name: amount - part.get(name, 0) for name, amount in host.free.items()})
