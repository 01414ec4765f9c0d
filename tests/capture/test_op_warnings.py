"""A warning from a tensor op comes on every run that gives it in eager, from the same line."""

import subprocess
import sys
import warnings

import pytest
import torch
from harness import Pair, counts, explanations

from magpy_nb.capture.state.listener import Listener

SHOW = """
    import warnings
    warnings.showwarning = lambda text, kind, file, line, *_: print(kind, file, line, text)
"""
OPS = {
    "beneath the dispatcher": "h[:1].std()",
    "above it": "torch.tensor(h)",
    "when it writes": "torch.std(x[:1], 0, out=h[0])",
}


@pytest.fixture(autouse=True)
def own_filters():
    with warnings.catch_warnings():
        yield


def program(op, action, **options):
    warnings.simplefilter(action)
    return Pair(SHOW, **options).change(f"def run():\n h = x * 2\n y = {op}\n return y.isnan()")


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("first", ["always", "default", "ignore"])
def test_every_run_follows_the_filters_of_its_time(op, first):
    pair = program(OPS[op], first).run(4)
    hits = 2 if op == "when it writes" else 3
    pair.expect(hits, graphs=2, breaks=1)
    warnings.simplefilter("always")
    pair.run(2).expect(hits + 2, graphs=2, breaks=1)
    warnings.simplefilter("error")
    pair.run(1, raises=UserWarning)


@pytest.mark.parametrize("op", OPS)
def test_an_error_filter_raises_in_the_capture_too(op):
    pair = program(OPS[op], "error").run(1, raises=UserWarning)
    warnings.simplefilter("always")
    pair.run(4)
    assert counts()["hits"] >= 2 and counts()["breaks"] == 1


def test_a_warning_that_python_has_shown_already_is_heard():
    pair = program(OPS["above it"], "default").change("run()").run(2)
    warnings.simplefilter("always")
    pair.run(1).expect(hits=2, graphs=2, breaks=1)


def test_under_inference_mode():
    warnings.simplefilter("always")
    source = "def run():\n h = x * 2\n return h[None].cov(correction=5).isnan()"
    pair = Pair(SHOW).change(source)
    with torch.inference_mode():
        pair.run().expect(hits=2, graphs=2, breaks=1)


def test_a_backward_pass_that_always_warns_runs_in_eager(monkeypatch):
    """No derivative on the CPU does, so this stands in for one."""
    start = Listener.start

    def warning(listener, scope, *rest):
        start(listener, scope, *rest)
        if scope.get("__name__") == "torch.autograd.graph":
            warnings.warn("from a derivative", stacklevel=1)

    warnings.simplefilter("ignore")
    monkeypatch.setattr(Listener, "start", warning)
    source = "w = nn.Parameter(x)\ndef run(): return torch.autograd.grad(w.exp().sum(), w)"
    Pair(source).run(4).expect(hits=2, breaks=1)
    assert "the backward pass runs in eager: it warns" in explanations()


@pytest.mark.parametrize(
    "body", ["t[1:].var()", "torch.std_mean(t, 0, correction=2)", "t[t > 0].std()", "t[1:].cov()"]
)
def test_a_size_that_leaves_a_variance_too_few_values(body):
    warnings.simplefilter("always")
    pair = Pair(SHOW, dynamic=True).change(f"def run(): return str({body})[:0]")
    for size in 5, 6, 7:
        pair.change(f"t = torch.arange({size}.0)").run(1)
    assert counts()["hits"] == 2
    pair.change("t = torch.arange(2.0)").run(2)


ONCE = """
import warnings, torch, magpy_nb
warnings.simplefilter("always")
warnings.showwarning = lambda text, kind, file, line, *_: print(line * ('<' in file))
@magpy_nb.compile(backend="eager", wait=True)
def run(x): return (x * 2).T + 1
for _ in range(3): run(torch.ones(2, 2, 2))
print(magpy_nb.stats().hits, magpy_nb.stats().graphs, magpy_nb.stats().breaks)
@magpy_nb.compile(backend="eager", wait=True)
def step(w): w.exp().sum().backward()
w = torch.ones(2, 2, requires_grad=True)
w.grad = torch.ones(2, 2).T
for _ in range(4): step(w)
print(magpy_nb.stats().hits, magpy_nb.stats().graphs, magpy_nb.stats().breaks)
torch.set_warn_always(True)
for _ in range(2): run(torch.ones(2, 2, 2))
"""


def test_a_warning_that_torch_gives_once_costs_no_break():
    done = subprocess.run([sys.executable, "-c", ONCE], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["6", "2 1 0", "0", "4 2 0", "6", "6"], done.stderr
