"""The times of a series of runs. A GPU's are taken with events, so that nothing waits for it."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

import torch


class Timings:
    def __init__(self, gpu: torch.device | None) -> None:
        self._gpu = gpu
        self._start: Any = None
        self._finished: list[float] = []
        self._pending: deque[tuple[Any, Any]] = deque()

    def __len__(self) -> int:
        return len(self._finished) + len(self._pending)

    @property
    def seconds(self) -> list[float]:
        """Of the runs that the device has got through."""
        while self._pending and self._pending[0][1].query():
            start, end = self._pending.popleft()
            self._finished.append(start.elapsed_time(end) / 1000)
        return self._finished

    def start(self) -> None:
        self._start = self._now()

    def stop(self, host_seconds: float | None = None) -> None:
        """`host_seconds` takes the place of this clock, where that is the host's."""
        start, self._start = self._start, None
        if self._gpu is None:
            self._finished.append(self._now() - start if host_seconds is None else host_seconds)
        elif start is not None:
            self._pending.append((start, self._now()))

    def _now(self) -> Any:
        if self._gpu is None:
            return time.perf_counter()
        event = torch.Event(self._gpu, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._gpu))
        return event
