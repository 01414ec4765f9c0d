"""From ops as the user wrote them to ATen ops, on fake tensors.

The trace settles autocast, grad mode and composite ops. It keeps every write and every unused op.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import fx

from magpy_nb import torch_compat
from magpy_nb.backends.declined import DeclinedError, blaming_the_backend
from magpy_nb.backends.fx_module import autocast_kept
from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.symbols import Symbols, example_of
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.specs import TensorSpec


@dataclass(frozen=True, slots=True)
class Traced:
    module: fx.GraphModule
    version_bumps: tuple[int, ...]


def trace(graph: Graph, module: fx.GraphModule, symbols: Symbols) -> Traced:
    bumps: list[int] = []

    def run(*inputs: torch.Tensor) -> object:
        before = [(TensorSpec.of(x), x.grad_fn, torch_compat.version(x)) for x in inputs]
        with torch.set_grad_enabled(bool(graph.nodes) and graph.grad_enabled):
            outputs = module(*inputs)
        for index, (spec, grad_fn, version) in enumerate(before):
            tensor = inputs[index]
            if tensor.grad_fn is not grad_fn or tensor.requires_grad != spec.requires_grad:
                raise DeclinedError("it records a write to an input", Reason.NEEDS_AUTOGRAD)
            if TensorSpec.of(tensor) != spec:
                raise DeclinedError("it changes an input's shape or strides")
            bumps.extend([index] * (torch_compat.version(tensor) - version))
        for output, spec in zip(outputs, graph.output_specs, strict=True):
            sizes = map(example_of, output.shape, spec.shape)
            if (output.dim(), output.dtype, *sizes) != (len(spec.shape), spec.dtype, *spec.shape):
                raise DeclinedError(f"torch predicts {TensorSpec.of(output)} for {spec}")
        return outputs

    fakes = symbols.tracked_fakes(graph.inputs)
    with autocast_kept(), blaming_the_backend():
        traced = symbols.trace(run, fakes)
    return Traced(traced, (*bumps, *_foreach_bumps(traced.graph)))


def _foreach_bumps(graph: fx.Graph) -> Iterator[int]:
    """These ops bump versions inside their kernels, which don't run on fake tensors."""
    inputs = map(nodes.value_of, graph.find_nodes(op="placeholder"))
    indices = {torch_compat.storage_id(fake): index for index, fake in enumerate(inputs)}
    for node in nodes.aten_calls(graph):
        if nodes.family(node).startswith("_foreach"):
            for written in nodes.written_arguments(node):
                storage = torch_compat.storage_id(nodes.value_of(written))
                if storage in indices:
                    yield indices[storage]
