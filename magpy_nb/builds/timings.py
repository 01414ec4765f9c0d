"""The times of runs. A GPU's are taken with events, so that nothing waits for it."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

import torch


class Stopwatch:
    """For one run."""

    def __init__(self, gpu: torch.device | None) -> None:
        self._gpu = gpu
        self._started = self._host_seconds = 0.0
        self._events: list[Any] = []

    def start(self, lead: float = 0.0) -> None:
        """The host has already spent `lead` on the run."""
        self._record_event()
        self._started = time.perf_counter() - lead

    def stop(self, now: float) -> float:
        """Returns the host's time."""
        self._record_event()
        self._host_seconds = now - self._started
        return self._host_seconds

    @property
    def seconds(self) -> float | None:
        """None until the device has got through the run."""
        if self._gpu is None:
            return self._host_seconds
        start, end = self._events
        return start.elapsed_time(end) / 1000 if end.query() else None

    def _record_event(self) -> None:
        if self._gpu is not None:
            self._events.append(torch.Event(self._gpu, enable_timing=True))
            self._events[-1].record(torch.accelerator.current_stream(self._gpu))


class Timings:
    """For a series of runs."""

    def __init__(self) -> None:
        self._finished: list[float] = []
        self._pending: deque[Stopwatch] = deque()

    def __len__(self) -> int:
        return len(self._finished) + len(self._pending)

    @property
    def seconds(self) -> list[float]:
        """Of the runs that the device has got through."""
        while self._pending and (seconds := self._pending[0].seconds) is not None:
            self._pending.popleft()
            self._finished.append(seconds)
        return self._finished

    def add(self, stopwatch: Stopwatch) -> None:
        """Of a run that has just ended."""
        stopwatch.stop(time.perf_counter())
        self._pending.append(stopwatch)
