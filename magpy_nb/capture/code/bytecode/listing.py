"""The normaliser: one list of instructions, with stack depths and loops, for any version."""

from __future__ import annotations

import bisect
import dis
import itertools
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from magpy_nb import _C
from magpy_nb.capture.code.bytecode import dialect
from magpy_nb.capture.code.bytecode.raw import Raw
from magpy_nb.capture.code.bytecode.rewrites import rewritten

_RETURNS = frozenset({"RETURN_VALUE", "RETURN_CONST"})
_NO_FALL_THROUGH = _RETURNS | {
    "RAISE_VARARGS",
    "RERAISE",
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_BACKWARD_NO_INTERRUPT",
}
_BACKWARD_JUMPS = frozenset(code for name, code in dis.opmap.items() if "BACKWARD" in name)


class Handler(NamedTuple):
    target: int
    depth: int
    pushes_lasti: bool


@dataclass(slots=True)
class Loop:
    header: int  # its FOR_ITER, or the start of a `while` loop's body
    body: int  # where an iteration starts, as a region
    last: int
    is_comprehension: bool
    can_exit_early: bool = False

    def __contains__(self, index: int) -> bool:
        return self.header <= index <= self.last


@dataclass(slots=True)
class Instruction:
    name: str
    arg: Any
    # Which raw instructions it stands for, and the code unit of the last one.
    first_raw: int
    last_raw: int
    unit: int
    depth: int  # of the stack before it runs; -1 if it is unreachable
    target: int = -1
    handler: Handler | None = None
    loop: Loop | None = None  # the loop whose header it is
    second: Instruction | None = None  # the other half of a superinstruction


class Listing:
    def __init__(self, code: CodeType) -> None:
        raws, _ = rewritten(code)
        first = next(n for n, raw in enumerate(raws) if raw.name == "RESUME")
        depths = _stack_depths(raws, first, through_handlers=True)
        self.instructions: list[Instruction] = []
        for step in dialect.steps(raws, first):
            run = raws[step.start : step.stop]
            place = step[0], step[-1], run[-1].unit, depths.get(run[0], -1)
            halves = [Instruction(*half, *place) for half in dialect.normalise(code, run)]
            halves[0].second = halves[1] if len(halves) > 1 else None
            self.instructions.append(halves[0])

        lasts = [instruction.last_raw for instruction in self.instructions]
        index_of = {raw: bisect.bisect_left(lasts, number) for number, raw in enumerate(raws)}
        for instruction in self.instructions:
            raw = raws[instruction.last_raw]
            if (target := dialect.destination(raw)) is not None:
                instruction.target = index_of[target]
            if raw.handler is not None:
                instruction.handler = Handler(index_of[raw.handler.target], *raw.handler[1:])
            # A library has tens of thousands, and each full collection would visit them all.
            _C.untrack(instruction, instruction.second, instruction.handler)

        # The variables of inlined comprehensions get their cells only once those start.
        made_first = {raw.arg for raw in raws[:first] if raw.name == "MAKE_CELL"}
        self.late_cells = {raw.arg for raw in raws if raw.name == "MAKE_CELL"} - made_first

        # Handlers may be placed last and jump back, which makes no loop.
        usual = _stack_depths(raws, first, through_handlers=False)
        self.loops = self._find_loops({index_of[raw] for raw in usual})

    def exits(self, loop: Loop) -> set[int]:
        """The later instructions at which a frame may leave the loop, other than by raising."""
        inside = self.instructions[loop.header : loop.last + 1]
        targets = {one.target for one in inside if one.target > loop.last}
        falls_out = inside[-1].name.startswith("POP_JUMP")
        return targets | {loop.last + 1} if falls_out else targets

    def _find_loops(self, usual: set[int]) -> list[Loop]:
        instructions = self.instructions
        last_back_edge = {
            instruction.target: index
            for index, instruction in enumerate(instructions)
            if 0 <= instruction.target <= index and index in usual
        }
        loops = []
        for index, instruction in enumerate(instructions):
            last = last_back_edge.get(index)
            if last is None or instruction.name == "SEND":
                continue
            if instruction.name == "FOR_ITER":
                # Some releases ask a comprehension's iterator for an iterator once more.
                before = index - 1 - (instructions[index - 1].name == "GET_ITER")
                inlined = instructions[before].name == "SWAP"
                loop = Loop(index, index + 1, max(last, instruction.target - 1), inlined)
            elif any(index < other <= last < end for other, end in last_back_edge.items()):
                continue  # a `continue` that goes to the test of the `while` loop just below
            else:
                loop = Loop(index, index, last, is_comprehension=False, can_exit_early=True)
            loop.can_exit_early |= any(
                inner.name in _RETURNS or inner.target > loop.last
                for inner in instructions[loop.body : loop.last + 1]
            )
            instruction.loop = loop
            loops.append(loop)
        return loops


def _stack_depths(raws: list[Raw], first: int, through_handlers: bool) -> dict[Raw, int]:
    following = dict(itertools.pairwise(raws))
    depths: dict[Raw, int] = {}
    pending = [(raws[first], 0)]
    while pending:
        raw, depth = pending.pop()
        if raw in depths:
            continue
        depths[raw] = depth
        opcode = dis.opmap[raw.name]
        arg = raw.arg if opcode >= dis.HAVE_ARGUMENT else None
        if raw.handler is not None and through_handlers:
            pending.append((raw.handler.target, raw.handler.depth + 1 + raw.handler.pushes_lasti))
        if (target := dialect.destination(raw)) is not None:
            pending.append((target, depth + dis.stack_effect(opcode, arg, jump=True)))
        if raw.name not in _NO_FALL_THROUGH and raw in following:
            pending.append((following[raw], depth + dis.stack_effect(opcode, arg, jump=False)))
    return depths


def may_loop(code: CodeType) -> bool:
    """Far quicker than a listing."""
    return not _BACKWARD_JUMPS.isdisjoint(code.co_code[::2])


def slot_names(code: CodeType) -> tuple[str, ...]:
    cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars
