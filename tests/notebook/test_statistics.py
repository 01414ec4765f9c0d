"""The summary line, `%magpy_stats` and the tables behind them."""

import html
import pickle
import re
import time

import ipywidgets
import pytest

import magpy_nb
from magpy_nb.backends.inductor.steps import Version
from magpy_nb.ir.reasons import Cause, Origin, Reason
from magpy_nb.notebook.ticker import Ticker
from magpy_nb.notebook.views import code, folding
from magpy_nb.notebook.views.folding import fold
from magpy_nb.notebook.views.tables import MAX_ROWS
from magpy_nb.notebook.widget import FROZEN, TABS, WIDGET_VIEW
from magpy_nb.report.events import GraphLog, Miss, RegionLog, Times
from magpy_nb.runtime.baselines import Baseline
from magpy_nb.runtime.session import session

MAGIC = "%%magpy --backend eager --wait\n"
BREAKING = "z = torch.from_numpy(y.numpy() + 1).cos()  # <script>alert(1)</script>"
HOSTILE = "<img src=x onerror=alert(1)>"
NET = """class Net(torch.nn.Module):
    def forward(self, t): return t * 2 if self.training else -t
model = Net()"""
ELSEWHERE = Origin("library.py", 1, "f")


class Shown:
    """A displayed widget, used as a browser would."""

    def __init__(self, notebook):
        view, self.data = notebook.run("%magpy_stats").displays
        known = getattr(ipywidgets.widgets.widget, "_instances", None) or ipywidgets.Widget.widgets
        self.headline, self.tabs = known[view[WIDGET_VIEW]["model_id"]].children

    def find(self, title, kind):
        self.tabs.selected_index = TABS.index(title)
        pending, found = [self.tabs.children[TABS.index(title)]], []
        while pending:
            found.append(pending.pop(0))
            pending += getattr(found[-1], "children", ())
        return [widget for widget in found if type(widget) is kind]

    def html(self, title):
        return "".join(widget.value for widget in self.find(title, ipywidgets.HTML))

    def text(self, title):
        return html.unescape(re.sub("<[^>]*>", "", self.html(title)))


def soon(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_summary_is_one_line_of_display_data(notebook):
    first, second = (notebook.run(MAGIC + "y = x + 1") for _ in range(2))
    start = r"magpy: [\d.]+ [mµ]?s · ([^·]* ms on [^·]*· )?"
    assert re.fullmatch(start + "0 hits · 1 miss · 0 breaks", *first.lines)
    assert re.fullmatch(start + r"\d+% in graphs · 1 hit · 0 misses · 0 breaks", *second.lines)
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


def test_summary_counts_a_break_in_each_cell_that_meets_it_until_it_is_mended(notebook):
    notebook.run("import os\ndef f(t): return t.sin() * (os.getpid() > 0)")
    for cell in "y = f(x)", "y = f(x)", "z = f(x) + 1":
        assert "· 1 break" in notebook.run(MAGIC + cell).lines[0]
    notebook.run("def f(t): return t.sin() * 2")
    for _ in range(2):
        assert "· 0 breaks" in notebook.run(MAGIC + "y = f(x)").lines[0]


def test_summary_counts_a_break_that_no_record_ends_at(notebook):
    cell = MAGIC + "y = x * 2\nos.getpid()\nx.to_sparse()\nz = y + 1"
    notebook.run("import os")
    assert all("· 1 break" in notebook.run(cell).lines[0] for _ in range(3))


def test_each_turn_counts_where_a_break_comes_before_its_tensor_work(notebook):
    notebook.run("import os; data = torch.ones(200, 2); w = torch.ones(2, requires_grad=True)")
    cell = MAGIC + "for rows in data.split(2):\n os.getpid()\n (rows * w).sum().backward()"
    notebook.run(cell, times=2)
    assert "· 101 hits · 0 misses" in notebook.run(cell).lines[0]


def test_summary_counts_only_the_cells_own_compiles(notebook):
    notebook.run(MAGIC + "y = x + 1", times=2)
    session.log.graphs[-1].state = "compiling"
    assert "pending" not in notebook.run(MAGIC + "y = x * 2").lines[0]
    assert notebook.run(MAGIC + "y = x + 1").lines[0].endswith("1 compile pending")


def test_only_the_latest_line_counts_seconds(notebook, monkeypatch):
    updates, sent, shell = [], [], notebook.shell
    monkeypatch.setattr(shell.display_pub, "publish", lambda data, **_: sent.append(data))
    monkeypatch.setattr(shell, "kernel", None, raising=False)
    monkeypatch.setattr(Ticker, "add", lambda _, update: updates.append(update))
    notebook.run(MAGIC + "y = x + 1", times=2)
    session.log.graphs[-1].state = "compiling"
    notebook.run(MAGIC + "y = x + 1", times=3)
    sent.clear()
    later = time.monotonic() + 5
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert [update() for update in updates] == [True] * 3
    assert len(sent) == 1 and re.search(r"pending \(\d+ s\)$", sent[0]["text/plain"])


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        ("for inputs, labels in batches: y = inputs + 1", "inputs"),
        ("for i, (inputs, labels) in enumerate(batches): y = labels + 1", "labels"),
        ("for inputs, *rest in batches: y = inputs + 1", "<the loop's item>[0]"),
        ("for pair in batches: magpy_nb.compile(model, backend='eager', wait=True)(pair[0])", "t"),
        ("for a, b in batches: magpy_nb.compile(g, backend='eager', wait=True)(a, last=b)", "last"),
    ],
)
def test_a_miss_names_the_users_variable(notebook, cell, name):
    notebook.run(f"""import magpy_nb\n{NET}
batches = [(torch.ones(n), torch.ones(n)) for n in (4, 4, 4, 3)]
g = torch.no_grad()(lambda first, last: last * 2)""")
    notebook.run(("" if "compile" in cell else MAGIC) + cell)
    assert f"`{name}.shape[0]` was 4, now 3" in set(magpy_nb.stats().to_frame("misses").explanation)


