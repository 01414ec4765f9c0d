"""The shadow of a running frame, and places in a run that a trace can be wound back to."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from inspect import CO_VARARGS
from types import CodeType
from typing import Any, NamedTuple, Protocol

from magpy_nb import _C
from magpy_nb.capture.code.bytecode.listing import Loop
from magpy_nb.capture.code.libraries import Treatment, is_users
from magpy_nb.capture.code.routines import Routine
from magpy_nb.capture.state.shadows import NONE, Obj, Plain, Run, Shadow
from magpy_nb.ir.graph import Scope
from magpy_nb.ir.reasons import Origin

_calls = itertools.count()
_REGION = Treatment.REGION


class Checkpoint(NamedTuple):
    """The moment before an instruction, in a frame that can be resumed."""

    frame: Frame
    position: int
    stack: list[Shadow]
    steps: int
    changes: int
    time: int  # in instructions


class Observer(Protocol):
    """Hears of a frame's instructions, calls and return. The monitor is one."""

    def step(self, frame: Frame, index: int) -> None: ...

    def enter(self, frame: Frame, code: CodeType, generator: int, throwing: bool) -> Any: ...

    def leave(self, frame: Frame, result: Any) -> None: ...

    def end(self, frame: Frame) -> None: ...


class Frame(_C.Watcher):
    __slots__ = """
        awaited callback caller caller_index caller_stack callers code depth draining first_stack
        globals has_own_loops has_returned ignored_calls index instructions is_in_loop is_own
        is_tail is_tolerant is_within_trace keep_entry locals model monitor names needs_check next
        open_loops outcome resumed_at routine scope stack start taken_mode
    """.split()
    monitor: Observer
    globals: Obj
    taken_mode: Any  # a default device's, while the frame `awaits_end` to put it back
    # Where its instruction began: the fields of a checkpoint, after `frame`.
    start: tuple[int, list[Shadow], int, int, int]

    def __init__(self, code: Plain, is_tail: bool) -> None:
        self.code = code
        self.routine: Routine = _C.site_of(code.real).routine
        self.instructions = self.routine.listing.instructions
        # Whether its result goes straight onto its caller's stack.
        self.is_tail = is_tail
        self.names: Shadow = NONE
        self.locals: list[Shadow] = []
        self.stack: list[Shadow] = []
        self.first_stack: list[Shadow] = []  # what was on it when the trace began
        self.index = -1
        self.next = 0
        # The model of its instruction, while that is under way, and what the model waits for.
        self.model: Run[None] | None = None
        self.awaited: Any = None
        # Code that its native call may run, even often. The model is sent CALLED before each run.
        self.callback: CodeType | None = None
        # Whether its instruction may run Python that has no bearing on the trace.
        self.is_tolerant = False
        self.ignored_calls: tuple[CodeType, ...] = ()
        self.needs_check = False
        self.outcome: Shadow | Exception | None = None  # its result, or else a `Raised`
        self.has_returned = False
        self.open_loops: list[OpenLoop] = []
        # A loop that was given up in mid-turn, while the rest of that turn runs.
        self.draining: Loop | None = None

        self.caller: Frame | None = None
        self.depth = 0
        self.scope: Scope = ()
        self.callers: tuple[Origin, ...] = ()  # in the user's own code
        self.caller_index = -1
        self.caller_stack: list[Shadow] = []
        # If a replay can't rebuild and resume this frame: the innermost caller that it can.
        self.resumed_at: Frame | None = None
        self.is_own = False  # whether it can be resumed, and is no library's method
        self.has_own_loops = False  # which might become regions
        self.is_in_loop = False  # of a caller's, that is being unrolled
        self.is_within_trace = True  # or else the trace has begun inside it
        # Keeps the trace that entered this frame, though it holds no tensor work.
        self.keep_entry: Callable[[], None] | None = None

    def attach(self, monitor: Observer, caller: Frame | None) -> None:
        self.monitor, self.caller = monitor, caller
        self.attached, self.hooks_callees = True, False
        if caller is not None:
            self.depth = caller.depth + 1
            name = _scope_name(self.code.real.co_qualname, self.code.real.co_flags)
            self.scope = (*caller.scope, (name, next(_calls))) if name else caller.scope
            self.callers = caller.callers
            if is_users(caller.code.real.co_filename):
                self.callers += (origin_of(caller.code.real, caller.index),)
            self.caller_index, self.caller_stack = caller.index, caller.stack[:]
            self.resumed_at = caller.resumed_at or (None if self.is_tail else caller)
            self.is_in_loop = caller.is_in_loop or bool(caller.open_loops)
        self.is_own = self.resumed_at is None and self.routine.treatment is _REGION
        self.has_own_loops = self.is_own and self.routine.has_loop_probes

    def chain(self) -> list[Frame]:
        """The outermost frame first, and this one last."""
        frames = [self]
        while frames[-1].caller is not None:
            frames.append(frames[-1].caller)
        return frames[::-1]

    def checkpoint(self) -> Checkpoint:
        frame = self.resumed_at or self
        return Checkpoint(frame, *frame.start)

    def origin(self, index: int | None = None) -> Origin:
        """The nearest place in the user's own code."""
        frame, at = self, self.index if index is None else index
        while frame.caller is not None and not is_users(frame.code.real.co_filename):
            frame, at = frame.caller, frame.caller_index
        return origin_of(frame.code.real, at)

    def pop(self, count: int) -> list[Shadow]:
        first = len(self.stack) - count
        values = self.stack[first:]
        del self.stack[first:]
        return values


class OpenLoop:
    """A loop that is being unrolled into the trace."""

    def __init__(self, loop: Loop, entry: Checkpoint, operations: int, outputs: int) -> None:
        self.loop = loop
        self.entry = entry
        # How many of each the trace held at its entry.
        self.operations, self.outputs = operations, outputs
        self.turns = 0


@functools.lru_cache(maxsize=4096)
def _scope_name(qualified: str, flags: int) -> str:
    """A module goes by its class. Private functions and decorators' wrappers have none."""
    if qualified.rpartition(".")[2].startswith(("_", "<")) or flags & CO_VARARGS:
        return ""
    return qualified.rpartition("<locals>.")[2].removesuffix(".forward")


def origin_of(code: CodeType, index: int) -> Origin:
    site: Any = _C.site_of(code)
    if site.lines is None:
        site.lines = [position[0] for position in code.co_positions()]
    line = site.lines[site.routine.listing.instructions[max(index, 0)].unit]
    return Origin(code.co_filename, line or code.co_firstlineno, code.co_name)
