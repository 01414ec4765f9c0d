"""A custom Function's `backward` is part of the step's graph, or else the real one is called."""

import pytest
import torch
from harness import Pair, counts, define

import magpy_nb
from magpy_nb.ir.reasons import Reason
from magpy_nb.runtime.session import session
from magpy_nb.tools.recordings import graphs
from magpy_nb.tools.recordings.fields import FormatError


def step(forward, backward, use="Op.apply(h)", given="t", gradients="g", rest=""):
    return f"""
torch.manual_seed(0)
w, scale, seen, constant = torch.randn(4, requires_grad=True), 0.5, [], torch.ones(4)
class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, {given}):
        {forward}
    @staticmethod
    def backward(ctx, {gradients}):
        {backward}
def run():
    w.grad = None
    h = w * x + 1
    loss = ({use} * w).square().sum()
    loss.backward()
    {rest}
    return loss
"""


WHOLE = {
    "straight through": step("return t.round()", "return g"),
    "saved input": step(
        "ctx.save_for_backward(t); return t.sign()", "return g * (ctx.saved_tensors[0].abs() < 1)"
    ),
    "saved result": step(
        "y = t.exp(); ctx.save_for_backward(None, y); return y",
        "return g * ctx.saved_tensors[1].float() + ctx.saved_tensors[1]",
    ),
    "saved leaf": step(
        "ctx.save_for_backward(t); return t * 2",
        "return g * 2 if ctx.saved_tensors[0] is w else g",
        "Op.apply(w)",
    ),
    "attributes": step("ctx.y = y = t.tanh(); ctx.k = 3; return y", "return g * ctx.y * ctx.k"),
    "a global tensor": step("return t * 2", "return g + constant"),
    "a view": step("return t.view_as(t)", "return -g * scale"),
    "its input": step("return t", "return g.neg()"),
    "its own writes": step(
        "ctx.save_for_backward(t); return t.clamp(min=0)",
        "own = g.clone(); own[ctx.saved_tensors[0] < 0] = 0; return own",
    ),
    "numbers among the inputs": step(
        "return a * n + b",
        "return g, None, g * 5 if ctx.needs_input_grad[2] else None, None",
        "Op.apply(h, 3, x)",
        "a, n, b",
    ),
    "a broadcast": step("return a * b", "return g, g", "Op.apply(h, w.sum())", "a, b"),
    "no gradient": step("return t * 2", "return None"),
    "an unused result": step(
        "return t * 2, 7, t * 3", "return a + b + (n is None)", "Op.apply(h)[0]", "t", "a, n, b"
    ),
    "no zeros for it": step(
        "ctx.set_materialize_grads(False); return t * 2, t * 3",
        "return a * 4 if b is None else b",
        "Op.apply(h)[0]",
        gradients="a, b",
    ),
    "a constant result": step(
        "m = t.abs(); ctx.mark_non_differentiable(m); return t * 2, m",
        "return a + b",
        "torch.mul(*Op.apply(h))",
        gradients="a, b",
    ),
    "calls in a row": step(
        "ctx.k = k; return t * k",
        "return g * ctx.k, None",
        "Op.apply(Op.apply(h, 2) + Op.apply(w, 3), 5)",
        "t, k",
    ),
    "a later write": step("return t * 2", "return g * 3", "Op.apply(h).relu_()"),
    "an effect": step("return t * 2", "seen.append(len(seen)); return g"),
    "a kept result": step(
        "return t.round()", "return g", "(y := Op.apply(h))", rest="seen.append(y.detach())"
    ),
    "a draw in forward": step(
        "ctx.m = torch.rand_like(t) > 0.5; return t * ctx.m", "return g * ctx.m"
    ),
    "once differentiable": step("return t * 2", "return g * 7").replace(
        "    def backward", "    @torch.autograd.function.once_differentiable\n    def backward"
    ),
}


@pytest.mark.parametrize("name", WHOLE)
def test_the_step_is_one_graph(name):
    pair = Pair(WHOLE[name]).change("w.grad = torch.ones(4)").run(3)
    pair.change("w.data -= 0.25; x = x.flip(0)").run(3).expect(hits=5)
    (graph,) = session.log.graphs
    assert graph.schedules == 1, graph.schedule_cause


CUT = {
    "a kept gradient": step("return t * 2", "seen[:] = [g]; return g"),
    "a kept product": step("return t * 2", "seen[:] = [g * 2]; return g"),
    "a number from a gradient": step("return t * 2", "seen.append(g.sum().item()); return g"),
    "a branch on a gradient": step("return t * 2", "return g if g.sum() > 0 else g * 2"),
    "a write to a gradient": step("return t * 2", "return g.mul_(3)"),
    "a write to a global": step("return t * 2", "constant.add_(g); return g"),
    "a draw in backward": step("return t * 2", "return g + torch.randn_like(g)"),
    "an older tensor": step("ctx.save_for_backward(t); return t * 2", "return ctx.saved_tensors"),
    "an unknown call": step("return t * 2", "os.getpid(); return g"),
    "a dirty input": step("ctx.mark_dirty(t); return t.mul_(2)", "return g * 3"),
    "a kept view": step("return t[:]", "return -g", "(y := Op.apply(h))", rest="seen[:] = [y]"),
    "a read of .grad": step("return t * 2", "return g if w.grad is None else g * w.grad"),
    "a write to .grad": step("return t * 2", "w.grad = None; return g"),
    "a mark": step("ctx.save_for_backward(t); return t * 2", "return g * (ctx.to_save is None)"),
    "a kept context": step(
        "ctx.k = 3; return t * 2", "return g", "(y := Op.apply(h))", rest="seen[:] = [y]"
    ),
    "a live history": step("return t * 2", "return g * 3", rest="seen[:] = [Op.apply(w)]"),
}


