"""The ways in which code reaches a tensor: its ops, operators, metadata and `.grad`."""

from __future__ import annotations

import operator
import types
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import (
    FLOATS,
    INTEGERS,
    NONE,
    WAIT,
    Obj,
    Plain,
    Run,
    Shadow,
    Tensor,
)
from magpy_nb.capture.tensors import deferred, indices, layouts, nodes, tensor_values, transformed
from magpy_nb.capture.values import classes, host
from magpy_nb.capture.values.operator_table import Operator
from magpy_nb.capture.values.stores import constant
from magpy_nb.ir.graph import GETITEM, NAMESPACES, Op
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.ir.steps import Kind, Step

# A tensor's guard decides these. So do those of the graph's inputs, for its results.
_FIXED_FIELDS = frozenset(
    (
        "shape dtype device layout ndim nbytes itemsize requires_grad is_cuda is_cpu "
        "is_mps is_xpu is_xla is_mtia is_sparse is_sparse_csr is_mkldnn is_quantized "
        "is_meta is_nested"
    ).split()
)
_FIXED_QUERIES = frozenset(
    (
        "size dim ndimension numel nelement stride is_contiguous is_floating_point "
        "is_complex is_conj is_neg is_signed element_size get_device is_same_size "
        "result_type __len__"
    ).split()
)
_VIEW_FIELDS = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})
_SHARING_MEMORY = ("detach", "view_as", "requires_grad_")
_SLOTS = ("__getitem__", "__setitem__", "__len__")
GRAD = _C.class_entry(torch_compat.TensorBase, "grad")
_DATA = _C.class_entry(torch_compat.TensorBase, "data")


@cache
def _ops() -> dict[Any, Op]:
    ops = {}
    for namespace in ("special", "linalg", "fft", "nn", "torch", "method"):
        space = NAMESPACES[namespace]
        for name in vars(space) if namespace == "method" else dir(space):
            function = getattr(space, name)
            is_native = type(function) in (types.BuiltinFunctionType, types.MethodDescriptorType)
            is_special = name.startswith("__") and namespace != "method"
            if (is_native and not is_special) or (namespace == "method" and name in _SLOTS):
                ops[function] = Op(namespace, name)
    _C.untrack(*ops.values())
    return ops


def op_of(function: Any) -> Op | None:
    return _ops().get(function)


def is_field(name: str) -> bool:
    return name in _VIEW_FIELDS


def get_field(r: Recorder, owner: Shadow, name: str, tail: bool) -> Run[Shadow]:
    if isinstance(owner, Tensor) and r.autograd.transforms.depth:
        if name in _FIXED_FIELDS:
            return Plain(getattr(transformed.real_of(r, owner), name))
        if name in _VIEW_FIELDS and name != "data":
            return (yield from transformed.op(r, Op("attribute", name), [owner], {}, tail))
    elif isinstance(owner, Tensor):
        r.recomputed.note_read(owner.node, name)
        if r.autograd.deferred_targets:  # Such a write changes `is_leaf`, of views too.
            tensor_values.guarded(r, owner)
        if name in _FIXED_FIELDS:
            real = getattr(tensor_values.guarded(r, owner), name)
            return layouts.field(r, owner, name) or Plain(real)
        if name in _VIEW_FIELDS:
            return (yield from nodes.record(r, Op("attribute", name), [owner], {}, tail))
        if name == "is_leaf" and owner.is_new:
            return Plain(owner.tensor.is_leaf)
        if name == "retains_grad" and owner.is_new:
            return Plain(owner.node in r.autograd.retained)
        if name in ("is_leaf", "retains_grad") and not owner.is_new:
            return classes.member(r, owner, torch_compat.TensorBase, name) or NONE
        # Reading that of any other tensor warns.
        if name == "grad" and (owner.tensor.is_leaf or owner.node in r.autograd.retained):
            return grad_of(r, owner)
        if name == "grad_fn" and not tensor_values.guarded(r, owner).requires_grad:
            return NONE
    raise unmodelled(f"Tensor.{name}")


