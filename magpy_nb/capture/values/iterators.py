"""Iterators and generators that the run makes. One from outside is left to the interpreter."""

from __future__ import annotations

import builtins
import inspect
import itertools
import types
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.code.bytecode.listing import Instruction
from magpy_nb.capture.state.builder import Builder, Rebuildable
from magpy_nb.capture.state.cuts import Cut, Raised, unmodelled
from magpy_nb.capture.state.frames import Frame
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, Obj, Plain, Run, Shadow
from magpy_nb.capture.values.identity import identical
from magpy_nb.capture.values.stores import MAX_ITEMS, Entries, entries_of, items_of, new_sequence
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Step

Item = Run[Shadow | None]  # None after the last
# The classes of `keys()`, `values()` and `items()`.
VIEWS = {
    type(getattr(base(), part)()): part
    for base in (dict, OrderedDict)
    for part in ("keys", "values", "items")
}


class Iterator(Rebuildable):
    __slots__ = ("_moved_at", "_streak", "position")

    def __init__(self, r: Recorder, base: type) -> None:
        super().__init__(base, r.frame.checkpoint())
        self.position = 0
        # The instruction that last took an item, and how many it has taken.
        self._moved_at = self._streak = 0

    def advance(self, r: Recorder) -> Item:
        """The next item, or None after the last."""
        raise NotImplementedError

    def _move(self, r: Recorder) -> int:
        # A native such as `sum` runs no instructions, so no other limit would end it.
        self._streak = self._streak + 1 if self._moved_at == r.instructions else 0
        self._moved_at = r.instructions
        if self._streak > MAX_ITEMS:
            raise Cut(Reason.TOO_LONG, f"{MAX_ITEMS} items")
        r.assign(self, "position", self.position + 1)
        return self.position - 1


class SequenceIterator(Iterator):
    """Over a list, a tuple, a range, a size or text."""

    __slots__ = ("is_exhausted", "source")

    def __init__(self, r: Recorder, source: Shadow) -> None:
        empty: Any = [] if r.kind(source) is list else ()
        super().__init__(r, type(iter(source.real if isinstance(source, Plain) else empty)))
        self.source = source
        self.is_exhausted = False

    def advance(self, r: Recorder) -> Item:
        yield from ()
        source = self.source
        items = r.pin(source) if isinstance(source, Plain) else items_of(r, source).all(r)
        if self.is_exhausted or self.position >= len(items):
            r.assign(self, "is_exhausted", True)
            return None
        item = items[self._move(r)]
        return Plain(item) if isinstance(source, Plain) else item

    def rebuild(self, escape: Builder) -> Step | None:
        # A position is set before the effects, when the list may still be shorter.
        if self.is_exhausted or (self.position and self.source in escape.r.effects.written):
            return None
        source = self.source
        is_new = isinstance(source, Obj) and source.is_new
        if is_new and self.position > len(items_of(escape.r, source).known):
            return None  # It has shrunk, and no position past its end can be set.
        iterate = iter if isinstance(source, Plain) else escape.r.kind(source).__iter__  # type: ignore[attr-defined]
        made = escape.build(iterate, escape.filled(source, self.birth))
        if self.position:
            escape.build(self.base.__setstate__, made, self.position)  # type: ignore[attr-defined]
        return made


class EntryIterator(Iterator):
    """Over the "keys", "values" or "items" of a dict, or over a set."""

    __slots__ = ("entries", "is_exhausted", "keys", "owner", "part", "version")

    def __init__(self, r: Recorder, owner: Shadow, part: str) -> None:
        entries = entries_of(r, owner)
        assert isinstance(owner, Obj)
        base: Any = owner.base
        super().__init__(r, type(iter(set() if entries.is_set else getattr(base(), part)())))
        self.owner, self.entries = owner, entries
        self.part = part
        self.keys = list(_ordered_keys(r, owner, entries).items())
        self.version = entries.version
        self.is_exhausted = False

    def advance(self, r: Recorder) -> Item:
        yield from ()
        if self.is_exhausted:
            return None
        if self.version != self.entries.version:
            raise unmodelled("a dict that changes while it is iterated over")
        if self.position >= len(self.keys):
            r.assign(self, "is_exhausted", True)
            return None
        token, key = self.keys[self._move(r)]
        if self.part == "keys":
            return key
        value = self.entries.lookup(r, token, key)
        assert value is not None
        return value if self.part == "values" else new_sequence(tuple, [key, value])

    def rebuild(self, escape: Builder) -> Step | None:
        entries, owner = self.entries, self.owner
        if self.version != entries.version or owner in escape.r.effects.written:
            return None
        base: Any = owner.base
        source = escape.filled(owner, self.birth)
        if entries.is_set:
            made = escape.build(base.__iter__, source)
        else:
            made = escape.build(iter, escape.build(getattr(base, self.part), source))
        if steps := self.position + self.is_exhausted:
            escape.build(tuple, escape.build(itertools.islice, made, steps))
        return made


