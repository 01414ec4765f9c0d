"""How much more memory than eager a replay may need.

The promise is a quarter of eager's peak, plus 64 MB. Two things can add to the peak at once: what a
trace holds on to, and what the function that runs its graph needs. Each gets the `allowance`.
"""

from __future__ import annotations

import weakref

import torch

SLACK_BYTES = 24 << 20
# The rest of the 64 MB: freed memory that the allocator may keep.
KEPT_HEAP_BYTES = 16 << 20


def allowance(eager_peak: int) -> int:
    """`eager_peak` is the most that eager adds to the memory that was in use at the start."""
    return SLACK_BYTES + max(eager_peak, 0) // 8


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


class Allocations:
    """The bytes of those tensors that it has been shown, for as long as their memory is in use."""

    def __init__(self) -> None:
        self.live = 0
        self._sizes: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self._freed: list[weakref.ref[torch.UntypedStorage]] = []

    def add(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        # The callback is native, since the monitor would take a Python one for the user's code.
        reference = weakref.ref(storage, self._freed.append)
        if reference not in self._sizes:
            self._sizes[reference] = size = storage.nbytes()
            self.live += size

    def forget_freed(self) -> None:
        """Call it before an op, whose operands and results are all in use at once."""
        while self._freed:
            self.live -= self._sizes.pop(self._freed.pop())
