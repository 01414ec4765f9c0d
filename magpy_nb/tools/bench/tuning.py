"""Autotuning choices, as they pass from side to side and to a file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from magpy_nb.builds.drafts import write_whole
from magpy_nb.tools.command import BadInput
from magpy_nb.tools.storage import blaming, read_bytes

FORMAT, VERSION = "magpy_nb tuning", 1
MAX_BYTES = 16 << 20

# For an operator, the name of an algorithm. For a Triton kernel, its block sizes, warps and stages.
Choice = str | dict[str, Any]


@dataclass(slots=True)
class Tuning:
    """One side's use of the choices that were made before it."""

    known: Mapping[str, Choice]
    new: dict[str, Choice] = field(default_factory=dict)
    replayed: set[str] = field(default_factory=set)
    # Those whose recorded choice this side doesn't have.
    unavailable: set[str] = field(default_factory=set)

    def find(self, key: str) -> Choice | None:
        return self.known.get(key, self.new.get(key))

    def note(self, key: str, choice: Choice) -> None:
        if key not in self.known:
            self.new.setdefault(key, choice)
        else:
            (self.replayed if self.known[key] == choice else self.unavailable).add(key)


def read_choices(path: Path) -> dict[str, Choice]:
    try:
        content = json.loads(read_bytes(path, MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise BadInput(path, f"it is damaged, or not JSON: {error}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise BadInput(path, "--record-tuning did not write this")
    if content.get("version") != VERSION:
        raise BadInput(path, f"its version is not {VERSION}, which this magpy_nb reads")
    choices = content.get("choices")
    if not isinstance(choices, dict) or not all(map(_is_choice, choices.values())):
        raise BadInput(path, "its choices are damaged")
    return choices


def _is_choice(choice: object) -> bool:
    if isinstance(choice, dict):
        return all(isinstance(value, int | str | None) for value in choice.values())
    return isinstance(choice, str)


def write_choices(path: Path, choices: Mapping[str, Choice]) -> None:
    text = json.dumps({"format": FORMAT, "version": VERSION, "choices": choices}, indent=1)
    with blaming(path):
        write_whole(path, f"{text}\n".encode())
