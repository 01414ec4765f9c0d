"""Builtins that make or consume iterators."""

from __future__ import annotations

import functools
import itertools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch

from magpy_nb.capture.models.python.mappings import members
from magpy_nb.capture.natives import unseen
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import calls, iteration, operators
from magpy_nb.capture.objects.iteration import advance, iterate, iterate_all, unpack
from magpy_nb.capture.state.cuts import Cut, Raised, unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import FALSE, NONE, TRUE, Obj, Plain, Run, Shadow, Tensor
from magpy_nb.capture.tensors import dispatch
from magpy_nb.capture.values import classes, host
from magpy_nb.capture.values.identity import identical
from magpy_nb.capture.values.iterators import Derived, Generator, Item, SequenceIterator
from magpy_nb.capture.values.operator_table import OPERATORS
from magpy_nb.capture.values.stores import items_of, new_sequence
from magpy_nb.ir.graph import Op
from magpy_nb.ir.reasons import Reason

_ENDED = "<ended>"
_SEQUENCES: tuple[Any, ...] = ([], (), "", range(0), torch.Size())
_REVERSED = {type(sample): type(reversed(sample)) for sample in _SEQUENCES}


@models(iter)
def _iter(r: Recorder, iterable: Shadow, /) -> Run[Shadow]:
    return (yield from iterate(r, iterable))


@models(next)
def _next(r: Recorder, iterator: Shadow, default: Shadow | None = None, /) -> Run[Shadow]:
    item = (yield from advance(r, iterator)) or default
    if item is None:
        raise r.error(StopIteration)
    return item


@models(types.GeneratorType.send)
def _send(r: Recorder, generator: Shadow, value: Shadow, /) -> Run[Shadow]:
    if not isinstance(generator, Generator):
        raise Cut(Reason.UNKNOWN_CALL, "send() to a generator from outside")
    item = yield from generator.send(r, value)
    if item is None:
        raise r.error(StopIteration)
    return item


def _advance_all(r: Recorder, iterators: list[Shadow]) -> Run[list[Shadow]]:
    """Stops at the first that is exhausted."""
    items: list[Shadow] = []
    for iterator in iterators:
        item = yield from advance(r, iterator)
        if item is None:
            break
        items.append(item)
    return items


@models(enumerate)
def _enumerate(r: Recorder, iterable: Shadow, start: Shadow | None = None) -> Run[Shadow]:
    first = Plain(0) if start is None else (yield from operators.as_index(r, start))
    iterator = yield from iterate(r, iterable)

    def following(r: Recorder, made: Derived) -> Item:
        assert made.arguments is not None
        item, count = (yield from advance(r, iterator)), made.arguments[1]
        if item is None:
            return None
        r.assign(made, "arguments", [iterator, iteration.count_from(r, count, 1)])
        return new_sequence(tuple, [count, item])

    return Derived(r, enumerate, following, [iterator, iteration.count_from(r, first, 0)])


@models(zip)
def _zip(r: Recorder, *iterables: Shadow, strict: Shadow = FALSE) -> Run[Shadow]:
    is_strict = yield from operators.truth(r, strict)
    iterators = yield from iterate_all(r, iterables)

    def following(r: Recorder, made: Derived) -> Item:
        items = yield from _advance_all(r, iterators)
        if iterators and len(items) == len(iterators):
            return new_sequence(tuple, items)
        for other in iterators[1:] if is_strict else ():
            if items or (yield from advance(r, other)) is not None:
                raise Cut(Reason.RAISES, "zip()")
        return None

    return Derived(r, zip, following, iterators, {"strict": is_strict})


@models(map)
def _map(r: Recorder, function: Shadow, first: Shadow, /, *others: Shadow) -> Run[Shadow]:
    iterators = yield from iterate_all(r, (first, *others))

    def following(r: Recorder, made: Derived) -> Item:
        items = yield from _advance_all(r, iterators)
        return (yield from calls.call(r, function, items)) if len(items) == len(iterators) else None

    return Derived(r, map, following, [function, *iterators])


@models(filter)
def _filter(r: Recorder, test: Shadow, iterable: Shadow, /) -> Run[Shadow]:
    iterator = yield from iterate(r, iterable)
    tests_itself = identical(r, test, NONE)

    def following(r: Recorder, made: Derived) -> Item:
        while (item := (yield from advance(r, iterator))) is not None:
            verdict = item if tests_itself else (yield from calls.call(r, test, [item]))
            if (yield from operators.truth(r, verdict)):
                break
        return item

    return Derived(r, filter, following, [test, iterator])


