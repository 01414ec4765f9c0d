"""Applies one instruction to a frame's shadows, and holds the outcome against the real run.

`_C/stepping.c` starts each instruction. This has the parts that few of them need.
"""

from __future__ import annotations

import operator
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.code.bytecode.listing import Instruction
from magpy_nb.capture.state.cuts import Cut, Raised, Transient, unmodelled
from magpy_nb.capture.state.frames import Frame
from magpy_nb.capture.state.recorder import EARLY_RELEASE_BYTES, Recorder
from magpy_nb.capture.state.shadows import NULL, Obj, Plain, Tensor, Unread
from magpy_nb.capture.tracer import loops
from magpy_nb.capture.tracer.instructions import HANDLERS
from magpy_nb.ir.reasons import Reason

# Their result is compared with its shadow. Another thread may have written to a shared variable
# since the trace first read it.
_CHECKED = frozenset(
    "CALL CALL_FUNCTION_EX LOAD_ATTR BINARY_OP BINARY_SUBSCR COMPARE_OP CONTAINS_OP".split()
) | {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"}


class MismatchError(AssertionError):
    """The run differs from its shadows: by a fault of ours, or by another thread's doing."""


def _refuse(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    raise unmodelled(f"the instruction {instruction.name}")


def _attend(r: Recorder, frame: Frame, index: int, previous: int) -> None:
    """To loops, memory and limits. The native side knows when none of this can apply."""
    if frame.has_own_loops:
        loops.arrive(r, frame, index, previous)
    # A cut here would split neither a loop nor an optimiser's method.
    if r.memory.needs_exit and frame.is_own and not (frame.is_in_loop or frame.open_loops):
        if r.autograd.released_bytes >= EARLY_RELEASE_BYTES and not r.operations:
            raise Cut(Reason.MEMORY)
        r.memory.note_exit((frame.routine, index))
    if not r.instructions & 1023:
        loops.check_hard_limit(r)


def advance(frame: Frame, outcome: Any) -> None:
    model = frame.model
    assert model is not None
    try:
        if outcome is None:
            frame.awaited = next(model, None)
            if frame.awaited is None:
                frame.model = None
        else:
            frame.awaited = model.throw(outcome) if type(outcome) is Raised else model.send(outcome)
    except StopIteration:
        frame.model = frame.awaited = None
    except Raised as raised:
        _unwind(frame, raised)
    finally:
        if type(outcome) is Raised:
            outcome.__traceback__ = None  # It would keep this frame and its callers, in a cycle.


def _unwind(frame: Frame, raised: Raised) -> None:
    handler = frame.instructions[frame.index].handler
    frame.model = frame.awaited = None
    frame.needs_check = False
    if handler is None:
        frame.outcome, frame.next = Raised(raised.exception), -1
        return
    del frame.stack[handler.depth :]
    if handler.pushes_lasti:
        frame.stack.append(Transient(int, raised.exception.birth))
    frame.stack.append(raised.exception)
    frame.next = handler.target


def _check_taken(r: Recorder, frame: Frame) -> None:
    """The stack may have been the only owner of a value from before the trace."""
    first, stack = frame.first_stack, frame.stack
    while first and (len(first) > len(stack) or stack[len(first) - 1] is not first[-1]):
        taken = first.pop()
        if isinstance(taken, Obj):
            r.drop(taken.real, taken.step, has_known_size=taken.step in r.inputs)


def check_top(frame: Frame) -> None:
    """A wrong model is caught here, at capture, and not in a replay."""
    if not _C.top_agrees(frame):
        real = frame.read_stack(len(frame.stack) - 1)
        raise MismatchError(f"a {type(real).__name__} differs from its shadow")


_C.set_up_stepping(
    *(Frame, Recorder, Instruction, Plain, Obj, Tensor, Unread),
    *(NULL, operator.setitem, HANDLERS, _CHECKED, Raised, _refuse, _attend, _unwind, _check_taken),
)
