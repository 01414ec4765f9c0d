"""A schedule as a native function.

A buffer in the arena has a constant address, so its views are made here, once. Inputs, outputs and
the results of ops that can't be given their memory are tensors in registers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from magpy_nb import _C, torch_compat
from magpy_nb.backends.eager.arithmetic import Arithmetic, as_loop
from magpy_nb.backends.eager.convolutions import Convolution, as_convolution
from magpy_nb.backends.eager.operands import Operands
from magpy_nb.backends.eager.planning import Planner, arena, last_uses, live_calls
from magpy_nb.backends.eager.pooling import Pooling, as_pooling
from magpy_nb.backends.eager.products import ZERO_ADDRESS, as_product
from magpy_nb.backends.eager.steps import Register, StepWriter
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.schedule import Call, Schedule, View

# Gives None, and does nothing, while another thread has the arena.
Linked = Callable[..., tuple[Tensor, ...] | None]

_BASE = torch_compat.TensorBase


def link(graph: Graph, schedule: Schedule, writes: Sequence[int]) -> Linked:
    """If it raises, no input has changed. `writes` are as `Operands.finish` takes them."""
    return below_autograd(_Linker(graph, schedule).link(writes))


def below_autograd(program: _C.Schedule) -> Linked:
    native, switch = program.run, torch_compat.below_autograd

    def run(*inputs: Tensor) -> tuple[Tensor, ...] | None:
        with switch():
            outputs: tuple[Tensor, ...] | None = native(*inputs)
        return outputs

    return run


class _Linker:
    def __init__(self, graph: Graph, schedule: Schedule) -> None:
        self._graph, self._schedule, self._buffers = graph, schedule, schedule.buffers
        self._steps, self._planner = StepWriter(len(graph.inputs)), Planner()
        self._outputs = {view.buffer for view in schedule.outputs}
        # Each buffer is in one of these: at a byte of the arena, or in a register.
        self._starts: dict[int, int] = {}
        self._operands = Operands(self._steps, schedule, self._arena_view)
        self._registers = self._operands.registers
        self._addresses: dict[int, Register] = {}
        self._arena_views: dict[tuple[Any, ...], Tensor] = {}

    def link(self, writes: Sequence[int]) -> _C.Schedule:
        steps, calls = self._steps, live_calls(self._schedule)
        backups = [self._back_up(index) for index in self._graph.mutated]
        first_write = len(steps)
        for call, ended in zip(calls, last_uses(calls, self._outputs), strict=True):
            self._add(call)
            for buffer in ended:
                if buffer in self._starts:
                    self._planner.give_back(self._starts[buffer], self._buffers[buffer].size)
        self._operands.finish(list(map(self._operands.tensor, self._schedule.outputs)), writes)
        first_undo = len(steps)
        for copy, address, size in backups:
            steps.call(_C.copy_memory, address, copy, size)
        return steps.finish(first_write, first_undo, polled=first_undo - 1)

    def _back_up(self, index: int) -> tuple[int, Register | int, int]:
        size = self._buffers[index].whole.extent
        start = self._planner.take(size)
        assert start is not None, "what a graph may write to is less than the arena"
        backup = arena().data_ptr() + start, self._address(index), size
        self._steps.call(_C.copy_memory, *backup)
        return backup

    def _add(self, call: Call) -> None:
        result = self._buffers[call.results[0][0]].whole if len(call.results) == 1 else None
        if (arithmetic := as_loop(call, result)) is not None:
            self._add_loop(arithmetic, is_new=result is not None)
            return
        if (pooling := as_pooling(call, self._buffers)) is not None:
            self._add_pooling(pooling)
            return
        if result is not None and (product := as_product(call, result)) is not None:
            self._add_product(product, result, call.args)
            return
        if result is not None and (convolution := as_convolution(call, result)) is not None:
            self._add_convolution(convolution, result)
            return
        is_placed = call.with_out is not None and result is not None and self._place(result.buffer)
        self._operands.call(call, result if is_placed else None)

    def _add_loop(self, arithmetic: Arithmetic, is_new: bool) -> None:
        loop, target, sources = arithmetic
        if is_new:
            self._allocate(target)
        given = target, *sources
        operand = self._operands.operand
        operands = [self._address(x.buffer) if type(x) is View else operand(x) for x in given]
        self._steps.call(loop, *operands)
        self._hold(given)

    def _add_pooling(self, pooling: Pooling) -> None:
        geometry, source, values, indices = pooling
        self._allocate(values)
        self._allocate(indices)
        offset = source.offset * source.dtype.itemsize
        first = self._steps.call(operator.add, self._address(source.buffer), offset)
        targets = self._address(values.buffer), self._address(indices.buffer)
        self._steps.call(_C.max_pool, *geometry, first, *targets)
        self._hold((source, values, indices))

    def _add_product(
        self, product: _C.Product, result: View, operands: Sequence[View], *last: Register
    ) -> None:
        """`last` is the address of a right operand that lies in no buffer."""
        self._allocate(result)
        addresses = ZERO_ADDRESS, *(self._address(view.buffer) for view in operands), *last
        self._steps.call(product, self._address(result.buffer), *addresses[-3:])
        self._hold((result, *operands))

    def _add_convolution(self, convolution: Convolution, result: View) -> None:
        image, to_columns, product, parameters = convolution
        columns = self._steps.call(to_columns, self._operands.tensor(image))
        self._add_product(product, result, parameters, self._steps.call(_BASE.data_ptr, columns))
        self._steps.hold([columns])

    def _allocate(self, view: View) -> None:
        if not self._place(view.buffer):
            made = self._steps.call(torch.empty_strided, view.shape, view.stride, dtype=view.dtype)
            self._registers[view.buffer] = made

    def _hold(self, operands: Sequence[Any]) -> None:
        buffers = (view.buffer for view in operands if type(view) is View)
        self._steps.hold(self._registers[one] for one in buffers if one in self._registers)

    def _place(self, buffer: int) -> bool:
        """In the arena, unless it leaves the graph or there is no room."""
        start = None if buffer in self._outputs else self._planner.take(self._buffers[buffer].size)
        if start is not None:
            self._starts[buffer] = start
        return start is not None

    def _address(self, buffer: int) -> Register | int:
        if buffer in self._starts:
            return arena().data_ptr() + self._starts[buffer]
        if buffer not in self._addresses:
            self._addresses[buffer] = self._steps.call(_BASE.data_ptr, self._registers[buffer])
        return self._addresses[buffer]

    def _arena_view(self, view: View) -> Tensor | None:
        """On a storage of its buffer's size, so that an op which resizes it raises."""
        if view.buffer not in self._starts:
            return None
        start, size = self._starts[view.buffer], self._buffers[view.buffer].size
        key = start, size, *view[1:]
        if key not in self._arena_views:
            storage, tensor = arena()[start : start + size], torch.empty(0, dtype=view.dtype)
            self._arena_views[key] = tensor.set_(storage, view.offset, view.shape, view.stride)
        return self._arena_views[key]
