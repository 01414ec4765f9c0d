"""At replay: the nodes that stand for a history which a backward pass has freed.

A stub has an edge to each tensor that the history led to. So autograd itself works out whether a
later pass needs the stub, whichever way that pass was asked for.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.ir.autograd_nodes import native_apply, node_class, second_pass_message

# From a result's gradient, and the sizes and numbers of its run, to the gradients beneath it.
Derivative = Callable[[Tensor, Sequence[Any]], Sequence[Tensor | None]]


def spent(tensor: Tensor, name: str, *beneath: Tensor) -> Any:
    """The tensor, with a `grad_fn` of this name that raises as a freed node does."""
    return in_grad_mode(True, _freed(name), (tensor, None), *beneath or [_anchor()])


class SharedEdges:
    """`spent`, for a result that leads to the same leaves at each step.

    An edge takes half a microsecond to make. So one node has those to the leaves, and serves for
    as long as some step's result keeps it alive.
    """

    def __init__(self, name: str) -> None:
        self._name, self._apply = name, _freed(name)
        self._read_accumulators = torch_compat.accumulators_reader()
        self._last: tuple[Callable[[], Tensor | None], bytes] = lambda: None, b""

    def __call__(self, tensor: Tensor, leaves: Sequence[Tensor], *others: Tensor) -> Any:
        reference, accumulators = self._last
        trunk = reference()
        if trunk is None or self._read_accumulators(*leaves) != accumulators:
            trunk = spent(blank(), self._name, *leaves)
            if all(leaf.is_leaf for leaf in leaves):
                self._last = weakref.ref(trunk), self._read_accumulators(*leaves)
        return in_grad_mode(True, self._apply, (tensor, trunk), trunk, *others)


def partly_spent(
    tensor: Tensor,
    name: str,
    derivative: Derivative,
    numbers: Sequence[Any],
    reachable: Sequence[Tensor],
) -> Any:
    """The derivative gives gradients to the first of `reachable`. A stub may follow those."""
    return in_grad_mode(True, _open(name), (tensor, derivative, numbers), *reachable)


def blank() -> Tensor:
    return _anchor().detach()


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
        def forward(ctx: Any, given: tuple[Tensor, Any], *beneath: Tensor) -> Tensor:
            tensor, ctx.trunk = given
            return tensor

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
