"""A checkpointed block is part of the step's graph, and is still computed twice."""

import pytest
import torch
from harness import Pair, counts, define, explanations

import magpy_nb
from magpy_nb.backends.eager import planning, recording
from magpy_nb.ir.reasons import Reason
from magpy_nb.runtime.session import session
from magpy_nb.tools.recordings import graphs


def step(body, use="checkpoint(block, h, use_reentrant=False)", between="", rest=""):
    return f"""
import contextvars, sys, weakref, numpy as np
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
torch.manual_seed(0)
w, scale, seen, constant = torch.randn(4, requires_grad=True), 0.5, [], torch.ones(4)
layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Linear(4, 4), nn.Tanh())
setting = contextvars.ContextVar("setting", default=2)
_array = np.ones(4, 'float32')
shared, _weak = torch.from_numpy(_array), weakref.ref(layers)
norm, w.grad = nn.BatchNorm1d(2), x + 1
checkpoint(torch.sin, w, use_reentrant=False)  # The first call imports TorchDynamo.
def block(t, *more, **named):
    global scale
    {body}
def run():
    global scale
    w.grad = None
    h = w * x + 1
    loss = ({use} * w).square().sum()
    {between}
    loss.backward()
    {rest}
    return loss
"""


def using(arguments):
    return f"checkpoint(block, {arguments}, use_reentrant=False)"


TWICE = "checkpoint(block, checkpoint(block, h, use_reentrant=False), use_reentrant=False)"
WHOLE = {
    "arithmetic": step("return (t * scale).sin() * w"),
    "draws": step("return F.dropout(t, 0.5).exp() * torch.rand(4)", rest="loss = torch.rand(2)"),
    "draws in two blocks": step("return layers(t)", TWICE + " * torch.rand(4)"),
    "a module": step("pass", "checkpoint(layers, h, use_reentrant=False)"),
    "a sequence": step("pass", "checkpoint_sequential(layers, 2, h, use_reentrant=False)"),
    "a closure": step("pass", "checkpoint(lambda: h.exp() * w, use_reentrant=False)"),
    "keywords": step("return t.exp() * more[0] * named['by']", using("h, 3, by=x")),
    "several results": step("return {'a': t.exp(), 'b': [t.sin(), t]}", using("h") + "['b'][0]"),
    "a kept result": step("return t.exp()[1:3], t.cos()", f"(kept := {using('h')})[1]").replace(
        "return loss", "return loss, kept[1]"
    ),
    "its own writes": step("own = t * 2; own[1] = 0; own += t.sin(); return own.relu_()"),
    "its own containers": step("own = [t]; own.append({1: t.exp()}); return own[1][1]"),
    "a part without grad": step("with torch.no_grad(): k = t.max()\n    return (t * k).sin()"),
    "a context variable": step("return (t * setting.get()).sin()"),
    "a context variable that it resets": step(
        "old = setting.set(3); t = t * setting.get(); setting.reset(old); return t.sin()"
    ),
    "nothing saved": step("return t + 1"),
    "no history": step("return t.exp()", using("x")),
    "a write to its result": step("return t.exp()", using("h") + ".mul_(2)"),
    "a write to what it uses": step("return (t * constant).sin()", between="constant.add_(1)"),
    "another variable changes": step("return t.sin()", between="scale = 2"),
    "a change after the pass": step("return (t * scale).sin()", rest="scale = 0.5"),
    "two passes": step("return layers(t)", between="loss.backward(retain_graph=True)"),
    "a second derivative": step(
        "return F.dropout(t.sin()) * w",
        between="loss = torch.autograd.grad(loss, w, create_graph=True)[0].square().sum()",
    ).replace("return loss", "return loss.detach()"),
    "no state kept": step("return t.exp()", using("h, preserve_rng_state=False")),
}


