"""Requests and free capacity encoded as integers, and first-fit packing on that encoding.

Each resource of a host is a bit field of one integer, below a guard bit. Subtracting more than a field holds clears its
guard bit, so testing whether a request fits takes one subtraction for any number of resources.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rayward.core.packing.feasibility import IMPLICIT_PREFIX, PRECISION
from rayward.core.packing.selector_index import SelectorIndex
from rayward.core.ray.state import RayLabelSelector, Resources, ResourceShape

_MAX_AMOUNT = 2.0**62
_PREFILTER_MIN_BINS = 16


class BitField(NamedTuple):
    shift: int
    mask: int
    max_value: int
    """The total demand for the resource. Capacity above it cannot affect the result, and is clamped."""

    def read(self, packed: int) -> int:
        return packed >> self.shift & self.mask


@dataclass(eq=False, slots=True)
class RequestClass:
    """Requests with an identical shape."""

    shape: ResourceShape
    requirement: int
    parts: tuple[tuple[int, int, int], ...]
    """The shift, mask and amount of each resource in `requirement`."""
    gpu_fraction: int
    """The requested fraction of one GPU, which `requirement` does not include."""
    selectors: int
    """The bit mask of the label selector and its fallbacks."""


type PendingCounts = dict[RequestClass, int]
"""Positive request counts, in packing order."""
type BinContents = list[tuple[RequestClass, int]]


class Bin(NamedTuple):
    """The free capacity of one host, or of each of `copies` identical new hosts."""

    free: int
    """The encoded free resources. The GPU field counts only completely unused devices."""
    devices: tuple[int, ...]
    """The free fraction of each partly used GPU."""
    admits: int
    """The bit mask of the selectors that the host's labels match."""
    copies: int = 1
    host: str = ""
    """The host's name, or an empty string if it has not been launched."""
    group: str = ""


def _to_units(name: str, amount: float) -> int:
    if not amount > 0:
        return 0
    amount = min(amount, _MAX_AMOUNT)
    if name == "GPU":
        return math.ceil(amount - 0.5 / PRECISION)
    return math.ceil(amount) if name == "memory" else round(amount * PRECISION)


def _get_gpu_fraction(shape: ResourceShape) -> int:
    share = next((round(amount * PRECISION) for name, amount in shape.resources if name == "GPU" and 0 < amount < 1), 0)
    return share % PRECISION


