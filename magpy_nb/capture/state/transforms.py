"""What a trace knows of `torch.func`'s transforms, and of the tensors that they wrap."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.feedback import Feedback
from magpy_nb.capture.state.frames import Checkpoint
from magpy_nb.capture.state.shadows import Tensor
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.ir.steps import Kind, Step


def refusal(what: str) -> Cut:
    return Cut(Reason.TRANSFORM, what)


class Wrapped(Tensor):
    """No node stands for it, since a graph holds only the ops on the plain tensor beneath."""

    __slots__ = ("birth",)

    def __init__(self, real: torch.Tensor, birth: Checkpoint) -> None:
        super().__init__(real, Step(Kind.HOST, None, ()), is_result=True)
        self.birth = birth

    @property
    def node(self) -> Step:
        raise refusal("one of its tensors is used outside an op")

    @node.setter
    def node(self, step: Any) -> None:
        pass


@dataclass(slots=True, eq=False)
class Transforms:
    # How many of their calls are under way.
    depth: int = 0
    # Of the outermost: each frame's routine and instruction.
    place: Any = None
    # By `id`: the tensors that their ops have been given or have made.
    tensors: dict[int, Tensor] = field(default_factory=dict)

    def give_up(self, feedback: Feedback, cut: Cut) -> None:
        """No trace is kept that ends in a transform, since our own code would run under it too."""
        is_ours = cut.reason is Reason.TRANSFORM
        why = cut.detail if is_ours else Cause(cut.reason, cut.detail).message
        feedback.transform_obstacles.setdefault(self.place, []).append(why)

    def add(self, shadow: Tensor) -> Tensor:
        self.tensors[id(shadow.tensor)] = shadow
        return shadow

    def find(self, real: torch.Tensor) -> Tensor | None:
        known = self.tensors.get(id(real))
        return known if known is not None and known.reference() is real else None
