"""Runs a graph with no compiled code: as it was written, and then from a schedule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import torch
from torch import Tensor

from magpy_nb.backends.declined import cause_of, summary
from magpy_nb.backends.eager.linking import Linked
from magpy_nb.backends.fx_module import GraphFunction, free_numbers_reader
from magpy_nb.errors import is_strict
from magpy_nb.ir.branches import WrongBranchError
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.ir.schedule import Schedule
from magpy_nb.policy.account import SessionAccount
from magpy_nb.policy.demand import ScheduleDemand
from magpy_nb.report.events import GraphLog
from magpy_nb.verify import exact
from magpy_nb.verify.atomic import made_atomic

# Of one graph. Further sizes run as written.
MAX_SIZES = 256
MAX_ATTEMPTS = 4


@dataclass(slots=True)
class _Progress:
    """Toward a schedule for one set of sizes."""

    demand: ScheduleDemand
    schedule: Schedule | None = None
    attempts_left: int = MAX_ATTEMPTS


class EagerTier:
    """A schedule is recorded at one call, and checked at the next. It serves those sizes alone."""

    def __init__(
        self,
        graph: Graph,
        as_written: GraphFunction,
        log: GraphLog,
        account: SessionAccount,
        on_atomic: Callable[[], None],
    ) -> None:
        self.is_atomic = False
        # Under `wait`, a schedule is made at once, whatever it costs.
        self.is_awaited = False
        self._graph, self._log, self._account, self._on_atomic = graph, log, account, on_atomic
        self._as_written = self._fall_back = as_written
        self._read_sizes = free_numbers_reader(graph) if graph.is_dynamic else None
        self._ready: dict[tuple[int, ...], Linked] = {}
        self._progress: dict[tuple[int, ...], _Progress] = {}

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        sizes = self._read_sizes(*inputs) if self._read_sizes else ()
        function = self._ready.get(sizes)
        if function is None:
            return self._run_unscheduled(sizes, inputs)
        state = torch.get_rng_state() if self._graph.random_devices else None
        try:
            outputs = function(*inputs)
        except WrongBranchError:
            raise
        except Exception as error:
            cause = Cause(Reason.NOT_COMPILABLE, summary(error))
        else:
            return self._fall_back(*inputs) if outputs is None else outputs
        if state is not None:
            torch.set_rng_state(state)
        outputs = self._fall_back(*inputs)  # If the data is at fault, this raises too.
        self._log.schedules -= self._ready.pop(sizes, None) is not None
        self._log.schedule_cause = cause
        return outputs

    def _run_unscheduled(
        self, sizes: tuple[int, ...], inputs: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        progress = self._progress.get(sizes)
        if progress is None and len(self._progress) < MAX_SIZES:
            progress = self._progress[sizes] = _Progress(ScheduleDemand(self._graph.is_dynamic))
        if progress is None or not progress.attempts_left:
            return self._fall_back(*inputs)
        if self._is_due(progress):
            start = perf_counter()
            try:
                self._advance(sizes, progress, inputs)
            finally:
                self._account.charge_since(start, perf_counter())
            if sizes in self._ready:
                return self(*inputs)
        start, outputs = perf_counter(), self._fall_back(*inputs)
        progress.demand.note_run(perf_counter() - start)
        return outputs

    def _is_due(self, progress: _Progress) -> bool:
        if self.is_awaited or progress.schedule is not None:
            return True
        if not progress.demand.is_due(len(self._graph.nodes)):
            return False
        # One schedule costs less than its capture did. But a graph may meet any number of sizes.
        return not self._graph.is_dynamic or self._account.is_solvent(perf_counter())

    def _advance(
        self, sizes: tuple[int, ...], progress: _Progress, inputs: tuple[Tensor, ...]
    ) -> None:
        graph = self._graph
        try:
            if progress.schedule is None:
                progress.schedule = exact.recorded(graph, inputs)
                return
            function = exact.checked(graph, progress.schedule, self._as_written, inputs)
        except exact.UnsuitableInputsError as error:
            progress.attempts_left -= 1
            self._log.schedule_cause = Cause(
                Reason.NOT_COMPILABLE, summary(error.__cause__ or error)
            )
            return
        except Exception as error:
            progress.schedule, progress.attempts_left = None, 0
            self._log.schedule_cause = cause_of(error)
            if is_strict() and self._log.schedule_cause.reason is Reason.FAULT:
                raise  # The replay fails, and its second attempt reports the cause.
            return
        progress.schedule, progress.attempts_left = None, 0
        self._ready[sizes], self._log.schedule_cause = function, None
        self._log.schedules += 1
        if not graph.is_dynamic:
            if graph.mutated:
                self._fall_back = made_atomic(graph, self._as_written)
            self.is_atomic = True
            self._on_atomic()
