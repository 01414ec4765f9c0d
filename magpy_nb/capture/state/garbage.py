"""Finds the memory that the run has let go of, and that only the trace still holds.

An object is garbage if each reference to it comes from the trace, or from other garbage.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from magpy_nb import torch_compat
from magpy_nb.capture.state.shadows import is_plain, is_tensor_class
from magpy_nb.ir.autograd_nodes import edges_of

# Objects by their ids. No other variable may refer to one while its references are counted.
Objects = dict[int, Any]
# Garbage with more objects, or a container with more values, counts as too large to hold.
MAX_OBJECTS, MAX_VALUES = 10_000, 1_000_000


class Garbage:
    def __init__(self, count_own_references: Callable[[int], int]) -> None:
        self.bytes = 0
        self._count_own_references = count_own_references
        self._found: Objects = {}
        self._references: Counter[int] = Counter()
        # However many owners a tensor has in C++, Python counts them as one.
        self._owned_natively: set[int] = set()
        self._tensors_by_storage: Counter[int] = Counter()
        self._counted_storages: set[int] = set()
        self._nodes: set[Any] = set()

    def collect(self, suspects: Objects) -> list[torch.Tensor]:
        """Take out those that are garbage, and count what goes with them. Return its tensors."""
        pending, given, tensors = list(suspects), set(suspects), []
        while pending:
            key = pending.pop()
            if key in suspects and key not in self._found and self.is_unused(suspects, key):
                self._found[key] = suspects.pop(key)
                tensors += [self._found[key]] if is_tensor_class(type(self._found[key])) else []
                pending += self._add_parts(self._found[key], suspects)
        for key in [key for key in suspects if key not in given or key in self._found]:
            del suspects[key]
        return tensors

    def objects(self) -> list[Any]:
        return list(self._found.values())

    def add_history(self, tensor: torch.Tensor) -> None:
        """Nothing tells who else holds a history, so this takes the tensor for its last owner."""
        for owners in _saved_tensors(tensor, self._nodes):
            [key] = owners
            self._owned_natively.add(key)
            if key in self._found or self.is_unused(owners, key):
                self._count_storage(owners[key])

    def is_unused(self, objects: Objects, key: int) -> bool:
        expected = self._references[key] + (key in self._owned_natively)
        # `objects` has one reference, and the argument is another.
        return sys.getrefcount(objects[key]) - 2 <= expected + self._count_own_references(key)

    def _add_parts(self, whole: Any, objects: Objects) -> list[int]:
        held, natively = gc.get_referents(whole), []
        if type(whole) is np.ndarray:
            held.append(whole.base)
            self.bytes += whole.nbytes if whole.base is None else 0
        elif is_tensor_class(type(whole)) and torch_compat.has_storage(whole):
            storage = torch_compat.storage_id(whole)
            self._tensors_by_storage[storage] += 1
            if self._tensors_by_storage[storage] >= torch_compat.tensors_sharing(whole):
                self._count_storage(whole)
            natively = [torch_compat.base_of(whole), whole.grad if whole.is_leaf else None]
        is_huge = len(held) > MAX_VALUES
        held = [] if is_huge else [part for part in held if not is_plain(part)]
        if is_huge or len(self._found) + len(held) > MAX_OBJECTS:
            self.bytes = sys.maxsize
            return []
        self._references.update(map(id, held))
        self._owned_natively.update(map(id, natively))
        parts = {id(part): part for part in (*held, *natively) if part is not None}
        objects |= parts
        return list(parts)

    def _count_storage(self, tensor: torch.Tensor) -> None:
        if (storage := torch_compat.storage_id(tensor)) not in self._counted_storages:
            self._counted_storages.add(storage)
            self.bytes += tensor.untyped_storage().nbytes()


def _saved_tensors(result: torch.Tensor, seen: set[Any]) -> Iterator[Objects]:
    """Each by itself, or its base. Unpacking would run hooks, such as a checkpoint's."""
    pending = [result.grad_fn]
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        pending += [earlier for earlier, _ in edges_of(node)]
        node_type: type = type(node)
        for _, raw_name in torch_compat.saved_tensor_fields(node_type):
            with contextlib.suppress(RuntimeError):  # A backward pass has freed them.
                raw = getattr(node, raw_name)
                yield from filter(None, map(_owner, raw if isinstance(raw, tuple) else [raw]))


def _owner(saved: Any) -> Objects:
    data: Any = getattr(saved, "data", None)
    if not is_tensor_class(type(data)) or not torch_compat.has_storage(data):
        return {}
    if not torch_compat.is_view(data):
        return {id(data): data}
    # A small view of a tensor that Python doesn't hold is more likely a slice of a data set.
    base = torch_compat.base_of(data)
    return {id(base): base} if 2 * data.nbytes >= base.nbytes else {}
