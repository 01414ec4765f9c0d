"""A snapshot of the statistics, as pages of text and of HTML."""

from __future__ import annotations

import collections
import functools
from typing import Any

from magpy_nb.notebook.views import markup, overview, source
from magpy_nb.notebook.views.markup import Html, count
from magpy_nb.notebook.views.tables import Table
from magpy_nb.report.stats import COLUMNS, Stats, tables

HOW_TO_START = "Nothing has been captured yet. Put %%magpy on a cell that uses torch, and run it."
TITLES = ("Source", "Overview", "Guards", "Breaks", "Timings", "Graphs")
_TIMES = "guard_seconds graph_seconds effect_seconds capture_seconds compile_seconds"

Records = list[dict[str, Any]]


class Report:
    def __init__(self, stats: Stats) -> None:
        self._stats, self._log = stats, stats._log
        log = self._log
        self.is_empty = not (log.regions or log.graphs or log.breaks or log.recent_misses)
        counts = (
            count(stats.hits, "hit"),
            count(stats.misses, "miss", "misses"),
            count(stats.breaks, "break"),
            count(stats.graphs, "graph"),
            count(stats.compiles, "compile"),
            *([f"{log.loads:,} loaded from disk"] * bool(log.loads)),
        )
        self.headline = HOW_TO_START if self.is_empty else " · ".join(counts)

    def text(self) -> str:
        if self.is_empty:
            return self.headline
        parts = (table.text() for title in TITLES for table in self._tables(title))
        return "\n\n".join(
            [self.headline, overview.text(self._log), *source.text(self._log), *parts]
        )

    def html(self) -> Html:
        """All pages in one, for where there are no widgets."""
        pages = (
            markup.folded(title, self.pages[title], is_open=title in TITLES[:2])
            for title in (() if self.is_empty else TITLES)
        )
        return markup.page(markup.tag("div", self.headline), *pages)

    @functools.cached_property
    def pages(self) -> dict[str, Html]:
        return {title: self._page(title) for title in TITLES}

    def _page(self, title: str) -> Html:
        if title == "Source":
            return markup.page(source.html(self._log))
        if title == "Overview":
            return markup.page(overview.html(self._log))
        return markup.page(*(table.html() for table in self._tables(title)))

    @functools.cached_property
    def _records(self) -> dict[str, Records]:
        return {
            kind: [dict(zip(COLUMNS[kind], row, strict=True)) for row in rows]
            for kind, rows in tables(self._stats).items()
        }

    def _tables(self, title: str) -> list[Table]:
        records, place = self._records, "cell line source"
        regions = records["regions"]
        if title == "Guards":
            busiest = sorted(regions, key=lambda r: (-r["misses"], -r["hits"]))
            return [
                Table.of("Regions", busiest, f"{place} kind hits misses records", "No regions."),
                Table.of(
                    "Misses, the latest first",
                    _counted(records["misses"]),
                    f"{place} times explanation",
                    "No misses.",
                ),
            ]
        if title == "Breaks":
            shown = f"lost_seconds {place} reason hint"
            given_up = [region for region in regions if region["reason"]]
            uncompiled = [graph for graph in records["graphs"] if graph["reason"]]
            noted = [graph for graph in records["graphs"] if graph["note"]]
            breaks = [
                one | {"reason": source.FOLLOWS * one["is_consequence"] + one["reason"]}
                for one in records["breaks"]
            ]
            return [
                Table.of("Breaks", breaks, shown, "No breaks."),
                Table.of(
                    "Given up",
                    _by(given_up, "lost_seconds"),
                    shown,
                    "No region runs as plain Python.",
                ),
                Table.of(
                    "Uncompiled", uncompiled, f"{place} reason hint", "No graph runs uncompiled."
                ),
                *([Table.of("Trouble in compiling", noted, f"{place} note", "")] * bool(noted)),
            ]
        if title == "Timings":
            return [
                Table.of(
                    "Cells, the latest first",
                    records["cells"][::-1],
                    f"cell seconds speed_up hits misses {_TIMES}",
                    "No cell has run under %%magpy.",
                ),
                Table.of(
                    "Regions",
                    _by(regions, "replay_seconds"),
                    f"{place} hits {_TIMES} saved_seconds",
                    "No regions.",
                ),
            ]
        shown = f"{place} operations backend state compile_seconds"
        return [Table.of("Graphs", records["graphs"][::-1], shown, "No graphs.")] * (
            title == "Graphs"
        )


def _by(records: Records, column: str) -> Records:
    return sorted(records, key=lambda record: -record[column])


def _counted(misses: Records) -> Records:
    """Misses that say the same of one place are one row."""
    times = collections.Counter(tuple(miss.items()) for miss in reversed(misses))
    return [dict(miss, times=number) for miss, number in times.items()]
