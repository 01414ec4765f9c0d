"""Places where frames get suspended, and the records that start at each."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

from magpy_nb import _C, collector
from magpy_nb.capture.code.libraries import is_installed
from magpy_nb.capture.code.routines import Routine
from magpy_nb.capture.state.feedback import Feedback
from magpy_nb.capture.state.frames import origin_of
from magpy_nb.capture.state.glimpses import Glimpses
from magpy_nb.errors import InternalError, is_strict
from magpy_nb.ir.default_device import call_without
from magpy_nb.ir.frames import CODE, GLOBALS, INDEX, NAMES, SLOTS, Suspended
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.ir.steps import Kind
from magpy_nb.policy import widening
from magpy_nb.policy.account import Account, RegionAccount, SessionAccount
from magpy_nb.policy.captures import is_worth_capturing
from magpy_nb.policy.nesting import Nesting, stays_rolled
from magpy_nb.policy.quota import Quota
from magpy_nb.policy.trials import WARM_UP_TURNS, Backoff, Trial
from magpy_nb.policy.weight import Presence
from magpy_nb.report.events import EventLog, RegionLog
from magpy_nb.report.explanations import Explanation
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.records import Record

MAX_RECORDS = 8
# A point that has only ever shown tensor-free runs is no longer captured after so many of them.
MAX_EMPTY_KINDS = 4
MAX_EMPTY_RUNS = 32
MAX_EMPTY_INSTRUCTIONS = 20_000
MIN_SWEEP = 128
# What the stops at one probe may cost that end in plain Python. While it is in debt, it sleeps.
PROBE_STAKE_SECONDS, PROBE_SHARE = 0.002, 0.002
# A branch on a result is left to Python once it has spoilt this many replays, and this share.
MAX_LATE_FAILURES = 3
MAX_LATE_SHARE = 0.1


class EmptyRun(NamedTuple):
    """Guards under which the code from a point does no tensor work."""

    guards: _C.Program
    returns: bool  # or else they hold for its first part only


class Point:
    """The start of a region, or the place where a trace of one goes on after a cut."""

    def __init__(
        self,
        frames: list[Suspended],
        option_bits: int,
        log: RegionLog | None,
        feedback: Feedback,
        account: RegionAccount,
    ) -> None:
        innermost = frames[-1]
        self.routine: Routine = _C.site_of(innermost[CODE]).routine
        self.index: int = innermost[INDEX]
        self.option_bits = option_bits
        self.key = _key(frames, option_bits)
        self.is_entry = (
            len(frames) == 1 and self.index == 0 and self.index not in self.routine.probes
        )
        probe = self.routine.probes.get(self.index)
        self.is_loop = len(frames) == 1 and probe is not None and probe.is_loop
        self.starts_region = self.is_entry or self.is_loop
        kind = "loop" if self.is_loop else "statements" if self.routine.is_cell else "call"
        self.log = log or RegionLog(kind, origin_of(innermost[CODE], self.index))
        self.feedback, self.account = feedback, account
        self.records: list[Record] = []  # the most recently used first
        self._room = MAX_RECORDS
        self._pushed_out: set[str] = set()  # the keys of their graphs
        self.empty: list[EmptyRun] = []
        self.empty_runs = self.empty_instructions = 0
        self.last_miss: Explanation | None = None
        self.is_dormant = self.may_see_tensors = self.has_run_bare = False
        self.quota = Quota()
        # Its turns while a loop was being scouted. They count as misses once it has a record.
        self.deferred_turns = 0
        # How often a region has started here, and when `Reviewer` next looks at such a turn.
        self.turns = self.review_gap = 0
        self.first_turn = 0  # of a loop's latest run
        # A cell's loop is reviewed turn by turn, and the statement holds little else.
        is_cells_loop = self.is_entry and self.routine.is_cell and self.routine.has_own_loop
        self.next_review = math.inf if is_cells_loop else WARM_UP_TURNS
        self.backoff = None if is_cells_loop else Backoff()
        self.lost_until = 0.0  # if a verdict has sent its latest turn to plain Python
        self.is_being_timed = False
        self.plain_batch = 1  # the turns that `run_plain` is to run next
        # All points at one probe share it.
        self.probe_account = Account(PROBE_STAKE_SECONDS, PROBE_SHARE, perf_counter())
        weight, accounts = self.quota.weight, (account, self.probe_account)
        collector.leave_out(
            self.log, self.log.origin, self.backoff, weight, weight.window, *accounts
        )

    @functools.cached_property
    def probe(self) -> _C.Probe:
        return self.routine.entry if self.is_entry else self.routine.add_probe(self.index)

    @functools.cached_property
    def trial(self) -> Trial:
        """For the turns that no record fits. They are hooked for the sake of what they call."""
        return Trial(is_of_callees=True)

    @functools.cached_property
    def presence(self) -> Presence:
        """That of a probe's first point stands for all."""
        return Presence()

    def encloses(self, inner: Point) -> bool:
        """For two points of one frame."""
        return self.is_entry or self.probe.header <= inner.index <= self.probe.last

    @property
    def is_asleep(self) -> bool:
        return not self.probe_account.is_solvent(perf_counter())

    def note_plain_run(self, seconds: float, now: float) -> None:
        """For one that no record has fitted."""
        self.quota.note_plain_run(seconds, self.account.busy_time(now))

    def note_futile_stop(self, start: float, spends_stake: bool = False) -> None:
        now, account = perf_counter(), self.probe_account
        # A garbage collection may fall into a stop, and says nothing about the next.
        seconds = min(now - start, PROBE_STAKE_SECONDS)
        account.add(-seconds - spends_stake * max(account.balance(now), 0.0), now)
        self.probe.sleep(sleep := account.seconds_in_debt(now))
        self.quota.weight.window.note_sleep(sleep)

    def add(self, record: Record) -> None:
        """A record that has served, been pushed out and come back shows that room is short."""
        if record.graph is not None and record.graph.key in self._pushed_out:
            self._room += MAX_RECORDS
            self._pushed_out.clear()
        records = [record, *self.records]
        self.records, oldest = records[: self._room], records[self._room :]
        self._pushed_out.update(one.graph.key for one in oldest if one.graph and one.runner.hits)
        self.may_see_tensors = True
        record.runner.on_declined = functools.partial(self._fix_sizes, record)
        self.wake()

    def wake(self) -> None:
        self.is_dormant = False
        self.probe.active |= self.option_bits

    def _fix_sizes(self, record: Record) -> None:
        """Graphs that a backend compiles are worth more than one that serves every size."""
        self.feedback.unstable_branches |= record.sized_by_data
        self.feedback.needs_fixed_sizes |= not record.sized_by_data
        self.records = [other for other in self.records if other is not record]
        self.quota.refund()

    def note_steadiness(self) -> None:
        """What changes only now and then, as a user edits it, is best left constant."""
        self.quota.note_steadiness()
        self.feedback.paths.forget()
        if not any(record.is_dynamic for record in self.records):
            self.feedback.layouts.clear()
            self.feedback.glimpses = Glimpses()
            self.feedback.uncaptured_misses = 0

    def promote(self, record: Record) -> None:
        self.records = [record, *(other for other in self.records if other is not record)]

    def blame_branches(self, record: Record, failed: int) -> bool:
        """After a replay failed late: whether a branch on one of its results may be why."""
        step = record.steps[failed]
        # The graph runs on past its branches, so an op that raises may not have been meant to run.
        branches = {step.note} if step.kind is Kind.GUARD else record.branches
        if not branches:
            return False
        record.late_failures += 1
        if record.late_failures >= max(MAX_LATE_FAILURES, MAX_LATE_SHARE * record.runner.hits):
            self.feedback.unstable_branches |= branches
            self.records = [other for other in self.records if not other.branches & branches]
            self.quota.refund()
        return True

    def find_empty_run(self, frames: list[Suspended]) -> EmptyRun | None:
        fitting = (run for run in self.empty if call_without(run.guards.check, frames)[0] < 0)
        return next(fitting, None)

    @property
    def awaits_more_sizes(self) -> bool:
        """Sizes that change before any hit may do so at each turn. A few misses will tell."""
        is_open = self.feedback.dynamic is None and self.feedback.size_limit == widening.SIZES
        return self.is_loop and is_open and not self.log.hits

    @property
    def is_hopeless(self) -> bool:
        is_empty = len(self.empty) >= MAX_EMPTY_KINDS or self.empty_runs >= MAX_EMPTY_RUNS
        is_empty |= self.empty_instructions >= MAX_EMPTY_INSTRUCTIONS
        return (is_empty or self.quota.is_used_up) and not self.records


