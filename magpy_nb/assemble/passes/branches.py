"""Moves branches on a graph's results into the graph, so that it can fail before it writes."""

from __future__ import annotations

from magpy_nb.ir.graph import Op
from magpy_nb.ir.steps import Kind, Step, TensorStep, tested_tensor


def fold_branches(steps: list[Step]) -> list[Step] | None:
    """The steps with a node for each late guard. None if one is no plain test of a tensor."""
    folded: list[Step] = []
    for step in steps:
        if step.late and step.kind is Kind.GUARD:
            tested = tested_tensor(step)
            if tested is None:
                return None
            tensor, op = tested[0], Op("branch", "expect")
            folded.append(TensorStep(op, tested, {}, tensor.grad_enabled, tensor.origin))
        folded.append(step)
    return folded


def keep_gradients_for_exits(steps: list[Step], are_branches_folded: bool) -> None:
    """A backward pass may free old gradients only once the replay can no longer turn back."""
    may_turn_back = not are_branches_folded
    for step in reversed([step for step in steps if step.late]):
        may_turn_back |= step.kind is Kind.GUARD
        if may_turn_back and isinstance(step, TensorStep) and step.function.namespace == "autograd":
            step.kwargs.pop("cleared", None)
