"""Reads a user's trace: a CSV file with one task per row."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import IO, NamedTuple

from rayward.api.quantity import parse_quantity
from rayward.api.validation.errors import format_value
from rayward.core.formatting import format_list
from rayward.simulator.replay.errors import ReplayInputError
from rayward.simulator.replay.workload import MAX_TASKS, RESOURCE_DECIMALS, Task, TaskResources

MAX_TRACE_BYTES = 64 * 2**20

_TIME_COLUMNS = ("arrival_seconds", "duration_seconds")
_REQUIRED_COLUMNS = (*_TIME_COLUMNS, "cpu")
_RESOURCE_BY_COLUMN = frozendict(cpu="CPU", gpu="GPU", memory="memory")
_MAX_VALUES = frozendict(arrival_seconds=1e10, duration_seconds=1e9, cpu=1e6, gpu=1e6, memory=1e18)
_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 20
_SMALL_MEMORY_BYTES = 2**20
_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_POSSIBLY_GROUPED = re.compile(r"[1-9][0-9]{0,2}[.,][0-9]{3}")
_COLUMNS_HINT = f"a trace needs the columns {', '.join(_REQUIRED_COLUMNS)}, and may have gpu and memory"


class Trace(NamedTuple):
    tasks: list[Task]
    """Sorted by arrival."""
    notes: list[str]


def read_trace(file: IO[bytes], file_name: str) -> Trace:
    """Read the tasks in `file`. Raises ReplayInputError, which names `file_name`, the row and the column."""
    try:
        return _parse_trace(_read_text(file))
    except ValueError as error:
        raise ReplayInputError(f"{file_name}: {error}") from None


def _read_text(file: IO[bytes]) -> str:
    content = file.read(MAX_TRACE_BYTES + 1)
    if len(content) > MAX_TRACE_BYTES:
        raise ValueError(f"the file is larger than the limit of {MAX_TRACE_BYTES >> 20} MiB; replay a shorter period")
    # Only the header and the numbers are used, and they are ASCII in the 8-bit encodings too.
    text = content.decode("utf-8-sig", errors="replace")
    if "\0" in text:
        raise ValueError("the file is not UTF-8 text; save it as CSV UTF-8")
    return text


def _parse_trace(text: str) -> Trace:
    delimiter, header_number, header = _find_header(text)
    names = [_normalize_name(cell) for cell in header]
    if repeated := [name for name in _MAX_VALUES if names.count(name) > 1]:
        raise ValueError(f"row {header_number} has more than one column {repeated[0]}; remove one")
    indexes = {name: names.index(name) for name in _MAX_VALUES if name in names}
    parser = _RowParser(indexes, len(header), delimiter)
    tasks: list[Task] = []
    for number, row in islice(_iterate_rows(text, delimiter), header_number, None):
        # A spreadsheet's error, such as #N/A, is no comment.
        if any(map(str.strip, row)) and not f"{row[0]} ".startswith("# "):
            if len(tasks) == MAX_TASKS:
                raise ValueError(f"the file has more than the limit of {MAX_TASKS:,} tasks; replay a shorter period")
            tasks.append(parser.parse_task(number, row))
    parser.check_decimal_marks()
    if not tasks:
        raise ValueError(f"the file has no task after its header in row {header_number}")
    tasks.sort(key=lambda task: task.arrival_seconds)
    notes = []
    if ignored := [format_value(cell) for cell, name in zip(header, names, strict=True) if name not in (*indexes, "")]:
        notes.append(f"Ignored columns: {format_list(ignored, 10)}. Only cpu, gpu and memory request resources.")
    if any(name == "memory" and amount < _SMALL_MEMORY_BYTES for shape in parser.shapes for name, amount in shape):
        notes.append("Some tasks request less than 1Mi of memory. A number without a unit is in bytes: write 4Gi.")
    return Trace(tasks, notes)


def _iterate_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with its number in a spreadsheet."""
    number = 0
    try:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=False)
        for number, row in enumerate(reader, 1):
            yield number, row
    except csv.Error as error:
        raise ValueError(f"row {number + 1} is not valid CSV ({error}); check its quotes") from None


