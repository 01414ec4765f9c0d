"""Snapshots of the event log, as counts and as tables."""

from __future__ import annotations

import copy
import linecache
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from magpy_nb.interrupts import import_slow_module
from magpy_nb.ir.reasons import Cause, Origin
from magpy_nb.report.events import CellRun, EventLog, GraphLog, RegionLog, Use
from magpy_nb.report.explanations import hint_for, source_text
from magpy_nb.report.labels import source_label
from magpy_nb.report.stretches import gain_of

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
    "breaks": (*_PLACE, *_CAUSE, "lost_seconds", "is_consequence"),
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
        breaks: Places where tensor work is split in two, or left to plain Python. One that a cell
            no longer meets doesn't count.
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
    records = live.records.copy()  # first, so that each one's region is among those copied
    regions = {id(one): replace(one, samples=one.samples.copy()) for one in live.regions.copy()}
    log = replace(
        live,
        account=copy.copy(live.account),
        regions=list(regions.values()),
        records=[replace(one, region=regions.get(id(one.region), one.region)) for one in records],
        graphs=[copy.copy(graph) for graph in live.graphs],
        breaks=live.breaks.copy(),
        break_seconds=live.break_seconds.copy(),
        mended_breaks=live.mended_breaks.copy(),
        recent_misses=live.recent_misses.copy(),
        cells=live.cells.copy(),
        profiles=live.profiles.copy(),
    )
    graphs = len({graph.key for graph in log.graphs})
    breaks = len(log.breaks) - len(log.mended_breaks)
    return Stats(log.hits, log.misses, graphs, log.compiles, breaks, log)


def break_families(log: EventLog, seconds: dict[int, float]) -> list[tuple[Cause, float, bool]]:
    """For breaks by their places in the log: each, its cost, and whether it is a consequence.

    A first cause is charged for its consequences, which follow it. The costliest comes first.
    """
    families: dict[object, list[tuple[Cause, float, bool]]] = {}
    for index, lost in seconds.items():
        cause = log.breaks[index]
        first = cause.first or cause
        key = first.reason, first.detail, source_text(first.origin)
        family = families.setdefault(key, [(first, 0.0, False)])
        family[0] = first, family[0][1] + lost, False
        family += [(cause, lost, True)] * (cause is not first)
    return [row for one in sorted(families.values(), key=lambda f: -f[0][1]) for row in one]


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
        speed_up = run.gain.speed_up(run.seconds)
        gains = compiling, speed_up and run.gain.net, speed_up
        return run.label, run.seconds, run.hits, run.misses, run.breaks, *run.times, *gains

    uses: dict[int, list[Use]] = {}
    for one in log.records:
        uses.setdefault(id(one.region), []).append(Use(one, one.hits, one.seconds, one.tier))

    def region_row(region: RegionLog) -> Row:
        gain = gain_of(uses.get(id(region), []))
        saved = gain.saved if gain.timed_hits else None
        lost = region.capture_seconds + region.miss_seconds + region.plain_seconds
        gains = region.compile_seconds, saved, lost if region.gave_up else 0.0
        return *row(region, _REGION, region.gave_up), *region.times[:3], *gains

    def graph_row(graph: GraphLog) -> Row:
        notes = "; ".join(graph.notes)
        cause = graph.schedule_cause
        history = graph.loads, len(graph.setbacks), notes
        schedules = graph.schedules, cause and (cause.detail or cause.message)
        return *row(graph, _GRAPH, graph.cause), *history, *schedules

    unmended = (at for at in range(len(log.breaks)) if at not in log.mended_breaks)
    breaks = break_families(log, {at: log.break_seconds[at] for at in unmended})
    return {
        "cells": list(map(cell_row, log.cells)),
        "regions": list(map(region_row, log.regions)),
        "misses": [(*place(miss.origin), miss.explanation) for miss in log.recent_misses],
        "breaks": [(*row(cause, (), cause), *rest) for cause, *rest in breaks],
        "graphs": list(map(graph_row, log.graphs)),
    }


def _explain(cause: Cause | None) -> Row:
    return ("", "") if cause is None else (cause.message, hint_for(cause))
