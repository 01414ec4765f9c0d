"""A schedule on a GPU as a native function: copies in, CUDA graphs and plain calls, copies out.

An input whose address is steady is used where it lies. The others are copied in. Each result is
copied out, so no later launch overwrites it.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magpy_nb import _C, torch_compat
from magpy_nb.backends.cuda import stages as staging
from magpy_nb.backends.cuda.memory import Places
from magpy_nb.backends.cuda.pool import pool_of
from magpy_nb.backends.declined import DeclinedError, is_out_of_memory
from magpy_nb.backends.eager.linking import Linked, below_autograd
from magpy_nb.backends.eager.operands import Operands
from magpy_nb.backends.eager.planning import last_uses
from magpy_nb.backends.eager.steps import Register, StepWriter
from magpy_nb.backends.outputs import overwrite
from magpy_nb.ir import torch_settings
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.memory import allowance, megabytes
from magpy_nb.ir.schedule import Call, Schedule, View

_BASE = torch_compat.TensorBase


class Launch(NamedTuple):
    function: Linked
    # Of the memory that it keeps outside the pool.
    owned_bytes: int


class _Copy(NamedTuple):
    target: Register | Tensor
    source: Register | Tensor
    layout: View


class _RefusedError(Exception):
    """Holds an op that raised within a capture, as one does that waits for the device."""


def link(
    graph: Graph,
    schedule: Schedule,
    inputs: Sequence[Tensor],
    moving: Collection[int],
    writes: Sequence[int],
    is_bounded: bool,
) -> Launch:
    """It is for these inputs' addresses, but for the `moving` ones. If it raises, none has changed.

    `is_bounded` holds it to the promise about memory.
    """
    refused: set[Any] = set()
    # The generator would keep inference tensors for its counters, which later runs can't write.
    with torch.inference_mode(False), torch.no_grad(), torch_compat.autocast_disabled():
        while True:
            try:
                linker = _Linker(graph, schedule, staging.stages_of(schedule, refused))
                program = linker.link(inputs, moving, writes, is_bounded)
                break
            except _RefusedError as error:
                refused.add(error.args[0])
    function = below_autograd(program)
    if torch_settings.has_autocast(graph.settings):
        function = functools.partial(_without_autocast, function)
    return Launch(function, linker.owned_bytes)


def _without_autocast(function: Linked, *inputs: Tensor) -> tuple[Tensor, ...] | None:
    """The casts are among the schedule's calls."""
    with torch_compat.autocast_disabled():
        return function(*inputs)


