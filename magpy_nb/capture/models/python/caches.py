"""Functions under `functools.cache` or `lru_cache`."""

from __future__ import annotations

import functools
import gc
import types
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import calls
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, WAIT, Obj, Run, Shadow
from magpy_nb.capture.values import classes, host
from magpy_nb.capture.values.stores import items_of
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step


@models(vars(calls.CachedFunction)["__call__"])
def _call_cached(
    r: Recorder, cache: Obj, /, *args: Shadow, _tail: bool, **kwargs: Shadow
) -> Run[Shadow]:
    """A read of the cache. The call is repeated as an effect, so that it counts as a hit."""
    positional = [_cache_key(r, value) for value in args]
    named = {name: _cache_key(r, value) for name, value in kwargs.items()}
    parts: list[tuple[Any, Any]] = (
        [*positional, (_keyword_mark(), _keyword_mark())] if named else positional[:]
    )
    for name, pair in named.items():
        parts += [(name, name), pair]
    key = tuple(real for real, _ in parts)
    if _holds_a_mutable(key):
        raise Cut(Reason.RAISES, "a cached function")
    r.frame.is_tolerant = True
    if _C.cached_result(cache.real, key) is _C.MISSING and _tail:
        yield WAIT
    real = _C.cached_result(cache.real, key)
    if real is _C.MISSING:
        raise Cut(Reason.UNKNOWN_CALL, "a cached function")
    operands = [operand for _, operand in (*positional, *named.values())]
    r.push(r.effects.calls, (_C.call_with_keywords, cache.step, tuple(named), *operands))
    step = Step(Kind.HOST, _C.make_tuple, tuple(operand for _, operand in parts))
    return r.find(real, _C.cached_result, cache.step, step) or NONE


@functools.cache
def _keyword_mark() -> object:
    """In the keys of every cache, this object stands between the two kinds of arguments."""
    sample: Any = functools.cache(dict)
    sample(name=None)
    tables = (part for part in gc.get_referents(sample) if type(part) is dict)
    return next(key[0] for table in tables for key in table if type(key) is tuple)


def _holds_a_mutable(value: Any) -> bool:
    kind = type(value)
    return any(map(_holds_a_mutable, value)) if kind is tuple else kind in (list, dict, slice)


def _cache_key(r: Recorder, value: Shadow) -> tuple[Any, Any]:
    if host.is_data(r, value):
        return host.Operands(r, pin=True)(value)
    if r.class_of(value).real is tuple:
        pairs = [_cache_key(r, item) for item in items_of(r, value).all(r)]
        operands = tuple(operand for _, operand in pairs)
        return tuple(real for real, _ in pairs), Step(Kind.HOST, _C.make_tuple, operands)
    if type(value) is Obj and value.is_new and value.base is types.GenericAlias:
        parts = [_cache_key(r, value.fields[name] or NONE) for name in ("origin", "arguments")]
        reals, operands = zip(*parts, strict=True)
        return types.GenericAlias(*reals), Step(Kind.HOST, types.GenericAlias, operands)
    if not classes.inherits(r, r.class_of(value), object, "__hash__", "__eq__"):
        raise unmodelled(f"a {name_of_type(value)} as a key")
    return value.real, r.operand(value)