class ResourceEncoding:
    """The encoding for one demand. It covers only the resources and selectors that the demand names."""

    def __init__(
        self, demand: Iterable[tuple[ResourceShape, int]], quotas: Mapping[str, int], *, gpu_bundles: bool
    ) -> None:
        """Build the bit fields for `demand` and `quotas`, which are synthetic resources with their amount per host."""
        totals: dict[str, int] = {}
        selectors: list[RayLabelSelector] = []
        shares = set()
        for shape, count in demand:
            for name, amount in shape.resources:
                totals[name] = totals.get(name, 0) + _to_units(name, amount) * count
            selectors += shape.selectors
            shares.add(_get_gpu_fraction(shape))
        self._shares = sorted(shares - {0}, reverse=True)
        self._gpu_bundles = gpu_bundles
        self._selectors = SelectorIndex(selectors)

        self.guards = 0
        self.fields = {name: self._add_field(max_count) for name, max_count in sorted(totals.items())}
        self.quotas = {name: self._add_field(max_count) for name, max_count in quotas.items()}
        self.gpu = self.fields.get("GPU", BitField(0, 0, 0))
        self._empty = self.guards | sum(field.max_value << field.shift for field in self.quotas.values())
        self._implicit = {name: 1.0 for name in self.fields if name.startswith(IMPLICIT_PREFIX)}
        self._non_gpu_fields = {
            name: (field.shift, field.max_value, 1 if name == "memory" else PRECISION)
            for name, field in self.fields.items()
            if name != "GPU"
        }

    def _add_field(self, max_count: int) -> BitField:
        shift, width = self.guards.bit_length(), max_count.bit_length()
        self.guards |= 1 << shift + width
        return BitField(shift, (1 << width) - 1, max_count)

    def encode_request(self, shape: ResourceShape, quota: tuple[str, int] | None = None) -> RequestClass:
        share = _get_gpu_fraction(shape)
        amounts = [
            (self.fields[name], _to_units(name, amount))
            for name, amount in shape.resources
            if not share or name != "GPU"
        ]
        if quota:
            amounts.append((self.quotas[quota[0]], quota[1]))
        parts = tuple((field.shift, field.mask, amount) for field, amount in amounts if amount)
        requirement = sum(amount << shift for shift, _, amount in parts)
        return RequestClass(shape, requirement, parts, share, self._selectors.encode_selectors(shape.selectors))

    def encode_bin(self, total: Resources, free: Resources, labels: Mapping[str, str], host: str, group: str) -> Bin:
        if self._implicit:
            free = {**{name: 1.0 for name in self._implicit if name not in total}, **free}
        packed = self._empty
        for name in (
            self._non_gpu_fields if len(self._non_gpu_fields) < len(free) else self._non_gpu_fields.keys() & free.keys()
        ):
            if (amount := free.get(name, 0)) > 0:
                shift, max_count, scale = self._non_gpu_fields[name]
                amount = amount * scale + 0.5
                packed |= (max_count if amount > max_count else int(amount)) << shift
        devices: tuple[int, ...] = ()
        if self.gpu.max_value and free.get("GPU", 0) > 0:
            full_devices, devices = self._split_gpus(max(free["GPU"], total.get("GPU", 0)), free["GPU"])
            packed |= min(full_devices, self.gpu.max_value) << self.gpu.shift
        return Bin(packed, devices, self._selectors.match_labels(labels), 1, host, group)

    def _split_gpus(self, total: float, free: float) -> tuple[int, tuple[int, ...]]:
        """Estimate the unused GPU count and the free fraction of each other GPU. Ray reports only their sum, `free`.

        Ray assigns a task to a node by that sum. If the free fractions are on several GPUs, the task waits there even
        when another node is free, so a new GPU pod would stay idle. A placement group does use a new node, and would
        wait indefinitely for capacity that does not exist, so for bundles the estimate is pessimistic.
        """
        if not self._gpu_bundles:
            full_devices, remainder = divmod(round(min(free, _MAX_AMOUNT) * PRECISION), PRECISION)
            return full_devices, (remainder,) if remainder else ()
        count = int(min(total, _MAX_AMOUNT))
        used = round(min(total - free, _MAX_AMOUNT) * PRECISION) if total > free else 0
        for share in self._shares:
            if used % share == 0:
                filled = PRECISION - PRECISION % share
                full, remainder = divmod(used, filled)
                if full + bool(remainder) <= count:
                    return count - full - bool(remainder), (PRECISION - remainder,) if remainder else ()
        if used % PRECISION == 0:
            return max(count - used // PRECISION, 0), ()
        return 0, (PRECISION - used // count,) * min(count, self.gpu.max_value) if count else ()

    def contains_capacity(self, outer: Bin, inner: Bin) -> bool:
        """Return whether every request that fits in `inner` also fits in `outer`."""
        guards = self.guards
        return (outer.free - (inner.free ^ guards)) & guards == guards and not inner.admits & ~outer.admits

    def count_fitting(self, target: Bin, request_class: RequestClass, max_count: int = 1) -> int:
        """Count the requests of `request_class` that fit in `target`, up to `max_count`."""
        guards = self.guards
        if (target.free - request_class.requirement) & guards != guards or not target.admits & request_class.selectors:
            return 0
        for shift, mask, amount in request_class.parts:
            max_count = min(max_count, (target.free >> shift & mask) // amount)
        if request_class.gpu_fraction:
            return min(max_count, self._count_gpu_slots(target.free, target.devices, request_class.gpu_fraction))
        return max_count

    def list_infeasible(self, request_classes: Iterable[RequestClass], bins: Iterable[Bin]) -> list[RequestClass]:
        """List the `request_classes` that fit in none of `bins`."""
        remaining = list(request_classes)
        for target in {candidate[:3]: candidate for candidate in bins}.values():
            remaining = [
                request_class
                for request_class in remaining
                if not (target.admits & request_class.selectors and self.count_fitting(target, request_class))
            ]
        return remaining

    def fill_bin(self, target: Bin, pending: PendingCounts) -> tuple[int, tuple[int, ...], BinContents]:
        """Fill one host from `pending`, in order. Return its new `free` and `devices`, and the packed requests."""
        free, devices, admits, guards = target.free, target.devices, target.admits, self.guards
        contents = []
        for request_class in pending:
            if not admits & request_class.selectors or (free - request_class.requirement) & guards != guards:
                continue
            count = pending[request_class]
            for shift, mask, amount in request_class.parts:
                if (fitting := (free >> shift & mask) // amount) < count:
                    count = fitting
            if request_class.gpu_fraction:
                if not (count := min(count, self._count_gpu_slots(free, devices, request_class.gpu_fraction))):
                    continue
                opened, devices = _allocate_gpu_fractions(devices, request_class.gpu_fraction, count)
                free -= opened << self.gpu.shift
            free -= request_class.requirement * count
            contents.append((request_class, count))
        return free, devices, contents

    def _count_gpu_slots(self, free: int, devices: tuple[int, ...], share: int) -> int:
        slots = self.gpu.read(free) * (PRECISION // share)
        return slots + sum(remaining // share for remaining in devices) if devices else slots

    def pack_bins(self, bins: Sequence[Bin], pending: PendingCounts) -> tuple[list[Bin], list[tuple[Bin, BinContents]]]:
        """Move requests from `pending` into `bins`, in order. Return all bins, and the contents of those used."""
        updated_bins, used, guards = [], [], self.guards
        min_requirement = _compute_min_requirement(pending) if len(bins) > _PREFILTER_MIN_BINS else 0
        for target in bins:
            if not pending or (target.free - min_requirement) & guards != guards:
                updated_bins.append(target)
                continue
            copies = target.copies
            while pending and copies:
                free, devices, contents = self.fill_bin(target, pending)
                if not contents:
                    break
                repeat_count = 1 if copies == 1 else min(copies, count_repeats(contents, pending))
                subtract_contents(pending, contents, repeat_count)
                copies -= repeat_count
                filled = Bin(free, devices, target.admits, repeat_count, target.host, target.group)
                updated_bins.append(filled)
                used.append((filled, contents))
            if copies:
                updated_bins.append(target if copies == target.copies else target._replace(copies=copies))
        return updated_bins, used


def _compute_min_requirement(pending: PendingCounts) -> int:
    """Compute the per-resource minimum over `pending`. Most hosts of a busy cluster lack it, and can be skipped."""
    parts = next(iter(pending)).parts if pending else ()
    return sum(
        min([request_class.requirement >> shift & mask for request_class in pending]) << shift
        for shift, mask, _ in parts
    )


def count_repeats(contents: BinContents, pending: PendingCounts) -> int:
    return min([pending[request_class] // count for request_class, count in contents])


def subtract_contents(pending: PendingCounts, contents: BinContents, repeat_count: int = 1) -> None:
    for request_class, count in contents:
        if remaining := pending[request_class] - count * repeat_count:
            pending[request_class] = remaining
        else:
            del pending[request_class]


def _allocate_gpu_fractions(devices: tuple[int, ...], share: int, count: int) -> tuple[int, tuple[int, ...]]:
    """Allocate `count` fractions of size `share` as Ray does: from the fullest GPU on which they fit.

    Return the number of previously unused GPUs that were allocated, and the new free fractions.
    """
    remainders = []
    for remaining in sorted(devices):
        allocated_count = min(count, remaining // share)
        count -= allocated_count
        remainders.append(remaining - allocated_count * share)
    full, last = divmod(count, PRECISION // share)
    if PRECISION % share:
        remainders += [PRECISION % share] * min(full, 1024)
    if last:
        remainders.append(PRECISION - last * share)
    return full + bool(last), tuple(filter(None, remainders))
