"""Looking at a tensor: the guard on its metadata, and reads of its values."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Plain, Shadow, Tensor
from magpy_nb.capture.tensors import layouts, scalars
from magpy_nb.capture.values.stores import new_sequence
from magpy_nb.ir.graph import Op
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.ir.steps import Kind, Step, TensorStep

MAX_LISTED = 256
REBOUND = "<data>"  # the field that holds what an effect will assign to `.data`
_BASE: Any = torch_compat.TensorBase
READERS: dict[str, Callable[[Any], Any]] = {
    "item": _BASE.item,
    "tolist": _BASE.tolist,
    "is_nonzero": bool,
    "__bool__": bool,
    "__int__": int,
    "__float__": float,
    "__index__": operator.index,
}


def guarded(r: Recorder, value: Tensor) -> torch.Tensor:
    """The real tensor. Its metadata is now constant, but for what `layouts` leaves free."""
    if r.autograd.transforms.depth:
        raise Cut(Reason.TRANSFORM, "one of its tensors is used outside an op")
    return guarded_anywhere(r, value)


def guarded_anywhere(r: Recorder, value: Tensor) -> torch.Tensor:
    """Also under a transform of `torch.func`, for which most models are not made."""
    if REBOUND in value.fields:
        _take_new_data(r, value)
    tensor = value.tensor
    if r.has_number_branch and not tensor.is_cpu:  # An op on it might assert.
        raise Cut(Reason.NUMBER_FROM_TENSOR, "a branch")
    if not value.is_guarded:
        value.is_guarded, value.cls = True, Plain(type(tensor))
        value.node.spec = spec = layouts.choose_spec(r, value)
        r.guard(_metadata_check(r, tensor, spec), value.node, note=spec)
        r.inputs[value.node] = tensor
        r.uses_gpu |= not tensor.is_cpu
        if spec.free is not None:
            layouts.guard_free_numbers(r, value)
    if r.autograd.deferred_targets and value.node.owner in r.inputs:
        _guard_apart(r, value.node.owner)
    return tensor


def guard_all_apart(r: Recorder) -> None:
    """For a backward pass, which raises if an earlier write has reached a tensor that was saved."""
    if targets := r.autograd.deferred_targets:
        for source in r.inputs:
            if source not in targets:
                _guard_apart(r, source)


def _guard_apart(r: Recorder, source: Step) -> None:
    """From the inputs that only an effect will write to."""
    targets = r.autograd.deferred_targets
    if r.autograd.apart.get(source) != len(targets):
        spans = scalars.span_of(r, source), *targets.values()
        reals = (part for span in spans for part in span.real)
        if source in targets or not _C.are_disjoint(1, *reals):
            raise Cut(Reason.TENSOR_OP, "a use of a tensor after a write under autograd")
        r.guard(_C.are_disjoint, 1, *(part for span in spans for part in span.operands))
        r.put(r.autograd.apart, source, len(targets))


def _take_new_data(r: Recorder, value: Tensor) -> None:
    """To the graph, the tensor now is what has been assigned to its `.data`."""
    if r.grad_mode:  # Autograd would keep the tensor itself, whose data may be replaced again.
        refuse_rebound(value)
    data, spec = value.fields[REBOUND], value.node.spec
    assert isinstance(data, Tensor) and spec is not None
    if value.node.args[:1] == (data.node,):
        return
    origin = r.frame.origin()
    node = TensorStep(Op("attribute", "data"), (data.node,), {}, False, origin)
    node.spec, node.base = spec, data.node.owner
    r.steps.append(node)
    if spec.requires_grad:
        r.steps.append(TensorStep(Op("method", "requires_grad_"), (node,), {}, False, origin))
    r.assign(value, "node", node)


def refuse_rebound(value: Tensor) -> None:
    if REBOUND in value.fields:
        raise unmodelled("a tensor whose .data has just been replaced")


def _metadata_check(r: Recorder, tensor: torch.Tensor, spec: TensorSpec) -> Any:
    """A native comparison. It keeps no tensor, and takes no part in tracing."""
    with contextlib.ExitStack() as stack:
        # It depends on whether autocast is on, and will be run as things were at the start.
        for (setter, *which), (first, now) in r.autocast.changes.items():
            setter(*which, first)
            stack.callback(functools.partial(setter, *which, now))
        shape, stride = spec.constants()
        return torch_compat.metadata_check([tensor], [shape], [stride])


def snapshot(r: Recorder, value: Tensor) -> Step:
    """A result of the graph that holds the tensor's present values, whatever is written later."""
    tensor, step = guarded(r, value), value.node
    for name in ("detach", "clone") if tensor.requires_grad else ("clone",):
        step = TensorStep(Op("method", name), (step,), {}, r.grad_mode, r.frame.origin())
        r.steps.append(step)
    stride = torch.empty_like(tensor, device="meta").stride()
    step.spec = TensorSpec(tuple(tensor.shape), stride, tensor.dtype, tensor.device, False)
    return step


def read(r: Recorder, value: Tensor, reader: Callable[[Any], Any]) -> Plain:
    real, step = _read(r, value, reader)
    return _number(real, step)


def read_by_name(r: Recorder, value: Tensor, name: str) -> Shadow:
    if name != "tolist":
        return read(r, value, READERS[name])
    if guarded(r, value).numel() > MAX_LISTED:
        raise unmodelled("tolist() of a large tensor")
    r.pin(layouts.shape_of(r, value))
    return _listed(*_read(r, value, _BASE.tolist))


def _read(r: Recorder, value: Tensor, reader: Callable[[Any], Any]) -> tuple[Any, Step]:
    r.recomputed.refuse("its function reads a tensor's values")
    if r.autograd.transforms.depth:
        raise Cut(Reason.TRANSFORM, "its function reads a tensor's values")
    tensor = guarded(r, value)
    if tensor.requires_grad and reader in (int, float):
        raise unmodelled("a conversion that warns")
    try:
        real = reader(tensor)
    except Exception:
        raise Cut(Reason.RAISES, "reading a tensor's value") from None
    counted = scalars.read_counter(r, value.node, real) if reader is _BASE.item else None
    if counted is not None:
        return real, counted
    source = scalars.read_early(r, value.node) or snapshot(r, value)
    step = Step(Kind.HOST, reader, (source,))
    r.steps.append(step)
    return real, step


def _number(real: Any, step: Step) -> Plain:
    number = Plain(real, step, is_volatile=True)
    number.is_typed = True
    return number


def _listed(real: Any, step: Step) -> Shadow:
    if type(real) is not list:
        return _number(real, step)
    steps = (Step(Kind.HOST, _C.item_at, (step, position)) for position in range(len(real)))
    return new_sequence(list, map(_listed, real, steps))
