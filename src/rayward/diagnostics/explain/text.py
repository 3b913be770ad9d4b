"""Renders an explanation as text."""

import re
import textwrap
from collections.abc import Iterator

from rayward.diagnostics.explain.model import Entry, Explanation
from rayward.diagnostics.formatting import StyleFunction, apply_no_style, format_age, format_single_line, sanitize_text

_BULLETS = frozendict({"problem": "!", "pending": "~", "ok": "-", "off": "-", None: "-"})
_NON_BREAKING_SPACE = "\0"


class ExplanationPrinter:
    """Wraps text at `width`. Without a width, each paragraph is one line, which suits grep."""

    def __init__(self, now: float, width: int | None = None, style: StyleFunction = apply_no_style) -> None:
        self._now, self._width, self._style = now, width, style

    def render_lines(self, explanation: Explanation) -> Iterator[str]:
        for line in self._wrap_text(explanation.headline, ""):
            yield self._style(line, explanation.summary.level, bold=True)
        for section in explanation.sections:
            yield ""
            yield self._style(section.title, bold=True)
            for entry in section.entries:
                yield from self._render_entry(entry)
        for cluster in explanation.clusters:
            yield ""
            yield from self.render_lines(cluster)

    def _render_entry(self, entry: Entry) -> Iterator[str]:
        bullet = f"{format_age(self._now - entry.time.timestamp()):>4} ago " if entry.time else _BULLETS[entry.level]
        first_line, *remaining_lines = self._wrap_text(entry.text, " " * (len(bullet) + 3))
        yield f"  {self._style(bullet, entry.level or 'off')} {first_line.lstrip()}"
        yield from remaining_lines
        for detail in entry.details:
            yield from self._wrap_text(detail, "      ")
        for line in sanitize_text(entry.excerpt).splitlines():
            yield f"      {self._style('|', 'off')} {line}"
        if entry.hint:
            for line in self._wrap_text(f"To change: {entry.hint}", "      "):
                yield line.replace("To change:", self._style("To change:", "ok", bold=True), 1)

    def _wrap_text(self, text: str, indent: str) -> list[str]:
        if not self._width:
            return [indent + format_single_line(text)]
        # Do not wrap inside a command, so that it can be copied.
        protected_text = re.sub(
            "`[^`]*`", lambda command: command[0].replace(" ", _NON_BREAKING_SPACE), format_single_line(text)
        )
        lines = textwrap.wrap(protected_text, self._width - len(indent), break_long_words=False, break_on_hyphens=False)
        return [indent + line.replace(_NON_BREAKING_SPACE, " ") for line in lines or [""]]
