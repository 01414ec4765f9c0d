"""Calling things: Python functions are entered, and native ones are looked up in tables."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.code.bytecode.dialect import iterator_slots, starts_with_iterator
from magpy_nb.capture.code.libraries import is_bookkeeping
from magpy_nb.capture.code.routines import Parameters
from magpy_nb.capture.natives import arrays, progress, scripts, table, texts
from magpy_nb.capture.state import naming
from magpy_nb.capture.state.cuts import Cut, Transient, unmodelled
from magpy_nb.capture.state.frames import Frame
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import DESCRIPTORS, NONE, NULL, Obj, Plain, Run, Shadow
from magpy_nb.capture.tensors import dispatch, placement
from magpy_nb.capture.values import cells, classes, host
from magpy_nb.capture.values.iterators import Generator
from magpy_nb.capture.values.stores import entries_of, items_of, new_dict, new_sequence
from magpy_nb.ir.reasons import Reason

Keywords = Mapping[str, Shadow]
NO_KEYWORDS: Keywords = types.MappingProxyType({})
CachedFunction: Any = type(functools.cache(len))
# The hook leaves deeper frames alone, and the monitor needs some of the stack for itself.
MAX_DEPTH = 150
_BOUND = types.MethodType, types.BuiltinMethodType, types.MethodWrapperType
_UNBOUND = types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType


def call(
    r: Recorder,
    callee: Shadow,
    args: Sequence[Shadow],
    kwargs: Keywords = NO_KEYWORDS,
    tail: bool = False,
) -> Run[Shadow]:
    """`tail` says that the result is the instruction's own, and that nothing more happens in it.

    Like others here, it picks the run and returns it. That is cheaper than one generator more.
    """
    if isinstance(callee, Plain):
        return _call_native(r, callee, args, kwargs, tail)
    assert isinstance(callee, Obj)
    kind = r.kind(callee)
    if callee.is_new and kind in _BOUND:
        function, owner = _unbind(r, callee)
        return call(r, function, [owner, *args], kwargs, tail)
    model = table.MODELS_BY_ID.get(id(callee.real))
    if model is not None:
        r.guard(_C.is_same, callee.step, callee.real)
        return model.run(r, args, kwargs, tail)
    if kind is types.FunctionType:
        if tail and progress.defer_update(r, callee, args, kwargs):
            return _given(NONE)
        return call_function(r, callee, args, kwargs, tail)
    if kind in (types.MethodType, types.BuiltinMethodType):
        function, owner = _unbind(r, callee)
        return call(r, function, [owner, *args], kwargs, tail)
    if kind in scripts.CALLABLES:
        return scripts.call(r, callee, args, kwargs, tail)
    method = classes.special(r, callee, "__call__")
    if method is None:
        raise Cut(Reason.RAISES, f"calling a {name_of_type(callee)}")
    return call_method(r, method, callee, args, tail, kwargs)


def _given(result: Shadow) -> Run[Shadow]:
    return result
    yield


def call_method(
    r: Recorder,
    method: Shadow,
    owner: Shadow,
    args: Sequence[Shadow],
    tail: bool = False,
    kwargs: Keywords = NO_KEYWORDS,
) -> Run[Shadow]:
    """Call what was found on the owner's class."""
    if r.kind(method) in _UNBOUND:
        return call(r, method, [owner, *args], kwargs, tail)
    return _bind_and_call(r, method, owner, args, kwargs, tail)


def _bind_and_call(
    r: Recorder, method: Shadow, owner: Shadow, args: Sequence[Shadow], kwargs: Keywords, tail: bool
) -> Run[Shadow]:
    bound = yield from table.MODELS[bind_special].run(r, [method, owner], {}, tail=False)
    return (yield from call(r, bound, args, kwargs, tail))


def bind_special(descriptor: Any, owner: Any) -> Any:
    """What the interpreter does with a special method. `attributes` has the model of this."""
    return type(descriptor).__get__(descriptor, owner, type(owner))


