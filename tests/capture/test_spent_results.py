"""After a step's own backward pass, a later pass through its results does what it does in eager."""

import pytest
from harness import Pair

import magpy_nb
from magpy_nb.runtime.session import session

SETUP = """
first, second = nn.Linear(3, 4).double(), nn.Linear(4, 2).double()
data, spare = torch.randn(5, 3).double(), nn.Parameter(torch.ones(2).double())
ema, kept = torch.zeros(()).double(), {}
def ask(root, target, **options):
    try:
        found = torch.autograd.grad(root, target, torch.full_like(root, 3), **options)[0]
        print(None if found is None else found.mul(1e6).round().tolist())
    except RuntimeError as error:
        print(error)
def ask_all():
    roots = [tensor for tensor in kept.values() if tensor.requires_grad]
    targets = [*roots, *first.parameters(), *second.parameters(), spare]
    for root in roots:
        print(type(root.grad_fn).__name__)
        for target in targets:
            ask(root, target, retain_graph=True)
            ask(root, target, retain_graph=True, allow_unused=True)
            ask(root, target, retain_graph=True, materialize_grads=True)
    for root in roots:
        for target in targets:
            ask(root, target)
"""
# What comes before `loss.backward()`, and what after.
STEPS = {
    "loss alone": ("loss = second(h).square().mean()", ""),
    "with its output": ("kept['out'] = out = second(h); loss = out.square().mean()", ""),
    "last bias": ("loss = (second(h) + spare).mean()", ""),
    "bias on two paths": ("loss = (second(h) + second.bias).mean()", ""),
    "mean of an output": ("kept['out'] = out = second(h); loss = out.mean(0).sum()", ""),
    "terms": ("kept['a'] = a = h.exp().sum(); kept['b'] = b = spare.exp().sum(); loss = a - b", ""),
    "summed in place": (
        "kept['b'] = b = spare.exp().sum(); loss = h.exp().sum(); loss += b; loss -= spare[0]",
        "",
    ),
    "gathered in a buffer": (
        "loss = torch.zeros(2).double(); kept['a'] = a = h.exp().sum()\n"
        " loss[0] = a; loss[1] = spare.sum(); loss = loss.sum()",
        "",
    ),
    "view": ("kept['out'] = out = second(h).exp()[1:].T; loss = torch.cat([out, out]).sum()", ""),
    "parts": ("kept['a'], b = h.exp().chunk(2); loss = kept['a'].sum() + b.exp().sum()", ""),
    "factor": ("loss = torch.add(h.exp().sum(), spare.sum(), alpha=3)", ""),
    "new leaf": ("kept['leaf'] = t = data.clone().requires_grad_(); loss = first(t).sum()", ""),
    "computed afterwards": ("loss = h.exp().mean()", "kept['more'] = (loss * 2).exp()"),
    "divided in place": ("loss = h.exp().mean()", "loss /= 2"),
    "beside the loss": (
        "kept['out'] = out = second(h); kept['p'] = out.softmax(1); loss = out.exp().mean()",
        "",
    ),
    "running mean": (
        "loss = h.exp().mean(); loss += 1",
        "kept['ema'] = ema = 0.5 * ema + loss / 2",
    ),
    "running sum": ("loss = h.exp().mean()", "kept['sum'] = ema = ema + loss"),
}
# Here only the real history will do.
UNCOMPILED = {
    "with a live result": (
        "loss = h.exp().mean()",
        "kept['live'] = spare.exp(); kept['more'] = loss * kept['live']",
    ),
    "dropout afterwards": ("loss = h.exp().mean()", "kept['more'] = F.dropout(loss, 0.01)"),
}


def stepped(before, after, **options):
    return Pair(SETUP, **options).change(
        "def run():\n global ema\n kept.clear()\n"
        " for p in *first.parameters(), *second.parameters(), spare: p.grad = None\n"
        f" h = first(data).tanh()\n {before}\n loss.backward()\n {after}\n kept['loss'] = loss"
    )


def has_history():
    return any(shared.graph.histories for shared in session.graphs.distinct())


@pytest.mark.parametrize("name", [*STEPS, *UNCOMPILED])
def test_every_way_of_asking(name):
    pair = stepped(*(STEPS | UNCOMPILED)[name]).run(3)
    before = magpy_nb.stats()
    pair.run(2).expect(before.hits + 2, before.graphs).change("ask_all()")
    assert has_history() == (name in UNCOMPILED)


@pytest.mark.parametrize("name", ["last bias", "mean of an output", "view"])
def test_with_changing_sizes(name):
    pair = stepped(*STEPS[name], dynamic=True).run(2)
    before = magpy_nb.stats()
    pair.change("data = torch.randn(7, 3).double()").run(1).change("ask_all()")
    pair.expect(before.hits + 1, before.graphs)
    assert not has_history()


@pytest.mark.parametrize(
    "source",
    [
        "kept['loss'].backward()",
        "kept['loss'].backward(inputs=[spare])",
        "kept['loss'].backward(inputs=[spare, first.weight])",
        "seed = torch.ones((), requires_grad=True).double()\n"
        " g, = torch.autograd.grad(kept['loss'], spare, seed, create_graph=True); ask(g, seed)",
    ],
)
def test_other_passes(source):
    pair = stepped(*STEPS["last bias"]).run(3).expect(hits=1, graphs=1)
    pair.change(f"try:\n {source}\nexcept RuntimeError as error:\n print(error)")


@pytest.mark.parametrize("change", ["first.float().double()", "first = nn.Linear(3, 4).double()"])
def test_with_other_accumulators_than_the_last_step_had(change):
    pair = stepped(*STEPS["loss alone"]).run(4).change("old = kept['loss']").change(change)
    hits = magpy_nb.stats().hits
    pair.run(2).change("ask_all()")
    assert magpy_nb.stats().hits > hits


def test_under_inductor():
    before = "kept['out'] = out = second(h); loss = out.mean() + (h + spare[0]).mean()"
    after = "kept['ema'] = ema = 0.5 * ema.detach() + loss / 2"
    pair = stepped(before, after, backend="inductor", dynamic=True)
    pair.change("run()").run(1).change("data = torch.randn(7, 3).double()")
    pair.run(1).expect(hits=1).change("ask_all()")
    assert [graph.state for graph in magpy_nb.stats()._log.graphs] == ["compiled"]
