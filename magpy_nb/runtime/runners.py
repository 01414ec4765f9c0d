"""How a record is replayed now: its program, and the function that runs its graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

import torch

from magpy_nb import _C
from magpy_nb.assemble.record import Assembled
from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.builds.tier_choice import TierChoice
from magpy_nb.ir.frames import Suspended
from magpy_nb.ir.memory import allowance
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.sizes import WrongSizeError
from magpy_nb.ir.steps import Trace
from magpy_nb.policy.trials import Trial
from magpy_nb.report.events import RecordLog, Tier
from magpy_nb.report.usage import Usage
from magpy_nb.runtime.baselines import Baseline
from magpy_nb.runtime.graphs import MAX_REMEMBERED_SIZES, DynamicGraph, Graphs, SharedGraph
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.scheduled import EagerTier, Scheduled
from magpy_nb.runtime.verifying import Verified
from magpy_nb.verify.atomic import made_atomic

# In place of what a failed step has found: plain Python had better run the frames.
FOR_PYTHON = object()
_NOT_ABOUT_SIZES = (
    Reason.NO_COMPILER,
    Reason.DETERMINISTIC,
    Reason.CUDNN,
    Reason.WRONG_ANSWER,
    Reason.UNCHECKED,
)


class Runner:
    def __init__(
        self, trace: Trace, assembled: Assembled, graphs: Graphs, is_of_loop: bool, log: RecordLog
    ) -> None:
        self._log = log
        self.program = assembled.program
        # The options of its last run, and what runs its graph under them.
        self.options: Options | None = None
        self.function: GraphFunction | None = None
        self.ran_compiled = False
        self.hits = self.next_sample = 0
        self.usage: Usage | None = None
        # How it compares with plain Python. Both start anew with each function.
        is_dynamic = assembled.graph is not None and assembled.graph.is_dynamic
        self._new_trial = partial(Trial, is_dynamic, is_of_loop=is_of_loop)
        self.trial = self._new_trial()
        self.baseline: Baseline | None = None
        # Its graph, while plain Python has to stand in until that has been compiled.
        self.awaited: SharedGraph | None = None
        # How much more memory than plain Python it would need now, if that is too much.
        self.excess_bytes = 0
        # Called if the backend turns its graph down, and might take one with fixed sizes.
        self.on_declined: Callable[[], None] = lambda: None
        self.graph = graph = assembled.graph
        self.account, self.compiler, self._graphs = graphs.account, graphs.compiler, graphs
        # The examples are the user's tensors.
        self._assembled = replace(assembled, example_inputs=[])
        self._origin, self._effects = trace.origin, trace.effects
        self._allowance, self._released_bytes = allowance(trace.peak_bytes), trace.released_bytes
        self._written_bytes = sum(graph.inputs[at].extent for at in graph.mutated) if graph else 0

    def admits(self, options: Options) -> bool:
        """If it may run under these options, it is made ready to."""
        if options.dynamic is False and self.graph and self.graph.free_numbers:
            return False
        if options is not self.options:
            self.use(options)
        return True

    def use(self, options: Options) -> SharedGraph | None:
        previous, self.options = self.options, options
        if self.graph is None:
            return None
        shared = self._graphs.share(self.graph, options.backend, self._origin)
        if not shared.steps:
            shared.steps, shared.effects = self._assembled.steps, self._effects
        if previous != options:
            if self.usage is not None:
                self.usage.remove(self)
            self.usage = shared.usage
            self.usage.add(self)
            shared.runners.add(self)
            may_be_atomic = options.backend.is_inductor and not options.verify
            needs_code = self._excess(is_atomic=False) and not self._excess(is_atomic=True)
            self.awaited = shared if may_be_atomic and needs_code else None
            self.run_with(_Warmup(self, shared, options))
            self.ran_compiled, self.next_sample = False, 0
        return shared

    @property
    def pending(self) -> SharedGraph | None:
        """Its graph, if that has compiled code on the way."""
        function = self.function
        if isinstance(function, _Warmup) and not function.shared.is_settled:
            return function.shared
        return None

    @property
    def tier(self) -> Tier:
        if self.graph is None or self.options is None:
            return Tier.OPS
        if self.ran_compiled and not self.options.backend.is_eager:
            return Tier.FUSED
        shared = self._graphs.share(self.graph, self.options.backend, self._origin)
        return Tier.KERNELS if shared.log.schedules else Tier.OPS

    def _excess(self, is_atomic: bool, is_eager: bool = False) -> int:
        """Of its backups, and of the old gradients that it would keep too long."""
        assert self.graph is not None and self.options is not None
        if self.options.verify or not self.options.backend.is_own:  # The user wants to see it run.
            return 0
        has_backups = not is_atomic or self._assembled.without_backups is None
        frees = is_atomic and not is_eager
        frees = frees and any("cleared" in node.kwargs for node in self.graph.nodes)
        extra = self._written_bytes * has_backups + self._released_bytes * (not frees)
        return extra if extra > self._allowance else 0

    def is_held_back(self, frames: list[Suspended]) -> bool:
        """Whether it fits the frames, but would have to copy too much, for now or for good."""
        if self.program.check(frames)[0] >= 0:
            return False
        if (shared := self.awaited) is not None:
            shared.request([])
            if not shared.is_settled:  # Under `wait`, its `_Warmup` does the waiting.
                return not (self.options and self.options.wait)
            self.awaited = None
            self.note_outcome(shared)
            if shared.compiled is not None:
                self.adopt(shared, shared.compiled)
            else:
                self.excess_bytes = self._excess(is_atomic=False)
        return bool(self.excess_bytes)

    def adopt(self, shared: SharedGraph, compiled: GraphFunction) -> None:
        """Run the compiled code without timing it."""
        self.ran_compiled = True
        self.run_with(_FirstRuns(self, shared, compiled) if shared.is_being_checked else compiled)

    @property
    def is_compiled_for_ranges(self) -> bool:
        return getattr(self.function, "has_variants", False)

    def note_outcome(self, shared: SharedGraph) -> None:
        cause = shared.log.cause
        if shared.graph.is_dynamic and cause is not None and cause.reason not in _NOT_ABOUT_SIZES:
            self.on_declined()

    def run_with(self, function: GraphFunction) -> None:
        # Another thread may be about to replay, so the backups go last and come back first.
        self.program = self._assembled.program
        self.function = function
        self.trial = self._new_trial()
        if self.baseline is not None and not self.baseline.is_lower_bound:
            self.baseline = None
        if (timing := self._log.timing) and (timing.do_sizes_vary or timing.is_on_gpu):
            self._log.timing = None  # Nothing would tell what the new function gains over the old.
        is_atomic = getattr(function, "is_atomic", False)
        is_eager = isinstance(function, EagerTier | _Warmup)
        self.excess_bytes = 0 if self.awaited else self._excess(is_atomic, is_eager)
        if self._assembled.without_backups is not None and is_atomic:
            self.program = self._assembled.without_backups

    def give_up_code(self, shared: SharedGraph) -> None:
        if shared.usage is self.usage:  # or it has moved on to another backend
            self.ran_compiled, self.awaited = False, None
            self.run_with(shared.uncompiled)

    def note_schedule(self, shared: SharedGraph) -> None:
        """Its function may have become atomic, and faster."""
        function = self.function
        if shared.usage is self.usage and isinstance(function, EagerTier | _Warmup):
            self.run_with(function)

    def retry_uncompiled(self, frames: list[Suspended]) -> tuple[int, Any]:
        """Its graph raised. If that was the compiled code's own doing, the code is dropped."""
        assembled = self._assembled
        assert self.graph and self.options and assembled.graph_step is not None
        if _C.has_interrupt():  # That may be why the graph was abandoned.
            return assembled.graph_step, FOR_PYTHON
        shared = self._graphs.share(self.graph, self.options.backend, self._origin)
        shared.raise_fault(shared.log.schedule_cause)
        attempt = _SecondAttempt(shared, self.options.wait)
        if assembled.without_backups is None or not self._excess(is_atomic=False):
            failed, result = assembled.program.run(frames, attempt)
        elif isinstance(shared, DynamicGraph) and not shared.may_add_variant:
            self._graphs.compiler.resume()
            shared.note_uncompiled_run(0.0)
            return assembled.graph_step, FOR_PYTHON
        else:
            failed, result = assembled.without_backups.run(frames, made_atomic(self.graph, attempt))
        if attempt.wrong_sizes is not None:
            if len(assembled.wrong_sizes) >= MAX_REMEMBERED_SIZES:
                assembled.wrong_sizes.clear()
            assembled.wrong_sizes.add(attempt.wrong_sizes)
            return self.program.check(frames)
        is_at_fault = attempt.blames_compiled_code and not shared.has_refused_data
        if is_at_fault and not 0 <= failed <= assembled.graph_step:
            self.run_with(shared.uncompiled)
            self.ran_compiled = False
            shared.reject()
        return failed, result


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
            outputs = shared.run_while_compiling(inputs)
        except WrongSizeError:
            self.wrong_sizes = numbers if is_decided else None
            raise
        if shared.function_for(numbers) is None:
            shared.request_variant(inputs, outputs, self._wait)
        else:
            self.blames_compiled_code = is_decided
        return outputs


