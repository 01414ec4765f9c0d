"""The two graph ops that stand for a custom `autograd.Function`.

The ops of its `forward` are nodes like any others, with grad mode off. `attach` then gives their
results a `grad_fn`. What its `backward` does may depend on anything up to the pass, so `define`
supplies that just before the pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from magpy_nb.ir.autograd_nodes import native_apply


class Attachment:
    """One call of a Function."""

    backward: Callable[..., Sequence[Tensor | None]] | None = None
    reads_saved = False
    operands: Sequence[Any] = ()


def attach(
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
    saved: Sequence[Tensor],
    non_differentiable: Sequence[Tensor],
    materializes: bool,
) -> Attachment:
    attachment = Attachment()
    _apply(attachment, (results, saved, non_differentiable, materializes), *inputs)
    return attachment


def define(
    backward: Callable[..., Any], attachment: Attachment, reads_saved: bool, operands: Sequence[Any]
) -> None:
    """`backward` gets the results' gradients, the saved tensors if it reads them, and `operands`.

    It returns a gradient, or None, for each input.
    """
    attachment.backward, attachment.operands = backward, operands
    attachment.reads_saved = reads_saved


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attachment: Attachment, made: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, saved, non_differentiable, materializes = made
        ctx.attachment = attachment
        ctx.save_for_backward(*saved)
        ctx.mark_non_differentiable(*non_differentiable)
        ctx.set_materialize_grads(materializes)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        attachment = ctx.attachment
        # An operand may be a result, which refers to this node.
        operands, attachment.operands = attachment.operands, ()
        saved = ctx.saved_tensors if attachment.reads_saved else ()
        return None, None, *attachment.backward(*gradients, *saved, *operands)


_apply = native_apply(_Attached)
