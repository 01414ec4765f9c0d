"""Spell out torch's `_fused_*` updates as element-wise ops, before tracing.

Inductor has no code for them. It would run each on copies of all that it writes to, and then copy
the results back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from magpy_nb import torch_compat
from magpy_nb.backends import number_ops
from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.ir.graph import Op

Tensors = Sequence[Tensor]


def spell_out_fused_ops(graph: fx.Graph) -> None:
    for name, update in _UPDATES.items():
        op = Op("torch", name)
        for target in (op.resolve(), number_ops.taking_numbers(op)):
            for node in graph.find_nodes(op="call_function", target=target):
                with graph.inserting_before(node):
                    spelled = graph.call_function(_spelled_out(update), node.args, node.kwargs)
                nodes.replace(node, spelled)


def _spelled_out(update: Callable[..., None]) -> Callable[..., None]:
    def fused_update(
        params: Tensors,
        grads: Tensors,
        *states: Tensors,
        lr: Any,
        maximize: bool,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        **options: Any,
    ) -> None:
        def write(tensor: Tensor, value: Tensor) -> None:
            tensor.copy_(value if found_inf is None else torch.where(found_inf == 1, tensor, value))

        with torch_compat.below_autograd():  # these ops move no version counter
            for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
                wide = _wide(grad)
                if grad_scale is not None:
                    wide = wide / grad_scale
                    write(grad, wide)
                own = [state[index] if state else None for state in states]
                rate = _rate(lr, param.device)
                update(write, param, -wide if maximize else wide, *own, lr=rate, **options)

    return fused_update


def _rate(lr: Any, device: torch.device) -> Any:
    if isinstance(lr, number_ops.Number):
        lr = lr.on(device)
    return lr.double().reshape(()) if isinstance(lr, Tensor) else lr


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _sgd(
    write: Callable[[Tensor, Tensor], None],
    param: Tensor,
    grad: Tensor,
    velocity: Tensor | None,
    *,
    lr: Any,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    is_first_step: bool,
) -> None:
    if weight_decay:
        grad = grad + _wide(param) * weight_decay
    if velocity is not None:
        moved = grad if is_first_step else _wide(velocity) * momentum + grad * (1 - dampening)
        write(velocity, moved)
        grad = grad + moved * momentum if nesterov else moved
    write(param, _wide(param) - grad * lr)


def _adam(
    write: Callable[[Tensor, Tensor], None],
    param: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    largest_square: Tensor | None,
    step: Tensor,
    *,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    is_decoupled: bool,
) -> None:
    value = _wide(param)
    if weight_decay and is_decoupled:
        value = value * (1 - lr * weight_decay)
    elif weight_decay:
        grad = grad + value * weight_decay
    new_mean = torch.lerp(_wide(mean), grad, 1 - beta1)
    new_square = _wide(square) * beta2 + (1 - beta2) * grad * grad
    write(mean, new_mean)
    write(square, new_square)
    if amsgrad and largest_square is not None:
        new_square = torch.maximum(_wide(largest_square), new_square)
        write(largest_square, new_square)
    count = step.double()
    spread = new_square.sqrt() / (1 - beta2**count).sqrt() + eps
    write(param, value - lr / (1 - beta1**count) * new_mean / spread)


def _adagrad(
    write: Callable[[Tensor, Tensor], None],
    param: Tensor,
    grad: Tensor,
    total: Tensor,
    step: Tensor,
    *,
    lr: Any,
    lr_decay: float,
    weight_decay: float,
    eps: float,
) -> None:
    if weight_decay:
        grad = grad + _wide(param) * weight_decay
    new_total = _wide(total) + grad * grad
    write(total, new_total)
    rate = lr / (1 + (step.double() - 1) * lr_decay)
    write(param, _wide(param) - rate * grad / (new_total.sqrt() + eps))


_UPDATES: dict[str, Callable[..., None]] = {
    "_fused_sgd_": _sgd,
    "_fused_adam_": functools.partial(_adam, is_decoupled=False),
    "_fused_adamw_": functools.partial(_adam, is_decoupled=True),
    "_fused_adagrad_": _adagrad,
}
