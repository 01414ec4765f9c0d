"""The iteration protocol: `iter`, `next` and unpacking."""

from __future__ import annotations

import os
import types
from collections.abc import Callable, Sequence

import torch

from magpy_nb.capture.objects import calls
from magpy_nb.capture.state.cuts import Cut, Raised, unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Obj, Plain, Run, Shadow, Shape
from magpy_nb.capture.values import classes, host
from magpy_nb.capture.values.iterators import Item, Iterator, SequenceIterator
from magpy_nb.capture.values.stores import MAX_ITEMS, items_of, new_sequence
from magpy_nb.ir.reasons import Reason


def iterate(r: Recorder, iterable: Shadow) -> Run[Shadow]:
    if isinstance(iterable, Iterator):
        return iterable
    if isinstance(iterable, Shape):
        return SequenceIterator(r, new_sequence(tuple, iterable.parts))
    if isinstance(iterable, Plain) and r.kind(iterable) in (range, torch.Size, str, bytes):
        return SequenceIterator(r, iterable)
    iterator = yield from calls.call_special(r, iterable, "__iter__")
    if not isinstance(iterator, Iterator) and classes.special(r, iterator, "__next__") is None:
        raise Cut(Reason.RAISES, "iter()")
    return iterator


def iterate_all(r: Recorder, iterables: Sequence[Shadow]) -> Run[list[Shadow]]:
    iterators = []
    for iterable in iterables:
        iterators.append((yield from iterate(r, iterable)))
    return iterators


def advance(r: Recorder, iterator: Shadow) -> Item:
    if isinstance(iterator, Iterator):
        return (yield from iterator.advance(r))
    method = classes.special(r, iterator, "__next__")
    if not isinstance(method, Obj):
        raise Cut(Reason.UNKNOWN_CALL, f"next() of a {name_of_type(iterator)}")
    try:
        return (yield from calls.call_method(r, method, iterator, []))
    except Raised as raised:
        if not issubclass(raised.exception.base, StopIteration):
            raise
    return None


def unpack(r: Recorder, iterable: Shadow, asks_length: bool = False) -> Run[list[Shadow]]:
    """All the items. `asks_length` is for the natives that first ask how much room they need."""
    items: list[Shadow] = []
    yield from drain(r, iterable, items.append, asks_length)
    return items


def drain(
    r: Recorder, iterable: Shadow, take: Callable[[Shadow], None], asks_length: bool = False
) -> Run[None]:
    """Take each item before the next is asked for, which may read what was done, or raise."""
    kind, cls = r.kind(iterable), r.class_of(iterable)
    if isinstance(iterable, Obj) and issubclass(kind, list | tuple) and isinstance(cls, Plain):
        for known in items_of(r, iterable).all(r)[:]:
            take(known)
        return
    if asks_length and not isinstance(classes.lookup(r, cls, "__len__"), Plain | None):
        # Whether __len__ or __iter__ comes first differs between natives, and between versions.
        r.frame.ignored_calls += (_quiet_length(r, iterable),)
    iterator = yield from iterate(r, iterable)
    for _ in range(MAX_ITEMS + 1):
        if (item := (yield from advance(r, iterator))) is None:
            return
        take(item)
    raise Cut(Reason.TOO_LONG, f"{MAX_ITEMS} items")


def _quiet_length(r: Recorder, sized: Shadow) -> types.CodeType:
    """The code of its `__len__`, if that is torch's own and so has no effect."""
    method = classes.special(r, sized, "__len__")
    if isinstance(method, Obj) and classes.is_function(r, method):
        code: types.CodeType = calls.code_of(r, method).real
        if code.co_filename.startswith(torch.__path__[0] + os.sep):
            return code
    raise unmodelled(f"unpacking a {name_of_type(sized)}")


def count_from(r: Recorder, start: Shadow, offset: int) -> Shadow:
    return host.compute(r, int.__add__, [start, Plain(offset)])
