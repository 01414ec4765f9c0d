"""One graph, with all that was saved about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import torch

from magpy_nb.backends.parts import Part
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.reasons import Origin
from magpy_nb.tools.recordings.tensors import SavedInputs

SHORT_KEY = 8


@dataclass(frozen=True, slots=True)
class Settings:
    """What the user chose. Torch's own settings are in the graph."""

    # Only a label: it may be that of a callable in a notebook that has long been closed.
    backend: str = "inductor"
    cuda_graphs: bool = False
    # What the code is for: "cpu", or a GPU's architecture.
    target: str = "cpu"


@dataclass(frozen=True)
class Recording:
    graph: Graph
    # The graph's key when it was saved. Another release may give the same graph another.
    key: str
    # A cell goes by its label, such as "In[3]".
    origin: Origin
    source: str = ""  # the line at `origin`
    settings: Settings = Settings()
    # How often it was replayed, and the time that this took.
    runs: int = 0
    seconds: float | None = None
    # What Inductor generated, or else why it generated nothing.
    code: tuple[Part, ...] = ()
    no_code: str | None = None
    # Each pass that changed the graph, and a digest of the graph after it.
    passes: tuple[tuple[str, str], ...] = ()
    # The versions and the processor that the code depends on.
    environment: dict[str, str] = field(default_factory=dict)
    saved_inputs: SavedInputs | None = None
    path: Path | None = None  # that it was read from

    @property
    def name(self) -> str:
        return self.key[:SHORT_KEY]

    @property
    def was_lowered(self) -> bool:
        return bool(self.code) or self.no_code is not None

    @property
    def place(self) -> str:
        return f"{self.origin.filename}, line {self.origin.line}, in {self.origin.function}"

    def load_inputs(self) -> list[torch.Tensor] | None:
        """New copies of one run's inputs, on the CPU, if they were saved. May raise `BadInput`.

        They have that run's strides and flags, and share memory as they did.
        """
        return None if self.saved_inputs is None else self.saved_inputs.load()
