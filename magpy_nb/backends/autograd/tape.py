"""A graph as the ATen calls that it makes, on fake tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.autograd.plan import Call, Value
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.ir.graph import PART, Node, Op, Ref
from magpy_nb.ir.specs import TensorSpec

_LITERAL = Op("torch", "tensor")


class Tape:
    """A dispatch mode. An op that works in place gives its result a new number."""

    supports_higher_order_operators = False

    def __init__(self, find: Callable[[Tensor], int] | None = None) -> None:
        self.calls: list[Call] = []
        self.tensors: list[Tensor] = []
        self._numbers: dict[int, int] = {}
        # Gives the number of a tensor that was made out of its sight.
        self._find = find

    def add(self, tensor: Tensor) -> int:
        self._numbers[id(tensor)] = len(self.tensors)
        return self.reserve(tensor)

    def reserve(self, tensor: Tensor) -> int:
        """A number for a tensor like this one."""
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def number(self, tensor: Tensor) -> int:
        if id(tensor) in self._numbers:
            return self._numbers[id(tensor)]
        if self._find is None:
            raise DeclinedError("an op uses a tensor that no other has made")
        return self._find(tensor)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op.namespace == "prim":  # a question about metadata
            return result
        if op.namespace != "aten":
            raise DeclinedError(f"{op} is no ATen op")
        name = Op("aten", op.__name__)
        if op is torch.ops.aten.lift_fresh.default:
            name, kwargs = _LITERAL, {"dtype": result.dtype, "device": result.device}
            args = (torch_compat.literal_values(args[0]),)
        args, kwargs = torch_compat.map_leaves(self._refer, (args, kwargs))
        parts = parts_of(result)
        results = tuple(self.add(part) if isinstance(part, Tensor) else None for part in parts)
        is_several, mode = isinstance(result, tuple | list), torch.is_grad_enabled()
        is_view = op.is_view and name != _LITERAL
        self.calls.append(Call(name, args, kwargs, results, is_several, mode, is_view))
        return result

    def _refer(self, argument: Any) -> Any:
        return Ref(self.number(argument)) if isinstance(argument, Tensor) else argument


def watching_saves(note: Callable[[Tensor], object]) -> AbstractContextManager[None]:
    def pack(tensor: Tensor) -> Tensor:
        note(tensor)
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)


def parts_of(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]


def without_unused_views(calls: Sequence[Call], outputs: Iterable[int]) -> list[Call]:
    """Autograd takes many for its own use."""
    used, kept = set(outputs), []
    for call in reversed(calls):
        if not call.is_view or not used.isdisjoint(call.values):
            used.update(call.operands)
            kept.append(call)
    return kept[::-1]


def as_nodes(
    calls: Iterable[Call], inputs: Sequence[int], outputs: Iterable[int]
) -> tuple[tuple[Node, ...], tuple[Ref, ...]]:
    refs = {value: Ref(index) for index, value in enumerate(inputs)}
    nodes: list[Node] = []

    def add(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ref:
        nodes.append(Node(op, args, kwargs, grad_enabled=False))
        return Ref(len(inputs) + len(nodes) - 1)

    for call in calls:
        whole = add(call.op, *call.arguments(refs.__getitem__))
        for position, value in enumerate(call.results):
            if value is not None:
                refs[value] = add(PART, (whole, position), {}) if call.returns_several else whole
    return tuple(nodes), tuple(refs[value] for value in outputs)


class Dataflow:
    """Calls, run again so that a tensor's history is no more than the calls that lead to it."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.calls: list[Call] = []
        self.tensors: list[Tensor] = []
        self.values: list[Value] = []
        self.makers: dict[int, Call] = {}
        self._inputs = len(inputs)
        self._owners: dict[int, int] = {}
        # By the number on the tape that is being run.
        self._numbers = {index: self._add(tensor) for index, tensor in enumerate(inputs)}
        self._overwritten: set[int] = set()
        self._saved_storages: set[int] = set()

    def number(self, on_tape: int) -> int:
        number = self._numbers[on_tape]
        if self.values[number].owner in self._overwritten:
            raise DeclinedError("autograd records a write that is then read through another view")
        return number

    def run(self, taped: Call) -> None:
        call, target = taped.renumbered(self.number), None
        written = call.targets
        if written and self._must_not_write(call):
            call, target = _out_of_place(call), call.args[0]
        storages = (torch_compat.storage_id(self.tensors[value]) for value in written)
        if not call.is_view and not self._saved_storages.isdisjoint(storages):
            raise DeclinedError("it writes to a tensor that autograd has saved")
        args, kwargs = call.arguments(self.tensors.__getitem__)
        with torch.set_grad_enabled(call.grad_enabled), watching_saves(self._note_saved):
            parts = parts_of(call.op.resolve()(*args, **kwargs))
        if target is not None:
            self._stand_in_for(target.index, parts[0], call)
            if not call.is_view and _alone_saves_result(taped.op, args, kwargs, parts[0]):
                call = replace(call, in_place=taped.op)
        known = {id(self.tensors[value]): value for value in call.operands}
        results: list[int | None] = []
        for on_tape, part in zip(taped.results, parts, strict=True):
            is_new = on_tape is not None and id(part) not in known
            results.append(self._add(_without_false_flag(part)) if is_new else None)
            if on_tape is not None:
                self._numbers[on_tape] = len(self.values) - 1 if is_new else known[id(part)]
        self.calls.append(replace(call, results=tuple(results)))
        self.makers |= dict.fromkeys(self.calls[-1].values, self.calls[-1])

    def _note_saved(self, tensor: Tensor) -> None:
        self._saved_storages.add(torch_compat.storage_id(tensor))

    def _must_not_write(self, call: Call) -> bool:
        """Whether it changes a tensor's history or shape. Other writes may stay as they are."""
        op: Any = call.op.resolve()
        is_tracked = any(self.tensors[value].requires_grad for value in call.operands)
        return (is_tracked and call.grad_enabled) or torch.Tag.inplace_view in op.tags

    def _stand_in_for(self, target: int, result: Tensor, call: Call) -> None:
        before = self.values[target]
        is_alike = (result.shape, result.dtype) == (before.spec.shape, before.spec.dtype)
        if before.owner < self._inputs or not (call.is_view or is_alike):
            raise DeclinedError(f"autograd records {call.op.name}, done in place")
        if not call.is_view:
            self._overwritten.add(before.owner)

    def _add(self, tensor: Tensor) -> int:
        spec = TensorSpec.of(tensor)
        if spec.is_conj or spec.is_neg:
            raise DeclinedError("autograd records a lazily conjugated or negated tensor")
        owner = self._owners.setdefault(torch_compat.storage_id(tensor), len(self.values))
        self.tensors.append(tensor)
        offset = tensor.storage_offset() - self.tensors[owner].storage_offset()
        if spec.dtype != self.tensors[owner].dtype:
            raise DeclinedError("it views a tensor as another type")
        self.values.append(Value(spec, owner, cast(int, offset)))
        return len(self.values) - 1


