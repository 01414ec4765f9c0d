"""Adds one tensor op to the trace. What it did is learnt from the real one."""

from __future__ import annotations

import keyword
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.capture.autograd import histories
from magpy_nb.capture.state import output, paths, sizes
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.op_observer import tensors_in
from magpy_nb.capture.state.reader import is_dense, name_of_type
from magpy_nb.capture.state.recomputed import ARRAYS
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import (
    DATA_TYPES,
    FLOATS,
    INTEGERS,
    NONE,
    NUMPY_SCALARS,
    WAIT,
    Obj,
    Plain,
    Run,
    Shadow,
    Shape,
    Tensor,
)
from magpy_nb.capture.tensors import (
    generators,
    layouts,
    op_warnings,
    scalars,
    size_tensors,
    tensor_values,
    windows,
)
from magpy_nb.capture.values import host
from magpy_nb.capture.values.stores import items_of, new_sequence
from magpy_nb.ir import numbers
from magpy_nb.ir.graph import PART, Op
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.specs import TensorSpec, Varies
from magpy_nb.ir.steps import Kind, Step, TensorStep, Window, steps_in
from magpy_nb.torch_compat import storage_id

SETITEM = Op("method", "__setitem__")
# A NumPy scalar gives these its dtype. To any other op it is a Python number.
_CONSTRUCTORS = frozenset("tensor as_tensor asarray full scalar_tensor".split())
# Given more tensors than this, they read sizes straight from memory, where no observer sees it.
SIZED_BY_DATA = {"_pack_padded_sequence": 0, "_pad_packed_sequence": 0, "tensor_split": 1}
# Under a dispatch mode they sort, and so give the gradient to another of several equal values.
CHANGED_BY_WATCHING = ("quantile", "nanquantile")
# Torch takes these classes for dtypes, but FX can't print them.
_DTYPES = {int: torch.int64, float: torch.float64, bool: torch.bool}
_TENSOR_TYPE: Any = type(torch.FloatTensor)

Operands = list[tuple[Tensor, torch.Tensor]]


class _Index:
    """Finds an op's results among its operands. A `_foreach` op has thousands of each."""

    def __init__(self, operands: Operands) -> None:
        self._operands = operands
        self._by_identity = {id(tensor): shadow for shadow, tensor in reversed(operands)}
        self._owners: dict[int, Step] | None = None

    def same(self, real: Any) -> Tensor | None:
        return self._by_identity.get(id(real))

    def owner(self, real: torch.Tensor) -> Step | None:
        if self._owners is None:
            self._owners = {storage_id(tensor): one.node.owner for one, tensor in self._operands}
        return self._owners.get(storage_id(real))


