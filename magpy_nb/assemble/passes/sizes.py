"""Settles what a graph with changing sizes computes and checks, once all uses are known."""

from __future__ import annotations

from magpy_nb.ir.graph import PART, Op
from magpy_nb.ir.steps import Step, TensorStep, steps_in


def drop_unused_sizes(nodes: list[TensorStep], outputs: list[Step]) -> list[TensorStep]:
    if not any(node.is_incidental for node in nodes):
        return nodes
    used, kept = set(outputs), []
    for node in reversed(nodes):
        if node in used or not node.is_incidental:
            kept.append(node)
            used.update(steps_in((node.args, node.kwargs)))
    return kept[::-1]


def check_views(nodes: list[TensorStep]) -> list[TensorStep]:
    """At other sizes, a `reshape` may copy where it made a view, or the other way round."""
    checked = []
    for node in nodes:
        checked.append(node)
        if not (node.varies and node.is_watched):
            continue
        call = node.args[0] if node.function == PART else node
        if call.function.namespace == "autograd" or call.function.name.startswith("_foreach"):
            continue
        operands = [step for step in steps_in((call.args, call.kwargs)) if step.spec is not None]
        if operands:
            arguments = node, operands, node.base is not None
            op = Op("size", "expect_view")
            checked.append(TensorStep(op, arguments, {}, node.grad_enabled, node.origin))
    return checked
