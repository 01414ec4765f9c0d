"""Dicts, their views, and sets."""

from __future__ import annotations

import functools
import gc
import operator
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.models.python.objects import boolean
from magpy_nb.capture.natives.table import methods, models
from magpy_nb.capture.objects import attributes, calls, iteration, operators
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import FALSE, NONE, TRUE, Obj, Plain, Run, Shadow, new_object
from magpy_nb.capture.values import classes
from magpy_nb.capture.values.identity import identical
from magpy_nb.capture.values.iterators import VIEWS, EntryIterator, Iterator
from magpy_nb.capture.values.stores import Entries, Pair, entries_of, new_dict, new_set, token_of
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step

_DICTS = (dict, OrderedDict)
_SETS = (set, frozenset)
Store = Callable[[Shadow, Shadow], Run[None]]


def _is_exact(r: Recorder, value: Shadow) -> bool:
    return isinstance(r.class_of(value), Plain)


@models(dict)
def _dict(r: Recorder, source: Shadow | None = None, /, **kwargs: Shadow) -> Run[Shadow]:
    made = new_dict(r)
    yield from update(r, made, source, **kwargs)
    return made


@models(OrderedDict)
def _ordered_dict(r: Recorder, source: Shadow | None = None, /, **kwargs: Shadow) -> Run[Shadow]:
    made = new_dict(r, base=OrderedDict)
    yield from _update_ordered(r, made, source, **kwargs)
    return made


@models(defaultdict)
def _default_dict(r: Recorder, factory: Shadow = NONE, /) -> Shadow:
    if factory is not NONE and classes.special(r, factory, "__call__") is None:
        raise unmodelled("this use of defaultdict")
    made = new_dict(r, base=defaultdict)
    made.fields["default_factory"] = factory
    return made


@models(defaultdict.__missing__)
def _missing(r: Recorder, owner: Obj, key: Shadow, /) -> Run[Shadow]:
    factory = classes.member(r, owner, defaultdict, "default_factory") or NONE
    if identical(r, factory, NONE):
        raise r.error(KeyError)
    value = yield from calls.call(r, factory, [])
    yield from operators.set_item(r, owner, key, value)
    return value


def pairs_of(r: Recorder, source: Shadow, mappings_only: bool = False) -> Run[list[Pair]]:
    """What `dict.update` would take from it."""
    pairs: list[Pair] = []

    def store(key: Shadow, value: Shadow) -> Run[None]:
        yield from ()
        pairs.append((key, value))

    yield from _store_pairs(r, source, store, mappings_only)
    return pairs


def _store_pairs(
    r: Recorder, source: Shadow, store: Store, mappings_only: bool = False
) -> Run[None]:
    """Each is stored before the next is asked for, which may read the dict, or raise."""
    kind, cls = r.kind(source), r.class_of(source)
    if issubclass(kind, dict) and (
        _is_exact(r, source) or classes.inherits(r, cls, dict, "__iter__")
    ):
        for key, value in entries_of(r, source).pairs(r):
            yield from store(key, value)
        return
    if not isinstance(cls, Plain) or kind is types.MappingProxyType:
        return (yield from _store_mapping(r, source, store, mappings_only))
    if mappings_only:
        raise Cut(Reason.RAISES, "**")
    iterator = yield from iteration.iterate(r, source)
    while (item := (yield from iteration.advance(r, iterator))) is not None:
        parts = yield from iteration.unpack(r, item, True)
        if len(parts) != 2:
            raise Cut(Reason.RAISES, "dict()")
        yield from store(*parts)


def _store_mapping(r: Recorder, source: Shadow, store: Store, is_unpacking: bool) -> Run[None]:
    if not is_unpacking and (yield from attributes.get_optional(r, source, "keys")) is None:
        raise unmodelled(f"a dict from a {name_of_type(source)}")
    view = yield from calls.call(r, (yield from attributes.get(r, source, "keys")), [])
    for key in (yield from iteration.unpack(r, (yield from iteration.iterate(r, view)))):
        yield from store(key, (yield from operators.get_item(r, source, key, False)))


def _update(r: Recorder, store: Store, source: Any, named: dict[str, Shadow]) -> Run[None]:
    if source is not None:
        yield from _store_pairs(r, source, store)
    for name, value in named.items():
        yield from store(Plain(name), value)