def _require_no_pass(r: Recorder) -> None:
    """Eager sets each `.grad` during the backward pass, and a graph sets them all after it."""
    r.recomputed.refuse("its function uses a `.grad`")
    if r.autograd.is_in_backward:
        raise Cut(Reason.CUSTOM_FUNCTION)


def grad_of(r: Recorder, leaf: Tensor) -> Shadow:
    _require_no_pass(r)
    if not leaf.is_new:
        r.touch(leaf)
    return classes.field(r, leaf, "grad", Plain(GRAD)) or NONE


def set_field(r: Recorder, owner: Tensor, name: str, value: Shadow | None) -> Run[None]:
    if name == "grad":
        _assign_grad(r, owner, value or NONE)
    elif name == "data" and isinstance(value, Tensor):
        _assign_data(r, owner, value)
    elif name == "requires_grad" and value is not None and r.kind(value) is bool:
        real = tensor_values.guarded(r, owner)
        if r.pin(value) and not real.requires_grad and owner.is_new:
            yield from nodes.require_grad(r, owner)
        elif value.real != real.requires_grad or not owner.tensor.is_leaf:
            raise unmodelled("changing requires_grad")
        elif not owner.is_new:
            r.pin(classes.member(r, owner, torch_compat.TensorBase, "is_leaf") or NONE)
    else:
        raise unmodelled(f"setting Tensor.{name}")


def _assign_data(r: Recorder, owner: Tensor, value: Tensor) -> None:
    old, new = tensor_values.guarded(r, owner), tensor_values.guarded(r, value)
    if value.node.function == Op("attribute", "data") and value.node.args == (owner.node,):
        return  # as `p.data -= step` ends
    is_alike = TensorSpec.of(old).detached() == TensorSpec.of(new) and not new.is_inference()
    is_alike &= not (owner.node.varies or value.node.varies)
    is_result = value.is_new and value.node.owner.kind is Kind.TENSOR
    if owner.is_new or not is_result or not is_alike:
        raise unmodelled("this assignment to .data")
    if tensor_values.REBOUND not in owner.fields:
        r.memory.note_new_data(old)
    r.recomputed.note_untracked_change(r)
    r.mark_written(owner)
    r.put(owner.fields, tensor_values.REBOUND, value)
    r.put(r.effects.written_fields, (owner, tensor_values.REBOUND), Plain(_DATA))
    # Another input that turned out to be this tensor would see the new data.
    r.assign(r, "inputs_must_be_distinct", True)


def _assign_grad(r: Recorder, leaf: Tensor, value: Shadow) -> None:
    """The real assignment checks that the two fit, so both are guarded."""
    if leaf.node in r.autograd.retained:  # A later pass in the graph would add to the old one.
        raise unmodelled("setting a retained .grad")
    if isinstance(value, Tensor):
        tensor_values.guarded(r, leaf)
        tensor_values.guarded(r, value)
        _have_one_shape(r, leaf, value)
        if not leaf.is_new and leaf.real.is_leaf:
            r.pin(classes.member(r, leaf, torch_compat.TensorBase, "grad_dtype") or NONE)
    elif r.pin(value) is not None:
        raise Cut(Reason.RAISES, "setting .grad")
    if not leaf.is_new and leaf.real.is_leaf:
        r.kind(grad_of(r, leaf))  # Whether there is one decides when it is freed.
    set_grad(r, leaf, value)


def set_grad(r: Recorder, leaf: Tensor, value: Shadow) -> None:
    _require_no_pass(r)
    if not leaf.is_new:
        old = leaf.fields.get("grad")
        if isinstance(old, Tensor) and not old.is_new:
            r.drop(old.real, old.step, has_known_size=True)
            if not r.operations:
                r.assign(r.autograd, "released_bytes", r.autograd.released_bytes + old.real.nbytes)
            elif old.step not in r.inputs:
                r.put(r.autograd.cleared_bytes, leaf, old.real.nbytes)
                r.memory.note_cleared(old.real)
        r.mark_written(leaf)
    r.put(leaf.fields, "grad", value)
    r.put(r.effects.written_fields, (leaf, "grad"), Plain(GRAD))


def call(
    r: Recorder, op: Op, args: Sequence[Shadow], kwargs: Mapping[str, Shadow], tail: bool
) -> Run[Shadow]:
    name = op.name
    if name in _FIXED_QUERIES or (name == "type" and len(args) == 1 and not kwargs):
        return _query(r, op, args, kwargs)
    if name in tensor_values.READERS and len(args) == 1 and isinstance(args[0], Tensor):
        return tensor_values.read_by_name(r, args[0], name)
    if name == "pin_memory":  # No compiler takes it, and it is no arithmetic.
        raise Cut(Reason.TENSOR_OP, "pin_memory()")
    if name == "equal" and len(args) == 2 and not kwargs:
        return _are_equal(r, *args)
    if r.autograd.transforms.depth:
        return (yield from transformed.op(r, op, args, kwargs, tail))
    if tail and not kwargs and deferred.applies(r, op, args):
        return (yield from deferred.write(r, op, args))
    if op in (GETITEM, nodes.SETITEM) and tail and _is_moving_window(r, *args[:2]):
        return (yield from _through_window(r, *args))
    return (yield from nodes.record(r, op, args, kwargs, tail))


def are_operands(r: Recorder, left: Shadow, right: Shadow) -> bool:
    """Whether an operator on these two is a tensor op."""
    if not isinstance(left, Tensor):
        left, right = right, left
    is_number = isinstance(right, Plain) and r.kind(right) in (*INTEGERS, *FLOATS, bool, complex)
    return isinstance(left, Tensor) and (is_number or isinstance(right, Tensor))


def operate(r: Recorder, op: Operator, left: Shadow, right: Shadow, tail: bool) -> Run[Shadow]:
    function = op.function
    if isinstance(left, Tensor):
        for method in filter(None, (op.in_place, op.method)):
            _check_method(r, left, method)
    else:
        _check_method(r, right, op.reflected)
        function = getattr(operator, op.method) if op.in_place else function
    return (yield from call(r, Op("operator", function.__name__), [left, right], {}, tail))


def operate_on_one(r: Recorder, name: str, value: Tensor, tail: bool) -> Run[Shadow]:
    _check_method(r, value, f"__{name}__")
    return (yield from call(r, Op("operator", name), [value], {}, tail))


def _are_equal(r: Recorder, left: Shadow, right: Shadow) -> Shadow:
    if not isinstance(left, Tensor) or not isinstance(right, Tensor):
        raise Cut(Reason.TENSOR_OP, "this use of equal()")
    first, second = tensor_values.guarded(r, left), tensor_values.guarded(r, right)
    if first.device != second.device:
        raise Cut(Reason.RAISES, "equal()")
    if not _have_one_shape(r, left, right):
        return Plain(False)
    matches = run_unseen(r, Op("operator", "eq"), left, right)
    return tensor_values.read(r, run_unseen(r, Op("method", "all"), matches), bool)


def _have_one_shape(r: Recorder, left: Tensor, right: Tensor) -> bool:
    shapes = [layouts.shape_of(r, tensor) for tensor in (left, right)]
    return bool(r.pin(host.compute(r, operator.eq, shapes)))


