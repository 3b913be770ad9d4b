"""The encoded form of one demand, the existing nodes and the node types."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rayward.core.packing.encoding import Bin, PendingCounts, RequestClass, ResourceEncoding
from rayward.core.packing.feasibility import count_host_shapes, is_cpu_request
from rayward.core.packing.launch_options import LaunchOption, Preference
from rayward.core.packing.types import ExistingNode, NodeType, UnmetRequest
from rayward.core.ray.state import GangRequest, ResourceShape

MAX_SHAPES = 2000
"""The maximum number of distinct task and actor shapes per decision, most numerous first. The others are deferred."""
MAX_GANG_SHAPES = 1000
"""The maximum number of bundle shapes per decision, summed over distinct placement groups in Ray's order."""

type AcceleratorUse = Literal["as-overflow", "if-only-fit", "never"]
"""When a request that needs no accelerator may launch one: once other groups are full, if none fits, or never."""


@dataclass(eq=False, slots=True)
class GangClass:
    """Identical placement groups.

    STRICT_SPREAD is encoded as a quota: n such groups may put n bundles on a host. By König's edge-colouring theorem,
    any packing within that quota can be partitioned so that no group has two bundles on one host.
    """

    representative: GangRequest
    count: int
    options: list[Counter[ResourceShape]]
    request_classes: dict[tuple[int, int], list[tuple[RequestClass, int]]] = field(default_factory=dict)

    @property
    def spread(self) -> bool:
        return self.representative.strategy == "STRICT_SPREAD"


