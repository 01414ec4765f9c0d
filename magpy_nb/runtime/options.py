"""What the user chose for one cell or one compiled function."""

from __future__ import annotations

from dataclasses import dataclass, field

from magpy_nb.backends.choice import Backend
from magpy_nb.capture.code.routines import ACCOUNTED


@dataclass(frozen=True)
class Options:
    backend: Backend
    wait: bool = False
    fullgraph: bool = False
    dynamic: bool | None = None
    verify: bool = False
    # Options share records only if these are equal: `fullgraph` has to see each break itself.
    option_bits: int = field(init=False)
    # The probes at which frames stop: those bits, and under the account those that may sleep.
    mask: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "option_bits", 2 if self.fullgraph else 1)
        # Or a cell could end with nothing checked, and checked code would never be chosen.
        object.__setattr__(self, "wait", self.wait or self.verify)
        object.__setattr__(self, "mask", self.option_bits | (0 if self.wait else ACCOUNTED))

    @property
    def is_accounted(self) -> bool:
        """Whether a capture has to be worth its cost. Under `fullgraph`, each has to be made."""
        return not (self.wait or self.fullgraph)
