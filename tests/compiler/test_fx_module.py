"""A graph as a plain function and as an FX module."""

import weakref

import pytest
import torch
from compiler.recording import record

from magpy_nb.backends.fx_module import to_module, uncompiled
from magpy_nb.ir.graph import Graph, Node, Op, Ref
from magpy_nb.ir.specs import TensorSpec

both_forms = pytest.mark.parametrize("form", [uncompiled, to_module])


@both_forms
def test_awkward_spellings(form):
    def run(x, stop):
        return (
            x.split([1, 2])[1] * 1,
            x[..., None, :stop].clone(),
            x.new(torch.Size([2, 5])).zero_(),
            x.masked_fill(x > 0, float("-inf")),
            (2 - x.mT).to(torch.float64) * 1j,
            torch.full((2,), float("nan"), dtype=torch.half, device=torch.device("cpu")),
            torch.einsum("ij,kj->ik", x, x),
        )

    arguments = torch.randn(3, 4), torch.tensor(2)
    graph, inputs = record(run, *arguments)
    torch.testing.assert_close(form(graph)(*inputs), run(*arguments), equal_nan=True)


@both_forms
def test_each_op_runs_in_its_own_grad_mode(form):
    def run(x):
        tracked = x * 2
        with torch.no_grad():
            return tracked, x * 3

    graph, inputs = record(run, torch.randn(3, requires_grad=True))
    assert [result.requires_grad for result in form(graph)(*inputs)] == [True, False]
    assert torch.is_grad_enabled()


def test_an_error_restores_grad_mode():
    def run(x, index):
        x = x * 2
        with torch.no_grad():
            return x[index]

    graph, (x, _) = record(run, torch.randn(3), torch.tensor([0]))
    with pytest.raises(IndexError):
        uncompiled(graph)(x, torch.tensor([3]))
    assert torch.is_grad_enabled()


def test_a_value_is_dropped_after_its_last_use():
    made = []

    class Step:
        def __neg__(self):
            alive = [reference() is not None for reference in made]
            step = Step()
            step.earlier = alive
            made.append(weakref.ref(step))
            return step

    nodes = tuple(Node(Op("operator", "neg"), (Ref(index),), {}, True) for index in range(4))
    graph = Graph((TensorSpec.of(torch.ones(1)),), nodes, (Ref(4),), ())
    assert uncompiled(graph)(Step())[0].earlier == [False, False, True]
