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


class Owners:
    """A read's first argument is the object that it reads from."""

    def __init__(self) -> None:
        self._indexed = 0
        self._by_identity: dict[int, list[Obj]] = {}
        self._shadows: dict[Step, Obj] = {}
        self._reads_from: dict[Step, list[Step]] = {}

    def parts_read(self, r: Reader, whole: Any) -> list[Obj]:
        """Their reference counts can't tell whether `whole` is their last owner, so it may be."""
        known = r.outside.get(id(whole))
        is_bare_tensor = type(known) is Tensor and known.attributes is None
        is_unread = known is None and type(whole) not in (tuple, frozenset, slice)
        if is_bare_tensor or is_unread or _is_shared(whole):
            return []
        for shadow in r.read_objects[self._indexed :]:
            self._index(shadow)
        self._indexed = len(r.read_objects)
        parts = []
        pending = [one.step for one in self._by_identity.get(id(whole), ()) if one.real is whole]
        for step in pending:
            for read in self._reads_from.get(step, ()) if step is not None else ():
                part = self._shadows.get(read)
                if part is None or part.real is None:
                    pending.append(read)
                elif part.real is not whole and not _is_shared(part.real):
                    pending.append(read)
                    parts.append(part)
        return parts

    def _index(self, shadow: Obj) -> None:
        step = shadow.step
        if step is None or step.late:
            return
        self._by_identity.setdefault(id(shadow.real), []).append(shadow)
        self._shadows[step] = shadow
        if step in self._reads_from:
            return
        self._reads_from[step] = []
        while step.args and isinstance(source := step.args[0], Step):
            if source in self._reads_from:
                self._reads_from[source].append(step)
                return
            self._reads_from[source], step = [step], source


def _is_shared(real: Any) -> bool:
    kind = type(real)
    is_globals = kind is dict and _C.dict_entry(real, "__builtins__") is not _C.MISSING
    return is_globals or any(_C.is_subtype(kind, cls) for cls in _SHARED)
