"""What a deque holds. One from outside is not read: the run's appends are only noted."""

from __future__ import annotations

from magpy_nb.capture.state.shadows import Shadow


class Queue:
    __slots__ = ("appends", "first_size", "items", "limit")

    def __init__(self, limit: int | None, first_size: int = 0) -> None:
        self.limit = limit  # its `maxlen`
        self.first_size = first_size
        self.appends = 0
        # All of a new deque's items, or those that were appended to one from outside.
        self.items: list[Shadow] = []
