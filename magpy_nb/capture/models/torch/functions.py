"""Custom `autograd.Function`s: a call of `forward`, and an `attach` node if autograd records it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.code.routines import routine_of
from magpy_nb.capture.models.python.objects import boolean, new_instance
from magpy_nb.capture.models.torch import reshaping
from magpy_nb.capture.natives import unseen
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import attributes, calls
from magpy_nb.capture.state.contexts import MATERIALIZES, Context
from magpy_nb.capture.state.cuts import Cut, Raised, unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, TRUE, WAIT, Obj, Run, Shadow, Tensor
from magpy_nb.capture.tensors import dispatch, nodes, tensor_values
from magpy_nb.capture.values import classes
from magpy_nb.capture.values.identity import identical
from magpy_nb.capture.values.stores import entries_of, items_of, new_sequence
from magpy_nb.ir.graph import ATTACH, Op
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import TensorStep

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
    if r.autograd.transforms.depth:
        raise Cut(Reason.TRANSFORM, "it holds a custom Function")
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
    is_recorded, first = r.grad_mode and any(needs), len(r.results)
    # A GPU's backward pass runs on another thread, which the monitor doesn't follow.
    # On this one, a `backward` would find other thread-local values than in eager.
    if is_recorded and (r.feedback.cuts_functions or r.uses_gpu or not _tail):
        raise Cut(Reason.CUSTOM_FUNCTION)

    context_class = yield from attributes.get(r, cls, torch_compat.CONTEXT_CLASS)
    context = Context(r.layout_of(context_class), r.frame.checkpoint(), context_class)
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
    dirty = _dirty_tensors(r, context)
    if is_recorded and dirty:
        raise Cut(Reason.CUSTOM_FUNCTION)
    if is_recorded:
        nodes.keep_order_of_gradients(r, inputs)
        context.inputs = inputs
        result = yield from _attach(r, context, result, set(r.results[first:]))
    else:
        result = yield from _hand_back(r, result, inputs, dirty, _tail)
    r.assign(r, "grad_mode", grad_mode)
    return result


def _attach(r: Recorder, context: Context, result: Shadow, made: set[Tensor]) -> Run[Shadow]:
    """Autograd gives a `grad_fn` to the very tensors that `forward` has `made` and returned."""
    is_tuple = issubclass(r.kind(result), tuple)
    given = items_of(r, result).all(r) if is_tuple else [result]
    context.saved, constant = (_marked(r, context, n) for n in ("to_save", "non_differentiable"))
    for value in given:
        _requires_grad(r, value)
        if isinstance(value, Tensor) and (value not in made or given.count(value) > 1):
            if value not in context.inputs or value in constant:
                raise Cut(Reason.CUSTOM_FUNCTION)
            value = dispatch.run_unseen(r, Op("method", "view_as"), value, value)
        context.outputs.append(value)
    groups = context.inputs, context.outputs, context.saved, constant
    arguments = [[one.node for one in group if isinstance(one, Tensor)] for group in groups]
    materializes = bool(r.pin(context.fields.get(MATERIALIZES) or TRUE))

    real = yield WAIT
    outputs = zip(context.outputs, real if is_tuple else [real], strict=True)
    grad_fn = None
    for shadow, tensor in ((one, real) for one, real in outputs if isinstance(one, Tensor)):
        unseen.tie(shadow, tensor)
        nodes.refresh_spec(r, shadow.node, tensor)
        r.put(r.early_reads.host_copies, shadow.node, None)
        grad_fn = grad_fn or tensor.grad_fn
    if grad_fn is not None:
        context.attachment = TensorStep(
            ATTACH, (*arguments, materializes), {}, True, r.frame.origin()
        )
        r.steps.append(context.attachment)
        r.put(r.autograd.functions, torch_compat.node_number(grad_fn), context)
        nodes.count_operation(r)
    return new_sequence(tuple, context.outputs) if is_tuple else context.outputs[0]


def _marked(r: Recorder, context: Context, name: str) -> list[Shadow]:
    field = context.fields.get(name)
    group = [] if field is None else items_of(r, field).all(r)
    for value in group:
        _requires_grad(r, value)
    return group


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
    slots = calls.bind_arguments(r, forward, routine_of(code).parameters, args, named)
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
