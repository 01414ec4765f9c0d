"""Ops that are given a `torch.Generator` draw eager's numbers, and leave it where eager does."""

import pytest
from harness import Pair, counts
from torch.fx.experimental.proxy_tensor import make_fx

import magpy_nb

SETUP = """
_g, _h = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)
w, noise, limit = torch.ones(4, requires_grad=True), torch.zeros(20), torch.tensor(9.0)
"""
STATES = "states = _g.get_state().tolist(), _h.get_state().tolist()"
DRAWS = """
    a = torch.randn(4, generator=_g) + torch.rand(4) + torch.rand(4, generator=_h)
    b = torch.multinomial((x + 1).softmax(0), 1, generator=_g)
    c = torch.randperm(4, generator=_g) + torch.randint(9, (4,), generator=_g)
    d = torch.bernoulli(x / 4, generator=_h) + torch.normal(x, 2.0, generator=_g)
    torch.randn(3, generator=_h)
    nn.init.normal_(noise, generator=_g)
    return a, b.item(), c, d, (x + 1).multinomial(3, generator=_g), (x * 1).uniform_(generator=_h)
"""
STEP = """
    w.grad = None
    loss = (w * torch.randn(4, generator=_g)).sin().sum()
    loss.backward()
    with torch.no_grad():
        w.sub_(w.grad * torch.rand(4, generator=_g).round())
"""
LATE = """
    y = torch.rand(4, generator=_g) * 2
    if y.sum() > limit:
        y = y + torch.rand(4, generator=_h)
    return y + torch.rand(4, generator=_g)
"""


def pair_of(body, **options):
    return Pair(f"{SETUP}def run():{body}", **options)


def graphs():
    return list(magpy_nb.stats()._log.graphs)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("body", [DRAWS, STEP], ids=["draws", "step"])
def test_draws_are_in_the_graph(body, backend):
    pair = pair_of(body, backend=backend).run(8).change(STATES)
    pair.change("_g.manual_seed(5); torch.rand(3, generator=_h)").run(2).change(STATES)
    assert counts()["breaks"] == 0 and counts()["hits"] >= 8
    assert [(graph.cause, graph.schedule_cause) for graph in graphs()] == [(None, None)]
    assert backend != "eager" or graphs()[-1].schedules


def test_with_default_options():
    pair_of(DRAWS, backend="inductor", wait=False).run(8).change(STATES)
    assert counts()["hits"] and counts()["graphs"] == 1 and not counts()["breaks"]


def test_a_backend_that_runs_the_module():
    pair_of(DRAWS, backend=lambda module, inputs: module).run().change(STATES).expect(hits=2)
    assert graphs()[0].cause is None


@pytest.mark.parametrize("backend", ["aot_eager", lambda module, inputs: make_fx(module)(*inputs)])
def test_a_backend_that_traces_leaves_it_uncompiled(backend):
    pair_of(DRAWS, backend=backend).run().change(STATES).expect(hits=2)
    assert "Generator" in graphs()[0].cause.message


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_replay_that_fails_late_draws_nothing(backend):
    pair = pair_of(LATE, backend=backend).run(6).expect(hits=5)
    pair.change("limit.fill_(0)").run(3).change(STATES)
    pair.change("limit.fill_(9)").run(3).change(STATES)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_an_op_that_raises_leaves_the_earlier_draws(backend):
    body = "\n y = torch.rand(4, generator=_g)\n return torch.multinomial(y * x, 1, generator=_g)"
    pair = pair_of(body, backend=backend).run(6).expect(hits=5)
    pair.change("x = -x").run(2, raises=RuntimeError).change(STATES)


@pytest.mark.parametrize("other", ["_g", "torch.default_generator", "torch.Generator()", "None"])
def test_another_generator(other):
    pair = pair_of(DRAWS).run(8).change(f"_h = {other}").run(3)
    pair.change("_h = _h or _g").change(STATES).run(1)
    assert counts()["hits"] >= 9 and not counts()["breaks"]


def test_a_cut_sees_the_generator_where_eager_has_it():
    body = """
    y = torch.rand(4, generator=_g)
    seen = _g.get_state()
    _g.manual_seed(3)
    return seen, y + torch.rand(4, generator=_g)
    """
    pair_of(body).run().change(STATES).expect(hits=2, graphs=2, breaks=1)


def test_a_history_that_outlives_the_graph():
    body = " return (w.cos() * torch.randn(4, generator=_g)).sin()"
    pair_of(body, backend="inductor").run(4).change(STATES).expect(hits=2, graphs=2, breaks=1)
    assert [graph.cause for graph in graphs()] == [None, None]


def test_a_checkpoint_draws_twice_as_in_eager():
    body = """
    noisy = lambda w: (w * torch.rand(4, generator=_g)).sin()
    torch.utils.checkpoint.checkpoint(noisy, w, use_reentrant=False).sum().backward()
    """
    pair_of(body).change("import torch.utils.checkpoint").run().change(STATES)
    assert counts()["breaks"]


def test_sizes_that_change():
    pair = pair_of(" return x + torch.randn(x.shape, generator=_g)", backend="inductor")
    for length in range(2, 8):
        pair.change(f"x = torch.ones({length})").run(2).change(STATES)
    assert counts()["graphs"] == 3 and graphs()[-1].cause is None
