"""A cell under the magic behaves as it does without it."""

import contextlib
import threading

import pytest

import magpy_nb
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.builds import compiler as builds
from magpy_nb.runtime.session import session

MAGIC = "%%magpy --backend eager --wait --quiet\n"
SETUP = """
import asyncio
x = torch.arange(4.)
async def fetch(t):
    await asyncio.sleep(0)
    return t * 2
async def stream():
    yield x
def pick(t, i):
    return t.index_select(0, torch.tensor([i]))
"""

CELLS = {
    "last value": "y = x * 2\ny.sum()",
    "only a value": "x * 2",
    "value is None": "y = x * 2\nprint(y)",
    "value is not last": "x * 2\ny = x * 3",
    "value in a branch": "if x.dim() == 1:\n    x * 2",
    "value after a loop": "for i in range(3):\n    x = x + i\nx.sum()",
    "semicolon": "x.add_(1);",
    "semicolon and comment": "x.add_(1);  # hidden",
    "semicolon in a comment": "x.add_(1)  # shown;",
    "string": "y = x + 1\n'a note'\nz = __doc__\n'shown'",
    "empty": "",
    "comment": "# nothing",
    "await": "x = x + 1\ny = await fetch(x)\ny + 1",
    "awaited value": "await fetch(x)",
    "async comprehension": "y = [t + 1 async for t in stream()]\ny[0] * 2",
    "line magic": "y = x * 2\nnames = %who_ls Tensor\ny = y + 1\nnames",
    "shell command": "y = x * 2\nout = !echo {int(y.sum())}\nout[0]",
    "import": "y = x * 2\nfrom math import *\ny * pi",
    "future": "from __future__ import annotations\ndef f(t: Missing): pass\nf.__annotations__",
    "late global": "y = x * 2\nglobal y\ny + 1",
    "annotation": "y = x * 2\nz: int = 3\n__annotations__",
    "namespace": "y = x * 2\n[name for name in globals() if not name.isidentifier()]",
    "raises": "x.add_(1)\ny = pick(x, 9)\nx.add_(1)",
    "value raises": "x.add_(1)\n(x +\n pick(x, 9))",
    "raises in a loop": "for i in range(9):\n    y = pick(x, i)",
    "blank lines first": "\n\ny = pick(x, 9)",
    "does not parse": "x.add_(1)\ny = (x +",
    "does not compile": "x.add_(1)\nbreak\nx.add_(1)",
    "return in a loop": "for i in range(3):\n    x.add_(1)\n    return x",
}
INTERACTIVE_CELLS = [
    "x * 2\ny = x * 3\ny + 1",
    "x * 2\ny = x * 3",
    "y = x * 3\ny += 1",
    "for i in range(2):\n    x * i\nif x.dim():\n    x + 1",
]


def observe(notebook, source):
    notebook.shell.compile.reset_compiler_flags()
    notebook.run(SETUP)
    before = set(notebook.variables)
    outcome = notebook.attempt(source)
    error = outcome.error
    names = {name for name in notebook.variables.keys() - before if not name.startswith("_")}
    if isinstance(error, SyntaxError):
        failure = error.msg, error.lineno
    else:
        failure = error and (repr(error), outcome.frames)
    return {
        "value": repr(outcome.value),
        "shown": outcome.shown_values,
        "stdout": outcome.stdout,
        "failure": failure,
        "variables": {name: str(notebook.variables.pop(name)).split(" at ")[0] for name in names},
        "x": notebook.variables["x"].tolist(),
    }


def assert_same_as_plain(notebook, body):
    plain = observe(notebook, "# in place of the magic\n" + body)
    for _ in range(3):
        assert observe(notebook, MAGIC + body) == plain


@pytest.mark.parametrize("name", CELLS)
def test_same_as_plain(notebook, name):
    assert_same_as_plain(notebook, CELLS[name])


@pytest.mark.parametrize("mode", ["all", "last", "last_expr", "last_expr_or_assign", "none"])
def test_interactivity_is_respected(notebook, mode):
    notebook.shell.ast_node_interactivity = mode
    for body in INTERACTIVE_CELLS:
        assert_same_as_plain(notebook, body)
    assert magpy_nb.stats().hits > 0


