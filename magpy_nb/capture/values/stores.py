"""What containers hold. An outside one is read lazily, beneath an overlay of the run's writes."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from magpy_nb import _C
from magpy_nb.capture.state.cuts import Address, Cut, Identity, Transient, unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import (
    FLOATS,
    NONE,
    SUBCLASSED,
    Obj,
    Plain,
    Shadow,
    Tensor,
    class_shadow,
    is_plain,
    new_object,
)
from magpy_nb.capture.values import classes
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step

MAX_ITEMS = 5000
_HIDDEN = "a dict with the id() of plain data among its keys"
_SEQUENCES, _SETS = (list, tuple), (set, frozenset)
_MAPPINGS = dict, *_SETS
Pair = tuple[Shadow, Shadow]

# Python functions that hash what is only ever equal to itself.
_IDENTITY_HASHES = (torch.Tensor.__hash__, enum.Enum.__hash__)
_EXACT: dict[type, Any] = {int: int.__int__, float: float.__float__, str: str.__str__}


@dataclass(frozen=True)
class _AddressOf:
    target: Obj


@functools.cache
def _anything_new(base: type) -> Obj:
    """Stands in for a new owner. A cycle with each would be left to the slower collector."""
    return Obj(base, None)


class Items:
    """A list's or a tuple's."""

    def __init__(self, owner: Obj, items: list[Shadow]) -> None:
        self.owner = _anything_new(owner.base) if owner.is_new else owner
        self.born = owner.born
        # The items from before the trace come first, unless they have been moved into `known`.
        self.has_unread = not owner.is_new
        self.unread = _C.size_of(owner.real) if self.has_unread else 0
        self.known = items
        self.is_replaced = False
        self.appended: list[Shadow] = []
        self._reads: dict[int, Shadow] = {}

    def size(self, r: Recorder) -> Plain:
        if not self.has_unread:
            return Plain(len(self.known))
        step = Step(Kind.HOST, _C.size_of, (self.owner.step,))
        if self.known:
            step = Step(Kind.HOST, operator.add, (step, len(self.known)))
        size = Plain(self.unread + len(self.known), step)
        size.is_typed = True
        return size

    def get(self, r: Recorder, index: Plain) -> Shadow | None:
        if self.has_unread and not self.known and -self.unread <= index.real < self.unread:
            # What waits for the graph can't be looked into before it.
            is_late = index.step is not None and index.step.late
            if not r.varies(index) or (
                is_late and not is_plain(_C.item_at(self.owner.real, index.real))
            ):
                return self._read(r, r.pin(index))
            step = Step(Kind.HOST, _C.item_at, (self.owner.step, index.step))
            r.steps.append(step)
            item = r.wrap(_C.item_at(self.owner.real, index.real), step)
            if isinstance(item, Plain):
                item.is_volatile = True
            return item
        position = r.pin(index)
        items = self.known if -len(self.known) <= position < 0 else self.all(r)
        return items[position] if -len(items) <= position < len(items) else None

    def all(self, r: Recorder) -> list[Shadow]:
        if self.has_unread:
            if self.unread > MAX_ITEMS:
                raise Cut(Reason.TOO_LONG, f"{MAX_ITEMS} items in a list")
            size = Plain(self.unread, Step(Kind.HOST, _C.size_of, (self.owner.step,)))
            earlier = [self._read(r, position, False) for position in range(r.pin(size))]
            r.assign(self, "known", earlier + self.known)
            r.assign(self, "has_unread", False)
        return self.known

    def append(self, r: Recorder, item: Shadow) -> None:
        r.recomputed.note_write(r, self)
        r.push(self.known, item)
        if not self.owner.is_new:
            r.mark_written(self.owner)
            r.push(self.appended, item)

    def replace(self, r: Recorder, items: list[Shadow]) -> None:
        gone = set(self.all(r)).difference(items)
        r.assign(self, "known", items)
        self._note_change(r, gone)

    def splice(self, r: Recorder, start: int, stop: int, items: list[Shadow]) -> None:
        """As `known[start:stop] = items`, for positions in range, with no copy of the others."""
        known = self.all(r)
        gone = known[start:stop]
        r.changes.append((known.__setitem__, slice(start, start + len(items)), gone))
        known[start:stop] = items
        self._note_change(r, set(gone).difference(items))

    def _note_change(self, r: Recorder, gone: Iterable[Shadow]) -> None:
        r.recomputed.note_write(r, self)
        for old in gone:
            if isinstance(old, Obj) and old.step is not None:
                r.drop(old.real, old.step)
        if not self.owner.is_new:
            r.mark_written(self.owner)
            r.assign(self, "is_replaced", True)

    def _read(self, r: Recorder, position: int, may_fail: bool = True) -> Shadow:
        if position not in self._reads:
            step = Step(Kind.HOST, _C.item_at, (self.owner.step, position))
            if may_fail:
                r.steps.append(step)
            real = _C.item_at(self.owner.real, position % self.unread)
            item = self._reads[position] = r.wrap(real, step)
            if isinstance(item, Plain) and "<volatile>" in self.owner.fields:
                item.is_volatile = True
        return self._reads[position]


class Entries:
    """A dict's, or a set's with None for values. They are filed under `token_of` their keys."""

    def __init__(self, owner: Obj) -> None:
        self.owner = _anything_new(owner.base) if owner.is_new else owner
        self.born = owner.born
        self.is_set = issubclass(owner.base, _SETS)
        self.written: dict[Any, Pair] = {}
        self.removed: dict[Any, Shadow] = {}
        # Stores under keys that are left symbolic. Nothing is known of the dict after one.
        self.blind_writes: list[Pair] = []
        # The key of a store that was left out, as an `Address` is. The dict can't be listed then.
        self.hidden: Address | None = None
        # Counts changes to the keys, which an iterator over them doesn't survive.
        self.version = 0
        # A set's order depends on its history, so it is known only if items were just added.
        self.has_known_order = True
        # So a replay repeats each change, as a method and its key. None once that can't be done,
        # or an object is among the keys: then the order depends on addresses anyway.
        self.history: list[tuple[Any, ...]] | None = [] if self.is_set else None
        self._reads: dict[Any, Shadow | None] = {}
        self._size: Plain | None = None
        self._first_keys: tuple[Any, ...] | None = None
        self._first_tokens: dict[Any, Shadow] | None = None

    def get(self, r: Recorder, key: Shadow) -> Shadow | None:
        owner = self.owner
        if self.written or self.removed or self.blind_writes or not self._is_changing(r, key):
            return self.lookup(r, token_of(r, key), key)
        r.recomputed.note_read(self)
        if self.is_set:
            contains = vars(owner.base)["__contains__"]
            is_there = r.expect(contains(owner.real, key.real), contains, owner.step, key.step)
            return NONE if is_there else None
        value = r.find(_C.dict_entry(owner.real, key.real), _C.dict_entry, owner.step, key.step)
        if isinstance(value, Plain):
            value.is_volatile = True
        return value

    def _is_changing(self, r: Recorder, key: Shadow) -> bool:
        """Whether the key is a number that shouldn't be pinned, such as a step count."""
        if self.owner.is_new or not isinstance(key, Plain) or key.step is None or key.step.late:
            return False
        return r.kind(key) is int and r.varies(key)

    def _refuse_blindness(self) -> None:
        if self.blind_writes:
            raise unmodelled("a dict, after a store under a changing key,")

    def lookup(self, r: Recorder, token: Any, key: Shadow | None = None) -> Shadow | None:
        if self.blind_writes:
            self._refuse_blindness()
        if self.hidden is not None and type(token) is not _AddressOf:
            raise unmodelled(_HIDDEN)
        if r.recomputed.open is not None:
            r.recomputed.note_read(self, token)
        if token in self.written:
            return self.written[token][1]
        if self.owner.step is None or token in self.removed:
            return None
        if token not in self._reads:
            self._reads[token] = self._read(r, token, key)
        return self._reads[token]

    named = lookup  # A name is its own token.

    def set(self, r: Recorder, key: Shadow, value: Shadow) -> None:
        owner = self.owner
        if isinstance(key, Address) and key.target is value and owner.is_new and not self.is_set:
            r.recomputed.note_write(r, self)
            r.assign(self, "hidden", self.hidden or key)
            r.assign(self, "version", self.version + 1)
            return
        if not self.is_set and not (self.written or self.removed) and self._is_changing(r, key):
            step = Step(Kind.HOST, _C.dict_entry, (owner.step, key.step))
            r.drop(_C.dict_entry(owner.real, key.real), step)
            r.mark_written(owner)
            r.recomputed.note_write(r, self)
            r.push(self.blind_writes, (key, value))
            r.assign(self, "version", self.version + 1)
            return
        self._refuse_blindness()
        token = token_of(r, key)
        if token in self.written:
            key = self.written[token][0]
        else:
            is_replacement = self._before_write(r, token, key)
            if not is_replacement:
                r.assign(self, "version", self.version + 1)
        r.recomputed.note_write(r, self, token)
        r.put(self.written, token, (key, value))
        self._remember(r, set.add, key)

    def remove(self, r: Recorder, key: Shadow) -> Shadow | None:
        token = token_of(r, key)
        value = self.lookup(r, token, key)
        if value is not None:
            r.recomputed.note_write(r, self, token)
            if token not in self.written:
                self._before_write(r, token, key)
            else:
                r.remove(self.written, token)
            r.assign(self, "version", self.version + 1)
            r.assign(self, "has_known_order", False)
            if not self.owner.is_new:
                r.put(self.removed, token, key)
                for part in _objects_in(token):
                    r.drop(part.real, part.step)
            self._remember(r, set.discard, key)
        return value

    def clear(self, r: Recorder) -> None:
        for key in self.keys(r).values():
            self.remove(r, key)
        if self.is_set:  # Even an empty one changes, since it gets a new table.
            r.assign(self, "history", [(set.clear,)])
            r.assign(self, "has_known_order", False)
            if not self.owner.is_new:
                r.mark_written(self.owner)

    def forget_order(self, r: Recorder) -> None:
        r.assign(self, "has_known_order", False)
        r.assign(self, "history", None)

    def _remember(self, r: Recorder, method: Any, key: Shadow) -> None:
        if self.history is not None and isinstance(key, Plain):
            r.push(self.history, (method, key))
        elif self.history is not None:
            r.assign(self, "history", None)

    def size(self, r: Recorder) -> Plain:
        r.recomputed.note_read(self)
        if self.owner.is_new or self.written or self.removed or self.blind_writes:
            return Plain(len(self.keys(r)))
        if self._size is None:
            step = Step(Kind.HOST, _C.size_of, (self.owner.step,))
            self._size = Plain(_C.size_of(self.owner.real), step)
            self._size.is_typed = True
        return self._size

    def keys(self, r: Recorder) -> dict[Any, Shadow]:
        self._refuse_blindness()
        if self.hidden is not None:
            raise unmodelled(_HIDDEN)
        r.recomputed.note_read(self)
        first = {} if self.owner.is_new else self._read_keys(r)
        keys = {token: key for token, key in first.items() if token not in self.removed}
        for token, (key, _) in self.written.items():
            keys.setdefault(token, key)
        return keys

    def pairs(self, r: Recorder) -> list[Pair]:
        return [(key, self.lookup(r, token, key) or NONE) for token, key in self.keys(r).items()]

    def _read(self, r: Recorder, token: Any, key: Shadow | None) -> Shadow | None:
        operands = (token, token) if type(token) is str else _key_operands(r, token)
        if operands is None:
            return None
        real, operand = operands
        owner = self.owner
        if not self.is_set:
            return r.find(_C.dict_entry(owner.real, real), _C.dict_entry, owner.step, operand)
        contains = vars(owner.base)["__contains__"]
        return NONE if r.expect(contains(owner.real, real), contains, owner.step, operand) else None

    def _before_write(self, r: Recorder, token: Any, key: Shadow) -> bool:
        """Return whether the key is known to be there already."""
        owner = self.owner
        if owner.is_new:
            return False
        self._snapshot_keys()
        r.mark_written(owner)
        operands = None if self.is_set or token in self.removed else _key_operands(r, token)
        if operands is not None:
            step = Step(Kind.HOST, _C.dict_entry, (owner.step, operands[1]))
            r.drop(_C.dict_entry(owner.real, operands[0]), step)
        return token not in self.removed and token in (self._first_tokens or ())

    def _iterate(self) -> Any:
        base: Any = self.owner.base
        return base.__iter__ if self.is_set or base is OrderedDict else dict.__iter__

    def _snapshot_keys(self) -> tuple[Any, ...]:
        if self._first_keys is None:
            self._first_keys = tuple(self._iterate()(self.owner.real))
        return self._first_keys

    def _read_keys(self, r: Recorder) -> dict[Any, Shadow]:
        if self._first_tokens is None:
            reals = self._snapshot_keys()
            if len(reals) > MAX_ITEMS:
                raise Cut(Reason.TOO_LONG, f"{MAX_ITEMS} keys")
            iterator = Step(Kind.HOST, self._iterate(), (self.owner.step,))
            step = Step(Kind.HOST, tuple, (iterator,))
            keys: list[Shadow]
            if not reals:
                r.guard(_C.is_falsy, Step(Kind.HOST, _C.size_of, (self.owner.step,)))
                keys = []
            elif all(map(is_plain, reals)):
                r.guard(_C.is_equal, step, reals)
                keys = list(map(Plain, reals))
            else:
                keys = items_of(r, r.wrap(reals, step)).all(r)
            self._first_tokens = {token_of(r, key): key for key in keys}
        return self._first_tokens


