"""Whole training steps under Inductor, against eager."""

import contextlib
import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import Pair
from torch import nn

import magpy_nb
from magpy_nb.backends.inductor import eager_call
from magpy_nb.builds import compiler
from magpy_nb.builds.compiler import Compiler
from magpy_nb.runtime.session import session

STEPS = 200
OPTIMISERS = [
    (optimiser, {form: True} if form else {})
    for optimiser in ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")
    for form in (None, "foreach", "fused")
    if (optimiser, form) != ("RMSprop", "fused")
]


def states():
    return magpy_nb.stats().to_frame("graphs")["state"].tolist()


def train(model, name, options, wrap):
    momentum = {"momentum": 0.9} if name == "SGD" else {}
    make = getattr(torch.optim, name)
    optimiser = make(model.parameters(), lr=0.002, weight_decay=0.01, **momentum, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 2 * STEPS)
    generator = torch.Generator().manual_seed(1)

    def step(inputs, labels):
        optimiser.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()
        schedule.step()

    for number in range(STEPS):
        inputs = torch.randn(8, 4, dtype=torch.float64, generator=generator)
        # The first step makes the optimiser's state, and would be one more graph to compile.
        (wrap(step) if number else step)(inputs, inputs[:, :3].argmax(1))
    return optimiser.state_dict()["state"]


@pytest.mark.parametrize("name, options", OPTIMISERS, ids=str)
def test_parameters_match_eager(name, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    plain, jitted = copy.deepcopy(model), copy.deepcopy(model)  # A copy's versions start again.
    plain_state = train(plain, name, options, lambda step: step)
    jitted_state = train(jitted, name, options, magpy_nb.compile(wait=True))

    stats = magpy_nb.stats()
    assert (stats.hits, stats.breaks, states()) == (STEPS - 2, 0, ["compiled"])
    torch.testing.assert_close(jitted_state, plain_state, rtol=0, atol=1e-8)
    for got, wanted in zip(jitted.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close((got, got.grad), (wanted, wanted.grad), rtol=0, atol=1e-8)
        assert (got._version, got.grad._version) == (wanted._version, wanted.grad._version)


def test_failed_step_leaves_what_eager_leaves():
    pair = Pair(
        """
        model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout()).double()
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        data, labels = torch.randn(6, 2).double(), torch.zeros(6, dtype=torch.long)
        model[0].bias = None
        def run():
            opt.zero_grad()
            loss = F.cross_entropy(model(data), labels) / scale
            if not torch.isfinite(loss):
                return "skipped"
            loss.backward()
            opt.step()
        scale = torch.ones(())
        run()
        """,
        backend="inductor",
    )
    pair.run(3).change("labels[2] = 7").run(1, raises=IndexError).change("labels[2] = 0").run(1)
    pair.change("scale.zero_()").run(1).change("scale += 1").run(2)
    # The failed step leaves no gradients, so the one after it is a capture too.
    assert magpy_nb.stats().hits == 4
    assert states()[0] == "compiled"


def test_large_step_runs_as_plain_python_until_it_is_compiled():
    weights = torch.ones(1 << 24, requires_grad=True)

    @magpy_nb.compile
    def step():
        (gradient,) = torch.autograd.grad(weights.square().sum(), weights)
        with torch.no_grad():
            weights.sub_(gradient / 4)

    step(), step()
    assert magpy_nb.stats().hits == 0
    magpy_nb.wait()
    step()
    assert (magpy_nb.stats().hits, states()) == (1, ["compiled"])
    assert weights.unique().item() == 0.125


LARGE_STEP = """
weight = torch.ones(1 << 19, 4, requires_grad=True)
opt = torch.optim.SGD([weight], lr=0.5)
labels, rows, limit = torch.tensor([1]), torch.tensor([0]), torch.tensor(9.0)
def run():
    loss = F.cross_entropy(weight.sum(0, keepdim=True) / len(weight), labels)
    if loss > limit:
        return
    opt.zero_grad()
    loss.backward()
    opt.step()
"""


def survives_backward(source, monkeypatch):
    """The program's names, its compiled step, and for each replay whether the old gradient did."""
    names, survived = {"torch": torch, "F": F}, []
    release = eager_call.OWN_OPS["magpy_nb.release.default"]

    def watched(*args):
        old = weakref.ref(names["weight"].grad)
        try:
            return release(*args)
        finally:
            survived.append(old() is not None)

    monkeypatch.setattr(Compiler, "checks_code", False)  # Its runs would be watched too.
    monkeypatch.setitem(eager_call.OWN_OPS, "magpy_nb.release.default", watched)
    exec(source + "run()", names)
    step = magpy_nb.compile(names["run"], wait=True)
    step(), step()
    assert (magpy_nb.stats().hits, states()) == (1, ["compiled"])
    return names, step, survived


@pytest.mark.parametrize("change", ["labels[0] = 7", "limit *= 0"])
def test_old_gradients_are_freed_early_only_if_eager_gets_that_far(change, monkeypatch):
    names, step, survived = survives_backward(LARGE_STEP, monkeypatch)
    old = names["weight"].grad.clone()
    exec(change, names)
    with contextlib.suppress(IndexError):
        step()
    assert survived == [False, True]
    assert torch.equal(names["weight"].grad, old)


def test_a_rate_that_overflows_is_noticed_before_old_gradients_are_freed(monkeypatch):
    names, step, survived = survives_backward(LARGE_STEP, monkeypatch)
    names["opt"].param_groups[0]["lr"] = 1e300
    with pytest.raises(RuntimeError, match="without overflow"):
        step()
    assert survived == [False, True]


def test_old_gradients_are_kept_if_a_later_op_can_fail(monkeypatch):
    source = LARGE_STEP + "    return weight.detach()[rows]\n"
    assert survives_backward(source, monkeypatch)[2] == [True]


@pytest.mark.parametrize("is_trained", [False, True])
def test_backward_graphs_are_compiled_ahead_only_for_training(is_trained, monkeypatch):
    monkeypatch.setattr(compiler, "HEAD_START_SECONDS", 3600)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    fast, x = magpy_nb.compile(model), torch.randn(5, 4)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        loss = fast(x).sum()
        if is_trained:
            loss.backward()
            optimiser.step()
    magpy_nb.wait()
    builds = dict(session.graphs.compiler._builds)
    assert len(builds) == 1 + is_trained and all(one.function for one in builds.values())
    for _ in range(4):
        got, want = (torch.autograd.grad(f(x).sum(), model[0].weight) for f in (fast, model))
        torch.testing.assert_close(got, want)
    stats = magpy_nb.stats()
    assert stats.hits >= 4 and not stats.breaks and stats.compiles == 1
    assert not is_trained or session.graphs.compiler._builds == builds
