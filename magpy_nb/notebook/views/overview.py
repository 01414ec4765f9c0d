"""Did it help? A few figures, and charts of the time per run."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator
from typing import NamedTuple

from magpy_nb.notebook.views import markup
from magpy_nb.notebook.views.chart import LEGEND, chart
from magpy_nb.notebook.views.markup import Html, count, duration, tag
from magpy_nb.report.events import CellRun, EventLog, Sample
from magpy_nb.report.gains import Totals
from magpy_nb.report.labels import source_label

MAX_CHARTS = 4
NOTICEABLE_SECONDS = 0.01
UNKNOWN = "n/a"


class Figure(NamedTuple):
    name: str
    value: str
    detail: str


def figures(log: EventLog) -> list[Figure]:
    totals = Totals.of(log)
    saved, cost = totals.times.saved, totals.cost_seconds
    capturing, hits = totals.times.capture, totals.timed_hits
    compiling = sum(graph.compile_seconds for graph in log.graphs)
    speed_up = totals.speed_up(totals.timed_seconds, is_net=False)
    measured = Figure("Speed-up", UNKNOWN, "too little has been timed")
    if speed_up is not None:
        measured = Figure("Speed-up", markup.ratio(speed_up), f"over {count(hits, 'timed hit')}")
    net = f"{duration(abs(saved - cost))} {'more' if saved >= cost else 'less'} than it has cost"
    has_waited = totals.waited_seconds >= NOTICEABLE_SECONDS
    waited = f"you waited {duration(totals.waited_seconds)}" if has_waited else "with no waiting"
    found = [
        measured,
        Figure("Time saved", "≥" * totals.is_lower_bound + duration(saved), net),
        Figure("Capturing", duration(capturing), f"for {count(log.misses, 'miss', 'misses')}"),
        Figure("Compiling", duration(compiling), waited),
        _break_even(totals),
    ]
    if log.cell_seconds > 0:
        share = max(1 - log.cell_jit_seconds / log.cell_seconds, 0)
        found.append(Figure("Plain Python", f"{share:.0%}", "of the time in finished cells"))
    return found


def _break_even(totals: Totals) -> Figure:
    hits = totals.hits_to_break_even()
    if hits is None:
        return Figure("Break-even", UNKNOWN, "no saving has been measured")
    rest = hits - totals.timed_hits
    return Figure(
        "Break-even",
        "≤" * totals.is_lower_bound + count(hits, "hit"),
        f"{rest:,} to go" if rest > 0 else "reached",
    )


def text(log: EventLog) -> str:
    lines = (f"{name:13}{value:>12}  {detail}" for name, value, detail in figures(log))
    return "\n  ".join(["Overview", *lines])


def html(log: EventLog) -> Html:
    flowing = "display: flex; flex-wrap: wrap; gap: 10px"
    parts = [tag("div", *map(_card, figures(log)), style=flowing)]
    ranked = sorted(_charts(log), key=lambda pair: -pair[0])[:MAX_CHARTS]
    if ranked:
        pictures = tag("div", *(chart(*arguments) for _, arguments in ranked), style=flowing)
        parts += [markup.heading("Time per run"), markup.legend(*LEGEND), pictures]
    return markup.join(*parts)


def _card(figure: Figure) -> Html:
    return tag(
        "div",
        tag("div", figure.name, style=markup.MUTED),
        tag("div", figure.value, style="font-size: 1.6em; font-weight: 600"),
        tag("div", figure.detail, style=f"font-size: 0.85em; {markup.MUTED}"),
        style="flex: 1 1 110px; padding: 8px 12px; border: 1px solid #8884; border-radius: 6px",
    )


def _charts(log: EventLog) -> Iterator[tuple[float, tuple[str, list[Sample], float | None]]]:
    """Each with the time that it accounts for. A cell's chart stands for its statements."""
    cells: dict[int, list[CellRun]] = {}
    for run in log.cells:
        cells.setdefault(run.identity, []).append(run)
    for runs in cells.values():
        if len(runs) > 1 and any(run.hits for run in runs):
            samples = [Sample(at, run.seconds, run.is_compiled) for at, run in enumerate(runs, 1)]
            plain = runs[-1].speed_up and runs[-1].seconds * runs[-1].speed_up.ratio
            yield (
                sum(run.seconds for run in runs),
                (f"{runs[-1].label}, whole cell", samples, plain),
            )
    for region in log.regions:
        if len(region.samples) > 1 and region.kind != "statements":
            filename, line, _ = region.origin
            place = f"{os.path.basename(source_label(filename))}, line {line}"
            title = f"{place}: {linecache.getline(filename, line).strip()}"
            yield region.replay_seconds, (title, list(region.samples), region.baseline_seconds)
