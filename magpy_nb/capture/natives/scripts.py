"""TorchScript functions and methods. Their code is followed node by node, on constant numbers.

A value here is a tensor's shadow, a constant, a list or tuple of values, or a `_Module`. Code that
has an effect, draws random numbers or records a history is left to TorchScript.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.natives import unseen
from magpy_nb.capture.natives.folding import attempt
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import WAIT, Obj, Plain, Run, Shadow, Tensor, is_plain
from magpy_nb.capture.tensors import dispatch, tensor_values
from magpy_nb.capture.values.stores import MAX_ITEMS, items_of, new_sequence
from magpy_nb.ir.graph import Op
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.ir.steps import Kind, Step, TensorStep
from magpy_nb.torch_compat import storage_id

CALLABLES = (torch_compat.ScriptFunction, torch_compat.ScriptMethod)
_NUMBERS = {"IntType": int, "FloatType": float, "BoolType": bool, "StringType": str}
_SIZES = {"aten::size": "size", "aten::dim": "dim", "aten::numel": "numel", "aten::len": "__len__"}
_FIELDS = ("prim::dtype", "prim::device")
_ON_NUMBERS = ("prim::min", "prim::max")
# The nodes that only move values about. Each gives its outputs.
_MOVES: dict[str, Any] = {
    "prim::ListConstruct": lambda *items: [list(items)],
    "prim::TupleConstruct": lambda *items: [items],
    "prim::ListUnpack": list,
    "prim::TupleUnpack": list,
    "prim::TupleIndex": lambda items, at: [items[at]],
    "prim::unchecked_cast": lambda value: [value],
    "prim::Uninitialized": lambda: [None],
    "aten::__is__": lambda left, right: [left is None and right is None],
    "aten::__isnot__": lambda left, right: [left is not None or right is not None],
}
_ON_LISTS: dict[str, Any] = {
    "aten::append": list.append,
    "aten::len": len,
    "aten::__getitem__": list.__getitem__,
}
_texts: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Module:
    path: tuple[str, ...]


def call(
    r: Recorder, script: Obj, args: Sequence[Shadow], kwargs: Mapping[str, Shadow], tail: bool
) -> Run[Shadow]:
    if not tail or torch_compat.is_any_autocast_enabled():
        raise _left_to_torchscript("this call")
    r.guard(_C.is_equal, Step(Kind.HOST, _text_of, (script.step,)), _text_of(script.real))
    follower = _Follower(r, script)
    parameters = script.real.schema.arguments
    inputs: list[Any] = [_Module(())] if script.base is torch_compat.ScriptMethod else []
    inputs += _bind(r, parameters[len(inputs) :], args, kwargs)
    (result,) = yield from follower.block(script.real.inlined_graph, inputs)
    shadow = follower.tied(result, (yield WAIT))
    unseen.forget(follower.made.values())
    return shadow


class _Follower:
    def __init__(self, r: Recorder, script: Obj) -> None:
        self.r = r
        self.script = script
        self.made: dict[Step, Tensor] = {}
        self.returned: dict[int, Step] = {}  # for each storage among the results, its owner
        self.values: dict[int, Any] = {}
        self.outside: set[int] = set()  # the storages that were there before the call

    def block(self, block: Any, inputs: Sequence[Any]) -> Run[list[Any]]:
        self._assign(block.inputs(), inputs)
        for node in block.nodes():
            arguments = [self.values[value.unique()] for value in node.inputs()]
            self._assign(node.outputs(), (yield from self._node(node, arguments)))
        return [self.values[value.unique()] for value in block.outputs()]

    def tied(self, value: Any, real: Any) -> Shadow:
        """TorchScript's optimiser may change what a result is an alias of, or its strides."""
        if type(value) in (list, tuple) and type(real) is type(value) and len(real) == len(value):
            return new_sequence(type(real), map(self.tied, value, real))
        if not isinstance(value, Tensor):
            if is_plain(real) and _C.is_equal(real, value):
                return Plain(real)
        elif value.tensor is real:
            return value
        elif value.is_new and value.node in self.made and self._is_alike(value, real):
            unseen.tie(value, real)
            if self._is_own(value) and isinstance(owner := value.node.owner, TensorStep):
                owner.version = 0 if real.is_inference() else torch_compat.version(real)
            return value
        raise _left_to_torchscript("this result")

    def _is_alike(self, value: Tensor, real: Any) -> bool:
        if type(real) is not torch.Tensor or TensorSpec.of(real) != TensorSpec.of(value.tensor):
            return False
        storage, owner = storage_id(real), value.node.owner
        if not self._is_own(value):
            return storage == storage_id(value.tensor)
        return storage not in self.outside and self.returned.setdefault(storage, owner) is owner

    def _assign(self, names: Iterator[Any], values: Sequence[Any]) -> None:
        keys = [name.unique() for name in names]
        if len(keys) != len(values):
            raise _left_to_torchscript("this unpacking")
        self.values.update(zip(keys, values, strict=True))
        for tensor in _tensors_in(values):
            real = tensor_values.guarded(self.r, tensor)
            if self.r.grad_mode and real.requires_grad:
                raise _left_to_torchscript("a history")
            if not self._is_own(tensor):
                self.outside.add(storage_id(real))

    def _is_own(self, tensor: Tensor) -> bool:
        return tensor.node.owner in self.made

    def _node(self, node: Any, arguments: list[Any]) -> Run[list[Any]]:
        kind = node.kind()
        if kind == "prim::Constant":
            is_callee = node.output().type().kind() == "FunctionType"
            value = None if is_callee else node.output().toIValue()
            if not _is_constant(value):
                raise _left_to_torchscript("this constant")
            return [value]
        if kind == "prim::If":
            return (yield from self.block(list(node.blocks())[not arguments[0]], []))
        if kind == "prim::Loop":
            return (yield from self._loop(next(node.blocks()), *arguments))
        if kind == "prim::GetAttr":
            return [self._attribute((*arguments[0].path, node.s("name")), node.output().type())]
        if kind in _MOVES and (not kind.startswith("aten") or None in arguments):
            return list(attempt(_MOVES[kind], (), *arguments))
        if kind in _ON_LISTS and type(arguments[0]) is list:
            answer = attempt(_ON_LISTS[kind], (), *arguments)
            return [arguments[0] if kind == "aten::append" else answer]
        is_operator = kind.startswith("aten::") or kind in _FIELDS or kind in _ON_NUMBERS
        if not is_operator or not torch_compat.parse_schema:
            raise _left_to_torchscript(kind)
        return (yield from self._operate(kind, torch_compat.parse_schema(node.schema()), arguments))

    def _loop(self, body: Any, most: int, goes_on: bool, *carried: Any) -> Run[list[Any]]:
        values, turn = list(carried), 0
        while goes_on and turn < most:
            if turn > MAX_ITEMS:
                raise _left_to_torchscript("a long loop")
            goes_on, *values = yield from self.block(body, [turn, *values])
            turn += 1
        return values

    def _attribute(self, path: tuple[str, ...], kind: Any) -> Any:
        if kind.kind() == "ClassType":
            return _Module(path)
        real = _attribute_of(self.script.real, path)
        if type(real) is list:  # The module would keep a change to it.
            raise _left_to_torchscript("a list in a module")
        return _admit(self.r, self.r.read(real, _attribute_of, self.script.step, path), kind)

    def _operate(self, kind: str, schema: Any, arguments: list[Any]) -> Run[list[Any]]:
        r, (namespace, name) = self.r, kind.split("::")
        overload = f"{name}.{schema.overload_name or 'default'}"
        native = getattr(getattr(getattr(torch.ops, namespace), name), overload.split(".")[1])
        named = dict(zip((one.name for one in schema.arguments), arguments, strict=False))
        for parameter, value in zip(schema.arguments, arguments, strict=False):
            if parameter.is_write and not (isinstance(value, Tensor) and self._is_own(value)):
                raise _left_to_torchscript(f"{name}(), which writes,")
        is_random = torch.Tag.nondeterministic_seeded in native.tags or "rand" in name
        # Norms write their running statistics, though their schemas don't say so.
        is_updating = named.get("running_mean") is not None and named.get("use_input_stats", True)
        has_effect = named.get("training", is_updating) or (is_random and named.get("train", True))
        if has_effect or not schema.returns:
            raise _left_to_torchscript(f"{name}()")
        operands = list(_tensors_in(arguments))
        if operands and kind in _SIZES:
            op, given = Op("method", _SIZES[kind]), list(map(_shadow, arguments))
            answer = r.pin((yield from dispatch.call(r, op, given, {}, False)))
            answer = list(answer) if type(answer) is torch.Size else answer
        elif not any("Tensor" in str(returned.type) for returned in schema.returns):
            if operands and kind not in _FIELDS:
                raise _left_to_torchscript(f"{name}() of a tensor")
            reals = [one.tensor if isinstance(one, Tensor) else one for one in arguments]
            answer = attempt(native, (), *reals)
        else:
            keywords = [one.name for one in schema.arguments if one.kwarg_only]
            positional = list(map(_shadow, arguments[: len(arguments) - len(keywords)]))
            options = {keyword: _shadow(named[keyword]) for keyword in keywords}
            known = len(r.results)
            answer = _value(r, unseen.run(r, Op("aten", overload), positional, options))
            if name == "squeeze":  # Its rank depends on sizes.
                yield from dispatch.get_field(r, answer, "ndim", False)
            self.made |= {result.node: result for result in r.results[known:]}
        return list(answer) if len(schema.returns) > 1 else [answer]


