"""What is known of a tensor without its values."""

from __future__ import annotations

import enum
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from magpy_nb.ir.quick import quick_to_make


class Varies(enum.IntEnum):
    """How much of a tensor's layout may differ between two replays."""

    NOTHING = 0
    STRIDES = 1
    SIZES = 2


@dataclass(frozen=True, slots=True)
class Freedom:
    """The sizes and strides of a spec that are only examples. All are given by dimension."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    # (outer, inner): the outer stride spans the inner dimension. Inner ones come first.
    links: tuple[tuple[int, int], ...]


_NO_FREEDOM = Freedom((), (), ())


def extent_of(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> int:
    if 0 in shape:
        return 0
    last: int = sum(map(operator.mul, shape, stride)) - sum(stride)
    return (last + 1) * dtype.itemsize


@quick_to_make
@dataclass(frozen=True, slots=True)
class TensorSpec:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_conj: bool = False
    is_neg: bool = False
    free: Freedom | None = field(default=None, compare=False)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSpec:
        return cls(
            tuple(tensor.shape),
            tensor.stride(),
            tensor.dtype,
            tensor.device,
            tensor.requires_grad,
            tensor.is_conj(),
            tensor.is_neg(),
        )

    def __str__(self) -> str:
        """For messages. Keys are made of the `repr`."""
        kind = f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"
        grad = " and grad" if self.requires_grad else ""
        return f"{kind} on {self.device} with strides {list(self.stride)}{grad}"

    @property
    def extent(self) -> int:
        """The bytes from the first element to the end of the last."""
        return extent_of(self.shape, self.stride, self.dtype)

    def detached(self) -> TensorSpec:
        return replace(self, requires_grad=False)

    def freed(self, sizes: Collection[int], strides: Collection[int] = ()) -> TensorSpec:
        """With these free. A stride that spans another dimension goes on doing so instead."""
        links, free_strides, changing = [], [], set(sizes)
        for outer, inner in self._nesting():
            if inner in changing:
                links.append((outer, inner))
            elif inner is None and outer in strides:
                free_strides.append(outer)
            else:
                continue
            changing.add(outer)
        free = Freedom(tuple(sorted(sizes)), tuple(sorted(free_strides)), tuple(links))
        return replace(self, free=free if changing else None)

    def filled(self, numbers: Iterator[Any]) -> TensorSpec:
        """With its free sizes, and then its free strides, taken from `numbers`."""
        if self.free is None:
            return self
        shape: list[Any] = list(self.shape)
        stride: list[Any] = list(self.stride)
        for dim in self.free.sizes:
            shape[dim] = next(numbers)
        for dim in self.free.strides:
            stride[dim] = next(numbers)
        for outer, inner in self.free.links:
            stride[outer] = stride[inner] * torch.sym_max(shape[inner], 1)
        return replace(self, shape=tuple(shape), stride=tuple(stride))

    def constants(self) -> tuple[list[int | None], list[int | None]]:
        """Its sizes and its strides, with None for each that may change."""
        free = self.free or _NO_FREEDOM
        changing = {*free.strides, *(outer for outer, _ in free.links)}
        return (
            [None if dim in free.sizes else size for dim, size in enumerate(self.shape)],
            [None if dim in changing else step for dim, step in enumerate(self.stride)],
        )

    def free_numbers(self, shape: Sequence[int], stride: Sequence[int]) -> list[int]:
        """What `filled` takes to arrive at this layout."""
        free = self.free or _NO_FREEDOM
        return [shape[dim] for dim in free.sizes] + [stride[dim] for dim in free.strides]

    def _nesting(self) -> Iterator[tuple[int, int | None]]:
        """From the smallest stride up: each dimension, and one that its stride spans."""
        shape, stride = self.shape, self.stride
        spans: dict[int, int] = {}
        for dim in sorted(range(len(shape)), key=lambda dim: (stride[dim], shape[dim] > 1, -dim)):
            yield dim, spans.get(stride[dim])
            if stride[dim]:
                spans[stride[dim] * max(shape[dim], 1)] = dim