@models(dict.update, dict.__init__)
def update(r: Recorder, owner: Shadow, source: Any = None, /, **kwargs: Shadow) -> Run[None]:
    entries = entries_of(r, owner)

    def store(key: Shadow, value: Shadow) -> Run[None]:
        yield from ()
        entries.set(r, key, value)

    yield from _update(r, store, source, kwargs)


@models(OrderedDict.update, OrderedDict.__init__)
def _update_ordered(
    r: Recorder, owner: Shadow, source: Any = None, /, **kwargs: Shadow
) -> Run[None]:
    if source is not None and not _is_exact(r, source):
        raise unmodelled(f"an OrderedDict from a {name_of_type(source)}")
    yield from _update(r, functools.partial(operators.set_item, r, owner), source, kwargs)


@methods("__len__", dict, *_SETS)
def _len(r: Recorder, owner: Shadow, /) -> Shadow:
    return entries_of(r, owner).size(r)


@methods("__contains__", dict, *_SETS)
def _contains(r: Recorder, owner: Shadow, key: Shadow, /) -> Shadow:
    return boolean(entries_of(r, owner).get(r, key) is not None)


@methods("__iter__", *_DICTS, *_SETS)
def _iter(r: Recorder, owner: Shadow, /) -> Shadow:
    return EntryIterator(r, owner, "keys")


@models(dict.__getitem__)
def _getitem(r: Recorder, owner: Shadow, key: Shadow, /) -> Run[Shadow]:
    value = entries_of(r, owner).get(r, key)
    if value is not None:
        return value
    fallback = classes.special(r, owner, "__missing__")
    if fallback is None:
        raise r.error(KeyError)
    return (yield from calls.call_method(r, fallback, owner, [key]))


@models(dict.get)
def _get(r: Recorder, owner: Shadow, key: Shadow, default: Shadow = NONE, /) -> Shadow:
    return entries_of(r, owner).get(r, key) or default


@methods("__setitem__", *_DICTS)
def _setitem(r: Recorder, owner: Shadow, key: Shadow, value: Shadow, /) -> None:
    entries_of(r, owner).set(r, key, value)


@methods("pop", *_DICTS)
def _pop(r: Recorder, owner: Shadow, key: Shadow, default: Shadow | None = None, /) -> Shadow:
    value = entries_of(r, owner).remove(r, key) or default
    if value is None:
        raise r.error(KeyError)
    return value


@methods("__delitem__", *_DICTS)
@models(set.remove)
def _delitem(r: Recorder, owner: Shadow, key: Shadow, /) -> None:
    _pop(r, owner, key)


@methods("setdefault", *_DICTS)
def _setdefault(r: Recorder, owner: Shadow, key: Shadow, default: Shadow = NONE, /) -> Shadow:
    entries = _native_entries(r, owner)
    value = entries.get(r, key)
    if value is None:
        entries.set(r, key, default)
    return value or default


def _native_entries(r: Recorder, owner: Shadow) -> Entries:
    """An OrderedDict's methods go through those of its subclass."""
    if r.kind(owner) is OrderedDict and not _is_exact(r, owner):
        raise unmodelled(f"this method of a {name_of_type(owner)}")
    return entries_of(r, owner)


@methods("clear", *_DICTS, set)
def _clear(r: Recorder, owner: Shadow, /) -> None:
    entries_of(r, owner).clear(r)


@methods("copy", *_DICTS)
def _copy(r: Recorder, owner: Shadow, /) -> Shadow:
    if not _is_exact(r, owner) or r.kind(owner) not in _DICTS:
        raise unmodelled(f"a copy of a {name_of_type(owner)}")
    return new_dict(r, entries_of(r, owner).pairs(r), r.kind(owner))


@models(dict.__or__)
def _merge(r: Recorder, left: Shadow, right: Shadow, /) -> Shadow:
    if not all(r.class_of(side).real is dict for side in (left, right)):
        raise unmodelled("| of these dicts")
    return new_dict(r, entries_of(r, left).pairs(r) + entries_of(r, right).pairs(r))


