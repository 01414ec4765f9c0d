"""Getting and setting attributes, by the rules of `object`, `type`, modules and `super`."""

from __future__ import annotations

import collections
import contextvars
import functools
import threading
import types
import weakref
from importlib.machinery import ModuleSpec
from typing import Any

import numpy as np
import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.natives import arrays, members, progress
from magpy_nb.capture.natives.table import MODELS, models
from magpy_nb.capture.objects import calls
from magpy_nb.capture.state.contexts import MATERIALIZES, Context
from magpy_nb.capture.state.cuts import Raised, unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import (
    DATA_TYPES,
    NONE,
    NULL,
    Obj,
    Plain,
    Run,
    Shadow,
    Tensor,
    class_shadow,
    new_method,
)
from magpy_nb.capture.tensors import dispatch, saved
from magpy_nb.capture.values import classes, functions, host
from magpy_nb.capture.values.stores import Entries, items_of, namespace, new_dict
from magpy_nb.ir.steps import Kind, Step

_NumpyMethod: Any = type(np.random.Generator.random)
_TupleGetter: Any = type(vars(collections.namedtuple("Sample", "field"))["field"])
_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_FIELDS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_DATA_DESCRIPTORS = (*_FIELDS, property, _TupleGetter)

# The `ctx` of a custom `autograd.Function`, and what its `forward` may tell autograd.
_CONTEXT: Any = torch_compat.FunctionBase
_MARKS = "to_save saved_for_forward dirty_tensors non_differentiable materialize_grads".split()

# Python may ask this only to word the error about a name that a module lacks.
_HAS_LOCATION = vars(ModuleSpec)["has_location"].fget.__code__

# Their computed attributes are reads with no effect.
_READABLE = (type, types.FunctionType, types.BuiltinFunctionType, functools.partial)
# `int | None` and `list[int]` pass some names on to another object, but none of these.
_ANNOTATIONS = (types.UnionType, types.GenericAlias)
_OF_ANNOTATIONS = ("__class__", "__origin__", "__args__")
# These repeat `object`'s slots in their own dicts.
GENERIC = (
    *(object, dict, list, tuple, set, frozenset, property, BaseException, slice),
    *(types.SimpleNamespace, types.GeneratorType, types.BuiltinFunctionType, types.FunctionType),
    *(types.MappingProxyType, weakref.ref, np.ndarray),
    *(functools.partial, collections.defaultdict, collections.deque, int, float, str),
    type(functools.cache(len)),
    contextvars.ContextVar,
    *map(type, ({}.keys(), {}.values(), {}.items())),
)


_USUAL_GETTERS = frozenset(
    _C.class_entry(cls, "__getattribute__") for cls in (*GENERIC, types.ModuleType)
)


def get_at_once(r: Recorder, owner: Shadow, name: str, is_last_call: bool) -> Shadow | None:
    """The usual cases of `get`, which call nothing. With None, it is for `get` to say."""
    if not isinstance(owner, Obj) or owner.base is threading.local:
        return None
    cls = owner.cls or r.class_of(owner)
    getter = classes.lookup(r, cls, "__getattribute__")
    if type(getter) is not Plain or r.pin(getter) not in _USUAL_GETTERS:
        return None
    descriptor = classes.lookup(r, cls, name)
    if descriptor is not None and r.kind(descriptor) not in _METHODS:
        return None
    own = _own_attribute(r, owner, name)
    if progress.STALE in owner.fields:
        return None
    if own is not None or descriptor is not None:
        return own or new_method(descriptor or NONE, owner)
    is_module = is_last_call and owner.base is object
    fallback = classes.lookup(r, cls, "__getattr__") if is_module else None
    return None if fallback is None else _get_member(r, owner, fallback, name)


def get(
    r: Recorder, owner: Shadow, name: str, tail: bool = False, is_last_call: bool = False
) -> Run[Shadow]:
    """`is_last_call` says that the instruction runs no more Python after this."""
    if isinstance(owner, Plain) and not classes.is_class(r, owner):
        return _get_of_plain(r, owner, name)
    cls = r.class_of(owner)
    getter = classes.lookup(r, cls, "__getattribute__")
    assert getter is not None
    is_tensor_field = isinstance(owner, Tensor) and dispatch.is_field(name)
    is_tensor_field |= name == "saved_tensors" and isinstance(owner, Context)
    try:
        if isinstance(getter, Plain):
            # A frame that is resumed alone would skip `__getattr__` after an AttributeError.
            found = yield from get_natively(r, r.pin(getter), owner, name, tail and is_tensor_field)
            if found is not None:
                return found
        else:
            return (yield from calls.call_method(r, getter, owner, [Plain(name)]))
    except Raised as raised:
        if not is_attribute_error(r, raised):
            raise
    fallback = classes.lookup(r, cls, "__getattr__")
    if fallback is None:
        raise r.error(AttributeError)
    if (tail or is_last_call) and isinstance(getter, Plain):
        found = _get_member(r, owner, fallback, name)
        if found is not None:
            return found
    return (yield from calls.call_method(r, fallback, owner, [Plain(name)], tail))


