"""Guards are the hot path, so each value keeps only the strongest of its own."""

from __future__ import annotations

from typing import Any

from magpy_nb import _C
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.ir.steps import Kind, Step

_STRENGTH: dict[Any, int] = {_C.is_present: 1, _C.has_type: 2, _C.is_equal: 3}


def merge_guards(steps: list[Step]) -> list[Step]:
    """The strongest takes the place of the first, since later steps may rely on that one."""
    merged: list[Step] = []
    places: dict[Step, int] = {}
    seen: set[tuple[Any, ...]] = set()
    guard = Kind.GUARD
    for step in steps:
        if step.kind is not guard:
            merged.append(step)
        elif strength := _strength(step):
            place = places.setdefault(step.args[0], len(merged))
            if place == len(merged):
                merged.append(step)
            elif strength > _strength(merged[place]):
                merged[place] = step
        elif (key := (step.function, *map(id, step.args))) not in seen:
            seen.add(key)
            merged.append(step)
    return merged


def _strength(guard: Step) -> int:
    return 3 if type(guard.note) is TensorSpec else _STRENGTH.get(guard.function, 0)