def test_a_dtype_that_changes_with_a_size_is_named_too(notebook):
    notebook.run(MAGIC + "y = x + 1")
    notebook.run("x = torch.ones(9).double()")
    notebook.run(MAGIC + "y = x + 1")
    explanation = magpy_nb.stats().to_frame("misses").explanation.iloc[-1]
    assert explanation.endswith("now 9, and its dtype was torch.float32, now torch.float64")


def test_missing_compiler_found_between_cells_is_said_once(notebook):
    cause = Cause(Reason.NO_COMPILER)
    session.log.graphs.append(GraphLog("key", ELSEWHERE, 1, "inductor", "uncompiled", cause=cause))
    (line,) = notebook.run("y = 1").lines
    assert "Install g++" in line
    assert notebook.run("y = 1").lines == []


def test_nothing_captured_says_how_to_start(notebook):
    _, data = notebook.run("%magpy_stats").displays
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

    shown = Shown(notebook)
    assert shown.data["text/plain"] + "\n" == text.stdout
    assert all(shown.html(title) in shown.data["text/html"] for title in TABS[:5])
    assert BREAKING in shown.text("Breaks")
    assert "<script>" not in shown.data["text/html"] + "".join(map(shown.html, TABS))


def test_the_users_text_stays_text_everywhere(notebook):
    notebook.run(f"""
class Loud:
    def __repr__(self): raise SystemExit
table = {{{HOSTILE!r}: 1}}
def f(t): return t.sin() * (2 if table[{HOSTILE!r}] else 3) if mode == 'a' else -t  # {HOSTILE}
f.__code__ = f.__code__.replace(co_qualname={HOSTILE!r})
mode = 'a'
""")
    cell = f"{MAGIC}for _ in range(3): table[{HOSTILE!r} + 'x'] = f(x).cos()  # {HOSTILE}"
    notebook.run(f"{MAGIC}y = x / x.sum().item()  # {HOSTILE}")
    notebook.run(cell, times=2)
    for value in (repr(HOSTILE), "Loud()"):
        notebook.run(f"mode = {value}"), notebook.run(cell)
    shown = Shown(notebook)
    assert [title for title in TABS if HOSTILE not in shown.text(title)] == ["Passes"]
    assert "<img" not in shown.data["text/html"] + "".join(map(shown.html, TABS))