def call_special(
    r: Recorder, owner: Shadow, name: str, args: Sequence[Shadow] = (), tail: bool = False
) -> Run[Shadow]:
    method = classes.special(r, owner, name)
    if method is None:
        raise unmodelled(f"{name} of a {name_of_type(owner)}")
    return call_method(r, method, owner, args, tail)


def _unbind(r: Recorder, method: Obj) -> tuple[Shadow, Shadow]:
    owner = classes.member(r, method, method.base, "__self__") or NONE
    if method.is_new or method.base is types.MethodType:
        return classes.member(r, method, types.MethodType, "__func__") or NONE, owner
    name = r.pin(classes.member(r, method, method.base, "__name__") or NONE)
    descriptor = _C.class_entry(r.kind(owner), name)
    if type(descriptor) is types.MethodDescriptorType:
        rebound = r.read(_C.field(owner.real, descriptor), _C.field, r.operand(owner), descriptor)
    else:
        descriptor = classes.is_class(r, owner) and _C.class_entry(r.layout_of(owner), name)
        if type(descriptor) is not types.ClassMethodDescriptorType:
            raise Cut(Reason.UNKNOWN_CALL, f"{name}()")
        bind = types.ClassMethodDescriptorType.__get__
        rebound = r.read(bind(descriptor, None, owner.real), bind, descriptor, None, owner.step)
    if rebound.real != method.real:
        raise Cut(Reason.UNKNOWN_CALL, f"{name}()")
    r.guard(_C.is_equal, method.step, rebound.step)
    r.memory.suspect(rebound.real)
    return Plain(descriptor), owner


def _call_native(
    r: Recorder, callee: Plain, args: Sequence[Shadow], kwargs: Keywords, tail: bool
) -> Run[Shadow]:
    function = r.pin(callee)
    if not callable(function):
        raise Cut(Reason.RAISES, f"calling a {name_of_type(callee)}")
    if placement.applies(r, function, args, kwargs):
        return placement.construct(r, lambda named: call(r, callee, args, named, tail), kwargs)
    model = table.MODELS.get(function)
    if model is not None:
        return model.run(r, args, kwargs, tail)
    if table.is_pure(function):
        if args and function in texts.OF_EXACT_TEXT:
            args = [texts.exact_text(r, args[0]), *args[1:]]
        compute = arrays.call if table.is_numpys(function) else host.compute
        return _given(compute(r, function, args, kwargs))
    op = dispatch.op_of(function)
    if op is not None:
        return dispatch.call(r, op, args, kwargs, tail)
    if function in table.READERS:
        return _given(host.read_state(r, function, args, kwargs))
    if isinstance(function, type) and issubclass(function, BaseException):
        if function is OSError and len(args) > 1:
            raise unmodelled("an OSError, whose class depends on its number,")
        return _given(Transient(function, r.frame.checkpoint()))
    raise Cut(Reason.UNKNOWN_CALL, f"{_describe(function)}()")


def _describe(function: Any) -> str:
    is_unbound = type(function) in DESCRIPTORS
    name: str = function.__qualname__ if is_unbound else function.__name__
    return name


def construct(r: Recorder, cls: Shadow, args: Sequence[Shadow], kwargs: Keywords) -> Run[Shadow]:
    """What `type.__call__` does, for a class that is written in Python."""
    if issubclass(r.layout_of(cls), BaseException):
        if not all(isinstance(classes.lookup(r, cls, name), Plain) for name in _MAKERS):
            raise unmodelled("an exception with a constructor of its own")
        return Transient(r.layout_of(cls), r.frame.checkpoint(), cls)
    maker = yield from call(r, Plain(getattr), [cls, Plain("__new__")])
    made = yield from call(r, maker, [cls, *args], kwargs)
    if classes.is_subclass(r, r.class_of(made), cls):
        initialiser = classes.special(r, made, "__init__")
        assert initialiser is not None
        if r.pin((yield from call_method(r, initialiser, made, args, kwargs=kwargs))) is not None:
            raise Cut(Reason.RAISES, "__init__")
    return made


