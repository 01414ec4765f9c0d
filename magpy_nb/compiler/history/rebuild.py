"""Eager's own autograd nodes for a stage, made from its saved tensors without computing anything.

Derivatives of any order depend only on what was saved. So no other value is needed again, and no
random number is drawn or statistic updated twice.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from magpy_nb.compiler import torch_private
from magpy_nb.compiler.history.plan import Call, Value
from magpy_nb.compiler.outputs import empty_like_spec
from magpy_nb.trace.autograd_nodes import native_apply


class Joined(torch.autograd.Function):
    """One tensor's data and version counter, with another's history."""

    @staticmethod
    def forward(ctx: Any, history: Tensor, data: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return data[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return gradient, None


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
) -> dict[int, Tensor]:
    """Every value of the calls. Only the histories of `sources` are used, not their data."""

    def data(number: int) -> Tensor:
        value = values[number]
        if value.owner not in saved:
            return empty_like_spec(value.spec)
        owner = saved[value.owner].detach()
        if number == value.owner:
            return owner
        offset = owner.storage_offset() + value.offset
        return owner.as_strided(value.spec.shape, value.spec.stride, offset).detach()

    def operand(number: int) -> Tensor:
        return made[number] if number in made else data(number)

    with torch.enable_grad():
        join = native_apply(Joined)
        made = {number: join(history, [data(number)]) for number, history in sources.items()}
        for call in calls:
            function = call.op.resolve()
            args, kwargs = call.arguments(operand)
            if call.is_view:
                result = function(*args, **kwargs)
            else:
                ready = [None if number is None else data(number) for number in call.results]
                answer = tuple(ready) if call.returns_several else ready[0]
                with torch_private.dispatching_to(_Answer(function, answer)):
                    result = function(*args, **kwargs)
            parts = result if call.returns_several else [result]
            pairs = zip(call.results, parts, strict=True)
            made |= {number: part for number, part in pairs if number is not None}
    return made