@pytest.mark.parametrize("source", WHOLE.values(), ids=WHOLE)
def test_it_is_one_graph(source):
    pair = Pair(source).change("for p in layers.parameters(): p.grad = p.detach() * 0")
    pair.run(6).expect(hits=5)
    assert session.log.graphs[-1].schedules == 1


CUT = {
    "reentrant": step("return layers(t)", "checkpoint(block, h, use_reentrant=True)"),
    "a counter": step("scale += 1; return (t * scale).sin()"),
    "a list from outside": step("seen.append(1); return t.sin()"),
    "a list from the step": step(
        "more[0].append(1); return t.sin()", using("h, own := []")
    ).replace("return loss", "return loss, own"),
    "a deque": step("more[0].pop(); return t.sin()", using("h, collections.deque([1, 2])")),
    "an iterator": step("return (t * next(more[0])).sin()", using("h, iter([2, 3])")),
    "an array": step(
        "more[0][0] = 2; return t.sin()", using("h, a := np.ones(2)"), "a[0] = 3"
    ).replace("return loss", "return loss, a.tolist()"),
    "printing": step("print('running'); return t.sin()"),
    "running statistics": step("return norm(t.view(2, 2)).flatten().sin()"),
    "a global that changes": step(
        "return (t * scale).sin()", between="scale = 2", rest="scale = 1"
    ),
    "a mode that changes": step(
        "return layers(t) * (2 if norm.training else 3) * t",
        between="norm.eval()",
        rest="norm.train()",
    ),
    "a list that changes": step(
        "return (t * more[0][-1]).sin()", using("h, own := [2]"), "own.append(3)"
    ),
    "a dict that changes": step(
        "return (t * len(more[0]) * 2).sin()", using("h, own := {1: 1}"), "own[2] = 3"
    ),
    "a late binding": step(
        "pass", "sum([checkpoint(lambda: (h * k).sin(), use_reentrant=False) for k in (2, 3)])"
    ),
    "a context variable that changes": step(
        "return (t * setting.get()).sin()",
        between="old = setting.set(3)",
        rest="setting.reset(old)",
    ),
    "a context variable that it leaves set": step(
        "return (t * setting.get()).sin(), setting.set(3)",
        f"(pair := {using('h')})[0]",
        rest="setting.reset(pair[1])",
    ),
    "new data": step("return (t * constant).sin()", between="constant.data = constant + 1"),
    "a flag that changes": step(
        "return (t * (2 + more[0].requires_grad)).sin()",
        using("h, own := x + 1"),
        "own.requires_grad_()",
    ),
    "an array that a tensor changes": step(
        "return (t * float(_array[0])).sin()", between="shared.add_(1)", rest="shared.sub_(1)"
    ),
    "the exception in hand": step("return (t * (2 + bool(sys.exception()))).sin()"),
    "a weak reference": step("return (t * (2 + (_weak() is None))).sin()"),
    "a value": step("return t.sin() if t.sum() > 0 else t.cos()"),
    "other draws": step("return F.dropout(t).sin()", using("h, preserve_rng_state=False")),
    "nesting": step("return checkpoint(torch.sin, t.exp(), use_reentrant=False)"),
    "contexts": step(
        "return t.sin()", using("h, context_fn=lambda: (contextlib.nullcontext(),) * 2")
    ),
    "a break before the pass": step("return layers(t)", between="os.getpid()"),
}


@pytest.mark.parametrize("source", CUT.values(), ids=CUT)
def test_any_other_runs_in_eager(source):
    Pair(source).run(6)
    assert counts()["hits"] >= 2
    assert Reason.CHECKPOINT in [cause.reason for cause in session.log.breaks], explanations()


def test_what_a_checkpoint_in_eager_calls_is_no_region():
    Pair(CUT["a break before the pass"]).run(6)
    assert counts()["hits"] and not any(region.gave_up for region in session.log.regions)


def test_without_grad_it_is_a_call():
    pair = Pair(step("seen.append(t); return layers(t)"))
    pair.change(f"@torch.no_grad()\ndef run(): return {using('x')}").run().expect(hits=2)


