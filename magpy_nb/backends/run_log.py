"""Tells `bench` which code a call went through. While no log is open, nothing is noted."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from magpy_nb.backends.parts import Part


@dataclass(slots=True, eq=False)
class RunLog:
    # The generated code of each graph that ran, once each.
    code: list[list[Part]] = field(default_factory=list)
    # Runs without code of a backward graph that was worth compiling.
    uncompiled_backwards: int = 0


open_logs: list[RunLog] = []


@contextlib.contextmanager
def opened() -> Iterator[RunLog]:
    open_logs.append(log := RunLog())
    try:
        yield log
    finally:
        open_logs.remove(log)


def note_code(parts: list[Part]) -> None:
    for log in open_logs:
        if not any(known is parts for known in log.code):
            log.code.append(parts)


def noting_uncompiled_backward(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        for log in open_logs:
            log.uncompiled_backwards += 1
        return function(*inputs)

    return run
