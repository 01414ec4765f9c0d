"""What a record's work takes without the JIT, which the statistics hold each hit against."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.backends.in_process import trial_inputs, trying_out
from magpy_nb.ir.graph import Graph
from magpy_nb.report.events import RegionLog
from magpy_nb.verify.observations import without_warnings

MAX_COPIED_BYTES = 16 << 20
# Where sizes vary, a hit that is this much shorter or longer is other work than was timed.
MAX_DRIFT = 3
RUNS, ENOUGH_SECONDS = 5, 0.2


@dataclass(frozen=True, slots=True)
class Baseline:
    seconds: float
    # Whether that is only the time of its graph's ops.
    is_lower_bound: bool
    # Of the replays that it was timed beside.
    replay_seconds: float = 0.0
    is_on_gpu: bool = False
    do_sizes_vary: bool = False
    # How much of a hit's saving may be chance. The statistics show it, but it pays for nothing.
    doubt: float = 0.0

    def credit(self, log: RegionLog, seconds: float, hits: int = 1) -> float:
        """For hits that each took this long on the host. Returns what each has surely saved."""
        plain, typical = self.seconds, self.replay_seconds
        if self.is_on_gpu:
            seconds = typical
        elif self.do_sizes_vary:
            if not typical / MAX_DRIFT <= seconds <= typical * MAX_DRIFT:
                return 0.0
            # A long hit may have been slowed by us, so it claims no more than a typical one.
            plain = seconds + (plain - typical) * min(seconds / typical, 1.0)
        else:  # A turn also holds what no hit does, such as a loader's next batch.
            seconds = max(seconds, typical)
        log.saved_seconds += hits * (plain - seconds)
        log.timed_seconds += hits * seconds
        log.timed_hits += hits
        if self.is_lower_bound:
            log.bounded_hits += hits
        # A winner's slow hit is no cost of ours: what has slowed it would have slowed Python too.
        return max(plain - seconds - self.doubt, min(self.seconds - typical - self.doubt, 0.0))


def time_on_copies(
    graph: Graph, function: GraphFunction, inputs: Sequence[torch.Tensor]
) -> float | None:
    """For `--wait`, which leaves no run to time. Its inputs may have been written to since the
    capture, so on a GPU this could assert.
    """
    copied = sum(graph.inputs[index].extent for index in graph.mutated)
    if graph.gpu or graph.is_dynamic or graph.overlapping or copied > MAX_COPIED_BYTES:
        return None
    runs: list[float] = []
    try:
        while len(runs) < RUNS and sum(runs[1:]) < ENOUGH_SECONDS:
            with without_warnings(), trying_out(graph):
                torch.set_grad_enabled(graph.grad_enabled)
                copies, start = trial_inputs(graph, inputs), time.perf_counter()
                function(*copies)
                runs.append(time.perf_counter() - start)
    except Exception:
        return None
    return min(runs)
