"""A graph at one set of sizes, as the ATen calls that eager makes for it.

Autograd, Python and views are gone. An operand says where it lies in a buffer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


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


class Number(NamedTuple):
    """A changing number: an input that is a vector, and a position in that."""

    vector: int
    position: int


class Buffer(NamedTuple):
    """The memory of an input, or of a result."""

    whole: View
    size: int  # in bytes


@dataclass(slots=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The ATen overload, or None for a check of ours.
    op: Any = None
    # The buffers that it makes, each with the positions that lead to it within the result.
    results: list[tuple[int, tuple[int, ...]]] = field(default_factory=list)
    # Whether it has one result, no other effect and no error on any data.
    is_pure: bool = False
    # What does the same into a tensor that is given as `out`, if anything does.
    with_out: Callable[..., Any] | None = None
    # The views among its arguments.
    operands: list[View] = field(default_factory=list)

    def buffers(self) -> Iterator[int]:
        yield from (view.buffer for view in self.operands)
        yield from (buffer for buffer, _ in self.results)


@dataclass(slots=True)
class Schedule:
    """The first buffers are the graph's inputs."""

    buffers: list[Buffer]
    calls: list[Call]
    outputs: list[View]
