"""Applies one instruction to a frame's shadows, and holds the outcome against the real run."""

from __future__ import annotations

from typing import Any

from magpy_nb import _C
from magpy_nb.capture.code.libraries import Treatment
from magpy_nb.capture.state.cuts import Cut, Raised, Transient, unmodelled
from magpy_nb.capture.state.frames import Frame
from magpy_nb.capture.state.recorder import EARLY_RELEASE_BYTES, Recorder
from magpy_nb.capture.state.shadows import Obj, Plain, Tensor
from magpy_nb.capture.tracer import loops
from magpy_nb.capture.tracer.instructions import HANDLERS
from magpy_nb.ir.reasons import Reason

# Their result is compared with its shadow.
_CHECKED = frozenset(
    ("CALL CALL_FUNCTION_EX LOAD_ATTR BINARY_OP BINARY_SUBSCR COMPARE_OP CONTAINS_OP").split()
)
# So is theirs: another thread may have written to the variable since the trace first read it.
_SHARED_LOADS = frozenset(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"))


class MismatchError(AssertionError):
    """The run differs from its shadows: by a fault of ours, or by another thread's doing."""


def execute(r: Recorder, frame: Frame, index: int) -> None:
    instruction, previous, stack = frame.instructions[index], frame.index, frame.stack
    assert len(stack) == instruction.depth, "the shadow stack is out of step"
    r.instructions = time = r.instructions + 1
    frame.index = index
    frame.next = index + 1
    frame.start = index, [*stack], len(r.steps), len(r.changes), time
    frame.is_tolerant = frame.needs_check = False
    frame.ignored_calls = ()
    if frame.has_own_loops:
        loops.arrive(r, frame, index, previous)
    if r.memory.needs_exit and _is_between_steps(frame):
        if r.autograd.released_bytes >= EARLY_RELEASE_BYTES and not r.operations:
            raise Cut(Reason.MEMORY)
        r.memory.note_exit((frame.routine, index))
    if not time & 1023:
        loops.check_hard_limit(r)
    name = instruction.name
    if name not in HANDLERS:
        raise unmodelled(f"the instruction {name}")
    try:
        model = frame.model = HANDLERS[name](r, frame, instruction)
        if model is not None:
            frame.needs_check = name in _CHECKED
        elif name in _SHARED_LOADS:
            frame.needs_check = True
        if instruction.second is not None:  # Both halves only move locals, so neither waits.
            HANDLERS[instruction.second.name](r, frame, instruction.second)
    except Raised as raised:
        _unwind(frame, raised)
    if frame.model is not None:
        advance(frame, None)
    if frame.first_stack:
        _check_taken(r, frame)


def advance(frame: Frame, outcome: Any) -> None:
    model = frame.model
    assert model is not None
    try:
        if outcome is None:  # Most models end at once, and this way that raises nothing.
            frame.awaited = next(model, None)
            if frame.awaited is None:
                frame.model = None
        else:
            frame.awaited = model.throw(outcome) if type(outcome) is Raised else model.send(outcome)
    except StopIteration:
        frame.model = frame.awaited = None
    except Raised as raised:
        frame.model = frame.awaited = None
        _unwind(frame, raised)


def _unwind(frame: Frame, raised: Raised) -> None:
    handler = frame.instructions[frame.index].handler
    frame.needs_check = False
    if handler is None:
        frame.outcome, frame.next = Raised(raised.exception), -1
        return
    del frame.stack[handler.depth :]
    if handler.pushes_lasti:
        frame.stack.append(Transient(int, raised.exception.birth))
    frame.stack.append(raised.exception)
    frame.next = handler.target


def _is_between_steps(frame: Frame) -> bool:
    """Whether a cut here would split neither a loop nor an optimiser's method."""
    is_own = frame.resumed_at is None and frame.routine.treatment is Treatment.REGION
    return is_own and not any(outer.open_loops for outer in frame.chain())


def _check_taken(r: Recorder, frame: Frame) -> None:
    """The stack may have been the only owner of a value from before the trace."""
    first, stack = frame.first_stack, frame.stack
    while first and (len(first) > len(stack) or stack[len(first) - 1] is not first[-1]):
        taken = first.pop()
        if isinstance(taken, Obj):
            r.drop(taken.real, taken.step, has_known_size=taken.step in r.inputs)


def check_top(frame: Frame) -> None:
    """A wrong model is caught here, at capture, and not in a replay."""
    shadow, real = frame.stack[-1], frame.read_stack(len(frame.stack) - 1)
    if isinstance(shadow, Tensor):
        agrees = shadow.reference() is real
    elif isinstance(shadow, Plain):
        agrees = _C.is_equal(real, shadow.real)
    else:
        agrees = type(shadow) is not Obj or _C.is_subtype(type(real), shadow.base)
    if not agrees:
        raise MismatchError(f"a {type(real).__name__} differs from its shadow")
