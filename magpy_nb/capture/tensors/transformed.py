"""Ops under a transform of `torch.func`.

The transform turns each into ATen calls on plain tensors, and those become the nodes. So a graph
holds no transform. Which calls they are depends on sizes, numbers and flags, which all are pinned.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from magpy_nb import torch_compat
from magpy_nb.capture.autograd import histories
from magpy_nb.capture.state import paths
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.op_observer import tensors_in
from magpy_nb.capture.state.reader import is_dense, name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import (
    DATA_TYPES,
    NUMPY_SCALARS,
    WAIT,
    Plain,
    Run,
    Shadow,
    Tensor,
    is_tensor_class,
)
from magpy_nb.capture.state.transforms import Wrapped, refusal
from magpy_nb.capture.tensors import nodes, op_warnings, tensor_values
from magpy_nb.capture.values import host
from magpy_nb.capture.values.stores import constant, items_of, new_sequence
from magpy_nb.ir import torch_settings
from magpy_nb.ir.graph import STORAGE_OPS, Op
from magpy_nb.ir.steps import Step, TensorStep

# They compare layouts, and give a bool.
_OF_LAYOUTS = ("is_same_size", "_has_same_storage_numel")
_TENSOR = Op("torch", "tensor")
_GONE = weakref.ref(torch.empty(0, device="cpu"))
_CONSTANTS = DATA_TYPES - NUMPY_SCALARS


def op(
    r: Recorder, op: Op, args: Sequence[Shadow], kwargs: Mapping[str, Shadow], tail: bool
) -> Run[Shadow]:
    given = sum(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
    if given > nodes.SIZED_BY_DATA.get(op.name, given):
        raise refusal(f"{op.name}() reads a tensor's values")
    if op.name in nodes.CHANGED_BY_WATCHING:
        raise refusal(f"it holds {op.name}()")
    if op.name == "requires_grad_" and not isinstance(args[0], Wrapped):
        raise refusal("it changes the flags of a tensor from outside")
    if "attention" in op.name:
        for getter in torch_settings.ATTENTION_SETTINGS.values():
            r.pin(host.read_state(r, getter, (), {}))
    paths.note_operation(r)
    real = yield from observe(r, op.name, (*args, *kwargs.values()), tail)
    if op == nodes.SETITEM:
        return Plain(None)
    is_unseen = not r.op_observer.dispatches and op.name.endswith("_") and op.name[-2] != "_"
    is_data = not tensors_in([real]) and op.name != "unbind"  # An empty tensor has no rows.
    if is_data or (is_unseen and op.name not in ("requires_grad_", "dropout_")):
        raise refusal(f"it holds {op.name}()")
    return shadow_of(r, real)


def observe(r: Recorder, name: str, arguments: Iterable[Shadow], tail: bool) -> Run[Any]:
    """Let the real call run, and add the ATen calls that it makes. Returns its real result."""
    if not tail:
        raise refusal(f"it holds {name}() inside a native call")
    # Torch reads the tensors in a list unseen, when it makes a literal of that list.
    listed = sum(_pin(r, value) - isinstance(value, Tensor) for value in arguments)
    if r.autocast.changes:
        raise refusal("it runs under autocast")
    r.memory.before_operation()
    observer, calls = r.op_observer, _Calls(r, takes_literals=not listed)
    r.frame.is_tolerant = True
    observer.listener.start(r.frame.globals.real)
    observer.start(calls)
    real = yield WAIT
    calls.before()
    if calls.failure is not None:
        raise calls.failure
    if observer.depends_on_data:
        raise refusal(f"{name}() reads a tensor's values")
    if observer.listener.has_heard and op_warnings.has_warned_before(r):
        raise refusal(f"{name}() warns")
    return real


def real_of(r: Recorder, tensor: Tensor) -> torch.Tensor:
    """All of its metadata is now constant."""
    if isinstance(tensor, Wrapped):
        return tensor.tensor
    with torch_compat.without_transforms():
        real = tensor_values.guarded_anywhere(r, tensor)
    tensor_values.refuse_rebound(tensor)
    r.rely_on_identity(tensor.node.owner)
    if tensor.node.varies:
        raise refusal("its sizes change")
    if not real.is_cpu:  # The backward pass would run on another thread.
        raise refusal("it is on a GPU")
    if histories.is_spent(r, tensor.node):
        raise refusal("it uses a result of an earlier backward pass")
    nodes.keep_order_of_gradients(r, [tensor])
    return real


def shadow_of(r: Recorder, real: Any) -> Shadow:
    if type(real) in _CONSTANTS:
        return constant(r, real)
    if isinstance(real, tuple | list):
        return new_sequence(type(real), [shadow_of(r, item) for item in real])
    known = r.autograd.transforms.find(real)
    if known is None and type(real) is torch.Tensor and torch_compat.is_wrapped(real):
        return r.autograd.transforms.add(Wrapped(real, r.frame.checkpoint()))
    if known is None:
        raise refusal("it holds a tensor that no op has made")
    return known


def _pin(r: Recorder, value: Shadow) -> int:
    """Returns how many tensors it holds."""
    if isinstance(value, Tensor):
        real_of(r, value)
        r.autograd.transforms.add(value)
        return 1
    kind = r.kind(value)
    if isinstance(value, Plain) and (kind in DATA_TYPES or kind is type):
        r.pin(value)
        return 0
    if kind is slice:
        return sum(_pin(r, part) for part in host.slice_parts(r, value))
    if issubclass(kind, tuple | list) and isinstance(r.class_of(value), Plain):
        return sum(_pin(r, item) for item in items_of(r, value).all(r))
    raise refusal(f"an op is given a {name_of_type(value)}")


class _Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    written: set[int]
    grad_enabled: bool


class _Calls:
    """Hears of ATen calls from within the real op, where it must not raise."""

    def __init__(self, r: Recorder, takes_literals: bool) -> None:
        self.r = r
        self._takes_literals, self._first_result = takes_literals, len(r.results)
        self.failure: Cut | None = None
        self._last: _Call | None = None

    def after(self, op: Any, args: Any, kwargs: Any, result: Any, written: set[int]) -> None:
        self._last = _Call(op, args, kwargs, result, written, torch.is_grad_enabled())

    def before(self) -> None:
        """Only by now has autograd given the last result its history and its version."""
        last, self._last = self._last, None
        if last is not None and self.failure is None:
            try:
                with torch_compat.without_transforms():
                    self._add(last)
            except Cut as cut:
                self.failure = cut.with_traceback(None)

    def _add(self, call: _Call) -> None:
        r, family = self.r, torch_compat.op_family(call.op)
        traits = torch_compat.traits_of(call.op)
        results = [leaf for leaf in torch_compat.leaves(call.result) if leaf is not None]
        if family in _OF_LAYOUTS or (results and all(map(_has_no_values, results))):
            return
        is_usual = call.op.namespace == "aten" and family not in STORAGE_OPS
        if not is_usual or not all(map(_is_dense, results)):
            raise refusal(f"it holds {call.op.name()}")
        if family == "lift_fresh" and r.autograd.transforms.find(call.result) is None:
            self._add_literal(call.result)
            return
        operands: nodes.Operands = []
        args = tuple(self._operand(value, operands) for value in call.args)
        kwargs = {name: self._operand(value, operands) for name, value in call.kwargs.items()}
        node = TensorStep(
            Op("aten", call.op.__name__), args, kwargs, call.grad_enabled, r.frame.origin()
        )
        node.random_device = torch.device("cpu") if traits.is_random else None
        if traits.changes_metadata:
            self._relabel(node, *operands[0])
            return
        if family == "_unsafe_view" and self._is_fresh(operands[0][0].node.owner):
            operands = []  # Torch uses it on a temporary, whose memory its result takes over.
        written = [pair for pair in operands if torch_compat.storage_id(pair[1]) in call.written]
        if written:
            nodes.note_written(r, node, written)
        for owner in node.writes:
            r.put(r.early_reads.host_copies, owner, None)
        self._append(node, call.result, operands)

    def _add_literal(self, real: torch.Tensor) -> None:
        if not (self._takes_literals and 0 < real.numel() <= tensor_values.MAX_LISTED):
            raise refusal("it makes a tensor of a list")
        r, named = self.r, {"dtype": real.dtype}
        literal = TensorStep(_TENSOR, (real.tolist(),), named, r.grad_mode, r.frame.origin())
        self._append(literal, real, [])

    def _relabel(self, node: TensorStep, old: Tensor, real: torch.Tensor) -> None:
        """For an op such as `squeeze_`, on a result that nothing else has seen."""
        r = self.r
        sharing = r.results_by_owner.get(old.node.owner, [])
        is_alone = old.node.base is None and sum(x.reference() is not None for x in sharing) == 1
        if not (is_alone and self._is_fresh(old.node)):
            raise refusal(f"{node.function.name}() reshapes in place")
        old.reference = _GONE
        self._append(node, real, [])

    def _is_fresh(self, node: Step) -> bool:
        return any(result.node is node for result in reversed(self.r.results[self._first_result :]))

    def _append(self, node: TensorStep, real: Any, operands: nodes.Operands) -> None:
        r, first = self.r, len(self.r.results)
        r.steps.append(node)
        nodes.add_results(r, node, real, operands)
        for shadow in r.results[first:]:
            r.autograd.transforms.add(shadow)
        nodes.count_operation(r)

    def _operand(self, value: Any, operands: nodes.Operands) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._operand(item, operands) for item in value)
        if type(value) in _CONSTANTS:
            return value
        known = self.r.autograd.transforms.find(value)
        if known is None:
            raise refusal("it holds a tensor that no op has made")
        operands.append((known, value))
        return known.node


def _has_no_values(value: Any) -> bool:
    """Forward-mode autograd has such tensors for zeros, and works out their sizes with others."""
    return type(value) is torch.Tensor and (value.is_meta or torch_compat.is_zero_tensor(value))


def _is_dense(value: Any) -> bool:
    return is_tensor_class(type(value)) and is_dense(value) and value.is_cpu
