"""Times functions that do the same, on the calls that they would get anyway."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

import torch

from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.builds.timings import Stopwatch, Timings
from magpy_nb.ir.graph import Graph

# Runs of each function. The fastest counts, since noise only ever adds.
TRIALS = 4
# A short graph needs more runs to warm the processor's caches, and they cost little.
MAX_TRIALS = 32
ENOUGH_SECONDS = 0.02
# Where sizes vary, the median counts, of at least this many.
VARIED_TRIALS = 16
VARIED_MARGIN = 1.25


class TierChoice:
    """Between a graph's compiled function and its uncompiled one."""

    def __init__(self, graph: Graph, compiled: GraphFunction, uncompiled: GraphFunction) -> None:
        self._times = {one: Timings() for one in (compiled, uncompiled)}
        self._is_dynamic, self._gpu = graph.is_dynamic, graph.gpu
        self.winner: GraphFunction | None = None
        self.uncompiled_seconds = 0.0

    def run(self, inputs: Sequence[torch.Tensor]) -> Any:
        times = self._times
        function = min(times, key=lambda function: len(times[function]))
        stopwatch = Stopwatch(self._gpu)
        stopwatch.start()
        outputs = function(*inputs)
        times[function].add(stopwatch)
        runs = [timings.seconds for timings in times.values()]
        count = min(map(len, runs))
        if count >= (VARIED_TRIALS if self._is_dynamic else 1):
            typical = [statistics.median(one) if self._is_dynamic else min(one) for one in runs]
            is_enough = count >= TRIALS and count * max(typical) >= ENOUGH_SECONDS
            # A clear win for compiled code needs no repeats, which would cost the user time.
            if typical[0] < 0.8 * typical[-1] or is_enough or count >= MAX_TRIALS:
                self.uncompiled_seconds = typical[-1]
                # Where the work differs from run to run, a close result says nothing.
                margin = VARIED_MARGIN if self._is_dynamic else 1
                self.winner = list(times)[-1 if typical[0] > margin * typical[-1] else 0]
        return outputs