class Points:
    def __init__(self, log: EventLog, account: SessionAccount) -> None:
        self._log, self._account = log, account
        self.nesting = Nesting()
        self._points: dict[Any, Point] = {}
        self._by_probe: dict[_C.Probe, list[Point]] = {}
        self._listed: set[int] = set()
        self._wild_recursions: set[Routine] = set()
        self._prompt_outputs: set[tuple[Routine, int]] = set()
        self._next_sweep = MIN_SWEEP
        self._has_cell_renewed = False
        # The probes of cells' statements that sleep for their loops' sake, and the news until then.
        self._resting: dict[_C.Probe, int] = {}
        # The points of a cell may be swept between two of its runs, which makes it no newer.
        self._known_code: set[tuple[int, str | None]] = set()

    def find(self, frames: list[Suspended], option_bits: int) -> Point | None:
        """None for a place that is neither a region's start, nor known from a capture."""
        key = _key(frames, option_bits)
        point = self._points.get(key)
        if point is None and len(frames) == 1:
            start = perf_counter()
            account = RegionAccount(self._account, start)
            with collector.paused():
                point = Point(frames, option_bits, None, self._new_feedback(), account)
            self._account.charge_since(start, perf_counter())  # That has decoded its code.
            if point.is_entry and _C.is_outermost():
                self._note_new_code(point)
            else:
                is_own = not is_installed(point.log.origin.filename)
                point.quota.is_in_library = self.nesting.is_in_library or not is_own
            return self._register(point) if point.starts_region else None
        return point

    def continuation(self, frames: list[Suspended], origin: Point) -> Point:
        """It is not known to `find` until `register` is called."""
        key = _key(frames, origin.option_bits)
        if (point := self._points.get(key)) is None:
            feedback = self._new_feedback()
            point = Point(frames, origin.option_bits, origin.log, feedback, origin.account)
            point.quota.is_in_library = origin.quota.is_in_library
        return point

    def register(self, point: Point) -> Point:
        """The point that stands for its place, from now on. Its region joins the statistics."""
        if id(point.log) not in self._listed:
            self._listed.add(id(point.log))
            self._log.regions.append(point.log)
        return self._points.get(point.key) or self._register(point)

    def retire(self, point: Point) -> None:
        """It is neither captured nor replayed. If all at its probe are so, only reviews go on."""
        point.is_dormant = True
        others = self._by_probe.get(point.probe, [])
        if all(other.is_dormant for other in others if other.option_bits == point.option_bits):
            point.probe.active &= ~point.option_bits

    def retire_if_hopeless(self, point: Point) -> None:
        if point.is_hopeless:
            self.retire(point)

    def give_up(self, point: Point, cause: Cause) -> None:
        point.log.gave_up = cause
        self.retire(self.register(point))

    @contextlib.contextmanager
    def surviving_faults(self, point: Point) -> Iterator[None]:
        """For code of ours that runs none of the user's."""
        try:
            yield
        except Exception as error:
            detail = f"{type(error).__name__}: {error}"
            self.give_up(point, Cause(Reason.FAULT, detail, point.log.origin))
            if is_strict():
                raise InternalError(detail) from error

    def may_capture(self, point: Point, options: Options) -> bool:
        if point.is_dormant or not self.has_quota(point):
            return False
        return not options.is_accounted or is_worth_capturing(point, self.nesting, perf_counter())

    def defers(self, point: Point, options: Options) -> bool:
        now = perf_counter()
        return options.is_accounted and self.nesting.defers(point.quota, point.is_loop, now)

    def is_undecided(self, point: Point, options: Options) -> bool:
        now = perf_counter()
        return options.is_accounted and self.nesting.is_undecided(point.quota, point.is_loop, now)

    def has_quota(self, point: Point) -> bool:
        return point.quota.allows(self._account.renewals, perf_counter())

    def affords_capture(self, point: Point, is_hot: bool, options: Options) -> bool:
        return not options.is_accounted or point.account.affords_capture(is_hot, perf_counter())

    def note_loop(self, loop: Point, record: Record, capture_seconds: float) -> None:
        """For one that has a record. The loops around it in its own code are told too."""
        if not stays_rolled(capture_seconds, bool(record.graph and record.graph.has_backward)):
            return
        probes = (one for one in loop.routine.probes.copy().values() if one is not loop.probe)
        others = (point for probe in probes for point in self._by_probe.get(probe, ()))
        around = [point.quota for point in others if point.is_loop and point.encloses(loop)]
        self.nesting.note_loop(loop, around)

    def note_library_call(self, point: Point, start: float) -> None:
        """For one with no record, in which nothing has ever hit."""
        now, at_probe = perf_counter(), self._by_probe.get(point.probe, [point])
        sleep = at_probe[0].presence.sleep_after(now - start, now, len(self._points))
        if sleep and not any(other.records for other in at_probe):
            point.probe.sleep(sleep)

    def note_uncaptured_run(self, point: Point) -> None:
        """For one that has just ended."""
        quota, now = point.quota, perf_counter()
        is_open = quota.is_in_library and not quota.weight.is_known
        if is_open and quota.weight.window.looks_heavy(point.account.busy_time(now)):
            self.nesting.note_candidate(quota.latest_run_seconds or 0.0, now)

    def rest(self, statement: Point, seconds: float) -> None:
        """Its loops have all lost. Their probes alone would slow turns of a few microseconds."""
        if seconds > 0:
            statement.probe.sleep(seconds)
            self._resting[statement.probe] = self._account.news

    def end_rests(self) -> None:
        """Those since which there has been news."""
        for probe, news in self._resting.copy().items():
            if news != self._account.news:
                self._resting.pop(probe, None)
                probe.sleep(0)

    def begin_cell(self) -> None:
        self._has_cell_renewed = False

    def _note_new_code(self, point: Point) -> None:
        """All the statements of a cell share one stake."""
        code = point.routine.digest, point.key[2]  # Modules differ only by their class.
        is_cell, is_new = point.routine.is_cell, code not in self._known_code
        self._known_code.add(code)
        if is_new and not (is_cell and self._has_cell_renewed):
            self._account.renew(perf_counter())
            self._has_cell_renewed |= is_cell

    def _new_feedback(self) -> Feedback:
        return Feedback(self._wild_recursions, self._prompt_outputs)

    def _register(self, point: Point) -> Point:
        if len(self._points) >= self._next_sweep:
            self._sweep()
        self._points[point.key] = point
        at_probe = self._by_probe.setdefault(point.probe, [])
        at_probe.append(point)
        point.probe_account = at_probe[0].probe_account
        return point

    def _sweep(self) -> None:
        """Forget the places that have no record and hold none, in code that is gone."""
        # A list of its items would allocate, and another thread may run during a collection.
        for key, point in self._points.copy().items():
            if not (point.records or point.quota.holds_hot_loop or point.routine.sites):
                self._points.pop(key, None)
                others = [one for one in self._by_probe.pop(point.probe, []) if one is not point]
                if others:
                    self._by_probe[point.probe] = others
        self._next_sweep = max(2 * len(self._points), MIN_SWEEP)


def _key(frames: list[Suspended], option_bits: int) -> Any:
    """Code that all modules share, such as `Module.__call__`, has a point for each class."""
    innermost, outermost = frames[-1], frames[0]
    routine, index = _C.site_of(innermost[CODE]).routine, innermost[INDEX]
    subject = None
    if outermost[NAMES] is not outermost[GLOBALS] and len(outermost) > SLOTS:
        has_item = index and routine.listing.instructions[index - 1].name == "FOR_ITER"
        subject = _C.class_name(type(innermost[-1] if has_item else outermost[SLOTS]))
    if len(frames) == 1:
        return routine, index, subject, option_bits
    callers = tuple((_C.site_of(frame[CODE]).routine, frame[INDEX]) for frame in frames[:-1])
    return routine, index, subject, option_bits, callers
