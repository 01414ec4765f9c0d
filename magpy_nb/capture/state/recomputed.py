"""Blocks under `torch.utils.checkpoint`, whose Python eager runs again in the backward pass.

A graph repeats only their ops. That is the same if the block changes nothing that is older than
itself, and if nothing that it has read changes before the pass.
"""

from __future__ import annotations

from typing import Any

from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.journal import Journal
from magpy_nb.capture.state.shadows import births
from magpy_nb.ir.reasons import Reason

# As a key: every part of a container.
WHOLE = object()
# As a holder: the memory of NumPy's arrays, which any tensor may share.
ARRAYS = object()
STALE = "what its function reads changes before the backward pass"
SPLIT = "its backward pass is not in the same graph"


class Block:
    def __init__(self) -> None:
        self.born = next(births)
        # The keys or fields that it has read, by the shadow or the store that holds them.
        self.reads: dict[Any, set[Any]] = {}


class Recomputed:
    """A `holder` is a shadow or a store. Its `born` is negative if it is older than the trace."""

    def __init__(self) -> None:
        self.open: Block | None = None
        # Those that autograd has recorded.
        self.blocks: list[Block] = []
        self.is_stale = False

    def refuse(self, why: str) -> None:
        if self.open is not None:
            raise Cut(Reason.CHECKPOINT, why)

    def note_read(self, holder: Any, key: Any = WHOLE) -> None:
        if self.open is not None:
            self.open.reads.setdefault(holder, set()).add(key)

    def note_untracked_change(self, r: Journal) -> None:
        """Any block may have read it, as it may a tensor's memory or a class's attribute."""
        if self.blocks:
            r.assign(self, "is_stale", True)

    def note_write(self, r: Journal, holder: Any, key: Any = WHOLE) -> None:
        if self.open is not None and holder.born < self.open.born:
            self.refuse("its function has an effect")
        self.note_change(r, holder, key)

    def note_change(self, r: Journal, holder: Any, key: Any = WHOLE) -> None:
        for block in self.blocks:
            read = block.reads.get(holder)
            if read and (key is WHOLE or key in read or WHOLE in read):
                r.assign(self, "is_stale", True)
