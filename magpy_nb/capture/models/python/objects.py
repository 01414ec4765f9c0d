"""Builtins that ask about objects and classes, and the methods of `object` and `type`."""

from __future__ import annotations

import abc
import collections
import copy
import threading
import types
import weakref
from typing import Any

from magpy_nb import _C, torch_compat
from magpy_nb.capture.natives.table import methods, models
from magpy_nb.capture.objects import attributes, calls, operators
from magpy_nb.capture.state.cuts import Address, Cut, Identity, Transient, unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import (
    FALSE,
    NONE,
    TRUE,
    Obj,
    Plain,
    Run,
    Shadow,
    Tensor,
    new_method,
    new_object,
)
from magpy_nb.capture.values import cells, class_writes, classes
from magpy_nb.capture.values.identity import identical
from magpy_nb.capture.values.stores import items_of, new_sequence
from magpy_nb.ir.reasons import Reason

# A new, empty instance of a subclass of these is all in its shadow.
_CONSTRUCTIBLE = (object, dict, collections.OrderedDict, list)
_INSTANCE_CHECK = vars(type)["__instancecheck__"]


def boolean(value: bool) -> Plain:
    return TRUE if value else FALSE


@models(getattr)
def _getattr(
    r: Recorder, owner: Shadow, name: Shadow, default: Shadow | None = None, /, *, _tail: bool
) -> Run[Shadow]:
    if default is None or _is_tensors_data(r, owner, name):
        return (yield from attributes.get(r, owner, _text(r, name), _tail))
    return (yield from attributes.get_optional(r, owner, _text(r, name))) or default


@models(hasattr)
def _hasattr(r: Recorder, owner: Shadow, name: Shadow, /) -> Run[Shadow]:
    if _is_tensors_data(r, owner, name):
        return TRUE
    return boolean((yield from attributes.get_optional(r, owner, _text(r, name))) is not None)


def _is_tensors_data(r: Recorder, owner: Shadow, name: Shadow) -> bool:
    """It is always there. Reading it is an op, which needs the instruction's result."""
    if not isinstance(owner, Tensor) or _text(r, name) != "data":
        return False
    return classes.inherits(r, r.class_of(owner), owner.base, "__getattribute__", "data")


@models(setattr, delattr)
def _setattr(r: Recorder, owner: Shadow, name: Shadow, value: Shadow | None = None, /) -> Run[None]:
    yield from attributes.put(r, owner, _text(r, name), value)


def _text(r: Recorder, name: Shadow) -> str:
    if r.kind(name) is not str:
        raise Cut(Reason.RAISES, "an attribute's name")
    text: str = r.pin(name)
    return text


def _model_getattribute(getter: Any) -> None:
    @models(getter)
    def _getattribute(r: Recorder, owner: Shadow, name: Shadow, /) -> Run[Shadow]:
        found = yield from attributes.get_natively(r, getter, owner, _text(r, name))
        if found is None:
            raise r.error(AttributeError)
        return found


for _owner in (*attributes.GENERIC, type, types.ModuleType):
    _model_getattribute(_C.class_entry(_owner, "__getattribute__"))


@methods("__setattr__", object, types.ModuleType, types.SimpleNamespace)
@methods("__delattr__", object, types.ModuleType, types.SimpleNamespace)
def _put(r: Recorder, owner: Shadow, name: Shadow, value: Shadow | None = None, /) -> Run[None]:
    yield from attributes.put_generically(r, owner, _text(r, name), value)


@models(vars(type)["__setattr__"])
def _put_on_class(r: Recorder, cls: Shadow, name: Shadow, value: Shadow, /) -> None:
    class_writes.write(r, cls, _text(r, name), value)


@methods("__setattr__", threading.local)
@methods("__delattr__", threading.local)
def _put_local(r: Recorder, owner: Shadow, name: Shadow, value: Any = None, /) -> Run[None]:
    attributes.check_local(r, owner, _text(r, name))
    yield from attributes.put_generically(r, owner, _text(r, name), value)


