"""Drops a schedule's dead calls, and places its buffers in the arena.

All schedules share one arena, so it stays in the processor's caches, and no graph keeps memory.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import torch

from magpy_nb.ir.schedule import Call, Schedule

ARENA_BYTES = 16 << 20
# That of torch's allocator. A kernel may take another path on memory that is aligned otherwise.
ALIGNMENT = 64


@functools.cache
def arena() -> torch.UntypedStorage:
    """Its pages take memory only once they are used."""
    return torch.UntypedStorage(ARENA_BYTES)  # type: ignore[no-untyped-call]


def live_calls(schedule: Schedule) -> list[Call]:
    needed, calls = {view.buffer for view in schedule.outputs}, []
    for call in reversed(schedule.calls):
        if not call.is_pure or call.results[0][0] in needed:
            needed.update(view.buffer for view in call.operands)
            calls.append(call)
    return calls[::-1]


class Planner:
    """Hands out places in the arena, and takes them back."""

    def __init__(self) -> None:
        self._end = 0
        self._free: dict[int, list[int]] = {}

    def take(self, size: int) -> int | None:
        """None if there is no room. The place that was freed last is the likeliest to be cached."""
        size = _rounded(size)
        if self._free.get(size):
            return self._free[size].pop()
        if self._end + size > ARENA_BYTES:
            return None
        self._end += size
        return self._end - size

    def give_back(self, start: int, size: int) -> None:
        self._free.setdefault(_rounded(size), []).append(start)


def last_uses(calls: Sequence[Call], kept: Iterable[int]) -> list[list[int]]:
    """For each call, the buffers that no later one uses."""
    last = {buffer: at for at, call in enumerate(calls) for buffer in call.buffers()}
    for buffer in kept:
        last.pop(buffer, None)
    ends: list[list[int]] = [[] for _ in calls]
    for buffer, at in last.items():
        ends[at].append(buffer)
    return ends


def _rounded(size: int) -> int:
    return -(-max(size, 1) // ALIGNMENT) * ALIGNMENT
