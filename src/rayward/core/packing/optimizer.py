"""Solving one subproblem near-optimally, with the LP solver only where the greedy search is insufficient."""

from rayward.core.packing.encoding import BitField, RequestClass, count_repeats
from rayward.core.packing.feasibility import PRECISION
from rayward.core.packing.greedy import UNSERVED_PENALTY, PartialSolution, Subproblem
from rayward.core.packing.launch_options import LaunchOption

# Importing it loads numpy and HiGHS, which most clusters never need.
lazy from rayward.core.packing.column_generation import CuttingStockProblem, Pattern, SolverLimits, solve_cutting_stock

MIN_SOLVER_REQUESTS = 20
MIN_SOLVER_REPLICAS = 3
MAX_SOLVER_RESOURCES = 12
OPTIMALITY_TOLERANCE = 1.02
"""The solver is skipped for a solution within this factor of the lower bound."""
LARGE_SUBPROBLEM_SIZE = 150
"""Request classes times groups. From this size the solver is faster than the search, and runs with lower limits."""
LARGE_REPLICA_COUNT = 200
"""From this replica count, the rounding of the last few replicas barely affects the cost."""
QUICK_SEARCH_STEPS = 40
TAIL_SEARCH_STEPS = 100


def solve_subproblem(subproblem: Subproblem, start: PartialSolution, *, thorough: bool) -> PartialSolution:
    request_classes, launch_options = list(start.pending), list(subproblem.eligible_classes)
    if not thorough or not _can_use_solver(subproblem, start):
        return subproblem.complete_solution(start, QUICK_SEARCH_STEPS)
    large = len(request_classes) * len(launch_options) >= LARGE_SUBPROBLEM_SIZE
    best = None if large else subproblem.complete_solution(start, QUICK_SEARCH_STEPS)
    if best and not _should_use_solver(subproblem, start, best):
        return best

    if best is None:
        solver_limits = SolverLimits(rounds=4, dives=1, attempts=6)
    elif sum(allocation.repeat_count for allocation in best.allocations) >= LARGE_REPLICA_COUNT:
        solver_limits = SolverLimits(rounds=6, dives=1, attempts=12)
    else:
        solver_limits = SolverLimits(rounds=12, dives=12, attempts=16)
    solution = start
    for dive in solve_cutting_stock(_build_problem(subproblem, start), solver_limits):
        if best and subproblem.score_solution(best) <= (solution.cost + dive.bound) * 1.005:
            break
        for pattern in dive.patterns:
            solution = _apply_pattern(subproblem, solution, pattern, request_classes, launch_options)
        completed = subproblem.complete_solution(solution, TAIL_SEARCH_STEPS if solver_limits.dives > 1 else 0)
        best = min(best, completed, key=subproblem.score_solution) if best else completed
    return best or subproblem.complete_solution(start, QUICK_SEARCH_STEPS)


def _can_use_solver(subproblem: Subproblem, start: PartialSolution) -> bool:
    return (
        len(start.pending) > 1
        and sum(start.pending.values()) >= MIN_SOLVER_REQUESTS
        and all(launch_option.node_type.hosts == 1 for launch_option in subproblem.eligible_classes)
        and 0 < len(_list_used_fields(subproblem, start)) <= MAX_SOLVER_RESOURCES
    )


def _should_use_solver(subproblem: Subproblem, start: PartialSolution, incumbent: PartialSolution) -> bool:
    replicas = sum(
        allocation.repeat_count for allocation in incumbent.allocations if not allocation.launch_option.spare
    )
    if any(launch_option.spare for launch_option in subproblem.eligible_classes):
        return bool(replicas or incumbent.pending)
    return (
        replicas >= MIN_SOLVER_REPLICAS
        and subproblem.score_solution(incumbent) > subproblem.compute_lower_bound(start.pending) * OPTIMALITY_TOLERANCE
    )


def _list_used_fields(subproblem: Subproblem, start: PartialSolution) -> list[BitField]:
    encoding = subproblem.encoding
    used = {shift for request_class in start.pending for shift, _, _ in request_class.parts}
    if any(request_class.gpu_fraction for request_class in start.pending):
        used.add(encoding.gpu.shift)
    return [field for field in (*encoding.fields.values(), *encoding.quotas.values()) if field.shift in used]


def _build_problem(subproblem: Subproblem, start: PartialSolution) -> CuttingStockProblem:
    fields = _list_used_fields(subproblem, start)
    launch_limits, request_count = start.launch_limits, sum(start.pending.values())
    capacities = [
        [field.read(launch_option.bins[0].free) for field in fields] for launch_option in subproblem.eligible_classes
    ]
    units = [max(max(column), 1) for column in zip(*capacities, strict=True)]

    def get_requirement(request_class: RequestClass, field: BitField) -> float:
        # A fractional request also consumes the part of its GPU that it makes unusable.
        return (
            1 / (PRECISION // request_class.gpu_fraction)
            if request_class.gpu_fraction and field is subproblem.encoding.gpu
            else field.read(request_class.requirement)
        )

    limits = [
        (
            tuple(float(candidate is launch_option) for candidate in subproblem.eligible_classes),
            float(launch_limits.count_launchable(launch_option)),
        )
        for launch_option in subproblem.eligible_classes
        if launch_limits.count_launchable(launch_option) < request_count
    ]
    for name, remaining in sorted(launch_limits.remaining_limits.items()):
        usages = [launch_option.node_type.usage.get(name, 0.0) for launch_option in subproblem.eligible_classes]
        if 0 < remaining < (max_usage := max(usages)) * request_count:
            limits.append((tuple(usage / max_usage for usage in usages), round(remaining / max_usage, 9)))
    return CuttingStockProblem(
        requirements=tuple(
            tuple(get_requirement(request_class, field) / unit for field, unit in zip(fields, units, strict=True))
            for request_class in start.pending
        ),
        counts=tuple(map(float, start.pending.values())),
        values=tuple(subproblem.values[request_class] for request_class in start.pending),
        unserved_penalty=UNSERVED_PENALTY,
        capacities=tuple(
            tuple(capacity / unit for capacity, unit in zip(row, units, strict=True)) for row in capacities
        ),
        eligibility=tuple(
            tuple(map(set(request_classes).__contains__, start.pending))
            for request_classes in subproblem.eligible_classes.values()
        ),
        costs=tuple(launch_option.cost for launch_option in subproblem.eligible_classes),
        usages=tuple(usages for usages, _ in limits),
        limits=tuple(limit for _, limit in limits),
    )


def _apply_pattern(
    subproblem: Subproblem,
    solution: PartialSolution,
    pattern: Pattern,
    request_classes: list[RequestClass],
    launch_options: list[LaunchOption],
) -> PartialSolution:
    """Add the replicas of `pattern` to `solution`, as far as its requests are pending and the limits allow."""
    launch_option, repeat_count = launch_options[pattern.group], pattern.repeat_count
    while repeat_count := min(repeat_count, solution.launch_limits.count_launchable(launch_option)):
        pending = solution.pending
        contents = {
            request_classes[request_class]: min(count, pending[request_classes[request_class]])
            for request_class, count in pattern.contents
            if request_classes[request_class] in pending
        }
        allocation = subproblem.fill_replica(launch_option, contents)
        if not allocation.contents:
            break
        allocation = allocation._replace(repeat_count=min(repeat_count, count_repeats(allocation.contents, pending)))
        solution, repeat_count = solution.with_allocation(allocation), repeat_count - allocation.repeat_count
    return solution
