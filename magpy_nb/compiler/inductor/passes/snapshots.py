"""Put back the copies of written inputs that Inductor takes for redundant.

By the time this runs, inside Inductor, every write to an input is a `copy_` at the graph's end, and
`x.clone()` or `x * 1` has become `x`. Whatever reads that after the `copy_` gets the new value:
`old = x.clone(); x.copy_(y); y.copy_(old)` would swap nothing.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from magpy_nb.compiler import torch_private
from magpy_nb.compiler.inductor.passes import nodes


def snapshot_overwritten_inputs(graph: fx.Graph) -> None:
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    first_writes: dict[fx.Node, fx.Node] = {}
    readers = []
    for write in writes:
        written, source = write.args[:2]
        first_writes.setdefault(_base(written), write)
        if source is not written:
            readers.append((write, source))
    output = graph.output_node()
    readers += [(output, result) for result in output.all_input_nodes]

    for reader, value in readers:
        if write := first_writes.get(_base(value)):
            with graph.inserting_before(write):
                snapshot = graph.call_function(torch.ops.aten.clone.default, (value,))
            snapshot.meta["val"] = nodes.value_of(value).clone()
            reader.replace_input_with(value, snapshot)


def _base(node: Any) -> Any:
    """By the ops' schemas, since the fake tensors still show the copies that were dropped."""
    while isinstance(node, fx.Node):
        call: Any = node.args[0] if node.target is operator.getitem else node
        if not (torch_private.is_aten_op(call.target) and call.target.is_view):
            break
        node = call.args[0]
    return node