def _find_header(text: str) -> tuple[str, int, list[str]]:
    """Return the delimiter, the row number and the cells of the header, which may follow a title."""
    prefix = text[: csv.field_size_limit()]
    candidates = [
        (delimiter, number, row)
        for delimiter in _DELIMITERS
        for number, row in islice(_iterate_rows(prefix, delimiter), _MAX_HEADER_ROW)
    ]
    if not candidates:
        raise ValueError(f"the file is empty; {_COLUMNS_HINT}")
    delimiter, number, header = min(candidates, key=lambda candidate: len(_list_missing_columns(candidate[2])))
    if missing := _list_missing_columns(header):
        raise ValueError(f"row {number} has no column {' or '.join(missing)}; {_COLUMNS_HINT}")
    return delimiter, number, header


def _list_missing_columns(header: Sequence[str]) -> list[str]:
    names = set(map(_normalize_name, header))
    return [name for name in _REQUIRED_COLUMNS if name not in names]


def _normalize_name(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", cell.lower()))


class _RowParser:
    """Accepts decimal commas unless `delimiter` is a comma, and rejects a number that could be read in two ways."""

    def __init__(self, indexes: dict[str, int], column_count: int, delimiter: str) -> None:
        self.shapes: dict[TaskResources, TaskResources] = {}
        self._indexes, self._column_count, self._delimiter = indexes, column_count, delimiter
        self._resource_columns = [item for item in _RESOURCE_BY_COLUMN.items() if item[0] in indexes]
        self._first_cells: dict[str, str] = {}
        """By decimal mark, a description of the first cell that has it."""
        self._is_mark_certain = False

    def parse_task(self, number: int, row: list[str]) -> Task:
        if any(map(str.strip, row[self._column_count :])):
            raise ValueError(
                f"row {number} has {len(row)} cells, but the header has {self._column_count}; "
                "write numbers with a decimal point and no separator of thousands"
            )
        arrival_seconds, duration_seconds = (self._parse_cell(number, row, column) for column in _TIME_COLUMNS)
        amounts = ((name, self._parse_cell(number, row, column)) for column, name in self._resource_columns)
        shape = tuple((name, rounded) for name, amount in amounts if (rounded := round(amount, RESOURCE_DECIMALS)))
        return Task(arrival_seconds, duration_seconds, self.shapes.setdefault(shape, shape))

    def check_decimal_marks(self) -> None:
        cells = self._first_cells
        if len(cells) > 1:
            raise ValueError(f"{cells['.']} has a point, and {cells[',']} a comma; use one decimal mark and no other")
        if cells and not self._is_mark_certain and ("," in cells or self._delimiter == ";"):
            raise ValueError(
                f"{next(iter(cells.values()))} could have decimals or a separator of thousands; "
                "remove the separator, or add a fourth decimal"
            )

    def _parse_cell(self, number: int, row: list[str], column: str) -> float:
        index = self._indexes[column]
        cell = text = row[index].strip() if index < len(row) else ""
        if not cell:
            if column in _REQUIRED_COLUMNS:
                raise ValueError(f"row {number}, column {column} is empty; write a number, or remove the row")
            return 0.0
        if self._delimiter != "," and (mark := "," if "," in cell else "." if "." in cell else ""):
            if mark not in self._first_cells:
                self._first_cells[mark] = _describe_cell(number, column, cell)
            self._is_mark_certain = self._is_mark_certain or not _POSSIBLY_GROUPED.fullmatch(cell)
            text = cell.replace(",", ".")
        value = float(text) if _NUMBER.fullmatch(text) else None if column in _TIME_COLUMNS else _parse_amount(text)
        if value is None:
            example = {"memory": "bytes, or a quantity such as 4Gi", "cpu": "a number such as 0.5, or 500m"}
            hint = example.get(column, "a number such as 1200.5")
            raise ValueError(f"{_describe_cell(number, column, cell)} is not a number; write {hint}")
        if not 0 <= value <= _MAX_VALUES[column]:
            raise ValueError(f"{_describe_cell(number, column, cell)} is not between 0 and {_MAX_VALUES[column]:,.0f}")
        return value


def _describe_cell(number: int, column: str, cell: str) -> str:
    return f"row {number}, column {column}: {format_value(cell[:200])}"


@lru_cache(maxsize=4096)
def _parse_amount(text: str) -> float | None:
    try:
        return float(parse_quantity(text))
    except ValueError:
        return None
