"""Compute a result where eager does, if that lets large tensors be freed.

Inductor inlines an element-wise op into its users. Its operands then live until the last of those.
"""

from __future__ import annotations

import torch
from torch import fx

from magpy_nb import torch_compat
from magpy_nb.backends.inductor.footprint import bytes_of
from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.inductor.passes.broadcasts import stored
from magpy_nb.backends.symbols import Symbols
from magpy_nb.torch_compat import inductor


def store_results_of_large_operands(graph: fx.Graph, limit: int, symbols: Symbols) -> None:
    """Runs inside Inductor. No result then keeps over `limit` bytes more alive than its own."""
    inductor.lower_to_buffer(stored)
    placeholders = graph.find_nodes(op="placeholder")
    inputs = {torch_compat.storage_id(one) for at in placeholders for one in nodes.tensors_of(at)}
    # By storage: the buffers that computing it reads, and their sizes.
    reads: dict[int, dict[int, int]] = {storage: {} for storage in inputs}
    for node in list(graph.nodes):
        result = nodes.value_of(node)
        if not isinstance(result, torch.Tensor) or not torch_compat.has_storage(result):
            continue
        if (storage := torch_compat.storage_id(result)) in reads:  # a view
            continue
        size, operands = symbols.at_scale(bytes_of(result), 1), dict[int, int]()
        for fake in (one for at in node.all_input_nodes for one in nodes.tensors_of(at)):
            operands |= reads.get(torch_compat.storage_id(fake), {})
        if sum(operands.values()) - size > limit and nodes.is_aten_call(node):
            with graph.inserting_after(node):
                kept = nodes.call(graph, stored, node, like=node)
            node.replace_all_uses_with(kept, lambda user, kept=kept: user is not kept)
            operands = {}
        # Inductor may store a result for its own reasons, so the larger of the two counts.
        reads[storage] = operands if sum(operands.values()) > size else {storage: size}