def token_of(r: Recorder, key: Shadow) -> Any:
    """Something hashable that is equal exactly when the keys are."""
    if isinstance(key, Plain):
        if key.is_typed and type(key.real) is str:
            return r.pin(key)
        if r.kind(key) in FLOATS:
            refuse_nan(r, key)
        return r.pin(key)
    assert isinstance(key, Obj)
    if isinstance(key, Address):
        raise unmodelled("the id() of plain data as a key")
    if isinstance(key, Identity):
        return _AddressOf(_distinct(r, key.target))
    cls = r.class_of(key)
    if key.base in SUBCLASSED and classes.inherits(r, cls, key.base, "__hash__", "__eq__"):
        exact = _EXACT[key.base]
        return r.pin(r.read(exact(key.real), exact, r.operand(key)))
    if key.base is tuple and classes.inherits(r, cls, tuple, "__hash__", "__eq__"):
        return tuple(token_of(r, item) for item in items_of(r, key).all(r))
    hasher = classes.lookup(r, cls, "__hash__")
    if hasher is not None and any(hasher.real is known for known in _IDENTITY_HASHES):
        r.guard(_C.is_same, hasher.step, hasher.real)
    elif not classes.inherits(r, cls, object, "__hash__"):
        raise unmodelled(f"a {name_of_type(key)} as a key")
    if not isinstance(key, Tensor) and not classes.inherits(r, cls, object, "__eq__"):
        raise unmodelled(f"a {name_of_type(key)} as a key")
    r.frame.is_tolerant = True
    return _distinct(r, key)