class _Arguments:
    """An op's arguments as a node has them, and the real tensors among them."""

    def __init__(self, r: Recorder, op: Op, numbers: Mapping[Tensor, Plain] | None = None) -> None:
        self.r = r
        self.op = op
        self.tensors: Operands = []
        self._numbers = numbers or {}  # to stand in for tensors

    def node(self, args: Sequence[Shadow], kwargs: Mapping[str, Shadow]) -> TensorStep:
        if any(map(keyword.iskeyword, kwargs)):  # No source can spell `uniform_(from=0)`.
            raise Cut(Reason.TENSOR_OP, f"{self.op.name}() with these keywords")
        positional = tuple([self(value, position) for position, value in enumerate(args)])
        named = {name: self(value, name) for name, value in kwargs.items()}
        return TensorStep(self.op, positional, named, self.r.grad_mode, self.r.frame.origin())

    def __call__(self, value: Shadow, place: int | str | None) -> Any:
        r = self.r
        if isinstance(value, Tensor) and value in self._numbers:
            return r.sizes.operand(self._numbers[value])
        if isinstance(value, Tensor):
            self.tensors.append((value, tensor_values.guarded(r, value)))
            return value.node
        kind = r.kind(value)
        # One op, `new`, takes a tuple for data and a `torch.Size` for a shape.
        if isinstance(value, Shape) and not value.is_pinned and self.op.name != "new":
            return tuple(self(part, None) for part in value.parts)
        if isinstance(value, Plain):
            if r.waits_for_values(value):
                raise Cut(Reason.NUMBER_FROM_TENSOR, self.op.name)
            if kind in NUMPY_SCALARS and self.op.name in _CONSTRUCTORS:
                raise Cut(Reason.TENSOR_OP, f"{self.op.name}() of a NumPy scalar")
            if self.op.name == "type" and kind is _TENSOR_TYPE:
                return f"{r.pin(value).__module__}.{value.real.__name__}"
            if kind in FLOATS or kind in INTEGERS:
                return self._number(value, float if kind in FLOATS else int, place)
            if kind in DATA_TYPES and kind not in NUMPY_SCALARS:
                return r.pin(value)
            if kind is type and r.pin(value) in _DTYPES:
                return _DTYPES[value.real]
        elif kind is torch.Generator and place == "generator":
            assert isinstance(value, Obj)
            return generators.operand(r, self.op, value)
        elif kind is slice:
            return slice(*(self(part, None) for part in host.slice_parts(r, value)))
        elif issubclass(kind, tuple | list) and isinstance(r.class_of(value), Plain):
            items = [self(item, place) for item in items_of(r, value).all(r)]
            return items if kind is list else tuple(items)
        raise Cut(Reason.TENSOR_OP, f"{self.op.name}() of a {name_of_type(value)}")

    def _number(self, value: Plain, kind: type, place: int | str | None) -> Any:
        r = self.r
        may_vary = place is not None and numbers.takes_number(self.op, place)
        if value.step is None or (kind is int and abs(value.real) >> 62):
            return kind(r.pin(value))
        # A vector is the better way in for what is no size itself, such as `total / len(x)`.
        is_size = value.step.late or (kind is int and r.sizes.is_pure(value))
        if is_size or not may_vary:
            operand = r.sizes.operand(value)
            return operand if isinstance(operand, Step) else kind(operand)
        if not (kind is float and self._is_an_update()) and not r.varies(value):
            return kind(r.pin(value))
        return r.memos.numbers.setdefault(value.step, Step(Kind.HOST, kind, (value.step,)))

    def _is_an_update(self) -> bool:
        """Of weights. Its numbers are bound to be changed, if only after many steps."""
        on_weights = bool(self.tensors) and self.tensors[0][1].requires_grad
        return not self.r.grad_mode and (
            self.r.autograd.has_backward or (on_weights and self.op.name.endswith("_"))
        )


