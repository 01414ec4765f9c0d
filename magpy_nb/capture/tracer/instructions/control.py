"""Instructions that call, return, branch, loop and raise."""

from __future__ import annotations

import types

from magpy_nb import _C
from magpy_nb.capture.code.bytecode.dialect import ITERATOR_SLOTS, callee_slots, iterator_slots
from magpy_nb.capture.code.bytecode.listing import Instruction
from magpy_nb.capture.models.python import objects
from magpy_nb.capture.models.torch import library
from magpy_nb.capture.objects import attributes, calls, iteration, operators
from magpy_nb.capture.state.cuts import Cut, Raised, Transient, unmodelled
from magpy_nb.capture.state.frames import Frame
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import FALSE, NONE, NULL, TRUE, Run, Shadow, Unread
from magpy_nb.capture.tracer.instructions.table import handles
from magpy_nb.capture.tracer.instructions.variables import is_null, load_const
from magpy_nb.capture.values import classes
from magpy_nb.capture.values.identity import identical
from magpy_nb.capture.values.iterators import Generator, Iterator
from magpy_nb.capture.values.stores import items_of
from magpy_nb.ir.reasons import Reason

# Calls.


def _callee(r: Recorder, slots: list[Shadow]) -> list[Shadow]:
    """A callable alone, or a method and its owner."""
    return [slot for slot in slots if slot is not NULL and not is_null(r, slot)]


