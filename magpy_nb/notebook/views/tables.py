"""A table of the statistics, as text and as HTML."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from magpy_nb.notebook.views import markup
from magpy_nb.notebook.views.markup import Html, tag

MAX_ROWS = 50
MAX_TEXT = 200
_CELL = "text-align: left; vertical-align: baseline; padding: 0.3em 1.4em 0.3em 0; background: none"
_WRAPPING = "overflow-wrap: anywhere; min-width: 9em"
_HEADINGS = {
    "guard": "guards",
    "effect": "effects",
    "lost": "time lost",
    "speed up": "speed-up",
    "": "time",
}


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    note: str

    @classmethod
    def of(cls, title: str, records: Sequence[Mapping[str, Any]], shown: str, empty: str) -> Table:
        """The first records are kept, and the columns that have something to say."""
        kept = records[:MAX_ROWS]
        columns = [name for name in shown.split() if any(r[name] not in ("", None) for r in kept)]
        note = "" if records else empty
        if len(records) > MAX_ROWS:
            note = f"{MAX_ROWS} of {len(records):,}. magpy_nb.stats().to_frame(kind) has the rest."
        return cls(
            title, columns, [[_format(name, r[name]) for name in columns] for r in kept], note
        )

    @property
    def headings(self) -> list[str]:
        names = (name.removesuffix("seconds").strip("_").replace("_", " ") for name in self.columns)
        return [_HEADINGS.get(name, name) for name in names]

    def text(self) -> str:
        lines = [self.title]
        if self.rows:
            table = [self.headings, *self.rows]
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n  ".join(filter(None, [*lines, self.note]))

    def html(self) -> Html:
        parts = [markup.heading(self.title)]
        if self.rows:
            style = f"{_CELL}; font-weight: 400; white-space: nowrap; {markup.MUTED}"
            head = tag("tr", *(tag("th", heading, style=style) for heading in self.headings))
            body = (tag("tr", *map(_cell, self.columns, row)) for row in self.rows)
            layout = "border-collapse: collapse; margin: 0; table-layout: auto; font-size: inherit"
            parts.append(tag("table", tag("thead", head), tag("tbody", *body), style=layout))
        return markup.join(*parts, markup.note(self.note) if self.note else "")


def _format(column: str, value: Any) -> str:
    if value is None:
        return ""
    if column.endswith("seconds"):
        return markup.duration(value)
    if column == "speed_up":
        return markup.ratio(value)
    if column == "cell":  # A library's code has a long path in place of a prompt.
        return os.path.basename(str(value))
    text = (
        f"{value:,}"
        if type(value) is int and column != "line"
        else " ".join(str(value).splitlines())
    )
    return text if len(text) <= MAX_TEXT else text[:MAX_TEXT] + "…"


def _cell(column: str, text: str) -> Html:
    style = f"{_CELL}; border-top: 1px solid #8884"
    if column == "source":
        return tag("td", text, style=f"{style}; {markup.MONOSPACE}; {_WRAPPING}")
    if column in ("explanation", "reason", "hint"):
        return tag("td", markup.named(text), style=f"{style}; {_WRAPPING}")
    return tag("td", text, style=style + "; white-space: nowrap" * (len(text) < 16))
