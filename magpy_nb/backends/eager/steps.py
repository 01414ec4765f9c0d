"""Writes calls as the words that `_C/schedule.c` runs."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from typing import Any

from magpy_nb import _C

_NO_REGISTER = -1


class Register:
    """An input, or the result of a step. Any other operand is a constant."""

    __slots__ = ("is_input", "number")

    def __init__(self, number: int, is_input: bool = False) -> None:
        self.number, self.is_input = number, is_input


class StepWriter:
    """Each result is freed after its last use."""

    def __init__(self, inputs: int) -> None:
        self.inputs = [Register(number, is_input=True) for number in range(inputs)]
        # The operands of each, with the callable first, and the names of its keywords.
        self._steps: list[tuple[list[Any], tuple[str, ...]]] = []
        self._held: list[tuple[Register, int]] = []
        self._kept: list[object] = []

    def __len__(self) -> int:
        return len(self._steps)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Register:
        self._steps.append(([function, *args, *kwargs.values()], tuple(kwargs)))
        return Register(len(self._steps) - 1)

    def hold(self, registers: Iterable[Register]) -> None:
        """Keep them through the latest step, which uses their memory by its address."""
        self._held += [(register, len(self._steps) - 1) for register in registers]

    def keep(self, *objects: object) -> None:
        """For as long as the program lives, since its steps use their memory."""
        self._kept += objects

    def finish(self, first_write: int, first_undo: int, polled: int) -> _C.Schedule:
        """The result is that of the step before `first_undo`.

        An interrupt may end the run before each of the first `polled` steps.
        """
        constants: dict[int, Any] = {id(self._kept): self._kept}
        last_use = list(range(len(self._steps)))
        for at, (operands, keywords) in enumerate(self._steps):
            for operand in (*operands, keywords):
                if type(operand) is not Register:
                    constants[id(operand)] = operand
                elif not operand.is_input:
                    last_use[operand.number] = at
        for register, at in self._held:
            if not register.is_input:
                last_use[register.number] = max(last_use[register.number], at)
        places = {key: place for place, key in enumerate(constants)}
        first_result = len(places) + len(self.inputs)
        frees: list[list[int]] = [[] for _ in self._steps]
        for number, at in enumerate(last_use):
            if number != first_undo - 1:
                frees[at].append(first_result + number)

        def place(operand: Any) -> int:
            if type(operand) is not Register:
                return places[id(operand)]
            return operand.number + (len(places) if operand.is_input else first_result)

        words, starts = array("i"), []
        for at, (operands, keywords) in enumerate(self._steps):
            starts.append(len(words))
            named = place(keywords) if keywords else _NO_REGISTER
            words.extend((first_result + at, named, len(operands), len(frees[at])))
            words.extend([*map(place, operands), *frees[at]])
        starts.append(len(words))
        counts = len(self.inputs), len(self)
        sections = starts[first_write], starts[first_undo], starts[polled]
        return _C.Schedule(tuple(constants.values()), *counts, words.tobytes(), *sections)
