"""The handler of each instruction, by its name in a listing."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from magpy_nb.capture.code.bytecode.listing import Instruction
from magpy_nb.capture.state.frames import Frame
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Run

Handler = Callable[[Recorder, Frame, Instruction], Run[None] | None]
AnyHandler = TypeVar("AnyHandler", bound=Handler)
HANDLERS: dict[str, Handler] = {}


def handles(*names: str) -> Callable[[AnyHandler], AnyHandler]:
    def register(handler: AnyHandler) -> AnyHandler:
        HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register
