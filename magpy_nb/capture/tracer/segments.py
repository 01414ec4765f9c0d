"""The two ends of a trace: shadowing live frames, and finding a place where it can stop."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch

from magpy_nb import _C
from magpy_nb.capture.autograd import subgraphs
from magpy_nb.capture.code.libraries import is_users
from magpy_nb.capture.state import naming, output
from magpy_nb.capture.state.frames import Checkpoint, Frame
from magpy_nb.capture.state.recomputed import SPLIT, STALE
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Obj, Plain, Run, Shadow, Tensor
from magpy_nb.capture.tensors import layouts
from magpy_nb.capture.tracer import loops
from magpy_nb.capture.tracer.escape import CannotEscape, Escape
from magpy_nb.capture.values.failures import can_fail
from magpy_nb.capture.values.stores import entries_of
from magpy_nb.ir import torch_settings
from magpy_nb.ir.frames import CODE, GLOBALS, INDEX, NAMES, SLOTS, Suspended
from magpy_nb.ir.reasons import Origin
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.ir.steps import Kind, Step, TensorStep, Trace, steps_in


class Ending(NamedTuple):
    trace: Trace | None  # None if no replay could leave things as they were
    exit: Checkpoint | None  # None if it returns
    should_retry: bool = False  # with what this capture has learnt


def read_frames(frame: Frame, index: int) -> list[Suspended]:
    suspended = [frame.read_frame(index, frame.instructions[index].depth)]
    while frame.caller is not None:
        suspended.append(frame.caller.read_frame(frame.caller_index, len(frame.caller_stack)))
        frame = frame.caller
    return suspended[::-1]


def shadow_frames(r: Recorder, innermost: Frame, suspended: list[Suspended]) -> None:
    """Everything in the frames becomes an input of the new trace."""
    r.frame = innermost
    for level, (frame, reals) in enumerate(zip(innermost.chain(), suspended, strict=True)):
        source = Step(Kind.HOST, _C.item_at, (r.frames, level))
        names = _local_names(r, frame)

        def step(position: int, name: str, source: Step = source) -> Step:
            return Step(Kind.HOST, _C.item_at, (source, position), name)

        frame.code = Plain(reals[CODE], step(CODE, "the code"))
        frame.globals = r.wrap(reals[GLOBALS], step(GLOBALS, ""))  # type: ignore[assignment]
        frame.names = r.wrap(reals[NAMES], step(NAMES, ""))
        frame.locals = [r.unread(reals[at], step(at, name)) for at, name in enumerate(names, SLOTS)]
        if len(suspended) == 1 and reals[INDEX] == 0:
            r.arguments.update(local.step for local in frame.locals)
        frame.stack = [
            _stack_value(r, reals[at], step(at, _stack_name(frame, reals, at)))
            for at in range(SLOTS + len(names), len(reals))
        ]
        frame.first_stack = frame.stack[:]
        frame.open_loops, frame.model, frame.awaited = [], None, None
        frame.is_in_loop = frame.is_within_trace = False
        if frame.caller is not None:
            frame.caller_stack = frame.caller.stack[:]
            _await_callee(frame.caller, frame)


def _stack_name(frame: Frame, reals: Suspended, position: int) -> str:
    """With the variables that it is about to be stored in, if there are any."""
    index, instructions = reals[INDEX], frame.instructions
    if position < len(reals) - 1:
        return "<a call's result>"
    is_item = instructions[index - 1].name == "FOR_ITER"
    name = naming.Container("<the loop's item>" if is_item else "<a call's result>")
    naming.name_targets(name, itertools.islice(instructions, index, None), frame.routine.slot_names)
    return name.parts.get((), name)


def _local_names(r: Recorder, frame: Frame) -> list[str]:
    """What a library's wrapper takes as `*args` goes by the parameters that it is passed on to."""
    names, parameters = list(frame.routine.slot_names), frame.routine.parameters
    if not is_users(frame.code.real.co_filename):
        first = len(parameters.names)
        for at in range(first, first + parameters.takes_more + parameters.takes_more_keywords):
            names[at], r.has_unnamed_arguments = naming.Container(names[at]), True
    return names


def _stack_value(r: Recorder, real: object, step: Step) -> Shadow:
    value = r.wrap(real, step)
    if isinstance(value, Plain):
        value.is_volatile = True  # a loop's item, or what a call that we can't see into gave
    elif isinstance(value, Obj) and value.base is tuple:
        value.fields["<volatile>"] = None
    return value


def _await_callee(caller: Frame, callee: Frame) -> None:
    def take_result() -> Run[None]:
        caller.stack.append((yield callee))

    caller.index, caller.next = callee.caller_index, callee.caller_index + 1
    # No trace can end before a call that was under way when it began.
    caller.start = (caller.index, [], -1, -1, -1)
    caller.model = take_result()
    next(caller.model)


