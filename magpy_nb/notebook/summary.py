"""Notes what the JIT did during a cell, and says so in one line under it."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from IPython.core.interactiveshell import InteractiveShell

from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.notebook.clears import new_display_id
from magpy_nb.notebook.flags import Settings
from magpy_nb.notebook.labels import cell_source
from magpy_nb.notebook.ticker import Ticker
from magpy_nb.notebook.views.markup import count, duration, tag
from magpy_nb.notebook.views.overview import outcome
from magpy_nb.report.events import CellRun, EventLog, GraphLog, Profile, RegionLog, Tier, Use
from magpy_nb.report.labels import source_label
from magpy_nb.report.stretches import Mark
from magpy_nb.runtime.session import session

MAX_REASON_LENGTH = 120


@dataclass(slots=True)
class _Findings:
    """What entered the log during any run of one cell. The log lists each of these only once."""

    regions: list[RegionLog] = field(default_factory=list)
    graphs: list[GraphLog] = field(default_factory=list)


class _Progress(NamedTuple):
    loads: int = 0
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, graph: GraphLog) -> _Progress:
        return cls(graph.loads, tuple(graph.notes))


class _Start:
    """Where the log stood when a cell began."""

    def __init__(self, log: EventLog) -> None:
        self.hits, self.misses = log.hits, log.misses
        self.graphs, self.break_seconds = len(log.graphs), log.break_seconds.copy()
        self.regions = [_activity(region) for region in log.regions]
        self.mark = Mark(log)
        self.verified = _verified(log)
        self.progress = {id(graph): _Progress.of(graph) for graph in log.graphs}
        self.is_compiling = any(graph.state == "compiling" for graph in log.graphs)

    def timing_runs(self, log: EventLog) -> tuple[int, int]:
        """Since then: of regions that have hit, and of the code around them."""
        runs = [0, 0]
        for at, region in enumerate(log.regions):
            earlier = self.regions[at][-1] if at < len(self.regions) else 0
            runs[not region.hits] += region.timing_runs - earlier
        return runs[0], runs[1]


class _Line:
    """What was true when the cell ended, and then the state of its graphs, which may change."""

    def __init__(
        self,
        run: CellRun,
        graphs: list[GraphLog],
        regions: list[RegionLog],
        start: _Start,
        verified: int | None,
    ) -> None:
        timed, outer = start.timing_runs(session.log)
        self._facts = [
            *outcome(run),
            count(run.hits, "hit"),
            count(run.misses, "miss", "misses"),
            count(run.breaks, "break"),
            *([] if verified is None else [f"{count(verified, 'run')} of compiled code verified"]),
            *([f"{count(timed, 'run')} timed as plain Python"] * bool(timed)),
            *([f"{count(outer, 'outer turn')} timed as plain Python"] * bool(outer)),
        ]
        self._graphs = graphs
        debugger = Cause(Reason.INTERCEPTED, "a debugger or trace function")
        causes = [debugger] if session.is_debugged else [region.gave_up for region in regions]
        self._given_up = list(_why("plain Python", causes))
        self._log, self._start = session.log, time.monotonic()
        self._awaited = [graph for graph in graphs if graph.state == "compiling"]
        self.is_latest = True  # Only that line counts seconds, since each update is a message.
        # News of the disk cache and of the worker is told once, by the run that it came in.
        self._before = [
            (graph, before)
            for graph in self._log.graphs
            if (before := start.progress.get(id(graph), _Progress())) != _Progress.of(graph)
            or graph.state == "compiling"
        ]

    @property
    def is_final(self) -> bool:
        return session.log is not self._log or not self._pending()

    def text(self) -> str:
        parts, pending = list(self._facts), self._pending()
        if pending and not self.is_final:
            done = len(self._awaited) - pending
            seconds = int(time.monotonic() - self._start) if self.is_latest else 0
            details = [f"{done} done"] * bool(done) + [f"{seconds} s"] * bool(seconds)
            progress = f" ({', '.join(details)})" * bool(details)
            parts.append(f"{count(pending, 'compile')} pending{progress}")
        elif ready := [graph for graph in self._awaited if graph.compiles]:
            compiling = duration(sum(graph.compile_seconds for graph in ready))
            parts.append(f"{count(len(ready), 'graph')} compiled since, in {compiling}")
        if loads := sum(graph.loads - before.loads for graph, before in self._before):
            parts.append(f"{count(loads, 'graph')} loaded from disk")
        parts += _why("uncompiled", [graph.cause for graph in self._graphs])
        notes = (
            note for graph, was in self._before for note in graph.notes if note not in was.notes
        )
        parts += dict.fromkeys(notes)
        return "magpy: " + " · ".join([*parts, *self._given_up])

    def _pending(self) -> int:
        return sum(graph.state == "compiling" for graph in self._awaited)


class _LastShown(threading.local):
    """By thread: on a subshell, each widget message fires the event that begins a cell."""

    filename: str | None = None
    cell_id: str | None = None


class Summaries:
    def __init__(self, shell: InteractiveShell, ticker: Ticker) -> None:
        self._shell = shell
        self._ticker = ticker
        self._log = session.log
        self._findings: dict[str, _Findings] = {}
        self._last_shown = _LastShown()
        self._latest: _Line | None = None  # of those that are kept up to date
        self._asked_for_compiler = False

    def begin_cell(self) -> None:
        self._last_shown.filename = self._last_shown.cell_id = None

    def name_cell(self, cell_id: str | None) -> None:
        """A front end's name for a cell outlasts an edit."""
        self._last_shown.cell_id = cell_id

    @contextlib.contextmanager
    def measuring(self, filename: str, settings: Settings, has_code: bool) -> Iterator[None]:
        """A cell without code (only magics and imports) counts only if it set the JIT going."""
        log, start, started = session.log, _Start(session.log), time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - started
            if session.log is not log:  # The cell reset the session.
                log, start = session.log, _Start(EventLog())
            if has_code or (log.hits, log.misses) != (start.hits, start.misses):
                make_line = self._record(filename, seconds, start, settings.options.verify)
                # %%timeit runs one body thousands of times.
                if not settings.quiet and filename != self._last_shown.filename:
                    self._last_shown.filename = filename
                    self._show_live(make_line())
            self.ask_for_compiler()

    def ask_for_compiler(self) -> None:
        """Say what to install, the first time that a graph is found to lack a compiler."""
        if self._asked_for_compiler:
            return
        for graph in session.log.graphs:
            if graph.cause and graph.cause.reason is Reason.NO_COMPILER:
                self._asked_for_compiler = True
                hint = graph.cause.reason.hint
                line = f"magpy: {graph.cause.message}, so graphs run uncompiled. {hint}"
                transient = {"display_id": new_display_id()}
                self._shell.display_pub.publish(_display_data(line), transient=transient)
                return

    def _record(
        self, filename: str, seconds: float, start: _Start, verifies: bool
    ) -> Callable[[], _Line]:
        log = session.log
        if log is not self._log:
            self._log, self._findings = log, {}
        source = cell_source(filename)
        found = self._findings.get(source) or _Findings()
        found.regions += log.regions[len(start.regions) :]
        found.graphs += log.graphs[start.graphs :]
        earlier = zip(log.regions, start.regions, strict=False)
        active = [region for region, was in earlier if _activity(region) != was]
        if found.regions or found.graphs:
            self._findings[source] = found

        regions = found.regions + active
        keys = {graph.key for graph in found.graphs}.union(*(one.graph_keys for one in regions))
        graphs = [graph for graph in log.graphs if graph.key in keys]
        uses, cell = start.mark.uses(log), self._last_shown.cell_id or source
        given_up = [(one.origin, one.gave_up) for one in regions if one.gave_up]
        met = {index for use in uses for index in use.record.breaks}
        # Plain Python meets no break, and mends none.
        is_plain = not uses or any(origin.is_top_level for origin, _ in given_up)
        if is_plain and (last := log.profiles.get(cell)) and last.run.identity == hash(source):
            met.update(last.breaks)
        is_compiling = start.is_compiling or any(
            graph.state == "compiling" or graph.compiles for graph in log.graphs[start.graphs :]
        )
        run = CellRun(
            label=source_label(filename),
            identity=hash(source),
            seconds=seconds,
            hits=log.hits - start.hits,
            misses=log.misses - start.misses,
            breaks=len(met),
            times=start.mark.times(log),
            gain=start.mark.gain(log, uses, is_compiling),
            tier=_main_tier(uses),
            graphs=slice(start.graphs, len(log.graphs)),
        )
        log.cells.append(run)
        log.cell_seconds += seconds
        log.cell_graph_seconds += run.times.graph
        log.cell_gain = log.cell_gain.plus(run.gain)
        misses = list(itertools.islice(reversed(log.recent_misses), run.misses))
        lost = {at: log.break_seconds[at] - sum(start.break_seconds[at : at + 1]) for at in met}
        log.note_profile(cell, Profile(filename, run, uses, misses, lost, given_up))
        verified = _verified(log) - start.verified if verifies else None
        return partial(_Line, run, graphs, regions, start, verified)

    def _show_live(self, line: _Line) -> None:
        publish, shown = self._shell.display_pub.publish, line.text()
        is_final, transient = line.is_final, {"display_id": new_display_id()}
        publish(_display_data(shown), transient=transient)
        if is_final or not hasattr(self._shell, "kernel"):  # A terminal can't update a line.
            return

        def update() -> bool:
            nonlocal shown
            is_final, text = line.is_final, line.text()
            if text != shown:
                shown = text
                publish(_display_data(text), transient=transient, update=True)
            return not is_final

        if self._latest is not None:
            self._latest.is_latest = False
        self._latest = line
        self._ticker.add(update)


def _display_data(line: str) -> dict[str, str]:
    style, classes = "font-size: 0.85em; opacity: 0.75", "tex2jax_ignore mathjax_ignore"
    return {"text/plain": line, "text/html": str(tag("div", line, style=style, class_=classes))}


def _verified(log: EventLog) -> int:
    return sum(graph.verified for graph in log.graphs)


def _activity(region: RegionLog) -> tuple[int, int, Cause | None, int]:
    return region.hits, region.misses, region.gave_up, region.timing_runs


def _main_tier(uses: list[Use]) -> Tier:
    longest = max(uses, key=lambda use: use.seconds, default=None)
    return longest.tier if longest and longest.hits else Tier.PYTHON


def _why(outcome: str, causes: Sequence[Cause | None]) -> Iterator[str]:
    messages = list(dict.fromkeys(cause.message for cause in causes if cause))
    if messages:
        first = " ".join(messages[0].split())
        if len(first) > MAX_REASON_LENGTH:
            first = first[:MAX_REASON_LENGTH] + "…"
        more = f" (and {len(messages) - 1} more)" if len(messages) > 1 else ""
        yield f"{outcome}: {first}{more}"
