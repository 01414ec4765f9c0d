"""A snapshot of the statistics, as plain text and as HTML.

Cells of a table hold the user's own text, so `_element` escapes whatever it is given. The HTML
names no text or background colour, and so follows the notebook's theme.
"""

from __future__ import annotations

import html
import os
from dataclasses import dataclass
from typing import Any

from magpy_nb.runtime.stats import COLUMNS, Stats, tables

HOW_TO_START = "Nothing has been captured yet. Put %%magpy on a cell that uses torch, and run it."
MAX_ROWS = 50

# The title, the table behind it, the columns shown, and what to say when it has no rows.
_LAYOUT = (
    ("Cells", "cells", "cell seconds hits misses breaks", "No cell has run under %%magpy."),
    (
        "Regions",
        "regions",
        "cell line source kind hits misses capture_seconds replay_seconds reason hint",
        "No regions.",
    ),
    ("Misses", "misses", "cell line source explanation", "No misses."),
    ("Breaks", "breaks", "cell line source reason hint", "No breaks."),
    (
        "Graphs",
        "graphs",
        "cell line source operations backend state compile_seconds reason hint",
        "No graphs.",
    ),
)
_STYLES = {
    "p": "margin: 0.5em 0",
    "h4": "margin: 1em 0 0.2em",
    "th": "text-align: left; padding: 0.3em 0.8em; border-bottom: 1px solid #888",
    "td": "text-align: left; padding: 0.3em 0.8em; border-bottom: 1px solid #8884",
}


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    headings: list[str]
    rows: list[list[str]]
    note: str

    def text(self) -> str:
        lines = [self.title]
        if self.rows:
            table = [self.headings, *self.rows]
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n  ".join(filter(None, [*lines, self.note]))

    def html(self) -> str:
        note = paragraph(self.note) if self.note else ""
        if not self.rows:
            return note
        head = "".join(_element("th", heading) for heading in self.headings)
        body = "".join(
            f"<tr>{''.join(map(_table_cell, self.headings, row))}</tr>" for row in self.rows
        )
        # The classes keep MathJax away from dollar signs in the user's source.
        return (
            '<table class="tex2jax_ignore mathjax_ignore" '
            'style="border-collapse: collapse; line-height: 1.4; margin: 0">'
            f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{note}"
        )


class Report:
    def __init__(self, stats: Stats) -> None:
        rows = tables(stats)
        self.headline = HOW_TO_START
        self.sections: list[Section] = []
        if any(rows[kind] for kind in rows if kind != "cells"):
            counts = (
                count(stats.hits, "hit"),
                count(stats.misses, "miss", "misses"),
                count(stats.breaks, "break"),
                count(stats.graphs, "graph"),
                count(stats.compiles, "compile"),
            )
            self.headline = " · ".join(counts)
            self.sections = [
                _section(title, COLUMNS[kind], rows[kind], shown.split(), when_empty)
                for title, kind, shown, when_empty in _LAYOUT
            ]

    def text(self) -> str:
        return "\n\n".join([self.headline, *(section.text() for section in self.sections)])

    def html(self) -> str:
        parts = (_element("h4", section.title) + section.html() for section in self.sections)
        return paragraph(self.headline) + "".join(parts)


def count(number: int, singular: str, plural: str = "") -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.1 else 1}f} ms"


def paragraph(text: str) -> str:
    return _element("p", text)


def _section(
    title: str,
    columns: tuple[str, ...],
    rows: list[tuple[Any, ...]],
    shown: list[str],
    when_empty: str,
) -> Section:
    records = [dict(zip(columns, row, strict=True)) for row in rows[-MAX_ROWS:]]
    shown = [name for name in shown if any(record[name] != "" for record in records)]
    note = "" if rows else when_empty
    if len(rows) > MAX_ROWS:
        note = f"The last {MAX_ROWS} of {len(rows):,}. magpy_nb.stats().to_frame() has the rest."
    headings = [name.replace("seconds", "time").replace("_", " ") for name in shown]
    cells = [[_format(name, record[name]) for name in shown] for record in records]
    return Section(title, headings, cells, note)


def _format(column: str, value: Any) -> str:
    if value is None:
        return ""
    if column.endswith("seconds"):
        return duration(value)
    if column == "cell":  # A library's code has a long path in place of a prompt.
        return os.path.basename(str(value))
    return " ".join(str(value).splitlines())


def _table_cell(heading: str, text: str) -> str:
    if heading == "source":
        return _element("td", text, "; font-family: monospace")
    return _element("td", text, "; white-space: nowrap" if len(text) < 16 else "")


def _element(tag: str, text: str, more_style: str = "") -> str:
    return f'<{tag} style="{_STYLES[tag]}{more_style}">{html.escape(text)}</{tag}>'
