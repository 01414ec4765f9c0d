"""At replay: the nodes that stand for a history which a backward pass has freed.

A stub has an edge to each tensor that the history led to. So autograd itself works out whether a
later pass needs the stub, whichever way that pass was asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.trace.autograd_nodes import native_apply, node_class, second_pass_message

# From a result's gradient, and the sizes and numbers of its run, to the gradients beneath it.
Derivative = Callable[[Tensor, Sequence[Any]], Sequence[Tensor | None]]


def spent(tensor: Tensor, name: str, *beneath: Tensor) -> Any:
    """The tensor, with a `grad_fn` of this name that raises as a freed node does."""
    return in_grad_mode(True, _freed(name), [tensor], *beneath or [_anchor()])


def partly_spent(
    tensor: Tensor,
    name: str,
    derivative: Derivative,
    numbers: Sequence[Any],
    reachable: Sequence[Tensor],
    blocked: Sequence[Tensor] | None,
) -> Any:
    """Its gradient gets through to `reachable`. `blocked` is None if it meets no freed node."""
    rest = () if blocked is None else [spent(_anchor().detach(), name, *blocked)]
    return in_grad_mode(True, _open(name), (tensor, derivative, numbers), *reachable, *rest)


def in_grad_mode(mode: bool, function: Callable[..., Any], *args: Any) -> Any:
    if torch.is_grad_enabled() == mode:
        return function(*args)
    torch_compat.set_grad_enabled(mode)
    try:
        return function(*args)
    finally:
        torch_compat.set_grad_enabled(not mode)


@cache
def _freed(name: str) -> Any:
    class Freed(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, held: list[Tensor], *beneath: Tensor) -> Tensor:
            return held[0]

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            raise RuntimeError(second_pass_message())

    node_class(Freed).__name__ = name
    return native_apply(Freed)


@cache
def _open(name: str) -> Any:
    class Open(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, given: tuple[Tensor, Derivative, Any], *beneath: Tensor) -> Tensor:
            tensor, ctx.derivative, ctx.numbers = given
            ctx.set_materialize_grads(False)
            return tensor

        @staticmethod
        def backward(ctx: Any, gradient: Tensor | None) -> Any:
            found = () if gradient is None else ctx.derivative(gradient, ctx.numbers)
            return None, *found, *[None] * (len(ctx.next_functions) - len(found))

    node_class(Open).__name__ = name
    return native_apply(Open)


@cache
def _anchor() -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), device="cpu", requires_grad=True)