# From Python 3.15 on, all classes share one descriptor, which names `object` as its class.
_SHARED_DICT = vars(type("Any", (), {}))["__dict__"]


def _get_member(r: Recorder, module: Shadow, fallback: Shadow, name: str) -> Shadow | None:
    if not isinstance(module, Obj) or not members.is_look_up(r, fallback):
        return None
    descriptor = classes.special(r, module, "__dict__")
    if descriptor is None or r.kind(descriptor) is not types.GetSetDescriptorType:
        return None
    definer = descriptor.real.__objclass__
    is_usual = descriptor.real.__name__ == "__dict__" and _C.native_base(definer) is not definer
    is_usual |= descriptor.real is _SHARED_DICT
    attributes = attributes_of(r, module) if is_usual and module.base is not type else None
    found = None if attributes is None else members.find(r, attributes, name)
    if found is not None:
        assert members.LOOK_UP is not None
        r.frame.ignored_calls += (members.LOOK_UP,)
    return found


def get_optional(r: Recorder, owner: Shadow, name: str) -> Run[Shadow | None]:
    try:
        return get_at_once(r, owner, name, False) or (yield from get(r, owner, name))
    except Raised as raised:
        if not is_attribute_error(r, raised):
            raise
    return None


def is_attribute_error(r: Recorder, raised: Raised) -> bool:
    return classes.is_subclass(r, r.class_of(raised.exception), class_shadow(AttributeError))


def get_natively(
    r: Recorder, getter: Any, owner: Shadow, name: str, tail: bool = False
) -> Run[Shadow | None]:
    """What a native `__getattribute__` does. None stands for an AttributeError."""
    definer = getattr(getter, "__objclass__", None)
    if definer is type:
        return (yield from _get_of_class(r, owner, name))
    if not isinstance(owner, Obj):
        raise unmodelled(f"the attribute {name}")
    if definer is super:
        return (yield from _get_of_super(r, owner, name, tail))
    if definer in weakref.ProxyTypes:
        target = yield from MODELS[referent].run(r, [owner], {}, tail=False)
        return (yield from get(r, target, name))
    if definer is types.MethodType and classes.special(r, owner, name) is None:
        return (yield from get(r, classes.member(r, owner, definer, "__func__") or NONE, name))
    if definer in _ANNOTATIONS and name in _OF_ANNOTATIONS and not owner.is_new:
        definer = object
    if owner.base is threading.local:
        if definer is not threading.local:
            raise unmodelled(f"an attribute of a {name_of_type(owner)}")
        check_local(r, owner, name)
    elif definer not in GENERIC and definer not in (types.ModuleType, types.MethodType):
        raise unmodelled(f"an attribute of a {name_of_type(owner)}")
    found = yield from _get_generically(r, owner, name, tail)
    if found is None and definer is types.ModuleType:
        hook = _own_attribute(r, owner, "__getattr__")
        if hook is not None:
            return (yield from calls.call(r, hook, [Plain(name)]))
        r.frame.ignored_calls += (_HAS_LOCATION,)
    return found


class _Taker:
    def __add__(self, other: Any) -> Any:
        return other


def referent(proxy: Any) -> Any:
    """A weak proxy unwraps itself for an operator. `references` has the model of this."""
    try:
        return type(proxy).__radd__(proxy, _Taker())
    except ReferenceError:
        return None


def check_local(r: Recorder, owner: Shadow, name: str) -> None:
    """A thread's first use of a `threading.local` runs its class's `__init__`."""
    if name == "__dict__" or not classes.inherits(r, r.class_of(owner), object, "__init__"):
        raise unmodelled(f"an attribute of a {name_of_type(owner)}")
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        # Eager runs the function again on the engine's thread, which has values of its own.
        r.recomputed.refuse("its function reads a threading.local, and a GPU is in use")


def _local_attributes(owner: threading.local) -> Any:
    """Those of the running thread."""
    return threading.local.__getattribute__(owner, "__dict__")


