"""Assigning a demand to the provided hosts in order, then to new replicas by preference and price."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from itertools import islice

from rayward.core.packing.encoding import Bin, BinContents, PendingCounts, RequestClass
from rayward.core.packing.greedy import PartialSolution, Subproblem
from rayward.core.packing.launch_options import LaunchLimits, LaunchOption
from rayward.core.packing.model import GangClass, PackingModel
from rayward.core.packing.optimizer import solve_subproblem

MAX_SUBPROBLEM_CLASSES = 128
"""Request classes per subproblem. Further classes form later subproblems, which first use the unused capacity."""
MAX_SPARE_RUNS = 4


class Assignment:
    """A placement of requests in bins. Attributes are rebound and never mutated, so a shallow copy is a checkpoint."""

    def __init__(
        self, model: PackingModel, bins: Sequence[Bin], launch_limits: LaunchLimits, *, thorough: bool = True
    ) -> None:
        self.model = model
        self.bins = bins
        self.launch_limits = launch_limits
        self.thorough = thorough
        self.allocated: dict[LaunchOption, int] = {}
        self.placements: tuple[tuple[Bin, BinContents, int], ...] = ()
        """Each used bin, its contents and its repeat count."""
        self.unplaced_tasks: PendingCounts = {}
        self.unplaced_gangs: dict[GangClass, int] = {}

    @property
    def launch(self) -> dict[LaunchOption, int]:
        return {launch_option: count for launch_option, count in self.allocated.items() if not launch_option.spare}

    @property
    def unplaced_counts(self) -> tuple[int, int]:
        return sum(self.unplaced_gangs.values()), sum(self.unplaced_tasks.values())

    def with_demand(self) -> Assignment:
        """Return a copy with the model's demand assigned.

        Packing all requests together is cheapest. If that leaves a bundle unplaced, placement groups are assigned
        first, each atomically, and tasks afterwards.
        """
        model, combined = self.model, copy(self)
        pending, infeasible = dict(model.tasks), {}
        for gangs in model.gangs:
            options = (model.count_bundles(gangs, option, gangs.count) for option in range(len(gangs.options)))
            if (bundles := next(filter(self._can_fit_bundles, options), None)) is None:
                infeasible[gangs] = gangs.count
            else:
                pending |= bundles
        remaining = combined.assign_requests(model.sort_pending(pending))
        if model.owners.keys().isdisjoint(remaining):
            combined.unplaced_tasks, combined.unplaced_gangs = remaining, infeasible
            return combined

        assignment, unplaced_gangs = copy(self), {}
        assignment.thorough = False
        for gangs in model.gangs:
            count = gangs.count
            for option in range(0 if gangs in infeasible else len(gangs.options)):
                assignment, admitted = assignment._admit_gangs(gangs, option, count)
                count -= admitted
            if count:
                unplaced_gangs[gangs] = count
        assignment.thorough = self.thorough
        assignment.unplaced_tasks, assignment.unplaced_gangs = assignment.assign_requests(model.tasks), unplaced_gangs
        return assignment

    def _admit_gangs(self, gangs: GangClass, option: int, max_count: int) -> tuple[Assignment, int]:
        """Assign as many of `gangs` as fit completely, up to `max_count`, by binary search."""
        best, fitting, count = self, 0, max_count
        while count > fitting:
            attempt = copy(self)
            if attempt.assign_requests(self.model.sort_pending(self.model.count_bundles(gangs, option, count))):
                max_count = count - 1
            else:
                best, fitting = attempt, count
            count = (fitting + max_count + 1) // 2
        return best, fitting

    def assign_requests(self, demand: PendingCounts) -> PendingCounts:
        """Assign `demand` and return the unplaced requests."""
        pending = dict(demand)
        self.bins = self._pack_bins(self.bins, pending)
        while eligible_classes := self._select_next_subproblem(pending):
            request_classes = {request_class for classes in eligible_classes.values() for request_class in classes}
            desired = {
                request_class: count for request_class, count in pending.items() if request_class in request_classes
            }
            subproblem = Subproblem(self.model.encoding, eligible_classes, desired)
            solution = solve_subproblem(
                subproblem, PartialSolution(desired, self.launch_limits), thorough=self.thorough
            )
            pending = {
                request_class: solution.pending.get(request_class, count)
                for request_class, count in pending.items()
                if request_class not in request_classes or request_class in solution.pending
            }
            slack = self._commit_solution(solution)
            if self.thorough and len(pending) > 1:
                slack = self._register_spare_options(slack, pending)
            self.bins = [*self.bins, *self._pack_bins(slack, pending)]
        return pending

    def _pack_bins(self, bins: Sequence[Bin], pending: PendingCounts) -> Sequence[Bin]:
        if not pending:
            return bins
        updated_bins, used = self.model.encoding.pack_bins(bins, pending)
        self.placements += tuple((target, contents, target.copies) for target, contents in used)
        return updated_bins

    def _commit_solution(self, solution: PartialSolution) -> list[Bin]:
        allocated = Counter(self.allocated)
        for allocation in solution.allocations:
            allocated[allocation.launch_option] += allocation.repeat_count
        self.allocated, self.launch_limits = allocated, solution.launch_limits
        self.placements += tuple(
            (bins[0], contents, repeat_count) for _, repeat_count, contents, bins in solution.allocations
        )
        return [
            target._replace(copies=target.copies * repeat_count)
            for _, repeat_count, _, bins in solution.allocations
            for target in bins
        ]

    def _register_spare_options(self, slack: list[Bin], pending: PendingCounts) -> list[Bin]:
        """Register the bins of `slack` with the most copies as spare options, and return the other bins.

        Which requests use that capacity determines what else must be launched, so the next subproblem chooses them.
        """
        encoding = self.model.encoding
        launch_options = {launch_option.node_type.name: launch_option for launch_option in self.model.launch_options}
        runs = (
            target
            for target in slack
            if target.copies > 1 and not target.devices and encoding.fill_bin(target, pending)[2]
        )
        top_runs = sorted(runs, key=lambda target: -target.copies)[:MAX_SPARE_RUNS]
        spares = {
            launch_options[target.group].as_spare([target._replace(copies=1)]): target.copies for target in top_runs
        }
        self.launch_limits = self.launch_limits.with_spare_options(spares)
        return [target for target in slack if not any(target is run for run in top_runs)]

    def _can_fit_bundles(self, bundles: PendingCounts) -> bool:
        encoding, feasible_options = self.model.encoding, self.model.feasible_options
        available = self._list_available_options()
        return all(
            any(
                candidate.count_fitting(encoding, request_class, 1)
                if candidate.spare
                else candidate in feasible_options[request_class]
                for candidate in available
            )
            or any(encoding.count_fitting(target, request_class) for target in self.bins)
            for request_class in bundles
        )

    def _list_available_options(self) -> list[LaunchOption]:
        return [
            launch_option
            for launch_option in self.launch_limits.headroom
            if self.launch_limits.count_launchable(launch_option) > 0
        ]

    def _select_next_subproblem(self, pending: PendingCounts) -> dict[LaunchOption, list[RequestClass]]:
        """Select the next classes of `pending`, each for the spare options and its preferred launchable groups.

        Classes that fit only spare capacity come first. Next come those that need accelerators or a low-priority group,
        so that less constrained classes can use the remainder. Only a limit, which all share, is consumed by priority.
        """
        if not pending:
            return {}
        available = self._list_available_options()
        spares = [launch_option for launch_option in available if launch_option.spare]
        tiers: dict[tuple[int, ...], dict[RequestClass, list[LaunchOption]]] = {}
        for request_class in pending:
            feasible_options = self.model.feasible_options[request_class]
            launch_options = [
                launch_option
                for launch_option in spares
                if launch_option.count_fitting(self.model.encoding, request_class, 1)
            ]
            tier: tuple[int, ...] = ()
            if best := min(
                [feasible_options[launch_option] for launch_option in available if launch_option in feasible_options],
                default=None,
            ):
                launch_options += [
                    launch_option for launch_option in available if feasible_options.get(launch_option) == best
                ]
                tier = (
                    not launch_options[-1].accelerators,
                    best.negated_priority if self.launch_limits.remaining_limits else -best.negated_priority,
                )
            if launch_options:
                tiers.setdefault(tier, {})[request_class] = launch_options
        eligible_classes: dict[LaunchOption, list[RequestClass]] = {launch_option: [] for launch_option in available}
        for request_class, launch_options in islice(tiers[min(tiers)].items(), MAX_SUBPROBLEM_CLASSES) if tiers else ():
            for launch_option in launch_options:
                eligible_classes[launch_option].append(request_class)
        return {
            launch_option: request_classes
            for launch_option, request_classes in eligible_classes.items()
            if request_classes
        }
