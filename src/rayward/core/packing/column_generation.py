"""Column generation for the LP relaxation of the cutting-stock problem, in which replica counts may be fractional.

This is the only module that imports numpy and HiGHS, and it is imported lazily. Its patterns are only suggestions: the
caller fills every replica again in exact arithmetic.
"""

from functools import lru_cache
from typing import NamedTuple

import highspy
import numpy as np
from numpy.typing import NDArray

type _Numbers = NDArray[np.float64]
type _Indices = NDArray[np.intp]
type _Row = tuple[float, ...]

_ROUNDING = 1e-6
_MIN_IMPROVEMENT_RATIO = 1.002
_PRIMAL_SIMPLEX = 4


class CuttingStockProblem(NamedTuple):
    requirements: tuple[_Row, ...]
    """Indexed by request class and resource."""
    counts: _Row
    values: _Row
    """The initial estimate of each request's cost."""
    unserved_penalty: float
    """The cost of an unplaced request, as a multiple of its value."""
    capacities: tuple[_Row, ...]
    """Indexed by group and resource."""
    eligibility: tuple[tuple[bool, ...], ...]
    """Indexed by group and request class."""
    costs: _Row
    usages: tuple[_Row, ...]
    """Indexed by limit and group. A limit is a group's headroom or a cluster-wide limit."""
    limits: _Row


class SolverLimits(NamedTuple):
    rounds: int
    """The number of column generation rounds before the first dive."""
    dives: int
    """The number of times that integer replica counts are fixed and the remainder is solved again."""
    attempts: int
    """The number of columns generated per group and round."""


class Pattern(NamedTuple):
    group: int
    repeat_count: int
    contents: tuple[tuple[int, int], ...]
    """Pairs of request class index and count."""


class DiveResult(NamedTuple):
    bound: float
    """The relaxation's cost for the requests that were pending before this dive."""
    patterns: tuple[Pattern, ...]


