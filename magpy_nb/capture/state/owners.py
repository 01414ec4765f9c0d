"""Finds the objects that a trace has read out of another, and so keeps alive in its stead."""

from __future__ import annotations

import types
import weakref
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.state.reader import Reader
from magpy_nb.capture.state.shadows import Obj, Tensor
from magpy_nb.ir.steps import Step

# What is read through one of these outlives whatever referred to it.
_SHARED = type, types.ModuleType, weakref.ref, *weakref.ProxyTypes


def parts_read(r: Reader, whole: Any) -> list[Obj]:
    """Their reference counts can't tell whether `whole` is their last owner, so it may be."""
    known = r.outside.get(id(whole))
    is_bare_tensor = type(known) is Tensor and known.attributes is None
    if is_bare_tensor or (known is None and type(whole) not in (tuple, frozenset, slice)):
        return []
    shadows = [one for one in (*r.outside.values(), *r.snapshots) if isinstance(one, Obj)]
    inside = {one.step: False for one in shadows if _is_shared(one.real)}
    inside |= {one.step: True for one in shadows if one.real is whole and one.step not in inside}
    return [one for one in shadows if one.real is not whole and _is_inside(one.step, inside)]


def _is_shared(real: Any) -> bool:
    kind = type(real)
    is_globals = kind is dict and _C.dict_entry(real, "__builtins__") is not _C.MISSING
    return is_globals or any(_C.is_subtype(kind, cls) for cls in _SHARED)


def _is_inside(step: Any, inside: dict[Step | None, bool]) -> bool:
    """A read's first argument is the object that it reads from."""
    path = []
    while isinstance(step, Step) and not step.late and step not in inside:
        path.append(step)
        step = step.args[0] if step.args else None
    is_inside = isinstance(step, Step) and inside.get(step, False)
    inside.update(dict.fromkeys(path, is_inside))
    return is_inside
