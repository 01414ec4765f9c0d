"""Follows one real run, and cuts it into traces.

While a trace is open, the shadows run one instruction ahead of the interpreter. Between traces
the monitor is idle: it waits for the next instruction of a frame that a replay could resume.
"""

from __future__ import annotations

import functools
import gc
import inspect
from collections.abc import Callable
from time import perf_counter
from types import CodeType
from typing import Any, Protocol

import torch

from magpy_nb import _C, collector
from magpy_nb.capture.state.cuts import Cut, Raised
from magpy_nb.capture.state.feedback import Feedback
from magpy_nb.capture.state.frames import Checkpoint, Frame
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import CALLED, WAIT, Plain, Shadow
from magpy_nb.capture.tracer import loops, segments
from magpy_nb.capture.tracer.draws import Draws
from magpy_nb.capture.tracer.stepping import MismatchError, advance, check_top
from magpy_nb.capture.values.iterators import Generator
from magpy_nb.errors import InternalError, is_strict
from magpy_nb.ir import default_device, torch_settings
from magpy_nb.ir.frames import CODE, INDEX, SLOTS, Suspended
from magpy_nb.ir.reasons import REACHES_BACK, Cause, Reason
from magpy_nb.ir.steps import Kind, Step, Trace
from magpy_nb.torch_compat import MissingError, push_function_mode

# Code that is cut this often, in all or with no tensor op between, is not worth following.
MAX_TRACES = 500
MAX_EMPTY_TRACES = 60
MAX_SURPRISES = 2
# After these the same instruction can be traced, as the first of the next trace.
_RESTARTS = (Reason.NUMBER_FROM_TENSOR, Reason.MEMORY)
_TENSOR_WORK = (
    Reason.TENSOR_OP,
    Reason.DATA_DEPENDENT,
    Reason.BACKWARD,
    Reason.CHECKPOINT,
    Reason.TRANSFORM,
)


def _has_history(r: Recorder) -> bool:
    """Whether the trace holds a forward pass that no backward pass has followed yet."""
    return not r.autograd.has_backward and any(getattr(s, "grad_fn_name", None) for s in r.steps)


class Start(Protocol):
    """A place that a trace starts from."""

    feedback: Feedback
    # If not, the capture ends here.
    is_affordable: bool

    def keep(self, trace: Trace, inputs: dict[Step, torch.Tensor]) -> None: ...

    def keep_place(self) -> None:
        """With no trace, so that a later run stops here and is captured with this feedback."""


