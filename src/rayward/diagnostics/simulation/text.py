"""Renders the results of a replay as a table, and as a plot of cost against wait."""

import string
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rayward.core.formatting import format_count
from rayward.diagnostics.formatting import format_age, format_single_line
from rayward.diagnostics.simulation.results import VariantResult

_MARKERS = f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}@%"
_HEADINGS = ("", "VARIANT", "COST", "IDLE COST", "COLD STARTS", "MEAN WAIT", "P50", "P90", "P95", "P99", "MAX")
_TEXT_COLUMN_COUNT = 2
_PLOT_WIDTH, _PLOT_HEIGHT = 56, 10
_NOTE_WIDTH = 110


def render_results(results: Sequence[VariantResult]) -> Iterator[str]:
    first = results[0]
    startup_times = sorted({seconds for result in results for seconds in result.startup_seconds.values()})
    startup_clause = " to ".join(f"{seconds:g}" for seconds in dict.fromkeys(startup_times[:1] + startup_times[-1:]))
    yield (
        f"Replayed {format_count(first.tasks, 'task')} over {format_age(first.duration_seconds)}."
        + (f" Pods start in {startup_clause} s." if startup_times else "")
    )
    decimals = 2 if max(result.cost for result in results) >= 1 else 4
    yield ""
    yield from _render_table(results, decimals)
    yield ""
    yield from _render_plot(results, decimals)
    yield ""
    for message in dict.fromkeys(message for result in results for message in result.notes):
        yield from textwrap.wrap(
            format_single_line(message),
            _NOTE_WIDTH,
            initial_indent="- ",
            subsequent_indent="  ",
            break_on_hyphens=False,
        )


def _render_table(results: Sequence[VariantResult], decimals: int) -> Iterator[str]:
    rows: list[Sequence[str]] = [_HEADINGS]
    for marker, result in zip(_MARKERS, results, strict=False):
        wait = result.wait_seconds
        costs = (f"{cost:,.{decimals}f}" for cost in (result.cost, result.idle_cost))
        waits = (f"{seconds:,.1f}s" for seconds in (wait.mean, wait.p50, wait.p90, wait.p95, wait.p99, wait.max))
        rows.append((marker, format_single_line(result.name), *costs, f"{result.cold_starts:,}", *waits))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(
            cell.ljust(width) if index < _TEXT_COLUMN_COUNT else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )


def _render_plot(results: Sequence[VariantResult], decimals: int) -> Iterator[str]:
    """Plot each variant's marker. Both axes start at 0, and markers that coincide are printed side by side."""
    max_cost, max_wait = max(result.cost for result in results), max(result.wait_seconds.mean for result in results)
    points_by_row = defaultdict(list)
    for marker, result in zip(_MARKERS, results, strict=False):
        column = round(result.wait_seconds.mean / (max_wait or 1) * _PLOT_WIDTH)
        points_by_row[round(result.cost / (max_cost or 1) * _PLOT_HEIGHT)].append((column, marker))
    labels = {row: f"{max_cost * row / _PLOT_HEIGHT:,.{decimals}f}" for row in (0, _PLOT_HEIGHT // 2, _PLOT_HEIGHT)}
    label_width = max(map(len, labels.values()))
    yield "Cost against mean wait"
    for row in range(_PLOT_HEIGHT, -1, -1):
        line = ""
        for column, marker in sorted(points_by_row[row]):
            line = line.ljust(column) + marker
        yield f"{labels.get(row, ''):>{label_width}} |{line}"
    yield f"{'':{label_width}} +{'-' * (_PLOT_WIDTH + 1)}"
    yield f"{'':{label_width}}  0s{f'{max_wait:,.1f}s':>{_PLOT_WIDTH - 1}}"