@models(vars)
def _vars(r: Recorder, owner: Shadow, /) -> Run[Shadow]:
    return (yield from attributes.get(r, owner, "__dict__"))


@models(id)
def _id(r: Recorder, value: Shadow, /) -> Shadow:
    if isinstance(value, Plain):
        return Address(value, r.frame.checkpoint())
    if r.kind(value) is tuple and r.frame.code.real.co_filename == copy.__file__:
        value = _first_shadow(r, value)  # `deepcopy` asks this of no tuple that is a constant.
    elif r.kind(value) in (tuple, frozenset, slice):
        raise unmodelled(f"id() of a {name_of_type(value)}")
    assert isinstance(value, Obj)
    return Identity(value, r.frame.checkpoint())


def _first_shadow(r: Recorder, value: Shadow) -> Shadow:
    """A tuple from outside gets a shadow each time that it is read."""
    if value.step is None:
        return value
    first = r.memos.state_reads.setdefault((id, id(value.real)), value)
    if first is not value:
        r.guard(_C.is_same, value.step, first.step)
    return first


@models(*(vars(owner)["__or__"] for owner in (type, types.UnionType, types.GenericAlias)))
def _union(r: Recorder, left: Shadow, right: Shadow, /) -> Shadow:
    """Good for `isinstance` and `typing.cast` only."""
    members = []
    for side in (left, right):
        if r.kind(side) is types.UnionType:
            members += _alternatives(r, side)
        elif identical(r, side, NONE):
            members.append(Plain(type(None)))
        elif classes.is_class(r, side) or r.kind(side) is types.GenericAlias:
            members.append(side)
        else:
            raise unmodelled("this union of types")
    union = Transient(types.UnionType, r.frame.checkpoint())
    union.fields["<members>"] = new_sequence(tuple, members)
    return union


@models(callable)
def _callable(r: Recorder, value: Shadow, /) -> Shadow:
    return boolean(classes.special(r, value, "__call__") is not None)


@models(type)
def _type(r: Recorder, value: Shadow, /) -> Shadow:
    return r.class_of(value)


@models(super)
def _super(r: Recorder, start: Shadow | None = None, owner: Shadow | None = None, /) -> Shadow:
    if start is None:
        frame = r.frame
        names, code = frame.routine.slot_names, frame.code.real
        if "__class__" not in code.co_freevars or not code.co_argcount:
            raise Cut(Reason.RAISES, "super()")
        start = cells.load(r, r.resolve(frame.locals[names.index("__class__")]))
        owner = r.resolve(frame.locals[0])
        if names[0] in code.co_cellvars:
            owner = cells.load(r, owner)
    if start is None or owner is None:
        raise unmodelled("this use of super()")
    return new_super(r, start, owner)


def new_super(r: Recorder, start: Shadow, owner: Shadow) -> Shadow:
    is_subclass = classes.is_class(r, owner) and classes.is_subclass(r, owner, start)
    cls = owner if is_subclass else r.class_of(owner)
    if not classes.is_subclass(r, cls, start):
        raise Cut(Reason.RAISES, "super()")
    return new_object(super, __thisclass__=start, __self__=owner, __self_class__=cls)


@models(types.MethodType)
def _method(r: Recorder, function: Shadow, owner: Shadow, /) -> Shadow:
    if not classes.is_function(r, function) or identical(r, owner, NONE):
        raise unmodelled("this use of MethodType")
    return new_method(function, owner)


@models(isinstance)
def is_instance(r: Recorder, value: Shadow, classes_: Shadow, /) -> Run[Shadow]:
    for candidate in _alternatives(r, classes_):
        if (yield from _is_instance(r, value, candidate)):
            return TRUE
    return FALSE


