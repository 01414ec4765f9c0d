"""What a bench file asks for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from magpy_nb.tools.command import BadInput

EAGER, TORCH_COMPILE, MAGPY = "eager", "torch.compile", "magpy"
# What the name of a gradient starts with, among a call's results.
GRADIENT = "gradient of"


class Place(NamedTuple):
    file: str = ""
    line: int = 0

    def error(self, cause: str) -> BadInput:
        return BadInput(self.file, f"line {self.line}: {cause}")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """For bad input that only names a target."""
        try:
            yield
        except BadInput as problem:
            raise self.error(str(problem)) from None


@dataclass(frozen=True, slots=True)
class Side:
    name: str
    use: str
    # The keyword arguments of `torch.compile` or `magpy_nb.compile`.
    arguments: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    place: Place = field(default=Place(), compare=False)


@dataclass(frozen=True, slots=True)
class Input:
    """A random tensor, which is passed by position unless it has a keyword."""

    shape: tuple[int, ...]
    keyword: str | None = None
    dtype: str | None = None
    bounds: tuple[float, float] | None = None

    @property
    def label(self) -> str:
        sizes = "x".join(map(str, self.shape)) or "scalar"
        return f"{self.keyword}={sizes}" if self.keyword else sizes


@dataclass(frozen=True, slots=True)
class Case:
    """One target at one set of shapes and one dtype."""

    name: str
    target: str
    # None stands for the target's own.
    inputs: tuple[Input, ...] | None = None
    dtype: str | None = None
    init: list[Any] | dict[str, Any] | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    backward: bool = False
    # None leaves a module in the mode that it is in.
    train: bool | None = None
    device: str = "cpu"
    threads: int | None = None
    seed: int = 0
    rtol: float | None = None
    atol: float | None = None
    place: Place = field(default=Place(), compare=False)

    @property
    def shapes(self) -> str:
        if self.inputs is None:
            return "built-in"
        return ",".join(one.label for one in self.inputs) or "none"


@dataclass(frozen=True, slots=True)
class BadCase:
    name: str
    problem: BadInput


@dataclass(frozen=True, slots=True)
class Plan:
    # Files of Python are found from here.
    folder: Path
    sides: list[Side]
    cases: list[Case | BadCase]
    rounds: int = 15
    round_seconds: float = 0.05
    timeout: float = 900.0
    timer: str = "auto"
