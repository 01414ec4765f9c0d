"""Tensor ops. Each is recorded as it was called, and what it did is learnt from the real one."""

from __future__ import annotations

import operator
import types
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from magpy_nb import _C
from magpy_nb.capture import classes, host, tensor_values
from magpy_nb.capture.recorder import Recorder, is_dense, name_of_type
from magpy_nb.capture.shadows import (
    DATA_TYPES,
    NONE,
    NUMBERS,
    WAIT,
    Cut,
    Obj,
    Plain,
    Run,
    Shadow,
    Tensor,
    unmodelled,
)
from magpy_nb.capture.stores import constant, items_of, new_sequence
from magpy_nb.capture.witness import storage_id
from magpy_nb.trace.graph import NAMESPACES, Op, TensorSpec
from magpy_nb.trace.reasons import Reason
from magpy_nb.trace.steps import Kind, Step, TensorStep

if TYPE_CHECKING:
    from magpy_nb.capture.operators import Operator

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
_AUTOGRAD_FIELDS = frozenset({"grad", "is_leaf", "retains_grad"})

# A number that changes is handed to these as a tensor, so that it makes no new graph.
_ARITHMETIC = frozenset(
    (
        "add sub mul div truediv iadd isub imul itruediv add_ sub_ mul_ div_ lt le gt ge eq ne"
    ).split()
)
_EXACT_DTYPES = (torch.float32, torch.float64, torch.int64)
_SLOTS = ("__getitem__", "__setitem__", "__len__")
_SETITEM, _GETITEM = Op("method", "__setitem__"), Op("method", "__getitem__")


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
    return ops


def op_of(function: Any) -> Op | None:
    return _ops().get(function)


def is_field(name: str) -> bool:
    return name in _VIEW_FIELDS


def get_field(r: Recorder, owner: Shadow, name: str, tail: bool) -> Run[Shadow]:
    if isinstance(owner, Tensor):
        if name in _FIXED_FIELDS:
            return Plain(getattr(tensor_values.guarded(r, owner), name))
        if name in _VIEW_FIELDS:
            return (yield from _apply(r, Op("attribute", name), [owner], {}, tail))
        if name == "is_leaf" and owner.is_new:
            return Plain(owner.tensor.is_leaf)
        # Reading `.grad` of any other tensor warns.
        if name in _AUTOGRAD_FIELDS and not owner.is_new and (name != "grad" or owner.real.is_leaf):
            return classes.member(r, owner, torch._C.TensorBase, name) or NONE
    raise unmodelled(f"Tensor.{name}")


def call(
    r: Recorder, op: Op, args: Sequence[Shadow], kwargs: Mapping[str, Shadow], tail: bool
) -> Run[Shadow]:
    name = op.name
    if name in _FIXED_QUERIES or (name == "type" and len(args) == 1 and not kwargs):
        return _query(r, op, args, kwargs)
    if name in tensor_values.READERS and len(args) == 1 and isinstance(args[0], Tensor):
        return tensor_values.read_by_name(r, args[0], name)
    if op in (_GETITEM, _SETITEM) and tail and _is_moving_window(r, *args[:2]):
        return (yield from _through_window(r, *args))
    if name in _ARITHMETIC and len(args) == 2 and not kwargs:
        args = _lift_number(r, *args)
    return (yield from _apply(r, op, args, kwargs, tail))


def are_operands(r: Recorder, left: Shadow, right: Shadow) -> bool:
    """Whether an operator on these two is a tensor op."""
    if not isinstance(left, Tensor):
        left, right = right, left
    is_number = isinstance(right, Plain) and r.kind(right) in (int, float, bool, complex)
    return isinstance(left, Tensor) and (is_number or isinstance(right, Tensor))


def operate(r: Recorder, op: Operator, left: Shadow, right: Shadow, tail: bool) -> Run[Shadow]:
    function = op.function
    if isinstance(left, Tensor):
        for method in filter(None, (op.in_place, op.method)):
            _check_method(r, left, method)
    else:
        _check_method(r, right, op.reflected)
        function = getattr(operator, op.method) if op.in_place else function
    name = function.__name__
    args = _lift_number(r, left, right) if name in _ARITHMETIC else [left, right]
    return (yield from _apply(r, Op("operator", name), args, {}, tail))


def operate_on_one(r: Recorder, name: str, value: Tensor, tail: bool) -> Run[Shadow]:
    _check_method(r, value, f"__{name}__")
    return (yield from _apply(r, Op("operator", name), [value], {}, tail))