def record(
    r: Recorder, op: Op, args: Sequence[Shadow], kwargs: Mapping[str, Shadow], tail: bool
) -> Run[Shadow]:
    if not tail:
        raise Cut(Reason.TENSOR_OP, f"{op.name}(), inside a native call,")
    if r.autograd.transforms.depth:
        raise Cut(Reason.TRANSFORM, f"it holds {op.name}()")
    r.memory.before_operation()
    paths.note_operation(r)
    convert = _Arguments(r, op)
    node = convert.node(args, kwargs)
    if op.name in CHANGED_BY_WATCHING and r.grad_mode and convert.tensors[0][1].requires_grad:
        raise Cut(Reason.TENSOR_OP, f"{op.name}() under autograd")
    r.frame.is_tolerant = True
    r.op_observer.listener.start(r.frame.globals.real)
    r.op_observer.start()
    real: Any = yield WAIT
    real = None if op == SETITEM else real

    observer, operands = r.op_observer, convert.tensors
    op_warnings.check_op(r, node, args, kwargs)
    if (held := size_tensors.numbers_read(r, operands[1:])) and held.keys().isdisjoint(args[:1]):
        node = _Arguments(r, op, held).node(args, kwargs)
    elif _is_sized_by_data(r, node, operands):
        _size_by_data(r, node, windows.window_of(r, node, operands))
    if node.varies and "out" in kwargs:  # It may be resized.
        raise Cut(Reason.TENSOR_OP, f"{op.name}(out=...), whose sizes change,")
    layouts.check_empty(r, operands)
    node.random_device = observer.random_device
    has_spent = r.autograd.links and any(histories.is_spent(r, one.node) for one, _ in operands)
    if observer.written or observer.reshaped:
        _check_shapes(r, node, operands)
        written = [pair for pair in operands if storage_id(pair[1]) in observer.written]
        note_written(r, node, written)
    if r.duplicates:
        _check_duplicates(r, operands, real)
    index = _Index(operands)
    same = index.same(real)
    if isinstance(real, tuple | list) and not observer.dispatches:
        # Such as `broadcast_tensors` of tensors that are alike.
        unchanged = [shadow for item in real if (shadow := index.same(item)) is not None]
        if len(unchanged) == len(real):
            layouts.check_unchanged(r, node, [shadow.node for shadow in unchanged])
            return new_sequence(type(real), unchanged)
    if same is not None and not node.writes:
        if not _changes_a_flag(r, op, same):
            layouts.check_unchanged(r, node, same.node)
            return same  # such as a `.to()` that has nothing to do
    elif (not observer.dispatches and op.namespace != "attribute") or (
        real is None and not node.writes
    ):
        raise Cut(Reason.TENSOR_OP, f"{op.name}()")
    if r.autograd.deferred_values and r.grad_mode:
        results = tensors_in([operands[0][1] if real is None else real])
        if any(tensor.requires_grad for tensor in results):
            keep_order_of_gradients(r, [shadow for shadow, _ in operands])
    r.steps.append(node)
    layouts.check_structure(r, node, real)
    if node.writes and type(real) is list and r.kind(args[0]) is list:
        same = args[0]  # type: ignore[assignment]  # A `_foreach` op hands back its list.
    result = same or (NONE if real is None else _result(r, node, real, index))
    if has_spent:
        _pass_on_spent(r, node, result)
    generators.note_draw(r, node)
    scalars.note_op(r, node)
    size_tensors.note_op(r, node, args)
    count_operation(r)
    return result


def keep_order_of_gradients(r: Recorder, operands: Sequence[Shadow]) -> None:
    """For an op that autograd records. An earlier write that is an effect would come after it.

    If both take one tensor, its gradients would be summed in another order, and round otherwise.
    """
    if any(isinstance(one, Tensor) and one.node in r.autograd.deferred_values for one in operands):
        raise Cut(Reason.TENSOR_OP, "a use of a tensor after a write under autograd")


def before_second_run(r: Recorder, op: Op, reals: Sequence[Any]) -> None:
    """A checkpoint's hooks would count what both runs of the op save."""
    if r.grad_mode and any(tensor.requires_grad for tensor in tensors_in(reals)):
        r.recomputed.refuse(f"its function holds {op.name}() inside a native call")


def _check_duplicates(r: Recorder, operands: Operands, real: Any) -> None:
    """Of two operands in the same memory, nothing says which one a view has come from."""
    for storage in map(storage_id, filter(is_dense, tensors_in([real]))):
        owners = {shadow.node.owner for shadow, tensor in operands if storage_id(tensor) == storage}
        for owner in owners if len(owners) > 1 else ():
            r.rely_on_identity(owner)


def _is_sized_by_data(r: Recorder, node: TensorStep, operands: Operands) -> bool:
    name = node.function.name
    # Given the number of classes, `one_hot` reads its input only to check it.
    if name == "one_hot" and (*node.args, *node.kwargs.values(), -1)[1] != -1:
        return False
    return r.op_observer.depends_on_data or len(operands) > SIZED_BY_DATA.get(name, len(operands))


def _size_by_data(r: Recorder, node: TensorStep, window: Window | None) -> None:
    place = r.frame.routine, r.frame.index
    if place in r.feedback.unstable_branches:
        raise Cut(Reason.DATA_DEPENDENT, f"{node.function.name}()")
    node.sized_at, node.window = place, window
    if window is None:
        node.varies = Varies.SIZES
        output.note_unknown_work(r)
    # A view that escapes is taken again after the graph, with the values that they have then.
    for operand in list(steps_in((node.args, node.kwargs)))[1:]:
        r.put(r.sizes.sources, operand.owner)