def _left_to_torchscript(what: str) -> Cut:
    return Cut(Reason.TENSOR_OP, f"TorchScript with {what}")


def _text_of(script: Any) -> str:
    if script not in _texts:
        _texts[script] = sys.intern(f"{script.schema}\n{script.inlined_graph}")
    return _texts[script]


def _attribute_of(method: Any, path: tuple[str, ...]) -> Any:
    value = method.owner
    for name in path:
        value = value.getattr(name)
    return value


def _bind(
    r: Recorder, parameters: list[Any], args: Sequence[Shadow], kwargs: Mapping[str, Shadow]
) -> list[Any]:
    """If the arguments don't fit, the real call raises."""
    given = dict(zip((one.name for one in parameters), args, strict=False)) | dict(kwargs)
    values = []
    for parameter in parameters:
        if parameter.name in given:
            values.append(_admit(r, given[parameter.name], parameter.type))
        elif parameter.has_default_value() and _is_constant(parameter.default_value):
            values.append(parameter.default_value)
        else:
            raise _left_to_torchscript("these arguments")
    return values


def _admit(r: Recorder, value: Shadow, wanted: Any) -> Any:
    kind, name = r.kind(value), wanted.kind()
    if name in ("OptionalType", "NoneType"):
        return None if kind is type(None) else _admit(r, value, wanted.containedTypes()[0])
    if name == "TensorType" and isinstance(value, Tensor):
        return value
    if isinstance(value, Plain) and _NUMBERS.get(name) in (kind, float if kind is int else kind):
        return _NUMBERS[name](r.pin(value))
    if name in ("ListType", "TupleType") and issubclass(kind, list | tuple):
        items = items_of(r, value).all(r) if isinstance(value, Obj) else map(Plain, r.pin(value))
        if name == "ListType":
            return [_admit(r, item, wanted.getElementType()) for item in items]
        pairs = zip(items, wanted.elements(), strict=False)
        return tuple(_admit(r, item, element) for item, element in pairs)
    raise _left_to_torchscript(f"an argument of type {wanted}")


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) in (list, tuple) else is_plain(value)


def _tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from _tensors_in(value)


def _shadow(value: Any) -> Shadow:
    if type(value) in (list, tuple):
        return new_sequence(type(value), map(_shadow, value))
    return value if isinstance(value, Tensor) else Plain(value)


def _value(r: Recorder, shadow: Shadow) -> Any:
    if isinstance(shadow, Tensor) or not isinstance(shadow, Obj):
        return shadow if isinstance(shadow, Tensor) else shadow.real
    return [_value(r, item) for item in items_of(r, shadow).all(r)]
