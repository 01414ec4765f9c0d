"""One run under the monitor: its traces become records, and its breaks enter the log."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from magpy_nb import _C, collector
from magpy_nb.assemble.record import assemble, assemble_guards
from magpy_nb.capture.code.libraries import is_users
from magpy_nb.capture.tracer.monitor import Monitor
from magpy_nb.errors import GraphBreakError
from magpy_nb.ir.frames import Suspended
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.ir.steps import Step, Trace
from magpy_nb.policy.quota import Cover
from magpy_nb.policy.trials import FREE_SECONDS
from magpy_nb.report.events import EventLog, RecordLog
from magpy_nb.report.explanations import hint_for, source_text
from magpy_nb.report.labels import source_label
from magpy_nb.runtime.graphs import Graphs, SharedGraph
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.points import MAX_EMPTY_KINDS, EmptyRun, Point, Points
from magpy_nb.runtime.records import Record

# Compiled code can't be unloaded, so these bound a session's memory.
MAX_GRAPHS = 2000
MAX_REGIONS = 5000


class Capture:
    def __init__(self, points: Points, graphs: Graphs, point: Point, options: Options) -> None:
        self.points, self.graphs, self.log = points, graphs, graphs.log
        self.point = point
        self.options = options
        self.kept: list[tuple[Point, Record]] = []
        self.requested: list[SharedGraph] = []
        self.waited_seconds = 0.0
        self.refusal: Cause | None = None
        self._monitor = Monitor(self._start_at, self.charge)
        self._charged_seconds = 0.0
        self._is_hot, self._ran_out = point.quota.is_hot, False
        # The points whose quota it is charged to.
        self._charged: list[Point] = []

    def run(self, frames: list[Suspended], weight: int) -> Any:
        """It counts as `weight` of the point's captures."""
        if "torch._dynamo" in sys.modules:  # The first optimiser imports it, which takes seconds.
            _set_up_zero_grad()
        monitor = self._monitor
        self.point.quota.begin(weight)
        try:
            result = monitor.run(frames)
        finally:
            self.charge()
            del self._monitor  # The two refer to each other, and it may hold the user's objects.
            self._conclude(monitor, monitor.seconds - self.waited_seconds)
        if monitor.breaks and self.options.fullgraph:
            for point, record in self.kept:
                point.records = [other for other in point.records if other is not record]
            self.point.empty.clear()
            self.point.quota.refund()
            raise GraphBreakError(_describe(monitor.breaks[0]))
        with self.waiting():
            for shared in self.requested:
                shared.wait()
        return result

    def charge(self) -> None:
        """For its time so far. The regions that its run calls must not spend that again."""
        seconds = self._monitor.seconds - self.waited_seconds
        if seconds > self._charged_seconds:
            now = time.perf_counter()
            self.graphs.account.charge(seconds - self._charged_seconds, now)
            self.point.account.add(self._charged_seconds - seconds, now)
            self._charged_seconds = seconds

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            with contextlib.suppress(_C.Abandoned):  # The first hit will wait instead.
                yield
        finally:
            seconds = time.perf_counter() - start
            self.waited_seconds += seconds
            self.log.waited_seconds += seconds

    def _start_at(self, frames: list[Suspended]) -> _Start:
        if not self._charged:
            self._charged.append(self.point)
            return _Start(self, self.point, is_wanted=True, is_affordable=True)
        points = self.points
        point = points.continuation(frames, self.point)
        is_known = any(record.runner.program.check(frames)[0] < 0 for record in point.records)
        is_wanted = not is_known and points.has_quota(point)
        self.charge()
        # A hot turn may well start with a cut, as at a call of `time.time()`.
        has_barely_begun = not self.kept and self._monitor.seconds < FREE_SECONDS
        is_affordable = points.affords_capture(self.point, self._is_hot, self.options)
        is_affordable |= self._is_hot and has_barely_begun
        self._ran_out |= not is_affordable
        if is_wanted and is_affordable:
            point.quota.begin()
            self._charged.append(point)
        return _Start(self, point, is_wanted, is_affordable)

    def _cover(self, point: Point, monitor: Monitor) -> Cover:
        record = next((record for at, record in self.kept if at is point and record.graph), None)
        if record is not None and record.covers_turn:
            return Cover.WHOLE
        ends_at_a_loop = record and record.cause and record.cause.reason is Reason.LOOP
        return Cover.UNBROKEN if ends_at_a_loop and not monitor.breaks else Cover.LESS

    def _conclude(self, monitor: Monitor, seconds: float) -> None:
        points, point, now = self.points, self.point, time.perf_counter()
        for at, record in self.kept[:1]:
            record.covers_turn |= monitor.covers_turn and at is point
        for charged in self._charged or [point]:
            charged.quota.end(seconds, now, self._cover(charged, monitor))
        point.log.capture_seconds += seconds
        for _, record in self.kept if point.is_loop else ():
            points.note_loop(point, record, seconds)
        if any(record.covers_turn for _, record in self.kept):  # The code around it may now win.
            self.graphs.account.note_news()
        if monitor.was_interrupted:
            point.quota.refund()
        indices = {
            cause: self.log.note_break(cause, source_text(cause.origin))
            for cause in (*monitor.breaks, *monitor.loop_breaks)
        }
        for _, record in self.kept:
            record.break_index = None if record.cause is None else indices.get(record.cause)
            record.log.breaks = frozenset(
                () if record.break_index is None else [record.break_index]
            )
        if unrecorded := set(indices.values()).difference(*(r.log.breaks for _, r in self.kept)):
            first = self.kept[0][1].log if self.kept else RecordLog(point.log, point.log.origin)
            first.breaks |= unrecorded
            self.log.records += [first] * (not self.kept)
        if monitor.fault is not None:
            points.give_up(point, monitor.fault)
        elif self.refusal is not None and not point.records:
            points.give_up(point, self.refusal)
        elif self.refusal is not None:  # Its other records still serve.
            point.log.gave_up = self.refusal
        elif monitor.empty_trace is not None and not self._ran_out:
            point.empty_instructions += 0 if self.kept else monitor.instructions
            with points.surviving_faults(point):
                trace = monitor.empty_trace
                point.empty.append(EmptyRun(assemble_guards(trace), trace.returns))
                del point.empty[:-MAX_EMPTY_KINDS]
            if self.kept:
                point.quota.refund()
            elif self.options.is_accounted and not point.records:
                # Code that had no tensor work is unlikely to have any with other objects.
                point.quota.postpone(seconds, len(point.empty), now)
        elif self._ran_out and self._is_hot and not (self.kept or point.records):
            # It would take all that the account earns, and run out at the same place each time.
            point.quota.postpone(seconds, point.quota.captures - 1, now)


