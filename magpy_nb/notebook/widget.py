"""The statistics in tabs, from stock widgets that ipywidgets 7.7 and 8 both have."""

from __future__ import annotations

from typing import Any

import ipywidgets

from magpy_nb.notebook.report import Report, paragraph

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def bundle(report: Report) -> dict[str, Any]:
    """Display data for the widget. A saved or converted notebook falls back on the HTML."""
    data: dict[str, Any] = {"text/plain": report.text(), "text/html": report.html()}
    if report.sections:
        scrolling = ipywidgets.Layout(max_height="28em", overflow="auto")
        pages = [ipywidgets.HTML(section.html(), layout=scrolling) for section in report.sections]
        tabs = ipywidgets.Tab(children=pages)
        for index, section in enumerate(report.sections):
            tabs.set_title(index, section.title)
        box = ipywidgets.VBox([ipywidgets.HTML(paragraph(report.headline)), tabs])
        data[WIDGET_VIEW] = {"version_major": 2, "version_minor": 0, "model_id": box.model_id}
    return data
