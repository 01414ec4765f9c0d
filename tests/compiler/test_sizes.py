"""Inductor's code for graphs whose sizes change. Each test costs a compile, so each covers much."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import magpy_nb
from magpy_nb.runtime.session import session


def agree(plain, jitted, *arguments):
    outcomes = []
    for function in (plain, jitted):
        torch.manual_seed(0)
        copies = [argument.clone() for argument in arguments]
        results = function(*copies)
        strides = [result.stride() for result in results if torch.is_tensor(result)]
        outcomes.append((results, strides, copies, torch.rand(1)))
    torch.testing.assert_close(outcomes[1], outcomes[0], atol=1e-5, rtol=1e-4)


def states():
    return [(graph.state, graph.cause) for graph in magpy_nb.stats()._log.graphs]


def counts():
    stats = magpy_nb.stats()
    return stats.misses, stats.compiles, stats.breaks


def test_one_compile_serves_every_size():
    def run(x, tokens):
        h = F.dropout(x.exp(), 0.3) + x[tokens].mean(0) + torch.randn(len(x), 1)
        x.mul_(2)
        rows, columns = h.shape
        span = torch.tensor(rows - 1)
        halves = torch.cat([h, h[:span]]).t().contiguous() / rows
        return h.softmax(0), halves, halves[:, :rows], rows * columns, torch.arange(rows) * span

    jitted = magpy_nb.compile(run, wait=True, dynamic=True)
    for rows, columns in (5, 4), (3, 9), (40, 2), (4, 4):
        agree(run, jitted, torch.randn(rows, columns), torch.randint(rows, (rows + 2,)))
    with pytest.raises(IndexError):
        jitted(torch.randn(6, 3), torch.tensor([0, 6]))
    assert counts() == (1, 1, 0)
    assert states() == [("compiled", None)]


def test_an_input_with_no_rows_still_gives_its_other_sizes():
    """Inductor reads no size from an empty input, unless a node of the graph asks for it."""

    def run(x):
        x[:, 1:] += 1
        return x.sum(0), x.t() * 2, x.new_ones(x.shape[1]).cumsum(0)

    jitted = magpy_nb.compile(run, wait=True, dynamic=True)
    for columns in 6, 5, 7:
        agree(run, jitted, torch.randn(0, columns))
    assert counts() == (1, 1, 0)
    assert states() == [("compiled", None)]


def test_sizes_that_the_code_does_not_fit_get_a_variant():
    def run(x):
        return (x[:6].sin() * 2,)

    jitted = magpy_nb.compile(run, wait=True, dynamic=True)
    for size in (3, 4, 9, 12, 5, 20):
        agree(run, jitted, torch.randn(size))
    assert counts() == (1, 2, 0)
    assert states() == [("compiled", None)]


def test_a_branch_on_a_results_size_is_decided_before_the_graph():
    def run(x):
        x.add_(1)
        h = torch.cat([x, x]).cos()
        return (h.sum() if len(h) > 10 else h.prod(),)

    jitted = magpy_nb.compile(run, wait=True, dynamic=True)
    for size in (3, 4, 9, 12, 5, 20, 2):
        agree(run, jitted, torch.randn(size))
    assert counts() == (2, 2, 0)


def test_training_on_graphs_of_any_size():
    def trainer():
        torch.manual_seed(0)
        first, second = layers = nn.ModuleList([nn.Linear(3, 8), nn.Linear(8, 2)])
        optimiser = torch.optim.SGD(layers.parameters(), lr=0.1)

        def step(x, y, edges):
            h = first(x).relu()
            h = torch.zeros_like(h).index_add(0, edges[1], h[edges[0]]) / h.size(0)
            loss = F.cross_entropy(second(F.dropout(h, 0.2)), y)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            return loss.item(), first.weight.detach().clone()

        return step

    plain, jitted = trainer(), magpy_nb.compile(trainer(), wait=True, dynamic=True)
    for n in (5, 6, 30, 2, 700, 11):
        edges = torch.randint(n, (2, 3 * n + 1))
        agree(plain, jitted, torch.randn(n, 3), torch.randint(2, (n,)), edges)
    assert counts() == (2, 1, 0)
    assert states() == [("compiled", None)]


def test_sizes_that_depend_on_data():
    def run(x):
        kept = x[x[:, 0] > 0]
        return kept.exp(), kept.sum() * len(kept), x.masked_select(x > 1) + 1, (x > 0).nonzero()

    jitted = magpy_nb.compile(run, wait=True)
    for shift in (0, 0.5, -9, 9, -1, -2):
        agree(run, jitted, torch.randn(20, 3) + shift)
    assert counts() == (1, 1, 0)
    assert states() == [("compiled", None)]


def test_masks_in_a_training_step():
    def run(x, w):
        w = w.requires_grad_()
        h = (x * w).detach()
        h[x > 0] += 1
        kept = x[x > 0]
        (gradient,) = torch.autograd.grad((x * w)[x > 0].square().mean(), w)
        return h, kept[kept.argsort()], torch.multinomial(kept, 1), gradient

    jitted = magpy_nb.compile(lambda x, w: run(x, w * 1), wait=True)
    for _ in range(5):
        agree(lambda x, w: run(x, w * 1), jitted, torch.randn(30), torch.randn(30))
    assert magpy_nb.stats().hits >= 2
    assert states()[-1] == ("compiled", None)


def test_sizes_as_divisors_and_narrow_scalars():
    def run(scores):
        best, width = scores.flatten().topk(2).indices, scores.size(1)
        loss = F.cross_entropy(scores, scores.argmax(1), ignore_index=width)
        return best // width, best % (width - 2), loss, torch.full((2,), width, dtype=torch.uint8)

    jitted = magpy_nb.compile(run, wait=True, dynamic=True)
    for width in (5, 3, 255):
        agree(run, jitted, torch.randn(3, width))
    for width, message in (2, "ZeroDivisionError"), (256, "overflow"):
        with pytest.raises(RuntimeError, match=message):
            jitted(torch.randn(3, width))
    assert counts() == (1, 1, 0)
    assert states() == [("compiled", None)]


def test_a_history_that_outlives_its_graph():
    torch.manual_seed(0)
    first, norm, second = model = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Linear(8, 2))

    def forward(x):
        h = F.dropout(norm(first(x)).relu(), 0.2)
        mixed = (h @ h.transpose(1, 2)).softmax(-1) @ h / h.size(1)
        return second(mixed)[:, 1:], h

    def train_with(forward):
        def train(x):
            out, hidden = forward(x)
            (slope,) = torch.autograd.grad(out.sin().sum(), hidden, create_graph=len(x) == 4)
            loss = forward(x)[0].square().sum() + slope.square().sum()
            return out.detach(), *torch.autograd.grad(loss, list(model.parameters()))

        return train

    jitted = train_with(magpy_nb.compile(forward, wait=True, dynamic=True))
    for batch, length in (3, 5), (2, 7), (4, 4), (9, 30), (3, 6):
        agree(train_with(forward), jitted, torch.randn(batch, length, 3))
        magpy_nb.wait()
    assert counts() == (1, 1, 0)
    builds = session._compiler._builds.values()
    assert len(builds) > 1 and [build.cause for build in builds] == [None] * len(builds)