def conclude(r: Recorder, origin: Origin, exit: Checkpoint | None, result: Shadow | None) -> Ending:
    """End at `exit`, or by returning `result`; or earlier, where that is needed or better."""
    if r.op_observer.doubts:
        r.feedback.warning_places |= r.op_observer.doubts
        return Ending(None, exit, should_retry=True)
    if r.repeats:
        r.feedback.repeats.add(tuple(map(r.path_of, r.repeats)))
    if r.duplicates and r.inputs_must_be_distinct:
        r.feedback.needs_identities = r.should_retry = True
    if r.should_retry:
        return Ending(None, exit, should_retry=True)
    detaches, operations = True, r.operations
    while True:
        if exit is not None:
            if exit.time < 0:
                return Ending(None, exit)
            r.rewind(exit)
        # The interpreter takes this branch, so the graph is of use whichever way it goes.
        if r.trailing_branch is not None:
            exit = r.trailing_branch
            continue
        escape, operand = Escape(r, detaches), None
        try:
            if exit is not None:
                escape.leave_at(exit)
            else:
                assert result is not None
                operand = escape.leave_by_return(result)
        except CannotEscape as obstacle:
            birth = obstacle.birth
            if birth is None:
                return Ending(None, exit)
            assert exit is None or birth.time < exit.time
            exit = birth
            if obstacle.is_block and birth.time >= 0:
                r.rewind(birth)
                if r.operations < operations:  # A later capture can start again inside the block.
                    r.feedback.split_blocks.add((birth.frame.routine, birth.position))
                    return Ending(None, exit, should_retry=True)
            continue
        if r.autograd.functions and _needs_real_functions(r, escape, operand):
            r.feedback.cuts_functions = True
            return Ending(None, exit, should_retry=True)
        # Inductor compiles no history with such draws, but it does the graphs on either side.
        if r.effects.generators and escape.results.has_history:
            r.feedback.cuts_generators = True
            return Ending(None, exit, should_retry=True)
        # A later pass would have to run the checkpointed function itself.
        if r.recomputed.blocks and escape.results.has_history:
            r.feedback.checkpoint_obstacle = STALE if r.recomputed.is_stale else SPLIT
            return Ending(None, exit, should_retry=True)
        # A history that lives on has to end in the very tensors that escape.
        if escape.results.has_history and escape.results.has_detached:
            detaches = False
        elif not _guard_against_aliases(r):
            r.feedback.has_aliases = True
            return Ending(None, exit, should_retry=True)
        elif not r.feedback.has_doubted_drops and r.memory.has_doubts():
            r.feedback.has_doubted_drops = True
            return Ending(None, exit, should_retry=True)
        elif overdue := output.overdue_places(r):
            r.feedback.prompt_outputs |= overdue
            return Ending(None, exit, should_retry=True)
        else:
            return Ending(_trace(r, origin, escape, exit, operand), exit)


def _needs_real_functions(r: Recorder, escape: Escape, result: object) -> bool:
    """The graph's stand-in for a custom Function serves only the passes within the trace."""
    roots = *r.steps, *escape.results.nodes, *escape.builds, *escape.effects, *steps_in(result)
    if escape.results.has_history or subgraphs.uses_inner_steps(r, roots):
        return True
    # A result's `grad_fn` is the `ctx`, so what was put on that can be read through it.
    return any(
        isinstance(output, Tensor) and escape.results.includes(output.node)
        for context in r.autograd.functions.values()
        if isinstance(context.attributes, Obj) and entries_of(r, context.attributes).keys(r)
        for output in context.outputs
    )


def _guard_against_aliases(r: Recorder) -> bool:
    """Return whether the guard holds now."""
    if not r.early_reads.unaliased:
        return True
    spans, count = (
        (r.early_reads.unaliased | r.written_inputs).values(),
        len(r.early_reads.unaliased),
    )
    r.guard(_C.are_disjoint, count, *(part for span in spans for part in span.operands))
    return _C.are_disjoint(count, *(part for span in spans for part in span.real))


def _trace(
    r: Recorder, origin: Origin, escape: Escape, exit: Checkpoint | None, result: object
) -> Trace:
    if r.inputs_must_be_distinct:
        guarded = {step.args[0] for step in r.steps if type(step.note) is TensorSpec}
        for outside in r.outside.values():
            if outside.step in guarded:
                r.touch(outside)
    if r.must_be_distinct and len(r.distinct) > 1:
        r.guard(_C.are_distinct, *(outside.step for outside in r.distinct))
    r.memory.add_guards()
    layouts.limit_growth(r, min(r.memory.room_to_grow(), output.room_to_grow(r)))
    specs = [step.spec for step in (*r.steps, *r.inputs) if step.spec is not None]
    op_names = [step.function.name for step in r.steps if type(step) is TensorStep]
    is_whole = exit is None or (
        exit.frame.caller is None and loops.turns_at(exit.frame.routine, exit.position)
    )
    restores = [(*key, first) for key, (first, _) in r.autocast.changes.items()]
    restores += [(torch.clear_autocast_cache,)] if restores else []
    return Trace(
        frames=r.frames,
        steps=[*r.steps, *r.lasting_guards, *escape.results.nodes],
        builds=escape.builds,
        effects=escape.effects,
        can_fail_late=any(map(can_fail, [step for step in r.steps if step.late])),
        restores=restores,
        result=result,
        returns=exit is None,
        is_whole=is_whole,
        origin=origin,
        settings=torch_settings.read(any(spec.device.type == "cuda" for spec in specs), op_names),
        default_device=r.default_device,
        grad_enabled=r.entry_grad_mode,
        operations=r.operations,
        instructions=r.instructions if exit is None else exit.time,
        peak_bytes=r.memory.peak,
        released_bytes=r.memory.released_bytes,
    )
