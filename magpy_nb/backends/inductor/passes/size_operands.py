"""Symbolic sizes that ops take as numbers."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from magpy_nb import torch_compat
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.symbols import formula_of, holds
from magpy_nb.ir import sizes

_SIZE, _STRIDE = torch.ops.aten.sym_size.int, torch.ops.aten.sym_stride.int
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)


def limit_sizes_to_their_types(graph: fx.Graph) -> None:
    """Eager may raise for a scalar that overflows. Asking makes its fit a condition of the code."""
    for node in nodes.aten_calls(graph):
        dtype = getattr(nodes.value_of(node), "dtype", None)
        if dtype not in (*_NARROW_INTEGERS, torch.float16):
            continue
        limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
        given = nodes.arguments(node)
        for parameter in torch_compat.parameters(node.target):
            value = nodes.value_of(given[parameter.name])
            if "number" in str(parameter.type) and isinstance(value, torch.SymInt):
                fits = (value >= int(limits.min)) & (value <= int(limits.max))
                if not holds(fits) and dtype is not torch.int32:
                    bool(fits)  # A size from data can't say, which declines the graph.


def compute_sizes_in_graph(graph: fx.Graph) -> None:
    """Passes use a fake tensor's sizes as if they were constants. This makes nodes of them."""
    places: dict[Any, tuple[Any, fx.Node, int]] = {}

    def as_node(value: Any) -> Any:
        if not isinstance(value, torch.SymInt):
            return value
        expression = value.node.expr
        symbols = sorted(expression.free_symbols, key=str)
        if not all(one in places for one in symbols):
            raise DeclinedError("an op that is left to eager has a size that depends on data")
        reads = [graph.call_function(places[one][0], places[one][1:]) for one in symbols]
        return graph.call_function(sizes.evaluate, (formula_of(expression, symbols), *reads))

    for node in list(graph.nodes):
        with graph.inserting_before(node):
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), as_node)
        fake = node.meta.get("val")
        if isinstance(fake, torch.Tensor):
            for read, numbers in (_SIZE, fake.shape), (_STRIDE, fake.stride()):
                for dim, number in enumerate(numbers):
                    if isinstance(number, torch.SymInt):
                        places.setdefault(number.node.expr, (read, node, dim))
