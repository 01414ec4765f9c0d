"""The statistics in tabs, from stock widgets that ipywidgets 7.7 and 8 both have."""

from __future__ import annotations

import threading
import time
from typing import Any

import ipywidgets

from magpy_nb.notebook.inspector import Inspector
from magpy_nb.notebook.views import markup
from magpy_nb.notebook.views.report import TITLES, Report
from magpy_nb.report.stats import snapshot
from magpy_nb.runtime.session import session

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
TABS = (*TITLES, "Passes")
# A refresh holds the GIL, so it is followed by a pause this many times as long.
PAUSE_FACTOR = 100
MAX_PAUSE_SECONDS = 3


class Dashboard:
    """Only the tab in view is kept up to date."""

    def __init__(self) -> None:
        self.is_live = True
        self._headline = ipywidgets.HTML()
        self._pages = {title: ipywidgets.HTML() for title in TITLES}
        self._inspector = Inspector()
        graphs = ipywidgets.VBox([self._inspector.graph_page, self._pages["Graphs"]])
        contents = self._pages | {"Graphs": graphs, "Passes": self._inspector.passes_page}
        scrolling = {"max_height": "42em", "overflow": "auto", "display": "block"}
        self._tabs = ipywidgets.Tab([ipywidgets.Box([contents[t]], layout=scrolling) for t in TABS])
        for index, title in enumerate(TABS):
            self._tabs.set_title(index, title)
        self._tabs.observe(lambda _: self._refresh(), "selected_index")
        self._box = ipywidgets.VBox([self._headline, self._tabs])
        self._lock = threading.RLock()
        self._shown: object = None
        self._not_before = 0.0
        self._refresh()

    def bundle(self) -> dict[str, Any]:
        """Display data. A saved or converted notebook falls back on the HTML."""
        report = Report(snapshot(session.log))
        view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}
        return {"text/plain": report.text(), "text/html": str(report.html()), WIDGET_VIEW: view}

    def tick(self) -> bool:
        start = time.perf_counter()
        if self.is_live and start >= self._not_before and _progress() != self._shown:
            own_start = time.thread_time()
            self._refresh()
            spent = time.thread_time() - own_start
            self._not_before = start + min(PAUSE_FACTOR * spent, MAX_PAUSE_SECONDS)
        return self.is_live

    def _refresh(self) -> None:
        with self._lock:
            self._shown = _progress()
            report, title = Report(snapshot(session.log)), TABS[self._tabs.selected_index or 0]
            self._headline.value = markup.page(report.headline)
            self._tabs.layout.display = "none" if report.is_empty else None
            if title in self._pages:
                self._pages[title].value = report.page(title)
            if title in ("Graphs", "Passes"):
                self._inspector.offer(session.graphs.distinct())


def _progress() -> object:
    """Changes whenever there is something new to show."""
    log = session.log
    sizes = len(log.regions), len(log.breaks), log.cell_seconds
    return id(log), log.hits, log.misses, sizes, [graph.state for graph in log.graphs]
