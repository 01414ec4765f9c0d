"""The `ctx` of a custom `autograd.Function`."""

from __future__ import annotations

from magpy_nb.capture.state.cuts import Transient
from magpy_nb.capture.state.frames import Checkpoint
from magpy_nb.capture.state.shadows import Shadow, Tensor
from magpy_nb.ir.steps import TensorStep

# The field for `materialize_grads`, which can be set but not read.
MATERIALIZES = "<materialize_grads>"


class Context(Transient):
    __slots__ = ("attachment", "inputs", "outputs", "saved", "unpacked")

    def __init__(self, base: type, birth: Checkpoint, cls: Shadow) -> None:
        super().__init__(base, birth, cls)
        # Once autograd has recorded the call: its node in the graph, and what `forward` was given,
        # returned and saved.
        self.attachment: TensorStep | None = None
        self.inputs: list[Shadow] = []
        self.outputs: list[Shadow] = []
        self.saved: list[Shadow] = []
        # While its `backward` runs: each reading of its saved tensors.
        self.unpacked: list[list[Tensor]] | None = None
