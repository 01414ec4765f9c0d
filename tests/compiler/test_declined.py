"""What Inductor can't compile gets a cause."""

import dataclasses

import pytest
import torch
from compiler.comparing import build, cause, check
from compiler.recording import record
from versions import SCRIPT

from magpy_nb.backends.declined import summary
from magpy_nb.ir.reasons import Reason


def test_a_write_that_autograd_records(compiler):
    def run(total, weight):
        total.add_(weight)

    graph, inputs = record(run, torch.zeros(3), torch.randn(3))
    weight = dataclasses.replace(graph.inputs[1], requires_grad=True)
    graph = dataclasses.replace(graph, inputs=(graph.inputs[0], weight))
    assert build(compiler, graph, inputs).cause.reason is Reason.NEEDS_AUTOGRAD


@pytest.mark.parametrize("backend", ["inductor", SCRIPT, "aot_eager"])
def test_overlapping_writes(compiler, backend):
    graph, inputs = record(torch.Tensor.add_, torch.zeros(3), torch.ones(3))
    graph = dataclasses.replace(graph, overlapping=True)
    assert "shares memory" in build(compiler, graph, inputs, backend).cause.detail


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.as_strided((2,), (2,)) + 1, "as_strided addresses a tensor's storage"),
        (lambda x: torch.complex(x, x).conj() * 2, "lazily conjugated"),
        (lambda x: torch.complex(x, x)[1:].mul_(2) + 1, "has a complex view"),
        (lambda x: torch._foreach_mul_([x, x], 0.5)[0] + 1, "tensors that share memory"),
        (lambda x: torch._foreach_add_([x[:3], x[1:]], 1)[0] + 1, "tensors that share memory"),
        (lambda x: torch._foreach_add_([x, y := x * 2], [y, x])[0] + 1, "that share memory"),
        (lambda x: x.nonzero() + 1, "nonzero"),
    ],
)
def test_ops_that_inductor_would_get_wrong(compiler, function, words):
    why = cause(compiler, function, torch.randn(4))
    assert why.reason is Reason.NOT_COMPILABLE
    assert words in why.detail


def test_a_conjugated_input(compiler):
    why = cause(compiler, torch.sin, torch.randn(3, dtype=torch.complex64).conj())
    assert "lazily conjugated" in why.detail


def test_a_change_of_an_inputs_shape(compiler):
    graph, _ = record(lambda x: x.t_() + 1, torch.randn(3, 3))
    assert "shape or strides" in build(compiler, graph, []).cause.detail
    check(compiler, torch.tanh, torch.randn(3))  # the worker goes on


def test_no_cpp_compiler(own_compiler, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cause(own_compiler, torch.sin, torch.randn(3)).reason is Reason.NO_COMPILER
    check(own_compiler, torch.sin, torch.randn(3), backend="aot_eager")


def test_a_cpp_error_is_summed_up_by_its_complaint():
    error = RuntimeError("C++ compile error\n\ng++ -O3 a.cpp\na.cpp:1:10: fatal error: no Python.h")
    assert summary(error) == "RuntimeError: no Python.h"
