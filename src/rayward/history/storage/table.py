"""A table's schema, derived from the struct of its rows."""

import math
import types
from collections.abc import Hashable
from datetime import UTC, date, datetime
from typing import Any, NamedTuple, Union, get_args, get_origin

import msgspec

type Timestamp = float
"""Epoch seconds in Python and in queries. A file has a UTC timestamp with microseconds."""

VERSION_COLUMN = "version"
SECONDS_PER_DAY = 86_400
TIMESTAMP_TYPE = "TIMESTAMPTZ"

_SCALAR_TYPES: frozendict[Any, str] = frozendict({str: "VARCHAR", int: "BIGINT", float: "DOUBLE", bool: "BOOLEAN"})


class Table[Row: msgspec.Struct]:
    """Rows of `row_type`, of which the last written for each `key` and namespace counts.

    `time_column` selects a row's daily partition, so it must never change for one key.
    """

    def __init__(self, name: str, row_type: type[Row], *, key: tuple[str, ...], time_column: str) -> None:
        self.name = name
        self.row_type = row_type
        self.key = tuple(dict.fromkeys(("namespace", *key)))
        self.time_column = time_column
        self.columns = {field.name: _get_sql_type(field.type) for field in msgspec.structs.fields(row_type)}
        if missing := [column for column in self.key if column not in self.columns]:
            raise TypeError(f"table {name} has no key column {missing[0]}")
        if self.columns.get(time_column) != TIMESTAMP_TYPE:
            raise TypeError(f"column {time_column} of table {name} is not a Timestamp")
        if VERSION_COLUMN in self.columns:
            raise TypeError(f"table {name} has a column {VERSION_COLUMN}, which the store adds itself")

    def get_key(self, row: Row) -> Hashable:
        return tuple(getattr(row, column) for column in self.key)

    def get_namespace(self, row: Row) -> str:
        return str(getattr(row, self.key[0]))

    def get_day(self, row: Row) -> date:
        return datetime.fromtimestamp(getattr(row, self.time_column), UTC).date()

    def encode_row(self, row: Row) -> bytes:
        return msgspec.json.encode(msgspec.structs.asdict(row))


class Scan(NamedTuple):
    """The rows of `table` in `namespace` (all if empty) with `since <= time column < until`."""

    table: Table[Any]
    namespace: str
    since: float | None = None
    until: float | None = None

    def contains_day(self, day: date) -> bool:
        start = get_day_start(day)
        since = -math.inf if self.since is None else self.since
        until = math.inf if self.until is None else self.until
        return start < until and since < start + SECONDS_PER_DAY


def get_day_start(day: date) -> float:
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()


def _get_sql_type(annotation: Any, *, is_nested: bool = False) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Timestamp and not is_nested:
        return TIMESTAMP_TYPE
    if origin is Union:
        (member,) = (argument for argument in arguments if argument is not types.NoneType)
        return _get_sql_type(member, is_nested=is_nested)
    if origin in (dict, frozendict):
        return f"MAP(VARCHAR, {_get_sql_type(arguments[1], is_nested=True)})"
    if origin in (list, tuple):
        return f"{_get_sql_type(arguments[0], is_nested=True)}[]"
    if isinstance(annotation, type) and issubclass(annotation, str):
        return "VARCHAR"
    if annotation not in _SCALAR_TYPES:
        raise TypeError(f"a column cannot have type {annotation}; store it as JSON in a str")
    return _SCALAR_TYPES[annotation]