@pytest.mark.parametrize(
    ("change", "explanation"),
    [
        ("x = torch.ones(16)", "`x.shape[0]` was 64, now 16"),
        ("model.eval()", "`model.training` was True, now False"),
        (NET.replace("2", "3"), "`Net` was redefined in In[4]"),
    ],
)
def test_a_miss_is_explained_in_the_users_words(notebook, change, explanation):
    notebook.run(f"{NET}\nx = torch.ones(64)")
    for source in (MAGIC + "model(x)", change, MAGIC + "model(x)"):
        notebook.run(source)
    assert magpy_nb.stats().to_frame("misses").explanation.tolist() == ["first run", explanation]


def test_the_latest_widget_follows_the_session(notebook):
    older, shown = Shown(notebook), Shown(notebook)
    assert "Put %%magpy" in shown.headline.value
    notebook.run(MAGIC + "y = x + 1", times=3)
    soon(lambda: "2 hits" in shown.headline.value)
    assert "Put %%magpy" in older.headline.value and FROZEN in older.headline.value
    assert FROZEN not in shown.headline.value
    assert "y = x + 1" in shown.text("Guards") and "x is float32[4] on cpu" in shown.text("Graphs")
    assert "y = a result of the graph" in shown.text("Graphs")
    notebook.run("%magpy reset")
    soon(lambda: "Put %%magpy" in shown.headline.value)
    assert "float32" not in shown.text("Graphs")


def test_breaks_are_ranked_by_the_time_between_their_graphs(notebook):
    notebook.run("import os, time")
    cell = "y = x.sin()\nos.getpid()\ny = y.cos()\ntime.sleep(0.2)\ny = y.exp()"
    notebook.run(MAGIC + cell, times=3)
    lost = magpy_nb.stats().to_frame("breaks").set_index("source").lost_seconds
    assert lost["time.sleep(0.2)"] >= 0.4
    text = Shown(notebook).text("Breaks")
    assert sorted(lost.index, key=text.index) == list(lost.sort_values(ascending=False).index)


def test_a_cells_time_is_accounted_for(notebook):
    notebook.run("import time\ndef slow(m, _): return lambda *t: (time.sleep(0.1), m(*t))[1]")
    notebook.run("%%magpy --backend slow --wait\ny = x.sin()\ntime.sleep(0.1)", times=3)
    stats = magpy_nb.stats()
    first, _, last = stats.to_frame("cells").itertuples()
    assert first.capture_seconds > 0 == last.capture_seconds == first.graph_seconds
    assert last.graph_seconds >= 0.1 and last.guard_seconds > 0 and last.effect_seconds > 0
    assert last.guard_seconds + last.graph_seconds + last.effect_seconds <= last.seconds - 0.1
    assert stats.to_frame("regions").graph_seconds.sum() >= 0.2


def test_tabs_are_filled_before_they_are_clicked(notebook):
    notebook.run(MAGIC + "y = x + 1", times=2)
    tabs = Shown(notebook).tabs
    assert TABS[tabs.selected_index] == "Source"
    assert "y = x + 1" in tabs.children[TABS.index("Timings")].children[0].value


def test_a_pass_that_rewrites_everything_shows_what_it_has_added():
    versions = [Version(name, f"{name}\n" * 2 * code.MAX_LINES) for name in ("before", "after")]
    assert "after" in code.step(versions, 1) and "before" not in code.step(versions, 1)


def test_passes_are_recorded_on_request_and_each_shows_a_change(notebook):
    notebook.run("tokens, table = torch.arange(3), torch.randn(4, 2)")
    notebook.run(MAGIC + "y = table[tokens].tanh() + torch.rand(2)")
    shown = Shown(notebook)
    (steps,), (button,) = (shown.find("Passes", k) for k in (ipywidgets.Select, ipywidgets.Button))
    assert steps.options == () and "press Record passes" in shown.text("Passes")
    button.click()
    soon(lambda: "lines" in shown.text("Passes") and steps.options)
    names = [label.partition(". ")[2] for label in steps.options]
    assert names[:2] == ["as captured", "trace to ATen"] and names[-1] == "generate code"
    assert {"fold checks into flags", "leave ops to eager"} < set(names)
    assert "convolve by matmul" not in names
    for steps.index in range(1, len(names)):
        added, removed = re.search(
            r"(\d+) lines? added, (\d+) removed", shown.text("Passes")
        ).groups()
        assert int(added) + int(removed) > 0
    assert 'extern "C"' in shown.text("Graphs")


