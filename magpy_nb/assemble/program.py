"""Lays steps out as a native program. A step that another needs is placed just before it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from magpy_nb import _C
from magpy_nb.ir.steps import Kind, Step, TensorStep

# What a program does with a step. The native side knows these by number.
_CALL, _CHECK, _UNDO = range(3)
_IDLE = Step(Kind.HOST, _C.make_tuple, ())


class ProgramWriter:
    def __init__(self, frames: Step) -> None:
        self.steps: list[Step] = []
        # Stands for the function that a replay is given to run the graph with.
        self.graph_function = Step(Kind.FRAMES, None, ())
        self._undoing: list[Step] = []
        self._places: dict[Step, int] = {frames: -2, self.graph_function: -1}

    def add(self, step: Step) -> Step:
        self.add_all((step,))
        return step

    def add_all(self, steps: Iterable[Step]) -> None:
        _C.place_steps(steps, self._places, self.steps)

    def call(self, function: Any, *args: Any) -> Step:
        return self.add(Step(Kind.HOST, function, args))

    def check(self, function: Any, *args: Any, note: Any = None) -> None:
        self.add(Step(Kind.GUARD, function, args, note))

    def on_failure(self, function: Any, *args: Any) -> None:
        """Called if a later step fails. The last that was added is called first."""
        self._undoing.append(self.add(Step(Kind.EFFECT, function, args)))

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
        steps, guard = self.steps[:], Kind.GUARD
        assert TensorStep not in map(type, steps), "a result is used before the graph"
        actions = bytearray([_CHECK if step.kind is guard else _CALL for step in steps])
        for step in self._undoing:
            actions[self._places[step]] = _UNDO
        for step in without:
            steps[self._places[step]] = _IDLE
        constants, words, register = _C.encode_steps(steps, bytes(actions), self._places, result)
        return _C.Program(constants, words, guards_end, commit, register)

    def _missing(self, step: Step) -> list[Step]:
        places = self._places
        return [
            arg
            for arg in (step.function, *step.args)
            if isinstance(arg, Step) and arg not in places
        ]
