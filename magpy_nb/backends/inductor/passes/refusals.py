"""Turn down the graphs that Inductor gets wrong even around eager's kernels."""

from __future__ import annotations

import torch
from torch import fx

from magpy_nb import torch_compat
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.inductor.trusted import REALS


def reject_writes_through_foreign_views(graph: fx.Graph) -> None:
    """Inductor may read a tensor before a write through a view that it didn't lower itself."""
    written, foreign = set(), set()
    for node in nodes.aten_calls(graph):
        targets = [one for one in nodes.written_arguments(node) if isinstance(one, fx.Node)]
        written |= {torch_compat.storage_id(nodes.value_of(one)) for one in targets}
        if node.target.is_view:  # type: ignore[union-attr]
            tensors = nodes.tensors_of(node.all_input_nodes[0]) + nodes.tensors_of(node)
            types = {tensor.dtype for tensor in tensors}
            if len(types) > 1 or not types <= REALS:
                foreign |= set(map(torch_compat.storage_id, tensors))
    if written & foreign:
        raise DeclinedError("it writes to a tensor that has a complex view, or one of another type")


def reject_overlapping_lists(graph: fx.Graph) -> None:
    """Eager updates a list's tensors in turn, so one may see another's write. Inductor doesn't."""
    for node in nodes.aten_calls(graph):
        if nodes.family(node).startswith("_foreach") and (written := nodes.written_arguments(node)):
            places = {
                torch_compat.storage_id(nodes.value_of(x)): at for at, x in enumerate(written)
            }
            for operand in node.args:
                items = enumerate(operand) if isinstance(operand, list) else [(None, operand)]
                for at, item in items:
                    if isinstance(fake := nodes.value_of(item), torch.Tensor) and (
                        places.get(torch_compat.storage_id(fake), at) != at
                    ):
                        raise DeclinedError(f"{node.target} updates tensors that share memory")


def reject_recurrent_workspaces(graph: fx.Graph) -> None:
    """A recurrent kernel leaves its backward pass a buffer whose size only the kernel knows."""
    for node in nodes.aten_calls(graph):
        if "rnn" in (name := nodes.family(node)) and name.endswith("_backward"):
            raise DeclinedError(f"torch can't predict what {name.removesuffix('_backward')} saves")


def reject_lazy_conjugates(graph: fx.Graph) -> None:
    """Inductor's kernels would read them as plain memory."""
    for value in map(nodes.value_of, graph.nodes):
        if isinstance(value, torch.Tensor) and (value.is_conj() or value.is_neg()):
            raise DeclinedError("it makes a lazily conjugated or negated tensor")
