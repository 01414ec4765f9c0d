"""Holds a region's turns against plain Python, and leaves to it those that it runs faster.

A turn is all that happens from a region's start to its end, or to its loop's next turn. So it holds
every cost of ours: the hook, failed guards, the regions inside, and their backward passes.
"""

from __future__ import annotations

import collections
from time import perf_counter
from typing import Any, NamedTuple

from magpy_nb import _C
from magpy_nb.builds.stopwatch import Stopwatch
from magpy_nb.ir.default_device import call_without
from magpy_nb.ir.frames import Suspended
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.policy.trials import Trial, Verdict, Way
from magpy_nb.runtime.baselines import Baseline
from magpy_nb.runtime.graphs import Graphs
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.points import Point, Points
from magpy_nb.runtime.records import Record

# A turn says nothing if more of it than this went on captures, checks and choices of tier.
MAX_ONE_OFF_SHARE = 0.1
# Nor does one with no record, if more than this went on the hits inside. Those have their trials,
# whose plain turns would count against it too.
MAX_HIT_SHARE = 0.5


class Turn(NamedTuple):
    """One that is being timed, or a batch of them, and where the totals stood at its start."""

    point: Point
    record: Record | None
    trial: Trial
    way: Way
    stopwatch: Stopwatch
    saved_seconds: float
    hit_seconds: float
    one_off_seconds: float
    timed_records: int
    batch: int
    number: int
    hits: int
    steps: int
    region_seconds: float
    record_seconds: float


