"""Instructions on attributes and items, operators, and those that build values."""

from __future__ import annotations

import types
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.code.bytecode.dialect import callee_slots
from magpy_nb.capture.code.bytecode.listing import Instruction
from magpy_nb.capture.models.python import mappings, objects, sequences, values
from magpy_nb.capture.objects import attributes, calls, iteration, operators
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.frames import Frame
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, NULL, Plain, Run, Shadow, Tensor, new_object
from magpy_nb.capture.tensors import dispatch
from magpy_nb.capture.tracer.instructions.table import handles
from magpy_nb.capture.values import classes
from magpy_nb.capture.values.identity import identical
from magpy_nb.capture.values.operator_table import COMPARISONS
from magpy_nb.capture.values.stores import entries_of, items_of, new_dict, new_sequence, new_set
from magpy_nb.ir.graph import Op
from magpy_nb.ir.reasons import Reason

_UNARY = {"UNARY_NEGATIVE": "neg", "UNARY_POSITIVE": "pos", "UNARY_INVERT": "invert"}
_CONVERSIONS = (None, str, repr, ascii)
_ANNOTATE = Plain(_C.class_entry(types.FunctionType, "__annotate__"))


# Attributes and items.


@handles("LOAD_ATTR")
def _load_attr(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    owner, name = frame.stack.pop(), instruction.arg
    found = attributes.get_at_once(r, owner, name, True)
    frame.stack.append(found or (yield from attributes.get(r, owner, name, True)))


@handles("LOAD_METHOD")
def _load_method(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    owner, name = frame.stack.pop(), instruction.arg
    method = attributes.get_at_once(r, owner, name, True)
    method = method or (yield from attributes.get(r, owner, name, is_last_call=True))
    frame.stack += callee_slots(method, NULL)


@handles("LOAD_SUPER_ATTR")
def _load_super_attr(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    name, is_method, _ = instruction.arg
    maker, start, owner = frame.pop(3)
    if not classes.is_native(r, maker, super):
        raise unmodelled("a replaced super()")
    found = yield from attributes.get(r, objects.new_super(r, start, owner), name)
    frame.stack += callee_slots(found, NULL) if is_method else [found]


@handles("STORE_ATTR")
def _store_attr(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    value, owner = frame.pop(2)
    yield from attributes.put(r, owner, instruction.arg, value)


@handles("DELETE_ATTR")
def _delete_attr(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    yield from attributes.put(r, frame.stack.pop(), instruction.arg, None)


def _pop_key(r: Recorder, frame: Frame, instruction: Instruction) -> Shadow:
    is_slice = instruction.name.endswith("SLICE")
    return sequences.new_slice(r, *frame.pop(2)) if is_slice else frame.stack.pop()


@handles("BINARY_SUBSCR", "BINARY_SLICE")
def _get_item(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    key = _pop_key(r, frame, instruction)
    frame.stack.append((yield from operators.get_item(r, frame.stack.pop(), key, True)))


@handles("STORE_SUBSCR", "STORE_SLICE")
def _set_item(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    key = _pop_key(r, frame, instruction)
    value, container = frame.pop(2)
    yield from operators.set_item(r, container, key, value)


@handles("DELETE_SUBSCR")
def _delete_item(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    container, key = frame.pop(2)
    yield from calls.call_special(r, container, "__delitem__", [key])


# Operators.


@handles("BINARY_OP", "COMPARE_OP")
def _binary(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    left, right = frame.pop(2)
    frame.stack.append((yield from operators.binary(r, instruction.arg, left, right, True)))


@handles("COMPARE_TO_BOOL")
def _compare_to_bool(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    """Only generators keep this instruction. The comparison's own result is never on the stack."""
    left, right = frame.pop(2)
    result: Shadow
    if dispatch.are_operands(r, left, right):
        op = COMPARISONS[instruction.arg]
        tensor, name = (left, op.method) if isinstance(left, Tensor) else (right, op.reflected)
        method = classes.special(r, tensor, name)
        if not isinstance(method, Plain):
            raise unmodelled(f"a replaced Tensor.{name}")
        r.pin(method)
        result = dispatch.run_unseen(r, Op("operator", op.function.__name__), left, right)
    else:
        result = yield from operators.binary(r, instruction.arg, left, right, False)
    frame.stack.append(objects.boolean((yield from operators.truth(r, result))))


@handles(*_UNARY)
def _unary(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    name = _UNARY[instruction.name]
    frame.stack.append((yield from operators.unary(r, name, frame.stack.pop(), True)))


@handles("TO_BOOL", "UNARY_NOT")
def _truth(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    is_true = yield from operators.truth(r, frame.stack.pop())
    frame.stack.append(objects.boolean(is_true == (instruction.name == "TO_BOOL")))


@handles("IS_OP")
def _is(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    left, right = frame.pop(2)
    frame.stack.append(objects.boolean(identical(r, left, right) != instruction.arg))


@handles("CONTAINS_OP")
def _contains(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    item, container = frame.pop(2)
    is_there = yield from operators.contains(r, container, item)
    frame.stack.append(objects.boolean(is_there != instruction.arg))


# Building values.


@handles("BUILD_TUPLE", "BUILD_LIST")
def _build_sequence(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    base = tuple if instruction.name == "BUILD_TUPLE" else list
    frame.stack.append(new_sequence(base, frame.pop(instruction.arg)))


@handles("BUILD_SET")
def _build_set(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(new_set(r, frame.pop(instruction.arg)))


@handles("BUILD_MAP")
def _build_map(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    flat = frame.pop(2 * instruction.arg)
    frame.stack.append(new_dict(r, zip(flat[::2], flat[1::2], strict=True)))


@handles("BUILD_CONST_KEY_MAP")
def _build_keyed_map(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    keys = items_of(r, frame.stack.pop()).all(r)
    frame.stack.append(new_dict(r, zip(keys, frame.pop(instruction.arg), strict=True)))


@handles("BUILD_SLICE")
def _build_slice(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(sequences.new_slice(r, *frame.pop(instruction.arg)))


@handles("BUILD_STRING")
def _build_string(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    parts = new_sequence(tuple, frame.pop(instruction.arg))
    frame.stack.append((yield from values.join(r, values.EMPTY, parts)))


@handles("CONVERT_VALUE")
def _convert_value(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    conversion = Plain(_CONVERSIONS[instruction.arg])
    frame.stack.append((yield from calls.call(r, conversion, [frame.stack.pop()])))


@handles("FORMAT_VALUE")
def _format_value(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    spec = frame.stack.pop() if instruction.arg & 4 else values.EMPTY
    value, conversion = frame.stack.pop(), _CONVERSIONS[instruction.arg & 3]
    if conversion is not None:
        value = yield from calls.call(r, Plain(conversion), [value])
    frame.stack.append((yield from values.to_format(r, value, spec)))


@handles("LIST_TO_TUPLE")
def _list_to_tuple(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(new_sequence(tuple, items_of(r, frame.stack.pop()).all(r)))


def _fills(name: str, method: Any) -> None:
    @handles(name)
    def _fill(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
        arguments = frame.pop(2 if name == "MAP_ADD" else 1)
        yield from calls.call(r, Plain(method), [frame.stack[-instruction.arg], *arguments])


_fills("LIST_APPEND", list.append)
_fills("LIST_EXTEND", list.extend)
_fills("SET_ADD", set.add)
_fills("SET_UPDATE", set.update)
_fills("MAP_ADD", dict.__setitem__)


@handles("DICT_UPDATE", "DICT_MERGE")
def _merge(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    pairs = yield from mappings.pairs_of(r, frame.stack.pop(), mappings_only=True)
    entries = entries_of(r, frame.stack[-instruction.arg])
    for key, value in pairs:
        if instruction.name == "DICT_MERGE" and entries.get(r, key) is not None:
            raise Cut(Reason.RAISES, "a repeated keyword")
        entries.set(r, key, value)


@handles("UNPACK_SEQUENCE")
def _unpack(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    items = yield from iteration.unpack(r, frame.stack.pop())
    if len(items) != instruction.arg:
        raise Cut(Reason.RAISES, "unpacking")
    frame.stack += items[::-1]


@handles("UNPACK_EX")
def _unpack_starred(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    items = yield from iteration.unpack(r, frame.stack.pop())
    first, end = instruction.arg & 255, len(items) - (instruction.arg >> 8)
    if end < first:
        raise Cut(Reason.RAISES, "unpacking")
    frame.stack += [*items[:first], new_sequence(list, items[first:end]), *items[end:]][::-1]


@handles("MAKE_FUNCTION")
def _make_function(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    code = frame.stack.pop()
    made = new_object(types.FunctionType, __code__=code, __globals__=frame.globals)
    names = "__closure__", "__annotate__", "<annotations>", "__kwdefaults__", "__defaults__"
    for flag, name in zip((8, 16, 4, 2, 1), names, strict=True):
        made.fields[name] = frame.stack.pop() if instruction.arg & flag else NONE
    if instruction.arg & 16:  # Annotations that are evaluated only when someone asks.
        r.put(r.effects.written_fields, (made, "__annotate__"), _ANNOTATE)
    made.fields["__name__"] = Plain(code.real.co_name)
    frame.stack.append(made)