def _out_of_place(call: Call) -> Call:
    family, _, overload = call.op.name.partition(".")
    name = f"{family.removesuffix('_')}.{overload}"
    packet = getattr(torch.ops.aten, family.removesuffix("_"), None)
    if not family.endswith("_") or type(call.args[0]) is not Ref or not hasattr(packet, overload):
        raise DeclinedError(f"autograd records {family}, which writes to its argument")
    is_view = operator.attrgetter(name)(torch.ops.aten).is_view
    return replace(call, op=Op("aten", name), is_view=is_view)


def _alone_saves_result(op: Op, args: Sequence[Any], kwargs: dict[str, Any], copy: Tensor) -> bool:
    """Whether an op that works in place does, and the op that made `copy` out of place doesn't."""

    def saves_result(tensor: Tensor) -> bool:
        return "_saved_result" in torch_compat.saved_fields(type(tensor.grad_fn).__name__)

    if copy.grad_fn is None or saves_result(copy):
        return False
    with torch.enable_grad():
        return saves_result(op.resolve()(args[0].clone(), *args[1:], **kwargs))


def _without_false_flag(tensor: Tensor) -> Tensor:
    """A view that is taken under `no_grad` claims to require grad, but leads nowhere."""
    return tensor.detach() if tensor.requires_grad and tensor.grad_fn is None else tensor
