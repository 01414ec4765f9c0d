"""Turn down lazy conjugation, which Inductor's kernels would read as plain memory."""

from __future__ import annotations

import torch
from torch import fx

from magpy_nb.compiler.declined import DeclinedError
from magpy_nb.compiler.inductor.passes import nodes


def reject_lazy_conjugates(graph: fx.Graph) -> None:
    for value in map(nodes.value_of, graph.nodes):
        if isinstance(value, torch.Tensor) and (value.is_conj() or value.is_neg()):
            raise DeclinedError("it makes a lazily conjugated or negated tensor")
