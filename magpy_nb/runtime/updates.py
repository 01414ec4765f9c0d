"""Runs a training step as it was written, but for its update, which gets a schedule of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from magpy_nb import _C, torch_compat
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.eager import hazards
from magpy_nb.backends.eager.updates import Update, as_graph, find_update
from magpy_nb.backends.fx_module import GraphFunction, Part, uncompiled
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.report.events import GraphLog
from magpy_nb.runtime.makers import CpuMaker
from magpy_nb.runtime.scheduled import Owner, Scheduled
from magpy_nb.verify.clones import are_apart


def scheduled_update(step: Owner) -> Part | None:
    """None if the step has no update that could have a schedule."""
    graph = step.graph
    if graph.gpu is not None or graph.overlapping or (update := find_update(graph)) is None:
        return None
    return Part(update.nodes, update.operands, _Part(step, update).run)


class _Part:
    """The owner of the update's graph, which is made at its first run."""

    graph: Graph

    def __init__(self, step: Owner, update: Update) -> None:
        self._step, self._update, self.account = step, update, step.account
        self.log = GraphLog(step.log.key, step.log.origin, len(update.nodes), step.log.backend)
        self._functions: tuple[Callable[..., bool], GraphFunction] | None = None

    @property
    def is_awaited(self) -> bool:
        return self._step.is_awaited

    def note_schedule(self) -> None:
        self._step.log.has_scheduled_update = True
        self._step.note_schedule()

    def run(self, *operands: Any) -> bool:
        """Returns whether it has done the update."""
        fits, function = self._functions = self._functions or self._prepare(operands)
        if not fits(*operands):
            return False
        try:
            function(*operands)
        except Exception:
            if (cause := self.log.schedule_cause) is not None and cause.reason is Reason.FAULT:
                self._step.log.schedule_cause = cause
            raise
        return True

    def _prepare(self, operands: Sequence[Any]) -> tuple[Callable[..., bool], GraphFunction]:
        never: Any = lambda *_: False  # noqa: E731
        if not all(isinstance(one, Tensor) and one.layout is torch.strided for one in operands):
            return never, never
        self.graph = graph = as_graph(self._step.graph, self._update, operands)
        try:
            hazards.check_graph(graph)
        except (DeclinedError, torch_compat.MissingError):
            return never, never
        if not are_apart(operands):
            return never, never
        written = uncompiled(graph)
        return _test_of_fit(operands), Scheduled(self, written, CpuMaker(graph, written))


def _test_of_fit(first: Sequence[Tensor]) -> Callable[..., bool]:
    """Views of one storage may move with the batch's size, and so come to overlap."""
    are_alike = torch_compat.metadata_check(first)
    users = Counter(map(torch_compat.storage_id, first))
    extents = {
        at: TensorSpec.of(one).extent
        for at, one in enumerate(first)
        if one.numel() and users[torch_compat.storage_id(one)] > 1
    }

    def fits(*operands: Tensor) -> bool:
        spans = (part for at, size in extents.items() for part in (operands[at].data_ptr(), size))
        return are_alike(*operands) and _C.are_disjoint(len(extents), *spans)

    return fits if extents else are_alike