def run_unseen(r: Recorder, op: Op, *args: Shadow) -> Tensor:
    """A pure op inside a native call. Its result is out of sight, so it is made a second time."""
    reals = [
        tensor_values.guarded(r, value) if isinstance(value, Tensor) else value.real
        for value in args
    ]
    nodes.before_second_run(r, op, reals)
    sizes = (real.nbytes for real in reals if isinstance(real, torch.Tensor))
    if op.name not in _SHARING_MEMORY and max(sizes, default=0) > r.memory.allowance:
        raise Cut(Reason.TENSOR_OP, f"{op.name}() of a large tensor, inside a native call,")
    run = nodes.record(r, op, args, {}, tail=True)
    next(run)
    try:
        real = op.resolve()(*reals)
    except Exception:
        raise Cut(Reason.RAISES, f"{op.name}()") from None
    finally:
        r.op_observer.stop()
    try:
        run.send(real)
    except StopIteration as stop:
        result: Tensor = stop.value
    result.real = real
    r.snapshots.append(result)
    return result


def follow(stand_in: Tensor) -> Run[Shadow]:
    """Tie the last unseen result to the real one, which is the instruction's."""
    stand_in.reference, stand_in.real = weakref.ref((yield WAIT)), None
    return stand_in


def _check_method(r: Recorder, tensor: Shadow, name: str) -> None:
    """The graph calls the operator, which has to be torch's own."""
    method = classes.special(r, tensor, name)
    if isinstance(method, Plain):
        r.pin(method)
    elif isinstance(method, Obj) and "<torch's>" not in method.fields:
        if getattr(method.real, "__module__", None) != torch_compat.TENSOR_MODULE:
            raise unmodelled(f"a replaced Tensor.{name}")
        r.guard(_C.is_same, method.step, method.real)
        method.fields["<torch's>"] = None


def _query(r: Recorder, op: Op, args: Sequence[Shadow], kwargs: Mapping[str, Shadow]) -> Shadow:
    def real(value: Shadow) -> Any:
        return look(r, value) if isinstance(value, Tensor) else r.pin(value)

    look = transformed.real_of if r.autograd.transforms.depth else tensor_values.guarded

    reals, named = [real(value) for value in args], {name: real(kwargs[name]) for name in kwargs}
    try:
        answer = op.resolve()(*reals, **named)
    except Exception:
        raise Cut(Reason.RAISES, f"{op.name}()") from None
    if r.autograd.transforms.depth:
        return constant(r, answer)
    return layouts.query(r, op, args, kwargs, answer) or constant(r, answer)


def _is_moving_window(r: Recorder, tensor: Shadow, index: Shadow) -> bool:
    """Whether this is a view of an input at an offset that changes, as `X[i : i + n]` is."""
    if not isinstance(tensor, Tensor) or tensor.is_new or tensor.real.requires_grad:
        return False
    numbers = indices.basic_parts(r, index) or []
    # The graph knows how a size relates to its other sizes, so that is better left to it.
    offsets = (n for n in numbers if type(n.real) in INTEGERS and not r.sizes.is_pure(n))
    return any(r.varies(offset) for offset in offsets)


def _through_window(r: Recorder, tensor: Shadow, index: Shadow, *value: Shadow) -> Run[Shadow]:
    """The view is taken before the graph, and becomes one of its inputs."""
    assert isinstance(tensor, Tensor)
    tensor_values.refuse_rebound(tensor)
    # A random patch mostly changes in size, and overlaps the input that the model then reads.
    for bound in indices.slice_bounds(r, index) if value else ():
        r.cut_if_drawn(bound)
    real_index, operand = host.Operands(r)(index)
    step = Step(Kind.HOST, GETITEM.resolve(), (tensor.step, operand))
    r.guard(_C.is_falsy, Step(Kind.HOST, _C.field, (tensor.step, _REQUIRES_GRAD)))
    r.steps.append(step)
    if not value:
        window = r.wrap((yield WAIT), step)
        r.memory.suspect(window.real)
        return window
    try:
        window = r.wrap(tensor.real[real_index], step)
    except Exception:
        raise Cut(Reason.RAISES, "indexing") from None
    return (yield from nodes.record(r, nodes.SETITEM, [window, Plain(...), *value], {}, tail=True))


_REQUIRES_GRAD = _C.class_entry(torch_compat.TensorBase, "requires_grad")