def refuse_nan(r: Recorder, number: Shadow) -> None:
    """A container finds a NaN by its identity, which shadows don't keep."""
    if math.isnan(number.real):
        raise unmodelled("looking for a NaN")
    if number.step is not None:
        r.expect(False, math.isnan, number.step)


def _distinct(r: Recorder, key: Obj) -> Obj:
    if not key.is_new:
        r.touch(key)
        r.assign(r, "must_be_distinct", True)
    return key


def _objects_in(token: Any) -> list[Obj]:
    """Those from outside that a key holds."""
    if type(token) is tuple:
        return [part for item in token for part in _objects_in(item)]
    return [token] if isinstance(token, Obj) and not token.is_new else []


def _key_operands(r: Recorder, token: Any) -> tuple[Any, Any] | None:
    """The real key and its operand, or None if no outside container can hold it."""
    if isinstance(token, Obj):
        return None if token.is_new else (token.real, token.step)
    if isinstance(token, _AddressOf):
        target = token.target
        return None if target.is_new else (id(target.real), Step(Kind.HOST, id, (target.step,)))
    if type(token) is not tuple:
        return token, token
    parts = [part for part in (_key_operands(r, item) for item in token) if part is not None]
    if len(parts) < len(token):
        return None
    operands = tuple(operand for _, operand in parts)
    return tuple(real for real, _ in parts), Step(Kind.HOST, _C.make_tuple, operands)