@pytest.mark.parametrize("name", CUT)
def test_what_no_graph_can_stand_for_is_left_to_autograd(name):
    pair = Pair(CUT[name]).run(3)
    hits = counts()["hits"]
    pair.change("w.data -= 0.25").run(3)
    assert counts()["hits"] >= hits + 3
    assert Reason.CUSTOM_FUNCTION in [cause.reason for cause in session.log.breaks]


def accumulating(backward):
    source = step("return t * 2", backward, "(Op.apply(v * x) + Op.apply(h)) * u")
    source = source.replace("    w.grad = None\n", "").replace("* w).square", ").square")
    return (
        source
        + """
u, v = torch.randn(2, 4).unbind()
for leaf in u, v, w:
    leaf.requires_grad_().grad = torch.ones(4)
"""
    )


def test_gradients_that_accumulate():
    Pair(accumulating("return g * constant")).run(4).expect(hits=3)


@pytest.mark.parametrize("alias", ["u.grad", "u.grad.detach()", "u.grad.data[1]"])
@pytest.mark.parametrize("runs_before", [0, 3])
def test_a_backward_sees_what_the_pass_has_added_so_far(alias, runs_before):
    pair = Pair(accumulating("return g * constant.tanh()"))
    pair.change(f"constant = {alias}.clone()").run(runs_before)
    pair.change(f"constant = {alias}; u.grad *= 0.01; u.data *= 0.1; v.data *= 0.1").run(3)
    hits = counts()["hits"]
    pair.run(2)
    assert counts()["hits"] > hits


def test_a_kept_result_shows_its_context():
    Pair(CUT["a kept context"]).run(4).change("assert seen[0].grad_fn.k == 3")
    assert counts()["hits"] >= 2


def test_a_history_that_lives_on_runs_the_backward_of_that_time():
    pair = Pair(step("return t * 2", "return g * scale"))
    pair.change("def run():\n seen[:] = [Op.apply(w * x).sum() * 2]").run(4)
    pair.change("scale = 9; seen.pop().backward()")
    assert counts()["hits"] >= 2


def test_a_number_that_changes_up_to_the_pass():
    source = step("return t.view_as(t)", "return g.neg() * scale", rest="")
    pair = Pair(source.replace("    loss.backward()", "    grow(); loss.backward()"))
    pair.change("w.grad = x + 1\ndef grow():\n global scale\n scale *= 1.25")
    pair.run(8).expect(hits=6, graphs=2)
    assert session.log.graphs[-1].schedules == 1


def test_a_redefined_backward_is_a_miss():
    pair = Pair(step("return t * 2", "return g")).change("w.grad = x + 1").run(3)
    pair.change("Op.backward = staticmethod(lambda ctx, g: g * 9)").run(3).expect(hits=4, graphs=2)


def test_a_second_derivative():
    source = step("ctx.save_for_backward(t); return t**3", "return 5 * g * ctx.saved_tensors[0]**2")
    Pair(source).change("""
        def run():
            (first,) = torch.autograd.grad(Op.apply(w).sum(), w, create_graph=True)
            return first.detach(), torch.autograd.grad((first * Op.apply(w)).sum(), w)[0] * 1
    """).run(4).expect(hits=3)


def test_a_pass_that_needs_only_some_functions():
    Pair(step("return t * 2", "seen.append(1); return g * 3")).change("""
        def run():
            inner = Op.apply(w)
            return torch.autograd.grad(Op.apply(inner).square().sum(), inner)
    """).run(4).expect(hits=3)


def test_an_error_in_backward_is_eagers():
    pair = Pair(step("return t * 2", "return g * constant")).run(3)
    pair.change("constant = torch.ones(3)").run(2, raises=RuntimeError)
    hits = counts()["hits"]
    pair.change("constant = torch.ones(4)").run(2)
    assert counts()["hits"] > hits


def test_sizes_that_change():
    pair = Pair(WHOLE["saved input"], dynamic=True).change("w.grad = x + 1")
    for rows in range(2, 7):
        pair.change(f"x = torch.randn({rows}, 4)").run(1)
    pair.expect(hits=4)


@pytest.mark.parametrize("options", [{"wait": True}, {}], ids=["compiled", "default"])
def test_training_through_inductor(options):
    source = step(
        "y = t.sigmoid(); ctx.save_for_backward(t, y); return y",
        "t, y = ctx.saved_tensors; return -scale * g * y * (t.abs() < 2)",
        rest="w.data -= 0.1 * w.grad",
    )

    def trained(wrap):
        names = define(source)
        run = wrap(names["run"])
        for names["scale"] in torch.linspace(0.1, 1, 30).tolist():
            run()
        return names["w"]

    torch.testing.assert_close(trained(magpy_nb.compile(**options)), trained(lambda run: run))
    assert counts()["hits"] >= 8 and counts()["breaks"] == 0
    assert session.log.graphs[-1].state == "compiled" or not options


def test_a_recording_holds_the_backward():
    Pair(WHOLE["numbers among the inputs"].replace("g, None, g", "-g, None, g")).run(1)
    (shared,) = session.graphs.distinct()
    content = graphs.encode(shared.graph)
    assert graphs.decode(content).key == shared.graph.key
    (subgraph,) = (node["subgraph"] for node in content["nodes"] if "subgraph" in node)
    subgraph["nodes"][0]["op"] = "torch.load"
    with pytest.raises(FormatError, match="not one of torch's tensor operators"):
        graphs.decode(content)
