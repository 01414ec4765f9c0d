"""Keep `torch.tensor(n)` from fixing a size, which it would by reading `n` as a Python integer."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from magpy_nb import torch_compat
from magpy_nb.backends import number_ops
from magpy_nb.ir.graph import Op


def build_literals_from_sizes(graph: fx.Graph) -> None:
    """Runs before tracing."""
    for maker in (torch.tensor, torch.as_tensor):
        for node in graph.find_nodes(op="call_function", target=maker):
            if len(node.args) == 1 and node.all_input_nodes:
                node.target, node.args = _literal, (maker is torch.tensor, *node.args)


def _literal(copies: bool, data: Any, **options: Any) -> Any:
    leaves = torch_compat.leaves(data)
    if any(isinstance(leaf, torch.SymInt | torch.SymFloat) for leaf in leaves):
        return number_ops.taking_numbers(Op("torch", "tensor"))(data, **options)
    return torch.tensor(data, **options) if copies else torch.as_tensor(data, **options)
