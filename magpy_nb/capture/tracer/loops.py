"""Which loops are unrolled into a trace, and which become regions of their own."""

from __future__ import annotations

from magpy_nb.capture.code.bytecode.listing import Loop
from magpy_nb.capture.code.routines import Routine
from magpy_nb.capture.state import output, paths
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.frames import Checkpoint, Frame, OpenLoop
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.turns import items_left
from magpy_nb.ir.reasons import Reason

# Beyond these, a loop is no longer unrolled.
MAX_OPERATIONS = 2_000
MAX_INSTRUCTIONS = 300_000
MAX_INSTRUCTIONS_WITHOUT_TENSORS = 15_000
# Beyond this multiple of them, the trace ends wherever it is.
HARD_LIMIT = 5
# A shorter loop may be over layers, whose first turns say little about the rest.
MIN_TURNS_LEFT = 16


def arrive(r: Recorder, frame: Frame, index: int, previous: int) -> None:
    """Call before each instruction of a frame that has loops and can be resumed."""
    unrolled = frame.open_loops
    while unrolled and index not in unrolled[-1].loop:
        unrolled.pop()
    loop = frame.instructions[index].loop
    if loop is None or r.instructions == 1:
        return
    if unrolled and unrolled[-1].loop is loop:
        unrolled[-1].turns += 1
        paths.note_turn(r, unrolled[-1])
        _check_budget(r, frame, unrolled[-1])
    elif (
        previous >= index
        or _is_cells_own(frame.routine, loop)
        or (frame.routine, index) in r.feedback.rolled_loops
    ):
        raise Cut(Reason.LOOP)
    else:
        entered = OpenLoop(loop, frame.checkpoint(), r.operations, len(r.effects.outputs))
        paths.enter_loop(r, frame, entered)
        unrolled.append(entered)


def check_hard_limit(r: Recorder) -> None:
    if r.operations > HARD_LIMIT * MAX_OPERATIONS:
        raise Cut(Reason.TOO_LONG, f"{HARD_LIMIT * MAX_OPERATIONS} tensor ops")
    if r.instructions > (
        HARD_LIMIT * MAX_INSTRUCTIONS if r.operations else 2 * MAX_INSTRUCTIONS_WITHOUT_TENSORS
    ):
        raise Cut(Reason.TOO_LONG, f"{r.instructions} instructions")


def entry_to_prefer(checkpoint: Checkpoint) -> Checkpoint | None:
    """If a loop's first turn can't be traced whole, its others probably can't either."""
    for frame in checkpoint.frame.chain():
        for unrolled in frame.open_loops:
            if unrolled.turns == 0 and unrolled.entry.time <= checkpoint.time:
                return unrolled.entry
    return None


def turns_at(routine: Routine, index: int) -> bool:
    """Whether a loop's probe is about to get its turn."""
    probe = routine.probes.get(index)
    is_header = routine.listing.instructions[index].loop is not None and routine.has_loop_probes
    return is_header or (probe is not None and probe.is_loop)


def _is_cells_own(routine: Routine, loop: Loop) -> bool:
    """Its length is the first thing that a user edits, and it is usually long."""
    others = (other for other in routine.listing.loops if other is not loop)
    is_outermost = not any(loop.header in other for other in others)
    return routine.is_cell and is_outermost and not loop.is_comprehension


def _check_budget(r: Recorder, frame: Frame, unrolled: OpenLoop) -> None:
    if output.is_overdue(r, unrolled.outputs):
        raise Cut(Reason.LOOP, checkpoint=unrolled.entry)
    has_tensors = r.operations > unrolled.operations
    if not has_tensors and r.instructions - unrolled.entry.time > MAX_INSTRUCTIONS_WITHOUT_TENSORS:
        raise Cut(Reason.LOOP, checkpoint=unrolled.entry)
    if _will_be_too_long(r, frame, unrolled):
        raise Cut(Reason.LOOP, checkpoint=unrolled.entry)
    if r.operations > MAX_OPERATIONS or r.instructions > MAX_INSTRUCTIONS:
        for outer in (loop for caller in frame.chain() for loop in caller.open_loops):
            # A loop that makes up little of the trace is not what made it long.
            is_long = r.operations - outer.operations > MAX_OPERATIONS // 2
            if is_long or r.instructions - outer.entry.time > MAX_INSTRUCTIONS // 2:
                raise Cut(Reason.LOOP, checkpoint=outer.entry)


def _will_be_too_long(r: Recorder, frame: Frame, unrolled: OpenLoop) -> bool:
    """To unroll it up to the limit, and then go back, would take longer than most captures."""
    turns, totals = unrolled.turns, r.open_paths[unrolled]
    if turns < 2 or (left := _turns_left(r, frame, unrolled)) < MIN_TURNS_LEFT:
        return False
    operations = totals[-1] + left * min(totals[0], totals[-1] - totals[-2])
    instructions = (r.instructions - unrolled.entry.time) * (1 + left / turns)
    return operations > MAX_OPERATIONS or instructions > MAX_INSTRUCTIONS


def _turns_left(r: Recorder, frame: Frame, unrolled: OpenLoop) -> int:
    loop = unrolled.loop
    if loop.header != loop.body and not loop.can_exit_early:
        return items_left(frame, unrolled) or 0
    if not r.grad_mode:  # Under autograd, a wrong guess would cost the backward pass its graph.
        return unrolled.turns * MIN_TURNS_LEFT // 2
    return 0
