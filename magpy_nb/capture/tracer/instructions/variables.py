"""Instructions on the stack, on variables, and imports."""

from __future__ import annotations

import builtins
import sys
import types
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.code.bytecode.dialect import callee_slots
from magpy_nb.capture.code.bytecode.listing import Instruction
from magpy_nb.capture.models.python.sequences import new_slice
from magpy_nb.capture.objects import attributes
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.frames import Frame
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, NULL, Obj, Plain, Run, Shadow, Unread
from magpy_nb.capture.tracer.instructions.table import handles
from magpy_nb.capture.values import cells, classes, host
from magpy_nb.capture.values.stores import Entries, constant, entries_of, namespace, new_sequence
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step

_CONSTANTS = _C.class_entry(types.CodeType, "co_consts")
_IMPORT = builtins.__import__


# The stack.


@handles("NOP")
def _nothing(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    pass


@handles("POP_TOP")
def _pop_top(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    frame.stack.pop()


@handles("PUSH_NULL")
def _push_null(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(NULL)


@handles("COPY")
def _copy(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(frame.stack[-instruction.arg])


@handles("SWAP")
def _swap(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    stack, other = frame.stack, -instruction.arg
    stack[-1], stack[other] = stack[other], stack[-1]


@handles("LOAD_CONST")
def load_const(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    value = frame.code.real.co_consts[instruction.arg]
    if type(value) is not types.CodeType:
        frame.stack.append(_literal(r, value))
        return
    # Equal code may come from another cell, and a function made from it has to say so.
    constants = Step(Kind.HOST, _C.field, (frame.code.step, _CONSTANTS))
    frame.stack.append(Plain(value, Step(Kind.HOST, _C.item_at, (constants, instruction.arg))))


def _literal(r: Recorder, value: Any) -> Shadow:
    if type(value) is slice:
        return new_slice(r, *(_literal(r, part) for part in (value.start, value.stop, value.step)))
    if type(value) is tuple:
        return new_sequence(tuple, [_literal(r, item) for item in value])
    return constant(r, value)


@handles("LOAD_VALUE")
def _load_value(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(Plain(instruction.arg))


# Variables.


@handles("LOAD_FAST")
def _load_fast(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    value = frame.locals[instruction.arg]
    if type(value) is Unread:
        value = r.resolve(value)
    if value.real is _C.MISSING and is_null(r, value):
        raise Cut(Reason.RAISES, "an unbound local")
    frame.stack.append(value)


@handles("LOAD_FAST_AND_CLEAR")
def _load_and_clear(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(frame.locals[instruction.arg])
    _set_local(r, frame, instruction.arg, NULL)


@handles("STORE_FAST")
def _store_fast(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    old = frame.locals[instruction.arg]
    if isinstance(old, Unread):
        r.drop(old.real, old.step)
    _set_local(r, frame, instruction.arg, frame.stack.pop())


@handles("DELETE_FAST")
def _delete_fast(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    _load_fast(r, frame, instruction)
    frame.stack[-1] = NULL
    _store_fast(r, frame, instruction)


def _set_local(r: Recorder, frame: Frame, slot: int, value: Shadow) -> None:
    r.changes.append((frame.locals.__setitem__, slot, frame.locals[slot]))
    frame.locals[slot] = value


@handles("MAKE_CELL")
def _make_cell(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    _set_local(r, frame, instruction.arg, cells.new_cell(r.resolve(frame.locals[instruction.arg])))


@handles("LOAD_DEREF")
def _load_deref(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    value = cells.load(r, r.resolve(frame.locals[instruction.arg]))
    if value is None:
        raise Cut(Reason.RAISES, "an unbound variable")
    frame.stack.append(value)


@handles("STORE_DEREF")
def _store_deref(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    cells.store(r, r.resolve(frame.locals[instruction.arg]), frame.stack.pop())


@handles("DELETE_DEREF")
def _delete_deref(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    _load_deref(r, frame, instruction)
    frame.stack.pop()
    cells.clear(r, r.resolve(frame.locals[instruction.arg]))


def _scope(r: Recorder, frame: Frame, instruction: Instruction) -> Entries:
    if instruction.name.endswith("GLOBAL"):
        return namespace(r, frame.globals)
    if r.class_of(frame.names).real is not dict:
        raise unmodelled("a namespace that is no dict")
    return namespace(r, frame.names)


def _builtin(r: Recorder, frame: Frame, name: str) -> Shadow | None:
    found = namespace(r, frame.globals).named(r, "__builtins__")
    if type(found) is Obj and found.base is dict and found.content is not None and found.cls:
        return namespace(r, found).named(r, name)
    if isinstance(found, Obj) and r.kind(found) is types.ModuleType:
        found = attributes.attributes_of(r, found)
    return None if found is None else entries_of(r, found).named(r, name)


def _global(r: Recorder, frame: Frame, name: str) -> Shadow:
    value = namespace(r, frame.globals).named(r, name) or _builtin(r, frame, name)
    if value is None:
        raise r.error(NameError)
    return value


@handles("LOAD_GLOBAL")
def _load_global(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    name, pushes_null = instruction.arg
    value = _global(r, frame, name)
    frame.stack += callee_slots(value, NULL) if pushes_null else [value]


@handles("LOAD_NAME")
def _load_name(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    name = instruction.arg
    frame.stack.append(_scope(r, frame, instruction).named(r, name) or _global(r, frame, name))


@handles("STORE_GLOBAL", "STORE_NAME")
def _store_name(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    _scope(r, frame, instruction).set(r, Plain(instruction.arg), frame.stack.pop())


@handles("DELETE_GLOBAL", "DELETE_NAME")
def _delete_name(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    if _scope(r, frame, instruction).remove(r, Plain(instruction.arg)) is None:
        raise r.error(NameError)


@handles("IMPORT_NAME")
def _import_name(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    """Only of a module that is loaded already."""
    level, names = frame.pop(2)
    name, wanted = instruction.arg, [] if names is NONE else host.Operands(r)(names)[0] or []
    if not classes.is_native(r, _builtin(r, frame, "__import__"), _IMPORT):
        raise unmodelled("an import")
    if r.pin(level):
        package = namespace(r, frame.globals).named(r, "__package__") or NONE
        parent = str(r.pin(package)).rsplit(".", level.real - 1)[0]
        name = f"{parent}.{name}" if name else parent
    loaded = namespace(r, r.read(sys.modules, _C.dict_entry, vars(sys), "modules"))
    module = loaded.named(r, name)
    if not isinstance(module, Obj) or r.kind(module) is not types.ModuleType:
        raise unmodelled(f"importing {name}")
    entries = namespace(r, attributes.attributes_of(r, module) or NONE)
    if any(entries.named(r, attribute) is None for attribute in wanted):
        raise unmodelled(f"importing from {name}")
    frame.is_tolerant = True
    frame.stack.append(module if wanted else loaded.named(r, name.partition(".")[0]) or NONE)


@handles("IMPORT_FROM")
def _import_from(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    frame.stack.append((yield from attributes.get(r, frame.stack[-1], instruction.arg)))


def is_null(r: Recorder, value: Shadow) -> bool:
    return value.real is _C.MISSING and r.pin(value) is _C.MISSING
