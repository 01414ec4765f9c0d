"""Why is it not faster? Each cell's source, with what ran each line in the cell's latest run."""

from __future__ import annotations

import collections
import linecache
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from magpy_nb.capture.code.libraries import is_installed
from magpy_nb.ir.reasons import Cause, Origin
from magpy_nb.notebook.views import markup
from magpy_nb.notebook.views.code import highlighted
from magpy_nb.notebook.views.markup import Html, count, duration, tag
from magpy_nb.notebook.views.overview import outcome
from magpy_nb.notebook.views.tables import MAX_ROWS, MAX_TEXT
from magpy_nb.report.events import EventLog, Profile, Tier
from magpy_nb.report.explanations import hint_for
from magpy_nb.report.labels import source_label
from magpy_nb.report.stats import break_families

MAX_CELLS, MAX_MISSES = 4, 3
FOLLOWS = "↳ "
HOW_TO_READ = (
    "A replay's time is at the line where it starts. "
    "A line with no mark has no tensor operation in any graph."
)
_CELL = "padding: 0 0.8em 0 0; background: none; vertical-align: baseline; text-align"


@dataclass(slots=True)
class _Line:
    source: str
    tier: Tier | None = None
    seconds: float = 0.0
    notes: list[tuple[str, str]] = field(default_factory=list)  # each with its colour


class _Annotated:
    """The whole cell, and of other files only the lines that have a mark."""

    def __init__(self, log: EventLog, profile: Profile) -> None:
        self._cell, run = profile.filename, profile.run
        self.title = f"{run.label}: {' · '.join(outcome(run))}"
        numbered = enumerate(linecache.getlines(self._cell), 1)
        own = {at: _Line(text.rstrip()) for at, text in numbered if text.strip()}
        self._files = {self._cell: own}
        self._add_records(profile)
        self._add_causes(log, profile)
        placed = sum(line.seconds for lines in self._files.values() for line in lines.values())
        rest = max(run.seconds - placed - run.gain.capturing - run.gain.waiting, 0.0)
        self.footer = f"Elsewhere in plain Python: {duration(rest)}"

    def sections(self) -> Iterator[tuple[str, list[tuple[int, _Line]]]]:
        for filename, lines in self._files.items():
            name = "" if filename == self._cell else os.path.basename(source_label(filename))
            yield name, sorted(lines.items())[: 4 * MAX_ROWS]

    def _add_records(self, profile: Profile) -> None:
        """Of the records that hold a line, the one that took the longest says what ran it."""
        for use in sorted(profile.uses, key=lambda use: use.seconds):
            for origin in use.record.lines:
                if not is_installed(origin.filename):
                    self._line(origin).tier = use.tier if use.hits else Tier.PYTHON
            if use.hits:
                self._line(use.record.origin).seconds += use.seconds

    def _add_causes(self, log: EventLog, profile: Profile) -> None:
        families = break_families(log, profile.breaks)
        for index, seconds in profile.breaks.items():
            self._line(log.breaks[index].origin).seconds += seconds
        for cause, seconds, is_consequence in families:
            line = self._line(cause.origin)
            line.tier = Tier.PYTHON
            kind = f"{FOLLOWS}break" if is_consequence else f"break, costing {duration(seconds)}"
            line.notes.append((markup.RED, _described(kind, cause)))
        for origin, cause in dict.fromkeys(profile.given_up):
            self._line(origin).notes.append((markup.GREY, _described("plain Python", cause)))
        shown: collections.Counter[Origin] = collections.Counter()
        for miss, times in collections.Counter(profile.misses).most_common():
            shown[miss.origin] += 1
            if shown[miss.origin] <= MAX_MISSES:
                note = f"{count(times, 'miss', 'misses')}: {miss.explanation}"
                self._line(miss.origin).notes.append((markup.PURPLE, note))
        if not profile.run.hits:
            for line in self._files[self._cell].values():
                line.tier = None if line.source.lstrip().startswith("#") else Tier.PYTHON

    def _line(self, origin: Origin | None) -> _Line:
        """Code is known by its content, so a record may be from an earlier text of the cell."""
        if origin is None:
            return _Line("")
        filename, number, _ = origin
        text, own = linecache.getline(filename, number).rstrip(), self._files[self._cell]
        if origin.is_top_level or linecache.getlines(filename) == linecache.getlines(self._cell):
            same = (at for at, line in own.items() if line.source == text)
            if (nearest := min(same, key=lambda at: abs(at - number), default=0)) > 0:
                return own[nearest]
        return self._files.setdefault(filename, {}).setdefault(number, _Line(text))


def _described(kind: str, cause: Cause) -> str:
    return f"{kind}: {' '.join(cause.message.split())[:MAX_TEXT]}. {hint_for(cause)}"


def _cells(log: EventLog) -> list[_Annotated]:
    """The latest first. One in which the JIT had nothing to do is left out."""
    busy = [one for one in log.profiles.values() if one.uses or one.given_up or one.breaks]
    return [_Annotated(log, profile) for profile in busy[::-1][:MAX_CELLS]]


def text(log: EventLog) -> Iterator[str]:
    for cell in _cells(log):
        rows = [cell.title]
        for name, lines in cell.sections():
            rows += [name] * bool(name)
            for number, line in lines:
                tier = "" if line.tier is None else markup.TIERS[line.tier][1]
                rows.append(f"{_time(line):>8}  {tier:15} {number:4}  {line.source}")
                rows += [f"{'':32}^ {note}" for _, note in line.notes]
        yield "\n  ".join([*rows, cell.footer])


def html(log: EventLog) -> Html:
    parts = []
    for at, cell in enumerate(_cells(log)):
        rows = []
        for name, lines in cell.sections():
            if name:
                style = f"{_CELL}: left; padding-top: 0.6em; {markup.MUTED}"
                rows.append(_row(tag("td", name, colspan=4, style=style)))
            rows += [_row_of(number, line) for number, line in lines]
        layout = "border-collapse: collapse; margin: 0; table-layout: auto; font-size: inherit"
        table = tag("table", tag("tbody", *rows), style=layout)
        parts.append(markup.folded(cell.title, table, markup.note(cell.footer), is_open=not at))
    return markup.join(*parts, markup.note(HOW_TO_READ if parts else "No cell has tensor work."))


def _time(line: _Line) -> str:
    return duration(line.seconds) if line.seconds else ""


def _row(*cells: Html) -> Html:
    return tag("tr", *cells, style="background: none")


def _row_of(number: int, line: _Line) -> Html:
    colour, tier = ("inherit", "") if line.tier is None else markup.TIERS[line.tier]
    code = f"{markup.MONOSPACE}; white-space: pre-wrap; overflow-wrap: anywhere"
    box = "margin: 0.2em 0 0.3em; padding-left: 0.6em; border-left: 3px solid"
    notes = (tag("div", markup.named(note), style=f"{box} {edge}") for edge, note in line.notes)
    source = tag("div", highlighted(line.source, "python"), style=code)
    return _row(
        tag("td", _time(line), style=f"{_CELL}: right; white-space: nowrap"),
        tag("td", tier, style=f"{_CELL}: left; white-space: nowrap; color: {colour}"),
        tag("td", str(number), style=f"{_CELL}: right; {markup.MONOSPACE}; {markup.MUTED}"),
        tag("td", source, *notes, style=f"{_CELL}: left"),
    )