def add_unseen(r: Recorder, left: Shadow, right: Shadow) -> Shadow:
    """An addition inside a native call. Its result is out of sight, so it is made a second time."""
    reals = [
        tensor_values.guarded(r, value) if isinstance(value, Tensor) else r.pin(value)
        for value in (left, right)
    ]
    run = _apply(r, Op("operator", "add"), [left, right], {}, tail=True)
    next(run)
    try:
        real = operator.add(*reals)
    except Exception:
        raise Cut(Reason.RAISES, "+") from None
    finally:
        r.witness.stop()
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
        if getattr(method.real, "__module__", None) != "torch._tensor":
            raise unmodelled(f"a replaced Tensor.{name}")
        r.guard(_C.is_same, method.step, method.real)
        method.fields["<torch's>"] = None


def _query(r: Recorder, op: Op, args: Sequence[Shadow], kwargs: Mapping[str, Shadow]) -> Shadow:
    def real(value: Shadow) -> Any:
        return tensor_values.guarded(r, value) if isinstance(value, Tensor) else r.pin(value)

    reals, named = [real(value) for value in args], {name: real(kwargs[name]) for name in kwargs}
    try:
        answer = op.resolve()(*reals, **named)
    except Exception:
        raise Cut(Reason.RAISES, f"{op.name}()") from None
    return constant(r, answer)


def _lift_number(r: Recorder, left: Shadow, right: Shadow) -> list[Shadow]:
    tensor, number = (left, right) if isinstance(left, Tensor) else (right, left)
    if not isinstance(tensor, Tensor) or not isinstance(number, Plain) or number.step is None:
        return [left, right]
    if r.kind(number) not in NUMBERS or number.step.late or not r.varies(number):
        return [left, right]
    # In the dtype that Python's rules promote to, a 0-d tensor promotes in the same way.
    dtype = torch.result_type(tensor_values.guarded(r, tensor), number.real)
    if dtype not in _EXACT_DTYPES or abs(number.real) > 2**62:
        return [left, right]
    key = number.step, dtype
    if key not in r.lifted:
        arguments = torch.scalar_tensor, ("dtype",), number.step, dtype
        step = Step(Kind.HOST, _C.call_with_keywords, arguments)
        r.inputs[step] = real = torch.scalar_tensor(number.real, dtype=dtype)
        step.spec = TensorSpec.of(real)
        r.lifted[key] = Tensor(real, step, is_result=False)
        r.lifted[key].is_guarded = True
    return [tensor, r.lifted[key]] if tensor is left else [r.lifted[key], tensor]


def _is_moving_window(r: Recorder, tensor: Shadow, index: Shadow) -> bool:
    """Whether this is a view of an input at an offset that changes, as `X[i : i + n]` is."""
    if not isinstance(tensor, Tensor) or tensor.is_new or tensor.real.requires_grad:
        return False
    parts = items_of(r, index).all(r) if r.kind(index) is tuple else [index]
    leaves = [
        leaf
        for part in parts
        for leaf in (host.slice_parts(r, part) if r.kind(part) is slice else [part])
    ]
    numbers = [leaf for leaf in leaves if isinstance(leaf, Plain)]
    is_basic = len(numbers) == len(leaves) and all(
        r.kind(leaf) in (int, type(None), type(...)) and not (leaf.step and leaf.step.late)
        for leaf in numbers
    )
    return is_basic and any(r.varies(leaf) for leaf in numbers if type(leaf.real) is int)


def _through_window(r: Recorder, tensor: Shadow, index: Shadow, *value: Shadow) -> Run[Shadow]:
    """The view is taken before the graph, and becomes one of its inputs."""
    assert isinstance(tensor, Tensor)
    real_index, operand = host.Operands(r)(index)
    step = Step(Kind.HOST, _GETITEM.resolve(), (tensor.step, operand))
    r.guard(operator.not_, Step(Kind.HOST, _C.field, (tensor.step, _REQUIRES_GRAD)))
    r.steps.append(step)
    if not value:
        return r.wrap((yield WAIT), step)
    try:
        window = r.wrap(tensor.real[real_index], step)
    except Exception:
        raise Cut(Reason.RAISES, "indexing") from None
    return (yield from _apply(r, _SETITEM, [window, Plain(...), *value], {}, tail=True))


_REQUIRES_GRAD = _C.class_entry(torch._C.TensorBase, "requires_grad")


class _Arguments:
    """An op's arguments as a node has them, and the real tensors among them."""

    def __init__(self, r: Recorder, op: Op) -> None:
        self.r = r
        self.op = op
        self.tensors: list[tuple[Tensor, torch.Tensor]] = []

    def __call__(self, value: Shadow) -> Any:
        r = self.r
        if isinstance(value, Tensor):
            self.tensors.append((value, tensor_values.guarded(r, value)))
            return value.node
        if isinstance(value, Plain):
            if value.step is not None and value.step.late and not value.is_pinned:
                raise Cut(Reason.NUMBER_FROM_TENSOR, self.op.name)
            if type(value.real) in DATA_TYPES or value.real in (int, float, bool):
                return r.pin(value)
        kind = r.kind(value)
        if kind is slice:
            return slice(*map(self, host.slice_parts(r, value)))
        is_sequence = isinstance(value, Obj) and issubclass(kind, tuple | list)
        if is_sequence and isinstance(r.class_of(value), Plain):
            return (list if kind is list else tuple)(map(self, items_of(r, value).all(r)))
        raise Cut(Reason.TENSOR_OP, f"{self.op.name}() of a {name_of_type(value)}")