def test_a_history_that_lives_on_runs_the_function_of_that_time():
    pair = Pair(step("return (t * scale).sin()"))
    pair.change(f"def run():\n seen[:] = [{using('w * x')}.sum() * 2]").run(4)
    pair.change("scale = 9; seen.pop().backward()")
    assert counts()["hits"] >= 2


def test_a_second_pass_through_its_result_raises():
    pair = Pair(step("return t.sin()", rest="seen.append(loss)")).run().expect(hits=2)
    pair.change("def run(): seen[-1].backward()").run(1, raises=RuntimeError)


def test_an_error_in_the_block_is_eagers_and_leaves_no_hooks():
    pair = Pair(step("return F.dropout(t)[more[0]].sum().sin()", using("h, index")))
    pair.change("index = torch.tensor([1, 2])").run(1)
    for _ in range(4):
        pair.change("index[0] = 9").run(1, raises=IndexError)
        pair.change("index[0] = 1; w.grad = x + 1").run(1)
    pair.expect(hits=4)


def test_an_option_that_is_set_globally_is_a_miss():
    pair = Pair(WHOLE["arithmetic"]).run().expect(hits=2)
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        pair.run(3)
    assert Reason.CHECKPOINT in [cause.reason for cause in session.log.breaks]


def test_under_autocast():
    pair = Pair(step("return layers(t)")).change(f"""
        def run():
            layers.zero_grad()
            with torch.autocast("cpu"):
                loss = {using("x")}.float().sum()
            loss.backward()
        run()
    """)
    pair.run(4).expect(hits=3)


def test_sizes_and_numbers_that_change():
    source = step("return (t.view(len(t), 2, 2) * scale).sin().flatten(1) * t / len(t)")
    pair = Pair(source, dynamic=True)
    for rows in range(2, 9):
        pair.change(f"x = torch.randn({rows}, 4); scale += 0.25").run(1)
    pair.expect(hits=5, graphs=2)


@pytest.mark.parametrize("options", [{"wait": True}, {}], ids=["compiled", "default"])
def test_training_through_inductor(options):
    source = step(
        "return layers(t * scale) * F.one_hot(x.long(), 4)[1]", TWICE + " * torch.rand(4)"
    )
    source = source.replace("return loss", "w.data -= 0.1 * w.grad")

    def trained(wrap):
        names = define(source)
        run = wrap(names["run"])
        for names["scale"] in torch.linspace(0.1, 1, 30).tolist():
            run()
        return names["w"], names["layers"][0].weight.grad, torch.get_rng_state()

    torch.testing.assert_close(trained(magpy_nb.compile(**options)), trained(lambda run: run))
    assert counts()["hits"] >= 8 and counts()["breaks"] == 0
    assert session.log.graphs[-1].state == "compiled" or not options


@pytest.mark.parametrize(
    ("name", "backend", "state"),
    [
        ("arithmetic", lambda module, inputs: module, "compiled"),
        ("draws", "aot_eager", "uncompiled"),
    ],
)
def test_another_backend(name, backend, state):
    Pair(WHOLE[name], backend=backend).run(4).expect(hits=3)
    assert session.log.graphs[-1].state == state


def test_a_schedule_computes_the_block_twice():
    Pair(step("return t.exp().tanh()")).run(1)
    (shared,) = session.graphs.distinct()
    inputs = [
        torch.ones(spec.shape, requires_grad=spec.requires_grad) for spec in shared.graph.inputs
    ]
    with torch.enable_grad():
        calls = planning.live_calls(recording.record(shared.graph, inputs))
    assert [call.op for call in calls].count(torch.ops.aten.exp.default) == 2


def test_a_recording_holds_the_block():
    Pair(WHOLE["draws"]).run(1)
    (shared,) = session.graphs.distinct()
    content = graphs.encode(shared.graph)
    assert graphs.decode(content).key == shared.graph.key
    assert sum("subgraph" in node for node in content["nodes"]) == 1