def _get_of_plain(r: Recorder, owner: Plain, name: str) -> Shadow:
    cls = r.kind(owner)
    found = _C.class_entry(cls, name)
    if found is _C.MISSING:
        raise r.error(AttributeError)
    if type(found) in _METHODS:
        return new_method(Plain(found), owner)
    if cls not in DATA_TYPES:
        r.pin(owner)
    return host.compute(r, getattr, [owner, Plain(name)])


def _get_generically(r: Recorder, owner: Obj, name: str, tail: bool) -> Run[Shadow | None]:
    cls = r.class_of(owner)
    descriptor = classes.lookup(r, cls, name)
    if descriptor is None or not _is_data_descriptor(r, descriptor):
        own = _own_attribute(r, owner, name)
        if progress.STALE in owner.fields and (own is not None or descriptor is None):
            raise unmodelled("reading a progress bar after an update")
        if own is not None or descriptor is None:
            return own
    return (yield from bind(r, descriptor, owner, cls, name, tail))


def _get_of_class(r: Recorder, cls: Shadow, name: str) -> Run[Shadow | None]:
    metaclass = r.class_of(cls)
    descriptor = classes.lookup(r, metaclass, name)
    if descriptor is None or not _is_data_descriptor(r, descriptor):
        own = classes.lookup(r, cls, name)
        if own is not None:
            return (yield from bind(r, own, None, cls, name))
        if descriptor is None:
            return None
    return (yield from bind(r, descriptor, cls, metaclass, name))


def _get_of_super(r: Recorder, proxy: Obj, name: str, tail: bool) -> Run[Shadow | None]:
    start, owner, cls = (
        classes.member(r, proxy, super, field) or NONE
        for field in ("__thisclass__", "__self__", "__self_class__")
    )
    if not classes.is_class(r, cls):
        raise unmodelled("an unbound super()")
    found = None if name == "__class__" else classes.inherited(r, cls, start, name)
    if found is None:
        if _C.class_entry(super, name) is not _C.MISSING:
            raise unmodelled(f"super().{name}")
        return None
    return (yield from bind(r, found, None if owner is cls else owner, cls, name, tail))


def _is_data_descriptor(r: Recorder, descriptor: Shadow) -> bool:
    kind = r.kind(descriptor)
    if kind in _DATA_DESCRIPTORS:
        return True
    if kind in _METHODS or isinstance(descriptor, Plain):
        return False
    has = functools.partial(classes.special, r, descriptor)
    return has("__get__") is not None and (has("__set__") or has("__delete__")) is not None


@models(calls.bind_special)
def _bind_special(r: Recorder, descriptor: Shadow, owner: Shadow, /) -> Run[Shadow | None]:
    return (yield from bind(r, descriptor, owner, r.class_of(owner), "a special method"))


def bind(
    r: Recorder, found: Shadow, owner: Shadow | None, cls: Shadow, name: str, tail: bool = False
) -> Run[Shadow | None]:
    """What an entry of a class gives, when it is reached through an instance or the class."""
    kind = r.kind(found)
    if kind in _METHODS:
        return found if owner is None else new_method(found, owner)
    if kind in _FIELDS:
        return found if owner is None else (yield from _get_field(r, found, owner, name, tail))
    if kind is types.ClassMethodDescriptorType:
        return new_method(found, cls)
    if isinstance(found, Plain):
        return found
    assert isinstance(found, Obj)
    getter = classes.special(r, found, "__get__")
    if getter is None:
        return found
    if not isinstance(getter, Plain):
        return (yield from calls.call(r, getter, [found, owner or NONE, cls]))
    r.pin(getter)
    if kind is staticmethod:
        return classes.member(r, found, kind, "__func__")
    if kind is classmethod:
        function = classes.member(r, found, kind, "__func__") or NONE
        if classes.is_function(r, function):
            return new_method(function, cls)
    elif owner is None:
        return found
    elif kind is property:
        return (yield from calls.call(r, classes.member(r, found, kind, "fget") or NONE, [owner]))
    elif kind is _TupleGetter:
        return items_of(r, owner).get(r, _position_in_tuple(r, found))
    elif kind in (calls.CachedFunction, _NumpyMethod):
        return new_method(found, owner)
    elif kind is types.MethodType:
        return found
    raise unmodelled(f"the descriptor {name}")


def _position_in_tuple(r: Recorder, getter: Obj) -> Plain:
    step = Step(Kind.HOST, _TupleGetter.__reduce__, (getter.step,))
    step = Step(Kind.HOST, _C.item_at, (Step(Kind.HOST, _C.item_at, (step, 1)), 0))
    return Plain(r.pin(Plain(getter.real.__reduce__()[1][0], step)))


