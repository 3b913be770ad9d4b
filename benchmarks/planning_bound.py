"""A lower bound on the launch cost, computed without any of the planner's code.

It is the optimum of the cutting-stock LP, by column generation with an exact knapsack. GPUs are pooled within a pod,
and CPU requests may use any pod, so no solution that the planner may choose costs less.
"""

import highspy
import numpy as np

from benchmarks.planning_instances import ProblemInstance, ResourceSize

_TOLERANCE = 1e-4


def compute_lower_bound(instance: ProblemInstance) -> float:
    sizes = np.array(list(instance.requests), dtype=float)
    counts = np.array(list(instance.requests.values()), dtype=float)
    rows = np.arange(len(counts), dtype=np.int32)
    master = _create_solver()
    for row, count in enumerate(counts):
        master.addRow(count, highspy.kHighsInf, 0, [], [])
        master.addCol(1e3, 0, highspy.kHighsInf, 1, [row], [1.0])
    while True:
        master.run()
        values = np.maximum(master.getSolution().row_dual, 0)
        best_patterns = [(pod, *_solve_knapsack(pod, sizes, counts, values)) for pod in instance.groups]
        improving_patterns = [
            (pod, pattern) for pod, pattern, _ in best_patterns if pattern @ values > pod.price * (1 + _TOLERANCE)
        ]
        if not improving_patterns:
            break
        for pod, pattern in improving_patterns:
            master.addCol(pod.price, 0, highspy.kHighsInf, len(rows), rows, pattern)
    # Scale the duals so that no pod's contents exceed its price. They then bound every packing (weak duality).
    values /= max(1.0, *(max_value / pod.price for pod, _, max_value in best_patterns))
    free_capacities = [free for _, free in instance.nodes if free.cpus]
    return float(
        counts @ values
        - sum(_solve_knapsack(free_capacity, sizes, counts, values)[1] for free_capacity in free_capacities)
    )


def _solve_knapsack(
    pod: ResourceSize, sizes: np.ndarray, counts: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the request counts of maximum value that fit in `pod`, and a proven upper bound on that value."""
    columns = np.arange(len(counts), dtype=np.int32)
    knapsack = _create_solver()
    knapsack.addVars(len(counts), np.zeros(len(counts)), counts)
    knapsack.changeColsCost(len(counts), columns, -values)
    knapsack.changeColsIntegrality(len(counts), columns, np.ones(len(counts), dtype=np.uint8))
    for capacity, amounts in zip(pod, sizes.T, strict=True):
        knapsack.addRow(0, capacity, len(counts), columns, amounts.copy())
    knapsack.run()
    return np.round(knapsack.getSolution().col_value), -knapsack.getInfo().mip_dual_bound


def _create_solver() -> highspy.Highs:
    solver = highspy.Highs()
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("threads", 1)
    solver.setOptionValue("mip_heuristic_run_feasibility_jump", False)
    return solver