class Reviewer:
    def __init__(self, points: Points, graphs: Graphs) -> None:
        self._points, self._log = points, graphs.log
        self._account, self._compiler = graphs.account, graphs.compiler
        # Turns that have ended, each with what hits saved in it and its one-off costs. A GPU may
        # not have got through them.
        self._ended: collections.deque[tuple[Turn, float, float]] = collections.deque()
        self._timed_records = 0  # turns, so far

    def backs_off(
        self, point: Point, frames: list[Suspended], options: Options, start: float
    ) -> bool:
        """Whether a turn at a place with no record is for plain Python, without a trial."""
        account, log = self._account, self._log
        if point.backoff is None or not options.is_accounted or account.has_spare(start):
            return False
        # Only the turns that may be skipped count. What the others have weighed gets its capture.
        if self._would_capture(point, frames, options):
            return False
        if not point.backoff.skips((log.hits, len(log.graphs), account.news)):
            return False
        point.note_futile_stop(start, spends_stake=True)
        return True

    def review(
        self,
        point: Point,
        frames: list[Suspended],
        options: Options,
        start: float,
        turns: list[Turn],
    ) -> bool:
        """Whether the turn is for plain Python. If it is timed, it joins `turns`."""
        checked = perf_counter()
        record = call_without(_fitting_record, point, frames, options)
        trial = point.trial if record is None else record.runner.trial
        if point.is_being_timed or (record is None and self._would_capture(point, frames, options)):
            way = Way.JIT
        else:
            way = trial.choose(point.turns, self._account.news, checked)
        point.lost_until = trial.lost_until if way is Way.PLAIN else 0.0
        point.review_gap = point.review_gap + 1 if way is Way.JIT else 0
        point.next_review = point.turns + point.review_gap
        if way is Way.PLAIN:
            self._note_plain_turn(point, record, trial, start)
        elif way is not Way.JIT:
            if way is Way.TIMED_PLAIN and self._is_listed(point):
                point.log.timing_runs += 1
            account, graph = self._account, record.graph if record else None
            stopwatch = Stopwatch(graph.gpu if graph else None)
            totals = account.saved_seconds, account.hit_seconds, account.one_off_seconds
            self._timed_records += record is not None
            hits, steps = record.runner.hits if record else 0, point.account.replayed_steps
            counts = self._timed_records, trial.batch, point.turns, hits, steps
            logged = point.log.replay_seconds, record.log.seconds if record else 0.0
            turns.append(Turn(point, record, trial, way, stopwatch, *totals, *counts, *logged))
            point.next_review += trial.batch - 1
            point.plain_batch = trial.batch if way is Way.TIMED_PLAIN else 1
            point.is_being_timed = True
            if record is not None:  # Its verdict will say what each hit saves.
                self._compiler.pause_worker()
            stopwatch.start(lead=checked - start if way is Way.TIMED_JIT else 0.0)
        elif (verdict := trial.verdict) is not None and not verdict.is_loss:
            # A winner's turns pay for the stops of a loser at the same probe.
            point.probe_account.add(verdict.plain - verdict.jit, checked)
        return way is Way.PLAIN or way is Way.TIMED_PLAIN

    def end_turns(self, turns: list[Turn], next_start: Point | None, now: float) -> None:
        """Those that are over, now that the frame starts another region, or has returned."""
        while turns:
            point = turns[-1].point
            is_next_turn = next_start is not None and next_start.probe is point.probe
            if next_start is not None and not is_next_turn and point.encloses(next_start):
                break
            if next_start is point and point.turns - turns[-1].number < turns[-1].batch > 1:
                break
            turn, point.is_being_timed = turns.pop(), False
            if turn.batch > 1 and not (is_next_turn and _is_uniform(turn)):
                turn.trial.note_spoilt_batch()
            elif is_next_turn or point.is_entry or turn.trial.counts_last_turn(turn.number):
                self._stop_timing(turn, now)
            if turn.record is not None:
                self._compiler.unpause_worker()
        self._judge(now)

    def _stop_timing(self, turn: Turn, now: float) -> None:
        account, seconds = self._account, turn.stopwatch.stop(now)
        one_off = account.one_off_seconds - turn.one_off_seconds
        own = turn.point.log.replay_seconds - turn.region_seconds  # after a cut, with no trial
        holds_hits = account.hit_seconds - turn.hit_seconds - own > MAX_HIT_SHARE * seconds
        holds_trial = self._timed_records != turn.timed_records
        if not turn.record and (holds_hits or holds_trial):
            turn.trial.restart_round()  # Otherwise only the turns that miss would be compared.
        elif one_off <= MAX_ONE_OFF_SHARE * seconds:
            steps = (turn.point.account.replayed_steps - turn.steps) / turn.batch
            turn.trial.steps = max(turn.trial.steps, steps)
            self._ended.append((turn, account.saved_seconds - turn.saved_seconds, one_off))
            _note_for_statistics(turn, seconds, account.hit_seconds - turn.hit_seconds)

    def abandon(self, turns: list[Turn]) -> None:
        for turn in turns:
            turn.point.is_being_timed = False
        self._compiler.unpause_worker()

    def _would_capture(self, point: Point, frames: list[Suspended], options: Options) -> bool:
        """Whether a capture is due here or in a callee: now, or once it is scouted and weighed."""
        points = self._points
        if points.nesting.may_hold_candidate(point.quota, perf_counter()):
            return True
        is_due = points.may_capture(point, options) or points.is_undecided(point, options)
        return is_due and not point.is_dormant and point.find_empty_run(frames) is None

    def _note_plain_turn(
        self, point: Point, record: Record | None, trial: Trial, start: float
    ) -> None:
        verdict = trial.verdict
        if verdict is not None and record is None:
            point.note_plain_run(verdict.plain, start + verdict.plain)
        if verdict is not None and self._is_listed(point):
            if record is not None and (pending := record.runner.pending) is not None:
                pending.note_uncompiled_run(verdict.plain)
            point.log.plain_seconds += verdict.plain
            point.log.gave_up = point.log.gave_up or _cause(point, record, verdict)
        point.note_futile_stop(start)

    def _is_listed(self, point: Point) -> bool:
        """In the statistics. Of the regions with no record, only a cell's own are of interest."""
        if point.routine.is_cell and (point.is_loop or point.may_see_tensors):
            self._points.register(point)
            return True
        return bool(point.log.records)

    def _judge(self, now: float) -> None:
        for _ in range(len(self._ended)):
            try:
                turn, saved, one_off = ended = self._ended.popleft()
            except IndexError:  # Another thread has taken it.
                return
            if (seconds := turn.stopwatch.seconds) is None:
                self._ended.append(ended)
                continue
            is_first = turn.trial.verdict is None
            seconds, saved = (seconds - one_off) / turn.batch, saved / turn.batch
            verdict = turn.trial.note(turn.way, seconds, saved, turn.point.turns, now)
            if verdict is not None and turn.record is not None:
                if is_first and not verdict.is_loss:  # The regions around it may now win too.
                    self._account.note_news()
                _report(turn.point, turn.record, turn.trial, verdict)