def _get_field(
    r: Recorder, descriptor: Shadow, owner: Shadow, name: str, tail: bool
) -> Run[Shadow | None]:
    real = descriptor.real
    definer, name = real.__objclass__, real.__name__
    # A descriptor of a Python class belongs to that class, and goes when it is redefined.
    is_native = _C.native_base(definer) is definer
    if is_native:
        assert isinstance(descriptor, Plain)
        r.pin(descriptor)
    if definer is object and name == "__class__":
        return r.class_of(owner)
    if definer is torch_compat.TensorBase:
        if name == "grad_fn" and isinstance(owner, Tensor) and owner.tensor.is_leaf:
            r.pin((yield from dispatch.get_field(r, owner, "is_leaf", tail)))
            return NONE
        return (yield from dispatch.get_field(r, owner, name, tail))
    if isinstance(owner, Plain):
        if definer is not type:
            raise unmodelled(f"the attribute {name}")
        return r.find(_C.field(r.pin(owner), real), _C.field, owner.real, real)
    assert isinstance(owner, Obj)
    if name == "__dict__" and definer is not type:
        if owner.base is type:  # Its metaclass has inherited this from an ordinary class.
            raise unmodelled("the namespace of this class")
        return attributes_of(r, owner)
    if definer is np.ndarray:
        return arrays.get_field(r, owner, name)
    if definer is _CONTEXT and isinstance(owner, Context) and name == "saved_tensors":
        return (yield from saved.unpack(r, owner, tail))
    if isinstance(owner, Context) and owner.attachment is not None and name in _MARKS:
        raise unmodelled(f"ctx.{name}")  # Autograd has cleared some of them.
    if definer is _CONTEXT and owner.is_new and owner.fields.get(name) is not None:
        return owner.fields[name]
    if owner.is_new and name in getattr(definer, "__match_args__", ()) and is_native:
        return items_of(r, owner).get(r, Plain(definer.__match_args__.index(name)))
    if definer is type and name == "__annotations__" and _has_annotations(owner.real):
        r.guard(_has_annotations, owner.step)
        return classes.field(r, owner, name, descriptor)
    if functions.is_label(owner, name) and name not in owner.fields:
        return functions.first_label(r, owner, name)
    is_readable = type(real) is types.MemberDescriptorType or definer in _READABLE
    if (
        not is_readable
        or (definer is type and name == "__annotations__")
        or (is_native and owner.is_new and name not in owner.fields)
    ):
        raise unmodelled(f"the attribute {name} of a {name_of_type(owner)}")
    if not is_native and not owner.is_new:
        r.touch(owner)
    if name == "__annotations__" and not owner.is_new:
        try:  # They may be evaluated only now, at the first read.
            _C.field(owner.real, real)
        except Exception:
            raise unmodelled("an annotation that can't be evaluated") from None
    return classes.field(r, owner, name, descriptor)


def _has_annotations(cls: type) -> bool:
    """Otherwise a read of them would make them."""
    return type(vars(type)["__dict__"].__get__(cls).get("__annotations__")) is dict


def attributes_of(r: Recorder, owner: Obj) -> Obj | None:
    """Its `__dict__`, if it has one."""
    if owner.attributes is None:
        made: Shadow | None
        if not owner.is_new:
            read = _local_attributes if owner.base is threading.local else _C.instance_dict
            real, step = read(owner.real), Step(Kind.HOST, read, (owner.step,))
            if real is _C.MISSING:
                r.guard(_C.is_same, step, real)
            elif not _C.has_text_keys(real):  # A look-up might call `__eq__`.
                raise unmodelled("an attribute whose name is no string")
            made = NULL if real is _C.MISSING else r.wrap(real, step)
        elif _has_dict(r, owner):
            made = new_dict(r)
            made.fields["<owner>"] = owner
        else:
            made = NULL
        owner.attributes = made  # type: ignore[assignment]
    return owner.attributes if isinstance(owner.attributes, Obj) else None


def _has_dict(r: Recorder, owner: Obj) -> bool:
    cls = r.class_of(owner)
    real = _C.field(cls.real, type.__dict__["__dictoffset__"])
    if isinstance(cls, Plain):
        return bool(real)
    return bool(r.pin(classes.member(r, cls, type, "__dictoffset__") or NONE))  # type: ignore[arg-type]


def _own_entries(r: Recorder, owner: Obj) -> Entries | None:
    attributes = attributes_of(r, owner)
    return None if attributes is None else namespace(r, attributes)