# While pods start, every decision solves the same problem.
@lru_cache(maxsize=32)
def solve_cutting_stock(problem: CuttingStockProblem, solver_limits: SolverLimits) -> tuple[DiveResult, ...]:
    relaxation = _LpRelaxation(problem, solver_limits.attempts)
    dives: list[DiveResult] = []
    while len(dives) < solver_limits.dives and relaxation.remaining.any():
        bound, amounts = relaxation.solve_relaxation(
            max(1, solver_limits.rounds // 4) if dives else solver_limits.rounds
        )
        if not (patterns := relaxation.commit_patterns(amounts)):
            break
        dives.append(DiveResult(bound, patterns))
    return tuple(dives)


class _LpRelaxation:
    def __init__(self, problem: CuttingStockProblem, attempts: int) -> None:
        self.remaining = np.array(problem.counts)
        self.limits = np.array(problem.limits)
        self.requirements = np.array(problem.requirements).T.copy()
        self.capacities = np.array(problem.capacities)
        self.eligibility = np.array(problem.eligibility)
        self.usages = np.array(problem.usages).reshape(len(self.limits), len(problem.costs))
        self.unit = float(np.mean(problem.values))
        self.costs = np.array(problem.costs) / self.unit
        self.values = np.array(problem.values) / self.unit
        self.penalties = self.values * problem.unserved_penalty
        self.attempts = attempts
        self.round = 0
        self.groups, self.columns = self._build_initial_columns()

    def _build_initial_columns(self) -> tuple[_Indices, _Numbers]:
        """Build one column per class, in its cheapest group, and mixed columns for the estimated values."""
        with np.errstate(divide="ignore", invalid="ignore"):
            fitting = np.fmin.reduce(self.capacities[:, :, None] / self.requirements, axis=1)
        copies = np.fmin(np.floor(fitting + _ROUNDING), self.remaining) * self.eligibility
        best = (copies / self.costs[:, None]).argmax(axis=0)
        groups, columns = self._generate_columns(self.values)
        return np.concatenate([best, groups]), np.vstack([np.diag(copies[best, np.arange(len(best))]), columns])

    def solve_relaxation(self, rounds: int) -> tuple[float, _Numbers]:
        """Run up to `rounds` of column generation. Return the cost and the amount of each column."""
        class_count = len(self.remaining)
        lp = self._build_lp()
        for remaining in range(rounds, -1, -1):
            lp.run()
            solution = lp.getSolution()
            if not solution.value_valid or not solution.dual_valid:
                return 0.0, np.zeros(len(self.groups))
            if not remaining:
                break
            duals = np.array(solution.row_dual)
            values, costs = duals[:class_count], self.costs - duals[class_count:] @ self.usages
            groups, columns = self._generate_columns(values)
            better = columns @ values > costs[groups] * _MIN_IMPROVEMENT_RATIO
            if not better.any():
                break
            groups, columns = groups[better], columns[better]
            self.groups, self.columns = np.concatenate([self.groups, groups]), np.vstack([self.columns, columns])
            self._add_patterns(lp, groups, columns)
        return lp.getObjectiveValue() * self.unit, np.array(solution.col_value)[class_count:]

    def _build_lp(self) -> highspy._core._Highs:
        lp = highspy._core._Highs()
        lp.setOptionValue("output_flag", False)
        lp.setOptionValue("threads", 1)
        lp.setOptionValue("presolve", "off")
        lp.setOptionValue("simplex_strategy", _PRIMAL_SIMPLEX)
        lp.setOptionValue("simplex_iteration_limit", 5000)
        class_count, limits, no_indices = len(self.remaining), len(self.limits), np.zeros(0, np.int32)
        lower = np.concatenate([self.remaining, np.full(limits, -np.inf)])
        upper = np.concatenate([np.full(class_count, np.inf), np.maximum(self.limits, 0)])
        lp.addRows(class_count + limits, lower, upper, 0, no_indices, no_indices, np.zeros(0))
        _add_columns(lp, self.penalties, np.eye(class_count))
        self._add_patterns(lp, self.groups, self.columns)
        return lp

    def _add_patterns(self, lp: highspy._core._Highs, groups: _Indices, columns: _Numbers) -> None:
        _add_columns(lp, self.costs[groups], np.hstack([columns, self.usages.T[groups]]))

    def _generate_columns(self, values: _Numbers) -> tuple[_Indices, _Numbers]:
        """Solve many greedy knapsack problems for `values`, vectorized.

        Each starts with a different class, then repeatedly adds the class with the highest value per share of the free
        capacity, filling half of that capacity per step.
        """
        eligible = self.eligibility & (values > 0) & (self.remaining > 0)
        groups = np.repeat(np.flatnonzero(eligible.any(axis=1)), self.attempts)
        rows = np.arange(len(groups))
        attempt = rows % self.attempts
        free = self.capacities[groups]
        eligible_counts = self.remaining * eligible[groups]
        remaining = eligible_counts.copy()
        self.round += 1
        is_first_step = True
        while True:
            scarcity = 1 / np.maximum(free + _ROUNDING, 1e-12)
            max_share = scarcity[:, :1] * self.requirements[0]
            for resource in range(1, len(self.requirements)):
                np.maximum(max_share, scarcity[:, resource, None] * self.requirements[resource], out=max_share)
            scores = values / (scarcity @ self.requirements + (max_share if self.round % 2 else 0) + 1e-12)
            scores *= (max_share <= 1) & (remaining > 0)
            if is_first_step:
                choices = np.maximum((scores > 0).sum(axis=1), 1)
                selected_classes = np.argsort(-scores, axis=1, kind="stable")[
                    rows, attempt * (1 + self.round // 2 % 3) % choices
                ]
                portion = np.where(attempt < choices, 0.5, 1 / (1 + attempt // choices) ** 2 * 4)
            else:
                selected_classes, portion = scores.argmax(axis=1), np.array(0.5)
            active_rows = scores[rows, selected_classes] > 0
            if not active_rows.any():
                break
            count = np.maximum(np.floor(np.minimum(portion, 1) / (max_share[rows, selected_classes] + 1e-12)), 1)
            count = np.minimum(count, remaining[rows, selected_classes]) * active_rows
            remaining[rows, selected_classes] -= count
            free -= count[:, None] * self.requirements.T[selected_classes]
            is_first_step = False
        return _deduplicate_columns(groups, eligible_counts - remaining)

    def commit_patterns(self, amounts: _Numbers) -> tuple[Pattern, ...]:
        """Fix the integer parts of `amounts`. If all are zero, fix one replica of the largest allowed column."""
        integer_amounts = np.floor(amounts + _ROUNDING)
        if not integer_amounts.any():
            within_limits = (self.usages.T[self.groups] <= self.limits + _ROUNDING).all(axis=1)
            allowed_amounts = amounts * within_limits
            integer_amounts[allowed_amounts.argmax()] = allowed_amounts.max() > _ROUNDING
        patterns = []
        for column in np.flatnonzero(integer_amounts):
            group, contents, repeat_count = self.groups[column], self.columns[column], integer_amounts[column]
            patterns.append(
                Pattern(
                    int(group), int(repeat_count), tuple((int(k), int(contents[k])) for k in np.flatnonzero(contents))
                )
            )
            self.remaining = np.maximum(self.remaining - contents * repeat_count, 0)
            self.limits = self.limits - self.usages[:, group] * repeat_count
        self.groups, self.columns = _deduplicate_columns(self.groups, np.minimum(self.columns, self.remaining))
        return tuple(patterns)


def _deduplicate_columns(groups: _Indices, columns: _Numbers) -> tuple[_Indices, _Numbers]:
    row_by_column = {(group, columns[row].tobytes()): row for row, group in enumerate(groups.tolist())}
    rows = list(row_by_column.values())
    return groups[rows], columns[rows]


def _add_columns(lp: highspy._core._Highs, costs: _Numbers, columns: _Numbers) -> None:
    count = len(costs)
    owners, rows = np.nonzero(columns)
    starts = np.searchsorted(owners, np.arange(count)).astype(np.int32)
    entries = columns[owners, rows]
    lp.addCols(count, costs, np.zeros(count), np.full(count, np.inf), len(rows), starts, rows.astype(np.int32), entries)
