"""Keeps the C allocator from returning a step's temporaries to the system after every step.

glibc trims its heap whenever 128 KB lie free at the top, and each page then faults again. What a
capture leaves in the heap can move a step's temporaries there, and slow even plain Python.
"""

from __future__ import annotations

import functools

from magpy_nb.ir.memory import KEPT_HEAP_BYTES


@functools.cache
def raise_trim_threshold() -> None:
    """Freeing a large block sets the threshold to twice its size, unless the user has fixed it.

    `mallopt` would do that too, but then later and larger blocks would no longer raise it.
    """
    bytes(KEPT_HEAP_BYTES // 2)  # Zeroed on demand, so no page is touched.