class _Linker:
    def __init__(self, graph: Graph, schedule: Schedule, stages: list[staging.Stage]) -> None:
        assert graph.gpu is not None
        self._graph, self._schedule, self._buffers = graph, schedule, schedule.buffers
        self._stages, self._calls = stages, list(staging.calls_in(stages))
        self._steps, self._places = StepWriter(len(graph.inputs)), Places(schedule)
        self._operands = Operands(self._steps, schedule, self._places.view)
        self._pool = pool_of(graph.gpu)
        views = [view for call in self._calls for view in call.operands]
        # These need a constant address. A register can't be viewed as another type.
        self._placed = {one for call in staging.recorded_in(stages) for one in call.buffers()}
        self._placed |= {v.buffer for v in views if v.dtype != self._buffers[v.buffer].whole.dtype}
        self._spanning = {v.buffer for v in views if not v.lies_in(self._buffers[v.buffer].whole)}

    @property
    def owned_bytes(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in self._places.owned)

    def link(
        self,
        inputs: Sequence[Tensor],
        moving: Collection[int],
        writes: Sequence[int],
        is_bounded: bool,
    ) -> _C.Schedule:
        steps, places, schedule = self._steps, self._places, self._schedule
        self._check_gain()
        early = staging.written_too_early(self._stages, schedule)
        at_risk = [at for at in self._graph.mutated if at in early and at not in moving]
        need = self._check_memory((*moving, *at_risk), is_bounded)
        copies_in = self._place_inputs(inputs, moving)

        # What can fail before any write comes first.
        self._check_numbers()
        made = {view: self._new_result(view) for view in schedule.outputs if self._is_copied(view)}
        backups = [self._backup(at) for at in at_risk]
        self._copy([*copies_in, *backups])
        first_write = len(steps)
        with self._pool.measured(need), torch_compat.below_autograd():
            try:
                self._add_stages()
            finally:
                places.free_all()
        self._copy_out(made, copies_in)
        outputs = [made.get(view) or self._operands.tensor(view) for view in schedule.outputs]
        self._operands.finish(outputs, writes)
        first_undo = len(steps)
        self._copy(list(map(_reversed, backups)))
        literals = [call.args for call in self._calls]
        steps.keep(places.owned, schedule.constants, literals)
        return steps.finish(first_write, first_undo, polled=0)

    def _copy_out(self, results: dict[View, Register], copies_in: Sequence[_Copy]) -> None:
        """A copy of many tensors moves their version counters, even below autograd."""
        self._copy([_Copy(one, self._operands.tensor(view), view) for view, one in results.items()])
        if len(results) > 1 and not dict(self._graph.settings).get("inference mode"):
            tensors = self._steps.call(_C.make_tuple, *results.values())
            self._steps.call(torch_compat.set_version_counters, tensors, (0,) * len(results))
        for copy in copies_in:
            if copy.layout.buffer in self._graph.mutated:
                self._copy([_reversed(copy)])

    def _check_gain(self) -> None:
        """A plain call's result has to be copied for the CUDA graph that reads it."""
        plain = [stage for stage in self._stages if isinstance(stage, Call)]
        copies = sum(buffer in self._placed for call in plain for buffer, _ in call.results)
        copies += any(map(self._is_copied, self._schedule.outputs))
        if len(self._stages) + copies >= len(self._calls):
            raise DeclinedError("a CUDA graph would save no launch")

    def _check_memory(self, copied: Sequence[int], is_bounded: bool) -> int:
        """The pool is of no use to other code, so all of it counts as more than eager needs."""
        peak = staging.peak_bytes(self._stages, self._schedule, len(self._graph.inputs))
        results = sum(view.extent for view in self._schedule.outputs)
        frees_gradients = any("cleared" in node.kwargs for node in self._graph.nodes)
        need = peak + results * (1 + frees_gradients)
        need += sum(self._buffers[at].whole.extent for at in copied)
        limit, pool = 2 * allowance(peak), self._pool
        would_grow = peak > max(pool.largest_need, pool.size // 2)  # Its blocks may not fit.
        if is_bounded and pool.size > limit and would_grow:
            raise DeclinedError(f"CUDA graphs already keep {megabytes(pool.size)} of memory")
        if is_bounded and need > limit:
            raise DeclinedError(f"a CUDA graph would keep {megabytes(need)} of memory")
        return peak

    def _place_inputs(self, inputs: Sequence[Tensor], moving: Collection[int]) -> list[_Copy]:
        spanned = {torch_compat.storage_id(inputs[at]) for at in self._spanning if at < len(inputs)}
        if any(torch_compat.storage_id(inputs[at]) in spanned for at in moving):
            raise DeclinedError("an op views several inputs as one, and their addresses change")
        for at, tensor in enumerate(inputs):
            if tensor.is_cuda and at not in moving:
                self._places.put(at, tensor)
        for at, tensor in self._schedule.constants.items():
            self._places.put(at, tensor)
        return [
            _Copy(self._places.make_home(at), self._steps.inputs[at], self._buffers[at].whole)
            for at in moving
        ]

    def _check_numbers(self) -> None:
        """After this no update can fail, so what is written before one needs no backup."""
        updates = [c for c in self._calls if c.needs_host and staging.is_update(c, self._schedule)]
        if updates:
            limit = min(torch.finfo(view.dtype).max for call in updates for view in call.operands)
            for vector in self._graph.numbers:
                self._steps.call(_require_within, self._operands.numbers_in(vector), limit)

    def _is_copied(self, output: View) -> bool:
        """If not, a plain call makes it anew at each launch."""
        plain = (stage for stage in self._stages if isinstance(stage, Call))
        is_made = any(buffer == output.buffer for call in plain for buffer, _ in call.results)
        return output.buffer in self._placed or not is_made

    def _new_result(self, view: View) -> Register:
        device = self._buffers[view.buffer].device
        if device.type == "cuda" and device.index == torch.cuda.current_device():  # It is guarded.
            return self._steps.call(torch_compat.empty_on_gpu, view.shape, view.stride, view.dtype)
        like = torch.empty(0, dtype=view.dtype, device=device)
        return self._steps.call(_BASE.new_empty_strided, like, view.shape, view.stride)

    def _backup(self, index: int) -> _Copy:
        whole, backup = self._buffers[index].whole, self._places.empty(index)
        self._places.owned.append(backup)
        return _Copy(backup, self._operands.tensor(whole), whole)

    def _add_stages(self) -> None:
        outputs = [view.buffer for view in self._schedule.outputs]
        ends = iter(last_uses(self._calls, outputs))

        def record(run: list[Call]) -> None:
            for call in run:
                try:
                    self._places.launch(call)
                except RuntimeError as error:
                    if call.op is None or is_out_of_memory(error):
                        raise
                    raise _RefusedError(call.op) from error
                for buffer in next(ends):
                    self._places.free(buffer)

        for stage in self._stages:
            if isinstance(stage, list):
                self._steps.call(self._pool.record(functools.partial(record, stage)))
                continue
            self._add_plain(stage)
            for buffer in next(ends):
                self._places.free(buffer)

    def _add_plain(self, call: Call) -> None:
        places, operands = self._places, self._operands
        for view in call.operands:
            if view.buffer not in places and view.buffer not in operands.registers:
                places.make_home(view.buffer)
        placed = [self._buffers[one].whole for one, _ in call.results if one in self._placed]
        homes = [places.make_home(whole.buffer) for whole in placed]
        if homes and staging.is_upload(call, self._schedule):
            source, is_async = operands.operand(call.args[0]), call.kwargs.get("non_blocking")
            self._steps.call(_BASE.copy_, homes[0], source, bool(is_async))
        elif homes and call.with_out is not None:
            operands.call(call, placed[0])
        else:
            operands.call(call)
            made = [operands.registers[whole.buffer] for whole in placed]
            self._copy(list(map(_Copy, homes, made, placed)))

    def _copy(self, copies: Sequence[_Copy]) -> None:
        """Torch takes one launch for tensors of one type, and otherwise one for each."""
        steps, groups = self._steps, dict[torch.dtype, list[_Copy]]()
        for copy in copies:
            target, source, layout = copy
            is_whole = layout.extent == layout.size * layout.dtype.itemsize and all(layout.stride)
            if not is_whole:
                steps.call(overwrite, target, source)
            elif self._buffers[layout.buffer].device.type == "cpu":
                addresses = (steps.call(_BASE.data_ptr, one) for one in (target, source))
                steps.call(_C.copy_memory, *addresses, layout.extent)
            else:
                groups.setdefault(layout.dtype, []).append(copy)
        for group in groups.values():
            if len(group) == 1:
                steps.call(_BASE.copy_, group[0].target, group[0].source)
            else:
                targets, sources = ([copy[side] for copy in group] for side in (0, 1))
                steps.call(torch_compat.copy_each, *map(self._operands.operand, (targets, sources)))


def _reversed(copy: _Copy) -> _Copy:
    return _Copy(copy.source, copy.target, copy.layout)


def _require_within(numbers: list[float], limit: float) -> None:
    if not all(-limit <= number <= limit for number in numbers):
        raise OverflowError("a changing number is too large for its tensors")
