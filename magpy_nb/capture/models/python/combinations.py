"""The parts of `itertools` that combine items, and the getters of `operator`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import attributes, calls, operators
from magpy_nb.capture.objects.iteration import advance, iterate, iterate_all, unpack
from magpy_nb.capture.state.cuts import Transient, unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, Obj, Plain, Run, Shadow
from magpy_nb.capture.values.identity import identical
from magpy_nb.capture.values.iterators import Derived, Item
from magpy_nb.capture.values.stores import MAX_ITEMS, items_of, new_sequence


def _tuples(r: Recorder, base: type, groups: Iterable[tuple[Shadow, ...]]) -> Shadow:
    """For an iterator that takes all of its items at once, and then only arranges them."""
    listed = list(itertools.islice(groups, MAX_ITEMS + 1))
    if len(listed) > MAX_ITEMS:
        raise unmodelled(f"a {base.__name__} of this size")

    def following(r: Recorder, made: Derived) -> Item:
        yield from ()
        return new_sequence(tuple, listed[made.position]) if made.position < len(listed) else None

    return Derived(r, base, following, None)


def _count(r: Recorder, value: Shadow) -> int:
    if r.kind(value) is not int or not 0 <= r.pin(value) <= MAX_ITEMS:
        raise unmodelled("this number of items")
    count: int = value.real
    return count


@models(itertools.product)
def _product(r: Recorder, /, *iterables: Shadow, repeat: Shadow | None = None) -> Run[Shadow]:
    times, pools = 1 if repeat is None else _count(r, repeat), []
    for iterable in iterables if times else ():
        pools.append((yield from unpack(r, iterable, True)))
    return _tuples(r, itertools.product, itertools.product(*pools, repeat=times))


def _model_selection(native: Any) -> None:
    @models(native)
    def _select(recorder: Recorder, /, iterable: Shadow, r: Shadow | None = None) -> Run[Shadow]:
        if r is None and native is not itertools.permutations:
            raise unmodelled(f"{native.__name__}() with these arguments")
        lengths = [] if r is None else [_count(recorder, r)]
        pool = yield from unpack(recorder, iterable, True)
        return _tuples(recorder, native, native(pool, *lengths))


for _name in ("combinations", "combinations_with_replacement", "permutations"):
    _model_selection(getattr(itertools, _name))


@models(itertools.pairwise)
def _pairwise(r: Recorder, iterable: Shadow, /) -> Run[Shadow]:
    iterator = yield from iterate(r, iterable)

    def following(r: Recorder, made: Derived) -> Item:
        if "<last>" not in made.fields:
            r.put(made.fields, "<last>", (yield from advance(r, iterator)))
        last = made.fields["<last>"]
        item = None if last is None else (yield from advance(r, iterator))
        r.put(made.fields, "<last>", item)
        return None if last is None or item is None else new_sequence(tuple, [last, item])

    return Derived(r, itertools.pairwise, following, None)


@models(itertools.accumulate)
def _accumulate(
    r: Recorder, iterable: Shadow, func: Shadow = NONE, *, initial: Shadow = NONE
) -> Run[Shadow]:
    iterator = yield from iterate(r, iterable)
    combine = Plain(operator.add) if identical(r, func, NONE) else func
    has_initial = not identical(r, initial, NONE)

    def following(r: Recorder, made: Derived) -> Item:
        total = made.fields.get("<total>")
        item = initial if total is None and has_initial else (yield from advance(r, iterator))
        if item is not None:
            item = item if total is None else (yield from calls.call(r, combine, [total, item]))
            r.put(made.fields, "<total>", item)
        return item

    return Derived(r, itertools.accumulate, following, None)


@models(itertools.zip_longest)
def _zip_longest(r: Recorder, /, *iterables: Shadow, fillvalue: Shadow = NONE) -> Run[Shadow]:
    iterators = yield from iterate_all(r, iterables)

    def following(r: Recorder, made: Derived) -> Item:
        items = []
        for at, iterator in enumerate(iterators):
            item = None if f"<ended {at}>" in made.fields else (yield from advance(r, iterator))
            if item is None:
                r.put(made.fields, f"<ended {at}>", None)
            items.append(item)
        return new_sequence(tuple, [item or fillvalue for item in items]) if any(items) else None

    return Derived(r, itertools.zip_longest, following, None)


def _model_getter(native: Any) -> None:
    @models(native)
    def _make(r: Recorder, first: Shadow, /, *others: Shadow) -> Shadow:
        keys = first, *others
        if native is operator.attrgetter and any(r.kind(key) is not str for key in keys):
            raise unmodelled("attrgetter() with these arguments")
        made = Transient(native, r.frame.checkpoint())
        made.fields["<keys>"] = new_sequence(tuple, keys)
        return made

    @models(vars(native)["__call__"])
    def _get(r: Recorder, getter: Obj, owner: Shadow, /, *, _tail: bool) -> Run[Shadow]:
        keys = getter.fields.get("<keys>") or r.read(_keys(getter.real), _keys, getter.step)
        wanted, found = items_of(r, keys).all(r), []
        for key in wanted:
            value = owner
            if native is operator.itemgetter:
                value = yield from operators.get_item(r, owner, key, _tail and len(wanted) == 1)
            else:
                for name in r.pin(key).split("."):
                    value = yield from attributes.get(r, value, name)
            found.append(value)
        return found[0] if len(found) == 1 else new_sequence(tuple, found)


def _keys(getter: Any) -> Any:
    return getter.__reduce__()[1]


_model_getter(operator.itemgetter)
_model_getter(operator.attrgetter)
