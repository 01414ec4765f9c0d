"""What each instruction does to a frame's shadows. One with no handler ends the trace."""

from __future__ import annotations

import builtins
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

from magpy_nb import _C
from magpy_nb.capture import attributes, calls, cells, classes, host, iteration, operators
from magpy_nb.capture.bytecode.listing import Instruction
from magpy_nb.capture.frames import Frame
from magpy_nb.capture.natives import (
    arrays,
    autograd,
    iterators,
    legacy,
    library,
    mappings,
    modes,
    objects,
    sequences,
    values,
    warning,
)
from magpy_nb.capture.recorder import Recorder
from magpy_nb.capture.shadows import (
    NONE,
    NULL,
    Cut,
    Obj,
    Plain,
    Raised,
    Run,
    Shadow,
    Transient,
    Unread,
    new_object,
    unmodelled,
)
from magpy_nb.capture.stores import (
    Entries,
    constant,
    entries_of,
    items_of,
    namespace,
    new_dict,
    new_sequence,
    new_set,
)
from magpy_nb.trace.reasons import Reason
from magpy_nb.trace.steps import Kind, Step

# These are imported for the models that they register.
__all__ = ["HANDLERS", "arrays", "autograd", "iterators", "legacy", "modes", "warning"]

Handler = Callable[[Recorder, Frame, Instruction], Run[None] | None]
AnyHandler = TypeVar("AnyHandler", bound=Handler)
HANDLERS: dict[str, Handler] = {}

_CONSTANTS = _C.class_entry(types.CodeType, "co_consts")
_IMPORT = builtins.__import__
_UNARY = {"UNARY_NEGATIVE": "neg", "UNARY_POSITIVE": "pos", "UNARY_INVERT": "invert"}