def count_operation(r: Recorder) -> None:
    for step in r.steps[r.last_operation :]:
        if type(step) is TensorStep:
            step.scope, step.callers = r.frame.scope, r.frame.callers
    r.assign(r, "operations", r.operations + 1)
    if r.effects.outputs:
        r.assign(r.effects, "work_seconds", r.op_observer.seconds)
    r.assign(r, "last_operation", len(r.steps))
    if r.trailing_branch is not None:
        r.assign(r, "trailing_branch", None)


def _changes_a_flag(r: Recorder, op: Op, tensor: Tensor) -> bool:
    """For an op that returned its argument and wrote to nothing."""
    if not op.name.endswith("_") or op.name.endswith(("__", "dropout_")):
        return False
    assert tensor.node.spec is not None
    if op.name == "requires_grad_":
        if tensor.node.spec.requires_grad == tensor.tensor.requires_grad:
            return False
        if tensor.is_new and tensor.tensor.requires_grad:
            _refresh_specs(r, tensor.node.owner)
            r.put(r.early_reads.host_copies, tensor.node.owner, None)
            return True
    raise Cut(Reason.TENSOR_OP, f"{op.name}()")


def _check_shapes(r: Recorder, node: TensorStep, operands: Operands) -> None:
    for shadow, tensor in operands:
        spec = shadow.node.spec
        assert spec is not None
        has_new_shape = (spec.shape, spec.stride) != (tensor.shape, tensor.stride())
        if has_new_shape or storage_id(tensor) in r.op_observer.reshaped:
            raise Cut(Reason.TENSOR_OP, f"{node.function.name}(), which reshapes in place,")


def note_written(r: Recorder, node: TensorStep, written: Operands) -> None:
    r.recomputed.note_change(r, ARRAYS)
    for shadow, tensor in written:
        tensor_values.refuse_rebound(shadow)  # No node would count the write in its version.
        owner = shadow.node.owner
        r.rely_on_identity(owner)
        if any(result.owner is owner for result in r.autograd.retained):
            raise Cut(Reason.TENSOR_OP, f"{node.function.name}() after retain_grad()")
        if any(value.owner is owner for value in r.autograd.deferred_values):
            raise Cut(Reason.TENSOR_OP, f"{node.function.name}() under autograd")
        if owner in r.sizes.sources:
            raise Cut(Reason.DATA_DEPENDENT, "an earlier op")
        sizes.watch(shadow.node)
        is_tracked = node.grad_enabled and tensor.requires_grad
        if (data := _data_behind(shadow.node)) is not None:
            r.assign(data, "version", torch_compat.version_or_zero(tensor))
        if isinstance(owner, TensorStep):
            r.put(r.written_results, owner)
            # A view that `.data` gives counts its versions apart.
            whole = None if shadow.node is owner else _real_of(r, owner)
            version = torch_compat.version_or_zero(tensor if whole is None else whole)
            r.assign(owner, "version", version)
            if is_tracked:
                _refresh_specs(r, owner)
        elif is_tracked:  # No backup could take back what this does to the tensor's history.
            raise Cut(Reason.TENSOR_OP, f"{node.function.name}() under autograd")
        elif owner not in r.written_inputs:
            r.put(r.written_inputs, owner, scalars.span_of(r, owner))
        if node.function.namespace == "autograd":
            r.put(r.early_reads.host_copies, owner, None)
    node.writes = tuple(dict.fromkeys(shadow.node.owner for shadow, _ in written))


def note_changing(r: Recorder, owner: Step) -> None:
    """A backward pass that is under way may have written to it."""
    r.put(r.early_reads.host_copies, owner, None)
    if not isinstance(owner, TensorStep):
        r.put(r.written_inputs, owner, scalars.span_of(r, owner))


def _data_behind(view: Step) -> TensorStep | None:
    """The `.data` whose versions it shares, if any."""
    while isinstance(view, TensorStep) and view.function != Op("attribute", "data"):
        is_view = view.base is not None or view.spec is None
        if not is_view or not view.args:
            return None
        view = view.args[0]
    return view if isinstance(view, TensorStep) else None


def _real_of(r: Recorder, node: Step) -> torch.Tensor | None:
    return next((one.reference() for one in _living_results(r, node) if one.node is node), None)