class Monitor:
    running = 0

    def __init__(
        self, start_at: Callable[[list[Suspended]], Start], on_idle: Callable[[], None]
    ) -> None:
        """`on_idle` is called after each event that has ended a trace."""
        self.breaks: list[Cause] = []
        # Cuts that have rolled a loop within a forward pass, before any op of that loop.
        self.loop_breaks: list[Cause] = []
        self.fault: Cause | None = None
        self.was_interrupted = False
        self.instructions = 0
        self.seconds = 0.0  # of its own work
        self.clock = perf_counter  # by which the native side adds to those
        # The first trace, if it held no tensor work and nothing needed it.
        self.empty_trace: Trace | None = None
        # Whether the first trace has all the ops of a turn, though it may leave its last branch.
        self.covers_turn = False
        self._start_at, self._on_idle = start_at, on_idle
        self._has_ended_trace = False
        self.recorder: Recorder | None = None
        self._innermost: Frame | None = None
        self._traces = self._empty_traces = self._thread_switches = 0
        self._suspensions = _C.suspensions()
        self._has_seen_work = self._has_kept_work = False
        self._split_by: Cause | None = None
        self._draws = Draws()
        # The cuts since the last backward pass that may have parted the next from its forward pass.
        self._suspects: list[Cause] = []

    def run(self, frames: list[Suspended]) -> Any:
        """Resume the frames, as `_C.resume` does, and watch them."""
        for suspended in frames:
            frame = Frame(Plain(suspended[CODE]), is_tail=True)
            frame.attach(self, self._innermost)
            frame.index = frame.next = suspended[INDEX]
            frame.stack = [Shadow()] * (len(suspended) - SLOTS - len(frame.routine.slot_names))
            self._innermost = frame
        del suspended
        Monitor.running += 1
        try:
            return _C.resume(frames, tuple(frame.chain()), True, True)
        finally:
            self._stop()
            Monitor.running -= 1
            if not Monitor.running:
                _C.release_events()

    def _finish_event(self, start: float) -> None:
        if _C.has_interrupt():
            self._yield_to_interrupt()
        self.seconds += perf_counter() - start
        if self._has_ended_trace:
            self._has_ended_trace = False
            self._on_idle()

    def _fail(self, frame: Frame, error: BaseException) -> None:
        self._stop()
        if not isinstance(error, Exception):
            raise error
        if isinstance(error, RecursionError):
            self.fault = Cause(Reason.TOO_LONG, "nesting", frame.origin())
        elif isinstance(error, MissingError):
            self.fault = Cause(Reason.MISSING, str(error), frame.origin())
        elif _C.suspensions() != self._suspensions:
            pass
        elif isinstance(error, MismatchError) and _C.thread_switches() != self._thread_switches:
            self._start.feedback.races += 1
            if self._start.feedback.races > MAX_SURPRISES:
                self.fault = Cause(Reason.RACE, origin=frame.origin())
        else:
            detail = f"{type(error).__name__}: {error}"
            self.fault = Cause(Reason.FAULT, detail, frame.origin())
            if is_strict():
                where = f"{frame.code.real.co_qualname}, {frame.instructions[frame.index]}"
                raise InternalError(f"{detail} (in {where})") from error

    def _yield_to_interrupt(self) -> None:
        # During a tensor op, torch may have taken the observer off its stack.
        if self.recorder and not self.recorder.op_observer.is_active:
            self.was_interrupted = True
            self._stop()
            # One is overdue, and a callback that it ran later would swallow the interrupt.
            if gc.isenabled():
                gc.collect(0)

    # Events.

    def step(self, frame: Frame, index: int, raised: BaseException | None = None) -> None:
        """Within a trace, the native side mostly steps by itself, and tells what that `raised`."""
        start = perf_counter()
        try:
            r = self.recorder
            if raised is not None:
                if r is None or not isinstance(raised, Cut):
                    raise raised
                if not self._cut_for_restart(r, raised):
                    return
            elif r is not None:
                try:
                    if frame.model is not None or index != frame.next:
                        self._settle(r, frame, index)
                    elif frame.needs_check:
                        check_top(frame)
                except Cut as cut:
                    self._cut(r, cut)
            while frame.attached and (r := self.recorder or self._begin(frame, index)):
                try:
                    _C.execute(r, frame, index)
                    return
                except Cut as cut:
                    if not self._cut_for_restart(r, cut):
                        return
        except BaseException as error:
            self._fail(frame, error)
        finally:
            self._finish_event(start)

    def enter(self, frame: Frame, code: CodeType, generator: int, throwing: bool) -> Frame | None:
        start = perf_counter()
        try:
            return self._enter(frame, code, generator, throwing)
        except BaseException as error:
            self._fail(frame, error)
            return None
        finally:
            self._finish_event(start)

    def leave(self, frame: Frame, result: Any) -> None:
        start = perf_counter()
        try:
            self._leave(frame, result)
        except BaseException as error:
            self._fail(frame, error)
        finally:
            self._finish_event(start)

    def end(self, frame: Frame) -> None:
        """For a frame that `awaits_end`, whether it is still attached or not."""
        push_function_mode(frame.taken_mode)
        if self.recorder is not None:
            default_device.set_aside()

    def _enter(self, frame: Frame, code: CodeType, generator: int, throwing: bool) -> Frame | None:
        r = self.recorder
        if r is None or (not generator and code.co_flags & inspect.CO_GENERATOR):
            return None
        if code is frame.callback and frame.awaited is WAIT:
            try:
                advance(frame, CALLED)
            except Cut as cut:
                self._cut(r, cut)
                return None
        callee = frame.awaited
        if type(callee) is Frame and callee.code.real is code and not throwing:
            frame.awaited = None
            callee.attach(self, frame)
            callee.outcome, callee.keep_entry = None, self._keep_later
            r.frame = self._innermost = callee
            # A signal handler may run before its first instruction does.
            r.instructions += 1
            callee.start = (
                callee.next,
                callee.stack[:],
                len(r.steps),
                len(r.changes),
                r.instructions,
            )
            return callee
        if _C.is_debugged():
            self._stop()
            return None
        if throwing and _closes_quietly(r, code):
            return None
        if not frame.is_tolerant and code not in frame.ignored_calls:
            is_finalizer = throwing or code.co_name == "__del__"
            reason = Reason.FINALIZER if is_finalizer else Reason.UNKNOWN_CALL
            self._cut(r, Cut(reason, code.co_qualname))
        return None

    def _leave(self, frame: Frame, result: Any) -> None:
        r = self.recorder
        if r is not None:
            try:
                self._return(r, frame, result)
            except Cut as cut:
                self._cut(r, cut)
        if self.recorder is None and frame.attached:
            self._innermost = frame.caller
            frame.attached = False

    # Following instructions.

    def _settle(self, r: Recorder, frame: Frame, index: int) -> None:
        """The real instruction has ended. Its model has to end too, and agree."""
        r.op_observer.stop()
        if index != frame.next:
            handler = frame.instructions[frame.index].handler
            if handler is None or handler.target != index:
                raise MismatchError("the run took another path")
            self._surprise(r, frame)
            return
        assert frame.awaited is WAIT, "a call that was expected didn't happen"
        depth = frame.instructions[index].depth
        advance(frame, frame.read_stack(depth - 1) if depth else None)
        assert frame.model is None, "a model outlived its instruction"

    def _return(self, r: Recorder, frame: Frame, result: Any) -> None:
        r.op_observer.stop()
        outcome, caller = frame.outcome, frame.caller
        if result is _C.MISSING and not isinstance(outcome, Raised):
            self._surprise(r, frame)
            return
        assert outcome is not None and isinstance(outcome, Raised) == (result is _C.MISSING)
        frame.open_loops = []
        if caller is not None:
            r.frame = self._innermost = caller
            frame.attached = False
            advance(caller, outcome)
        elif isinstance(outcome, Raised):
            raise Cut(Reason.RAISES, "the code", outcome.exception.birth)
        else:
            assert isinstance(outcome, Shadow)
            self._end(r, None, None, outcome)

    def _surprise(self, r: Recorder, frame: Frame) -> None:
        """An instruction raised. That may be a mistake, which shouldn't leave a break behind."""
        place = frame.routine, frame.index
        r.feedback.raising[place] += 1
        if r.feedback.raising[place] > MAX_SURPRISES:
            raise Cut(Reason.RAISES, "an operation")
        self._stop()

    # Starting and ending traces.

    def _begin(self, frame: Frame, index: int) -> Recorder | None:
        self._innermost = frame
        if without_mode := next((one for one in frame.chain() if one.awaits_end), None):
            self._detach_from(without_mode)  # The mode would come back in mid-trace.
        has_left = frame.draining is not None and index not in frame.draining
        if has_left or (self._traces and loops.turns_at(frame.routine, index)):
            self._detach_from(frame)
        if not frame.attached or frame.draining is not None:
            return None
        is_spent = self._traces >= MAX_TRACES or self._empty_traces >= MAX_EMPTY_TRACES
        is_spent |= (
            not self._has_seen_work and self.instructions > loops.MAX_INSTRUCTIONS_WITHOUT_TENSORS
        )
        default_device.set_aside()
        if is_spent or torch_settings.active_interceptor() is not None:
            self._stop()
            return None
        suspended = segments.read_frames(frame, index)
        self._start = self._start_at(suspended)
        self._origin, self._first_index = frame.origin(index), index
        self._entries = [outer.keep_entry for outer in frame.chain() if outer.keep_entry]
        if not self._start.is_affordable:
            if self._has_kept_work:
                self._keep_place()
            self._stop()
            return None
        self._keep_later = _Deferred()
        self._traces += 1
        self._thread_switches, self._suspensions = _C.thread_switches(), _C.suspensions()
        # Finalizers and signal handlers come at no place in particular, so they must leave no cut.
        _C.set_trace_open(True)
        collector.pause(self)
        self.recorder = r = Recorder(self._start.feedback)
        frame.index = -1
        for outer in frame.chain():
            outer.hooks_callees = outer.needs_check = False
        segments.shadow_frames(r, frame, suspended)
        self._draws.mark(r, frame)
        return r

    def _cut_for_restart(self, r: Recorder, cut: Cut) -> bool:
        """Return whether the instruction can be the first of the next trace."""
        self._cut(r, cut)
        return cut.reason in _RESTARTS and r.instructions > 1

    def _cut(self, r: Recorder, cut: Cut) -> None:
        cut.__traceback__ = cut.__context__ = None  # Their frames may hold tensors.
        if r.autograd.transforms.depth:
            r.autograd.transforms.give_up(r.feedback, cut)
            r.should_retry = True
        self._draws.note_cut(r, cut)
        exit = cut.checkpoint or r.frame.checkpoint()
        cause, split_by = self._cause_of(r, cut, exit), None
        if (
            cut.reason not in (Reason.LOOP, Reason.MEMORY)
            and (entry := loops.entry_to_prefer(exit)) is not None
        ):
            is_header = exit.frame.instructions[exit.position].loop is not None
            split_by = None if is_header else cause
            exit, cause = entry, Cause(Reason.LOOP)
            r.keep_guards_of_absence(entry)
        is_rewound = cause.reason is Reason.LOOP and exit.time < r.instructions
        if is_rewound and cut.reason is Reason.LOOP:
            r.feedback.rolled_loops.add((exit.frame.routine, exit.position))
        operations, has_history = r.operations, _has_history(r)
        self._end(r, exit, cause, None)
        if split_by is not None and 0 < r.operations < operations:  # before the loop, and in it
            self.breaks.append(split_by)
        elif split_by is not None and has_history:
            self.loop_breaks.append(split_by)
        if is_rewound and exit.frame.attached:
            # Records of what the rest of this turn calls would never be used.
            exit.frame.draining = exit.frame.instructions[exit.position].loop
            exit.frame.hooks_callees = False
        elif cause.reason is Reason.LOOP and exit.frame.attached:
            self._detach_from(exit.frame)
        if cut.reason is Reason.TOO_LONG and not self._has_seen_work:
            self._stop()

    def _cause_of(self, r: Recorder, cut: Cut, exit: Checkpoint) -> Cause:
        """A loop that is rolled is seldom the first cause, so any other cut is blamed before it."""
        suspects, first = self._suspects, None
        if cut.detail == REACHES_BACK:
            first = min(suspects, key=lambda one: one.reason is Reason.LOOP, default=None)
        cause = Cause(cut.reason, cut.detail, r.frame.origin(), first)
        if cut.reason is Reason.BACKWARD or r.autograd.has_backward:
            suspects.clear()
        elif (
            cut.reason in (*_TENSOR_WORK, Reason.CUSTOM_FUNCTION, Reason.RANDOM_BRANCH)
            or _has_history(r)
            or (r.grad_mode and exit.frame.caller and loops.entry_to_prefer(exit) is not None)
        ):
            suspects.append(cause)
        return cause

    def _end(
        self, r: Recorder, exit: Checkpoint | None, cause: Cause | None, result: Shadow | None
    ) -> None:
        r.op_observer.stop()
        operations = r.operations
        self.instructions += r.instructions
        ends_turn = exit is None or (not exit.frame.caller and exit.position <= self._first_index)
        trace, exit, should_retry = segments.conclude(r, self._origin, exit, result)
        inputs = dict(r.inputs)
        self._close(r)
        if should_retry:
            self._keep_place()
            self._count_breaks(None, operations, lost=0)
        if should_retry or _C.suspensions() != self._suspensions:  # It may have missed calls.
            self._stop()
            return
        resumed = exit.frame.chain() if exit is not None else []
        for frame in self._innermost.chain() if self._innermost else ():
            if frame not in resumed:
                self._detach_from(frame)
                break
        kept = trace.operations if trace is not None else 0
        self._count_breaks(cause, kept, lost=operations - kept)
        self.covers_turn |= self._traces == 1 and ends_turn and 0 < kept == operations
        self._empty_traces = 0 if kept else self._empty_traces + 1
        if trace is None:
            return
        trace.cause = cause
        if self._traces == 1 and not kept:
            self.empty_trace = trace
        # With no operation, only a value that is printed can have made a node.
        inputs = inputs if any(step.kind is Kind.TENSOR for step in trace.steps) else {}
        keep = functools.partial(self._keep, self._start, trace, self._entries, inputs)
        self._keep_later.action = keep
        if kept:
            self._has_kept_work = True
            self._keep_later()

    def _keep_place(self) -> None:
        for keep_entry in self._entries:
            keep_entry()
        self._start.keep_place()

    def _keep(
        self, start: Start, trace: Trace, entries: list[Callable[[], None]], inputs: Any
    ) -> None:
        # Replays reach this trace only if they also enter the frames that it starts in.
        for keep_entry in entries:
            keep_entry()
        if trace is self.empty_trace:
            self.empty_trace = None
        default_device.call_without(start.keep, trace, inputs)

    def _count_breaks(self, cause: Cause | None, kept: int, lost: int) -> None:
        if kept and self._split_by is not None:
            self.breaks.append(self._split_by)
            self._split_by = None
        self._has_seen_work |= bool(kept)
        if cause is None:
            if lost:
                self.breaks.append(Cause(Reason.UNMODELLED, "what the code returns", self._origin))
        elif cause.reason is Reason.LOOP:
            self._split_by = None
        elif lost or cause.reason in _TENSOR_WORK:
            self.breaks.append(cause)
            self._split_by, self._has_seen_work = None, False
        elif self._has_seen_work and self._split_by is None:
            self._split_by = cause

    def _close(self, r: Recorder) -> None:
        r.release()
        self.recorder, self._has_ended_trace = None, True
        for frame in self._innermost.chain() if self._innermost else ():
            frame.model = frame.awaited = frame.outcome = frame.callback = None
            frame.hooks_callees = True
        self._let_others_run()

    def _let_others_run(self) -> None:
        default_device.put_back()
        _C.set_trace_open(False)
        collector.resume(self)

    def _detach_from(self, outermost: Frame) -> None:
        """Leave this frame, and those that it has called, to the interpreter."""
        while self._innermost is not None and self._innermost is not outermost.caller:
            self._innermost.attached = False
            self._innermost = self._innermost.caller

    def _stop(self) -> None:
        if self.recorder is not None:
            for path in self.recorder.open_paths.values():
                path.clear()  # Cut short, it would pass for one more path.
            self._close(self.recorder)
        self._let_others_run()
        if self._innermost is not None:
            self._detach_from(self._innermost.chain()[0])


class _Deferred:
    """Keeps a trace, the first time that it is called."""

    action: Callable[[], None] | None = None

    def __call__(self) -> None:
        action, self.action = self.action, None
        if action is not None:
            action()


def _closes_quietly(r: Recorder, code: CodeType) -> bool:
    cleanups = [
        has_cleanup
        for made, has_cleanup in r.effects.obligations.items()
        if isinstance(made, Generator) and made.frame.code.real is code
    ]
    return bool(cleanups) and not any(cleanups)
