"""Lists, tuples and slices."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch

from magpy_nb.capture.models.python.objects import boolean, new_instance
from magpy_nb.capture.natives.table import methods, models
from magpy_nb.capture.objects import iteration, operators
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import (
    FALSE,
    NONE,
    TRUE,
    Obj,
    Plain,
    Run,
    Shadow,
    Shape,
    new_object,
)
from magpy_nb.capture.values import classes, host
from magpy_nb.capture.values.iterators import Iterator, SequenceIterator
from magpy_nb.capture.values.stores import MAX_ITEMS, Items, items_of, new_sequence
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step


@models(slice)
def new_slice(r: Recorder, first: Shadow, /, *rest: Shadow) -> Shadow:
    start, stop, step = (NONE, first, NONE) if not rest else (first, *rest, NONE)[:3]
    return new_object(slice, start=start, stop=stop, step=step)


@models(list)
def _list(r: Recorder, iterable: Shadow | None = None, /) -> Run[Shadow]:
    return new_sequence(list, (yield from iteration.unpack(r, iterable, True)) if iterable else [])


@models(tuple)
def _tuple(r: Recorder, iterable: Shadow | None = None, /) -> Run[Shadow]:
    if iterable is not None and r.class_of(iterable).real is tuple:
        return iterable
    return new_sequence(tuple, (yield from iteration.unpack(r, iterable, True)) if iterable else [])


@models(torch.Size)
def _size(r: Recorder, iterable: Shadow | None = None, /) -> Run[Shadow]:
    sizes = new_sequence(tuple, (yield from iteration.unpack(r, iterable)) if iterable else [])
    return host.compute(r, torch.Size, [sizes])


@models(tuple.__new__)
def _new_tuple(r: Recorder, cls: Shadow, iterable: Shadow | None = None, /) -> Run[Shadow]:
    if r.layout_of(cls) is not tuple:
        raise unmodelled(f"making a {cls.real.__name__}")
    made = new_instance(r, cls)
    made.content = Items(made, (yield from iteration.unpack(r, iterable, True)) if iterable else [])
    return made


@models(list.__init__)
def _init(r: Recorder, owner: Shadow, iterable: Shadow | None = None, /) -> Run[None]:
    items_of(r, owner).replace(r, [])
    if iterable is not None:
        yield from extend(r, owner, iterable)


def _all(r: Recorder, sequence: Shadow) -> list[Shadow]:
    if isinstance(sequence, Shape):
        return list(sequence.parts)
    if isinstance(sequence, Plain) and r.kind(sequence) is torch.Size:
        return list(map(Plain, r.pin(sequence)))
    return items_of(r, sequence).all(r)


def _base(r: Recorder, sequence: Shadow) -> type:
    return list if issubclass(r.kind(sequence), list) else tuple


def _is_tuple(r: Recorder, sequence: Shadow) -> bool:
    """An operation that would give an equal tuple gives the very same one."""
    return r.class_of(sequence).real is tuple


def _position(r: Recorder, index: Shadow) -> Run[Any]:
    """An integer or a slice, as a constant."""
    if r.kind(index) is not slice:
        return r.pin((yield from operators.as_index(r, index)))
    parts = [r.pin(part) for part in host.slice_parts(r, index)]
    if not all(part is None or isinstance(part, int) for part in parts) or parts[2] == 0:
        raise Cut(Reason.RAISES, "a slice")
    return slice(*parts)


@methods("__len__", list, tuple)
def _len(r: Recorder, sequence: Shadow, /) -> Shadow:
    return items_of(r, sequence).size(r)


@methods("__iter__", list, tuple)
def _iter(r: Recorder, sequence: Shadow, /) -> Shadow:
    return SequenceIterator(r, sequence)


@methods("__getitem__", list, tuple)
def _getitem(r: Recorder, sequence: Shadow, index: Shadow, /) -> Run[Shadow]:
    if r.kind(index) is slice:
        if _is_moving_window(r, sequence, index):
            return _through_window(r, sequence, index)
        window = yield from _position(r, index)
        every = _all(r, sequence)
        if window.indices(len(every)) == (0, len(every), 1) and _is_tuple(r, sequence):
            return sequence
        return new_sequence(_base(r, sequence), every[window])
    items, position = items_of(r, sequence), (yield from operators.as_index(r, index))
    is_table = not items.has_unread and all(isinstance(item, Plain) for item in items.known)
    if is_table and -len(items.known) <= position.real < len(items.known) and r.varies(position):
        return host.compute(r, operator.getitem, [new_sequence(tuple, items.known), position])
    item = items.get(r, position)
    if item is None:
        raise r.error(IndexError)
    return item


def _is_moving_window(r: Recorder, sequence: Shadow, index: Shadow) -> bool:
    """Whether this takes a batch from a list, as `data[i : i + n]` does."""
    items, parts = items_of(r, sequence), host.slice_parts(r, index)
    if r.kind(sequence) is not list or not items.has_unread or items.known or parts[2] is not NONE:
        return False
    bounds = [part for part in parts if isinstance(part, Plain) and r.kind(part) is int]
    is_basic = all(part in bounds or part is NONE for part in parts)
    is_early = not any(bound.step is not None and bound.step.late for bound in bounds)
    return is_basic and is_early and any(map(r.varies, bounds))


def _through_window(r: Recorder, sequence: Shadow, index: Shadow) -> Shadow:
    """Only the number of items is a constant, and no other item of the list is read."""
    window, operand = host.Operands(r)(index)
    taken = Step(Kind.HOST, list.__getitem__, (sequence.step, operand))
    batch = r.read(tuple(list.__getitem__(sequence.real, window)), tuple, taken)
    assert isinstance(batch, Obj)
    batch.fields["<volatile>"] = None
    return new_sequence(list, items_of(r, batch).all(r))


@models(list.__setitem__, list.__delitem__)
def _setitem(r: Recorder, owner: Shadow, index: Shadow, value: Any = None, /) -> Run[None]:
    position = yield from _position(r, index)
    if value is not None and isinstance(position, slice):
        size = len(_all(r, owner))
        value = yield from iteration.unpack(r, value, True)
        if len(_all(r, owner)) != size:
            raise unmodelled("a list that changes while a slice of it is assigned")
    size = len(_all(r, owner))
    if isinstance(position, int) and -size <= position < size:
        start = position % size
        items_of(r, owner).splice(r, start, start + 1, [] if value is None else [value])
        return
    items = _all(r, owner)[:]
    try:
        if value is None:
            del items[position]
        else:
            items[position] = value
    except (IndexError, ValueError):
        raise Cut(Reason.RAISES, "changing a list") from None
    items_of(r, owner).replace(r, items)


@models(list.append)
def _append(r: Recorder, owner: Shadow, item: Shadow, /) -> None:
    items_of(r, owner).append(r, item)


@models(list.extend)
def extend(r: Recorder, owner: Shadow, iterable: Shadow, /) -> Run[None]:
    items = items_of(r, owner)
    if not isinstance(iterable, Iterator):
        return (yield from iteration.drain(r, iterable, functools.partial(items.append, r), True))
    while (following := (yield from iterable.advance(r))) is not None:
        items.append(r, following)


@models(list.__iadd__)
def _iadd(r: Recorder, owner: Shadow, iterable: Shadow, /) -> Run[Shadow]:
    _refuse_reflection(r, iterable, "__radd__")
    yield from extend(r, owner, iterable)
    return owner


def _refuse_reflection(r: Recorder, other: Shadow, name: str) -> None:
    """The other operand's method comes before a sequence's own."""
    if classes.special(r, other, name) is not None and r.kind(other) is not torch.Size:
        raise unmodelled(f"a list and a {name_of_type(other)} in one operation")


@methods("__add__", list, tuple)
def _add(r: Recorder, left: Shadow, right: Shadow, /) -> Shadow:
    _refuse_reflection(r, right, "__radd__")
    if not issubclass(r.kind(right), _base(r, left)) or r.kind(right) is torch.Size:
        raise unmodelled(f"adding a {name_of_type(right)} to a sequence")
    first, second = _all(r, left), _all(r, right)
    if not first and _is_tuple(r, right):
        return right
    if not second and _is_tuple(r, left):
        return left
    return new_sequence(_base(r, left), first + second)


@methods("__mul__", list, tuple)
@methods("__rmul__", list, tuple)
def _mul(r: Recorder, sequence: Shadow, count: Shadow, /) -> Shadow:
    items = _all(r, sequence)
    if r.kind(count) not in (int, bool) or len(items) * r.pin(count) > MAX_ITEMS:
        raise unmodelled("this repetition of a sequence")
    if count.real == 1 and _is_tuple(r, sequence):
        return sequence
    return new_sequence(_base(r, sequence), items * count.real)


@models(list.insert)
def _insert(r: Recorder, owner: Shadow, index: Shadow, item: Shadow, /) -> Run[None]:
    position, items = r.pin((yield from operators.as_index(r, index))), _all(r, owner)
    start = slice(position).indices(len(items))[1]
    items_of(r, owner).splice(r, start, start, [item])


@models(list.pop)
def _pop(r: Recorder, owner: Shadow, index: Shadow | None = None, /) -> Run[Shadow]:
    position = -1 if index is None else r.pin((yield from operators.as_index(r, index)))
    items = _all(r, owner)
    if not -len(items) <= position < len(items):
        raise r.error(IndexError)
    item, start = items[position], position % len(items)
    items_of(r, owner).splice(r, start, start + 1, [])
    return item


@models(list.clear)
def _clear(r: Recorder, owner: Shadow, /) -> None:
    items_of(r, owner).replace(r, [])


@models(list.reverse)
def _reverse(r: Recorder, owner: Shadow, /) -> None:
    items_of(r, owner).replace(r, _all(r, owner)[::-1])


@models(list.copy)
def _copy(r: Recorder, owner: Shadow, /) -> Shadow:
    return new_sequence(list, _all(r, owner))


def _live(r: Recorder, sequence: Shadow) -> Iterable[Shadow]:
    """Its items, though comparing one of them may change it."""
    position = 0
    while position < len(items := _all(r, sequence)):
        yield items[position]
        position += 1


def _search(r: Recorder, sequence: Shadow, wanted: Shadow) -> Run[int | None]:
    for position, item in enumerate(_live(r, sequence)):
        if (yield from operators.equal(r, item, wanted)):
            return position
    return None


@methods("__contains__", list, tuple)
def _contains(r: Recorder, sequence: Shadow, item: Shadow, /) -> Run[Shadow]:
    if isinstance(item, Plain) and r.kind(item) is str:
        r.pin(item)
    return boolean((yield from _search(r, sequence, item)) is not None)


@methods("index", list, tuple)
def _index(r: Recorder, sequence: Shadow, item: Shadow, /) -> Run[Shadow]:
    position = yield from _search(r, sequence, item)
    if position is None:
        raise r.error(ValueError)
    return Plain(position)


@methods("count", list, tuple)
def _count(r: Recorder, sequence: Shadow, wanted: Shadow, /) -> Run[Shadow]:
    count = 0
    for item in _live(r, sequence):
        count += yield from operators.equal(r, item, wanted)
    return Plain(count)


@models(list.remove)
def _remove(r: Recorder, owner: Shadow, item: Shadow, /) -> Run[None]:
    yield from _setitem(r, owner, (yield from _index(r, owner, item)))


@methods("__eq__", list, tuple)
def _eq(r: Recorder, left: Shadow, right: Shadow, /) -> Run[Shadow]:
    if not issubclass(r.kind(right), _base(r, left)):
        return operators.NOT_IMPLEMENTED
    # Lists compare their lengths first, and tuples last.
    if len(_all(r, left)) != len(_all(r, right)) and _base(r, left) is list:
        return FALSE
    for pair in zip(_live(r, left), _live(r, right), strict=False):
        if not (yield from operators.equal(r, *pair)):
            return FALSE
    return boolean(len(_all(r, left)) == len(_all(r, right)))


@methods("__ne__", list, tuple)
def _ne(r: Recorder, left: Shadow, right: Shadow, /) -> Run[Shadow]:
    answer = yield from _eq(r, left, right)
    return FALSE if answer is TRUE else TRUE if answer is FALSE else answer
