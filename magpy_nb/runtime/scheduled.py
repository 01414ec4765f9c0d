"""Runs a graph's function as it is, and then from schedules of the calls that it makes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

from torch import Tensor

from magpy_nb import collector
from magpy_nb.backends.declined import cause_of, summary
from magpy_nb.backends.eager.linking import Linked
from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.errors import is_strict
from magpy_nb.ir.branches import WrongBranchError
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.memory import SLACK_BYTES
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.ir.schedule import Schedule
from magpy_nb.ir.torch_settings import default_generator
from magpy_nb.policy.account import SessionAccount
from magpy_nb.policy.demand import Payback, ScheduleDemand
from magpy_nb.policy.quota import HITS_PER_CAPTURE
from magpy_nb.report.events import GraphLog
from magpy_nb.runtime.makers import Maker
from magpy_nb.verify.atomic import made_atomic
from magpy_nb.verify.exact import UnsuitableInputsError

# Of one function. Further sizes run as it does.
MAX_KEYS = 256
MAX_ATTEMPTS = 4


class Owner(Protocol):
    graph: Graph
    log: GraphLog
    account: SessionAccount

    @property
    def is_awaited(self) -> bool:
        """Under `wait`, a schedule is made whatever it costs."""

    def note_schedule(self) -> None: ...


@dataclass(slots=True)
class _Progress:
    """Toward the schedule for one key."""

    demand: ScheduleDemand
    schedule: Schedule | None = None
    attempts_left: int = MAX_ATTEMPTS
    kept_bytes: int = 0


class Scheduled:
    """A schedule is recorded at one call, and checked at the next with the same key."""

    def __init__(self, owner: Owner, function: GraphFunction, maker: Maker) -> None:
        self.is_atomic: bool = getattr(function, "is_atomic", False)
        self._unscheduled_runs = 0
        self._failures = 0  # of keys, while none had a schedule
        self._owner, self._graph, self._log, self._maker = owner, owner.graph, owner.log, maker
        self._fall_back = function
        self._payback = Payback()
        self._generators = list(map(default_generator, self._graph.random_devices))
        self._ready: dict[Hashable, Linked] = {}
        self._progress: dict[Hashable, _Progress] = {}
        self._has_linked = self._has_given_up = False

    @property
    def is_about_to_speed_up(self) -> bool:
        """So that timing it now would mislead. Addresses that never settle end the wait."""
        return self._awaits_first and self._unscheduled_runs < HITS_PER_CAPTURE

    @property
    def _awaits_first(self) -> bool:
        return not (self._has_linked or self._has_given_up or self._graph.is_dynamic)

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        key = None if self._has_given_up else self._maker.key(inputs)
        function = self._ready.get(key)
        if function is None:
            return self._run_unscheduled(key, inputs)
        states = [generator.get_state() for generator in self._generators]
        try:
            outputs = function(*inputs)
        except WrongBranchError:
            raise
        except Exception as error:
            cause = Cause(Reason.NOT_COMPILABLE, summary(error))
        else:
            return self._fall_back(*inputs) if outputs is None else outputs
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
        outputs = self._fall_back(*inputs)  # If the data is at fault, this raises too.
        self._log.schedules -= self._ready.pop(key, None) is not None
        self._log.schedule_cause = cause
        return outputs

    def _run_unscheduled(
        self, key: Hashable | None, inputs: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        self._unscheduled_runs += 1
        progress = None if key is None else self._progress_for(key, inputs)
        if progress is None or not progress.attempts_left:
            return self._fall_back(*inputs)
        if self._is_due(progress):
            start = perf_counter()
            try:
                with collector.paused():
                    self._advance(key, progress, inputs)
            finally:
                self._payback.cost_seconds += (now := perf_counter()) - start
                self._owner.account.charge_since(start, now)
            if key in self._ready:
                outputs = self(*inputs)
                if self._graph.gpu is None and progress.demand.has_run:
                    self._payback.note_schedule(progress.demand.fastest - (perf_counter() - now))
                return outputs
        start, outputs = perf_counter(), self._fall_back(*inputs)
        progress.demand.note_run(perf_counter() - start)
        return outputs

    def _progress_for(self, key: Hashable, inputs: tuple[Tensor, ...]) -> _Progress | None:
        if self._maker.note_miss(inputs):
            for void in list(self._progress):
                self._forget(void)
            return None
        if key not in self._progress:
            if len(self._progress) >= MAX_KEYS:
                if not self._maker.has_addresses:
                    return None
                waiting = (one for one in list(self._progress) if one not in self._ready)
                self._forget(next(waiting, next(iter(self._progress))))
            payback = self._payback if self._graph.is_dynamic else None
            self._progress[key] = _Progress(ScheduleDemand(payback))
        return self._progress.get(key)

    def _forget(self, key: Hashable) -> None:
        self._progress.pop(key, None)
        self._log.schedules -= self._ready.pop(key, None) is not None

    def _is_due(self, progress: _Progress) -> bool:
        if progress.schedule is not None:
            return True
        if self._owner.is_awaited:
            return progress.demand.has_run or not self._maker.has_addresses
        if not progress.demand.is_due(len(self._graph.nodes)):
            return False
        # One schedule costs less than its capture did. But a graph may meet any number of keys.
        return self._awaits_first or self._owner.account.has_credit(perf_counter())

    def _advance(self, key: Hashable, progress: _Progress, inputs: tuple[Tensor, ...]) -> None:
        try:
            if progress.schedule is None:
                progress.schedule = self._maker.record(inputs)
                return
            function, progress.kept_bytes = self._maker.link(progress.schedule, inputs)
        except UnsuitableInputsError as error:
            progress.attempts_left -= 1
            detail = summary(error.__cause__) if error.__cause__ else str(error)
            self._log.schedule_cause = Cause(Reason.NOT_COMPILABLE, detail)
            return
        except Exception as error:
            progress.schedule, progress.attempts_left = None, 0
            self._failures += not self._ready
            self._has_given_up = self._awaits_first or self._failures >= MAX_ATTEMPTS
            self._log.schedule_cause = cause_of(error)
            if is_strict() and self._log.schedule_cause.reason is Reason.FAULT:
                raise  # The replay fails, and its second attempt reports the cause.
            return
        progress.schedule, progress.attempts_left = None, 0
        self._make_room()
        self._ready[key], self._log.schedule_cause = function, None
        self._log.schedules += 1
        if self._awaits_first:
            if self._graph.mutated and not self.is_atomic:
                self._fall_back = made_atomic(self._graph, self._fall_back)
            self.is_atomic = self._has_linked = True
            self._owner.note_schedule()

    def _make_room(self) -> None:
        """The oldest schedules go first, such as those of a model that has been replaced."""
        for key in list(self._ready):
            if sum(one.kept_bytes for one in list(self._progress.values())) <= SLACK_BYTES:
                return
            self._forget(key)


class EagerTier(Scheduled):
    """For a graph with no compiled code, whose function runs it as it was written."""
