"""Choosing replicas without a solver: a greedy solution, then branch and bound for a fixed number of steps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rayward.core.packing.encoding import (
    Bin,
    BinContents,
    PendingCounts,
    RequestClass,
    ResourceEncoding,
    count_repeats,
    subtract_contents,
)
from rayward.core.packing.feasibility import PRECISION
from rayward.core.packing.launch_options import SPARE_DISCOUNT, Allocation, LaunchLimits, LaunchOption

UNSERVED_PENALTY = 1000.0
"""The cost of leaving a request unplaced, as a multiple of the cost of serving it."""
_BACKTRACK_REPLICAS = 3
"""The last replicas of a repeated allocation are added individually, so that backtracking can replace them."""


class PartialSolution(NamedTuple):
    """The allocations so far, and the remaining requests and limits."""

    pending: PendingCounts
    launch_limits: LaunchLimits
    cost: float = 0.0
    allocations: tuple[Allocation, ...] = ()

    def with_allocation(self, allocation: Allocation) -> PartialSolution:
        launch_option, repeat_count, contents, _ = allocation
        pending = dict(self.pending)
        subtract_contents(pending, contents, repeat_count)
        cost = self.cost + launch_option.cost * repeat_count
        return PartialSolution(
            pending,
            self.launch_limits.subtract_launches(launch_option, repeat_count),
            cost,
            (*self.allocations, allocation),
        )


class Subproblem:
    """Launch options that differ only in cost, and the request classes for which each is eligible."""

    def __init__(
        self,
        encoding: ResourceEncoding,
        eligible_classes: Mapping[LaunchOption, Sequence[RequestClass]],
        pending: PendingCounts,
    ) -> None:
        self.encoding = encoding
        self.eligible_classes = eligible_classes
        self._excluded = {
            launch_option: [
                request_class
                for request_class in pending.keys() - request_classes
                if launch_option.count_fitting(encoding, request_class, 1)
            ]
            for launch_option, request_classes in eligible_classes.items()
        }
        prices: dict[RequestClass, list[tuple[bool, float]]] = {request_class: [] for request_class in pending}
        for launch_option, request_classes in eligible_classes.items():
            for request_class in request_classes:
                prices[request_class].append(
                    (
                        launch_option.spare,
                        launch_option.cost
                        / launch_option.count_fitting(encoding, request_class, pending[request_class]),
                    )
                )
        lowest = {request_class: min(entry) for request_class, entry in prices.items()}
        self.values = {
            request_class: price / SPARE_DISCOUNT if spare else price
            for request_class, (spare, price) in lowest.items()
        }
        """The cost per request in new replicas that hold only its class."""
        if len(pending) == 1:
            self._lower_bounds = [
                {request_class: min(price for _, price in entry) for request_class, entry in prices.items()}
            ]
        else:
            self._lower_bounds = self._compute_resource_prices(pending)

    def _compute_resource_prices(self, pending: PendingCounts) -> list[dict[RequestClass, float]]:
        """For each main resource, compute each request's cost if only that resource mattered and none were wasted."""
        lower_bounds = []
        for name in ("CPU", "memory", "GPU"):
            if field := self.encoding.fields.get(name):
                sizes = {
                    option: sum(field.read(host_bin.free) * host_bin.copies for host_bin in option.bins)
                    for option in self.eligible_classes
                }
                rate = min((launch_option.cost / size for launch_option, size in sizes.items() if size), default=0.0)
                shared = rate / PRECISION if name == "GPU" else 0.0
                lower_bounds.append(
                    {
                        request_class: rate * field.read(request_class.requirement)
                        + shared * request_class.gpu_fraction
                        for request_class in pending
                    }
                )
        return lower_bounds

    def compute_lower_bound(self, pending: PendingCounts) -> float:
        """Compute a lower bound on the cost of serving `pending`."""
        return max(
            [
                sum([entry[request_class] * count for request_class, count in pending.items()])
                for entry in self._lower_bounds
            ],
            default=0,
        )

    def score_solution(self, solution: PartialSolution) -> float:
        return solution.cost + UNSERVED_PENALTY * sum(
            self.values[request_class] * count for request_class, count in solution.pending.items()
        )

    def fill_replica(self, launch_option: LaunchOption, pending: PendingCounts) -> Allocation:
        """Fill one replica of `launch_option` from `pending`. The contents are empty if no request fits."""
        if excluded := self._excluded[launch_option]:
            pending = {
                request_class: count for request_class, count in pending.items() if request_class not in excluded
            }
        if launch_option.node_type.hosts == 1:
            target = launch_option.bins[0]
            free, devices, contents = self.encoding.fill_bin(target, pending)
            return Allocation(
                launch_option, 1, contents, [Bin(free, devices, target.admits, 1, target.host, target.group)]
            )
        remaining = dict(pending)
        bins, _ = self.encoding.pack_bins(launch_option.bins, remaining)
        contents = [
            (request_class, count - remaining.get(request_class, 0))
            for request_class, count in pending.items()
            if count != remaining.get(request_class)
        ]
        return Allocation(launch_option, 1, contents, bins)

    def complete_solution(self, start: PartialSolution, remaining_steps: int) -> PartialSolution:
        """Extend `start` until no request is pending or no launch is allowed, then backtrack for `remaining_steps`."""
        best, best_score = start, math.inf
        reached: dict[tuple[tuple[RequestClass, int], ...], float] = {}
        stack = [iter([start])]
        while stack and (remaining_steps > 0 or best_score == math.inf):
            solution = next(stack[-1], None)
            if solution is None:
                stack.pop()
                continue
            if best_score < math.inf:
                remaining_steps -= 1
                key = tuple(solution.pending.items())
                if (
                    solution.cost >= reached.get(key, math.inf)
                    or solution.cost + self.compute_lower_bound(solution.pending) >= best_score - 1e-9
                ):
                    continue
                reached[key] = solution.cost
                remaining_steps -= len(self.eligible_classes) if solution.pending else 0
            if choices := self._list_choices(solution):
                stack.append(self._iter_branches(solution, choices))
            elif (score := self.score_solution(solution)) < best_score:
                best, best_score = solution, score
        return best

    def _list_choices(self, solution: PartialSolution) -> list[Allocation]:
        """List one filled replica of each launch option, by ascending cost per value."""
        if not solution.pending:
            return []
        choices = [
            self.fill_replica(launch_option, solution.pending)
            for launch_option in self.eligible_classes
            if solution.launch_limits.count_launchable(launch_option) > 0
        ]
        return sorted(
            (entry for entry in choices if entry.contents),
            key=lambda entry: entry.launch_option.cost / self._compute_value(entry.contents),
        )

    def _compute_value(self, contents: BinContents) -> float:
        values = self.values
        return sum([values[request_class] * count for request_class, count in contents])

    def _iter_branches(self, solution: PartialSolution, choices: list[Allocation]) -> Iterator[PartialSolution]:
        for choice in choices:
            repeat_count = min(
                count_repeats(choice.contents, solution.pending),
                solution.launch_limits.count_launchable(choice.launch_option),
            )
            requests_per_replica = sum(count for _, count in choice.contents)
            if sum(solution.pending.values()) < (repeat_count + _BACKTRACK_REPLICAS) * requests_per_replica:
                repeat_count = max(1, repeat_count - _BACKTRACK_REPLICAS)
            yield solution.with_allocation(choice._replace(repeat_count=repeat_count))
