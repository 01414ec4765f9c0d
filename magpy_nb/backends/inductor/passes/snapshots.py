"""Copy the values that Inductor would overwrite before it has read them.

This runs inside Inductor. By then every write to an input is a `copy_` at the graph's end, and
`x.clone()` or `x * 1` has become `x`. Next, scatter ops will be made to work in place. Without the
copies, `old = x.clone(); x.copy_(y); y.copy_(old)` swaps nothing, and `x[order] = x.clone()` reads
rows that it has just written.
"""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import torch
from torch import fx

from magpy_nb.backends.inductor.passes import nodes

# Ops that Inductor may run in the memory of their first argument.
SCATTERS = frozenset(
    {
        "as_strided_scatter",
        "diagonal_scatter",
        "index_put",
        "_unsafe_index_put",
        "select_scatter",
        "slice_scatter",
    }
)


def snapshot_overwritten_values(graph: fx.Graph) -> None:
    _snapshot_scattered_values(graph)
    _snapshot_written_inputs(graph)


def _snapshot_scattered_values(graph: fx.Graph) -> None:
    for node in filter(_is_scatter, list(graph.nodes)):
        node.args = (node.args[0], *fx.map_arg(node.args[1:], partial(_safe_operand, node)))


def _safe_operand(scatter: fx.Node, operand: fx.Node) -> fx.Node:
    is_shared = _base(operand) is _base(scatter.args[0])
    return _snapshot(operand, before=scatter) if is_shared else operand


def _snapshot_written_inputs(graph: fx.Graph) -> None:
    writes: dict[fx.Node, fx.Node] = {}
    output = graph.output_node()
    reads = [(output, result) for result in output.all_input_nodes]
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        written, source = write.args[:2]
        writes.setdefault(written, write)
        is_aligned = nodes.value_of(source).stride() == nodes.value_of(written).stride()
        if not (is_aligned and _home(source) is written):
            reads.append((write, source))
    for reader, value in reads:
        if write := writes.get(_home(value)):
            reader.replace_input_with(value, _snapshot(value, before=write))


def _snapshot(value: fx.Node, before: fx.Node) -> fx.Node:
    with value.graph.inserting_before(before):
        copy = value.graph.call_function(torch.ops.aten.clone.default, (value,))
    copy.meta["val"] = nodes.value_of(value).clone()
    return copy


def _is_scatter(node: fx.Node) -> bool:
    return nodes.is_aten_call(node) and nodes.family(node) in SCATTERS


def _base(node: Any) -> Any:
    """What `node` is a view of. By schema, since fake tensors still show the dropped copies."""
    while True:
        call = node.args[0] if node.target is operator.getitem else node
        if not (nodes.is_aten_call(call) and call.target.is_view):
            return node
        node = call.args[0]


def _home(node: Any) -> Any:
    """The value in whose memory `node` may end up."""
    while _is_scatter(node := _base(node)):
        node = node.args[0]
    return node
