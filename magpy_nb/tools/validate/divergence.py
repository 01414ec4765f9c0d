"""Finds the first node at which compiled code goes wrong, by compiling ever shorter graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magpy_nb.backends.fx_module import uncompiled
from magpy_nb.backends.in_process import trying_out
from magpy_nb.ir.graph import PART, Graph, History, Node, Op, Ref, refs_in
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.verify.clones import clones
from magpy_nb.verify.differences import Difference


class Divergence(NamedTuple):
    node: int
    # The shortest graph that shows it, and what differs there.
    graph: Graph
    difference: Difference


def first_divergence(
    graph: Graph,
    inputs: Sequence[Tensor],
    with_gradients: bool,
    compare: Callable[[Graph], Difference | None],
) -> Divergence | None:
    """The graph is right up to the node before this one. None if only the whole of it is wrong."""
    right, wrong, found = 0, len(graph.nodes) + 1, None
    while wrong - right > 1:
        count = (right + wrong) // 2
        try:
            beginning = first_nodes(graph, count, inputs, with_gradients)
            difference = compare(beginning)
        except Exception:  # What can't be compiled alone is not shown to be wrong.
            difference = None
        if difference is None:
            right = count
        else:
            wrong, found = count, Divergence(count - 1, beginning, difference)
    return found


def first_nodes(graph: Graph, count: int, inputs: Sequence[Tensor], with_gradients: bool) -> Graph:
    """Its results are the last node's, and what later nodes need. So the rest still fuses."""
    first, later = len(graph.inputs), graph.nodes[count:]
    needed = {ref.index for ref in refs_in([[(n.args, n.kwargs) for n in later], graph.outputs])}
    live = [Ref(at) for at in sorted(needed | {first + count - 1}) if first <= at < first + count]
    # Autocast has to be switched back.
    switches = [
        node for node in later if node.op.namespace == "mode" and not any(refs_in(node.args))
    ]
    nodes = [*graph.nodes[:count], *switches]
    values = _run(replace(graph, nodes=tuple(nodes), outputs=tuple(live)), inputs)

    outputs, mode = [], with_gradients or nodes[-1].grad_enabled

    def call(op: Op, *arguments: Any) -> Ref:
        nodes.append(Node(op, arguments, {}, mode))
        return Ref(first + len(nodes) - 1)

    def expose(ref: Ref, value: Any) -> None:
        if isinstance(value, Tensor):
            source = ref if with_gradients else call(Op("method", "detach"), ref)
            outputs.append(call(Op("method", "clone"), source))  # Results share no memory.
        elif isinstance(value, tuple | list):
            for position, part in enumerate(value):
                if isinstance(part, Tensor):
                    expose(call(PART, ref, position), part)

    for ref, value in zip(live, values, strict=True):
        expose(ref, value)
    beginning = replace(graph, nodes=tuple(nodes), outputs=tuple(outputs))
    results = _run(beginning, inputs)
    histories = tuple(History(one.grad_fn and one.grad_fn.name(), 0) for one in results)
    return replace(
        beginning,
        output_specs=tuple(_spec(result, graph.is_dynamic) for result in results),
        histories=histories if any(history.name for history in histories) else (),
    )


def _run(graph: Graph, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    with trying_out(graph):
        torch.set_grad_enabled(graph.grad_enabled)
        return uncompiled(graph)(*clones(graph, inputs, copied=set(graph.mutated)))


def _spec(result: Tensor, is_dynamic: bool) -> TensorSpec:
    spec, dims = TensorSpec.of(result), range(result.dim())
    return spec.freed(dims, [dim for dim in dims if spec.stride[dim] > 1]) if is_dynamic else spec
