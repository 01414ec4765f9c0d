"""What the subprocess is asked, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from magpy_nb.tools.command import BadInput
from magpy_nb.tools.targets import Target

PASS, WRONG, EXCEPTION, SKIPPED = VERDICTS = "pass", "wrong answer", "exception", "skipped"


@dataclass(frozen=True)
class Request:
    """The options, for all graphs."""

    scripts: Path = Path()
    backend: str | Target = "inductor"
    baseline: str = "eager"
    device: torch.device | None = None
    repeats: int = 3
    seed: int = 0
    rtol: float | None = None
    atol: float | None = None
    generator: Target | None = None
    metric: Target | None = None
    timeout: float = 600.0

    @property
    def backend_name(self) -> str:
        return self.backend if isinstance(self.backend, str) else self.backend.name


@dataclass
class Finding:
    """On one graph."""

    verdict: str = SKIPPED
    detail: str = ""
    # The sets of inputs on which the two were compared, and where those came from.
    checks: int = 0
    inputs: str = ""
    baseline: str | None = None
    eager_seconds: float | None = None
    compiled_seconds: float | None = None
    compile_seconds: float | None = None
    largest_difference: float | None = None
    first_node: str | None = None
    script: str | None = None
    problem: BadInput | None = None

    def cut_short(self, activity: str, ending: str) -> Finding:
        """A wrong answer stands, even if the search for its first node fails."""
        story = f"while {activity}, {ending}"
        if self.verdict == WRONG:
            return replace(self, first_node=self.first_node or f"unknown: {story}")
        return replace(self, verdict=EXCEPTION, detail=story)


class Stage(NamedTuple):
    """What the subprocess is about to do, and what holds should it not come back from that."""

    activity: str
    so_far: Finding
