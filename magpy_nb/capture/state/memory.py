"""Keeps what a trace holds on to within its allowance.

Eager frees an object when its last reference goes. A capture and a replay hold whatever they have
read until the trace ends, and a replay also holds a copy of each tensor that it is going to print.
So once that is too much, the trace ends before its next op.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.garbage import Garbage, Objects
from magpy_nb.capture.state.reader import Reader
from magpy_nb.capture.state.shadows import Tensor, is_plain
from magpy_nb.ir import memory
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step, TensorStep

_ARRAY_TYPES = torch.Tensor, torch.nn.Parameter, np.ndarray
# A dropped object that lives on is looked at before each op, until so many others have followed.
MAX_SUSPECTS = 32

Place = tuple[Any, int]  # a routine, and an instruction's index


class _Drop(NamedTuple):
    step: Step
    reachable_bytes: int
    operations: int  # before it


class Memory:
    def __init__(self, r: Reader) -> None:
        self._r = r
        self._allocations = memory.Allocations()
        self._garbage = Garbage(self._count_own_references)
        self._suspects: Objects = {}
        self._drops: list[_Drop] = []
        # The `id` of each dropped object that may share what it holds with another.
        self._containers: dict[Step, int] = {}
        self._snapshots: Counter[int] = Counter()
        self._snapshots_seen = 0
        # The most that the run's own tensors have taken, and that less what it had freed by then.
        self._most_allocated = self.peak = 0
        # Whether some result has a history that no backward pass has been through yet.
        self._has_history = False
        # Of the copies that effects will show: all, and those whose sizes may change.
        self._copied_bytes = self._varying_copied_bytes = 0
        self._replaced_bytes = 0  # of the old `.data` of inputs
        # Old gradients that were dropped after the first op, which compiled code frees itself.
        self._cleared: Objects = {}
        self._cleared_bytes = self._live_when_cleared = self.released_bytes = 0
        # Where the trace could end well: after the latest drop, and after those gradients'.
        self.needs_exit = False
        self._exit: Place | None = None
        self._exit_for_gradients: Place | None = None

    @property
    def allowance(self) -> float:
        return math.inf if self._r.feedback.wants_one_graph else memory.allowance(self.peak)

    def note_result(self, tensor: torch.Tensor) -> None:
        self._allocations.add(tensor)
        self._has_history |= tensor.requires_grad
        live = self._allocations.live
        freed = self._garbage.bytes + self._replaced_bytes + self._cleared_bytes
        self._most_allocated = max(self._most_allocated, live)
        self.peak = max(self.peak, live - freed - self.released_bytes)

    def suspect(self, real: Any) -> None:
        """The trace may be, or soon become, the only owner of this outside object."""
        if not is_plain(real):
            self._suspects[id(real)] = real

    def note_drop(self, real: Any, step: Step | None, has_known_size: bool = False) -> None:
        self.suspect(real)
        self.needs_exit |= not is_plain(real)
        if step is not None and not step.late and not has_known_size:
            size = _C.reachable_bytes(_ARRAY_TYPES, real)
            self._r.push(self._drops, _Drop(step, size, self._r.operations))
            if not is_plain(real) and type(real) not in _ARRAY_TYPES:
                self._note_container(real, step)

    def _note_container(self, real: Any, step: Step) -> None:
        """Two objects may be the last owners of a third, as two closures are of a cell."""
        if self._containers:
            keys = {*self._containers.values(), id(real)}
            if not _C.dies_quietly(*(one for one in self.dropped_objects() if id(one) in keys)):
                raise Cut(Reason.FINALIZER)
        self._r.put(self._containers, step, id(real))

    def dropped_objects(self) -> list[Any]:
        """Those that this keeps alive."""
        return [*self._suspects.values(), *self._cleared.values(), *self._garbage.objects()]

    def note_new_data(self, tensor: torch.Tensor) -> None:
        """For an input whose `.data` is about to be replaced, which a replay does at its end."""
        if torch_compat.tensors_sharing(tensor) == 1:
            self._replaced_bytes += tensor.untyped_storage().nbytes()
            self.needs_exit = True

    def note_cleared(self, gradient: torch.Tensor) -> None:
        """For an old gradient that has just been dropped, after an op and unread."""
        if not self._cleared_bytes:
            self._live_when_cleared = self._allocations.live
        self._cleared[id(gradient)] = self._suspects.pop(id(gradient))
        self._cleared_bytes += gradient.nbytes
        self._exit_for_gradients = None

    def note_backward(self, released_bytes: int) -> None:
        """Before the pass, compiled code frees so many bytes of old gradients."""
        self._has_history = False
        self._cleared_bytes = max(self._cleared_bytes - released_bytes, 0)
        self._r.assign(self, "released_bytes", self.released_bytes + released_bytes)

    def note_exit(self, place: Place) -> None:
        """For the first instruction after a drop that is in no loop, and in no library's method."""
        if place in self._r.feedback.memory_exits:
            raise Cut(Reason.MEMORY)
        self.needs_exit, self._exit = False, place
        self._exit_for_gradients = self._exit_for_gradients or place

    def may_copy(self, tensor: Tensor) -> bool:
        """Whether there is room for a copy that lasts until the effects. If so, it is counted."""
        size = tensor.tensor.nbytes
        if self._held_bytes + size > self.allowance:
            return False
        self._copied_bytes += size
        self._varying_copied_bytes += size if tensor.node.varies else 0
        return True

    def before_operation(self) -> None:
        self._allocations.forget_freed()
        if self._suspects:
            self._collect()
        if self._cleared:
            self._let_go_of_cleared()
        # To end inside a history leaves its backward pass to eager, so that gets all there is.
        if self._held_bytes > self.allowance * (2 if self._has_history else 1):
            self._end_trace(None if self.needs_exit else self._exit)
        growth = self._allocations.live - self._live_when_cleared
        # Compiled code frees them only at the backward pass.
        if self._cleared_bytes > memory.SLACK_BYTES and growth > self.allowance / 2:
            self._end_trace(self._exit_for_gradients, must_go_back=True)

    def _end_trace(self, exit: Place | None, must_go_back: bool = False) -> None:
        """After an end inside a loop, each further turn would be a region of its own."""
        r = self._r
        loops = [loop for frame in r.frame.chain() for loop in frame.open_loops]
        if exit is not None and (loops or must_go_back):
            r.feedback.memory_exits.add(exit)
            r.should_retry = True
        elif loops:
            raise Cut(Reason.LOOP, checkpoint=loops[-1].entry)
        raise Cut(Reason.MEMORY)

    def has_doubts(self) -> bool:
        """Whether much that it drops lives on. On a first run, that is often a start value."""
        living = sum(drop.reachable_bytes for drop in self._early_drops()) - self._garbage.bytes
        return min(living, self._most_allocated) > self.allowance

    def add_guards(self) -> None:
        """What is dropped may be larger at a replay, and most of it has no guard on its size."""
        r, drops = self._r, self._early_drops()
        if len(self._containers) > 1:
            r.guard(_C.dies_quietly, *self._containers)
        may_grow = any(step.varies for step in r.steps if type(step) is TensorStep)
        # If the graph allocates little, it makes no difference when the rest is freed.
        is_at_risk = may_grow or self._most_allocated > memory.SLACK_BYTES
        if drops and is_at_risk and not r.feedback.wants_one_graph:
            reachable = sum(drop.reachable_bytes for drop in drops)
            living = max(reachable - self._garbage.bytes, 0)
            room = max(int(self.allowance) - self._held_bytes, memory.SLACK_BYTES // 3)
            steps = dict.fromkeys(drop.step for drop in drops)
            size = Step(Kind.HOST, _C.reachable_bytes, (_ARRAY_TYPES, *steps))
            r.guard(int.__le__, size, reachable + living + room)

    def room_to_grow(self) -> float:
        """How many times larger the copies that a replay makes may get."""
        written = (step for step in self._r.written_inputs if step.varies)
        size = self._varying_copied_bytes + sum(step.spec.extent for step in written if step.spec)
        return self.allowance / size if 0 < size <= self.allowance else math.inf

    def release(self) -> None:
        del self._garbage, self._suspects, self._cleared, self._allocations, self._r

    @property
    def _held_bytes(self) -> int:
        return self._garbage.bytes + self._copied_bytes + self._replaced_bytes

    def _early_drops(self) -> list[_Drop]:
        """Those that an op follows."""
        return [drop for drop in self._drops if drop.operations < self._r.operations]

    def _collect(self) -> None:
        for tensor in self._garbage.collect(self._suspects):
            # The history of an input lives on in the results that were computed from it.
            if not (self._has_history and self._is_input(id(tensor))):
                self._garbage.add_history(tensor)
        for key in list(self._suspects)[:-MAX_SUSPECTS]:
            del self._suspects[key]

    def _let_go_of_cleared(self) -> None:
        for key in self._cleared:
            if not self._is_input(key) and self._garbage.is_unused(self._cleared, key):
                self._r.outside.pop(key).real = None
        self._cleared.clear()

    def _is_input(self, key: int) -> bool:
        return self._count_inputs(key) > 0

    def _count_inputs(self, key: int) -> int:
        r = self._r
        steps = r.duplicates.get(key) or ([r.outside[key].step] if key in r.outside else [])
        return sum(step in r.inputs for step in steps)

    def _count_own_references(self, key: int) -> int:
        snapshots = self._r.snapshots
        self._snapshots.update(id(shadow.real) for shadow in snapshots[self._snapshots_seen :])
        self._snapshots_seen = len(snapshots)
        return self._snapshots[key] + (key in self._r.outside) + self._count_inputs(key)
