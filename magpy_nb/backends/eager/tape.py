"""A dispatch mode that notes the calls which reach a kernel, and where their tensors lie."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.eager import bindings, hazards
from magpy_nb.ir import numbers
from magpy_nb.ir.graph import Node, Op
from magpy_nb.ir.schedule import Buffer, Call, Factor, Number, Schedule, View

TO_LIST = Op("method", "tolist")
_CLONE = torch.ops.aten.clone.default
# Views that are taken in place. Other ops that change a tensor's layout also change its memory.
_RELABELLING = frozenset("squeeze unsqueeze t transpose as_strided detach".split())
# Stand-ins for changing integers start here, where few sizes and options are.
_ODD_INTEGER = 10_459
# A factor's stand-in is so much larger: a double that no constant is, but the same float32.
_FACTOR_NUDGE = math.pi / 2**32
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


class ChangedAnswerError(Exception):
    """A test of values, or a size that they decide, is not what it was when it was recorded."""


class StandIns(list[float]):
    """Odd values for a vector of changing numbers, by which they are known again in a call."""


def on_own_storage(tensor: Tensor) -> Tensor:
    """Inputs that share a storage now need not do so in a later run."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        alias = tensor.new_empty(0)
        alias.set_(
            tensor.untyped_storage()[:], tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        torch_compat.set_lazy_bits(alias, tensor.is_conj(), tensor.is_neg())
        return alias.requires_grad_(tensor.requires_grad)


class Tape:
    """It holds no tensor of the run, so memory is freed as in eager."""

    supports_higher_order_operators = False

    def __init__(self, inputs: Sequence[Tensor], gpu: torch.device | None) -> None:
        self._gpu = gpu
        self._constants: dict[int, Tensor] = {}
        self.buffers: list[Buffer] = []
        self.calls: list[Call] = []
        # For each storage: its buffer, and the offset in bytes of the tensor that brought it.
        self._known: dict[weakref.ref[torch.UntypedStorage], tuple[int, int]] = {}
        self._numbers: dict[float, Number | Factor] = {}
        # Of the node at hand: the changing numbers that it may use, and those that it has.
        self._usable: Collection[float] = ()
        self._met_numbers: set[float] = set()
        self._has_literal = self._is_differentiated = False
        for tensor in inputs:
            self.add_buffer(tensor)

    def stand_ins(self, vector: int, values: list[float]) -> StandIns:
        chosen = StandIns()
        for position, number in enumerate(values):
            nudge = (position + 1) * math.pi / 3000
            near = number * (1 + nudge) if number and math.isfinite(number) else nudge
            chosen.append(_ODD_INTEGER + position if type(number) is int else near)
            if chosen[-1] in self._numbers:
                raise DeclinedError("two changing numbers can't be told apart")
            self._numbers[chosen[-1]] = Number(vector, position)
        return chosen

    def run(self, node: Node, args: Any, kwargs: dict[str, Any], given: list[float]) -> Any:
        """`given` are the changing numbers among its arguments."""
        torch_compat.set_grad_enabled(node.grad_enabled)
        listening = torch_compat.dispatching_to(self)
        if self._gpu or (name := _name_of_factor(node, args, kwargs)) is None:
            return self._run(node, args, kwargs, given, listening)
        value = kwargs[name].item()
        near = value * (1 + _FACTOR_NUDGE) if value and math.isfinite(value) else _FACTOR_NUDGE
        if near in self._numbers:
            raise DeclinedError("two changing numbers can't be told apart")
        self._numbers[near] = Factor(self.view_of(kwargs[name]))
        try:
            return self._run(node, args, kwargs | {name: near}, [*given, near], listening)
        finally:
            del self._numbers[near]

    def run_within(self, node: Node, args: Any, kwargs: dict[str, Any], given: list[float]) -> Any:
        """For a node of a subgraph. The tape is listening already."""
        outer = self._usable, self._met_numbers, self._has_literal, self._is_differentiated
        if self._gpu is None:
            hazards.check_node(node, torch_compat.leaves((args, kwargs)))
        try:
            return self._run(node, args, kwargs, given, contextlib.nullcontext())
        finally:
            self._usable, self._met_numbers, self._has_literal, self._is_differentiated = outer

    def _run(
        self,
        node: Node,
        args: Any,
        kwargs: dict[str, Any],
        given: list[float],
        listening: contextlib.AbstractContextManager[Any],
    ) -> Any:
        is_pass = node.op.namespace == "autograd"
        self._usable = {one for one in self._numbers if type(one) is float} if is_pass else given
        self._met_numbers, self._has_literal = set(), False
        self._is_differentiated = node.grad_enabled or is_pass
        if given:
            plain = (
                one for one in torch_compat.leaves((args, kwargs)) if type(one) in (int, float)
            )
            if sum(one in given for one in plain) > len(given):
                raise DeclinedError("a changing number can't be told from a constant")
        with listening:
            result = node.op.resolve()(*args, **kwargs)
        results = torch_compat.leaves(result) if given and node.grad_enabled else ()
        has_history = any(getattr(one, "requires_grad", False) for one in results)
        if set(given) - self._met_numbers or (has_history and hazards.hides_numbers(node, given)):
            raise DeclinedError(f"{node.op.name} computes with a changing number")
        if node.op == TO_LIST or (self._has_literal and hazards.may_read_values(node)):
            raise DeclinedError(f"{node.op.name} reads a tensor's values")
        return result

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, traits = kwargs or {}, torch_compat.traits_of(op)
        # Under inference mode, these arrive whole.
        if traits.is_composite and not (traits.has_cuda_kernel and self._is_on_gpu(args)):
            with torch_compat.dispatching_to(self):
                return torch_compat.composite_of(op)(*args, **kwargs)
        native = torch_compat.native_of(op)
        if traits.changes_metadata and torch_compat.op_family(op) not in _RELABELLING:
            # cuDNN's recurrent layers view all their weights as one tensor.
            if self._gpu and op is torch.ops.aten.set_.source_Storage and not args[0].numel():
                return native(*args, **kwargs)
            raise DeclinedError(f"it holds {op.name()}")
        hazards.check_call(op, args, self._is_differentiated)
        call = self._described(Call(native, args, kwargs, op, is_random=traits.is_random))
        result = native(*args, **kwargs)
        if type(result) is bool:
            test = torch_compat.TensorBase.item if op is torch_compat.READ_SCALAR else native
            call.function, call.op, call.needs_host = _answer_check(test, result), None, True
            self.calls.append(call)
            return result
        is_sized_by_data = traits.depends_on_data and not torch_compat.is_integer_index(op, args)
        has_shapes = isinstance(result, Tensor | tuple) and not traits.written
        if is_sized_by_data and (self._gpu or not has_shapes):
            raise DeclinedError(f"{op.name()} depends on the values in a tensor")
        written: list[View] = []
        for position, name in () if traits.changes_metadata else traits.written:
            before = call.args[position] if position < len(args) else call.kwargs.get(name)
            after = args[position] if position < len(args) else kwargs.get(name)
            if self._operand(after, written) != before:
                raise DeclinedError(f"{op.name()} resizes a tensor")
        if "batch_norm" in op.name():  # Its schema doesn't name the running statistics.
            written = call.operands
        call.written = [view.buffer for view in written]
        self._add_results(call, result, ())
        is_view = not (call.results or traits.written or traits.is_random or result is None)
        if not (is_view or traits.changes_metadata):
            bindings.bind(call, args, kwargs, result)
            if is_sized_by_data:
                call.function, call.is_pure = _shape_check(call.function, _shapes(result)), False
                call.with_out = None
            self.calls.append(call)
        return result

    def note(self, call: Call, result: Any = None) -> None:
        """For a call that no dispatcher sees."""
        self.calls.append(self._described(call))
        self._add_results(call, result, ())

    def add_constant(self, tensor: Tensor) -> None:
        self._constants[self.add_buffer(tensor)] = tensor

    def finish(self, outputs: Sequence[Tensor]) -> Schedule:
        views = list(map(self.view_of, outputs))
        return Schedule(self.buffers, self.calls, views, self._constants)

    def view_of(self, tensor: Tensor) -> View:
        buffer, start = self._known.get(self._storage_of(tensor)) or self._add_literal(tensor)
        offset, rest = divmod(_start_of(tensor) - start, tensor.itemsize)
        if rest or (tensor.is_cpu and tensor.dtype is not self.buffers[buffer].whole.dtype):
            raise DeclinedError("it views a tensor as another type")
        return View(buffer, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def _is_on_gpu(self, args: tuple[Any, ...]) -> bool:
        return any(isinstance(one, Tensor) and one.device == self._gpu for one in args)

    def _described(self, call: Call) -> Call:
        call.args = self._operand(call.args, call.operands)
        call.kwargs = {name: self._operand(one, call.operands) for name, one in call.kwargs.items()}
        if self._usable:
            call.needs_host |= _holds_number((*call.args, *call.kwargs.values()))
        return call

    def _operand(self, value: Any, views: list[View]) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            views.append(self.view_of(value))
            return views[-1]
        if kind is list or kind is tuple:
            return kind([self._operand(item, views) for item in value])
        if (kind is float or kind is int) and value in self._usable:
            self._met_numbers.add(value)
            if type(number := self._numbers[value]) is Factor:
                views.append(number.view)
            return number
        return value

    def _add_results(self, call: Call, result: Any, path: tuple[int, ...]) -> None:
        if isinstance(result, Tensor):
            if self._storage_of(result) not in self._known:
                call.results.append((self.add_buffer(result), path))
                if self._gpu is None:
                    hazards.check_copies(self.buffers[-1].size)
        elif isinstance(result, tuple | list):
            for position, item in enumerate(result):
                self._add_results(call, item, (*path, position))
        elif result is not None and not hazards.is_attention(call.op):  # That returns sizes.
            raise DeclinedError(f"{call.op.name()} reads a tensor's values")

    def add_buffer(self, tensor: Tensor) -> int:
        index, storage = len(self.buffers), self._storage_of(tensor)
        self._known[storage] = index, _start_of(tensor)
        whole = View(index, 0, tuple(tensor.shape), tensor.stride(), tensor.dtype)
        self.buffers.append(Buffer(whole, tensor.untyped_storage().nbytes(), tensor.device))
        return index

    def _add_literal(self, tensor: Tensor) -> tuple[int, int]:
        """For a tensor that no op has made, such as `torch.tensor([1, 2])`."""
        if not tensor.is_contiguous() or tensor.untyped_storage().nbytes() != tensor.nbytes:
            raise DeclinedError("an op uses a tensor from elsewhere")
        self._has_literal, buffer = True, self.add_buffer(tensor)
        self.calls.append(Call(torch.clone, (tensor.clone(),), {}, _CLONE, [(buffer, ())], True))
        return buffer, 0

    def _storage_of(self, tensor: Tensor) -> weakref.ref[torch.UntypedStorage]:
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
        if (
            not is_plain
            or tensor.is_conj()
            or tensor.is_neg()
            or torch_compat.is_zero_tensor(tensor)
        ):
            raise DeclinedError("it holds a tensor that is more than its memory")
        if not tensor.is_cpu and tensor.device != self._gpu:
            raise DeclinedError("it uses another device")
        return weakref.ref(tensor.untyped_storage())


def _name_of_factor(node: Node, args: Any, kwargs: dict[str, Any]) -> str | None:
    """The keyword by which it reads a tensor as a number, unless autograd keeps that number."""
    name = _FACTORS.get(numbers.family(node.op))
    factor = kwargs.get(name) if name else None
    if not isinstance(factor, Tensor) or factor.dim() or not factor.is_floating_point():
        return None
    operands = torch_compat.leaves((args, kwargs)) if node.grad_enabled else [factor]
    return None if any(getattr(one, "requires_grad", False) for one in operands) else name


def _answer_check(function: Callable[..., bool], recorded: bool) -> Callable[..., None]:
    def check(*args: Any, **kwargs: Any) -> None:
        if function(*args, **kwargs) is not recorded:
            raise ChangedAnswerError

    return check


def _shape_check(function: Callable[..., Any], recorded: Any) -> Callable[..., Any]:
    def check(*args: Any, **kwargs: Any) -> Any:
        if _shapes(result := function(*args, **kwargs)) != recorded:
            raise ChangedAnswerError
        return result

    return check


def _shapes(result: Tensor | tuple[Tensor, ...]) -> Any:
    tensors = [result] if isinstance(result, Tensor) else result
    return [(tensor.shape, tensor.stride()) for tensor in tensors]


def _start_of(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _holds_number(value: Any) -> bool:
    kind = type(value)
    return any(map(_holds_number, value)) if kind in (list, tuple) else kind in (Number, Factor)
