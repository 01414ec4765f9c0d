"""Weak references and proxies."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects.attributes import referent
from magpy_nb.capture.state.cuts import Cut, Transient
from magpy_nb.capture.state.reader import is_dense
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, WAIT, Obj, Run, Shadow, is_plain
from magpy_nb.capture.values import classes
from magpy_nb.capture.values.stores import MAX_ITEMS
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step

_IN_A_BLOCK = "its function follows a weak reference"
_HAS_GC = 1 << 14  # Py_TPFLAGS_HAVE_GC


@models(weakref.ref)
def _weak_reference(r: Recorder, target: Shadow, /) -> Shadow:
    """Only to an object that the run made, so that the run alone decides how long it lives."""
    is_own = type(target) is Obj and target.is_new
    if not is_own or classes.special(r, target, "__weakref__") is None:
        raise Cut(Reason.UNKNOWN_CALL, "a weak reference")
    made = Transient(weakref.ref, r.frame.checkpoint())
    made.fields["<target>"] = target
    return made


@models(referent)
def _behind_proxy(r: Recorder, proxy: Obj, /) -> Shadow:
    r.recomputed.refuse(_IN_A_BLOCK)
    return _dereference_outside(r, proxy, referent)


@models(vars(weakref.ref)["__call__"])
def _dereference(r: Recorder, reference: Obj, /, *, _tail: bool) -> Run[Shadow]:
    r.recomputed.refuse(_IN_A_BLOCK)
    if not reference.is_new:
        return _dereference_outside(r, reference, weakref.ref.__call__)
    if not _tail:
        raise Cut(Reason.UNKNOWN_CALL, "a weak reference")
    return NONE if (yield WAIT) is None else reference.fields["<target>"] or NONE


def _dereference_outside(r: Recorder, reference: Obj, read: Callable[[Any], Any]) -> Shadow:
    """A replay reads it at the start, so nothing that the run has dropped may have freed it."""
    target, step = read(reference.real), Step(Kind.HOST, read, (reference.step,))
    known = r.outside.get(id(target))
    if target is None or not (known and _is_still_held(r, known.step)):
        _guard_against_drops(r, reference, target, step)
    return r.wrap(target, step)


def _is_still_held(r: Recorder, path: Any) -> bool:
    while isinstance(path, Step):
        if path in r.dropped or path.function in (weakref.ref.__call__, referent):
            return False
        path = path.args[0] if path.args else None
    return True


def _guard_against_drops(r: Recorder, reference: Obj, target: Any, read: Step) -> None:
    shadows = *r.outside.values(), *r.snapshots
    held = [shadow.real for shadow in shadows if shadow.step and shadow.step in r.dropped]
    if is_plain(target) or not _is_out_of_reach(target, *held, *r.memory.dropped_objects()):
        raise Cut(Reason.UNKNOWN_CALL, "a weak reference")
    checked = r.memos.state_reads
    if unchecked := [step for step in r.dropped if step and (reference, step) not in checked]:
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
        hidden = [_hidden_referents(one) for one in owners]
        if any(found is None for found in hidden):
            return False
        objects = (*gc.get_referents(*owners), *(one for found in hidden for one in found or ()))
    return not objects


def _hidden_referents(owner: Any) -> tuple[Any, ...] | None:
    """What it holds and doesn't show to the collector. None if there is no telling."""
    kind = type(owner)
    if kind is np.ndarray:
        return None if owner.dtype.hasobject else (owner.base,)
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        # A history holds saved tensors and hooks. Memory of a fixed size may be an array's.
        if not is_dense(owner) or not owner.is_leaf or not owner.untyped_storage().resizable():
            return None
        return torch_compat.base_of(owner), owner.grad
    if issubclass(kind, torch.Tensor | np.ndarray | torch.autograd.graph.Node):
        return None
    return () if kind.__flags__ & _HAS_GC or kind is object or is_plain(owner) else None
