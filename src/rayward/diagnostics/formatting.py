"""Plain-text formatting shared by the tables, the explanations and the commands."""

import re
from collections.abc import Callable

type StyleFunction = Callable[..., str]
"""Called as `style(text, level, bold=False)`; returns `text` with terminal escape codes."""

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def apply_no_style(text: str, level: str = "", *, bold: bool = False) -> str:
    """Return `text` unchanged: the `StyleFunction` for output to a file."""
    return text


def sanitize_text(text: str) -> str:
    """Replace control characters, with which a container's output could move the cursor or set the clipboard."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r\n", "\n"))


def format_single_line(text: str) -> str:
    return sanitize_text(" ".join(text.split()))


def format_age(seconds: float) -> str:
    """Format `seconds` as one number and its unit, like kubectl's shortest AGE format."""
    for unit, unit_seconds in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{int(seconds // unit_seconds)}{unit}"
    return f"{max(int(seconds), 0)}s"
