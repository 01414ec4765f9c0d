"""How a function's schedules are made on the CPU and on a GPU, and which calls each serves."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Protocol

from torch import Tensor

from magpy_nb.backends import run_log
from magpy_nb.backends.cuda.addresses import Addresses
from magpy_nb.backends.eager.linking import Linked
from magpy_nb.backends.fx_module import GraphFunction, free_numbers_reader
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.schedule import Schedule
from magpy_nb.verify import exact, launches


class Maker(Protocol):
    # Whether a key holds addresses, so that it may never come again.
    has_addresses: bool

    def key(self, inputs: Sequence[Tensor]) -> Hashable | None:
        """One schedule serves the calls with one key. None serves those without."""

    def note_miss(self, inputs: Sequence[Tensor]) -> bool:
        """For a key that has no schedule. Returns whether all keys so far are void."""

    def record(self, inputs: Sequence[Tensor]) -> Schedule: ...

    def link(self, schedule: Schedule, inputs: Sequence[Tensor]) -> tuple[Linked, int]:
        """The function has been checked. With it come the bytes that it keeps."""


class CpuMaker:
    has_addresses = False

    def __init__(self, graph: Graph, as_written: GraphFunction) -> None:
        self._graph, self._as_written = graph, as_written
        self._read_sizes = free_numbers_reader(graph) if graph.is_dynamic else None

    def key(self, inputs: Sequence[Tensor]) -> Hashable:
        return self._read_sizes(*inputs) if self._read_sizes else ()

    def note_miss(self, inputs: Sequence[Tensor]) -> bool:
        return False

    def record(self, inputs: Sequence[Tensor]) -> Schedule:
        return exact.recorded(self._graph, inputs)

    def link(self, schedule: Schedule, inputs: Sequence[Tensor]) -> tuple[Linked, int]:
        return exact.checked(self._graph, schedule, self._as_written, inputs), 0


class GpuMaker:
    """`plain` launches one by one what `record` gives the schedule of."""

    has_addresses = True

    def __init__(
        self, graph: Graph, plain: GraphFunction, record: launches.Recorder, is_bounded: bool
    ) -> None:
        self._graph, self._plain, self._record, self._is_bounded = graph, plain, record, is_bounded
        self._read_sizes = free_numbers_reader(graph) if graph.is_dynamic else None
        self._addresses = Addresses(graph, is_exact=graph.is_deterministic)

    def key(self, inputs: Sequence[Tensor]) -> Hashable | None:
        key = self._addresses.key(inputs)
        if key is None or run_log.open_logs:  # A log has to see the code run.
            return None
        return (key, self._read_sizes(*inputs)) if self._read_sizes else key

    def note_miss(self, inputs: Sequence[Tensor]) -> bool:
        return self._addresses.note_miss(inputs)

    def record(self, inputs: Sequence[Tensor]) -> Schedule:
        return launches.recorded(self._graph, self._record, self._plain, inputs, self._is_bounded)

    def link(self, schedule: Schedule, inputs: Sequence[Tensor]) -> tuple[Linked, int]:
        moving, is_bounded = self._addresses.moving, self._is_bounded
        return launches.checked(self._graph, schedule, self._plain, inputs, moving, is_bounded)
