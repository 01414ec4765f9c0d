"""Writes to a class's attributes, as in `Layer.calls += 1`."""

from __future__ import annotations

import gc
from typing import Any, NamedTuple

from magpy_nb.capture.state.cuts import unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Obj, Plain, Shadow
from magpy_nb.capture.values import classes
from magpy_nb.ir.steps import Kind, Step

_NAMESPACE = vars(type)["__dict__"]


class _Entry(NamedTuple):
    """Stands for a descriptor, so that the write is an effect as one to a slot is."""

    name: str

    def __set__(self, cls: type, value: Any) -> None:
        type.__setattr__(cls, self.name, value)


def write(r: Recorder, cls: Shadow, name: str, value: Shadow) -> None:
    if not isinstance(cls, Obj) or name.startswith("__") or classes.special(r, cls, name):
        raise unmodelled(f"setting {name} on this class")
    is_listed = id(gc.get_referents(_NAMESPACE.__get__(cls.real))[0]) in r.outside
    if is_listed or classes.is_immutable(r, cls) or r.class_writes.get(name, cls) is not cls:
        raise unmodelled(f"setting {name} on this class")
    r.recomputed.note_write(r, cls)
    r.recomputed.note_untracked_change(r)
    if name not in r.class_writes:
        r.drop(_own_entry(cls.real, name), Step(Kind.HOST, _own_entry, (cls.step, name)))
        r.put(r.class_writes, name, cls)
    r.put(cls.fields, classes.written_entry(name), value)
    r.put(r.effects.written_fields, (cls, classes.written_entry(name)), Plain(_Entry(name)))


def _own_entry(cls: type, name: str) -> Any:
    return _NAMESPACE.__get__(cls).get(name)
