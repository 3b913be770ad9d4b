"""Parsers for the records that Rayward stores in annotations and Secrets.

An undecodable record is an error, never an absent one: acting on a default could submit a job twice or replace pods.
"""

from collections.abc import Mapping, Sequence

import msgspec

from rayward.core.conditions import ConditionSet
from rayward.core.plan import Cause

# Event and condition reason of a `RecordError`.
INVALID_RECORD = "InvalidRecord"
# A timestamp in milliseconds with more digits is out of the range of `datetime`.
_MAX_DIGITS = 14


class RecordError(Exception):
    """A stored record cannot be decoded. The message can be used in a condition, and never quotes the value."""

    def __init__(self, location: str, expected: str, hint: str) -> None:
        super().__init__(f"Cannot decode {location}: expected {expected}. {hint}")


def decode_json_record[T](data: str | bytes | None, model: type[T], location: str, hint: str) -> T | None:
    """Decode `data` as `model`, or return `None` if `data` is `None`. Raise `RecordError` if it is undecodable."""
    if data is None:
        return None
    try:
        return msgspec.json.decode(data, type=model)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RecordError(location, "the JSON record that Rayward wrote", hint) from error


def decode_json_annotation[T](
    annotations: Mapping[str, str], key: str, model: type[T], owner: str, hint: str = ""
) -> T | None:
    """Decode annotation `key` as `model`, or return `None` if it is absent. Raise `RecordError` if it is undecodable.

    `owner` names the annotated object, such as "RayJob train". `hint` replaces the default, to remove the annotation.
    """
    return decode_json_record(annotations.get(key), model, *_describe_annotation(key, owner, hint))


def parse_int_annotation(annotations: Mapping[str, str], key: str, owner: str, hint: str = "") -> int | None:
    """Parse annotation `key` as a non-negative integer, with the contract of `decode_json_annotation`."""
    text = annotations.get(key)
    if text is None:
        return None
    if text.isascii() and text.isdecimal() and len(text) <= _MAX_DIGITS:
        return int(text)
    location, hint = _describe_annotation(key, owner, hint)
    raise RecordError(location, f"a non-negative integer of at most {_MAX_DIGITS} digits", hint)


def set_records_condition(conditions: ConditionSet, errors: Sequence[str]) -> list[Cause]:
    """Set `RecordsValid` to false with the messages in `errors`, or remove it. Return an event if it changed."""
    if not errors:
        conditions.remove("RecordsValid")
        return []
    cause = Cause(INVALID_RECORD, " ".join(errors), warning=True)
    return [cause] if conditions.set("RecordsValid", False, cause) else []


def _describe_annotation(key: str, owner: str, hint: str) -> tuple[str, str]:
    return f"annotation {key} of {owner}", hint or "Restore its value or remove the annotation."