_MAKERS = ("__new__", "__init__")


def call_function(
    r: Recorder, function: Obj, args: Sequence[Shadow], kwargs: Keywords, tail: bool
) -> Run[Shadow]:
    code = _member(r, function, "__code__")
    if is_bookkeeping(code.real.co_filename, code.real.co_qualname):
        r.guard(_C.is_same, code.step, code.real)
        return NONE
    if type(code) is not Plain or "<routine>" not in function.fields:
        code = code_of(r, function)
    frame = Frame(code, tail)
    frame.globals = _member(r, function, "__globals__")  # type: ignore[assignment]
    routine = frame.routine
    frame.locals = slots = bind_arguments(r, function, routine.parameters, args, kwargs)
    if r.has_unnamed_arguments and naming.name_arguments(routine.parameters.names, slots):
        r.has_unnamed_arguments = False
    slots += [NULL] * (routine.first_free_slot - len(slots))
    for slot in routine.first_cells:
        slots[slot] = cells.new_cell(slots[slot])
    if len(slots) < len(routine.slot_names):
        slots += items_of(r, _member(r, function, "__closure__")).all(r)
    if code.real.co_flags & inspect.CO_GENERATOR:
        if starts_with_iterator(code.real):
            frame.stack = iterator_slots((yield from call(r, Plain(iter), [slots[0]])), NULL)
        return Generator(r, function, frame)
    if frame.routine.can_suspend:
        raise unmodelled("a coroutine")
    if r.frame.depth > MAX_DEPTH:
        raise Cut(Reason.TOO_LONG, f"{MAX_DEPTH} nested calls")
    result: Shadow = yield frame
    return result


def code_of(r: Recorder, function: Obj) -> Plain:
    """The function's code, guarded by its content."""
    code = _member(r, function, "__code__")
    assert isinstance(code, Plain)
    site = _C.site_of(code.real)
    if site.routine is None:
        raise Cut(Reason.UNKNOWN_CALL, f"{code.real.co_qualname}()")
    if not function.is_new and "<routine>" not in function.fields:
        function.fields["<routine>"] = None
        r.guard(_C.is_routine, code.step, site.routine, note=code.real.co_qualname)
    return code


def _member(r: Recorder, function: Obj, name: str) -> Shadow:
    return classes.member(r, function, types.FunctionType, name) or NONE


def bind_arguments(
    r: Recorder, function: Obj, parameters: Parameters, args: Sequence[Shadow], kwargs: Keywords
) -> list[Shadow]:
    names, positional, by_keyword, takes_more, takes_more_keywords = parameters
    slots = list(args[:positional])
    extra: list[tuple[Shadow, Shadow]] = []
    given = len(slots)
    if kwargs or given < len(names):
        slots += [NULL] * (len(names) - given)
        for name, value in kwargs.items():
            if name not in by_keyword:
                extra.append((Plain(name), value))
            elif slots[by_keyword[name]] is NULL:
                slots[by_keyword[name]] = value
            else:
                raise r.error(TypeError)
        for slot in range(given, len(names)):
            if slots[slot] is NULL:
                default = _default(r, function, names[slot], slot - positional)
                if default is None:
                    raise r.error(TypeError)
                slots[slot] = default
    if takes_more:
        slots.append(new_sequence(tuple, args[positional:]))
    elif len(args) > positional:
        raise r.error(TypeError)
    if takes_more_keywords:
        slots.append(new_dict(r, extra))
    elif extra:
        raise r.error(TypeError)
    return slots


def _default(r: Recorder, function: Obj, name: str, offset: int) -> Shadow | None:
    """`offset` counts from the end of the positional parameters."""
    defaults = _member(r, function, "__defaults__" if offset < 0 else "__kwdefaults__")
    if isinstance(defaults, Plain):
        return None
    if offset < 0:
        return items_of(r, defaults).get(r, Plain(offset))
    return entries_of(r, defaults).named(r, name)
