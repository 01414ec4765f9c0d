"""The statistics in tabs, from stock widgets that ipywidgets 7.7 and 8 both have."""

from __future__ import annotations

import threading
import time
import uuid

import ipywidgets
from IPython.core.interactiveshell import InteractiveShell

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
FROZEN = "These figures no longer change: a later %magpy_stats has taken over."
# A widget dies with its kernel, so a copy in plain HTML follows it. Each has a style that hides the
# other. The widget's works only while it lives, and the copy's only on a widget that doesn't.
_HIDE_COPY = "<style>.{0}-copy {{display: none}}</style>"
_HIDE_DEAD_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ * .{0}-copy):not(:has(.{0})) {{display: none}}</style>"
)


class Dashboard:
    """All tabs are kept up to date, since a busy kernel may not hear which one is in view."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.is_live = True
        self._shell, self._name = shell, f"magpy-{uuid.uuid4().hex}"
        self._headline = ipywidgets.HTML()
        self._pages = {title: ipywidgets.HTML() for title in TITLES}
        self._inspector = Inspector()
        graphs = ipywidgets.VBox([self._inspector.graph_page, self._pages["Graphs"]])
        contents = self._pages | {"Graphs": graphs, "Passes": self._inspector.passes_page}
        scrolling = {"max_height": "42em", "overflow": "auto", "display": "block"}
        self._tabs = ipywidgets.Tab([ipywidgets.Box([contents[t]], layout=scrolling) for t in TABS])
        for index, title in enumerate(TABS):
            self._tabs.set_title(index, title)
        self._tabs.selected_index = TABS.index("Source" if session.log.profiles else "Overview")
        box = self._box = ipywidgets.VBox([self._headline, self._tabs])
        box.add_class(self._name)
        self._lock = threading.RLock()
        self._not_before = 0.0
        self._refresh()
        view = {"version_major": 2, "version_minor": 0, "model_id": box.model_id}
        shell.display_pub.publish({"text/plain": "", WIDGET_VIEW: view})
        self._publish_copy(is_update=False)

    def tick(self) -> bool:
        start = time.perf_counter()
        with self._lock:
            if self.is_live and start >= self._not_before:
                own_start = time.thread_time()
                if _progress() != self._shown:
                    self._refresh()
                elif self._copied is not self._report:  # The copy waits for a quiet moment.
                    self._publish_copy(is_update=True)
                spent = time.thread_time() - own_start
                self._not_before = start + min(PAUSE_FACTOR * spent, MAX_PAUSE_SECONDS)
        return self.is_live

    def end_cell(self) -> None:
        """A program that runs a notebook offers no input, and hears nothing between its cells."""
        request = getattr(self._shell, "parent_header", None) or {}
        if request.get("content", {}).get("allow_stdin") is False and _progress() != self._shown:
            with self._lock:
                self._refresh()
                self._publish_copy(is_update=True)

    def freeze(self) -> None:
        with self._lock:
            self.is_live = False
            self._refresh()
            self._publish_copy(is_update=True)

    def _refresh(self) -> None:
        self._shown = _progress()
        report = self._report = Report(snapshot(session.log))
        style = markup.Html(_HIDE_COPY.format(self._name))
        mark = "" if self.is_live else markup.note(FROZEN)
        self._headline.value = markup.page(style, report.headline, mark)
        self._tabs.layout.display = "none" if report.is_empty else None
        for title, page in self._pages.items():
            page.value = report.pages[title]
        self._inspector.offer(session.graphs.distinct())

    def _publish_copy(self, is_update: bool) -> None:
        report = self._copied = self._report
        if is_update and not hasattr(self._shell, "kernel"):  # A terminal can't update its output.
            return
        style = markup.Html(_HIDE_DEAD_WIDGET.format(self._name))
        html = markup.tag("div", style, report.html(), class_=f"{self._name}-copy")
        data = {"text/plain": report.text(), "text/html": str(html)}
        self._shell.display_pub.publish(
            data, transient={"display_id": self._name}, update=is_update
        )


def _progress() -> object:
    """Changes whenever there is something new to show."""
    log = session.log
    sizes = len(log.regions), len(log.breaks), log.cell_seconds
    return id(log), log.hits, log.misses, sizes, [graph.state for graph in log.graphs]