def test_statements_and_last_value_are_one_region(notebook):
    outcome = notebook.run(MAGIC + "y = x.sin()\nz = y * 2\nz.sum()", times=3)
    assert outcome.value == (notebook.variables["x"].sin() * 2).sum()
    assert notebook.variables["_"] is outcome.value
    assert notebook.counts() == {"hits": 2, "graphs": 1, "breaks": 0}
    assert magpy_nb.stats().misses == 1


def test_statements_around_a_loop_are_regions_of_their_own(notebook):
    notebook.run(MAGIC + "y = x.sin()\nfor i in range(3):\n    y = y * 2\nz = y.cos()", times=2)
    # Each turn of the loop is a run of its region.
    assert notebook.counts() == {"hits": 1 + 5 + 1, "graphs": 3, "breaks": 0}


def test_statements_around_an_await_are_replayed(notebook):
    notebook.run("import asyncio")
    notebook.run(MAGIC + "y = x.sin()\nawait asyncio.sleep(0)\ny.cos()", times=2)
    assert notebook.counts() == {"hits": 2, "graphs": 2, "breaks": 0}


def test_rebuilt_model_and_redefined_class_compile_nothing(notebook):
    define = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)
    def forward(self, t):
        return self.layer(t).relu()
net = Net().requires_grad_(False)
"""
    notebook.run("def backend(graph, inputs):\n    return graph")
    for _ in range(3):
        notebook.run(define)
        outcome = notebook.run("%%magpy --backend backend --wait\nnet(x)", times=2)
        assert outcome.value.equal(notebook.run("net(x)").value)
    stats = magpy_nb.stats()
    assert (stats.graphs, stats.compiles, stats.breaks) == (1, 1, 0)
    assert stats.hits >= 3


def test_traceback_shows_the_cell_and_none_of_our_frames(notebook):
    outcome = notebook.attempt(MAGIC + "y = x + 1\nz = y @ torch.ones(3)")
    assert "----> 3 z = y @ torch.ones(3)" in outcome.stderr
    assert "magpy_nb" not in outcome.stderr


def test_history_keeps_the_cell_as_typed(notebook):
    notebook.run(MAGIC + "y = x + 1")
    assert notebook.shell.history_manager.input_hist_raw[-1] == MAGIC + "y = x + 1"


def test_commented_out_magic_is_off(notebook):
    notebook.run("# " + MAGIC + "y = x + 1", times=2)
    assert magpy_nb.stats().misses == 0


def test_cell_that_does_not_parse_leaves_the_next_one_plain(notebook):
    notebook.attempt(MAGIC + "y = (")
    notebook.run("y = x + 1")
    assert magpy_nb.stats().misses == 0
    assert "run_ast_nodes" not in vars(notebook.shell)


def test_silent_cell(notebook):
    assert notebook.run(MAGIC + "x + 1", times=2, silent=True).shown_values == []
    assert notebook.counts() == {"hits": 1, "graphs": 1, "breaks": 0}


def test_terminal_waits_for_the_body(notebook):
    assert notebook.shell.check_complete("%%magpy\n")[0] == "incomplete"
    assert notebook.shell.check_complete("%%magpy\ny = 1\n\n")[0] == "complete"


def test_capture_beneath(notebook):
    outcome = notebook.run(MAGIC + "%%capture out\ny = x + 1\nprint('done')", times=3)
    assert (outcome.stdout, notebook.variables["out"].stdout) == ("", "done\n")
    assert notebook.counts() == {"hits": 2, "graphs": 1, "breaks": 0}


# Beneath the magic, %%time compiles the cell's last expression as code of its own.
@pytest.mark.parametrize("header, regions", [("%%time\n" + MAGIC, 1), (MAGIC + "%%time\n", 2)])
def test_stacked_with_time(notebook, header, regions):
    outcome = notebook.run(header + "y = x + 1\ny.sum()", times=3)
    assert outcome.value == 10
    assert "Wall time" in outcome.stdout
    assert notebook.counts() == {"hits": 2 * regions, "graphs": regions, "breaks": 0}


def test_error_beneath_time_has_the_line_of_the_cell(notebook):
    outcome = notebook.attempt("%%time\n" + MAGIC + "y = x + 1\ny @ torch.ones(3)")
    assert outcome.frames[-1] == ("<module>", 4, "y @ torch.ones(3)")


def test_a_frozen_exception_passes_through_to_an_outer_magic(notebook):
    notebook.run("class Frozen(Exception):\n    __setattr__ = None")
    with pytest.raises(notebook.variables["Frozen"]):
        notebook.shell.run_cell_magic("magpy", "--backend eager", "y = x + 1\nraise Frozen")


def test_timeit_above_gives_one_summary(notebook):
    outcome = notebook.run("%%timeit -n 3 -r 2\n%%magpy --backend eager --wait\nx + 1")
    assert len(outcome.displays) == 1
    assert notebook.counts() == {"hits": 5, "graphs": 1, "breaks": 0}


def test_run_cell_magic(notebook):
    def run(body):
        return notebook.shell.run_cell_magic("magpy", "--backend eager --wait", body)

    assert [run("y = x + 1\ny.sum()") for _ in range(3)] == [10] * 3
    assert notebook.counts() == {"hits": 2, "graphs": 1, "breaks": 0}
    assert run("y.sum();  # hidden") is None
    assert all(name.isidentifier() for name in notebook.variables)
    with pytest.raises(ZeroDivisionError):
        run("1 / 0")


def test_compiling_starts_when_a_short_cell_ends(notebook, monkeypatch):
    asked = notebook.variables["asked"] = threading.Event()

    def compile(*_):
        asked.set()
        raise DeclinedError("this is a test")

    monkeypatch.setattr(builds.Worker, "compile", compile)
    monkeypatch.setattr(builds, "HEAD_START_SECONDS", 3600)
    monkeypatch.setattr("magpy_nb.policy.demand.MIN_OPERATIONS", 0)
    notebook.run("import torch\nx = torch.ones(3)")
    notebook.run("%%magpy\nfor _ in range(5):\n    x = x.sin()\nwas_early = asked.wait(0.5)")
    assert magpy_nb.stats().hits and not notebook.variables["was_early"]
    assert asked.wait(30)


def test_a_compile_that_a_reload_has_stopped_goes_on_at_the_next_hit(notebook, monkeypatch):
    asked = threading.Event()

    def compile(*_):
        asked.set()
        raise DeclinedError("this is a test")

    monkeypatch.setattr(builds.Worker, "compile", compile)
    monkeypatch.setattr(builds, "HEAD_START_SECONDS", 3600)
    monkeypatch.setattr("magpy_nb.policy.demand.MIN_OPERATIONS", 0)
    notebook.run(
        "import torch, magpy_nb\nx = torch.ones(3)\nsine = magpy_nb.compile(lambda: x.sin())"
    )
    notebook.run("sine(), sine()")
    notebook.run("%reload_ext magpy_nb")
    assert magpy_nb.stats().hits == 1 and not asked.is_set()
    notebook.run("sine()")
    session.note_idleness()
    assert asked.wait(30)


def test_off_drops_the_queue_and_wait_counts_what_is_in_it(notebook, monkeypatch):
    asked, counted = [], []

    def compile(*_):
        asked.append(None)
        raise DeclinedError("this is a test")

    def progress(label, total):
        counted.append(total)
        return contextlib.nullcontext(lambda note: None)

    monkeypatch.setattr(builds.Worker, "compile", compile)
    monkeypatch.setattr(builds, "HEAD_START_SECONDS", 3600)
    monkeypatch.setattr("magpy_nb.notebook.waiting.QUIET_SECONDS", -1)
    monkeypatch.setattr("magpy_nb.tools.display.progress", progress)
    notebook.run(
        "import torch, magpy_nb\nx = torch.ones(3)\nsine = magpy_nb.compile(lambda: x.sin())"
    )
    notebook.run("sine(), sine()\n%magpy off\n%magpy wait")
    assert magpy_nb.stats().hits == 1 and not asked and not counted
    notebook.run("sine()\n%magpy wait")
    assert len(asked) == 1 and counted == [1]