def _apply(
    r: Recorder, op: Op, args: Sequence[Shadow], kwargs: Mapping[str, Shadow], tail: bool
) -> Run[Shadow]:
    if not tail:
        raise Cut(Reason.TENSOR_OP, f"{op.name}(), inside a native call,")
    convert = _Arguments(r, op)
    named = {name: convert(value) for name, value in kwargs.items()}
    node = TensorStep(op, tuple(map(convert, args)), named, r.grad_mode, r.frame.origin())
    r.frame.is_tolerant = True
    r.witness.start()
    real = yield WAIT
    real = None if op == _SETITEM else real

    witness, operands = r.witness, convert.tensors
    if witness.depends_on_data:
        raise Cut(Reason.DATA_DEPENDENT, f"{op.name}()")
    node.random_device = witness.random_device
    _note_writes(r, node, operands)
    same = next((shadow for shadow, tensor in operands if tensor is real), None)
    if same is not None and not node.writes:
        if not (op.namespace == "method" and op.name.endswith("_") and op.name[-2] != "_"):
            return same  # such as a `.to()` that has nothing to do
        if op.name != "requires_grad_" or not same.is_new or not same.tensor.requires_grad:
            raise Cut(Reason.TENSOR_OP, f"{op.name}()")
        _refresh_specs(r, same.node.owner)
    elif (not witness.dispatches and op.namespace != "attribute") or (
        real is None and not node.writes
    ):
        raise Cut(Reason.TENSOR_OP, f"{op.name}()")
    r.steps.append(node)
    result = same or (NONE if real is None else _result(r, node, real, operands))
    r.assign(r, "operations", r.operations + 1)
    r.assign(r, "last_operation", len(r.steps))
    if r.trailing_branch is not None:
        r.assign(r, "trailing_branch", None)
    return result


def _note_writes(r: Recorder, node: TensorStep, operands: list[tuple[Tensor, Any]]) -> None:
    witness = r.witness
    if not witness.written and not witness.reshaped:
        return
    owners: dict[Step, None] = {}
    for shadow, tensor in operands:
        storage, spec, owner = storage_id(tensor), shadow.node.spec, shadow.node.owner
        assert spec is not None
        has_new_shape = (spec.shape, spec.stride) != (tensor.shape, tensor.stride())
        if has_new_shape or storage in witness.reshaped:
            raise Cut(Reason.TENSOR_OP, f"{node.function.name}(), which reshapes in place,")
        if storage not in witness.written:
            continue
        owners[owner] = None
        is_tracked = node.grad_enabled and tensor.requires_grad
        if owner.kind is not Kind.TENSOR:
            # No backup could take back what this does to the tensor's history.
            if is_tracked:
                raise Cut(Reason.TENSOR_OP, f"{node.function.name}() under autograd")
            r.assign(r, "writes_inputs", True)
        elif is_tracked:
            _refresh_specs(r, owner)
    node.writes = tuple(owners)


def _refresh_specs(r: Recorder, owner: Step) -> None:
    for shadow in r.results:
        if shadow.node.owner is owner and (tensor := shadow.reference()) is not None:
            r.assign(shadow.node, "spec", TensorSpec.of(tensor))


def _result(r: Recorder, node: TensorStep, real: Any, operands: list[tuple[Tensor, Any]]) -> Shadow:
    kind = type(real)
    if kind is torch.Tensor and is_dense(real):
        node.spec = TensorSpec.of(real)
        storage = storage_id(real)
        for shadow, tensor in operands:
            if storage_id(tensor) == storage:
                node.base = shadow.node.owner
        r.results.append(Tensor(real, node, is_result=True))
        return r.results[-1]
    if not issubclass(kind, tuple | list) or node.function.namespace == "operator":
        raise Cut(Reason.TENSOR_OP, f"{node.function.name}()")
    items = []
    for position, item in enumerate(real):
        same = next((shadow for shadow, tensor in operands if tensor is item), None)
        if same is None and item is not None:
            part = TensorStep(_PART, (node, position), {}, node.grad_enabled, node.origin)
            r.steps.append(part)
            same = _result(r, part, item, operands)  # type: ignore[assignment]
        items.append(same or NONE)
    return new_sequence(kind, items)


_PART = Op("operator", "getitem")
