"""The steps of a trace so far, and an undo log that can wind it back to a checkpoint."""

from __future__ import annotations

import operator
from typing import Any

from magpy_nb.capture.state.frames import Checkpoint
from magpy_nb.ir.steps import Step

_ABSENT = object()


class Journal:
    __slots__ = ("changes", "steps")

    def __init__(self) -> None:
        self.steps: list[Step] = []
        # Each is a function and its arguments, and takes back one change to a shadow.
        self.changes: list[tuple[Any, ...]] = []

    def assign(self, target: Any, name: str, value: Any) -> None:
        self.changes.append((setattr, target, name, getattr(target, name)))
        setattr(target, name, value)

    def put(self, table: dict[Any, Any], key: Any, value: Any = None) -> None:
        old = table.get(key, _ABSENT)
        undo = (table.pop, key) if old is _ABSENT else (table.__setitem__, key, old)
        self.changes.append(undo)
        table[key] = value

    def remove(self, table: dict[Any, Any], key: Any) -> None:
        is_last = next(reversed(table)) == key
        position = len(table) - 1 if is_last else operator.indexOf(table, key)
        self.changes.append((_insert, table, position, key, table.pop(key)))

    def push(self, items: list[Any], value: Any) -> None:
        self.changes.append((items.pop,))
        items.append(value)

    def rewind(self, checkpoint: Checkpoint) -> None:
        del self.steps[checkpoint.steps :]
        while len(self.changes) > checkpoint.changes:
            undo, *arguments = self.changes.pop()
            undo(*arguments)


def _insert(table: dict[Any, Any], position: int, key: Any, value: Any) -> None:
    later = {other: table.pop(other) for other in list(table)[position:]}
    table[key] = value
    table |= later
