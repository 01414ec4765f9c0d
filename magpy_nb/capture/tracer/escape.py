"""Ends a trace: what the run made or changed, and is still in reach, becomes builds and effects."""

from __future__ import annotations

import collections
import functools
import operator
import types
from typing import Any

from magpy_nb import _C, torch_compat
from magpy_nb.capture.autograd.results import Results
from magpy_nb.capture.state.builder import Rebuildable
from magpy_nb.capture.state.cuts import Address, Identity, Transient
from magpy_nb.capture.state.frames import Checkpoint
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, Obj, Shadow, Tensor
from magpy_nb.capture.state.transforms import Wrapped
from magpy_nb.capture.values.cells import CONTENTS
from magpy_nb.capture.values.iterators import VIEWS
from magpy_nb.capture.values.queues import Queue
from magpy_nb.capture.values.stores import Entries, Items
from magpy_nb.ir.steps import Kind, Step

_UNDER_WAY = object()


class CannotEscape(Exception):
    """The trace has to end before `birth`. If that is None, it can't be kept at all."""

    def __init__(self, birth: Checkpoint | None, is_block: bool = False) -> None:
        self.birth = birth
        self.is_block = is_block


class Escape:
    """Call it with a shadow, for the operand that gives its value at replay."""

    def __init__(self, r: Recorder, detaches: bool) -> None:
        self.r = r
        self.results = Results(self, detaches)
        self.builds: list[Step] = []
        self.effects: list[Step] = []
        self._made: dict[Any, Any] = {}
        self._unfilled: list[Obj] = []
        self._filling: set[Shadow] = set()

    def build(self, function: Any, *args: Any) -> Step:
        self.builds.append(Step(Kind.BUILD, function, args))
        return self.builds[-1]

    def effect(self, function: Any, *args: Any) -> None:
        self.effects.append(Step(Kind.EFFECT, function, args))

    def __call__(self, value: Shadow) -> Any:
        if value.step is not None:
            return value.step
        if not isinstance(value, Obj):
            return value.real
        if value not in self._made:
            self._made[value] = _UNDER_WAY
            owner = value.fields.get("<owner>")
            self._made[value] = (
                self.build(_C.instance_dict, self(owner)) if owner else self._make(value)
            )
            self._filling.add(value)
            self._fill(value)
            self._filling.remove(value)
        if self._made[value] is _UNDER_WAY:  # It holds itself, and can't be made empty first.
            raise CannotEscape(value.birth if isinstance(value, Transient) else None)
        return self._made[value]

    def filled(self, container: Shadow, birth: Checkpoint) -> Any:
        """For an iterator that was born at `birth`, which can't be made before the items are in."""
        if container in self._filling:
            raise CannotEscape(birth)
        return self(container)

    def leave_by_return(self, result: Shadow) -> Any:
        operand = self(result)
        self._write_back()
        self.effect(list.clear, self.r.frames)
        return operand

    def leave_at(self, checkpoint: Checkpoint) -> None:
        suspended = []
        frame, index, stack = checkpoint.frame, checkpoint.position, checkpoint.stack
        while True:
            slots = map(self, [*frame.locals, *stack])
            fields = self(frame.code), self(frame.globals), self(frame.names), index
            suspended.append(self.build(_C.make_list, *fields, *slots))
            if frame.caller is None:
                break
            frame, index, stack = frame.caller, frame.caller_index, frame.caller_stack
        frames = self.build(_C.make_list, *suspended[::-1])
        self._write_back()
        self.effect(operator.setitem, self.r.frames, slice(None), frames)

    # New objects.

    def _make(self, value: Obj) -> Any:
        """The object itself. Whatever can be added to it later is left to `_fill`."""
        base: Any = value.base
        fields = {name: field for name, field in value.fields.items() if field is not None}
        if isinstance(value, Wrapped):
            raise CannotEscape(value.birth)
        if isinstance(value, Tensor):
            return self.results(value.node)
        if base in (set, frozenset):
            return self._set(value)
        if isinstance(value, Identity | Address) and value.target.step is not None:
            return self.build(id, value.target.step)
        if isinstance(value, Transient):
            made = value.rebuild(self) if isinstance(value, Rebuildable) else None
            if made is None:
                raise CannotEscape(value.birth, "<block>" in value.fields)
            return made
        cls = self(value.cls or NONE)
        if issubclass(base, tuple):
            items = self._tuple(value.content.known)
            return items if cls is tuple else self.build(base.__new__, cls, items)
        if base is types.FunctionType:
            return self._function(fields)
        if base in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            function, owner = self(fields["__func__"]), self(fields["__self__"])
            if base is types.MethodType:
                return self.build(base, function, owner)
            if type(fields["__func__"].real) is types.ClassMethodDescriptorType:
                return self.build(types.ClassMethodDescriptorType.__get__, function, None, owner)
            return self.build(_C.field, owner, function)
        if base in VIEWS:
            mapping = fields["mapping"]
            assert isinstance(mapping, Obj)
            return self.build(getattr(mapping.base, VIEWS[base]), self(mapping))
        if base is functools.partial:
            made = self.build(base, self(fields["func"]))
            parts = (self(fields[name]) for name in ("func", "args", "keywords"))
            self.build(vars(base)["__setstate__"], made, self.build(_C.make_tuple, *parts, None))
            return made
        if base is collections.deque:
            return self.build(base, (), value.content.limit)
        names = _CONSTRUCTOR_FIELDS.get(base)
        if names is not None:
            return self.build(base, *(self(fields[name]) for name in names))
        return self.build(base.__new__, cls)

    def _fill(self, value: Obj) -> None:
        made, content = self._made[value], value.content
        if value.base is list and content is not None and content.known:
            self.build(list.extend, made, self._tuple(content.known))
        elif isinstance(content, Queue):
            self.build(collections.deque.extend, made, self._tuple(content.items))
        elif isinstance(content, Entries) and not content.is_set:
            if content.hidden is not None:
                raise CannotEscape(content.hidden.birth)
            for key, item in content.written.values():
                self.build(_setter(value), made, self(key), self(item))
        elif value.base is types.CellType and (contents := value.fields[CONTENTS]) is not None:
            self.build(setattr, made, CONTENTS, self(contents))
        for name, field in value.fields.items():
            descriptor = self.r.effects.written_fields.get((value, name))
            if descriptor is not None and field is not None:
                self.build(type(descriptor.real).__set__, self(descriptor), made, self(field))
        attributes = None if "__dict__" in value.fields else value.attributes
        has_attributes = isinstance(attributes, Obj) and attributes.content.written
        if attributes and has_attributes and self._made.get(attributes) is not _UNDER_WAY:
            self(attributes)

    def _tuple(self, items: list[Shadow]) -> Step:
        return self.build(_C.make_tuple, *map(self, items))

    def _set(self, value: Obj) -> Any:
        assert isinstance(value, Transient)
        entries: Entries = value.content
        if value.real is not None:
            return value.real
        if entries.history is not None and not entries.has_known_order:
            made = self.build(set)
            for method, *keys in entries.history:
                self.build(method, made, *map(self, keys))
            return made
        if not entries.has_known_order and len(entries.written) > 1:
            raise CannotEscape(value.birth)
        keys = [self(key) for key, _ in entries.written.values()]
        return self.build(value.base, self.build(_C.make_tuple, *keys))

    def _function(self, fields: dict[str, Shadow]) -> Step:
        code, scope = self(fields["__code__"]), self(fields["__globals__"])
        # The cells come first, and empty: a function that calls itself is in one of them.
        closure = fields["__closure__"]
        cells = closure.content.known if isinstance(closure, Obj) else []
        unfilled = [cell for cell in cells if cell.step is None and cell not in self._made]
        for cell in unfilled:
            self._made[cell] = self.build(types.CellType)
        defaults = self(fields["__defaults__"])
        made = self.build(types.FunctionType, code, scope, None, defaults, self(closure))
        self._unfilled += unfilled
        if fields["__kwdefaults__"] is not NONE:
            self.build(setattr, made, "__kwdefaults__", self(fields["__kwdefaults__"]))
        if fields["<annotations>"] is not NONE:
            self.build(_annotate, made, self(fields["<annotations>"]))
        return made

    # Outside objects.

    def _write_back(self) -> None:
        r = self.r
        for function, *operands in r.effects.calls:
            self.effect(function, *(self(x) if isinstance(x, Tensor) else x for x in operands))
        for owner in r.effects.written:
            if isinstance(owner.content, Items):
                self._write_items(owner.content)
            elif isinstance(owner.content, Entries):
                self._write_entries(owner.content)
            elif isinstance(owner.content, Queue):
                self.effect(collections.deque.extend, owner.step, self._tuple(owner.content.items))
        for (owner, name), descriptor in r.effects.written_fields.items():
            if not owner.is_new:
                value = self(owner.fields[name] or NONE)
                self.effect(type(descriptor.real).__set__, self(descriptor), owner.step, value)
        for made, is_needed in r.effects.obligations.items():
            if is_needed:
                self(made)
        while self._unfilled:
            self._fill(self._unfilled.pop())
        self.results.finish()
        if r.grad_mode != r.entry_grad_mode:
            self.effect(torch_compat.set_grad_enabled, r.grad_mode)

    def _write_items(self, items: Items) -> None:
        added = self._tuple(items.known if items.is_replaced else items.appended)
        if items.is_replaced:
            self.effect(list.__setitem__, items.owner.step, slice(None), added)
        else:
            self.effect(list.extend, items.owner.step, added)

    def _write_entries(self, entries: Entries) -> None:
        owner = entries.owner
        if entries.history is not None:
            for method, *keys in entries.history:
                self.effect(method, owner.step, *map(self, keys))
            return
        for key in entries.removed.values():
            if entries.is_set:
                self.effect(set.discard, owner.step, self(key))
            else:
                self.effect(owner.base.pop, owner.step, self(key), None)  # type: ignore[attr-defined]
        for key, value in (*entries.written.values(), *entries.blind_writes):
            if entries.is_set:
                self.effect(set.add, owner.step, self(key))
            else:
                self.effect(_setter(owner), owner.step, self(key), self(value))


_CONSTRUCTOR_FIELDS: dict[type, tuple[str, ...]] = {
    slice: ("start", "stop", "step"),
    super: ("__thisclass__", "__self__"),
    collections.defaultdict: ("default_factory",),
    types.MappingProxyType: ("mapping",),
    types.GenericAlias: ("origin", "arguments"),
    types.CellType: (),
    types.SimpleNamespace: (),
}


def _setter(mapping: Obj) -> Any:
    is_ordered = mapping.base is collections.OrderedDict
    return collections.OrderedDict.__setitem__ if is_ordered else dict.__setitem__


def _annotate(function: types.FunctionType, flat: tuple[Any, ...]) -> None:
    function.__annotations__ = dict(zip(flat[::2], flat[1::2], strict=True))
