"""Notes what the JIT did during a cell, and says so in one line under it."""

from __future__ import annotations

import contextlib
import html
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from IPython.core.interactiveshell import InteractiveShell

from magpy_nb.notebook.labels import cell_source
from magpy_nb.notebook.report import count, duration
from magpy_nb.runtime.events import CellRun, EventLog, GraphLog, RegionLog
from magpy_nb.runtime.session import session
from magpy_nb.runtime.stats import source_label
from magpy_nb.trace.reasons import Cause, Reason

MAX_REASON_LENGTH = 120


@dataclass(slots=True)
class _Findings:
    """What entered the log during any run of one cell. The log lists each of these only once."""

    regions: list[RegionLog] = field(default_factory=list)
    graphs: list[GraphLog] = field(default_factory=list)
    breaks: int = 0


class _Start:
    """Where the log stood when a cell began."""

    def __init__(self, log: EventLog) -> None:
        self.hits, self.misses = log.hits, log.misses
        self.graphs, self.breaks = len(log.graphs), len(log.breaks)
        self.regions = [_activity(region) for region in log.regions]


class Summaries:
    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._log = session.log
        self._findings: dict[str, _Findings] = {}
        self._last_shown: str | None = None
        self._asked_for_compiler = False

    def begin_cell(self) -> None:
        self._last_shown = None

    @contextlib.contextmanager
    def measuring(self, filename: str, quiet: bool, has_code: bool) -> Iterator[None]:
        """A cell without code (only magics and imports) counts only if it set the JIT going."""
        log, start, started = session.log, _Start(session.log), time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - started
            if session.log is not log:  # The cell reset the session.
                log, start = session.log, _Start(EventLog())
            if has_code or (log.hits, log.misses) != (start.hits, start.misses):
                line = self._record(filename, seconds, start)
                # %%timeit runs one body thousands of times.
                if not quiet and filename != self._last_shown:
                    self._last_shown = filename
                    self._show(line)
            self.ask_for_compiler()

    def ask_for_compiler(self) -> None:
        """Say what to install, the first time that a graph is found to lack a compiler."""
        if self._asked_for_compiler:
            return
        for graph in session.log.graphs:
            if graph.cause and graph.cause.reason is Reason.NO_COMPILER:
                self._asked_for_compiler = True
                hint = graph.cause.reason.hint
                self._show(f"magpy: {graph.cause.message}, so graphs run uncompiled. {hint}")
                return

    def _record(self, filename: str, seconds: float, start: _Start) -> str:
        log = session.log
        if log is not self._log:
            self._log, self._findings = log, {}
        source = cell_source(filename)
        found = self._findings.get(source) or _Findings()
        found.regions += log.regions[len(start.regions) :]
        found.graphs += log.graphs[start.graphs :]
        found.breaks += len(log.breaks) - start.breaks
        if found.regions or found.graphs or found.breaks:
            self._findings[source] = found
        hits, misses = log.hits - start.hits, log.misses - start.misses
        run = CellRun(source_label(filename), seconds, hits, misses, found.breaks)
        log.cells.append(run)

        earlier = zip(log.regions, start.regions, strict=False)
        regions = found.regions + [region for region, was in earlier if _activity(region) != was]
        origins = {region.origin for region in regions}
        graphs = found.graphs + [graph for graph in log.graphs if graph.origin in origins]
        parts = [
            duration(seconds),
            count(hits, "hit"),
            count(misses, "miss", "misses"),
            count(run.breaks, "break"),
        ]
        if pending := sum(graph.state == "compiling" for graph in log.graphs):
            parts.append(f"{count(pending, 'compile')} pending")
        parts += _why("uncompiled", [graph.cause for graph in graphs])
        parts += _why("plain Python", [region.gave_up for region in regions])
        return "magpy: " + " · ".join(parts)

    def _show(self, line: str) -> None:
        markup = f'<div style="font-size: 0.85em; opacity: 0.75">{html.escape(line)}</div>'
        self._shell.display_pub.publish({"text/plain": line, "text/html": markup})


def _activity(region: RegionLog) -> tuple[int, int, Cause | None]:
    return region.hits, region.misses, region.gave_up


def _why(outcome: str, causes: list[Cause | None]) -> Iterator[str]:
    messages = list(dict.fromkeys(cause.message for cause in causes if cause))
    if messages:
        first = " ".join(messages[0].split())
        if len(first) > MAX_REASON_LENGTH:
            first = first[:MAX_REASON_LENGTH] + "…"
        more = f" (and {len(messages) - 1} more)" if len(messages) > 1 else ""
        yield f"{outcome}: {first}{more}"