@models(vars(dict)["fromkeys"])
def _fromkeys(r: Recorder, cls: Shadow, keys: Shadow, value: Shadow = NONE, /) -> Run[Shadow]:
    if not isinstance(cls, Plain) or r.pin(cls) is not dict:
        raise unmodelled("fromkeys() of a subclass")
    return new_dict(r, [(key, value) for key in (yield from iteration.unpack(r, keys))])


@methods("__eq__", dict, *_SETS)
def _eq(r: Recorder, left: Shadow, right: Shadow, /) -> Run[Shadow]:
    first = entries_of(r, left)
    if not issubclass(r.kind(right), _SETS if first.is_set else dict):
        return operators.NOT_IMPLEMENTED
    second = entries_of(r, right)
    if first.keys(r).keys() != second.keys(r).keys():
        return FALSE
    for key, value in first.pairs(r):
        if not (yield from operators.equal(r, value, second.get(r, key) or NONE)):
            return FALSE
    return TRUE


@methods("__ne__", dict, *_SETS)
def _ne(r: Recorder, left: Shadow, right: Shadow, /) -> Run[Shadow]:
    answer = yield from _eq(r, left, right)
    return FALSE if answer is TRUE else TRUE if answer is FALSE else answer


def _model_view(owner: Any, part: str) -> None:
    view_type: Any = type(getattr(owner(), part)())

    @methods(part, owner)
    def _view(r: Recorder, mapping: Shadow, /) -> Shadow:
        return new_object(view_type, mapping=mapping)

    @models(view_type.__iter__)
    def _iterate(r: Recorder, view: Obj, /) -> Shadow:
        return EntryIterator(r, _viewed(view), part)


for _owner in _DICTS:
    for _part in ("keys", "values", "items"):
        _model_view(_owner, _part)


def _viewed(view: Obj) -> Shadow:
    mapping = view.fields.get("mapping")
    if mapping is None:
        raise unmodelled("a view of a dict from outside")
    return mapping


@methods("__len__", *VIEWS)
def _view_len(r: Recorder, view: Obj, /) -> Shadow:
    return _len(r, _viewed(view))


@models(type({}.keys()).__contains__)
def _view_contains(r: Recorder, view: Obj, key: Shadow, /) -> Shadow:
    return _contains(r, _viewed(view), key)


def members(r: Recorder, iterable: Shadow) -> Run[list[Shadow]]:
    """Its items, for a use to which their order makes no difference."""
    base = r.kind(iterable)
    if base not in _SETS:
        return (yield from iteration.unpack(r, iterable))
    # Some natives would call it, and some go straight to the table.
    if not classes.inherits(r, r.class_of(iterable), base, "__iter__"):
        raise unmodelled(f"a {name_of_type(iterable)}, which has an __iter__ of its own,")
    return list(entries_of(r, iterable).keys(r).values())


def _model_set(base: type) -> None:
    @models(base)
    def _make(r: Recorder, iterable: Shadow | None = None, /) -> Run[Shadow]:
        if iterable is None:
            return new_set(r, [], base)
        if base is frozenset and r.class_of(iterable).real is frozenset:
            return iterable
        # From a set or a dict, the table is sized first, which may change the order.
        in_order = not issubclass(r.kind(iterable), (*_SETS, dict))
        return new_set(r, (yield from members(r, iterable)), base, in_order)


for _base in _SETS:
    _model_set(_base)


@models(set.add)
def add(r: Recorder, owner: Shadow, item: Shadow, /) -> None:
    entries = entries_of(r, owner)
    if entries.get(r, item) is None:
        entries.set(r, item, NONE)


@models(set.pop)
def _pop_member(r: Recorder, owner: Shadow, /) -> Shadow:
    """Only the last one: which of several goes depends on the set's history."""
    entries = entries_of(r, owner)
    keys = [*entries.keys(r).values()]
    if len(keys) != 1 or not entries.owner.is_new:
        raise unmodelled("pop() of this set")
    entries.remove(r, keys[0])
    entries.forget_order(r)
    return keys[0]


@models(set.discard)
def _discard(r: Recorder, owner: Shadow, item: Shadow, /) -> None:
    entries_of(r, owner).remove(r, item)


@models(set.update)
def update_set(r: Recorder, owner: Shadow, iterable: Shadow, /) -> Run[None]:
    entries = entries_of(r, owner)
    if not issubclass(r.kind(iterable), (*_SETS, dict)):
        return (yield from iteration.drain(r, iterable, functools.partial(add, r, owner)))
    if not entries.owner.is_new:
        raise unmodelled("merging into a set from outside")
    entries.forget_order(r)
    for item in (yield from members(r, iterable)):
        add(r, owner, item)