@functools.cache
def _set_up_zero_grad() -> None:
    """Its first call in a process wraps it for TorchDynamo, which would break a user's step."""

    class Idle(torch.optim.Optimizer):
        """Torch patches the class of an optimiser, so this is not the base class itself."""

    Idle([torch.empty(0, device="cpu")], {}).zero_grad()


class _Start:
    def __init__(
        self, capture: Capture, point: Point, is_wanted: bool, is_affordable: bool
    ) -> None:
        self.is_affordable = is_affordable
        self.feedback = point.feedback
        self.feedback.dynamic = (
            False if self.feedback.needs_fixed_sizes else capture.options.dynamic
        )
        self.feedback.paths.is_accounted = capture.options.is_accounted
        self.feedback.wants_one_graph = capture.options.fullgraph
        self._capture = capture
        self._point = point
        self._is_wanted = is_wanted

    def keep_place(self) -> None:
        if self._is_wanted and not self._point.starts_region:
            self._capture.points.register(self._point).wake()

    def keep(self, trace: Trace, inputs: dict[Step, torch.Tensor]) -> None:
        if not self._is_wanted:
            return
        capture = self._capture
        with collector.paused():
            assembled = assemble(trace, inputs)
        if (excess := _excess(capture.log, self._point, assembled.graph)) is not None:
            capture.refusal = Cause(Reason.CACHE_FULL, excess, trace.origin)
            return
        point = capture.points.register(self._point)
        if not is_users(trace.origin.filename):  # A compiled module starts in torch's `__call__`.
            nodes = assembled.graph.nodes if assembled.graph else ()
            origins = (node.origin for node in nodes if node.origin)
            trace.origin = next((one for one in origins if is_users(one.filename)), trace.origin)
            point.log.origin = trace.origin if point.starts_region else point.log.origin
        record = Record(trace, assembled, capture.graphs, point.is_loop, point.log)
        capture.log.records.append(record.log)
        point.add(record)
        point.log.records += 1
        capture.kept.append((point, record))
        record.log.starts_region = point.starts_region
        shared = record.runner.use(capture.options)
        if shared is None:
            return
        shared.region = shared.region or point.log
        point.log.graph_keys |= {shared.graph.key}
        if capture.options.wait:
            with capture.waiting():
                shared.request(assembled.example_inputs)
            capture.requested.append(shared)


def _excess(log: EventLog, point: Point, graph: Graph | None) -> str | None:
    """The limit that one more record would pass."""
    if len(log.regions) >= MAX_REGIONS and not point.log.records:
        return f"{MAX_REGIONS} regions"
    if graph and len(log.graphs) >= MAX_GRAPHS and all(one.key != graph.key for one in log.graphs):
        return f"{MAX_GRAPHS} graphs"
    return None


def _describe(cause: Cause) -> str:
    cause = cause.first or cause
    origin = cause.origin
    place = f" at {source_label(origin.filename)}, line {origin.line}" if origin else ""
    return f"graph break{place}: {cause.message}. {hint_for(cause)}"
