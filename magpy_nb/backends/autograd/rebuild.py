"""Eager's own autograd nodes for a stage, made from its saved tensors without computing anything.

Derivatives of any order depend only on what was saved. So no other value is needed again, and no
random number is drawn or statistic updated twice.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.autograd.plan import Call, Value
from magpy_nb.backends.outputs import empty_like_spec
from magpy_nb.ir.autograd_nodes import native_apply, node_class


class Joined(torch.autograd.Function):
    """One tensor's data and version counter, with another's history."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, data: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return data[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return gradient, None


class Detour:
    """Sends the gradients that reach a rebuilt op's results to the user's own results instead.

    An op that saves its results makes the derivative depend on them. In eager, a second-order pass
    then goes through the tensors that the user holds, with their hooks.
    """

    def __init__(self, results: Sequence[Tensor]) -> None:
        self._results = results
        self._waiting: dict[int, list[Tensor | None]] = {}

    def branching_from(self, operand: Tensor) -> Tensor:
        """The operand, with a node that runs after the op's, and has edges to the results."""
        fork = native_apply(_Fork)
        forked: Tensor = fork(self._waiting, [operand.detach()], operand, *self._results)
        return forked

    def open(self, rebuilt: Sequence[Tensor]) -> None:
        places, waiting = [tensor.output_nr for tensor in rebuilt], self._waiting

        def divert(gradients: Sequence[Tensor | None]) -> Any:
            waiting[torch_compat.current_pass()] = [gradients[at] for at in places]
            return tuple(None if at in places else kept for at, kept in enumerate(gradients))

        node: Any = rebuilt[0].grad_fn
        node.register_prehook(divert)


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, waiting: Any, data: list[Tensor], *histories: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.waiting, ctx.results = waiting, len(histories) - 1
        return data[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        diverted = ctx.waiting.pop(torch_compat.current_pass(), [None] * ctx.results)
        return None, None, gradient, *diverted


def is_scaffolding(node: Any) -> bool:
    """Whether eager has no such node. Its first edge is the one that eager has."""
    return type(node) in (node_class(Joined), node_class(_Fork))


class _Answer:
    """A dispatch mode that has the result of one op ready."""

    supports_higher_order_operators = False

    def __init__(self, op: Any, result: Any) -> None:
        self._op, self._result = op, result

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return self._result if op is self._op else op(*args, **(kwargs or {}))


def rebuild(
    calls: Sequence[Call],
    values: Sequence[Value],
    saved: Mapping[int, Tensor],
    sources: Mapping[int, Tensor],
    detour: Detour | None = None,
) -> dict[int, Tensor]:
    """Every value of the calls. Only the histories of `sources` are used, not their data."""

    def data(number: int) -> Tensor:
        value = values[number]
        if number in saved:
            return saved[number].detach()
        if value.owner not in saved:
            return empty_like_spec(value.spec)
        owner = saved[value.owner].detach()
        offset = owner.storage_offset() + value.offset
        return owner.as_strided(value.spec.shape, value.spec.stride, offset).detach()

    def operand(number: int) -> Tensor:
        return made[number] if number in made else data(number)

    with torch.enable_grad():
        join = native_apply(Joined)
        made = {number: join(history, [data(number)]) for number, history in sources.items()}
        for call in calls:
            if call.is_view:
                made |= call.run(operand)
                continue
            operands = {number: operand(number) for number in call.operands}
            if detour is not None and call is calls[-1]:
                first = next(at for at, tensor in operands.items() if tensor.requires_grad)
                operands[first] = detour.branching_from(operands[first])
            ready = [None if number is None else data(number) for number in call.results]
            ran = call
            if call.in_place is not None:
                ran, target = replace(call, op=call.in_place), call.args[0].index
                before = _before_a_write(data(call.values[0]))
                ready[0] = operands[target] = join(operands[target], [before])
            answer = _Answer(ran.op.resolve(), tuple(ready) if call.returns_several else ready[0])
            with torch_compat.dispatching_to(answer):
                made |= ran.run(operands.__getitem__)
    return made


def _before_a_write(tensor: Tensor) -> Tensor:
    """A write will leave its version as it is now."""
    version = torch_compat.version(tensor)
    if not version:  # Then the user can't reach it, and it may count by itself.
        return tensor.data
    torch_compat.set_versions([tensor], [version - 1])
    return tensor
