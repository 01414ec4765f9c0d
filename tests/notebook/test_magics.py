"""Flags, commands, defaults, help, completion and unloading."""

import pytest
from IPython.core.completer import provisionalcompleter
from IPython.core.error import UsageError
from versions import OUR_BACKENDS

import magpy_nb
from magpy_nb import torch_compat
from magpy_nb.notebook.flags import completions

COUNTING_BACKEND = """
runs = []
def counting(graph, inputs):
    return lambda *args: runs.append(1) or graph(*args)
"""


@pytest.mark.parametrize(
    ("header", "choices"),
    [
        ("%%magpy --fast", "--backend, --wait, --quiet, --fullgraph"),
        ("%%magpy --wait=no", "--backend, --wait"),
        ("%%magpy --backend nope", ", ".join(OUR_BACKENDS)),
        ("%%magpy --backend x", ", ".join(OUR_BACKENDS)),
        ("%%magpy --backend", ", ".join(OUR_BACKENDS)),
        ("%%magpy --backend 'eager", "No closing quotation"),
        ("%%time\n%%magpy --fast", "--backend, --wait"),
        ("%magpy on --fast", "--backend, --wait"),
        ("%magpy start", "on, off, reset, wait"),
        ("%magpy", "on, off, reset, wait"),
        ("%magpy off --quiet", "takes no arguments"),
        ("%magpy_stats --html", "--text"),
    ],
)
def test_bad_usage_lists_the_choices_and_runs_nothing(notebook, header, choices):
    outcome = notebook.attempt(header + "\nran = True")
    assert isinstance(outcome.shown_error, UsageError)
    assert choices in outcome.stderr
    assert "Traceback" not in outcome.stderr
    assert "ran" not in notebook.variables


@pytest.mark.parametrize("flag", ["--backend counting", "--backend=counting", "--backend {name}"])
def test_backend_from_a_variable(notebook, flag):
    notebook.run(COUNTING_BACKEND + "name = 'counting'")
    notebook.run(f"%%magpy --wait {flag}  # a comment\ny = x + 1", times=3)
    assert notebook.counts() == {"hits": 2, "graphs": 1, "breaks": 0}
    assert len(notebook.variables["runs"]) >= 2


def test_built_in_name_wins_over_a_variable(notebook):
    notebook.run("eager = torch.nn.ReLU()\nchoice = 'eager'")
    notebook.run("%%magpy --wait --backend eager\ny = x + 1")
    notebook.run("%%magpy --wait --backend choice\ny = x + 1")
    assert magpy_nb.stats().to_frame("graphs").backend.tolist() == ["eager"]


def test_fullgraph_fails_the_cell(notebook):
    cell = "%%magpy --backend eager --fullgraph\ny = torch.from_numpy(x.sin().numpy() + 1).cos()"
    assert isinstance(notebook.attempt(cell).error, magpy_nb.GraphBreakError)


def test_on_and_off(notebook):
    notebook.run("%magpy on --backend eager --wait")
    assert len(notebook.run("x + 1", times=3).displays) == 1
    assert notebook.counts() == {"hits": 2, "graphs": 1, "breaks": 0}
    assert notebook.run("%%magpy --backend eager --quiet\nz = 1").displays == []
    assert notebook.run("%magpy off").displays == []
    assert notebook.run("x + 1").displays == []
    assert magpy_nb.stats().hits == 2


def test_reset_forgets_records(notebook):
    cell = "%%magpy --backend eager --wait\ny = x + 1"
    notebook.run(cell, times=2)
    notebook.run("%magpy reset")
    assert notebook.counts() == {"hits": 0, "graphs": 0, "breaks": 0}
    assert "0 hits · 1 miss" in notebook.run(cell).lines[0]
    assert "0 hits · 0 misses" in notebook.run(cell + "\n%magpy reset").lines[0]


def test_wait_leaves_nothing_compiling(notebook):
    notebook.run(COUNTING_BACKEND)
    notebook.run("%%magpy --backend counting\ny = x + 1", times=3)
    notebook.run("%magpy wait")
    assert magpy_nb.stats().to_frame("graphs").state.tolist() == ["compiled"]


@pytest.mark.parametrize("backend", ["counting", "'counting'"])
def test_config_sets_defaults(notebook, backend):
    notebook.run(COUNTING_BACKEND)
    notebook.run(f"%config MagpyMagics.backend = {backend}")
    notebook.run("%config MagpyMagics.wait = True\n%config MagpyMagics.quiet = True")
    assert notebook.run("%%magpy\ny = x + 1", times=3).displays == []
    assert len(notebook.variables["runs"]) >= 2


@pytest.mark.parametrize(
    ("magic", "text"), [("%%magpy", "--fullgraph"), ("%magpy", "reset"), ("%magpy_stats", "--text")]
)
def test_help(notebook, magic, text):
    notebook.shell.display_page = False
    outcome = notebook.run(magic + "?")
    assert text in outcome.stdout + "".join(outcome.lines)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("%%magpy --w", "%%magpy --wait"),
        ("%%magpy --wait --f", "%%magpy --wait --fullgraph"),
        ("%%magpy --backend indu", "%%magpy --backend inductor"),
        ("%magpy res", "%magpy reset"),
        ("%magpy on --q", "%magpy on --quiet"),
        ("%magpy_stats --t", "%magpy_stats --text"),
    ],
)
def test_completion(notebook, line, expected):
    notebook.shell.Completer.use_jedi = False
    with provisionalcompleter():
        found = list(notebook.shell.Completer.completions(line, len(line)))
    assert expected in [line[: each.start] + each.text for each in found]


def test_script_is_refused_and_not_offered_without_torchscript(notebook, monkeypatch):
    monkeypatch.setattr(torch_compat, "script_trace", torch_compat.Missing("torch.jit.trace"))
    outcome = notebook.attempt("%%magpy --backend script\nran = True")
    assert isinstance(outcome.shown_error, UsageError) and "ran" not in notebook.variables
    assert "needs torch.jit.trace" in outcome.stderr
    with pytest.raises(ValueError, match=r"needs torch\.jit\.trace"):
        magpy_nb.compile(abs, backend="script")
    for line in ("%%magpy --backend ", "%magpy validate here --backend "):
        assert {"eager", "script"} & set(completions(line)) == {"eager"}


def test_unload_leaves_nothing(notebook):
    shell = notebook.shell

    def hooks():
        return (
            list(shell.input_transformer_manager.line_transforms),
            {event: list(callbacks) for event, callbacks in shell.events.callbacks.items()},
            set(shell.strdispatchers.get("complete_command").strs),
            list(shell.configurables),
            set(vars(shell)),
        )

    notebook.run("%magpy on --backend eager")
    notebook.run("%unload_ext magpy_nb")
    assert "magpy" not in repr(hooks()).lower()
    for cell in ("%%magpy\nx", "%magpy off", "%magpy_stats"):
        assert "not found" in notebook.attempt(cell).stderr
    assert notebook.run("x + 1").displays == []
    assert magpy_nb.stats().misses == 0


def test_reload_keeps_records(notebook):
    cell = "%%magpy --backend eager --wait\ny = x + 1"
    notebook.run(cell)
    notebook.run("%reload_ext magpy_nb")
    assert len(notebook.run(cell).displays) == 1
    assert notebook.counts() == {"hits": 1, "graphs": 1, "breaks": 0}
