"""Custom `autograd.Function`s. One that autograd doesn't record is only a call of its `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.models.python.objects import boolean, new_instance
from magpy_nb.capture.models.torch import reshaping
from magpy_nb.capture.natives import unseen
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import attributes, calls
from magpy_nb.capture.state.cuts import Cut, Raised, Transient, unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, WAIT, Obj, Run, Shadow, Tensor
from magpy_nb.capture.tensors import dispatch, tensor_values
from magpy_nb.capture.values import classes
from magpy_nb.capture.values.identity import identical
from magpy_nb.capture.values.stores import entries_of, items_of, new_sequence
from magpy_nb.ir.graph import Op
from magpy_nb.ir.reasons import Reason

_NO_SETUP = torch.autograd.Function.setup_context


@models(torch_compat.new_function)
def _new(r: Recorder, cls: Shadow, /, *args: Shadow, **kwargs: Shadow) -> Shadow:
    """Old code calls `apply` on an instance."""
    return new_instance(r, cls)


@models(torch_compat.unwrap_if_dead)
def _unwrap_if_dead(r: Recorder, tensor: Shadow, /) -> Shadow:
    """What `torch.func` has wrapped has no storage, so its shadow is no `Tensor`."""
    if not isinstance(tensor, Tensor):
        raise unmodelled("a Function of this tensor")
    tensor_values.guarded(r, tensor)
    return tensor


@models(torch_compat.apply_function)
def _apply(r: Recorder, cls: Shadow, /, *args: Shadow, _tail: bool, **named: Shadow) -> Run[Shadow]:
    torch_compat.FUNCTIONS.require()
    forward = yield from attributes.get(r, cls, "forward")
    setup = yield from attributes.get(r, cls, "setup_context")
    if setup.real is _NO_SETUP:
        r.guard(_C.is_same, setup.step, _NO_SETUP)
        if named:
            raise unmodelled("apply() with keywords")
        inputs = list(args)
    else:
        r.expect(False, _C.is_same, r.operand(setup), _NO_SETUP)
        inputs = _with_defaults(r, forward, args, named)
    needs = [_requires_grad(r, value) for value in inputs]
    if r.grad_mode and any(needs):
        raise Cut(Reason.CUSTOM_FUNCTION)

    context_class = yield from attributes.get(r, cls, torch_compat.CONTEXT_CLASS)
    context = Transient(r.layout_of(context_class), r.frame.checkpoint(), context_class)
    context.fields["needs_input_grad"] = new_sequence(tuple, map(boolean, needs))
    grad_mode = r.grad_mode
    r.assign(r, "grad_mode", False)
    try:
        if setup.real is _NO_SETUP:
            result = yield from calls.call(r, forward, [context, *inputs])
        else:
            result = yield from calls.call(r, forward, inputs)
            yield from calls.call(r, setup, [context, new_sequence(tuple, inputs), result])
    except Raised:
        r.assign(r, "grad_mode", grad_mode)
        raise
    result = yield from _hand_back(r, result, inputs, _dirty_tensors(r, context), _tail)
    r.assign(r, "grad_mode", grad_mode)
    return result


def _with_defaults(
    r: Recorder, forward: Shadow, args: Sequence[Shadow], named: Mapping[str, Shadow]
) -> list[Shadow]:
    """Torch fills them in for `setup_context`, from a signature that a decorator may replace."""
    if not isinstance(forward, Obj) or not classes.is_function(r, forward):
        raise unmodelled("this forward() of a Function")
    code = calls.code_of(r, forward).real
    is_decorated = entries_of(r, attributes.attributes_of(r, forward) or NONE).keys(r)
    if is_decorated or code.co_kwonlyargcount or code.co_flags & inspect.CO_VARKEYWORDS:
        raise unmodelled("this forward() of a Function")
    r.frame.is_tolerant = True
    slots = calls.bind_arguments(r, forward, code, args, named)
    return [*slots[: code.co_argcount], *args[code.co_argcount :]]


def _requires_grad(r: Recorder, value: Shadow) -> bool:
    if isinstance(value, Tensor):
        return tensor_values.guarded(r, value).requires_grad
    if r.kind(value) is torch_compat.TensorBase:
        raise unmodelled("a Function of this tensor")
    return False


def _dirty_tensors(r: Recorder, context: Obj) -> list[Shadow]:
    """Torch checks what `forward` has marked, and counts one more write to each dirty tensor."""
    marked = {
        name: items_of(r, field).all(r)
        for name in ("to_save", "saved_for_forward", "non_differentiable", "dirty_tensors")
        if (field := context.fields.get(name)) is not None
    }
    for group in marked.values():
        for value in group:
            r.kind(value)
    for tensor in marked.get("dirty_tensors", ()):
        if not isinstance(tensor, Tensor):
            raise unmodelled("this use of mark_dirty()")
        reshaping.count_write(r, tensor)
    return marked.get("dirty_tensors", [])


def _hand_back(
    r: Recorder, result: Shadow, inputs: list[Shadow], dirty: list[Shadow], tail: bool
) -> Run[Shadow]:
    is_tuple = issubclass(r.kind(result), tuple)
    given = items_of(r, result).all(r) if is_tuple else [result]
    outputs = [_output(r, value, inputs, dirty) for value in given]
    aliases = {at: new for at, new in enumerate(outputs) if new is not given[at]}
    if aliases:
        if not tail:
            raise Cut(Reason.TENSOR_OP, "apply(), inside a native call,")
        real = yield WAIT
        for at, alias in aliases.items():
            assert isinstance(alias, Tensor)
            unseen.tie(alias, real[at] if is_tuple else real)
    return new_sequence(tuple, outputs) if is_tuple else outputs[0]


def _output(r: Recorder, value: Shadow, inputs: list[Shadow], dirty: list[Shadow]) -> Shadow:
    """An input comes back as a new alias of itself."""
    requires_grad = _requires_grad(r, value)
    if not isinstance(value, Tensor):
        return value

    def is_among(group: list[Shadow]) -> bool:
        return any(isinstance(one, Tensor) and identical(r, value, one) for one in group)

    if not is_among(inputs):
        if requires_grad and not (value.is_new and torch_compat.is_view(value.tensor)):
            raise unmodelled("a Function's result that autograd detaches in place")
        return value
    if requires_grad:
        return dispatch.run_unseen(r, Op("method", "detach"), value)
    if is_among(dirty):
        return value
    return dispatch.run_unseen(r, Op("method", "view_as"), value, value)
