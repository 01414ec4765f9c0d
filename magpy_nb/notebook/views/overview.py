"""Did it help? A few figures, and charts of the time per run."""

from __future__ import annotations

import linecache
import os
from collections.abc import Iterator
from typing import NamedTuple

from magpy_nb.notebook.views import markup
from magpy_nb.notebook.views.chart import chart
from magpy_nb.notebook.views.markup import Html, count, duration, tag
from magpy_nb.report.events import CellRun, EventLog, Sample
from magpy_nb.report.gains import TOLERANCE
from magpy_nb.report.labels import source_label
from magpy_nb.report.stretches import Mark

MAX_CHARTS = 4
NOTICEABLE_SECONDS = 0.01
UNKNOWN = "n/a"


class Figure(NamedTuple):
    name: str
    value: str
    detail: str


def outcome(run: CellRun) -> list[str]:
    """A cell's time, how that compares with plain Python's, and its share in graphs."""
    gain, seconds = run.gain, run.seconds
    parts, (cost, kind) = [duration(seconds)], gain.largest_cost
    speed_up, costs = gain.speed_up(seconds), f"{duration(cost)} on {kind}"
    if speed_up is not None:
        slower = f": slower, with {costs}" * gain.is_loss(seconds)
        parts.append(f"{markup.ratio(speed_up)} eager's speed{slower}")
    elif cost > max(NOTICEABLE_SECONDS, TOLERANCE * seconds):
        parts.append("slower than eager, with " * gain.is_loss(seconds) + costs)
    return parts + [f"{run.times.graph / (seconds or 1):.0%} in graphs"] * bool(run.hits)


def figures(log: EventLog) -> list[Figure]:
    """The gain is that of finished cells. With none, it is that of compiled functions."""
    start, seconds = Mark(EventLog()), log.cell_seconds
    whole = start.gain(log, start.uses(log))
    gain = log.cell_gain if log.cells else whole
    speed_up = gain.speed_up(seconds)
    is_known = gain._replace(untimed=0).speed_up(seconds) or gain.is_loss(seconds)
    is_known = is_known or (gain.timed_hits and not log.cells)
    untimed = "too little was timed against plain Python"
    net = f"after {duration(gain.cost)} of costs" if is_known else untimed
    if is_known and gain.untimed > TOLERANCE * seconds:
        net += f", and without {duration(gain.untimed)} in untimed hits"
    compiling = sum(graph.compile_seconds for graph in log.graphs)
    has_waited = whole.waiting >= NOTICEABLE_SECONDS
    waited = f"you waited {duration(whole.waiting)}" if has_waited else "with no waiting"
    found = [
        Figure("Time saved", duration(gain.net) if is_known else UNKNOWN, net),
        Figure(
            "Capturing", duration(whole.capturing), f"for {count(log.misses, 'miss', 'misses')}"
        ),
        Figure("Compiling", duration(compiling), waited),
    ]
    if is_known:
        found.append(_break_even(gain.hits_to_break_even()))
    if seconds > 0:
        cells = f"of {duration(seconds)} in finished cells"
        ratio = (markup.ratio(speed_up), cells) if speed_up else (UNKNOWN, untimed)
        found.insert(0, Figure("Speed-up", *ratio))
        found.append(Figure("In graphs", f"{log.cell_graph_seconds / seconds:.0%}", cells))
    return found


def _break_even(hits: int | None) -> Figure:
    if hits is None:
        return Figure("Break-even", UNKNOWN, "no timed hit has saved anything")
    if not hits:
        return Figure("Break-even", "reached", "with all costs counted")
    return Figure("Break-even", count(hits, "hit"), "to go")


def text(log: EventLog) -> str:
    lines = (f"{name:13}{value:>12}  {detail}" for name, value, detail in figures(log))
    return "\n  ".join(["Overview", *lines])


def html(log: EventLog) -> Html:
    flowing = "display: flex; flex-wrap: wrap; gap: 10px"
    parts = [tag("div", *map(_card, figures(log)), style=flowing)]
    ranked = sorted(_charts(log), key=lambda pair: -pair[0])[:MAX_CHARTS]
    if ranked:
        pictures = tag("div", *(chart(*arguments) for _, arguments in ranked), style=flowing)
        legend = markup.legend(*markup.TIERS.values())
        dashes = markup.note("A dashed line is the time without the JIT.")
        parts += [markup.heading("Time per run"), legend, pictures, dashes]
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
            samples = [Sample(at, run.seconds, run.tier) for at, run in enumerate(runs, 1)]
            ratio = runs[-1].gain.speed_up(runs[-1].seconds)
            plain = ratio and ratio * runs[-1].seconds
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