@models(issubclass)
def _issubclass(r: Recorder, cls: Shadow, classes_: Shadow, /) -> Run[Shadow]:
    if not classes.is_class(r, cls):
        raise Cut(Reason.RAISES, "issubclass()")
    for candidate in _alternatives(r, classes_):
        check = classes.special(r, candidate, "__subclasscheck__")
        if _is_abstract_check(r, check, "__subclasscheck__"):
            outcome = classes.is_virtual_subclass(r, cls, candidate)
        else:
            answer = yield from calls.call_special(r, candidate, "__subclasscheck__", [cls])
            outcome = yield from operators.truth(r, answer)
        if outcome:
            return TRUE
    return FALSE


def _alternatives(r: Recorder, value: Shadow) -> list[Shadow]:
    kind = r.kind(value)
    if kind is types.UnionType:
        assert isinstance(value, Obj)
        value = value.fields.get("<members>") or classes.member(r, value, kind, "__args__") or NONE
    elif kind is not tuple:
        return [value]
    return [cls for item in items_of(r, value).all(r) for cls in _alternatives(r, item)]


def _is_instance(r: Recorder, value: Shadow, cls: Shadow) -> Run[bool]:
    own = r.class_of(value)
    check = classes.special(r, cls, "__instancecheck__")
    if check is None:
        raise Cut(Reason.RAISES, "isinstance()")
    if check.real is _INSTANCE_CHECK:
        r.pin(check)
        return (yield from _instancecheck(r, cls, value)) is TRUE
    if not isinstance(check, Plain):
        if identical(r, own, cls):
            return True
        if _is_abstract_check(r, check, "__instancecheck__"):
            _refuse_proxy(r, value)
            _check_class_attribute(r, own)
            return classes.is_virtual_subclass(r, own, cls)
    return (yield from operators.truth(r, (yield from calls.call_method(r, check, cls, [value]))))


def _is_abstract_check(r: Recorder, check: Shadow | None, name: str) -> bool:
    if check is None or check.real is not vars(abc.ABCMeta)[name]:
        return False
    r.guard(_C.is_same, check.step, check.real)
    return True


def _check_class_attribute(r: Recorder, cls: Shadow) -> None:
    """When its class says no, `isinstance` asks the object for `__class__`."""
    if not classes.inherits(r, cls, object, "__class__"):
        raise unmodelled("an object that says what its class is")


def _refuse_proxy(r: Recorder, value: Shadow) -> None:
    """It gives its target's `__class__`."""
    if r.kind(value) in weakref.ProxyTypes:
        raise unmodelled("the class of a weak proxy")


@models(_INSTANCE_CHECK)
def _instancecheck(r: Recorder, cls: Shadow, value: Shadow, /) -> Run[Shadow]:
    own = r.class_of(value)
    if classes.is_subclass(r, own, cls):
        return TRUE
    _refuse_proxy(r, value)
    if isinstance(own, Plain):
        return FALSE
    claimed = yield from attributes.get_optional(r, value, "__class__")
    if claimed is not own:
        raise unmodelled("an object that says what its class is")
    return FALSE


@models(vars(type)["__subclasscheck__"])
def _subclasscheck(r: Recorder, base: Shadow, cls: Shadow, /) -> Shadow:
    return boolean(classes.is_subclass(r, cls, base))


@models(vars(type)["__call__"])
def _construct(r: Recorder, cls: Shadow, /, *args: Shadow, **kwargs: Shadow) -> Run[Shadow]:
    if isinstance(cls, Plain):
        return (yield from calls.call(r, cls, args, kwargs))
    return (yield from calls.construct(r, cls, args, kwargs))


@models(vars(type)["__repr__"])
def _class_repr(r: Recorder, cls: Shadow, /) -> Shadow:
    function = vars(type)["__repr__"]
    return r.read(function(cls.real), function, r.operand(cls))


@models(object)
def _object(r: Recorder) -> Shadow:
    return new_object(object)


