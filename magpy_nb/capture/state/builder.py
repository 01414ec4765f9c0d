"""What a model needs in order to make its object again at a replay."""

from __future__ import annotations

from typing import Any, Protocol

from magpy_nb.capture.state.cuts import Transient
from magpy_nb.capture.state.frames import Checkpoint
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Shadow
from magpy_nb.ir.steps import Step


class Builder(Protocol):
    """Collects the steps that make the objects which leave a trace."""

    r: Recorder
    builds: list[Step]

    def __call__(self, value: Shadow) -> Any:
        """The operand that gives this value at replay."""

    def build(self, function: Any, *args: Any) -> Step: ...

    def filled(self, container: Shadow, birth: Checkpoint) -> Any: ...


class Rebuildable(Transient):
    __slots__ = ()

    def rebuild(self, escape: Builder) -> Step | None:
        """The step that makes the real object, if it is in a state that allows that."""
        raise NotImplementedError