@models(reversed)
def _reversed(r: Recorder, sequence: Shadow, /) -> Run[Shadow]:
    method = classes.special(r, sequence, "__reversed__")
    if isinstance(method, Obj):
        return (yield from calls.call_method(r, method, sequence, []))
    cls = r.class_of(sequence)
    is_native = isinstance(cls, Plain) and cls.real in _REVERSED
    if not is_native and (
        method is not None or isinstance(cls, Plain) or r.kind(sequence) is not object
    ):
        raise unmodelled(f"reversing a {name_of_type(sequence)}")
    if classes.special(r, sequence, "__getitem__") is None:
        raise Cut(Reason.RAISES, "reversed()")
    count = r.pin((yield from operators.length(r, sequence)))

    def following(r: Recorder, made: Derived) -> Item:
        r.assign(made, "arguments", None)
        if made.position >= count:
            return None
        try:
            position = Plain(count - 1 - made.position)
            return (yield from operators.get_item(r, sequence, position, False))
        except Raised:
            raise unmodelled("a sequence that shrinks while it is reversed") from None

    made = Derived(
        r, reversed, following, [sequence] if is_native and cls.real is not list else None
    )
    made.cls = Plain(_REVERSED[cls.real] if is_native else reversed)
    return made


@models(itertools.chain)
def _chain(r: Recorder, *iterables: Shadow) -> Shadow:
    return _chained(r, SequenceIterator(r, new_sequence(tuple, iterables)))


@models(vars(itertools.chain)["from_iterable"])
def _chain_from_iterable(r: Recorder, cls: Shadow, iterables: Shadow, /) -> Run[Shadow]:
    return _chained(r, (yield from iterate(r, iterables)))


def _advance_source(r: Recorder, made: Derived, source: Shadow) -> Item:
    """For an iterator that lets go of its source, once that has ended or raised."""
    if _ENDED in made.fields:
        return None
    try:
        item = yield from advance(r, source)
    except Raised:
        r.put(made.fields, _ENDED)
        raise
    if item is None:
        r.put(made.fields, _ENDED)
    return item


def _chained(r: Recorder, iterables: Shadow) -> Shadow:
    def following(r: Recorder, made: Derived) -> Item:
        while True:
            current = made.fields.get("<current>")
            item = None if current is None else (yield from advance(r, current))
            if item is not None:
                return item
            r.put(made.fields, "<current>", None)
            iterable = yield from _advance_source(r, made, iterables)
            if iterable is None:
                return None
            try:
                r.put(made.fields, "<current>", (yield from iterate(r, iterable)))
            except Raised:
                r.put(made.fields, _ENDED)
                raise

    return Derived(r, itertools.chain, following, None)


@models(itertools.repeat)
def _repeat(r: Recorder, item: Shadow, times: Shadow | None = None, /) -> Run[Shadow]:
    count = None if times is None else r.pin((yield from operators.as_index(r, times)))

    def following(r: Recorder, made: Derived) -> Item:
        yield from ()
        return item if count is None or made.position < count else None

    return Derived(r, itertools.repeat, following, None)


@models(itertools.islice)
def _islice(r: Recorder, iterable: Shadow, first: Shadow, last: Any = None, /) -> Run[Shadow]:
    start, stop = (0, r.pin(first)) if last is None else (r.pin(first) or 0, r.pin(last))
    if not all(bound is None or (type(bound) is int and bound >= 0) for bound in (start, stop)):
        raise Cut(Reason.RAISES, "islice()")
    iterator = yield from iterate(r, iterable)

    def following(r: Recorder, made: Derived) -> Item:
        for _ in range(start if made.position == 0 else 0):
            if (yield from _advance_source(r, made, iterator)) is None:
                return None
        if stop is not None and start + made.position >= stop:
            return None
        return (yield from _advance_source(r, made, iterator))

    return Derived(r, itertools.islice, following, None)


def _model_quantifier(native: Callable[..., bool], decisive: bool) -> None:
    @models(native)
    def _quantify(r: Recorder, iterable: Shadow, /) -> Run[Shadow]:
        iterator = yield from iterate(r, iterable)
        while (item := (yield from advance(r, iterator))) is not None:
            if (yield from operators.truth(r, item)) is decisive:
                return TRUE if decisive else FALSE
        return FALSE if decisive else TRUE


_model_quantifier(any, True)
_model_quantifier(all, False)


@models(sum)
def _sum(r: Recorder, iterable: Shadow, /, start: Any = None, *, _tail: bool) -> Run[Shadow]:
    total: Shadow = start or Plain(0)
    iterator = yield from iterate(r, iterable)
    # Floats are added with compensation on some versions, so a run of numbers is left to `sum`.
    numbers: list[Shadow] = []
    is_unseen = False
    while True:
        item = yield from advance(r, iterator)
        if isinstance(item, Plain) and isinstance(total, Plain):
            numbers.append(item)
            continue
        if len(numbers) == 1 and start is None and item is None and total.step is None:
            return host.compute(r, operator.add, [total, numbers[0]])  # `tested_tensor` knows this.
        if numbers:
            total, numbers = host.compute(r, sum, [new_sequence(tuple, numbers), total]), []
        if item is None:
            break
        stand_ins = [total] if is_unseen else []
        is_unseen = _tail and dispatch.are_operands(r, total, item)
        if is_unseen:
            total = dispatch.run_unseen(r, Op("operator", "add"), total, item)
            unseen.forget(stand_ins)
        else:
            total = yield from operators.binary(r, "+", total, item, False)
    if is_unseen:
        assert isinstance(total, Tensor)
        return (yield from dispatch.follow(total))
    return total


