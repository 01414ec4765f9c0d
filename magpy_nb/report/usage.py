"""How a graph is used: how often, for how long, and on which inputs if the user asks."""

from __future__ import annotations

import statistics
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

MAX_SAMPLES = 64

# It gets a run's inputs beforehand, and returns what to call if the run succeeds. It never raises.
Watcher = Callable[[Sequence[torch.Tensor]], Callable[[], None]]


class Runner(Protocol):
    """What is counted of a record's runner."""

    hits: int
    next_sample: int


class Usage:
    """Only the replays that are sampled come here, so the others pay nothing for it."""

    def __init__(self) -> None:
        # By who waits for the next run, so that asking twice does the work once.
        self.watchers: dict[object, Watcher] = {}
        self._runs = 0
        self._samples: deque[float] = deque(maxlen=MAX_SAMPLES)
        # For each runner of the graph, how many of its hits are among `_runs`.
        self._counted: weakref.WeakKeyDictionary[Runner, int] = weakref.WeakKeyDictionary()

    @property
    def runs(self) -> int:
        uncounted = (one.hits - self._counted.get(one, one.hits) for one in self._runners())
        return self._runs + sum(uncounted)

    @property
    def seconds(self) -> float | None:
        """An estimate. On a GPU, it is of the host's time."""
        return statistics.median_low(self._samples) * self.runs if self._samples else None

    def add(self, runner: Runner) -> None:
        self._counted[runner] = runner.hits

    def remove(self, runner: Runner) -> None:
        self._runs += runner.hits - self._counted.pop(runner, runner.hits)

    def note(self, runner: Runner, seconds: float) -> None:
        self.remove(runner)
        self.add(runner)
        if self._runs > 1:  # The first may have waited for the compiler.
            self._samples.append(seconds)

    def watch(self, owner: object, watcher: Watcher) -> None:
        self.watchers[owner] = watcher
        for runner in self._runners():
            runner.next_sample = 0

    def _runners(self) -> list[Runner]:
        """Another thread may add one while Python loops over the weak dict itself."""
        return [one for reference in self._counted.keyrefs() if (one := reference()) is not None]
