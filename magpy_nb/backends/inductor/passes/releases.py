"""Free the gradients that `zero_grad` has dropped, before the backward pass makes new ones.

If the forward pass fails, eager never gets to `zero_grad`. So the call that frees them takes the
flags of the checks so far. It hands the seeds on, which keeps it ahead of the backward pass.
If a later op failed, Python would run the step again without them. So there must be no such op.
"""

from __future__ import annotations

import torch
from torch import Tensor, fx

from magpy_nb import torch_compat
from magpy_nb.backends import number_ops
from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.inductor.passes.checks import FLAG, Check
from magpy_nb.backends.inductor.passes.eager_ops import can_fail
from magpy_nb.backends.symbols import example_of
from magpy_nb.ir import gradients

torch.library.define(
    "magpy_nb::release", "(Tensor[] seeds, Tensor[] leaves, Tensor[] flags) -> Tensor[]"
)


def _fake_release(seeds: list[Tensor], leaves: list[Tensor], flags: list[Tensor]) -> list[Tensor]:
    return [torch.empty_like(seed) for seed in seeds]


torch.library.register_fake("magpy_nb::release", _fake_release)
torch.library.define("magpy_nb::end_of_backward", "(Tensor seed) -> ()")
torch.library.register_fake("magpy_nb::end_of_backward", lambda seed: None)


def release_cleared_gradients(graph: fx.Graph) -> None:
    """Runs before tracing."""
    for node in graph.find_nodes(op="call_function", target=gradients.backward):
        if "cleared" in node.kwargs:
            with graph.inserting_before(node):
                seeds = graph.call_function(_released, (node.args[1], node.kwargs["cleared"]))
            node.update_arg(1, seeds)
            with graph.inserting_after(node):
                graph.call_function(_mark_end, (seeds,))


def check_numbers_before_releases(graph: fx.Graph) -> None:
    """Runs before checks are folded. An optimiser's would otherwise cancel every release."""
    releases = graph.find_nodes(op="call_function", target=torch.ops.magpy_nb.release.default)
    if not releases:
        return
    first = min(releases)

    def move_up(node: fx.Node) -> None:
        if node > first:
            for operand in node.all_input_nodes:
                move_up(operand)
            first.prepend(node)

    for node in graph.find_nodes(op="call_function", target=torch_compat.assert_with_message):
        if node.args[1] == number_ops.OUT_OF_RANGE:
            move_up(node)


def cancel_releases_before_checks(graph: fx.Graph) -> bool:
    """Runs once checks are folded. Returns whether a release has then tested all that can fail.

    The checks of indices in a backward pass only repeat the forward pass's.
    """
    pending, is_all_tested = None, False
    finished: list[fx.Node] = []
    for node in list(graph.nodes):
        if node.target is torch.ops.magpy_nb.release.default:
            pending, is_all_tested = node, True
        elif node.target is torch.ops.magpy_nb.end_of_backward.default:
            assert pending is not None
            finished.append(pending)
            graph.erase_node(node)
        elif FLAG in node.meta or (nodes.is_aten_call(node) and can_fail(node)):
            is_all_tested &= node.meta.get(FLAG) is Check.INDEX and pending not in finished
            for release in finished:
                nodes.set_argument(release, "leaves", [])
                nodes.set_argument(release, "flags", [])
    return is_all_tested


def released_bytes(graph: fx.Graph) -> int:
    releases = graph.find_nodes(op="call_function", target=torch.ops.magpy_nb.release.default)
    leaves = (leaf for node in releases for leaf in nodes.arguments(node)["leaves"])
    return sum(example_of(nodes.value_of(leaf).untyped_storage().nbytes(), 0) for leaf in leaves)


def _mark_end(seeds: list[Tensor]) -> None:
    with torch.no_grad():
        torch.ops.magpy_nb.end_of_backward(seeds[0])


def _released(seeds: list[Tensor], leaves: list[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        handed_on: list[Tensor] = torch.ops.magpy_nb.release(seeds, leaves, [])
    return handed_on
