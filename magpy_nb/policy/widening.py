"""Widen what varies: past a few distinct observations, a capture no longer takes one for granted.

Each observation is made at a key, which is the same in every capture from one place.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

# How many distinct ones stay as they are. The more that widening costs, the later it comes.
NUMBERS = 1  # Then an op's number is an input of the graph.
ALIASES = 1  # Then it is not guarded which of the tensors that are only read are the same.
SIZES = 2  # Then a size, or an integer that is used as one, is symbolic.
PATHS = 3  # Then each turn of a loop, or each call of a recursion, is a region.
CONSTANTS = 4  # Then the trace ends where a value has to be a constant.
MAX_REMEMBERED = 16


def widens(observed: Collection[Any], limit: int) -> bool:
    return len(observed) > limit


class Observations:
    def __init__(self) -> None:
        self._seen: dict[int, set[Any]] = {}

    def add(self, key: int, value: Hashable) -> set[Any]:
        """Returns the distinct values that have been seen at this key."""
        seen = self._seen.setdefault(key, set())
        if len(seen) < MAX_REMEMBERED:
            seen.add(value)
        return seen

    def at(self, key: int) -> Collection[Any]:
        return self._seen.get(key, ())

    def clear(self) -> None:
        self._seen.clear()
