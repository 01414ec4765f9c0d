"""The sizes of a frame's own tensors at runs that were not captured.

Those that have varied are symbolic in the first capture, which saves two with constant sizes.
"""

from __future__ import annotations

import itertools
from collections import UserDict
from collections.abc import Collection, Iterator
from typing import Any

import torch

from magpy_nb import _C
from magpy_nb.ir.frames import INDEX, SLOTS, Suspended
from magpy_nb.policy.widening import MAX_REMEMBERED, Observations

# Enough for a numbered batch that keeps its tensors in a mapping object.
ITEM_DEPTH = 5
_SEQUENCES: tuple[Any, ...] = (tuple, list)


class Glimpses:
    def __init__(self) -> None:
        self._layouts, self._runs = Observations(), 0
        self._places: dict[int, int] = {}  # by the `id` of a tensor of the run that is captured

    def take(self, frame: Suspended) -> None:
        self._runs += 1
        if self._runs <= MAX_REMEMBERED:
            for place, tensor in _tensors_in(frame):
                self._layouts.add(place, (tuple(tensor.shape), tensor.stride()))

    def match(self, frame: Suspended) -> None:
        """Before a capture."""
        self._places = {id(tensor): place for place, tensor in _tensors_in(frame)}

    def layouts_like(self, tensor: torch.Tensor) -> Collection[Any]:
        """Of those that were in its place."""
        place = self._places.get(id(tensor))
        return () if place is None else self._layouts.at(place)


def _tensors_in(frame: Suspended) -> Iterator[tuple[int, torch.Tensor]]:
    """In its variables, or in a batch that lies there. A loop's item, on top, is searched deep."""
    for slot, value in enumerate(frame[SLOTS:], SLOTS):
        is_item = slot == len(frame) - 1 and frame[INDEX] > 0
        level = [(slot, value)]
        for _ in range(ITEM_DEPTH if is_item else 1):
            level = [
                (hash((place, position)), part)
                for place, whole in level
                for position, part in enumerate(_parts_of(whole, is_item))
            ][: MAX_REMEMBERED * ITEM_DEPTH]
        for place, part in level:
            if type(part) is torch.Tensor and part.layout is torch.strided and not part.is_nested:
                yield place, part


def _parts_of(value: Any, opens_objects: bool) -> list[Any]:
    """A tensor is its own part. This runs no code of the user's."""
    kind = type(value)
    if kind is torch.Tensor:
        return [value]
    is_wrapper = _C.is_subtype(kind, UserDict)
    is_opened = is_wrapper or (opens_objects and not _C.is_subtype(kind, dict))
    if is_opened and type(attributes := _C.instance_dict(value)) is dict:
        value = attributes.get("data") if is_wrapper else attributes
    base: Any = _C.native_base(type(value))
    is_mapping = _C.is_subtype(base, dict)
    parts = dict.values(value) if is_mapping else base.__iter__(value) if base in _SEQUENCES else ()
    return list(itertools.islice(parts, MAX_REMEMBERED))