@handles("CALL")
def _call(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    count, names = instruction.arg
    kwargs = dict(zip(names, frame.pop(len(names)), strict=True)) if names else calls.NO_KEYWORDS
    first, second, *args = frame.pop(count - len(names) + 2)
    callee = second if first is NULL else first
    if (first is not NULL and second is not NULL) or callee.real is _C.MISSING:
        callee, *args = _callee(r, [first, second]) + args
    frame.stack.append((yield from calls.call(r, callee, args, kwargs, True)))


@handles("CALL_FUNCTION_EX")
def _call_unpacking(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    keywords = frame.stack.pop() if instruction.arg else NULL
    kwargs = {} if is_null(r, keywords) else library.keywords_of(r, keywords)
    packed = frame.stack.pop()
    (callee,) = _callee(r, frame.pop(2))
    args = yield from iteration.unpack(r, packed, True)
    frame.stack.append((yield from calls.call(r, callee, args, kwargs, True)))


@handles("RETURN_VALUE", "RETURN_CONST")
def _return(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    if instruction.name == "RETURN_CONST":
        load_const(r, frame, instruction)
    if frame.caller is not None:
        for local in frame.locals:
            if isinstance(local, Unread):
                r.drop(local.real, local.step)
    frame.outcome, frame.has_returned = frame.stack.pop(), True


@handles("YIELD_VALUE")
def _yield(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    if r.handled is not None:
        raise unmodelled("a yield while an exception is being handled")
    frame.outcome = frame.stack.pop()


@handles("BEFORE_WITH")
def _before_with(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    manager = frame.stack.pop()
    leave = classes.special(r, manager, "__exit__")
    if leave is None:
        raise Cut(Reason.RAISES, "with")
    bound = yield from attributes.bind(r, leave, manager, r.class_of(manager), "__exit__")
    frame.stack += callee_slots(bound or NONE, NULL) if instruction.arg else [bound or NONE]
    frame.stack.append((yield from calls.call_special(r, manager, "__enter__")))


# Branches and loops.


@handles("JUMP")
def _jump(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    frame.next = instruction.target


@handles("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE")
def _branch(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    value = frame.stack.pop()
    is_true = value is TRUE or (value is not FALSE and (yield from operators.truth(r, value)))
    if is_true == (instruction.name == "POP_JUMP_IF_TRUE"):
        frame.next = instruction.target


@handles("POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE")
def _branch_on_none(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    if identical(r, frame.stack.pop(), NONE) != instruction.name.endswith("NOT_NONE"):
        frame.next = instruction.target


@handles("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP")
def _short_circuit(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    if (yield from operators.truth(r, frame.stack[-1])) == ("TRUE" in instruction.name):
        frame.next = instruction.target
    else:
        frame.stack.pop()


@handles("GET_ITER", "GET_YIELD_FROM_ITER")
def _get_iter(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    frame.stack += iterator_slots((yield from iteration.iterate(r, frame.stack.pop())), NULL)


@handles("POP_ITER")
def _pop_iter(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    frame.pop(ITERATOR_SLOTS)


@handles("FOR_ITER")
def _for_iter(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    item = yield from iteration.advance(r, frame.stack[-ITERATOR_SLOTS])
    if item is None:
        frame.pop(ITERATOR_SLOTS)
        frame.next = instruction.target
    else:
        frame.stack.append(item)


@handles("SEND")
def _send(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    value, receiver = frame.stack.pop(), frame.stack[-ITERATOR_SLOTS]
    if isinstance(receiver, Generator):
        item = yield from receiver.send(r, value)
        result = receiver.returned or NONE
    elif isinstance(receiver, Iterator) and identical(r, value, NONE):
        item, result = (yield from receiver.advance(r)), NONE
    else:
        raise unmodelled("this `yield from`")
    if item is None:
        frame.next = instruction.target
        if not instruction.arg:
            frame.stack.pop()
    frame.stack.append(item or result)


@handles("END_SEND")
def _end_send(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    del frame.stack[-1 - ITERATOR_SLOTS : -1]


# Exceptions. Only those that the trace has seen raised are followed.


def _exception(value: Shadow | None) -> Transient:
    if not isinstance(value, Transient) or not issubclass(value.base, BaseException):
        raise unmodelled("an exception from outside")
    return value


@handles("RAISE_VARARGS")
def _raise(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    operands = frame.pop(instruction.arg)
    exception = operands[0] if operands else r.handled
    if len(operands) == 2 and not identical(r, operands[1], NONE):
        _exception(operands[1])
    if exception is not None and classes.is_class(r, exception):
        exception = yield from calls.call(r, exception, [])
    raise Raised(_exception(exception))


@handles("RERAISE")
def _reraise(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    raise Raised(_exception(frame.stack.pop()))


@handles("PUSH_EXC_INFO")
def _push_exc_info(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    exception = _exception(frame.stack.pop())
    outer = Transient(types.TracebackType, exception.birth)
    outer.fields["<handled>"] = r.handled
    r.assign(r, "handled", exception)
    frame.stack += [outer, exception]


@handles("WITH_EXCEPT_START")
def _exit_with_an_error(r: Recorder, frame: Frame, instruction: Instruction) -> Run[None]:
    exception = _exception(frame.stack[-1])
    # Beneath it lie the exception that was being handled, and the place where this one arose.
    leave = _callee(r, frame.stack[-5 if instruction.arg else -4 : -3])
    details = [r.class_of(exception), exception, Transient(types.TracebackType, exception.birth)]
    frame.stack.append((yield from calls.call(r, leave[0], leave[1:] + details)))


@handles("POP_EXCEPT")
def _pop_except(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    outer = frame.stack.pop()
    if not isinstance(outer, Transient):
        raise unmodelled("an exception from outside")
    r.assign(r, "handled", outer.fields["<handled>"])


@handles("CHECK_EXC_MATCH")
def _check_match(r: Recorder, frame: Frame, instruction: Instruction) -> None:
    wanted = frame.stack.pop()
    candidates = items_of(r, wanted).all(r) if r.kind(wanted) is tuple else [wanted]
    if not all(classes.is_class(r, candidate) for candidate in candidates):
        raise Cut(Reason.RAISES, "except")
    cls = r.class_of(_exception(frame.stack[-1]))
    frame.stack.append(objects.boolean(any(classes.is_subclass(r, cls, c) for c in candidates)))
