"""`retain_grad` is part of the step's graph, and its tensor leaves as it does in eager."""

import pytest
import torch
from harness import Pair, counts, define

import magpy_nb
from magpy_nb.runtime.session import session
from magpy_nb.tools.recordings import graphs


def step(first="h.retain_grad()", passes="loss.backward()", result="h.grad", made="(w * x).sin()"):
    return f"""
torch.manual_seed(0)
w, kept = torch.randn(4, requires_grad=True), [None]
w.grad = x + 1
class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, t: t * 2)
    backward = staticmethod(lambda ctx, g: g * 3)
def run():
    w.grad = None
    h = {made}
    {first}
    loss = (h.tanh() * w).sum()
    {passes}
    kept[0] = h, loss
    return h.retains_grad, {result}
"""


WHOLE = {
    "a result": step(),
    "used in the graph": step(result="h.grad.mul_(2).norm(), h.grad"),
    "called twice": step("h.retain_grad(); h.retain_grad()"),
    "before the pass": step("h.retain_grad(); before = h.grad", result="before"),
    "a view": step(made="(w * x).view(2, 2).t().flatten()[None].mT"),
    "a leaf": step("w.retain_grad()", result="w.retains_grad"),
    "a new leaf": step(made="(x + 1).requires_grad_()"),
    "one that is dropped": step("(w * 2).retain_grad()", result="0"),
    "a Function's result": step(made="Twice.apply(w.exp())"),
    "two passes": step(
        passes="loss.backward(retain_graph=True); first = h.grad; loss.backward()",
        result="first, h.grad",
    ),
    "autograd.grad": step(passes="torch.autograd.grad(loss, w)"),
    "a gradient that is asked for": step(
        passes="g = torch.autograd.grad(loss, h, retain_graph=True); loss.backward()",
        result="g, h.grad",
    ),
    "no pass": step(passes=""),
}
LATER = "def look(): return kept[0][0].retains_grad and kept[0][0].grad\nseen = look()"


@pytest.mark.parametrize("source", WHOLE.values(), ids=WHOLE)
def test_it_is_one_graph(source):
    Pair(source).change("run()").run(6).expect(hits=5).change(LATER)


CUT = {
    "a write": step("h.retain_grad(); h *= 2", made="w * x"),
    "a write to the base": step(
        "h = (b := h)[:]; h.retain_grad(); k = h * h; b += 1", made="w * x"
    ),
    "a cleared gradient": step(
        passes="loss.backward(retain_graph=True); h.grad = None; loss.backward()"
    ),
    "a break before the pass": step(passes="os.getpid(); loss.backward()"),
    "a break before the call": step("os.getpid(); h.retain_grad()"),
}


@pytest.mark.parametrize("source", CUT.values(), ids=CUT)
def test_any_other_is_a_break(source):
    Pair(source).run(5).change(LATER)
    assert counts()["hits"] >= 3 and counts()["breaks"]


def test_a_tensor_that_needs_no_gradient_raises():
    pair = Pair(step()).run().expect(hits=2)
    pair.change("w.requires_grad_(False)").run(2, raises=RuntimeError)


def test_a_second_pass_adds_to_the_gradient_and_then_raises():
    pair = Pair(step(made="w * x", passes="loss.backward()")).run().expect(hits=2)
    pair.change("def run(): kept[0][0].sum().backward()").run(1, raises=RuntimeError).change(LATER)


@pytest.mark.parametrize("options", [{"wait": True}, {}], ids=["compiled", "default"])
@pytest.mark.parametrize("is_pass_inside", [True, False])
def test_through_inductor(options, is_pass_inside):
    def gradients(wrap):
        names = define(step(passes="loss.backward()" * is_pass_inside))
        run, found = wrap(names["run"]), []
        for _ in range(30):
            run()
            hidden, loss = names["kept"][0]
            if not is_pass_inside:
                loss.backward()
            found.append(hidden.grad)
            names["w"].data -= 0.1 * names["w"].grad
        return found

    torch.testing.assert_close(gradients(magpy_nb.compile(**options)), gradients(lambda run: run))
    assert counts()["hits"] >= 8 and counts()["breaks"] == 0
    assert session.log.graphs[0].state == "compiled" or not options


def test_a_recording_holds_it():
    Pair(step()).run(1)
    (shared,) = session.graphs.distinct()
    assert graphs.decode(graphs.encode(shared.graph)).key == shared.graph.key
