"""Follows the `backward` of each custom Function, as the autograd engine calls it."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from types import CodeType

from magpy_nb import torch_compat
from magpy_nb.capture.autograd import subgraphs
from magpy_nb.capture.objects import calls
from magpy_nb.capture.state.contexts import Context
from magpy_nb.capture.state.cuts import Cut, Raised
from magpy_nb.capture.state.frames import Frame
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, WAIT, Obj, Plain, Run, Shadow, Tensor
from magpy_nb.capture.tensors import nodes, scalars, tensor_values
from magpy_nb.capture.values import classes
from magpy_nb.capture.values.stores import items_of, new_sequence
from magpy_nb.ir.frames import SLOTS
from magpy_nb.ir.graph import DEFINE
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Step, TensorStep


def entry_of(r: Recorder, context: Context) -> tuple[Obj, CodeType]:
    """The method that the engine calls, with a context and the gradients."""
    method = classes.special(r, context, "apply")
    if not isinstance(method, Obj) or not classes.is_function(r, method):
        raise Cut(Reason.CUSTOM_FUNCTION)
    code = calls.code_of(r, method).real
    if code.co_argcount != 1 or not code.co_flags & inspect.CO_VARARGS or code.co_cellvars:
        raise Cut(Reason.CUSTOM_FUNCTION)
    return method, code


def follow(r: Recorder, method: Obj, creates_graph: bool, totals: Collection[Step]) -> Run[None]:
    """For a call of it that is about to begin. Its ops become the subgraph of a `define` node.

    The pass adds to `totals`, the memory of the gradients that the leaves have already.
    """
    for total in totals:
        nodes.note_changing(r, total)
    frame, given = next(calls.call_function(r, method, [NONE], {}, False)), list[Shadow]()
    frame.model = _take_arguments(r, frame, method, given)
    frame.awaited = next(frame.model)
    first, grad_mode = len(r.steps), r.grad_mode
    r.assign(r, "grad_mode", creates_graph)
    r.assign(r.autograd, "is_in_backward", True)
    try:
        result = yield frame
    except Raised:
        raise Cut(Reason.RAISES, "a backward pass") from None
    r.assign(r, "grad_mode", grad_mode)
    r.assign(r.autograd, "is_in_backward", False)
    context, *gradients = given
    assert isinstance(context, Context)
    unpacked, context.unpacked = context.unpacked or [], None
    parameters = [
        [gradient.node] if isinstance(gradient, Tensor) else []
        for gradient, output in zip(gradients, context.outputs, strict=True)
        if isinstance(output, Tensor)
    ]
    parameters += ([one.node for one in same] for same in zip(*unpacked, strict=True))
    outputs = _returned(r, context, result)
    # A graph takes a gradient for its own to keep, so none may lie in an older tensor's memory.
    own = {*r.steps[first:], *(one.node for one in gradients if isinstance(one, Tensor))}
    if any(step is not None and step.owner not in own for step in outputs):
        raise Cut(Reason.CUSTOM_FUNCTION)
    subgraph, operands = subgraphs.take_subgraph(r, first, parameters, outputs)
    if totals:
        saved = (one.node for one in context.saved if isinstance(one, Tensor))
        _require_apart(r, {step.owner for step in (*operands, *saved) if step.spec}, totals)
    arguments = subgraph, context.attachment, bool(unpacked), operands
    r.steps.append(TensorStep(DEFINE, arguments, {}, grad_mode, r.frame.origin()))


def _require_apart(r: Recorder, used: set[Step], totals: Collection[Step]) -> None:
    """Eager may have added to a total by now, where a graph adds to them all after the pass."""
    if r.feedback.has_aliases or not used.isdisjoint(totals):
        raise Cut(Reason.CUSTOM_FUNCTION)
    for step in r.inputs:
        if step in used:
            r.assume_unaliased(step, scalars.span_of(r, step))


def _take_arguments(r: Recorder, frame: Frame, method: Obj, given: list[Shadow]) -> Run[None]:
    """Only the real frame can say which Function the engine has come to."""
    yield WAIT
    real, gradients = frame.read_frame(frame.next, 0)[SLOTS : SLOTS + 2]
    context = r.autograd.functions.get(torch_compat.node_number(real))
    if context is None or classes.special(r, context, "apply") is not method:
        raise Cut(Reason.CUSTOM_FUNCTION)
    context.unpacked = []
    given.append(context)
    for gradient, output in zip(gradients, context.outputs, strict=True):
        if gradient is not None and isinstance(output, Tensor):
            given.append(subgraphs.parameter(r, gradient, output.node))
        else:
            given.append(NONE)
    frame.locals[:2] = context, new_sequence(tuple, given[1:])


def _returned(r: Recorder, context: Context, result: Shadow) -> list[Step | None]:
    """The gradient of each input that is a tensor. The engine raises for any that doesn't fit."""
    returned = items_of(r, result).all(r) if issubclass(r.kind(result), tuple) else [result]
    steps: list[Step | None] = []
    for value in returned:
        if isinstance(value, Tensor):
            tensor_values.guarded(r, value)
        elif not isinstance(value, Plain) or r.pin(value) is not None:
            raise Cut(Reason.CUSTOM_FUNCTION)
        steps.append(value.node if isinstance(value, Tensor) else None)
    pairs = zip(steps, context.inputs, strict=False)
    return [step for step, value in pairs if isinstance(value, Tensor)]
