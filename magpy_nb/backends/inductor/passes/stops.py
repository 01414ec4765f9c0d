"""Where compiled code reads a GPU's flags. Each read waits for the device, so there are few.

An op that is left to eager may assert on the device, which no process survives. If eager would
have branched away from it, the graph has to stop first. It then waits where eager does.
"""

from __future__ import annotations

import torch
from torch import Tensor, fx

from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.inductor.passes.checks import FLAG, Check
from magpy_nb.backends.inductor.passes.eager_ops import can_fail

# These assert that their parameters are probabilities, rates or deviations.
CHECKED_DRAWS = frozenset({"multinomial", "bernoulli", "poisson", "normal"})

torch.library.define("magpy_nb::require", "(Tensor flag) -> ()")
torch.library.register_fake("magpy_nb::require", lambda flag: None)


def stop_before_device_assertions(graph: fx.Graph) -> None:
    """Runs once checks are folded."""
    unread: dict[torch.device, fx.Node] = {}
    for node in list(graph.nodes):
        if node.meta.get(FLAG) is Check.BRANCH:
            unread[nodes.value_of(node).device] = node
        elif unread and _may_assert_on_device(node):
            with graph.inserting_before(node):
                while unread:
                    nodes.call(graph, torch.ops.magpy_nb.require.default, unread.popitem()[1])


def _may_assert_on_device(node: fx.Node) -> bool:
    operands = map(nodes.value_of, node.all_input_nodes)
    is_on_device = any(isinstance(x, Tensor) and x.device.type != "cpu" for x in operands)
    return (
        is_on_device
        and nodes.is_aten_call(node)
        and (can_fail(node) or nodes.family(node) in CHECKED_DRAWS)
    )
