"""What the user chose for one cell or one compiled function."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from magpy_nb.compiler.backends import Backend


@dataclass(frozen=True)
class Options:
    backend: Backend
    wait: bool = False
    fullgraph: bool = False

    @cached_property
    def flavour(self) -> int:
        """Records are not shared between flavours: `fullgraph` has to see each break itself."""
        return 2 if self.fullgraph else 1
