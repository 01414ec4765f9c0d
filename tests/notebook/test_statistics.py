"""The summary line, `%magpy_stats` and the tables behind them."""

import re

import ipywidgets
import pytest

import magpy_nb
from magpy_nb.notebook.report import MAX_ROWS
from magpy_nb.notebook.widget import WIDGET_VIEW
from magpy_nb.runtime.events import GraphLog, Miss
from magpy_nb.runtime.session import session
from magpy_nb.trace.reasons import Cause, Origin, Reason

MAGIC = "%%magpy --backend eager --wait\n"
BREAKING = "z = torch.from_numpy(y.numpy() + 1).cos()  # <script>alert(1)</script>"
ELSEWHERE = Origin("library.py", 1, "f")


def pages(data):
    """The HTML of each tab of a displayed widget, by title."""
    widgets = getattr(ipywidgets.widgets.widget, "_instances", None) or ipywidgets.Widget.widgets
    tabs = widgets[data[WIDGET_VIEW]["model_id"]].children[1]
    return {tabs.get_title(index): page.value for index, page in enumerate(tabs.children)}


def test_summary_is_one_line_of_display_data(notebook):
    first, second = (notebook.run(MAGIC + "y = x + 1") for _ in range(2))
    assert re.fullmatch(r"magpy: [\d.]+ m?s · 0 hits · 1 miss · 0 breaks", *first.lines)
    assert re.fullmatch(r"magpy: [\d.]+ m?s · 1 hit · 0 misses · 0 breaks", *second.lines)
    assert first.stdout + first.stderr == ""


def test_summary_counts_the_breaks_of_a_cell_on_every_run(notebook):
    for _ in range(3):
        (line,) = notebook.run(MAGIC + "y = x.sin()\n" + BREAKING).lines
        assert f"{magpy_nb.stats().breaks} break" in line
    assert magpy_nb.stats().breaks > 0
    assert "0 breaks" in notebook.run(MAGIC + "y = x + 1").lines[0]


def test_summary_says_why_a_graph_is_uncompiled(notebook):
    notebook.run("x.requires_grad_()")
    outcome = notebook.run("%%magpy --wait\ny = torch.ones(2).requires_grad_() * x[0]", times=2)
    assert "uncompiled: the backend can't compile it: a history starts" in outcome.lines[0]


def test_summary_says_why_a_region_is_plain_python(notebook):
    notebook.run("f = lambda t: t.sin()")
    with notebook.variables["torch"].autograd.set_detect_anomaly(True):
        outcome = notebook.run(MAGIC + "y = f(x)")
    assert "plain Python: anomaly detection is active" in outcome.lines[0]


def test_summary_counts_pending_compiles(notebook):
    session.log.graphs.append(GraphLog("key", ELSEWHERE, 1, "inductor", "compiling"))
    assert notebook.run(MAGIC + "y = 1").lines[0].endswith("1 compile pending")


def test_missing_compiler_found_between_cells_is_said_once(notebook):
    cause = Cause(Reason.NO_COMPILER)
    session.log.graphs.append(GraphLog("key", ELSEWHERE, 1, "inductor", "uncompiled", cause=cause))
    (line,) = notebook.run("y = 1").lines
    assert "Install g++" in line
    assert notebook.run("y = 1").lines == []


def test_nothing_captured_says_how_to_start(notebook):
    (data,) = notebook.run("%magpy_stats").displays
    assert "Put %%magpy on a cell" in data["text/html"]
    assert "Put %%magpy on a cell" in notebook.run("%magpy_stats --text").stdout


def test_widget_and_text_locate_a_break_and_explain_a_miss(notebook):
    notebook.run(f"def f(t):\n    y = t.sin()\n    {BREAKING}\n    return z")
    notebook.run(MAGIC + "f(x)")
    notebook.run("x = torch.arange(7.)")
    notebook.run(MAGIC + "f(x)")
    stats = magpy_nb.stats()
    found = stats.to_frame("breaks").iloc[0]
    assert (found.cell, found.line, found.function, found.source) == ("In[2]", 3, "f", BREAKING)
    assert stats.to_frame("misses").explanation.str.contains("7").any()

    text = notebook.run("%magpy_stats --text")
    assert text.displays == []
    assert all(part in text.stdout for part in ("In[2]", BREAKING, found.reason, found.hint))

    (data,) = notebook.run("%magpy_stats").displays
    tabs = pages(data)
    assert list(tabs) == ["Cells", "Regions", "Misses", "Breaks", "Graphs"]
    assert data["text/plain"] + "\n" == text.stdout
    assert all(page in data["text/html"] for page in tabs.values())
    assert "&lt;script&gt;" in tabs["Breaks"]
    assert "<script>" not in data["text/html"]


def test_long_table_is_cut_and_says_so(notebook):
    session.log.recent_misses.extend(Miss(ELSEWHERE, f"miss {n}.") for n in range(MAX_ROWS + 1))
    text = notebook.run("%magpy_stats --text").stdout
    assert "miss 0." not in text
    assert f"miss {MAX_ROWS}." in text
    assert f"The last {MAX_ROWS} of {MAX_ROWS + 1}" in text


def test_cells_table_includes_quiet_and_failed_cells(notebook):
    notebook.run("%%magpy --backend eager --wait --quiet\ny = x + 1", times=2)
    notebook.attempt(MAGIC + "1 / 0")
    cells = magpy_nb.stats().to_frame("cells")
    assert cells.cell.tolist() == ["In[2]", "In[3]", "In[4]"]
    assert cells.hits.tolist() == [0, 1, 0]


@pytest.mark.parametrize("kind", ["cells", "regions", "misses", "breaks", "graphs"])
def test_empty_table_has_its_columns(kind):
    frame = magpy_nb.stats().to_frame(kind)
    assert frame.empty
    assert "cell" in frame.columns
