"""Times functions that do the same, on the calls that they would get anyway."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch

from magpy_nb.compiler.fx_module import GraphFunction
from magpy_nb.trace.graph import Graph

# Runs of each contestant. The fastest counts, since noise only ever adds.
TRIALS = 4
# A short graph needs more runs to warm the processor's caches, and they cost little.
MAX_TRIALS = 32
ENOUGH_SECONDS = 0.02


class Race:
    """Between a graph's compiled function, if it has one, and its uncompiled function."""

    def __init__(
        self, graph: Graph, compiled: GraphFunction | None, uncompiled: GraphFunction
    ) -> None:
        specs = (*graph.inputs, *graph.output_specs)
        self._devices = {spec.device for spec in specs if spec.device.type != "cpu"}
        self._times: dict[GraphFunction, list[float]] = {compiled or uncompiled: [], uncompiled: []}
        self.winner: GraphFunction | None = None
        self.uncompiled_seconds = 0.0

    def run(self, inputs: Sequence[torch.Tensor]) -> Any:
        times = self._times
        function = min(times, key=lambda function: len(times[function]))
        start = self._now()
        outputs = function(*inputs)
        times[function].append(self._now() - start)
        runs = list(times.values())
        # A clear win for compiled code needs no repeats, which would cost the user time.
        if all(runs) and (min(runs[0]) < 0.8 * min(runs[-1]) or _are_enough(runs)):
            self.uncompiled_seconds = min(runs[-1])
            self.winner = min(times, key=lambda function: min(times[function]))
        return outputs

    def _now(self) -> float:
        for device in self._devices:
            torch.accelerator.synchronize(device)
        return time.perf_counter()


def _are_enough(runs: list[list[float]]) -> bool:
    count, slowest = min(map(len, runs)), max(map(min, runs))
    return count >= MAX_TRIALS or (count >= TRIALS and count * slowest >= ENOUGH_SECONDS)
