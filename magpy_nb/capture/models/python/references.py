"""Weak references."""

from __future__ import annotations

import weakref

from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state.cuts import Cut, Transient
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, WAIT, Obj, Run, Shadow
from magpy_nb.capture.values import classes
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Step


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
    """A replay reads it at the start, so the run must still hold the target in some other way."""
    target = r.outside.get(id(weakref.ref.__call__(reference.real)))
    path = target.step if target is not None else None
    if path is None:
        raise Cut(Reason.UNKNOWN_CALL, "a weak reference")
    while isinstance(path, Step):
        if path in r.dropped:
            raise Cut(Reason.UNKNOWN_CALL, "a weak reference")
        path = path.args[0] if path.args else None
    assert target is not None
    return r.read(target.real, weakref.ref.__call__, reference.step)
