"""The instructions of `match` statements."""

from __future__ import annotations

import operator

from magpy_nb import _C
from magpy_nb.capture.code.bytecode.listing import Instruction
from magpy_nb.capture.models.python import objects
from magpy_nb.capture.objects import attributes, calls, operators
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.frames import Frame
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import FALSE, NONE, Plain, Run, Shadow, new_object
from magpy_nb.capture.tracer.instructions.table import handles
from magpy_nb.capture.values import classes
from magpy_nb.capture.values.stores import items_of, new_sequence
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step

_FLAGS = _C.class_entry(type, "__flags__")
_SEQUENCE, _MAPPING = 1 << 5, 1 << 6
_MATCHES_ITSELF = 1 << 22  # as in `case int(n)`


def _has_flag(r: Recorder, cls: Shadow, flag: int) -> bool:
    """Read at each replay, since registering a class as a `Sequence` changes its flags."""
    flags = Step(Kind.HOST, _C.field, (r.operand(cls), _FLAGS))
    is_set = bool(_C.field(cls.real, _FLAGS) & flag)
    return r.expect(is_set, operator.truth, Step(Kind.HOST, operator.and_, (flags, flag)))


@handles("MATCH_SEQUENCE", "MATCH_MAPPING")
def _match_kind(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    flag = _SEQUENCE if instruction.name == "MATCH_SEQUENCE" else _MAPPING
    frame.stack.append(objects.boolean(_has_flag(r, r.class_of(frame.stack[-1]), flag)))


@handles("GET_LEN")
def _get_len(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    frame.stack.append((yield from operators.length(r, frame.stack[-1])))


@handles("MATCH_KEYS")
def _match_keys(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    subject, keys = frame.stack[-2], items_of(r, frame.stack[-1]).all(r)
    _refuse_repeats(r, keys)
    getter = (yield from attributes.get(r, subject, "get")) if keys else NONE
    values, absent = [], new_object(object)
    for key in keys:
        values.append((yield from calls.call(r, getter, [key, absent])))
        if values[-1] is absent:
            frame.stack.append(NONE)
            return
    frame.stack.append(new_sequence(tuple, values))


@handles("MATCH_CLASS")
def _match_class(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    subject, cls, keywords = frame.pop(3)
    values = yield from _attributes(r, subject, cls, instruction.arg, items_of(r, keywords).all(r))
    frame.stack.append(NONE if values is None else new_sequence(tuple, values))


def _attributes(
    r: Recorder, subject: Shadow, cls: Shadow, positional: int, names: list[Shadow]
) -> Run[list[Shadow] | None]:
    """What the sub-patterns of a class pattern are matched against. None if it fails."""
    mistake = Cut(Reason.RAISES, "a class pattern")
    if not classes.is_class(r, cls):
        raise mistake
    if (yield from objects.is_instance(r, subject, cls)) is FALSE:
        return None
    values = []
    if positional:
        declared = yield from attributes.get_optional(r, cls, "__match_args__")
        if declared is None and positional == 1 and _has_flag(r, cls, _MATCHES_ITSELF):
            values.append(subject)
        else:
            if declared is None or r.class_of(declared).real is not tuple:
                raise mistake
            leading = items_of(r, declared).all(r)[:positional]
            if len(leading) < positional:
                raise mistake
            names = leading + names
    _refuse_repeats(r, names)
    for name in names:
        if type(name.real) is not str:
            raise mistake
        value = yield from attributes.get_optional(r, subject, name.real)
        if value is None:
            return None
        values.append(value)
    return values


def _refuse_repeats(r: Recorder, keys: list[Shadow]) -> None:
    if not all(isinstance(key, Plain) for key in keys):
        raise unmodelled("a pattern whose key is an object")
    if len({r.pin(key) for key in keys}) < len(keys):
        raise Cut(Reason.RAISES, "a pattern that repeats a key")
