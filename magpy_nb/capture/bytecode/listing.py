"""The normaliser: one list of instructions, with stack depths and loops, for any version."""

from __future__ import annotations

import dis
import itertools
import sys
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from magpy_nb.capture.bytecode.raw import Raw, decode

_IS_311 = sys.version_info[:2] == (3, 11)

JUMP_IF_FALSE = "POP_JUMP_FORWARD_IF_FALSE" if _IS_311 else "POP_JUMP_IF_FALSE"

_SILENT = frozenset({"RESUME", "END_FOR"})  # these send no event
_CALL_PREFIXES = frozenset({"KW_NAMES", "PRECALL"})
_RETURNS = frozenset({"RETURN_VALUE", "RETURN_CONST"})
_NO_FALL_THROUGH = _RETURNS | {
    "RAISE_VARARGS",
    "RERAISE",
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "JUMP_BACKWARD_NO_INTERRUPT",
}
_SYNONYMS = {
    "JUMP_FORWARD": "JUMP",
    "JUMP_BACKWARD": "JUMP",
    "JUMP_BACKWARD_NO_INTERRUPT": "JUMP",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_CLOSURE": "LOAD_FAST",
    **{
        f"POP_JUMP_{direction}_IF_{test}": f"POP_JUMP_IF_{test}"
        for direction in ("FORWARD", "BACKWARD")
        for test in ("TRUE", "FALSE", "NONE", "NOT_NONE")
    },
}
_INTRINSICS = {1: "PRINT_EXPR", 2: "IMPORT_STAR", 5: "UNARY_POSITIVE", 6: "LIST_TO_TUPLE"}
_NAMED = frozenset(dis.opname[opcode] for opcode in dis.hasname)
_OPERATORS = [symbol for _, symbol in dis._nb_ops]  # type: ignore[attr-defined]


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


class Listing:
    def __init__(self, code: CodeType) -> None:
        raws = decode(code)
        first = next(n for n, raw in enumerate(raws) if raw.name == "RESUME")
        depths = _stack_depths(raws, first, through_handlers=True)
        self.instructions: list[Instruction] = []
        index_of: dict[Raw, int] = {}
        start = None
        for number, raw in enumerate(raws[first:], first):
            index_of[raw] = len(self.instructions)
            if raw.name in _SILENT:
                continue
            start = number if start is None else start
            if raw.name not in _CALL_PREFIXES:
                name, arg = _normalise(code, raw, raws[start])
                depth = depths.get(raws[start], -1)
                self.instructions.append(Instruction(name, arg, start, number, raw.unit, depth))
                start = None
        for instruction in self.instructions:
            raw = raws[instruction.last_raw]
            if raw.target is not None:
                instruction.target = index_of[raw.target]
            if raw.handler is not None:
                instruction.handler = Handler(index_of[raw.handler.target], *raw.handler[1:])

        # The variables of inlined comprehensions get their cells only once those start.
        made_first = {raw.arg for raw in raws[:first] if raw.name == "MAKE_CELL"}
        self.late_cells = {raw.arg for raw in raws if raw.name == "MAKE_CELL"} - made_first

        # Handlers may be placed last and jump back, which makes no loop.
        usual = _stack_depths(raws, first, through_handlers=False)
        self.loops = self._find_loops({index_of[raw] for raw in usual})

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
                inlined = instructions[index - 1].name == "SWAP"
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


def _normalise(code: CodeType, raw: Raw, first: Raw) -> tuple[str, Any]:
    name, arg = _SYNONYMS.get(raw.name, raw.name), raw.arg
    if name == "CALL":
        return name, (arg, code.co_consts[first.arg] if first.name == "KW_NAMES" else ())
    if name == "CALL_INTRINSIC_1":
        return _INTRINSICS.get(arg, name), None
    if name == "LOAD_GLOBAL":
        return name, (code.co_names[arg >> 1], bool(arg & 1))
    if name == "LOAD_SUPER_ATTR":
        return name, (code.co_names[arg >> 2], bool(arg & 1), bool(arg & 2))
    if name == "LOAD_ATTR" and not _IS_311:
        return "LOAD_METHOD" if arg & 1 else name, code.co_names[arg >> 1]
    if name == "COMPARE_OP":
        return name, dis.cmp_op[arg if _IS_311 else arg >> 4]
    if name == "BINARY_OP":
        return name, _OPERATORS[arg]
    if name == "SEND":
        return name, not _IS_311  # whether END_SEND removes the receiver
    return name, code.co_names[arg] if name in _NAMED else arg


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
        if raw.target is not None:
            pending.append((raw.target, depth + dis.stack_effect(opcode, arg, jump=True)))
        if raw.name not in _NO_FALL_THROUGH and raw in following:
            pending.append((following[raw], depth + dis.stack_effect(opcode, arg, jump=False)))
    return depths


def slot_names(code: CodeType) -> tuple[str, ...]:
    cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars
