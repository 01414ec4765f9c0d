"""How a run's results differ from the baseline's, in words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from magpy_nb import torch_compat
from magpy_nb.ir import numbers
from magpy_nb.ir.graph import PART, Graph, Node, Ref
from magpy_nb.verify.observations import GRADIENT, INPUT, OUTPUT, RANDOM_STATE, Name


@dataclass(frozen=True, slots=True)
class Difference:
    name: Name
    largest: float
    # What is wrong with that result, in words.
    detail: str
    # How many more results differ.
    others: int = 0
    is_only_in_gradients: bool = False

    def __str__(self) -> str:
        return self.described()

    def described(self, *asides: str) -> str:
        more = f"; {self.others} more {'results differ' if self.others > 1 else 'result differs'}"
        return " ".join([str(self.name), *asides, self.detail]) + (more if self.others else "")

    def node(self, graph: Graph) -> Node | None:
        """The one that makes the result, or last writes to it."""
        kind, number = self.name
        if kind == OUTPUT:
            return _maker(graph, graph.outputs[number])
        writers = (
            node
            for node in reversed(graph.nodes)
            if numbers.is_in_place(node.op) and Ref(number) in torch_compat.leaves(node.args[:1])
        )
        return next(writers, None) if kind == INPUT else None


def _maker(graph: Graph, value: Ref) -> Node | None:
    """For one of a call's several results, that call."""
    if value.index < len(graph.inputs):
        return None
    node = graph.nodes[value.index - len(graph.inputs)]
    is_part = node.op == PART and isinstance(node.args[0], Ref)
    whole = _maker(graph, node.args[0]) if is_part else None
    return whole if whole is not None and whole.shape is None else node


def worst_of(found: Sequence[Difference]) -> Difference | None:
    worst = max(found, key=lambda one: (one.name.kind != RANDOM_STATE, one.largest), default=None)
    others = len({one.name for one in found}) - 1
    is_backward = all(one.name.kind == GRADIENT for one in found)
    return worst and replace(worst, others=others, is_only_in_gradients=is_backward)