class PackingModel:
    def __init__(
        self,
        shapes: Mapping[ResourceShape, int],
        gangs: Sequence[GangRequest],
        hosts: Sequence[ExistingNode],
        node_types: Sequence[NodeType],
        accelerator_use: AcceleratorUse = "as-overflow",
    ) -> None:
        self._accelerator_use = accelerator_use
        self.skipped: list[UnmetRequest] = []
        if len(shapes) > MAX_SHAPES:
            by_count = sorted(shapes.items(), key=lambda item: -item[1])
            shapes, remainder = dict(by_count[:MAX_SHAPES]), by_count[MAX_SHAPES:]
            self.skipped.append(
                UnmetRequest(request=remainder[0][0], count=sum(count for _, count in remainder), skipped=True)
            )
        self.hosts = hosts
        self.gangs, other_gangs = _classify_gangs(gangs, hosts) if gangs else ([], [])
        if other_gangs:
            self.skipped.append(UnmetRequest(request=other_gangs[0], count=len(other_gangs), skipped=True))
        bundles = [
            (shape, count * gang_class.count)
            for gang_class in self.gangs
            for option in gang_class.options
            for shape, count in option.items()
        ]
        # Each host has a quota of n * n, so exactly k bundles that require n * n // k fit, for any k up to n.
        quotas = {gang_class.representative.id: gang_class.count**2 for gang_class in self.gangs if gang_class.spread}
        gpu_bundles = any(name == "GPU" for shape, _ in bundles for name, _ in shape.resources)
        self.encoding = ResourceEncoding([*shapes.items(), *bundles], quotas, gpu_bundles=gpu_bundles)
        self.launch_options = [LaunchOption.from_node_type(node_type, self.encoding) for node_type in node_types]
        self.feasible_options: dict[RequestClass, dict[LaunchOption, Preference]] = {}
        """The launch options in which each request class fits."""
        self.excluded_options: dict[RequestClass, list[LaunchOption]] = {}
        """The launch options in which a request class fits, but which `accelerator_use` excludes."""
        self.owners: dict[RequestClass, GangClass] = {}
        self._sort_keys: dict[RequestClass, tuple[object, ...]] = {}
        self.tasks = self.sort_pending(
            {self._register_class(shape): count for shape, count in shapes.items() if count > 0}
        )

    def _register_class(self, shape: ResourceShape, quota: tuple[str, int] | None = None) -> RequestClass:
        encoding = self.encoding
        request_class = encoding.encode_request(shape, quota)
        feasible_options = self.feasible_options[request_class] = {
            candidate: candidate.compute_preference(request_class)
            for candidate in self.launch_options
            if candidate.count_fitting(encoding, request_class, 1)
        }
        if self._accelerator_use != "as-overflow" and (excluded := self._list_excluded(shape, feasible_options)):
            self.excluded_options[request_class] = excluded
            for launch_option in excluded:
                del feasible_options[launch_option]
        amounts = dict(shape.resources)
        size = amounts.get("CPU", 0) + amounts.get("memory", 0) / 2**32
        rules = [
            [(key, sorted(values), negated) for key, values, negated in candidate] for candidate in shape.selectors
        ]
        self._sort_keys[request_class] = (
            not quota,
            # Otherwise it could fill the hosts that were launched for other requests, which would then launch more.
            request_class in self.excluded_options,
            len(feasible_options),
            -amounts.get("GPU", 0),
            -size,
            shape.resources,
            rules,
        )
        return request_class

    def _list_excluded(self, shape: ResourceShape, options: Mapping[LaunchOption, Preference]) -> list[LaunchOption]:
        accelerator_options = [option for option, preference in options.items() if preference.wastes_accelerator]
        if self._accelerator_use == "never" and is_cpu_request(shape) and not shape.selectors:
            return accelerator_options
        selector_indexes = [preference.selector for preference in options.values() if not preference.wastes_accelerator]
        return [
            option
            for option in accelerator_options
            if any(index <= options[option].selector for index in selector_indexes)
        ]

    def sort_pending(self, pending: PendingCounts) -> PendingCounts:
        """Sort `pending` by fewest feasible groups, then by descending size, independently of the input order."""
        if len(pending) < 2:
            return pending
        return {
            request_class: pending[request_class] for request_class in sorted(pending, key=self._sort_keys.__getitem__)
        }

    def count_bundles(self, gangs: GangClass, option: int, count: int) -> PendingCounts:
        """Count the bundles, by request class, of `count` of `gangs` that use the bundle list at index `option`."""
        key = (option, count if gangs.spread else 0)
        if key not in gangs.request_classes:
            quota = (gangs.representative.id, gangs.count**2 // count) if gangs.spread else None
            gangs.request_classes[key] = [
                (self._register_class(shape, quota), bundle_count)
                for shape, bundle_count in gangs.options[option].items()
            ]
            self.owners.update((request_class, gangs) for request_class, _ in gangs.request_classes[key])
        return {request_class: bundle_count * count for request_class, bundle_count in gangs.request_classes[key]}

    def build_bins(self, *, use_total: bool) -> list[Bin]:
        """Encode each host's free resources, or its total resources if `use_total` is set."""
        encode = self.encoding.encode_bin
        bins = [
            encode(host.total, host.total if use_total else host.free, host.labels, host.name, host.group)
            for host in self.hosts
        ]
        if quotas := self.encoding.quotas:
            for index, host in enumerate(self.hosts):
                if used_quota := sum(
                    quotas[id_].max_value << quotas[id_].shift for id_ in host.placement_groups if id_ in quotas
                ):
                    bins[index] = bins[index]._replace(free=bins[index].free - used_quota)
        return bins


def _classify_gangs(
    gangs: Sequence[GangRequest], hosts: Sequence[ExistingNode]
) -> tuple[list[GangClass], list[GangRequest]]:
    """Group identical `gangs` into classes. Also return the gangs that exceed `MAX_GANG_SHAPES`."""
    partly_placed = {id_ for host in hosts for id_ in host.placement_groups}
    classes: dict[object, GangClass] = {}
    skipped = []
    shapes = 0
    for gang in gangs:
        distinct_id = gang.id if gang.strategy == "STRICT_SPREAD" and gang.id in partly_placed else ""
        key = (gang.strategy, gang.options, distinct_id)
        if existing := classes.get(key):
            existing.count += 1
        elif gang.options:
            options = [count_host_shapes(gang, bundles) for bundles in gang.options]
            if shapes + (added_shapes := sum(map(len, options))) <= MAX_GANG_SHAPES:
                shapes += added_shapes
                classes[key] = GangClass(gang, 1, options)
            else:
                skipped.append(gang)
    return list(classes.values()), skipped
