"""How much of the processor the kernel uses, and how much it has had to wait for."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from magpy_nb.policy.pacing import Reading


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_load(lost_seconds: float, lending_seconds: float) -> Reading:
    """Only Linux counts the waits. Elsewhere there seem to be none."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            nanoseconds += int(path.read_bytes().split()[1])
    delay = nanoseconds / 1e9 + lost_seconds
    return Reading(time.perf_counter(), time.process_time(), delay, lending_seconds)
