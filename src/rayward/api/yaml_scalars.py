"""Resolve unquoted YAML scalars as kubectl does, unlike YAML 1.1 or 1.2: `y` is true and `1e3` is a number."""

import math
import re

type Scalar = str | int | float | bool | None


def _list_case_variants(*words: str) -> list[str]:
    return [variant for word in words for variant in (word, word.title(), word.upper())]


_KEYWORDS: frozendict[str, Scalar] = frozendict(
    {
        **dict.fromkeys(_list_case_variants("y", "yes", "true", "on"), True),
        **dict.fromkeys(_list_case_variants("n", "no", "false", "off"), False),
        **dict.fromkeys(_list_case_variants("", "~", "null")),
        **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
        **dict.fromkeys(_list_case_variants(".inf", "+.inf"), math.inf),
        **dict.fromkeys(_list_case_variants("-.inf"), -math.inf),
    }
)
_NUMBER_STARTS = frozenset("+-.0123456789")
_INTEGER = re.compile(r"[+-]?(?:(?P<octal>0[0-7]*)|[1-9][0-9]*|0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+)")
_FLOAT = re.compile(r"[+-]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][+-]?[0-9]+)?")
_MAX_INTEGER_LENGTH = 70


def resolve_scalar(text: str) -> Scalar:
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    return _parse_number(text) if text[0] in _NUMBER_STARTS else text


def _parse_number(text: str) -> Scalar:
    digits = text if text[0] == "." else text.replace("_", "")
    if len(digits) <= _MAX_INTEGER_LENGTH and (match := _INTEGER.fullmatch(digits)):
        integer = int(digits, 8 if match["octal"] else 0)
        if -(2**63) <= integer < 2**64:
            return integer
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        # kubectl converts YAML with Go's JSON encoder, which writes 2.0 as 2.
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return text
