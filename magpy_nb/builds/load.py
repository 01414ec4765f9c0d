"""How much of the processor the kernel uses, and how much it has had to wait for."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from magpy_nb.policy.pacing import Reading


def read_load() -> Reading:
    """Only Linux counts the waits. Elsewhere there seem to be none."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            nanoseconds += int(path.read_bytes().split()[1])
    return Reading(time.perf_counter(), time.process_time(), nanoseconds / 1e9)
