"""Holds a graph's compiled code against its uncompiled function, on the calls that come anyway."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch

from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.builds.stopwatch import Stopwatch
from magpy_nb.ir.graph import Graph
from magpy_nb.policy.trials import Round, Way


class TierChoice:
    """The choice is final, so compiled code has to lose two rounds."""

    def __init__(self, graph: Graph, compiled: GraphFunction, uncompiled: GraphFunction) -> None:
        self._functions = {Way.TIMED_JIT: compiled, Way.TIMED_PLAIN: uncompiled}
        self._graph, self._round, self._has_lost = graph, Round(graph.is_dynamic), False
        # A GPU may not have got through these runs yet.
        self._ended: deque[tuple[Way, Stopwatch]] = deque()
        self.winner: GraphFunction | None = None
        self.uncompiled_seconds = 0.0

    def run(self, inputs: Sequence[torch.Tensor]) -> Any:
        way, stopwatch = self._round.way, Stopwatch(self._graph.gpu)
        stopwatch.start()
        outputs = self._functions[way](*inputs)
        stopwatch.stop(perf_counter())
        self._ended.append((way, stopwatch))
        while self._ended and (seconds := self._ended[0][1].seconds) is not None:
            self._note(self._ended.popleft()[0], seconds)
        return outputs

    def _note(self, way: Way, seconds: float) -> None:
        current = self._round
        if way is not current.way or not current.add(seconds) or not (verdict := current.verdict()):
            return
        self._round, self.uncompiled_seconds = Round(self._graph.is_dynamic), verdict.plain
        if self._has_lost or not verdict.is_loss:
            self.winner = self._functions[Way.TIMED_PLAIN if verdict.is_loss else Way.TIMED_JIT]
        self._has_lost = verdict.is_loss
