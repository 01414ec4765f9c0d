"""Generated code needs about the memory that eager does. These are lowered, and only a few run."""

import pytest
import torch
import torch.nn.functional as F
from compiler.recording import record
from harness import Pair

import magpy_nb
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.inductor import lowering
from magpy_nb.ir import memory, sizes

pytestmark = pytest.mark.inductor


def summed(x, w):
    total = x @ w
    for _ in range(12):
        total = total + (F.dropout(x, 0.1) @ w).softmax(-1)
    return total


def masked(x, w):
    y = x @ w
    for _ in range(12):
        y = F.dropout(y, 0.1).sin()
    return y


def large(function):
    return record(function, torch.rand(500, 4), torch.rand(4, 100))[0]


@pytest.fixture
def little_slack(monkeypatch):
    monkeypatch.setattr(memory, "SLACK_BYTES", 100_000)


@pytest.mark.parametrize("function", [summed, masked])
def test_an_unrolled_loop_frees_each_turn(function, little_slack):
    graph, size = large(function), 200_000
    fused = lowering._lower(graph, lowering.UNWATCHED, limit=None)
    assert fused.footprint.excess() > 2 * size
    assert lowering.lower(graph).footprint.excess() <= size


def test_code_that_fits_is_fused_as_usual():
    graph = large(summed)
    fused = lowering._lower(graph, lowering.UNWATCHED, limit=None)
    assert lowering.lower(graph).wrapper.source == fused.wrapper.source


def test_a_large_backup_is_declined(little_slack):
    def cached(cache, w):
        cache[0] = w[:, 0].sum()
        return cache @ w

    graph = record(cached, torch.rand(1000, 100), torch.rand(100, 2))[0]
    with pytest.raises(DeclinedError, match="more memory than eager"):
        lowering.lower(graph)


def test_symbolic_sizes_get_a_variant_before_they_need_too_much():
    source = """
        x = torch.arange(32.0).view(8, 4)
        w = nn.Parameter(torch.eye(4), requires_grad=False)
        def run():
            total = 0
            for i in range(12):
                total = total + ((x + i) @ w).relu()
            return total[:2, :2].clone()
    """
    Pair(source, dynamic=True).run(2).expect(hits=1)
    [captured] = magpy_nb.graphs()
    condition = lowering.lower(captured._graph).condition
    assert sizes.evaluate(condition, 8000, 4) and not sizes.evaluate(condition, 2**21, 4)


def test_code_in_phases_is_right():
    source = """
        w = torch.ones(10_000_000, dtype=torch.int32)
        def run():
            y, firsts = w, []
            for i in range(6):
                y = (y + i).flip(0)
                firsts.append(y[0] * 2)
            return torch.stack(firsts), y.max()
    """.replace("w", "_w")
    Pair(source, "inductor").run().expect(hits=2)
    assert magpy_nb.stats().compiles == 1
