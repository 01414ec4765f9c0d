"""Turns a schedule's calls into steps, for buffers that are tensors in registers."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from magpy_nb import _C, torch_compat
from magpy_nb.backends.eager.steps import Register, StepWriter
from magpy_nb.ir.schedule import Call, Factor, Number, Schedule, View

_BASE = torch_compat.TensorBase


class Operands:
    """`fixed_view` gives a tensor for a view whose address is constant, and otherwise None."""

    def __init__(
        self, steps: StepWriter, schedule: Schedule, fixed_view: Callable[[View], Tensor | None]
    ) -> None:
        self.registers = dict(enumerate(steps.inputs))
        self._steps, self._buffers, self._fixed_view = steps, schedule.buffers, fixed_view
        self._views: dict[View, Register] = {}
        self._vectors: dict[int, Register] = {}
        self._numbers: dict[Number, Register] = {}

    def call(self, call: Call, out: View | None = None) -> None:
        """Its results go to registers, or its one result to `out`."""
        args = map(self.operand, call.args)
        kwargs = {name: self.operand(value) for name, value in call.kwargs.items()}
        if out is not None:
            assert call.with_out is not None
            self._steps.call(call.with_out, *args, **kwargs, out=self.tensor(out))
            return
        made = self._steps.call(call.function, *args, **kwargs)
        for buffer, path in call.results:
            self.registers[buffer] = made
            for position in path:
                part = self._steps.call(operator.getitem, self.registers[buffer], position)
                self.registers[buffer] = part

    def finish(self, outputs: Sequence[Register | Tensor], writes: Sequence[int]) -> None:
        """`writes` has how far eager moves the version counter of each input, then each output."""
        steps = self._steps
        counted = zip((*steps.inputs, *outputs), writes, strict=True)
        if written := [tensor for tensor, count in counted for _ in range(count)]:
            steps.call(torch_compat.bump_versions, steps.call(_C.make_list, *written))
        steps.call(_C.make_tuple, *outputs)

    def tensor(self, view: View) -> Register | Tensor:
        if (fixed := self._fixed_view(view)) is not None:
            return fixed
        whole = self.registers[view.buffer]
        if view == self._buffers[view.buffer].whole:
            return whole
        if view not in self._views:
            arguments: list[Any] = [whole, view.shape, view.stride]
            if view.offset:
                start = self._steps.call(_BASE.storage_offset, whole)
                arguments.append(self._steps.call(operator.add, start, view.offset))
            self._views[view] = self._steps.call(_BASE.as_strided, *arguments)
        return self._views[view]

    def operand(self, value: Any) -> Any:
        kind = type(value)
        if kind is View:
            return self.tensor(value)
        if kind is Number:
            return self._number(value)
        if kind is Factor:
            return self._steps.call(_BASE.item, self.tensor(value.view))
        if kind is not list and kind is not tuple:
            return value
        items = [self.operand(item) for item in value]
        is_constant = not any(type(item) is Register for item in items)
        return kind(items) if is_constant else self._steps.call(_C.make_list, *items)

    def numbers_in(self, vector: int) -> Register:
        if vector not in self._vectors:
            self._vectors[vector] = self._steps.call(_BASE.tolist, self.registers[vector])
        return self._vectors[vector]

    def _number(self, number: Number) -> Register:
        if number not in self._numbers:
            vector = self.numbers_in(number.vector)
            self._numbers[number] = self._steps.call(_C.item_at, vector, number.position)
        return self._numbers[number]
