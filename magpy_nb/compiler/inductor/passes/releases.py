"""Free the gradients that `zero_grad` has dropped, before the backward pass makes new ones.

If the forward pass fails, eager never gets to `zero_grad`. So the call that frees them takes the
flags of the checks so far. It hands the seeds on, which keeps it ahead of the backward pass.
"""

from __future__ import annotations

import torch
from torch import Tensor, fx

from magpy_nb.trace import gradients

torch.library.define(
    "magpy_nb::release", "(Tensor[] seeds, Tensor[] leaves, Tensor[] flags) -> Tensor[]"
)


def _fake_release(seeds: list[Tensor], leaves: list[Tensor], flags: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(seed) for seed in seeds]


torch.library.register_fake("magpy_nb::release", _fake_release)


def release_cleared_gradients(graph: fx.Graph) -> None:
    """Runs before tracing."""
    for node in graph.find_nodes(op="call_function", target=gradients.backward):
        if "cleared" in node.kwargs:
            with graph.inserting_before(node):
                seeds = graph.call_function(_released, (node.args[1], node.kwargs["cleared"]))
            node.update_arg(1, seeds)


def _released(seeds: list[Tensor], leaves: list[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        handed_on: list[Tensor] = torch.ops.magpy_nb.release(seeds, leaves, [])
    return handed_on