def _checked_run(runner: Runner, compiled: GraphFunction, inputs: tuple[torch.Tensor, ...]) -> Any:
    start, outputs = perf_counter(), compiled(*inputs)
    runner.account.charge_since(start, perf_counter())
    return outputs


class _FirstRuns:
    """Runs a record's compiled code for as long as that is being checked."""

    def __init__(self, runner: Runner, shared: SharedGraph, compiled: GraphFunction) -> None:
        self._runner, self._shared, self._compiled = runner, shared, compiled
        self.is_atomic = getattr(compiled, "is_atomic", False)
        self.has_variants = getattr(compiled, "has_variants", False)

    def __call__(self, *inputs: torch.Tensor) -> Any:
        runner, shared = self._runner, self._shared
        if shared.is_being_checked:
            return _checked_run(runner, self._compiled, inputs)
        if runner.function is self and (compiled := shared.compiled) is not None:
            runner.adopt(shared, compiled)
        return self._compiled(*inputs)


class _Warmup:
    """Runs a record's graph until its compiled code has arrived, and has been timed."""

    def __init__(self, runner: Runner, shared: SharedGraph, options: Options) -> None:
        self.shared = shared
        self._runner = runner
        self._options = options
        self._choice: TierChoice | None = None
        self._quiet_runs = 0

    @property
    def is_atomic(self) -> bool:
        """Inductor's code for a graph that has a schedule is atomic too."""
        tier = self.shared.eager_tier
        return tier is not None and tier.is_atomic and not self._options.verify

    def __call__(self, *inputs: torch.Tensor) -> Any:
        runner, shared = self._runner, self.shared
        if self._quiet_runs > 0 and not shared.is_settled:
            self._quiet_runs -= 1
            return shared.uncompiled(*inputs)
        shared.request(inputs)
        if self._options.wait:
            shared.wait()
            function = shared.compiled or shared.uncompiled
            shared.is_awaited |= isinstance(function, EagerTier) or shared.graph.gpu is not None
            if self._options.verify and shared.compiled is not None:
                function = Verified(shared, function)
            self._settle(function)
            if shared.is_being_checked and not self._options.verify:
                runner.adopt(shared, function)
            return function(*inputs)
        if not shared.is_settled:
            self._quiet_runs = shared.quiet_runs
            return shared.run_while_compiling(inputs, 1 + self._quiet_runs)
        if (compiled := shared.compiled) is None or shared.backend.is_eager:
            self._settle(shared.uncompiled)
            return shared.uncompiled(*inputs)
        if shared.is_being_checked:
            return _checked_run(runner, compiled, inputs)
        if isinstance(compiled, Scheduled) and compiled.is_about_to_speed_up:
            return compiled(*inputs)

        choice = self._choice = self._choice or TierChoice(
            shared.graph, compiled, shared.uncompiled
        )
        runner.compiler.pause_worker()
        start, outputs = perf_counter(), choice.run(inputs)
        runner.account.one_off_seconds += perf_counter() - start
        if choice.winner is not None:
            self._settle(choice.winner)
            if choice.winner is compiled and not (shared.graph.gpu or shared.graph.is_dynamic):
                runner.baseline = Baseline(choice.uncompiled_seconds, is_lower_bound=True)
        return outputs

    def _settle(self, function: GraphFunction) -> None:
        runner, shared = self._runner, self.shared
        if runner.function is self:
            runner.run_with(function)
            is_compiled = shared.backend.is_eager or function is not shared.uncompiled
            runner.ran_compiled, runner.next_sample = is_compiled, 0
            runner.note_outcome(shared)
