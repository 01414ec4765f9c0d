"""Makes a graph's schedule on copies of its inputs, and holds it to eager's very bits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from magpy_nb.backends.declined import DeclinedError, blaming_the_backend
from magpy_nb.backends.eager import hazards
from magpy_nb.backends.eager.linking import Linked, link
from magpy_nb.backends.eager.recording import record
from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.backends.in_process import trying_out
from magpy_nb.backends.outputs import are_identical
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.schedule import Schedule
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.torch_compat import version_or_zero
from magpy_nb.verify.clones import clones
from magpy_nb.verify.observations import without_warnings


class UnsuitableInputsError(Exception):
    """Eager raises on them, or another thread was in the way. Later ones may do."""


def recorded(graph: Graph, inputs: Sequence[Tensor]) -> Schedule:
    written = sum(TensorSpec.of(inputs[index]).extent for index in graph.mutated)
    hazards.check_copies(written)
    try:
        with _on_copies(graph, inputs) as copies:
            schedule = record(graph, copies)
    except DeclinedError:
        raise
    except Exception as error:
        raise UnsuitableInputsError from error
    hazards.check_copies(
        written + sum(schedule.buffers[one.buffer].size for one in schedule.outputs)
    )
    return schedule


def checked(
    graph: Graph, schedule: Schedule, as_written: GraphFunction, inputs: Sequence[Tensor]
) -> Linked:
    """On other inputs than it was recorded on, a value that has been baked in shows too."""
    try:
        with _on_copies(graph, inputs) as copies:
            before = list(map(version_or_zero, copies))
            outputs = as_written(*copies)
            wanted = _results(graph, copies, outputs)
    except Exception as error:
        raise UnsuitableInputsError from error
    function = link(graph, schedule, counted_writes(graph, before, copies, outputs))
    with _on_copies(graph, inputs) as copies, blaming_the_backend():
        ours = function(*copies)
        found = None if ours is None else _results(graph, copies, ours)
    if found is None:
        raise UnsuitableInputsError
    for one, other in zip(wanted, found, strict=True):
        if one.stride() != other.stride() or not are_identical(one, other):
            raise DeclinedError("its calls don't give eager's very bits")
    return function


def counted_writes(
    graph: Graph, before: Sequence[int], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[int]:
    """How far a run has moved the version counter of each input, and then of each output."""
    writes = [version_or_zero(one) - version for one, version in zip(inputs, before, strict=True)]
    for index in graph.mutated:  # A later input may have a counter where this one has none.
        writes[index] |= inputs[index].is_inference()
    return [*writes, *map(version_or_zero, outputs)]


@contextlib.contextmanager
def _on_copies(graph: Graph, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    with without_warnings(), trying_out(graph):
        yield clones(graph, inputs, graph.mutated)


def _results(graph: Graph, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    written = (inputs[index] for index in graph.mutated)
    return [tensor.detach() for tensor in (*written, *outputs, torch.get_rng_state())]
