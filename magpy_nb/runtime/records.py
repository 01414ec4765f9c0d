"""A record, and the choice of how its graph is run."""

from __future__ import annotations

from typing import Any

import torch

from magpy_nb.compiler.backends import Backend
from magpy_nb.compiler.fx_module import GraphFunction
from magpy_nb.compiler.races import Race
from magpy_nb.compiler.record import Assembled
from magpy_nb.runtime.contests import Contest
from magpy_nb.runtime.graphs import Graphs, SharedGraph
from magpy_nb.runtime.options import Options
from magpy_nb.trace.frames import Suspended
from magpy_nb.trace.steps import Kind, Trace

# An uncompiled graph needs copies of what it writes to, such as all of an optimiser's state.
MAX_BACKUP_BYTES = 1 << 20


class Record:
    def __init__(self, trace: Trace, assembled: Assembled, graphs: Graphs) -> None:
        self.program = self._with_backups = assembled.program
        self._without_backups = assembled.without_backups
        self.steps = assembled.steps
        self.guards_end = assembled.guards_end
        self.graph = assembled.graph
        self.graph_step = assembled.graph_step
        # The places that branch on its graph's results.
        late_steps = self.steps[self.guards_end :]
        self.branches = {step.note for step in late_steps if step.kind is Kind.GUARD}
        self.returns = trace.returns
        self.is_whole = trace.is_whole
        self.operations, self.instructions = trace.operations, trace.instructions
        self.origin = trace.origin
        self.hits = 0
        self.late_failures = 0
        # The options of its last run, and what runs its graph under them.
        self.options: Options | None = None
        self.function: GraphFunction | None = None
        # The best time of its graph's ops without a compiler, once that is known.
        self.eager_seconds: float | None = None
        self.contest: Contest | None = None
        # Its graph, while plain Python is to stand in until that has been compiled.
        self.awaited: SharedGraph | None = None
        self._graphs = graphs

    def use(self, options: Options) -> SharedGraph | None:
        previous, self.options = self.options, options
        if self.graph is None:
            return None
        shared = self._graphs.share(self.graph, options.backend, self.origin)
        if previous != options:
            self.run_with(_Warmup(self, shared, options.wait))
            self.contest = self.eager_seconds = None
            written = sum(self.graph.inputs[index].extent for index in self.graph.mutated)
            is_in_background = options.backend == Backend("inductor") and not options.wait
            self.awaited = shared if is_in_background and written > MAX_BACKUP_BYTES else None
        return shared

    def is_waiting(self, frames: list[Suspended]) -> bool:
        """Whether it fits the frames, but would have to copy too much to run uncompiled."""
        shared = self.awaited
        if shared is None or self.program.check(frames)[0] >= 0:
            return False
        shared.request([])
        if not shared.is_settled:
            return True
        self.awaited = None
        if shared.compiled is not None:
            self.run_with(shared.compiled)
            self.eager_seconds = 0.0  # Only plain Python can say whether it gains.
        return False

    def run_with(self, function: GraphFunction) -> None:
        # Another thread may be about to replay, so the backups go last and come back first.
        self.program = self._with_backups
        self.function = function
        if self._without_backups is not None and getattr(function, "is_atomic", False):
            self.program = self._without_backups

    def retry_uncompiled(self, frames: list[Suspended]) -> tuple[int, Any]:
        """Its graph raised. If that was the compiled code's own doing, the code is dropped."""
        assert self.graph is not None and self.options is not None and self.graph_step is not None
        shared = self._graphs.share(self.graph, self.options.backend, self.origin)
        failed, result = self._with_backups.run(frames, shared.uncompiled)
        if not 0 <= failed <= self.graph_step:
            self.run_with(shared.uncompiled)
            shared.reject()
        return failed, result


class _Warmup:
    """Runs a record's graph until its compiled code has arrived, and has been timed."""

    def __init__(self, record: Record, shared: SharedGraph, wait: bool) -> None:
        self._record = record
        self._shared = shared
        self._wait = wait
        self._race: Race | None = None

    def __call__(self, *inputs: torch.Tensor) -> Any:
        shared = self._shared
        shared.request(inputs)
        if self._wait:
            shared.wait()
            self._settle(shared.compiled or shared.uncompiled)
            return (shared.compiled or shared.uncompiled)(*inputs)
        if not shared.is_settled:
            return shared.uncompiled(*inputs)

        self._race = self._race or Race(shared.graph, shared.compiled, shared.uncompiled)
        outputs = self._race.run(inputs)
        if self._race.winner is not None:
            self._record.eager_seconds = self._race.uncompiled_seconds
            self._settle(self._race.winner)
        return outputs

    def _settle(self, function: GraphFunction) -> None:
        record = self._record
        if record.function is self:
            record.run_with(function)