@pytest.mark.parametrize("body", ["y = layers(x)", "y = x\n" + "y = y.sin() + x\n" * 500])
def test_no_level_of_a_drawing_is_long(notebook, body):
    notebook.run(f"""{NET}
layers = torch.nn.Sequential(*(torch.nn.Sequential(Net(), torch.nn.Tanh()) for _ in range(500)))""")
    notebook.run(MAGIC + body)
    (shared,) = session.graphs.distinct()
    pending = [root := fold(shared.graph)]
    assert root.nodes == list(range(1000))
    while pending:
        children = pending.pop().children
        assert len(children) <= folding.MAX_ROWS
        pending += children
    if "layers" in body:
        assert [(row.name, row.repeats) for row in root.children] == [("Sequential", 500)]
    assert len(Shown(notebook).html("Graphs")) < 1_000_000


def test_a_drawing_shows_a_value_that_skips_rows(notebook):
    notebook.run("def block(t): return t + t.sin().cos()")
    notebook.run(MAGIC + "y = block(x * 2)")
    outer, inner = re.findall("<svg.*?</svg>", Shown(notebook).html("Graphs"), re.DOTALL)
    assert (outer.count("<rect"), outer.count("<path")) == (2, 1)
    assert (inner.count("<rect"), inner.count("<path")) == (4, 4) and "its input" in inner


def test_the_log_is_bounded_after_a_million_iterations(notebook):
    def size_after(count):
        notebook.run(f"count = {count}")
        notebook.run(MAGIC + "for _ in range(count): y = x.neg()")
        return len(pickle.dumps(magpy_nb.stats()._log))

    assert size_after(250_000) + 2_000 > size_after(750_000)
    assert magpy_nb.stats().hits >= 999_999
    assert len(Shown(notebook).data["text/html"]) < 200_000


def test_long_table_is_cut_and_says_so(notebook):
    session.log.recent_misses.extend(Miss(ELSEWHERE, f"miss {n}.") for n in range(MAX_ROWS + 1))
    text = notebook.run("%magpy_stats --text").stdout
    assert "miss 0." not in text
    assert f"miss {MAX_ROWS}." in text
    assert f"{MAX_ROWS} of {MAX_ROWS + 1}" in text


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


def test_a_hit_does_not_claim_the_time_that_its_loop_spends_on_the_next_item():
    baseline = Baseline(seconds=10, is_lower_bound=False, replay_seconds=8)
    assert [baseline.credit(hit) for hit in (1, 9)] == [2, 1]


def test_where_sizes_vary_only_hits_like_those_that_were_timed_count():
    baseline = Baseline(4, False, 2, do_sizes_vary=True)
    assert [baseline.credit(seconds) for seconds in (1, 3, 0.01, 100)] == [1, 2, 0, 0]


def test_a_shared_graph_is_shown_with_the_guards_of_its_own_place(notebook):
    notebook.run("other = x + 1")
    notebook.run(MAGIC + "first = x.sin()"), notebook.run(MAGIC + "second = other.sin()")
    text = Shown(notebook).text("Graphs")
    assert "first = a result" in text and "other is" not in text


def test_a_compiled_module_is_located_in_the_users_code(notebook):
    notebook.run(f"import magpy_nb\n{NET}\nmagpy_nb.compile(model, backend='eager')(x)")
    for kind in ("regions", "graphs"):
        assert magpy_nb.stats().to_frame(kind)[["cell", "line"]].values.tolist() == [["In[2]", 3]]


def test_a_slice_is_named_as_it_was_written(notebook):
    notebook.run("data = torch.ones(20)")
    notebook.run(MAGIC + "for n in range(4, 7): y = data[: n + 1].sin()")
    assert "`data[:(n + 1)].shape[0]` was 5, now 6" in set(
        magpy_nb.stats().to_frame("misses").explanation
    )


def test_a_later_sample_takes_no_time_back_from_earlier_replays():
    log = RegionLog("loop", ELSEWHERE, replay_seconds=1)
    log.divide_replays(0, 1, 0)
    log.replay_seconds += 100
    before = log.times
    log.replay_seconds += 4
    log.divide_replays(2, 1, 1)
    assert before == Times(graph=101)
    assert log.times.plus(before, -1) == Times(guards=2, graph=1, effects=1)