def items_of(r: Recorder, value: Shadow) -> Items:
    base = r.kind(value)
    if not isinstance(value, Obj) or not issubclass(base, _SEQUENCES):
        raise unmodelled(f"a {name_of_type(value)} as a sequence")
    if value.content is None:
        value.content = Items(value, [])
        if base is list:
            r.touch(value)
    items: Items = value.content
    r.recomputed.note_read(items)
    return items


def entries_of(r: Recorder, value: Shadow) -> Entries:
    if not issubclass(r.kind(value), _MAPPINGS):
        raise unmodelled(f"a {name_of_type(value)} as a mapping")
    return namespace(r, value)


def namespace(r: Recorder, value: Shadow) -> Entries:
    """The entries of what is sure to be a dict, such as globals."""
    assert isinstance(value, Obj)
    if value.content is None:
        value.content = Entries(value)
        if not value.is_new:
            r.touch(value)
    entries: Entries = value.content
    return entries


def new_sequence(base: type, items: Iterable[Shadow], cls: Shadow | None = None) -> Obj:
    made = Obj(base, cls or class_shadow(base))
    made.content = Items(made, list(items))
    return made


def new_dict(r: Recorder, pairs: Iterable[Pair] = (), base: type = dict) -> Obj:
    made = new_object(base)
    made.content = entries = Entries(made)
    for key, value in pairs:
        token = token_of(r, key)
        entries.written[token] = entries.written.get(token, (key,))[0], value
    return made


def new_set(r: Recorder, items: Iterable[Shadow], base: type = set, in_order: bool = True) -> Obj:
    made = Transient(base, r.frame.checkpoint())
    made.content = entries = Entries(made)
    entries.has_known_order = in_order
    for item in items:
        entries.written.setdefault(token_of(r, item), (item, NONE))
    keys = [key for key, _ in entries.written.values()]
    can_repeat = in_order and all(isinstance(key, Plain) for key in keys)
    entries.history = [(set.add, key) for key in keys] if can_repeat else None
    return made


def constant(r: Recorder, value: Any) -> Shadow:
    """The shadow of a value that is built of constants alone."""
    kind = type(value)
    if kind is tuple or kind is list:
        return new_sequence(kind, [constant(r, item) for item in value])
    if kind is frozenset:
        made = new_set(r, [constant(r, item) for item in value], frozenset)
        made.real = value
        return made
    if not is_plain(value):
        raise unmodelled(f"a {kind.__name__} that native code made")
    return Plain(value)
