"""Finds the optimiser's update in a training step. Its sizes are constant whatever the batch's are.

So it can have a schedule where the whole step has none.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from magpy_nb.backends.eager.tape import TO_LIST
from magpy_nb.ir.graph import PART, Graph, Ref, refs_in, resolved
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.policy.demand import MIN_OPERATIONS


class Update(NamedTuple):
    """Consecutive nodes that matter only by what they write. All are known by their values."""

    nodes: range
    # The earlier values that they use, but for changing numbers, which are read again.
    operands: tuple[int, ...]
    numbers: tuple[int, ...]


def find_update(graph: Graph) -> Update | None:
    first = len(graph.inputs)
    nodes = dict(enumerate(graph.nodes, first))
    uses = {at: [ref.index for ref in refs_in((one.args, one.kwargs))] for at, one in nodes.items()}
    end = first + len(nodes)
    last_use = {value: at for at, used in uses.items() for value in used}
    last_use |= {ref.index: end for ref in graph.outputs}
    longest = range(0)
    for at, node in reversed(nodes.items()):
        if node.op.namespace == "autograd":
            break
        has_free_sizes = any(one < first and graph.inputs[one].free for one in uses[at])
        if node.grad_enabled or has_free_sizes or last_use.get(at, at) >= end:
            end = at
        longest = max(longest, range(at, end), key=len)
    if len(longest) < MIN_OPERATIONS or not graph.has_backward:
        return None

    def is_number(value: int) -> bool:
        if value < first:
            return False
        op, used = nodes[value].op, uses[value]
        return (op == TO_LIST and used[0] in graph.numbers) or (op == PART and is_number(used[0]))

    earlier = {value for at in longest for value in uses[at] if value < longest.start}
    numbers = set[int]()
    while found := set(filter(is_number, earlier)):
        numbers |= found
        earlier = (earlier - found) | {value for at in found for value in uses[at]}
    return Update(longest, tuple(sorted(earlier)), tuple(sorted(numbers)))


def as_graph(graph: Graph, update: Update, operands: Sequence[Tensor]) -> Graph:
    """Nothing says which of the step's own results it writes to, so all count as written."""
    first, copied = len(graph.inputs), (*update.numbers, *update.nodes)
    refs = {value: Ref(at) for at, value in enumerate((*update.operands, *copied))}
    nodes = (graph.nodes[value - first] for value in copied)
    places = list(enumerate(update.operands))
    return Graph(
        inputs=tuple(map(TensorSpec.of, operands)),
        nodes=tuple(
            replace(
                node,
                args=resolved(node.args, refs),
                kwargs=resolved(node.kwargs, refs),
                grad_enabled=False,
            )
            for node in nodes
        ),
        outputs=(),
        output_specs=(),
        mutated=tuple(at for at, value in places if value >= first or value in graph.mutated),
        random_devices=graph.random_devices,
        numbers=tuple(at for at, value in places if value in graph.numbers),
        settings=graph.settings,
    )
