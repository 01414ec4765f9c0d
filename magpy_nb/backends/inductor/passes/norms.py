"""Take `_foreach_norm` apart on the CPU, where it is only a loop of calls that can't be fused."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from magpy_nb.backends.inductor.passes import nodes


def unroll_norms(graph: fx.Graph) -> None:
    for node in nodes.aten_calls(graph):
        if str(node.target) == "aten._foreach_norm.Scalar":
            given = nodes.arguments(node)
            if all(nodes.value_of(tensor).is_cpu for tensor in given["self"]):
                operands = given["self"], given["ord"], given["dtype"]
                nodes.replace(node, nodes.call(graph, _norms, *operands, like=node))


def _norms(tensors: list[Tensor], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