def handles(*names: str) -> Callable[[AnyHandler], AnyHandler]:
    def register(handler: AnyHandler) -> AnyHandler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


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
def _load_const(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    value = frame.code.real.co_consts[instruction.arg]
    if type(value) is not types.CodeType:
        frame.stack.append(constant(r, value))
        return
    # Equal code may come from another cell, and a function made from it has to say so.
    constants = Step(Kind.HOST, _C.field, (frame.code.step, _CONSTANTS))
    frame.stack.append(Plain(value, Step(Kind.HOST, _C.item_at, (constants, instruction.arg))))


# Variables.


@handles("LOAD_FAST")
def _load_fast(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    value = r.resolve(frame.locals[instruction.arg])
    if _is_null(r, value):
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


def _scope(r: Recorder, frame: Frame, instruction: Instruction) -> Entries:
    if instruction.name.endswith("GLOBAL"):
        return namespace(r, frame.globals)
    if r.class_of(frame.names).real is not dict:
        raise unmodelled("a namespace that is no dict")
    return namespace(r, frame.names)


def _builtin(r: Recorder, frame: Frame, name: str) -> Shadow | None:
    found = namespace(r, frame.globals).named(r, "__builtins__")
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
    frame.stack += [NULL, _global(r, frame, name)] if pushes_null else [_global(r, frame, name)]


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


# Attributes and items.


@handles("LOAD_ATTR")
def _load_attr(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    frame.stack.append((yield from attributes.get(r, frame.stack.pop(), instruction.arg, True)))


@handles("LOAD_METHOD")
def _load_method(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    method = yield from attributes.get(r, frame.stack.pop(), instruction.arg)
    frame.stack += [NULL, method]


@handles("LOAD_SUPER_ATTR")
def _load_super_attr(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    name, is_method, _ = instruction.arg
    maker, start, owner = frame.pop(3)
    if not classes.is_native(r, maker, super):
        raise unmodelled("a replaced super()")
    found = yield from attributes.get(r, objects.new_super(r, start, owner), name)
    frame.stack += [NULL, found] if is_method else [found]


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


@handles(*_UNARY)
def _unary(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    name = _UNARY[instruction.name]
    frame.stack.append((yield from operators.unary(r, name, frame.stack.pop(), True)))


@handles("UNARY_NOT")
def _not(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    frame.stack.append(objects.boolean(not (yield from operators.truth(r, frame.stack.pop()))))


@handles("IS_OP")
def _is(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    left, right = frame.pop(2)
    frame.stack.append(objects.boolean(operators.identical(r, left, right) != instruction.arg))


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


@handles("FORMAT_VALUE")
def _format_value(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    spec = frame.stack.pop() if instruction.arg & 4 else values.EMPTY
    value, conversion = frame.stack.pop(), (None, str, repr, ascii)[instruction.arg & 3]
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
    names = "__closure__", "<annotations>", "__kwdefaults__", "__defaults__"
    for flag, name in zip((8, 4, 2, 1), names, strict=True):
        made.fields[name] = frame.stack.pop() if instruction.arg & flag else NONE
    made.fields["__name__"] = Plain(code.real.co_name)
    frame.stack.append(made)


# Calls.


def _is_null(r: Recorder, value: Shadow) -> bool:
    return value.real is _C.MISSING and r.pin(value) is _C.MISSING


@handles("CALL")
def _call(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    count, names = instruction.arg
    callee, *args = frame.pop(count + 2)
    if _is_null(r, callee):
        callee = args.pop(0)
    split = len(args) - len(names)
    kwargs = dict(zip(names, args[split:], strict=True))
    frame.stack.append((yield from calls.call(r, callee, args[:split], kwargs, True)))


@handles("CALL_FUNCTION_EX")
def _call_unpacking(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    kwargs = library.keywords_of(r, frame.stack.pop()) if instruction.arg & 1 else {}
    _, callee, packed = frame.pop(3)
    args = yield from iteration.unpack(r, packed, True)
    frame.stack.append((yield from calls.call(r, callee, args, kwargs, True)))


@handles("RETURN_VALUE", "RETURN_CONST")
def _return(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    if instruction.name == "RETURN_CONST":
        _load_const(r, frame, instruction)
    if frame.caller is not None:
        for local in frame.locals:
            if isinstance(local, Unread):
                r.drop(local.real, local.step)
    frame.outcome, frame.has_returned = frame.stack.pop(), True


@handles("YIELD_VALUE")
def _yield(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    if r.handled is not None:
        raise unmodelled("a yield while an exception is being handled")
    frame.outcome = frame.stack.pop()


@handles("BEFORE_WITH")
def _before_with(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    manager = frame.stack.pop()
    leave = classes.special(r, manager, "__exit__")
    if leave is None:
        raise Cut(Reason.RAISES, "with")
    bound = yield from attributes.bind(r, leave, manager, r.class_of(manager), "__exit__")
    frame.stack.append(bound or NONE)
    frame.stack.append((yield from calls.call_special(r, manager, "__enter__")))


# Branches and loops.


@handles("JUMP")
def _jump(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    frame.next = instruction.target


@handles("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE")
def _branch(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    if (yield from operators.truth(r, frame.stack.pop())) == instruction.name.endswith("TRUE"):
        frame.next = instruction.target


@handles("POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE")
def _branch_on_none(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    if operators.identical(r, frame.stack.pop(), NONE) != instruction.name.endswith("NOT_NONE"):
        frame.next = instruction.target


@handles("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP")
def _short_circuit(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    if (yield from operators.truth(r, frame.stack[-1])) == ("TRUE" in instruction.name):
        frame.next = instruction.target
    else:
        frame.stack.pop()


@handles("GET_ITER", "GET_YIELD_FROM_ITER")
def _get_iter(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    frame.stack.append((yield from iteration.iterate(r, frame.stack.pop())))


@handles("FOR_ITER")
def _for_iter(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    item = yield from iteration.advance(r, frame.stack[-1])
    if item is None:
        frame.stack.pop()
        frame.next = instruction.target
    else:
        frame.stack.append(item)


@handles("SEND")
def _send(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    value, receiver = frame.stack.pop(), frame.stack[-1]
    if isinstance(receiver, iteration.Generator):
        item = yield from receiver.send(r, value)
        result = receiver.returned or NONE
    elif isinstance(receiver, iteration.Iterator) and operators.identical(r, value, NONE):
        item, result = (yield from receiver.advance(r)), NONE
    else:
        raise unmodelled("this `yield from`")
    if item is None:
        frame.next = instruction.target
        if not instruction.arg:
            frame.stack.pop()
    frame.stack.append(item or result)


@handles("END_SEND")
def _end_send(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    del frame.stack[-2]


# Exceptions. Only those that the trace has seen raised are followed.


def _exception(value: Shadow | None) -> Transient:
    if not isinstance(value, Transient) or not issubclass(value.base, BaseException):
        raise unmodelled("an exception from outside")
    return value


@handles("LOAD_ASSERTION_ERROR")
def _assertion_error(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    frame.stack.append(Plain(AssertionError))


@handles("RAISE_VARARGS")
def _raise(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    operands = frame.pop(instruction.arg)
    exception = operands[0] if operands else r.handled
    if len(operands) == 2 and not operators.identical(r, operands[1], NONE):
        _exception(operands[1])
    if exception is not None and classes.is_class(r, exception):
        exception = yield from calls.call(r, exception, [])
    raise Raised(_exception(exception))


@handles("RERAISE")
def _reraise(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    raise Raised(_exception(frame.stack.pop()))


@handles("PUSH_EXC_INFO")
def _push_exc_info(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    exception = _exception(frame.stack.pop())
    outer = Transient(types.TracebackType, exception.birth)
    outer.fields["<handled>"] = r.handled
    r.assign(r, "handled", exception)
    frame.stack += [outer, exception]


@handles("POP_EXCEPT")
def _pop_except(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    outer = frame.stack.pop()
    if not isinstance(outer, Transient):
        raise unmodelled("an exception from outside")
    r.assign(r, "handled", outer.fields["<handled>"])


@handles("CHECK_EXC_MATCH")
def _check_match(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    wanted = frame.stack.pop()
    candidates = items_of(r, wanted).all(r) if r.kind(wanted) is tuple else [wanted]
    if not all(classes.is_class(r, candidate) for candidate in candidates):
        raise Cut(Reason.RAISES, "except")
    cls = r.class_of(_exception(frame.stack[-1]))
    frame.stack.append(objects.boolean(any(classes.is_subclass(r, cls, c) for c in candidates)))
