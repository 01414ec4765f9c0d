"""Walks an autograd graph in torch's order. Torch's own engine needs a driver for CUDA tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from magpy_nb.ir.autograd_nodes import history_of
from magpy_nb.torch_compat.gpu import input_layouts, sequence_number


def run_backward(
    outputs: Sequence[Any],
    seeds: Sequence[Tensor],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any],
    *_: Any,
    **__: Any,
) -> tuple[Tensor | None, ...]:
    """As `autograd.grad` calls the engine."""
    roots, wanted = ([_edge(one) for one in group] for group in (outputs, inputs))
    nodes = sorted(history_of(node for node, _ in roots), key=_age)
    targets, useful = {node for node, _ in wanted}, set[Any]()
    for node in nodes:
        if any(child in targets or child in useful for child, _ in node.next_functions):
            useful.add(node)

    totals: dict[tuple[Any, int], Tensor] = {}

    def add(edge: tuple[Any, int], gradient: Tensor | None) -> None:
        node, position = edge
        if gradient is not None and (node in targets or node in useful):
            layout = input_layouts(node)[position]
            gradient = gradient.sum_to_size(layout.shape).to(layout.dtype)
            totals[edge] = totals[edge] + gradient if edge in totals else gradient

    with torch.set_grad_enabled(create_graph):
        for edge, seed in zip(roots, seeds, strict=True):
            add(edge, seed)
        for node in filter(useful.__contains__, reversed(nodes)):
            given = [totals.get((node, at)) for at in range(len(input_layouts(node)))]
            made = getattr(node, "apply", node)(*given)
            made = made if isinstance(made, tuple) else (made,)
            for edge, gradient in zip(node.next_functions, made, strict=False):
                add(edge, gradient)
    return tuple(map(totals.get, wanted))


def _edge(value: Tensor | GradientEdge) -> tuple[Any, int]:
    edge = value if isinstance(value, GradientEdge) else get_gradient_edge(value)
    return edge.node, edge.output_nr


def _age(node: Any) -> int:
    """A leaf's node, which has no children, is numbered last."""
    return sequence_number(node) if node.next_functions else -1
