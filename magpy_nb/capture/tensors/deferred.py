"""Writes that autograd records in the history of a tensor from outside, as `total += loss` does.

No backup could take such a write back, so it is an effect: the same op, after the graph. Guards
make sure that it can't fail, and that nothing else in the trace uses the tensor's memory after it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, WAIT, Plain, Run, Shadow, Shape, Tensor
from magpy_nb.capture.tensors import indices, layouts, nodes, scalars, tensor_values
from magpy_nb.capture.values import classes, host
from magpy_nb.ir.graph import Op
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step, TensorStep, steps_in

_WRITES = {
    nodes.SETITEM,
    *(Op("operator", name) for name in ("iadd", "isub", "imul", "itruediv")),
    *(Op("method", name) for name in ("add_", "sub_", "mul_", "div_", "copy_")),
}


def applies(r: Recorder, op: Op, args: Sequence[Shadow]) -> bool:
    if op not in _WRITES or len(args) != 2 + (op == nodes.SETITEM):
        return False
    target, *index, value = args
    if not isinstance(target, Tensor) or not isinstance(value, Tensor) or target.is_new:
        return False
    is_recorded = r.grad_mode and r.entry_grad_mode and value.tensor.requires_grad
    is_alike = (target.real.dtype, target.real.device) == (value.tensor.dtype, value.tensor.device)
    return (
        is_recorded
        and is_alike
        and isinstance(value.node.owner, TensorStep)
        and not (r.autograd.is_in_backward or torch_compat.is_view(target.real))
        and all(indices.basic_parts(r, one) is not None for one in index)
        and (target.node in r.autograd.deferred_targets or not _is_an_operand(r, target))
        and r.memory.may_copy(value)
    )


def write(r: Recorder, op: Op, args: Sequence[Shadow]) -> Run[Shadow]:
    target, *index, value = args
    assert isinstance(target, Tensor) and isinstance(value, Tensor)
    tensor_values.guarded(r, value)
    if target.node not in r.autograd.deferred_targets:
        tensor_values.refuse_rebound(target)
        tensor_values.guarded(r, target)
        r.pin(classes.member(r, target, torch_compat.TensorBase, "is_leaf") or NONE)
        r.expect(False, torch_compat.is_view, target.step)
    pairs = [host.Operands(r)(one) for one in index]
    _guard_fit(r, _part(r, target, *pairs[0]) if pairs else layouts.shape_of(r, target), value)
    r.mark_written(target)
    yield WAIT
    span = scalars.span_of(r, target.node)
    r.put(r.autograd.deferred_targets, target.node, span)
    r.put(r.written_inputs, target.node, span)
    r.put(r.autograd.deferred_values, value.node)
    r.push(r.effects.calls, (op.resolve(), target.step, *(one for _, one in pairs), value))
    nodes.count_operation(r)
    return NONE if index else target


def _is_an_operand(r: Recorder, target: Tensor) -> bool:
    """Then results may lead to its old `grad_fn`, which the trace would no longer know."""
    ops = (step for step in r.steps if isinstance(step, TensorStep) and not step.is_incidental)
    return target.is_guarded and any(target.node in steps_in((op.args, op.kwargs)) for op in ops)


def _part(r: Recorder, target: Tensor, index: Any, operand: Any) -> Shape:
    """The shape at this index. Reading it raises where the write would."""
    try:
        sizes = _shape_at(target.real, index)
    except (IndexError, ValueError):
        raise Cut(Reason.RAISES, "indexing") from None
    step = Step(Kind.HOST, _shape_at, (target.step, operand), "the assigned part's shape")
    r.steps.append(step)
    steps = (Step(Kind.HOST, _C.item_at, (step, dim)) for dim in range(len(sizes)))
    return Shape([Plain(*pair, is_volatile=True) for pair in zip(sizes, steps, strict=True)])


def _guard_fit(r: Recorder, shape: Plain, value: Tensor) -> None:
    """The real op shows whether the value fits now."""
    own = layouts.shape_of(r, value)
    if value.node.varies and own.real and own.real == shape.real:
        r.pin(host.compute(r, operator.eq, [own, shape]))
    else:
        r.pin(own)
        r.pin(shape)


def _shape_at(tensor: torch.Tensor, index: Any) -> torch.Size:
    return tensor.detach()[index].shape
