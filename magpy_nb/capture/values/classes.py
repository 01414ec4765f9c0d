"""Questions about classes. A Python class is guarded by the answers, not by its identity."""

from __future__ import annotations

import abc
import inspect
import operator
import types
from collections import OrderedDict
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.state.cuts import unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Obj, Plain, Shadow, is_plain
from magpy_nb.ir.steps import Kind, Step

_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_PLAIN_DICTS = dict, OrderedDict
_FLAGS = type.__dict__["__flags__"]


def lookup(r: Recorder, cls: Shadow, name: str) -> Shadow | None:
    """What the class or one of its bases defines under this name."""
    if name in r.class_writes and is_subclass(r, cls, r.class_writes[name]):
        if cls is not r.class_writes[name]:
            raise unmodelled(f"{name} of a subclass, after a write to it,")
        return cls.fields[written_entry(name)]
    if type(cls) is not Plain and isinstance(cls, Obj):
        if cls.content is None:
            cls.content = {}
        known, key = cls.content, name
    else:
        known, key = r.memos.fixed_lookups, (id(r.pin(cls)), name)  # type: ignore[assignment]
    if key not in known:
        real = _C.class_entry(cls.real, name)
        if isinstance(cls, Plain) and _FLAGS.__get__(cls.real) & _IMMUTABLE and is_plain(real):
            known[key] = None if real is _C.MISSING else Plain(real)
        else:
            known[key] = r.find(real, _C.class_entry, r.operand(cls), name)
    found: Shadow | None = known[key]
    return found


def written_entry(name: str) -> str:
    """The field of a class's shadow that holds what the run has written under this name."""
    return f"<entry {name}>"


def special(r: Recorder, value: Shadow, name: str) -> Shadow | None:
    return lookup(r, r.class_of(value), name)


def inherited(r: Recorder, cls: Shadow, start: Shadow, name: str) -> Shadow | None:
    """What `super(start, instance of cls)` finds."""
    if name in r.class_writes:
        raise unmodelled(f"super().{name}, after a write to it,")
    key = r.operand(cls), r.operand(start), name
    if key not in r.memos.fixed_lookups:
        real = _C.inherited_entry(cls.real, start.real, name)
        r.memos.fixed_lookups[key] = r.find(real, _C.inherited_entry, *key)
    return r.memos.fixed_lookups[key]


def inherits(r: Recorder, cls: Shadow, base: type, *names: str) -> bool:
    """Whether the class has left these methods of a native class as they are."""
    return all(is_native(r, lookup(r, cls, name), _C.class_entry(base, name)) for name in names)


def is_native(r: Recorder, found: Shadow | None, native: Any) -> bool:
    if found is None:
        return native is _C.MISSING
    if isinstance(found, Plain):
        return r.pin(found) is native
    r.kind(found)
    return False


def is_abstract(r: Recorder, cls: Shadow) -> bool:
    return _has_flag(r, cls, inspect.TPFLAGS_IS_ABSTRACT)


def is_immutable(r: Recorder, cls: Shadow) -> bool:
    return _has_flag(r, cls, _IMMUTABLE)


def _has_flag(r: Recorder, cls: Shadow, flag: int) -> bool:
    """Only a no is guarded."""
    outcome, key = bool(_FLAGS.__get__(cls.real) & flag), f"<without flag {flag}>"
    if isinstance(cls, Obj) and not outcome and key not in cls.fields:
        cls.fields[key] = None
        flags = Step(Kind.HOST, _C.field, (cls.step, _FLAGS))
        r.guard(_C.is_falsy, Step(Kind.HOST, operator.and_, (flags, flag)))
    return outcome


def is_class(r: Recorder, value: Shadow) -> bool:
    return issubclass(r.kind(value), type)


def is_subclass(r: Recorder, cls: Shadow, base: Shadow) -> bool:
    """By inheritance alone."""
    if cls is base:
        return True
    key = (
        r.pin(cls) if type(cls) is Plain else r.operand(cls),
        r.pin(base) if type(base) is Plain else r.operand(base),
    )
    outcome = _C.is_subtype(cls.real, base.real)
    if not (type(cls) is type(base) is Plain or key in r.memos.known_subclasses):
        r.memos.known_subclasses.add(key)
        r.expect(outcome, _C.is_subtype, *key)
    return outcome


def is_virtual_subclass(r: Recorder, cls: Shadow, base: Shadow) -> bool:
    """Of an abstract base class, which answers from its own cache."""
    r.frame.is_tolerant = True
    check: Any = abc._abc_subclasscheck  # type: ignore[attr-defined]
    return r.expect(check(base.real, cls.real), check, r.operand(base), r.operand(cls))


def is_function(r: Recorder, value: Shadow) -> bool:
    return r.kind(value) is types.FunctionType


def is_plain_dict(r: Recorder, value: Shadow) -> bool:
    cls = r.class_of(value)
    return isinstance(cls, Plain) and r.pin(cls) in _PLAIN_DICTS


def member(r: Recorder, owner: Obj, cls: type, name: str) -> Shadow | None:
    """A field that a native class gives its instances."""
    if name in owner.fields and r.recomputed.open is None:
        return owner.fields[name]
    return field(r, owner, name, Plain(_C.class_entry(cls, name)))


def field(r: Recorder, owner: Obj, name: str, descriptor: Shadow) -> Shadow | None:
    r.recomputed.note_read(owner, name)
    if name not in owner.fields and not owner.is_new:
        real = _C.field(owner.real, descriptor.real)
        owner.fields[name] = r.find(real, _C.field, owner.step, r.operand(descriptor))
    return owner.fields.get(name)
