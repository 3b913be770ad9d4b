"""The results table, with a bar for each value and whether it meets its target."""

from statistics import median

from rich.bar import Bar
from rich.table import Table

from benchmarks.operators import BASELINE, RAYWARD
from benchmarks.targets import BASELINE_TOLERANCE, TARGETS

type Results = dict[str, dict[str, list[float]]]
"""The measured values, by metric and operator name."""


def build_table(results: Results) -> Table:
    table = Table("Metric", "Operator", "Median", "Range", "Ratio to Rayward", "Target", "")
    for metric, by_operator in results.items():
        medians = {name: median(values) for name, values in by_operator.items()}
        for name, values in by_operator.items():
            compared = name != RAYWARD and RAYWARD in medians
            table.add_row(
                metric if name == next(iter(by_operator)) else "",
                name,
                f"{medians[name]:.3g}",
                f"{min(values):.3g} to {max(values):.3g}",
                f"{medians[name] / medians[RAYWARD]:,.2f} x" if compared else "",
                _format_target_result(metric, name, medians) if compared else "",
                Bar(max(medians.values()), 0, medians[name], width=24, color="green" if name == RAYWARD else "default"),
            )
        table.add_section()
    return table


def _format_target_result(metric: str, operator_name: str, medians: dict[str, float]) -> str:
    target = TARGETS.get(metric, {}).get(operator_name)
    if target is None:
        return ""
    if medians[operator_name] >= target * medians[RAYWARD]:
        return f"{target:g} x: met"
    baseline = medians.get(BASELINE, 0)
    is_near_baseline = medians[operator_name] / target < baseline and medians[RAYWARD] <= BASELINE_TOLERANCE * baseline
    return f"{target:g} x: {'at the baseline' if is_near_baseline else '[red]missed[/]'}"