@models(functools.reduce)
def _reduce(r: Recorder, function: Shadow, iterable: Shadow, total: Any = None, /) -> Run[Shadow]:
    iterator = yield from iterate(r, iterable)
    while (item := (yield from advance(r, iterator))) is not None:
        total = item if total is None else (yield from calls.call(r, function, [total, item]))
    if total is None:
        raise Cut(Reason.RAISES, "reduce()")
    result: Shadow = total
    return result


def _model_extreme(native: Callable[..., Any], symbol: str) -> None:
    @models(native)
    def _extreme(
        r: Recorder, first: Shadow, /, *others: Shadow, key: Shadow = NONE, default: Any = None
    ) -> Run[Shadow]:
        if others and default is not None:
            raise Cut(Reason.RAISES, f"{native.__name__}()")
        source = new_sequence(tuple, [first, *others]) if others else first
        has_key = not identical(r, key, NONE)
        if not has_key:
            items = yield from unpack(r, source)
            if items and all(isinstance(item, Plain) for item in items):
                return host.compute(r, native, [new_sequence(tuple, items)])
            if not items:
                source = new_sequence(tuple, ())
            elif not any(
                r.class_of(source).real is cls for cls in (list, tuple, dict)
            ):  # It is read again.
                raise unmodelled(f"{native.__name__}() of a {name_of_type(source)}")
        iterator = yield from iterate(r, source)
        best: Shadow | None = default
        best_rank = None
        while (item := (yield from advance(r, iterator))) is not None:
            rank = (yield from calls.call(r, key, [item])) if has_key else item
            if best_rank is not None:
                verdict: Shadow
                if dispatch.are_operands(r, rank, best_rank):
                    comparison = Op("operator", OPERATORS[symbol].function.__name__)
                    verdict = dispatch.run_unseen(r, comparison, rank, best_rank)
                else:
                    verdict = yield from operators.binary(r, symbol, rank, best_rank, False)
                if not (yield from operators.truth(r, verdict)):
                    continue
            best, best_rank = item, rank
        if best is None:
            raise Cut(Reason.RAISES, f"{native.__name__}()")
        return best


_model_extreme(min, "<")
_model_extreme(max, ">")


@models(sorted)
def _sorted(
    r: Recorder, iterable: Shadow, /, *, key: Shadow = NONE, reverse: Shadow = FALSE
) -> Run[Shadow]:
    has_key = not identical(r, key, NONE)
    is_unordered = not has_key and r.kind(iterable) in (set, frozenset)
    items = yield from (members(r, iterable) if is_unordered else unpack(r, iterable, True))
    keys = []
    for item in items:
        keys.append((yield from calls.call(r, key, [item])) if has_key else item)
    ranks = _ranks(r, keys)
    descending = bool(r.pin(reverse))
    try:
        order = sorted(range(len(items)), key=ranks.__getitem__, reverse=descending)
    except TypeError:
        raise Cut(Reason.RAISES, "sorted()") from None
    return new_sequence(list, [items[position] for position in order])


def _ranks(r: Recorder, keys: list[Shadow]) -> list[Any]:
    """Tuples whose first items all differ are ordered by those, whatever else they hold."""
    if all(r.class_of(key).real is tuple and items_of(r, key).all(r) for key in keys):
        firsts = [items_of(r, key).all(r)[0] for key in keys]
        if all(isinstance(first, Plain) and r.kind(first) in (str, int) for first in firsts):
            ranks = list(map(r.pin, firsts))
            if len(set(ranks)) == len(ranks):
                return ranks
    return [host.Operands(r, pin=True)(key)[0] for key in keys]


@models(list.sort)
def _sort(r: Recorder, owner: Shadow, /, *, key: Shadow = NONE, reverse: Shadow = FALSE) -> Item:
    items = items_of(r, owner)
    unsorted = new_sequence(list, items.all(r))
    r.assign(items, "known", [])  # as the key function sees it
    try:
        ordered = yield from _sorted(r, unsorted, key=key, reverse=reverse)
    except Raised:
        raise Cut(Reason.RAISES, "sort()") from None
    if items.known:
        raise Cut(Reason.RAISES, "sort()")
    items.replace(r, items_of(r, ordered).all(r))
    return None
