"""A folded graph as SVG: a row for each op or call, in order, and arcs for what skips rows."""

from __future__ import annotations

import linecache
from typing import Any

from magpy_nb.ir.graph import Graph, refs_in
from magpy_nb.notebook.views import markup
from magpy_nb.notebook.views.folding import Group, fold
from magpy_nb.notebook.views.markup import Html, count, tag

ROW, BOX_HEIGHT, BOX_WIDTH, ARCS_WIDTH, WIDTH = 32, 22, 200, 70, 860
MAX_NAME, MAX_SOURCE = 27, 56
# Past this many, calls are left folded.
MAX_PICTURES = 80


def draw(graph: Graph) -> Html:
    return _Drawing(graph).level(fold(graph))


class _Drawing:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._drawn: set[Any] = set()

    def level(self, group: Group) -> Html:
        """Its own picture, and under that those of its calls. Like calls are drawn once."""
        parts = [self._picture(group.children)]
        for child in group.children:
            likeness = child.name, *(self._graph.nodes[at].op for at in child.nodes)
            if child.children and likeness not in self._drawn and len(self._drawn) < MAX_PICTURES:
                self._drawn.add(likeness)
                inside = tag("div", self.level(child), style="border-left: 2px solid #8884")
                is_most = 2 * len(child.nodes) > len(self._graph.nodes)
                parts.append(markup.folded(f"Inside {child.name}", inside, is_open=is_most))
        return tag("div", *parts, style="margin-left: 0.6em")

    def _picture(self, rows: list[Group]) -> Html:
        first = len(self._graph.inputs)
        # Row 0 stands for the results of earlier ops. The graph's own inputs are left out.
        row_of = {first + node: at for at, row in enumerate(rows, 1) for node in row.nodes}
        nodes = ((at, self._graph.nodes[n]) for at, row in enumerate(rows, 1) for n in row.nodes)
        edges = {
            (row_of.get(ref.index, 0), at)
            for at, node in nodes
            for ref in refs_in((node.args, node.kwargs))
            if ref.index >= first and row_of.get(ref.index) != at
        }
        rows = [Group("its input", []), *rows]
        skipped = all(source for source, _ in edges)
        parts = [_edge(source - skipped, target - skipped) for source, target in sorted(edges)]
        sources = ["", *map(self._source, rows[skipped:])]
        for at, row in enumerate(rows[skipped:]):
            parts.append(
                self._row(row, at, "" if sources[at] == sources[at + 1] else sources[at + 1])
            )
        height = (len(rows) - skipped) * ROW
        return tag("svg", *parts, width=WIDTH, height=height, style="display: block")

    def _source(self, row: Group) -> str:
        origin = self._graph.nodes[row.nodes[0]].origin if row.nodes and not row.children else None
        return linecache.getline(origin.filename, origin.line).strip() if origin else ""

    def _row(self, row: Group, at: int, source: str) -> Html:
        nodes = [self._graph.nodes[index] for index in row.nodes]
        name = _clipped(row.name, MAX_NAME - 4 * (row.repeats > 1))
        name += f" x{row.repeats}" * (row.repeats > 1)
        shape = next((node.shape for node in reversed(nodes) if node.shape is not None), None)
        detail = count(len(nodes), "op") if row.children else _clipped(source, MAX_SOURCE)
        colour = markup.PURPLE if row.children else markup.BLUE if nodes else markup.GREY
        top, right = at * ROW + 2, BOX_WIDTH
        box = {"x": ARCS_WIDTH, "y": top, "width": BOX_WIDTH, "height": BOX_HEIGHT, "rx": 5}
        look = {"y": top + 15, "fill": "currentColor", "style": markup.MONOSPACE}
        return tag(
            "g",
            tag("title", f"{row.name}\n{self._source(row)}"),
            tag("rect", **box, fill=colour, fill_opacity=0.16, stroke=colour),
            tag("text", name, x=ARCS_WIDTH + BOX_WIDTH // 2, text_anchor="middle", **look),
            tag(
                "text", "" if shape is None else str(list(shape)), x=ARCS_WIDTH + right + 12, **look
            ),
            tag("text", detail, x=ARCS_WIDTH + right + 160, opacity=0.65, **look),
        )


def _edge(source: int, target: int) -> Html:
    start, end = source * ROW + 2, target * ROW + 2
    if target == source + 1:
        x = ARCS_WIDTH + BOX_WIDTH // 2
        path = f"M{x} {start + BOX_HEIGHT}V{end}m-3 -4l3 4l3 -4"
    else:
        bend = ARCS_WIDTH - min(12 + 9 * (target - source), ARCS_WIDTH + 15)
        start, end = start + 14, end + 8
        path = (
            f"M{ARCS_WIDTH} {start}C{bend} {start} {bend} {end} {ARCS_WIDTH} {end}m-5 -3l5 3l-5 3"
        )
    return tag("path", d=path, fill="none", stroke=markup.GREY)


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"
