"""The normaliser: one list of instructions, with stack depths and loops, for any version."""

from __future__ import annotations

import bisect
import dis
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from magpy_nb import _C, collector
from magpy_nb.capture.code.bytecode import dialect
from magpy_nb.capture.code.bytecode.raw import Raw
from magpy_nb.capture.code.bytecode.rewrites import rewritten
from magpy_nb.ir.quick import quick_to_make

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


@quick_to_make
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
        raws, _ = self._unused = rewritten(code)
        first = dialect.first_raw(raws)
        entry = first, dialect.ITERATOR_SLOTS * dialect.starts_with_iterator(code)
        depths = _stack_depths(raws, entry, through_handlers=True)
        self.instructions: list[Instruction] = []
        for start, last in dialect.steps(raws, first):
            raw, depth = raws[last], depths.get(start, -1)
            if raw.name in dialect.AS_THEY_ARE:
                made = Instruction(raw.name, raw.arg, start, last, raw.unit, depth)
            else:
                halves = dialect.normalise(code, raws[start : last + 1])
                made = Instruction(*halves[0], start, last, raw.unit, depth)
                if len(halves) > 1:
                    made.second = Instruction(*halves[1], start, last, raw.unit, depth)
                    _C.untrack(made.second)
            self.instructions.append(made)

        lasts = [raws[instruction.last_raw] for instruction in self.instructions]
        numbers = [instruction.last_raw for instruction in self.instructions]
        number_of = dict(zip(raws, range(len(raws)), strict=True))
        handlers = {
            one: Handler(bisect.bisect_left(numbers, number_of[one.target]), *one[1:])
            for one in {raw.handler for raw in lasts}
            if one is not None
        }
        for instruction, raw in zip(self.instructions, lasts, strict=True):
            if raw.target is not None and (target := dialect.destination(raw)) is not None:
                instruction.target = bisect.bisect_left(numbers, number_of[target])
            if raw.handler is not None:
                instruction.handler = handlers[raw.handler]

        # The variables of inlined comprehensions get their cells only once those start.
        made_first = {raw.arg for raw in raws[:first] if raw.name == "MAKE_CELL"}
        self.late_cells = {raw.arg for raw in raws if raw.name == "MAKE_CELL"} - made_first

        self.loops: list[Loop] = []
        if may_loop(code):
            # Handlers may be placed last and jump back, which makes no loop.
            usual = _stack_depths(raws, entry, through_handlers=False) if handlers else depths
            self.loops = self._find_loops({bisect.bisect_left(numbers, at) for at in usual})
        collector.leave_out(self)
        # A library has tens of thousands, and each full collection would visit them all.
        _C.untrack(*self.instructions, *handlers.values())

    def take_raws(self, code: CodeType) -> tuple[list[Raw], bool]:
        """As `rewritten`. The first caller gets those that this was made from."""
        unused: tuple[list[Raw], bool] | None = vars(self).pop("_unused", None)
        return unused or rewritten(code)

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


def _stack_depths(
    raws: list[Raw], entry: tuple[int, int], through_handlers: bool
) -> dict[int, int]:
    """By the position of each raw instruction that `entry`, a position and a depth, leads to."""
    number_of = dict(zip(raws, range(len(raws)), strict=True))
    depths: dict[int, int] = {}
    pending, count, effect_of = [entry], len(raws), dis.stack_effect
    while pending:
        at, depth = pending.pop()
        while at < count and at not in depths:
            raw, depths[at] = raws[at], depth
            opcode, handler = dis.opmap[raw.name], raw.handler
            arg = raw.arg if opcode >= dis.HAVE_ARGUMENT else None
            if handler is not None and through_handlers:
                pending.append(
                    (number_of[handler.target], handler.depth + 1 + handler.pushes_lasti)
                )
            if raw.target is not None and (target := dialect.destination(raw)) is not None:
                pending.append((number_of[target], depth + effect_of(opcode, arg, jump=True)))
            if raw.name in _NO_FALL_THROUGH:
                break
            at, depth = at + 1, depth + effect_of(opcode, arg, jump=False)
    return depths


def may_loop(code: CodeType) -> bool:
    """Far quicker than a listing."""
    return not _BACKWARD_JUMPS.isdisjoint(code.co_code[::2])


def slot_names(code: CodeType) -> tuple[str, ...]:
    cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars
