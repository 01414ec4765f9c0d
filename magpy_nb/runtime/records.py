"""A record, and the choice of how its graph is run."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

import torch

from magpy_nb.assemble.record import Assembled
from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.builds.races import Race
from magpy_nb.ir.frames import Suspended
from magpy_nb.ir.memory import allowance
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.sizes import WrongSizeError
from magpy_nb.ir.steps import Kind, TensorStep, Trace
from magpy_nb.report.usage import Usage
from magpy_nb.runtime.baselines import Baseline
from magpy_nb.runtime.graphs import MAX_REMEMBERED_SIZES, DynamicGraph, Graphs, SharedGraph
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.verifying import Verified
from magpy_nb.verify.atomic import made_atomic

# An uncompiled graph needs copies of what it writes to, such as all of an optimiser's state.
MAX_BACKUP_BYTES = 1 << 20
_NOT_ABOUT_SIZES = (Reason.NO_COMPILER, Reason.WRONG_ANSWER, Reason.UNCHECKED)


class Contest(Protocol):
    """Times a record's replays against plain Python."""

    def is_plains_turn(self, frames: list[Suspended]) -> bool: ...

    def run_plain(self, frames: list[Suspended]) -> Any: ...

    def start_replay(self) -> None: ...

    def note_replay(self, seconds: float) -> None: ...


class Record:
    def __init__(self, trace: Trace, assembled: Assembled, graphs: Graphs) -> None:
        self.program = self._with_backups = assembled.program
        self._without_backups = assembled.without_backups
        self.steps = assembled.steps
        self.guards_end = assembled.guards_end
        self.graph = assembled.graph
        self.graph_step = assembled.graph_step
        self._wrong_sizes = assembled.wrong_sizes
        # The places where the values in a tensor give another its size.
        self.sized_by_data = {
            step.sized_at for step in trace.steps if isinstance(step, TensorStep) and step.sized_at
        }
        # Those, and the places that branch on its graph's results.
        late_steps = self.steps[self.guards_end :]
        self.branches = {step.note for step in late_steps if step.kind is Kind.GUARD}
        self.branches |= self.sized_by_data
        self.is_dynamic = self.graph is not None and self.graph.is_dynamic
        # Called if the backend turns its graph down, and might take one with fixed sizes.
        self.on_declined: Callable[[], None] = lambda: None
        self.returns = trace.returns
        self.is_whole = trace.is_whole
        self.operations, self.instructions = trace.operations, trace.instructions
        self.origin = trace.origin
        self.effects, self.cause = trace.effects, trace.cause
        self.starts_region = False
        # Where the log counts the time that Python runs after it, if it ends at a break.
        self.break_index: int | None = None
        self.hits = self.next_sample = 0
        self.late_failures = 0
        # The options of its last run, and what runs its graph under them.
        self.options: Options | None = None
        self.function: GraphFunction | None = None
        # The best time of its graph's ops without a compiler, once that is known.
        self.eager_seconds: float | None = None
        self.contest: Contest | None = None
        self.baseline: Baseline | None = None
        self.ran_compiled = False
        # Its graph, while plain Python is to stand in until that has been compiled.
        self.awaited: SharedGraph | None = None
        # How much more memory than plain Python it would need now, if that is too much.
        self.excess_bytes = 0
        self._allowance, self._released_bytes = allowance(trace.peak_bytes), trace.released_bytes
        graph = self.graph
        self._written_bytes = sum(graph.inputs[at].extent for at in graph.mutated) if graph else 0
        self.usage: Usage | None = None
        self._graphs = graphs

    def use(self, options: Options) -> SharedGraph | None:
        previous, self.options = self.options, options
        if self.graph is None:
            return None
        shared = self._graphs.share(self.graph, options.backend, self.origin)
        if not shared.steps:
            shared.steps, shared.effects = self.steps, self.effects
        if previous != options:
            if self.usage is not None:
                self.usage.remove(self)
            self.usage = shared.usage
            self.usage.add(self)
            shared.records.add(self)
            may_be_atomic = options.backend.is_inductor and not options.verify
            is_costly = self._written_bytes > MAX_BACKUP_BYTES or self._excess(is_atomic=False)
            may_fit = not self._excess(is_atomic=True)
            self.awaited = shared if may_be_atomic and is_costly and may_fit else None
            self.run_with(_Warmup(self, shared, options))
            self.contest = self.eager_seconds = None
            self.ran_compiled, self.next_sample = False, 0
        return shared

    def _excess(self, is_atomic: bool) -> int:
        """Of its backups, and of the old gradients that it would keep too long."""
        assert self.graph is not None and self.options is not None
        if self.options.verify or not self.options.backend.is_own:  # The user wants to see it run.
            return 0
        has_backups = not is_atomic or self._without_backups is None
        frees = is_atomic and any("cleared" in node.kwargs for node in self.graph.nodes)
        extra = self._written_bytes * has_backups + self._released_bytes * (not frees)
        return extra if extra > self._allowance else 0

    def is_waiting(self, frames: list[Suspended]) -> bool:
        """Whether it fits the frames, but would have to copy too much to run uncompiled."""
        shared = self.awaited
        if shared is None or self.program.check(frames)[0] >= 0:
            return False
        shared.request([])
        waits = self.options is not None and self.options.wait
        if not shared.is_settled:
            return not waits  # Under `wait`, its `_Warmup` does the waiting.
        self.awaited = None
        self.note_outcome(shared)
        if shared.compiled is not None:
            # Only plain Python can say whether it gains.
            self.adopt(shared, shared.compiled, eager_seconds=None if waits else 0.0)
        else:
            self.excess_bytes = self._excess(is_atomic=False)
        return False

    def adopt(
        self, shared: SharedGraph, compiled: GraphFunction, eager_seconds: float | None
    ) -> None:
        """Run the compiled code with no race. A contest has to wait for the end of its check."""
        self.ran_compiled = True
        if shared.is_being_checked:
            self.run_with(_FirstRuns(self, shared, compiled, eager_seconds))
        else:
            self.run_with(compiled)
            self.eager_seconds = eager_seconds

    @property
    def is_compiled_for_ranges(self) -> bool:
        return getattr(self.function, "has_variants", False)

    def note_outcome(self, shared: SharedGraph) -> None:
        cause = shared.log.cause
        if self.is_dynamic and cause is not None and cause.reason not in _NOT_ABOUT_SIZES:
            self.on_declined()

    def run_with(self, function: GraphFunction) -> None:
        # Another thread may be about to replay, so the backups go last and come back first.
        self.program = self._with_backups
        self.function = function
        is_atomic = getattr(function, "is_atomic", False)
        self.excess_bytes = 0 if self.awaited else self._excess(is_atomic)
        if self._without_backups is not None and is_atomic:
            self.program = self._without_backups

    def give_up_code(self, shared: SharedGraph) -> None:
        if shared.usage is self.usage:  # or it has moved on to another backend
            self.ran_compiled, self.awaited = False, None
            self.run_with(shared.uncompiled)

    def retry_uncompiled(self, frames: list[Suspended]) -> tuple[int, Any] | None:
        """Its graph raised. If that was the compiled code's own doing, the code is dropped.

        None if plain Python had better run the frames.
        """
        assert self.graph is not None and self.options is not None and self.graph_step is not None
        shared = self._graphs.share(self.graph, self.options.backend, self.origin)
        attempt = _SecondAttempt(shared, self.options.wait)
        if self._without_backups is None or not self._excess(is_atomic=False):
            failed, result = self._with_backups.run(frames, attempt)
        elif isinstance(shared, DynamicGraph) and not shared.may_add_variant:
            self._graphs.compiler.resume()
            shared.note_uncompiled_run(0.0)
            return None
        else:
            failed, result = self._without_backups.run(frames, made_atomic(self.graph, attempt))
        if attempt.wrong_sizes is not None:
            if len(self._wrong_sizes) >= MAX_REMEMBERED_SIZES:
                self._wrong_sizes.clear()
            self._wrong_sizes.add(attempt.wrong_sizes)
            return self.program.check(frames)
        is_at_fault = attempt.blames_compiled_code and not shared.has_refused_data
        if is_at_fault and not 0 <= failed <= self.graph_step:
            self.run_with(shared.uncompiled)
            self.ran_compiled = False
            shared.reject()
        return failed, result


def _timed_run(shared: SharedGraph, inputs: tuple[torch.Tensor, ...]) -> Any:
    """Of a graph whose compiled code is on its way."""
    function = shared.uncompiled
    start, outputs = perf_counter(), function(*inputs)
    shared.note_uncompiled_run(perf_counter() - start)
    return outputs


class _SecondAttempt:
    """Runs a graph uncompiled, and finds out whether its sizes are why it has just raised."""

    def __init__(self, shared: SharedGraph, wait: bool) -> None:
        self._shared = shared
        self._wait = wait
        self.wrong_sizes: tuple[int, ...] | None = None
        self.blames_compiled_code = not isinstance(shared, DynamicGraph)

    def __call__(self, *inputs: torch.Tensor) -> Any:
        shared = self._shared
        if not isinstance(shared, DynamicGraph):
            return shared.uncompiled(*inputs)
        numbers, is_decided = shared.read_numbers(*inputs), not shared.graph.has_sizes_from_data
        try:
            outputs = _timed_run(shared, inputs)
        except WrongSizeError:
            self.wrong_sizes = numbers if is_decided else None
            raise
        if shared.function_for(numbers) is None:
            shared.request_variant(inputs, outputs, self._wait)
        else:
            self.blames_compiled_code = is_decided
        return outputs


class _FirstRuns:
    """Runs a record's compiled code for as long as that is being checked."""

    def __init__(
        self,
        record: Record,
        shared: SharedGraph,
        compiled: GraphFunction,
        eager_seconds: float | None,
    ) -> None:
        self._record, self._shared, self._compiled = record, shared, compiled
        self._eager_seconds = eager_seconds
        self.is_atomic = getattr(compiled, "is_atomic", False)
        self.has_variants = getattr(compiled, "has_variants", False)

    def __call__(self, *inputs: torch.Tensor) -> Any:
        record, shared = self._record, self._shared
        compiled, eager_seconds = shared.compiled, self._eager_seconds
        is_current = record.function is self
        if is_current and compiled is not None and not shared.is_being_checked:
            record.adopt(shared, compiled, eager_seconds)
        return self._compiled(*inputs)


class _Warmup:
    """Runs a record's graph until its compiled code has arrived, and has been timed."""

    def __init__(self, record: Record, shared: SharedGraph, options: Options) -> None:
        self._record = record
        self._shared = shared
        self._options = options
        self._race: Race | None = None

    def __call__(self, *inputs: torch.Tensor) -> Any:
        shared = self._shared
        shared.request(inputs)
        if self._options.wait:
            shared.wait()
            function = shared.compiled or shared.uncompiled
            if self._options.verify and function is not shared.uncompiled:
                function = Verified(shared, function)
            self._settle(function)
            if shared.is_being_checked and not self._options.verify:
                self._record.adopt(shared, function, eager_seconds=None)
            return function(*inputs)
        if not shared.is_settled:
            return _timed_run(shared, inputs)
        if (compiled := shared.compiled) is not None and shared.is_being_checked:
            return compiled(*inputs)

        self._race = self._race or Race(shared.graph, shared.compiled, shared.uncompiled)
        outputs = self._race.run(inputs)
        if self._race.winner is not None:
            self._record.eager_seconds = self._race.uncompiled_seconds
            self._settle(self._race.winner)
        return outputs

    def _settle(self, function: GraphFunction) -> None:
        record, shared = self._record, self._shared
        if record.function is self:
            record.run_with(function)
            record.ran_compiled, record.next_sample = function is not shared.uncompiled, 0
            record.note_outcome(shared)
