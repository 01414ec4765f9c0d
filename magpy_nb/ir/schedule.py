"""A graph at one set of sizes, as the calls that eager, or generated code, makes for it.

Autograd, Python and views are gone. An operand says where it lies in a buffer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from magpy_nb.ir.specs import extent_of


class View(NamedTuple):
    """A tensor. Its offset is in values, from the first of the tensor that brought its buffer."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """The bytes from its first element to the end of its last."""
        return extent_of(self.shape, self.stride, self.dtype)

    @property
    def is_contiguous(self) -> bool:
        steps = enumerate(zip(self.shape, self.stride, strict=True), 1)
        return all(size == 1 or step == math.prod(self.shape[dim:]) for dim, (size, step) in steps)

    def lies_in(self, whole: View) -> bool:
        start = self.offset * self.dtype.itemsize
        return not self.size or 0 <= start <= whole.extent - self.extent


class Number(NamedTuple):
    """A changing number: an input that is a vector, and a position in that."""

    vector: int
    position: int


class Factor(NamedTuple):
    """A tensor of one value that an op on the CPU takes as a number, as in `alpha=step`."""

    view: View


class Buffer(NamedTuple):
    """The memory of an input, or of a result."""

    whole: View
    size: int  # in bytes
    device: torch.device


@dataclass(slots=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The ATen overload, or None for a generated kernel or a check of ours.
    op: Any = None
    # The buffers that it makes, each with the positions that lead to it within the result.
    results: list[tuple[int, tuple[int, ...]]] = field(default_factory=list)
    # Whether it has one result, no other effect and no error on any data.
    is_pure: bool = False
    # What does the same into a tensor that is given as `out`, if anything does.
    with_out: Callable[..., Any] | None = None
    # The views among its arguments.
    operands: list[View] = field(default_factory=list)
    # The buffers that it may write to.
    written: list[int] = field(default_factory=list)
    is_random: bool = False
    # Whether it takes a changing number, or reads values as a check does.
    needs_host: bool = False

    def buffers(self) -> Iterator[int]:
        yield from (view.buffer for view in self.operands)
        yield from (buffer for buffer, _ in self.results)


@dataclass(slots=True)
class Schedule:
    """The first buffers are the graph's inputs. Generated code leaves others for us to make."""

    buffers: list[Buffer]
    calls: list[Call]
    outputs: list[View]
    # The buffers that generated code brings with it.
    constants: dict[int, torch.Tensor] = field(default_factory=dict)
