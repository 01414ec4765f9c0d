"""Graphs on other devices, as far as they can be followed with no such device."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from compiler.recording import record

from magpy_nb.backends.fx_module import to_module
from magpy_nb.backends.inductor.artifact import ALIGNMENT, with_aligned_inputs
from magpy_nb.backends.inductor.passes.checks import fold_checks_into_flags
from magpy_nb.backends.inductor.passes.convolutions import convolve_by_matmul
from magpy_nb.backends.inductor.passes.eager_ops import leave_ops_to_eager
from magpy_nb.backends.inductor.tracing import trace
from magpy_nb.backends.symbols import Symbols

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


def placed(function, arguments, devices):
    """The function's graph, as if each argument had been on its device."""
    graph, _ = record(function, *arguments)
    pairs = zip(graph.inputs, devices, strict=True)
    inputs = tuple(dataclasses.replace(spec, device=device) for spec, device in pairs)
    return dataclasses.replace(graph, inputs=inputs)


def test_each_device_has_its_own_flag():
    def run(tokens, table, count):
        return F.embedding(tokens, table), 7 // count

    arguments = torch.arange(3), torch.randn(3, 2), torch.tensor(2)
    graph = placed(run, arguments, [CUDA, CUDA, CPU])
    module = trace(graph, to_module(graph), Symbols(graph)).module
    assert fold_checks_into_flags(module.graph) == 2
    module.recompile()
    fakes = Symbols(graph).fakes(graph.inputs)
    with fakes[0].fake_mode:
        assert [result.device for result in module(*fakes)] == [CUDA, CPU, CUDA, CPU]


def test_random_ops_stay_on_their_device():
    graph = placed(torch.rand_like, [torch.randn(3)], [CUDA])
    aten = trace(graph, to_module(graph), Symbols(graph)).module.graph
    (call,) = leave_ops_to_eager(aten, CUDA)
    assert [spec.device for spec in (*call.inputs, *call.results)] == [CUDA, CUDA]


@pytest.mark.parametrize(("device", "is_kept"), [(CPU, False), (CUDA, True)])
def test_only_the_cpu_has_its_convolutions_rewritten(device, is_kept):
    graph = placed(F.conv2d, [torch.randn(1, 2, 3, 3), torch.randn(8, 2, 3, 3)], [device] * 2)
    aten = trace(graph, to_module(graph), Symbols(graph)).module.graph
    convolve_by_matmul(aten)
    assert any(node.target is torch.ops.aten.convolution.default for node in aten.nodes) == is_kept


def test_misaligned_inputs_are_copied_and_written_back():
    def call(inputs):
        assert [tensor.data_ptr() % ALIGNMENT for tensor in inputs] == [0, 0]
        total, step = inputs
        inputs.clear()
        return [total.add_(step).sum()]

    total, step = torch.zeros(4), torch.arange(4.0)
    assert with_aligned_inputs(call, mutated=[0])([total[1:], step[1:]]) == [6]
    assert total.tolist() == [0, 1, 2, 3]