def _ordered_keys(r: Recorder, owner: Obj, entries: Entries) -> dict[Any, Shadow]:
    keys = entries.keys(r)
    if not entries.is_set or len(keys) < 2 or not (entries.written or entries.removed):
        return keys
    are_constants = all(isinstance(key, Plain) for key in keys.values())
    if not (owner.is_new and entries.has_known_order and are_constants):
        raise unmodelled("the order of a set")
    return {token: keys[token] for token in owner.real or set(iter(keys))}


class Derived(Iterator):
    """Made of other iterators, as `zip` is. `following` gives its next item."""

    __slots__ = ("arguments", "following", "keywords")

    def __init__(
        self,
        r: Recorder,
        base: type,
        following: Callable[[Recorder, Derived], Item],
        arguments: Sequence[Shadow] | None,
        keywords: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(r, base)
        self.following = following
        # Calling its class with these makes its like, in its present state. None if nothing does.
        self.arguments = arguments
        self.keywords = keywords or {}

    def advance(self, r: Recorder) -> Item:
        try:
            item = yield from self.following(r, self)
        except Raised as raised:
            if issubclass(raised.exception.base, StopIteration):
                raise unmodelled("a StopIteration from a callback") from None
            raise
        self._move(r)
        return item

    def rebuild(self, escape: Builder) -> Step | None:
        if self.arguments is None:
            return None
        arguments = [*map(escape, self.arguments), *self.keywords.values()]
        return escape.build(_C.call_with_keywords, self.base, tuple(self.keywords), *arguments)


class Generator(Iterator):
    __slots__ = ("frame", "function", "is_running", "returned")

    def __init__(self, r: Recorder, function: Obj, frame: Frame) -> None:
        super().__init__(r, types.GeneratorType)
        self.function = function
        self.frame = frame
        frame.is_tail = False
        self.is_running = False
        self.returned: Shadow | None = None

    def advance(self, r: Recorder) -> Item:
        return (yield from self.send(r, NONE))

    def send(self, r: Recorder, value: Shadow) -> Item:
        """What it yields, or None once it has returned."""
        frame = self.frame
        if self.is_running or (self.position == 0 and not identical(r, value, NONE)):
            raise Cut(Reason.RAISES, "a generator")
        if self.returned is not None:
            r.assign(self, "returned", NONE)
            return None
        stack = [*frame.stack, value] if self._move(r) else [*frame.stack]
        r.changes.append((self._suspend_at, frame.index, frame.next, frame.stack))
        frame.stack, self.is_running = stack, True
        try:
            item: Shadow = yield frame
        except Raised as raised:
            self._finish(r, NONE)
            if issubclass(raised.exception.base, StopIteration):
                raise Cut(Reason.RAISES, "a generator") from None
            raise
        if frame.has_returned:
            self._finish(r, item)
            return None
        r.assign(self, "is_running", False)
        # If it is dropped now, closing it runs its handlers.
        r.put(r.effects.obligations, self, has_cleanup(frame))
        return item

    def _suspend_at(self, index: int, following: int, stack: list[Shadow]) -> None:
        """Takes a resumption back."""
        frame, self.is_running = self.frame, False
        frame.index, frame.next, frame.stack = index, following, stack

    def _finish(self, r: Recorder, result: Shadow) -> None:
        r.assign(self, "is_running", False)
        r.assign(self, "returned", result)
        r.put(r.effects.obligations, self, False)

    def rebuild(self, escape: Builder) -> Step | None:
        frame = self.frame
        if self.returned is not None:
            return escape.build(_finished_generator, escape(self.function))
        unit = frame.instructions[frame.index].unit if self.position else -1
        slots = escape.build(_C.make_list, *map(escape, [*frame.locals, *frame.stack]))
        return escape.build(_suspended_generator, escape(self.function), unit, slots)


def has_cleanup(frame: Frame) -> bool:
    """Whether the `GeneratorExit` that closes it at its `yield` would reach code of the user's."""
    instructions = frame.instructions
    handler = instructions[frame.index].handler
    while handler is not None:
        at = handler.target
        if instructions[at].name == "PUSH_EXC_INFO":
            at += 1
            while _catches_an_ordinary_error(instructions[at : at + 3]):
                at = instructions[at + 2].target
            if instructions[at].name != "RERAISE":
                return True
        handler = instructions[at].handler
    return False


def _catches_an_ordinary_error(clause: list[Instruction]) -> bool:
    if [part.name for part in clause] != ["LOAD_GLOBAL", "CHECK_EXC_MATCH", "POP_JUMP_IF_FALSE"]:
        return False
    caught = getattr(builtins, clause[0].arg[0], None)
    return isinstance(caught, type) and issubclass(caught, Exception)


def _new_generator(function: types.FunctionType) -> Any:
    code = function.__code__
    named = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    generator = function(*[()] * code.co_argcount, **dict.fromkeys(named))
    assert inspect.isgenerator(generator)
    return generator


def _suspended_generator(function: types.FunctionType, unit: int, slots: list[Any]) -> Any:
    generator = _new_generator(function)
    _C.refill_generator(generator, unit, slots)
    return generator


def _finished_generator(function: types.FunctionType) -> Any:
    generator = _new_generator(function)
    generator.close()
    return generator