def run_plain(point: Point, frames: list[Suspended]) -> Any:
    """One turn or a batch, with the hook off and no stop at the regions inside."""
    if not point.is_loop:
        return _C.resume(frames, None, None, False)
    probe, further, point.plain_batch = point.probe, point.plain_batch - 1, 1
    probe.skips = further
    result = _C.resume(frames, None, probe, False)
    point.turns += further - probe.skips
    point.log.timing_runs += further - probe.skips
    probe.skips = 0
    return result


def _is_uniform(batch: Turn) -> bool:
    """Whether it had all its turns, and under the JIT no other record served one."""
    assert batch.record is not None
    hits = batch.batch * (batch.way is Way.TIMED_JIT)
    is_whole = batch.point.turns - batch.number == batch.batch
    return is_whole and batch.record.runner.hits - batch.hits == hits


def _note_for_statistics(turn: Turn, seconds: float, hit_seconds: float) -> None:
    record, batch = turn.record, turn.batch
    if record is not None and turn.way is Way.TIMED_PLAIN:
        record.timed_turns.note_plain(seconds / batch)
    elif record is not None:
        own = record.log.seconds - turn.record_seconds
        inner = hit_seconds - (turn.point.log.replay_seconds - turn.region_seconds)
        record.timed_turns.note_jitted(seconds / batch, own / batch, inner / batch)


def _fitting_record(point: Point, frames: list[Suspended], options: Options) -> Record | None:
    for record in () if point.is_dormant else point.records:
        if record.runner.admits(options) and record.runner.program.check(frames)[0] < 0:
            return record
    return None


def _report(point: Point, record: Record, trial: Trial, verdict: Verdict) -> None:
    runner, graph = record.runner, record.graph
    if trial is not runner.trial:  # It has got other code since.
        return
    if verdict.is_loss:
        point.log.gave_up = point.log.gave_up or _cause(point, record, verdict)
    is_on_gpu = graph is not None and graph.gpu is not None
    timing = record.log.timing = record.timed_turns.conclude(verdict)
    if timing and record.is_whole and not is_on_gpu:
        point.log.baseline_seconds = timing.gap + timing.hit
    # A GPU's hits can't be timed, so nothing would say which sizes a later one stands for.
    if record.is_whole and not (is_on_gpu and record.is_dynamic):
        jit, plain, _, doubt = verdict
        if record.is_dynamic:  # Its turns differ too much to claim that.
            plain, doubt = plain - doubt, 0.0
        runner.baseline = Baseline(plain, False, jit, is_on_gpu, record.is_dynamic, doubt)


def _cause(point: Point, record: Record | None, verdict: Verdict) -> Cause:
    pending = record.runner.pending if record else None
    if pending is not None and pending.log.state == "compiling":
        return Cause(Reason.AWAITS_CODE, origin=point.log.origin)
    times = f"{verdict.jit * 1e6:.0f} us against {verdict.plain * 1e6:.0f} us"
    return Cause(Reason.NO_GAIN, times, point.log.origin)
