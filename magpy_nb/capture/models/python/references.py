"""Weak references."""

from __future__ import annotations

import gc
import weakref
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state.cuts import Cut, Transient
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, WAIT, Obj, Run, Shadow
from magpy_nb.capture.values import classes
from magpy_nb.capture.values.stores import MAX_ITEMS
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step


@models(weakref.ref)
def _weak_reference(r: Recorder, target: Shadow, /) -> Shadow:
    """Only to an object that the run made, so that the run alone decides how long it lives."""
    is_own = type(target) is Obj and target.is_new
    if not is_own or classes.special(r, target, "__weakref__") is None:
        raise Cut(Reason.UNKNOWN_CALL, "a weak reference")
    made = Transient(weakref.ref, r.frame.checkpoint())
    made.fields["<target>"] = target
    return made


@models(vars(weakref.ref)["__call__"])
def _dereference(r: Recorder, reference: Obj, /, *, _tail: bool) -> Run[Shadow]:
    if not reference.is_new:
        return _dereference_outside(r, reference)
    if not _tail:
        raise Cut(Reason.UNKNOWN_CALL, "a weak reference")
    return NONE if (yield WAIT) is None else reference.fields["<target>"] or NONE


def _dereference_outside(r: Recorder, reference: Obj) -> Shadow:
    """A replay reads it at the start, so nothing that the run has dropped may have freed it."""
    target = weakref.ref.__call__(reference.real)
    known = r.outside.get(id(target))
    if target is None or not (known and _is_still_held(r, known.step)):
        _guard_against_drops(r, reference, target)
    return r.read(target, weakref.ref.__call__, reference.step)


def _is_still_held(r: Recorder, path: Any) -> bool:
    while isinstance(path, Step):
        if path in r.dropped or path.function is weakref.ref.__call__:
            return False
        path = path.args[0] if path.args else None
    return True


def _guard_against_drops(r: Recorder, reference: Obj, target: Any) -> None:
    shadows = *r.outside.values(), *r.snapshots
    held = [shadow.real for shadow in shadows if shadow.step and shadow.step in r.dropped]
    if target is None or not _is_out_of_reach(target, *held, *r.memory.dropped_objects()):
        raise Cut(Reason.UNKNOWN_CALL, "a weak reference")
    checked = r.memos.state_reads
    if unchecked := [step for step in r.dropped if step and (reference, step) not in checked]:
        read = Step(Kind.HOST, weakref.ref.__call__, (reference.step,))
        r.guard(_is_out_of_reach, read, *unchecked)
        checked.update(((reference, step), NONE) for step in unchecked)


def _is_out_of_reach(target: Any, *objects: Any) -> bool:
    """False where that would take long to tell. No class is freed at once, so none is entered."""
    seen: set[int] = set()
    while objects and len(seen) <= MAX_ITEMS:
        fresh = {id(one): one for one in objects if id(one) not in seen}
        if id(target) in fresh:
            return False
        seen.update(fresh)
        owners = [one for one in fresh.values() if not _C.is_subtype(type(one), type)]
        objects = tuple(gc.get_referents(*owners))
    return not objects
