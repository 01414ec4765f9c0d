"""How many turns an unrolled loop has to go. That is a hint for capture, and is not guarded."""

from __future__ import annotations

import operator

from magpy_nb.capture.code.bytecode.dialect import ITERATOR_SLOTS
from magpy_nb.capture.state.frames import Frame, OpenLoop

_SIZED_ITERATORS = tuple(type(it) for it in (iter(range(0)), iter([]), iter(()), reversed([])))


def items_left(frame: Frame, unrolled: OpenLoop) -> int | None:
    """In the real iterator of a `for` loop, if that can tell."""
    loop = unrolled.loop
    if loop.header == loop.body:
        return None
    iterator = frame.read_stack(frame.instructions[loop.header].depth - ITERATOR_SLOTS)
    if type(iterator) is enumerate:
        iterator = iterator.__reduce__()[1][0]
    return operator.length_hint(iterator) if type(iterator) in _SIZED_ITERATORS else None


def may_repeat(frame: Frame, unrolled: OpenLoop) -> bool:
    """A loop of one turn, as over a step's only micro-batch, gains nothing by being rolled."""
    return unrolled.turns > 0 or items_left(frame, unrolled) != 0
