"""One case on all sides: warm up, compare the results, then time in turns."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from magpy_nb.builds.processes import ChildEnded, ChildTimedOut
from magpy_nb.tools.bench.agreement import compare, first_all_nan
from magpy_nb.tools.bench.dump import Dump
from magpy_nb.tools.bench.plan import EAGER, TORCH_COMPILE, Case, Plan, Side
from magpy_nb.tools.bench.runner import Finished, Job, Prepared
from magpy_nb.tools.bench.timers import CLOCK, CUDA_GRAPH, EVENTS
from magpy_nb.tools.bench.tuning import Choice, Tuning
from magpy_nb.tools.bench.workload import without_jit
from magpy_nb.tools.command import BadInput, counted
from magpy_nb.tools.supervisor import ChildRaised, Supervisor
from magpy_nb.tools.targets import backend_named, target_named

OK, DISAGREES, FAILED, BAD_INPUT = "ok", "disagrees", "failed", "bad input"
MAX_CALLS = 100_000


@dataclass(slots=True)
class Score:
    """How one side did on one case."""

    side: Side
    status: str = OK
    ran_as: str | None = None
    # Per call, in each round.
    seconds: list[float] = field(default_factory=list)
    warm_up_seconds: float | None = None
    largest_difference: float | None = None
    notes: list[str] = field(default_factory=list)
    tuning: Tuning | None = None
    dumped_to: Path | None = None
    has_raised: bool = False

    @property
    def is_running(self) -> bool:
        return self.status in (OK, DISAGREES)


@dataclass(frozen=True, slots=True)
class Context:
    """What all the measurements of one run share."""

    plan: Plan
    processes: Mapping[str, Supervisor]
    variables: Mapping[str, Any]
    problems: list[BadInput]
    # The autotuning choices so far, or None to leave autotuning alone.
    choices: dict[str, Choice] | None
    dump: Dump | None
    gpu_target: str | None
    advance: Callable[[str], None]


class _NotRecordable(Exception):
    pass


class Measurement:
    def __init__(self, context: Context, case: Case) -> None:
        self._context = context
        self.case = case
        self.shapes = case.shapes
        self.scores = [Score(side) for side in context.plan.sides]
        self.calls = 0
        self.timer = CLOCK if case.device == "cpu" else EVENTS
        # Why it is timed with events, where it would have been with CUDA graphs.
        self.fallback = ""

    def run(self) -> None:
        try:
            self._set_up(self._context.advance)
        except _NotRecordable as error:
            # A recording that has failed may leave anything behind, so that process is gone.
            self.fallback, self.timer = str(error), EVENTS
            self.scores = [Score(side) for side in self._context.plan.sides]
            self._set_up(lambda note: None)
        self._time()
        self._finish()
        self._context.advance(self.case.name)

    @property
    def running(self) -> list[Score]:
        return [score for score in self.scores if score.is_running]

    def _ask(self, score: Score, method: str, *arguments: Any) -> Any:
        """None if the side drops out."""
        process = self._context.processes[score.side.name]
        try:
            return process.call(method, *arguments, seconds=self._context.plan.timeout)
        except BadInput as problem:
            self._refuse(score, problem)
        except (ChildEnded, ChildRaised) as error:
            score.status, score.seconds = FAILED, []
            score.notes.append(self._described(error))
            score.has_raised = isinstance(error, ChildRaised)
            if self.case.device != "cpu":  # After some errors, CUDA refuses all further work.
                process.close()
        return None

    def _described(self, error: Exception) -> str:
        if isinstance(error, ChildTimedOut):
            return f"it took over {self._context.plan.timeout:g} s; `timeout` sets that"
        return f"its process ended: {error}" if isinstance(error, ChildEnded) else str(error)

    def _refuse(self, score: Score, problem: BadInput) -> None:
        score.status, score.seconds, score.notes = BAD_INPUT, [], [problem.cause]
        if str(problem) not in map(str, self._context.problems):
            self._context.problems.append(problem)

    def _set_up(self, advance: Callable[[str], None]) -> None:
        reference: tuple[Side, Prepared] | None = None
        for score in self.scores:
            prepared = self._prepare(score)
            advance(f"{self.case.name} {self.shapes} {score.side.name}")
            if prepared is not None:
                reference = reference or (score.side, prepared)
                self._check(score, prepared, *reference)
        if reference is None:
            self._blame_the_case()
        if self.timer == EVENTS and self._context.plan.timer == "auto" and not self.fallback:
            self._record_cuda_graphs()
        if self.timer != CUDA_GRAPH:
            for score in self.running:
                self._ask(score, "use_timer", self.timer)

    def _prepare(self, score: Score) -> Prepared | None:
        context, side, case = self._context, score.side, self.case
        variables, folder = context.variables, context.plan.folder
        try:
            with case.place.blamed():
                target = target_named(case.target, variables, folder, unwrap=without_jit)
            with side.place.blamed():
                backend = backend_named(
                    side.arguments.get("backend", "inductor"), variables, folder
                )
        except BadInput as problem:
            self._refuse(score, problem)
            return None
        job = Job(side, case, target, backend, context.choices, bool(context.dump))
        prepared: Prepared | None = self._ask(score, "prepare", job)
        if prepared is not None:
            self.shapes, score.warm_up_seconds = prepared.shapes, prepared.warm_up_seconds
            score.tuning = prepared.tuning
            if context.choices is not None and prepared.tuning is not None:
                context.choices.update(prepared.tuning.new)
        return prepared

    def _check(self, score: Score, prepared: Prepared, first: Side, expected: Prepared) -> None:
        if prepared is expected:
            if name := first_all_nan(expected.results):
                score.notes.append(f"{name} is all NaN, so agreeing with it proves nothing")
            return
        score.largest_difference, complaint = compare(expected.results, prepared.results, self.case)
        if complaint:
            score.status = DISAGREES
            score.notes.append(f"against {first.name}, {complaint}")
            if expected.draws_random_numbers and TORCH_COMPILE in (first.use, score.side.use):
                score.notes.append(
                    "the target draws random numbers, and torch.compile draws others "
                    "unless it has `options: {fallback_random: true}`"
                )

    def _blame_the_case(self) -> None:
        """If it raises even in eager, and runs nowhere, the file has given it the wrong inputs."""
        eager = [one for one in self.scores if one.side.use == EAGER and one.has_raised]
        if eager:
            cause = f"{self.case.target} fails on {self.shapes}: {eager[0].notes[-1]}"
            for score in self.scores:
                self._refuse(score, self.case.place.error(cause))

    def _record_cuda_graphs(self) -> None:
        """For all sides or for none: a recording leaves out the host's time."""
        obstacles = [(one, self._ask(one, "obstacle_to_recording")) for one in self.running]
        self.fallback = "; ".join(f"{one.side.name} {why}" for one, why in obstacles if why)
        if self.fallback:
            return
        for score in self.running:
            process = self._context.processes[score.side.name]
            try:
                process.call("use_timer", CUDA_GRAPH, seconds=self._context.plan.timeout)
            except (ChildEnded, ChildRaised) as error:
                for each in self._context.processes.values():  # Their calls must stay in step.
                    each.close()
                cause = f"{score.side.name} can't be recorded: {self._described(error)}"
                raise _NotRecordable(cause) from None
        self.timer = CUDA_GRAPH

    def _time(self) -> None:
        """Every side makes the same number of calls, enough to fill a turn of the slowest."""
        plan, self.calls = self._context.plan, 1
        for _ in range(2):  # One call alone is a poor guide.
            times = [self._ask(score, "take_turn", self.calls) for score in self.running]
            slowest = max(filter(None, times), default=1.0)
            self.calls = max(1, min(MAX_CALLS, math.ceil(plan.round_seconds / slowest)))
        for order in turns(self.scores, plan.rounds):
            for score in order:
                seconds = self._ask(score, "take_turn", self.calls) if score.is_running else None
                if seconds is not None:
                    score.seconds.append(seconds)

    def _finish(self) -> None:
        context, case = self._context, self.case
        for score in self.running:
            finished: Finished | None = self._ask(score, "finish", context.gpu_target)
            if finished is None:
                continue
            score.ran_as = finished.ran_as
            score.notes += finished.notes
            if score.tuning is not None and score.tuning.unavailable:
                count = counted(len(score.tuning.unavailable), "recorded choice")
                score.notes.append(f"{count} could not be used, so it runs other kernels")
            if context.dump is not None and finished.files:
                variant = "-".join(filter(None, (self.shapes, case.dtype)))
                names = case.name, variant, score.side.name
                try:
                    score.dumped_to = context.dump.write(names, finished.files)
                except BadInput as problem:
                    context.problems.append(problem)
        for score in reversed(self.running):
            self._ask(score, "close")  # The next case's first side may need its memory.


def turns(scores: Sequence[Score], rounds: int) -> Iterator[list[Score]]:
    """Each side goes first in its turn, and the direction changes too."""
    for number in range(rounds):
        laps, first = divmod(number, len(scores))
        order = [*scores[first:], *scores[:first]]
        yield order[::-1] if laps % 2 else order


def quartiles(values: Sequence[float]) -> list[float]:
    return statistics.quantiles(values, n=4, method="inclusive")