@models(object.__new__)
def _new(r: Recorder, cls: Shadow, /, *args: Shadow, **kwargs: Shadow) -> Shadow:
    if (args or kwargs) and (
        classes.inherits(r, cls, object, "__init__")
        or not classes.inherits(r, cls, object, "__new__")
    ):
        raise Cut(Reason.RAISES, "a constructor")
    if r.layout_of(cls) is not object or classes.is_abstract(r, cls):
        raise Cut(Reason.RAISES, "a constructor")
    return new_instance(r, cls)


@models(dict.__new__, list.__new__)
def _new_container(r: Recorder, cls: Shadow, /, *args: Shadow, **kwargs: Shadow) -> Shadow:
    if r.layout_of(cls) not in _CONSTRUCTIBLE:
        raise unmodelled(f"making a {cls.real.__name__}")
    return new_instance(r, cls)


@models(property.__new__)
def _new_property(r: Recorder, cls: Shadow, /, *args: Shadow, **kwargs: Shadow) -> Shadow:
    return Transient(new_instance(r, cls).base, r.frame.checkpoint(), cls)


@models(property.__init__)
def _init_property(r: Recorder, made: Obj, getter: Shadow, /) -> None:
    if not made.is_new or not classes.is_function(r, getter):
        raise unmodelled("this use of property")
    made.fields |= {"fget": getter, "fset": NONE, "fdel": NONE}


def new_instance(r: Recorder, cls: Shadow) -> Obj:
    if classes.lookup(r, cls, "__del__") is not None:
        raise Cut(Reason.FINALIZER)
    return Obj(r.layout_of(cls), cls)


@models(object.__init__)
def _init(r: Recorder, owner: Shadow, /, *args: Shadow, **kwargs: Shadow) -> None:
    cls = r.class_of(owner)
    if (args or kwargs) and not classes.inherits(r, cls, object, "__init__"):
        raise Cut(Reason.RAISES, "a constructor")


@models(object.__eq__)
def _eq(r: Recorder, left: Shadow, right: Shadow, /) -> Shadow:
    return TRUE if identical(r, left, right) else operators.NOT_IMPLEMENTED


@models(object.__ne__)
def _ne(r: Recorder, left: Shadow, right: Shadow, /) -> Run[Shadow]:
    answer = yield from calls.call_special(r, left, "__eq__", [right])
    if identical(r, answer, operators.NOT_IMPLEMENTED):
        return answer
    return boolean(not (yield from operators.truth(r, answer)))


@models(object.__str__)
def _str(r: Recorder, value: Shadow, /) -> Run[Shadow]:
    return (yield from calls.call_special(r, value, "__repr__"))


@models(object.__format__)
def _format(r: Recorder, value: Shadow, spec: Shadow, /) -> Run[Shadow]:
    if r.pin(spec) != "" or r.kind(value) is torch_compat.TensorBase:
        raise unmodelled(f"formatting a {name_of_type(value)}")
    return (yield from calls.call_special(r, value, "__str__"))


@models(vars(types.FunctionType)["__get__"])
def _bind_function(r: Recorder, function: Shadow, owner: Shadow, cls: Shadow = NONE, /) -> Shadow:
    return function if identical(r, owner, NONE) else new_method(function, owner)


@models(types.MethodType.__eq__)
def _methods_eq(r: Recorder, left: Obj, right: Shadow, /) -> Shadow:
    if r.kind(right) is not types.MethodType or not isinstance(right, Obj):
        return operators.NOT_IMPLEMENTED
    functions, owners = (
        [classes.member(r, side, types.MethodType, name) or NONE for side in (left, right)]
        for name in ("__func__", "__self__")
    )
    if not all(classes.is_function(r, function) for function in functions):
        raise unmodelled("comparing these methods")
    return boolean(identical(r, *functions) and identical(r, *owners))


@models(types.MethodType.__ne__)
def _methods_ne(r: Recorder, left: Obj, right: Shadow, /) -> Shadow:
    answer = _methods_eq(r, left, right)
    return FALSE if answer is TRUE else TRUE if answer is FALSE else answer
