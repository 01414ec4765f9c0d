"""A trial of the hooks that order a graph's writes, for a torch that they were not tested with.

The runtime keeps no copy of what compiled code writes to. A hook that no longer does its job
would lose the user's weights at the first error, where no comparison of results would see it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from magpy_nb.backends.fx_module import GraphFunction, uncompiled
from magpy_nb.backends.inductor.eager_call import BadDataError
from magpy_nb.ir import torch_settings
from magpy_nb.ir.graph import Graph, Node, Op, Ref
from magpy_nb.ir.specs import TensorSpec

SIZE = 32


def try_out_writes(compile_graph: Callable[[Graph], GraphFunction]) -> str | None:
    """What is wrong with the writes of code that has been compiled so, if anything."""
    graph = _graph()
    compiled = compile_graph(graph)
    for row in 3, SIZE:
        got, want = _inputs(row), _inputs(row)
        with torch.no_grad(), contextlib.suppress(BadDataError):
            compiled(*got)
            uncompiled(graph)(*want)
        if not all(map(torch.equal, got, want)):
            return "its writes go wrong" if row < SIZE else "its writes come before its checks"
    return None


def _inputs(row: int) -> list[torch.Tensor]:
    table = torch.arange(SIZE * SIZE, dtype=torch.float32).view(SIZE, SIZE)
    return [table, table % 3, torch.ones(SIZE), torch.tensor([row])]


def _graph() -> Graph:
    """Writes come first, one of them reads what it writes to, and a check of `rows` comes last."""
    table, weights, counts, rows = map(Ref, range(4))
    calls: list[tuple[Any, ...]] = [
        ("add_", counts, 1),
        ("mm", weights, weights),
        ("__setitem__", table, rows, counts),
        ("flip", table, 0),
        ("add_", table, Ref(7)),
        ("add_", weights, Ref(5)),
        ("index_select", Ref(5), 0, rows),
    ]
    inputs = _inputs(0)
    return Graph(
        inputs=tuple(map(TensorSpec.of, inputs)),
        nodes=tuple(Node(Op("method", name), tuple(args), {}, False) for name, *args in calls),
        outputs=(Ref(10),),
        output_specs=(TensorSpec.of(torch.empty(1, SIZE)),),
        mutated=(0, 1, 2),
        settings=torch_settings.read(),
    )
