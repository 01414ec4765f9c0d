"""Questions about the interpreter's own state: the exception in hand, and what can be imported."""

from __future__ import annotations

import importlib.util
import operator
import sys
import types
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.code.libraries import Treatment, is_installed, treatment_of
from magpy_nb.capture.natives.folding import attempt
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state.cuts import Cut, Transient, unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, Shadow
from magpy_nb.capture.values.stores import new_sequence
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step

_find_spec = importlib.util.find_spec


@models(sys.exception)
def _exception(r: Recorder) -> Shadow:
    r.recomputed.refuse("its function asks for the exception in hand")
    if r.handled is not None:
        return r.handled
    if sys.exception() is not None:
        raise unmodelled("an exception from outside")
    r.guard(_C.is_same, Step(Kind.HOST, sys.exception, (), "the exception in hand"), None)
    return NONE


@models(sys.exc_info)
def _exc_info(r: Recorder) -> Shadow:
    exception = _exception(r)
    if not isinstance(exception, Transient):
        return new_sequence(tuple, [NONE] * 3)
    traceback = Transient(types.TracebackType, exception.birth)
    return new_sequence(tuple, [r.class_of(exception), exception, traceback])


@models(_find_spec)
def _search(r: Recorder, name: Shadow, /) -> Shadow:
    """A replay searches again. A dotted name would import its parent."""
    searched = vars(sys), sys.modules, sys.path, sys.meta_path, sys.path_importer_cache
    is_changed = any(owner.real is part for owner in r.effects.written for part in searched)
    if r.kind(name) is not str or "." in r.pin(name) or is_changed or not _has_usual_finders():
        raise Cut(Reason.UNKNOWN_CALL, "this find_spec()")
    r.frame.is_tolerant = True
    key = _find_spec, name.real
    if key in r.memos.state_reads:
        return NONE
    r.guard(operator.truth, Step(Kind.HOST, _has_usual_finders, (), "the import finders"))
    spec = attempt(_find_spec, (), name.real)
    step = Step(Kind.HOST, _find_spec, (name.real,))
    if spec is not None:
        r.guard(operator.is_not, step, None)
        return r.wrap(spec, step)
    r.guard(_C.is_same, step, None)
    r.memos.state_reads[key] = NONE
    return NONE


def _has_usual_finders() -> bool:
    """Python's and those of installed packages. The user's own might count or show its calls."""
    return all(map(_is_usual, sys.meta_path))


def _is_usual(finder: Any) -> bool:
    code = getattr(getattr(finder, "find_spec", None), "__code__", None)
    return code is not None and (
        treatment_of(code.co_filename) is not Treatment.REGION or is_installed(code.co_filename)
    )