def _living_results(r: Recorder, owner: Step) -> list[Tensor]:
    """Those that share this one's memory."""
    results = r.results_by_owner.get(owner, [])
    results[:] = [shadow for shadow in results if shadow.reference() is not None]
    return results


def require_grad(r: Recorder, tensor: Tensor) -> Run[None]:
    """For an assignment that turns the flag of a result on."""
    real = tensor.tensor
    yield WAIT
    assert real.requires_grad
    op = Op("method", "requires_grad_")
    r.steps.append(TensorStep(op, (tensor.node,), {}, r.grad_mode, r.frame.origin()))
    _refresh_specs(r, tensor.node.owner)
    r.put(r.early_reads.host_copies, tensor.node.owner, None)
    count_operation(r)


def _refresh_specs(r: Recorder, owner: Step) -> None:
    for shadow in _living_results(r, owner):
        if shadow.node.owner is owner and (tensor := shadow.reference()) is not None:
            refresh_spec(r, shadow.node, tensor)


def refresh_spec(r: Recorder, node: Step, tensor: torch.Tensor) -> None:
    """For a result whose history has changed."""
    if node.spec is not None and node.spec.requires_grad != tensor.requires_grad:
        r.recomputed.note_change(r, node)
    r.assign(node, "spec", TensorSpec.of(tensor))
    r.assign(node, "grad_fn_name", _grad_fn_name(tensor))
    r.assign(node, "edge", histories.edge_of(tensor))


def _grad_fn_name(tensor: torch.Tensor) -> str | None:
    return None if tensor.is_leaf else type(tensor.grad_fn).__name__


def _pass_on_spent(r: Recorder, node: TensorStep, result: Shadow) -> None:
    """What is computed from a spent result is spent too."""
    made = result.content.known if isinstance(result, Obj) and result.content else [result]
    changed = [one for owner in node.writes for one in _living_results(r, owner)]
    new = [one for one in made if isinstance(one, Tensor) and one.is_new]
    histories.outline(r, [*new, *changed], after_a_pass=False)


def part_of(r: Recorder, node: TensorStep, position: int) -> TensorStep:
    part = TensorStep(PART, (node, position), {}, node.grad_enabled, node.origin)
    if node.function == Op("autograd", "backward"):  # A `.grad` is laid out as its leaf is.
        part.varies = node.args[2][position].varies
    r.steps.append(part)
    return part


def known_part(r: Recorder, node: TensorStep, position: int, known: Tensor | None) -> Tensor | None:
    """For a result that is a tensor which the trace knew. At other sizes, it may be a new one."""
    if known is not None and node.varies and not node.writes:
        r.sizes.check("expect_same", part_of(r, node, position), known.node)
    return known


def new_result(r: Recorder, node: TensorStep, real: torch.Tensor) -> Tensor:
    node.spec, node.version = TensorSpec.of(real), torch_compat.version_or_zero(real)
    node.grad_fn_name, node.edge = _grad_fn_name(real), histories.edge_of(real)
    if node.base is None:
        r.memory.note_result(real)
    r.results.append(Tensor(real, node, is_result=True))
    r.results_by_owner.setdefault(node.owner, []).append(r.results[-1])
    r.uses_gpu |= not real.is_cpu
    return r.results[-1]


def add_results(r: Recorder, node: TensorStep, real: Any, operands: Operands) -> None:
    """For a node that has just been added."""
    index = _Index(operands)
    if real is not None and index.same(real) is None:
        _result(r, node, real, index)


def _result(r: Recorder, node: TensorStep, real: Any, operands: _Index) -> Shadow:
    kind = type(real)
    if kind is torch.Tensor and is_dense(real):
        node.base = operands.owner(real) or node.base
        return new_result(r, node, real)
    if not issubclass(kind, tuple | list) or node.function.namespace == "operator":
        raise Cut(Reason.TENSOR_OP, f"{node.function.name}()")
    items = [
        NONE
        if item is None
        else known_part(r, node, at, operands.same(item))
        or _result(r, part_of(r, node, at), item, operands)
        for at, item in enumerate(real)
    ]
    return new_sequence(kind, items)
