"""Names for the parts of a value that has none, such as a loop's item or a wrapper's `*args`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.code.bytecode.listing import Instruction
from magpy_nb.capture.state.shadows import Shadow
from magpy_nb.ir.steps import Step

Path = tuple[Any, ...]


class Container(str):
    """A step's note. `parts` has the variable that each part goes to, by the keys that reach it."""

    def __init__(self, _: str) -> None:
        self.parts: dict[Path, str] = {}


def variable_of(step: Step) -> str | None:
    container, path = _source(step)
    return None if container is None else container.parts.get(path)


def name_targets(item: Container, following: Iterable[Instruction], slots: Sequence[str]) -> None:
    """By the instructions that unpack and store it."""
    halves = (half for one in following for half in (one, one.second) if half is not None)

    def follow(path: Path) -> bool:
        instruction = next(halves)
        if instruction.name == "UNPACK_SEQUENCE":
            return all(follow((*path, at)) for at in range(instruction.arg))
        if instruction.name in ("STORE_NAME", "STORE_GLOBAL"):
            item.parts[path] = instruction.arg
        elif instruction.name in ("STORE_FAST", "STORE_DEREF"):
            item.parts[path] = slots[instruction.arg]
        return path in item.parts

    follow(())


def name_arguments(parameters: Iterable[str], values: Iterable[Shadow]) -> bool:
    """Returns whether a part of some container has got a name."""
    has_named = False
    for name, value in zip(parameters, values, strict=False):
        container, path = _source(value.step)
        if container is not None and path:
            container.parts.setdefault(path, name)
            has_named = True
    return has_named


def _source(step: Any) -> tuple[Container | None, Path]:
    path: Path = ()
    while isinstance(step, Step):
        if type(step.note) is Container:
            return step.note, path
        is_part = step.function is _C.item_at or step.function is _C.dict_entry
        if not is_part or type(step.args[1]) not in (int, str):
            break
        step, path = step.args[0], (step.args[1], *path)
    return None, ()
