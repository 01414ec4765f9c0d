"""A step with no schedule of its own runs its optimiser from one, with eager's very bits."""

import pytest
import torch
from harness import Pair, counts, define

import magpy_nb
from magpy_nb.backends.eager import linking
from magpy_nb.backends.outputs import are_identical
from magpy_nb.errors import InternalError
from magpy_nb.runtime.session import session

STEP = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 3))
optimiser = torch.optim.{optimiser}
decay = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.99)
data, labels, seen = torch.randn(99, 6), torch.randint(3, (99,)), []
average = [p.detach().clone() for p in model.parameters()]
def step(x, y):
    optimiser.zero_grad({zero})
    out = model(x)
    loss = F.cross_entropy(out, y)
    loss.backward()
    {before}
    optimiser.step()
    decay.step()
    {after}
"""
ADAM = "Adam(model.parameters(), lr=0.01)"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"
VARIANTS = {
    "Adam": {},
    "momentum": {"optimiser": "SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)"},
    "foreach": {"optimiser": "AdamW(model.parameters(), foreach=True)"},
    "kept gradients": {"zero": "set_to_none=False"},
    "clipped": {"before": CLIP},
    "a norm that is kept": {"before": f"seen.append({CLIP})"},
    "gradients written through data": {
        "before": "with torch.no_grad(): [p.grad.data.mul_(0.5) for p in model.parameters()]"
    },
    "noise": {
        "before": "with torch.no_grad(): "
        "[p.grad.add_(torch.randn_like(p)) for p in model.parameters()]"
    },
    "an accuracy": {"after": "with torch.no_grad(): seen.append((out.argmax(1) == y).sum())"},
    "an average": {
        "after": "with torch.no_grad(): "
        "[a.lerp_(p, 0.1) for a, p in zip(average, model.parameters())]"
    },
    "an op that has no schedule": {"before": "seen.append(torch.linalg.det(x[:6]))"},
}


def source(optimiser=ADAM, zero="", before="pass", after="pass"):
    return STEP.format(optimiser=optimiser, zero=zero, before=before, after=after)


def trained(text, wrap):
    names = define(text)
    step = wrap(names["step"])
    for size in range(8, 48):
        step(names["data"][:size], names["labels"][:size])
    parameters = list(names["model"].parameters())
    state = names["optimiser"].state_dict()["state"], names["seen"], names["average"]
    tensors = [*parameters, *(p.grad for p in parameters), *torch.utils._pytree.tree_leaves(state)]
    return [*(one.detach() for one in tensors), torch.get_rng_state()], [
        one._version for one in parameters
    ]


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_trains_as_eager(variant, backend, clock):
    clock.plain_seconds = 1
    text = source(**VARIANTS[variant])
    want, versions = trained(text, lambda function: function)
    got, found_versions = trained(text, magpy_nb.compile(backend=backend))
    assert all(map(are_identical, want, got)) and versions == found_versions
    assert counts()["hits"] > 25 and counts()["breaks"] == 0
    assert session.log.graphs[-1].has_scheduled_update


def test_a_failure_after_the_update_undoes_it(clock):
    clock.plain_seconds = 1
    text = source(after="seen.append(data[index].sum())") + (
        "index, sizes = torch.tensor([1]), iter(range(8, 99))\n"
        "def run():\n size = next(sizes)\n step(data[:size], labels[:size])"
    )
    pair = Pair(text, wait=False).run(20)
    assert session.log.graphs[-1].has_scheduled_update
    pair.change("index[0] = 500").run(1, raises=IndexError).change("index[0] = 2").run(2)


@pytest.mark.parametrize(
    "target",
    [
        "torch.ones(9)[3:7]",
        "torch.ones(3, 4).t()",
        "torch.ones(8)[::2]",
        "torch.ones(0)",
        "torch.ones((), dtype=torch.int16)",
        "torch.ones(3, dtype=torch.cfloat).mul(1j).conj()",
    ],
)
def test_a_write_is_undone_whatever_its_targets_layout(target):
    pair = Pair(f"""
        target, index = {target}, torch.tensor([1])
        def run():
            target.add_(1)
            return (w * x)[index]
        w = nn.Parameter(torch.ones(4))
    """).run(3)
    pair.change("index[0] = 500").run(1, raises=IndexError).change("index[0] = 2").run(1)
    pair.change("def run(): return target.clone(), target._version").run(1)
    assert counts()["hits"] == 3


def test_views_that_come_to_overlap(clock):
    clock.plain_seconds = 1
    before = "flat = out.detach().flatten() * 1; last, fixed = flat[-4:], flat[6:10]"
    text = source(before=before, after="with torch.no_grad(): fixed.add_(last)") + (
        "sizes = iter(range(8, 99))\n"
        "def run():\n size = next(sizes)\n step(data[:size], labels[:size])"
    )
    pair = Pair(text, wait=False).run(20)
    assert session.log.graphs[-1].has_scheduled_update
    pair.change("sizes = iter([4, 9])").run(1, raises=RuntimeError).run(1)


def test_a_fault_of_ours_is_reported(monkeypatch, clock):
    clock.plain_seconds = 1
    monkeypatch.setattr(linking, "_Linker", None)
    with pytest.raises(InternalError):
        trained(source(), magpy_nb.compile(backend="eager"))
