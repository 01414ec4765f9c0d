"""The time of a run. A GPU's is taken with events, so that nothing waits for it."""

from __future__ import annotations

import time
from typing import Any

import torch


class Stopwatch:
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
