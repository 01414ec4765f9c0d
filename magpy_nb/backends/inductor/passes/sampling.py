"""Take a single draw from a categorical distribution apart, on the CPU.

Torch divides the weights by exponential noise and takes the largest, after eight ops that check
them. Here only the noise is left to torch, so the draw is the same and all the rest fuses.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, fx

from magpy_nb import torch_compat
from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.symbols import holds

# In half precision, the quotient's rounding would decide between close candidates.
DTYPES = (torch.float32, torch.float64)


def spell_out_single_draws(graph: fx.Graph) -> None:
    for node in nodes.aten_calls(graph):
        if node.target is not torch.ops.aten.multinomial.default:
            continue
        given = nodes.arguments(node)
        weights = given["self"]
        fake = nodes.value_of(weights)
        is_suited = fake.is_cpu and fake.dtype in DTYPES and holds(fake.numel() > 0)
        if given["num_samples"] == 1 and is_suited:
            are_valid = nodes.call(graph, _are_valid, weights)
            are_valid.meta["val"] = fake.new_empty((), dtype=torch.bool)
            nodes.call(graph, torch_compat.assert_with_message, are_valid, "invalid weights")
            noise = nodes.call(graph, torch.ops.aten.exponential.default, weights)
            noise.meta["val"] = torch.empty_like(fake)
            nodes.replace(node, nodes.call(graph, _winners, weights, noise, like=node))


def _are_valid(weights: Tensor) -> Tensor:
    return ((weights >= 0) & (weights < math.inf)).all() & (weights > 0).any(-1).all()


def _winners(weights: Tensor, noise: Tensor) -> Tensor:
    return (weights / noise).argmax(-1, keepdim=True)
