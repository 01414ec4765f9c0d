"""Add to a matrix product as it is made, on the CPU. That saves a pass over both."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.symbols import is_symbolic

aten = torch.ops.aten


def add_within_products(graph: fx.Graph) -> None:
    """Runs inside Inductor, where no op writes to its operands."""
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if len(node.args) != 2 or node.kwargs or not all(_are_alike(x, node) for x in node.args):
            continue
        operands: Any = node.args
        for product, term in operands, operands[::-1]:
            if product.target is aten.mm.default and len(product.users) == 1 and term != product:
                with graph.inserting_before(node):
                    both = nodes.call(graph, aten.addmm.default, term, *product.args, like=node)
                nodes.replace(node, both)
                graph.erase_node(product)
                break


def _are_alike(operand: Any, result: fx.Node) -> bool:
    """Not in a half type, where eager rounds the product first."""
    given, made = nodes.value_of(operand), nodes.value_of(result)
    if not isinstance(given, Tensor) or is_symbolic(*given.shape, *made.shape, *made.stride()):
        return False
    is_suited = (
        made.is_cpu and made.dtype in (torch.float32, torch.float64) and made.is_contiguous()
    )
    return is_suited and (given.shape, given.dtype) == (made.shape, made.dtype)
