"""Times the parts of a replay. Ever fewer replays are sampled, so that hits stay cheap."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

from magpy_nb.report.events import RegionLog, Sample
from magpy_nb.runtime.records import Record
from magpy_nb.runtime.runners import Runner

# Each of the first so many hits is sampled. Then the gaps grow with the count.
DENSITY = 24


class Sampler:
    """Stands in for a record's function, for one replay."""

    def __init__(self, runner: Runner) -> None:
        self._function, self._usage = runner.function, runner.usage
        self._on_success: dict[object, Callable[[], None]] = {}
        self._started = self._ended = 0.0

    def __call__(self, *inputs: Any) -> Any:
        assert self._function is not None and self._usage is not None
        for owner, watcher in self._usage.watchers.copy().items():
            self._on_success[owner] = watcher(inputs)
        self._started = perf_counter()
        results = self._function(*inputs)
        self._ended = perf_counter()
        return results

    def note(self, log: RegionLog, record: Record, start: float, seconds: float) -> None:
        runner = record.runner
        runner.next_sample = runner.hits + runner.hits // DENSITY
        if self._started:
            guards, graph = self._started - start, self._ended - self._started
            log.divide_replays(guards, graph, seconds - guards - graph)
        if self._usage is not None and self._ended:
            self._usage.note(runner, self._ended - self._started)
            for owner, finish in self._on_success.items():
                if self._usage.watchers.pop(owner, None):
                    finish()
        tier = record.log.tier = runner.tier
        if record.is_whole and record.log.starts_region:
            log.samples.append(Sample(log.hits + log.misses, seconds, tier))
