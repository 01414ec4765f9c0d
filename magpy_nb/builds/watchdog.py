"""The script that ends a child: `python watchdog.py KERNEL_PID WORKER_PID LIMITS... [FOLDER]`.

A worker that is stopped, or stuck with the GIL, can't end itself, and a kernel that was killed
can't end it either. So this is a process of its own, which needs only the standard library.

It reads `BUSY` and `IDLE` from the kernel. When a compile passes a limit, it prints which, and
exits with `STALLED` or `OVERRAN`.
"""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import sys
import time
from typing import NamedTuple

BUSY, IDLE = b"1", b"0"
STALLED, OVERRAN = 3, 4
POLL_SECONDS = 0.2
SAMPLE_SECONDS = 2.0


class Limits(NamedTuple):
    """Seconds, for one compile. A worker that others starve of CPU runs up only the last."""

    stalled: float = 60
    cpu: float = 15 * 60
    wall: float = 60 * 60


class Activity(NamedTuple):
    cpu_seconds: float
    # Whether a process runs, or waits for a core or the disk.
    is_runnable: bool


class Compile:
    """One compile's account. Its time is counted in steps, so that a paused machine adds none."""

    def __init__(self, limits: Limits, start: Activity) -> None:
        self._limits = limits
        self._start = self._last = start
        self._seconds = self._stalled_seconds = 0.0

    def verdict(self, seconds: float, now: Activity) -> tuple[int, str] | None:
        limits = self._limits
        is_active = now.is_runnable or now.cpu_seconds != self._last.cpu_seconds
        self._last = now
        self._seconds += seconds
        self._stalled_seconds = 0.0 if is_active else self._stalled_seconds + seconds
        if self._stalled_seconds >= limits.stalled:
            return STALLED, f"it did nothing for {limits.stalled:g} s"
        if now.cpu_seconds - self._start.cpu_seconds >= limits.cpu:
            return OVERRAN, f"one graph took over {limits.cpu:g} s of CPU time"
        if self._seconds >= limits.wall:
            return OVERRAN, f"one graph took over {limits.wall:g} s"
        return None


def activity(group: int) -> Activity:
    """Of the worker and its compilers. Without /proc, they always seem to be at work."""
    ticks, states = 0, set()
    with contextlib.suppress(OSError):
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
                if int(fields[2]) == group:
                    states.add(fields[0])
                    ticks += sum(map(int, fields[11:15]))  # its own, and its ended children's
    return Activity(ticks / os.sysconf("SC_CLK_TCK"), not states or bool(states & {b"R", b"D"}))


def watch(kernel: int, worker: int, limits: Limits) -> int:
    step = min(SAMPLE_SECONDS, min(limits) / 4)
    current, sampled = None, 0.0
    # The pipe can't tell: it stays open while any process that the kernel forked has a copy.
    while os.getppid() == kernel:
        if select.select([sys.stdin], [], [], POLL_SECONDS)[0]:
            if not (news := os.read(sys.stdin.fileno(), 4096)):
                break
            current = Compile(limits, activity(worker)) if news.endswith(BUSY) else None
            sampled = time.monotonic()
        elif current is not None and (seconds := time.monotonic() - sampled) >= step:
            sampled += seconds
            if verdict := current.verdict(min(seconds, 2 * SAMPLE_SECONDS), activity(worker)):
                print(verdict[1], flush=True)
                return verdict[0]
    return 0


def kill_group(worker: int) -> None:
    """The worker leads a group of its own, which holds any compiler that it runs."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)


def remove(folder: str | os.PathLike[str]) -> None:
    for _ in range(5):  # A dying compiler may still add a file.
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            break
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    kernel_pid, worker_pid, stalled, cpu, wall, *scratch = sys.argv[1:]
    try:
        sys.exit(watch(int(kernel_pid), int(worker_pid), Limits(*map(float, (stalled, cpu, wall)))))
    finally:
        kill_group(int(worker_pid))
        if scratch:
            remove(*scratch)