def _own_attribute(r: Recorder, owner: Obj, name: str) -> Shadow | None:
    attributes = owner.attributes
    entries = (type(attributes) is Obj and attributes.content) or _own_entries(r, owner)
    return None if entries is None else entries.named(r, name)


def put(r: Recorder, owner: Shadow, name: str, value: Shadow | None) -> Run[None]:
    """Set an attribute, or delete it if `value` is None."""
    method = classes.special(r, owner, "__delattr__" if value is None else "__setattr__")
    assert method is not None
    arguments = [Plain(name)] if value is None else [Plain(name), value]
    yield from calls.call_method(r, method, owner, arguments)


def put_generically(r: Recorder, owner: Shadow, name: str, value: Shadow | None) -> Run[None]:
    if not isinstance(owner, Obj) or classes.is_class(r, owner):
        raise unmodelled(f"setting {name} on a {name_of_type(owner)}")
    if progress.STALE in owner.fields:
        raise unmodelled("changing a progress bar after an update")
    descriptor = classes.special(r, owner, name)
    if descriptor is not None and not isinstance(descriptor, Plain | Tensor):
        setter = classes.special(r, descriptor, "__delete__" if value is None else "__set__")
        arguments = [owner] if value is None else [owner, value]
        if setter is not None and not isinstance(setter, Plain):
            yield from calls.call(r, setter, [descriptor, *arguments])
            return
        if r.kind(descriptor) is property:
            assert isinstance(descriptor, Obj)
            function = classes.member(r, descriptor, property, "fdel" if value is None else "fset")
            yield from calls.call(r, function or NONE, arguments)
            return
    if descriptor is not None and _is_data_descriptor(r, descriptor):
        if isinstance(owner, Tensor) and classes.is_native(
            r, descriptor, _C.class_entry(owner.base, name)
        ):
            if name != "data" or value is not owner:  # as a `Module.to` with nothing to do sets it
                yield from dispatch.set_field(r, owner, name, value)
        else:
            _put_field(r, descriptor, owner, name, value)
        return
    entries = _own_entries(r, owner)
    if entries is None:
        raise r.error(AttributeError)
    if value is not None:
        entries.set(r, Plain(name), value)
    elif entries.remove(r, Plain(name)) is None:
        raise r.error(AttributeError)


def _put_field(
    r: Recorder, descriptor: Shadow, owner: Obj, name: str, value: Shadow | None
) -> None:
    real = descriptor.real
    if isinstance(owner, Context) and owner.attachment is None and name in _MARKS:
        if value is None or not classes.is_native(r, descriptor, _C.class_entry(_CONTEXT, name)):
            raise unmodelled(f"changing {name}")
        r.kind(value)
        r.put(owner.fields, MATERIALIZES if name == "materialize_grads" else name, value)
        return
    if name == "__dict__" and type(real) is types.GetSetDescriptorType and owner.base is object:
        return replace_attributes(r, owner, descriptor, value or NONE)
    if functions.is_label(owner, name):
        return functions.set_label(r, owner, name, value)
    is_slot = type(real) is types.MemberDescriptorType and not isinstance(r.class_of(owner), Plain)
    if not is_slot or _C.native_base(real.__objclass__) is real.__objclass__ or value is None:
        raise unmodelled(f"setting {name} on a {name_of_type(owner)}")
    if not owner.is_new:
        step = Step(Kind.HOST, _C.field, (owner.step, r.operand(descriptor)))
        r.drop(_C.field(owner.real, real), step)
        r.mark_written(owner)
    r.recomputed.note_write(r, owner, real.__name__)
    r.put(owner.fields, real.__name__, value)
    r.put(r.effects.written_fields, (owner, real.__name__), descriptor)


def replace_attributes(r: Recorder, owner: Obj, descriptor: Shadow, value: Shadow) -> None:
    """For `self.__dict__ = shared`, in an object that the run has made."""
    if not owner.is_new or not isinstance(value, Obj) or r.class_of(value).real is not dict:
        raise unmodelled(f"setting __dict__ on a {name_of_type(owner)}")
    if not set(map(type, namespace(r, value).keys(r) if value.is_new else value.real)) <= {str}:
        raise unmodelled("an attribute whose name is no string")
    if isinstance(owner.attributes, Obj) and owner.attributes.fields.get("<owner>") is owner:
        r.remove(owner.attributes.fields, "<owner>")
    r.recomputed.note_write(r, owner)
    if isinstance(owner.attributes, Obj):
        r.recomputed.note_write(r, owner.attributes.content)
    r.assign(owner, "attributes", value)
    r.put(owner.fields, "__dict__", value)
    r.put(r.effects.written_fields, (owner, "__dict__"), descriptor)
