"""Snapshots of the event log, as counts and as tables."""

from __future__ import annotations

import copy
import linecache
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from magpy_nb.interrupts import import_slow_module
from magpy_nb.ir.reasons import Cause, Origin
from magpy_nb.report.events import CellRun, EventLog, GraphLog, RegionLog
from magpy_nb.report.labels import source_label

if TYPE_CHECKING:
    import pandas as pd

Row = tuple[Any, ...]

_PLACE = ("cell", "line", "function", "source")
_CAUSE = ("reason", "hint")
_REGION = ("kind", "hits", "misses", "records", "capture_seconds", "replay_seconds")
_GRAPH = ("key", "operations", "backend", "state", "compile_seconds", "verified")
_SCHEDULES = ("schedules", "schedule_reason")
_PARTS = ("guard_seconds", "graph_seconds", "effect_seconds")
_GAINS = ("compile_seconds", "saved_seconds")
COLUMNS = {
    "cells": (
        *("cell", "seconds", "hits", "misses", "breaks"),
        *(*_PARTS, "capture_seconds", *_GAINS, "speed_up"),
    ),
    "regions": _PLACE + _REGION + _CAUSE + _PARTS + _GAINS + ("lost_seconds",),
    "misses": (*_PLACE, "explanation"),
    "breaks": (*_PLACE, *_CAUSE, "lost_seconds"),
    "graphs": _PLACE + _GRAPH + _CAUSE + ("loads", "retries", "note", *_SCHEDULES),
}


@dataclass(frozen=True)
class Stats:
    """What the JIT had done when `magpy_nb.stats()` was called.

    Attributes:
        hits: Runs of a region that were served from a record.
        misses: Runs of a region for which no record fitted.
        graphs: Distinct graphs, by content.
        compiles: Times that a backend compiled a graph. One from the disk cache doesn't count.
        breaks: Places where tensor work is split in two, or left to plain Python.
    """

    hits: int
    misses: int
    graphs: int
    compiles: int
    breaks: int
    _log: EventLog = field(repr=False, compare=False)

    def to_frame(self, kind: str) -> pd.DataFrame:
        """Return the table of "cells", "regions", "misses", "breaks" or "graphs"."""
        if kind not in COLUMNS:
            raise ValueError(f"unknown kind {kind!r}; choose from {', '.join(COLUMNS)}")
        pandas = import_slow_module("pandas")
        frame: pd.DataFrame = pandas.DataFrame(tables(self)[kind], columns=list(COLUMNS[kind]))
        return frame


def snapshot(live: EventLog) -> Stats:
    log = replace(
        live,
        regions=[replace(region, samples=region.samples.copy()) for region in live.regions],
        graphs=[copy.copy(graph) for graph in live.graphs],
        breaks=live.breaks.copy(),
        break_seconds=live.break_seconds.copy(),
        break_counts=live.break_counts.copy(),
        recent_misses=live.recent_misses.copy(),
        cells=live.cells.copy(),
    )
    graphs = len({graph.key for graph in log.graphs})
    return Stats(log.hits, log.misses, graphs, log.compiles, len(log.breaks), log)


def tables(stats: Stats) -> dict[str, list[Row]]:
    """The rows of each table, in the order of `COLUMNS`."""
    log = stats._log
    labels: dict[str, str] = {}

    def place(origin: Origin | None) -> Row:
        if origin is None:
            return (None,) * len(_PLACE)
        filename, line, function = origin
        if filename not in labels:
            labels[filename] = source_label(filename)
        return labels[filename], line, function, linecache.getline(filename, line).strip()

    def row(entry: Any, names: tuple[str, ...], cause: Cause | None) -> Row:
        return *place(entry.origin), *(getattr(entry, name) for name in names), *_explain(cause)

    def cell_row(run: CellRun) -> Row:
        compiling = sum(graph.compile_seconds for graph in log.graphs[run.graphs])
        gains = compiling, run.times.saved, run.speed_up and run.speed_up.ratio
        return run.label, run.seconds, run.hits, run.misses, run.breaks, *run.times[:4], *gains

    def region_row(region: RegionLog) -> Row:
        lost = region.capture_seconds + region.miss_seconds + region.plain_seconds
        gains = region.compile_seconds, region.saved_seconds, lost if region.gave_up else 0.0
        return *row(region, _REGION, region.gave_up), *region.times[:3], *gains

    def graph_row(graph: GraphLog) -> Row:
        notes = "; ".join(graph.notes)
        cause = graph.schedule_cause
        history = graph.loads, len(graph.setbacks), notes
        schedules = graph.schedules, cause and (cause.detail or cause.message)
        return *row(graph, _GRAPH, graph.cause), *history, *schedules

    breaks = zip(log.breaks, log.break_seconds, strict=False)
    return {
        "cells": list(map(cell_row, log.cells)),
        "regions": list(map(region_row, log.regions)),
        "misses": [(*place(miss.origin), miss.explanation) for miss in log.recent_misses],
        "breaks": [(*row(cause, (), cause), seconds) for cause, seconds in breaks],
        "graphs": list(map(graph_row, log.graphs)),
    }


def _explain(cause: Cause | None) -> Row:
    return ("", "") if cause is None else (cause.message, cause.reason.hint)
