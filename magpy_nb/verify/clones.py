"""Copies of a graph's inputs, with their strides, their flags and the memory that they share."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.outputs import overwrite
from magpy_nb.ir.graph import STORAGE_OPS, Graph
from magpy_nb.ir.specs import TensorSpec

# A kernel may take another path on memory that is aligned otherwise.
ALIGNMENT = 64


class _Span(NamedTuple):
    device: str
    start: int
    end: int
    input: int


def clones(
    graph: Graph, inputs: Sequence[Tensor], copied: Collection[int] | None = None
) -> list[Tensor]:
    """Those that are not among `copied`, nor overlap one, keep their memory. None copies all."""
    reads_storage = any(node.op.name in STORAGE_OPS for node in graph.all_nodes)
    tensors = [tensor.data for tensor in inputs]  # with version counters of their own
    for group in _overlapping(inputs, reads_storage):
        if copied is None or any(span.input in copied for span in group):
            for index, copy in _copies(inputs, group, reads_storage):
                tensors[index] = copy

    firsts: dict[int, Tensor] = {}
    # A graph never writes to an input under autograd, so each may as well be a leaf.
    return [
        firsts.setdefault(id(original), tensor.requires_grad_(original.requires_grad))
        for original, tensor in zip(inputs, tensors, strict=True)
    ]


def smallest_inputs(inputs: Sequence[Tensor], budget: int) -> set[int]:
    """As many as can be copied within so many bytes."""
    groups = _overlapping(inputs, whole_storage=False)
    chosen = set[int]()
    for size, group in sorted((max(one.end for one in g) - g[0].start, g) for g in groups):
        if (budget := budget - size) >= 0:
            chosen.update(span.input for span in group)
    return chosen


def are_apart(tensors: Sequence[Tensor]) -> bool:
    return all(len(group) == 1 for group in _overlapping(tensors, whole_storage=False))


def _overlapping(inputs: Sequence[Tensor], whole_storage: bool) -> list[list[_Span]]:
    """By address, since two storages may wrap one array. A batch leaves its data set behind."""
    spans = []
    for index, tensor in enumerate(inputs):
        start, size = tensor.data_ptr(), TensorSpec.of(tensor).extent
        if whole_storage:
            start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        if tensor.numel() and not tensor.is_meta:
            spans.append(_Span(str(tensor.device), start, start + size, index))
    groups: list[list[_Span]] = []
    end = 0
    for span in sorted(spans):
        if not groups or span.device != groups[-1][0].device or span.start >= end:
            groups.append([])
            end = 0
        groups[-1].append(span)
        end = max(end, span.end)
    return groups


def _copies(
    inputs: Sequence[Tensor], group: list[_Span], whole_storage: bool
) -> Iterator[tuple[int, Tensor]]:
    first, start = inputs[group[0].input], group[0].start
    start -= 0 if whole_storage else start % ALIGNMENT
    size = max(span.end for span in group) - start
    storage = first.new_empty(size, dtype=torch.uint8).untyped_storage()
    for span in group:
        tensor = inputs[span.input]
        if whole_storage:
            storage[span.start - start : span.end - start].copy_(tensor.untyped_storage())
        offset = (tensor.data_ptr() - start) // tensor.itemsize
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            copy = tensor.new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())
            torch_compat.set_lazy_bits(copy, tensor.is_conj(), tensor.is_neg())
            overwrite(copy, tensor)
        yield span.input, copy
