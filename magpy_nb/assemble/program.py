"""Lays steps out as a native program. A step that another needs is placed just before it."""

from __future__ import annotations

import enum
import itertools
from array import array
from collections.abc import Iterable
from typing import Any

from magpy_nb import _C
from magpy_nb.ir.steps import Kind, Step


class _Action(enum.IntEnum):
    """The native side knows these by number."""

    CALL = 0
    CHECK = 1
    UNDO = 2


_TENSOR, _GUARD, _CHECK, _CALL = Kind.TENSOR, Kind.GUARD, _Action.CHECK, _Action.CALL


class ProgramWriter:
    def __init__(self, frames: Step) -> None:
        self.steps: list[Step] = []
        # Stands for the function that a replay is given to run the graph with.
        self.graph_function = Step(Kind.FRAMES, None, ())
        self._actions: list[_Action] = []
        self._places: dict[Step, int] = {frames: -2, self.graph_function: -1}

    def add(self, root: Step, action: _Action | None = None) -> Step:
        places, pending = self._places, [root]
        while pending:
            step = pending.pop()
            if step in places:
                continue
            for operand in (step.function, *step.args):
                if isinstance(operand, Step) and operand not in places:
                    pending += step, *self._missing(step)[::-1]
                    break
            else:
                kind = step.kind
                assert kind is not _TENSOR, "a result is used before the graph"
                default = _CHECK if kind is _GUARD else _CALL
                places[step] = len(self.steps)
                self.steps.append(step)
                self._actions.append(default if action is None or step is not root else action)
        return root

    def call(self, function: Any, *args: Any) -> Step:
        return self.add(Step(Kind.HOST, function, args))

    def check(self, function: Any, *args: Any, note: Any = None) -> None:
        self.add(Step(Kind.GUARD, function, args, note))

    def on_failure(self, function: Any, *args: Any) -> None:
        """Called if a later step fails. The last that was added is called first."""
        self.add(Step(Kind.EFFECT, function, args), _Action.UNDO)

    def prepare(self, step: Step, late: bool) -> None:
        """Add what the step needs: all of it, or only what need not wait for the graph."""
        pending, seen = self._missing(step), set()
        while pending:
            needed = pending.pop()
            if late or not (needed.late or needed.kind is Kind.BUILD):
                self.add(needed)
            elif needed.kind is Kind.HOST and needed not in seen:
                seen.add(needed)
                pending += self._missing(needed)

    def alias(self, step: Step, placed: Step) -> None:
        self._places[step] = self._places[placed]

    def finish(
        self, guards_end: int, commit: int, result: Any, without: Iterable[Step] = ()
    ) -> _C.Program:
        """The steps in `without` keep their places, and do nothing."""
        skipped = set(without)
        rows = [
            (_C.make_tuple,) if step in skipped else (step.function, *step.args)
            for step in self.steps
        ]
        operands = [result, *itertools.chain.from_iterable(rows)]
        constants = dict(zip(map(id, operands), operands, strict=True))
        for step in self._places:
            constants.pop(id(step), None)
        assert not any(isinstance(value, Step) for value in constants.values())
        first = len(constants) + 2
        registers = dict(zip(constants, itertools.count()))
        registers |= {id(step): first + place for step, place in self._places.items()}
        register = registers.__getitem__
        words: list[int] = []
        for action, row in zip(self._actions, rows, strict=True):
            words += action, len(row) - 1
            words += map(register, map(id, row))
        encoded = array("i", words).tobytes()
        return _C.Program(
            tuple(constants.values()), encoded, guards_end, commit, register(id(result))
        )

    def _missing(self, step: Step) -> list[Step]:
        places = self._places
        return [
            arg
            for arg in (step.function, *step.args)
            if isinstance(arg, Step) and arg not in places
        ]
