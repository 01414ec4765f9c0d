"""Compute a costly operand once, and not for every element that it is broadcast to.

Inductor inlines such an expression, say a square root for each channel, into the loops that use
it. The C++ compiler can't hoist it out again: for all it knows, the loop's stores change it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.symbols import example_of
from magpy_nb.torch_compat import inductor

COSTLY = frozenset(
    "div reciprocal sqrt rsqrt pow exp expm1 log log1p sin cos tanh sigmoid erf".split()
)
# Storing costs an allocation, which this many repeats pay for.
MIN_REPEATS = 8
MIN_ELEMENTS = 1024

torch.library.define("magpy_nb::stored", "(Tensor value) -> Tensor")
torch.library.register_fake("magpy_nb::stored", lambda value: torch.empty_like(value))
# Its argument, but Inductor has to keep that in memory.
stored = torch.ops.magpy_nb.stored.default


def store_broadcast_operands(graph: fx.Graph) -> None:
    """Runs inside Inductor."""
    inductor.lower_to_buffer(stored)
    costly: set[fx.Node] = set()
    for node in list(graph.nodes):
        size = _cpu_size(node)
        if not size or not nodes.is_aten_call(node):
            continue
        inherits = any(part in costly and _cpu_size(part) == size for part in node.all_input_nodes)
        if nodes.family(node) in COSTLY or (inherits and _is_inlined(node)):
            costly.add(node)
            least = max(size * MIN_REPEATS, MIN_ELEMENTS)
            if loops := [use for use in node.users if _cpu_size(use) >= least and _is_inlined(use)]:
                with graph.inserting_after(node):
                    once = nodes.call(graph, stored, node, like=node)
                for loop in loops:
                    loop.replace_input_with(node, once)


def store_broadcast_masks(graph: fx.Graph) -> None:
    """Runs inside Inductor. As numbers of the result's type, a mask needs no conversion to load."""
    inductor.lower_to_buffer(stored)
    aten, convert = torch.ops.aten, torch.ops.prims.convert_element_type.default
    for node in graph.find_nodes(op="call_function", target=aten.where.self):
        mask: Any = node.args[0]
        fake, dtype = nodes.value_of(mask), nodes.value_of(node).dtype
        least = max(_cpu_size(mask) * MIN_REPEATS, MIN_ELEMENTS)
        is_along_rows = fake.dim() and example_of(fake.size(-1), 0) > 1
        if dtype in (torch.float32, torch.float64) and is_along_rows and _cpu_size(node) >= least:
            with graph.inserting_before(node):
                numbers = nodes.call(graph, convert, mask, dtype)
                numbers.meta["val"] = fake.to(dtype)
                once = nodes.call(graph, stored, numbers, like=numbers)
                node.update_arg(0, nodes.call(graph, aten.gt.Scalar, once, 0, like=mask))


def _cpu_size(node: fx.Node) -> int:
    value = nodes.value_of(node)
    return example_of(value.numel(), 0) if isinstance(value, Tensor) and value.is_cpu else 0


def _is_inlined(node: fx.Node) -> bool:
    if not nodes.is_aten_call(node):
        return False
    is_view, tags = node.target.is_view, node.target.tags  # type: ignore[union-attr]
    return is_view or torch.Tag.pointwise in tags or nodes.family(node) == "convert_element_type"