def _model_in_place(name: str, is_dropped: Callable[[bool], bool] | None) -> None:
    """`is_dropped` is told whether the other set holds an item. None stands for a union."""

    @methods(name, set)
    def _operate(r: Recorder, owner: Shadow, other: Shadow, /) -> Run[Shadow]:
        entries = entries_of(r, owner)
        if r.kind(other) not in _SETS or not entries.owner.is_new:
            raise unmodelled(f"{name} of these sets")
        if is_dropped is None:
            yield from update_set(r, owner, other)
            return owner
        given = {token_of(r, item): item for item in (yield from members(r, other))}
        entries.forget_order(r)
        for token, item in entries.keys(r).items():
            if is_dropped(token in given):
                entries.remove(r, item)
            elif token in given:
                _refuse_two_types(r, item, given[token])
        return owner


_model_in_place("__ior__", None)
_model_in_place("__iand__", operator.not_)
_model_in_place("__isub__", bool)


def _refuse_two_types(r: Recorder, one: Shadow, other: Shadow) -> None:
    """Which of two equal items is kept, such as 1 and 1.0, depends on the sets' sizes."""
    if r.kind(one) is not r.kind(other):
        raise unmodelled("sets with equal items of two types")


def _is_inert(r: Recorder, iterable: Shadow) -> bool:
    """Whether nobody can tell how much of it was read."""
    is_native = _is_exact(r, iterable) and not isinstance(iterable, Iterator)
    return is_native or r.kind(iterable) in _SETS


def _model_set_operation(name: str, method: str | None, is_test: bool = False) -> None:
    def operate(r: Recorder, left: Shadow, right: Shadow, /) -> Run[Shadow]:
        may_stop_early = name not in ("union", "difference")
        if may_stop_early and not _is_inert(r, right):
            raise unmodelled(f"{name}() of a {name_of_type(right)}")
        first = entries_of(r, left).keys(r)
        second = {token_of(r, item): item for item in (yield from members(r, right))}
        outcome = getattr(set(first), name)(set(second))
        if is_test:
            return boolean(outcome)
        for token in first.keys() & second.keys():
            _refuse_two_types(r, first[token], second[token])
        items = [first.get(token) or second[token] for token in outcome]
        return new_set(r, items, r.kind(left), in_order=False)

    def operate_on_sets(r: Recorder, left: Shadow, right: Shadow, /) -> Run[Shadow]:
        if r.kind(right) not in _SETS:
            raise unmodelled(f"a set and a {name_of_type(right)} in one operation")
        return (yield from operate(r, left, right))

    methods(name, *_SETS)(operate)
    if method is not None:
        methods(method, *_SETS)(operate_on_sets)


_model_set_operation("union", "__or__")
_model_set_operation("intersection", "__and__")
_model_set_operation("difference", "__sub__")
_model_set_operation("issubset", "__le__", is_test=True)
_model_set_operation("issuperset", "__ge__", is_test=True)
_model_set_operation("isdisjoint", None, is_test=True)


@models(types.MappingProxyType)
def _proxy(r: Recorder, mapping: Shadow, /) -> Shadow:
    entries_of(r, mapping)
    return new_object(types.MappingProxyType, mapping=mapping)


def _behind(r: Recorder, proxy: Obj) -> Shadow:
    if r.class_writes:
        raise unmodelled("a class's namespace, after a write to a class,")
    if "mapping" not in proxy.fields:
        referents = Step(Kind.HOST, gc.get_referents, (proxy.step,))
        proxy.fields["mapping"] = r.read(gc.get_referents(proxy.real)[0], _C.item_at, referents, 0)
    return _viewed(proxy)


def _model_proxy_method(name: str) -> None:
    @methods(name, types.MappingProxyType)
    def _forward(r: Recorder, proxy: Obj, /, *args: Shadow) -> Run[Shadow]:
        return (yield from calls.call_special(r, _behind(r, proxy), name, args))


for _name in "__getitem__ __contains__ __len__ __iter__ get keys values items copy".split():
    _model_proxy_method(_name)
