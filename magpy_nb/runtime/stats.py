"""Snapshots of the event log, as counts and as tables."""

from __future__ import annotations

import copy
import linecache
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from magpy_nb.runtime.events import EventLog
from magpy_nb.trace.reasons import Cause, Origin

if TYPE_CHECKING:
    import pandas as pd

Row = tuple[Any, ...]

_PLACE = ("cell", "line", "function", "source")
_CAUSE = ("reason", "hint")
_REGION = ("kind", "hits", "misses", "records", "capture_seconds", "replay_seconds")
_GRAPH = ("key", "operations", "backend", "state", "compile_seconds")
COLUMNS = {
    "cells": ("cell", "seconds", "hits", "misses", "breaks"),
    "regions": _PLACE + _REGION + _CAUSE,
    "misses": (*_PLACE, "explanation"),
    "breaks": _PLACE + _CAUSE,
    "graphs": _PLACE + _GRAPH + _CAUSE,
}

# Each maps a code object's file name to a label such as "In[3]". A notebook adds its own.
cell_namers: list[Callable[[str], str | None]] = []


@dataclass(frozen=True)
class Stats:
    """What the JIT had done when `magpy_nb.stats()` was called.

    Attributes:
        hits: Runs of a region that were served from a record.
        misses: Runs of a region for which no record fitted.
        graphs: Distinct graphs, by content.
        compiles: Times that a backend compiled a graph.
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
        import pandas as pd

        return pd.DataFrame(tables(self)[kind], columns=list(COLUMNS[kind]))


def snapshot(live: EventLog) -> Stats:
    log = replace(
        live,
        regions=[copy.copy(region) for region in live.regions],
        graphs=[copy.copy(graph) for graph in live.graphs],
        breaks=live.breaks.copy(),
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

    return {
        "cells": [(run.label, run.seconds, run.hits, run.misses, run.breaks) for run in log.cells],
        "regions": [row(region, _REGION, region.gave_up) for region in log.regions],
        "misses": [(*place(miss.origin), miss.explanation) for miss in log.recent_misses],
        "breaks": [row(cause, (), cause) for cause in log.breaks],
        "graphs": [row(graph, _GRAPH, graph.cause) for graph in log.graphs],
    }


def source_label(filename: str) -> str:
    """The cell that `filename` stands for, or else the file name itself."""
    return next(filter(None, (namer(filename) for namer in cell_namers)), filename)


def _explain(cause: Cause | None) -> Row:
    return ("", "") if cause is None else (cause.message, cause.reason.hint)
