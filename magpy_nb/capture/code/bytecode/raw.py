"""CPython's own instructions: decoding a code object, and encoding one again."""

from __future__ import annotations

import dis
import itertools
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

from magpy_nb.ir.quick import quick_to_make

_JUMPS = frozenset(dis.hasjrel)
_LONG_LOCATION, _NO_LOCATION = 14, 15


class RawHandler(NamedTuple):
    target: Raw
    depth: int
    pushes_lasti: bool


@quick_to_make
@dataclass(eq=False, slots=True)
class Raw:
    name: str
    arg: int = 0
    caches: int = 0
    # In code units: where its EXTENDED_ARG prefixes start, and where its opcode is.
    start: int = 0
    unit: int = 0
    position: int = 0  # the unit of the decoded code that has its place in the source
    target: Raw | None = None
    handler: RawHandler | None = None

    @property
    def end(self) -> int:
        return self.unit + 1 + self.caches


def new_raw(name: str, arg: int = 0, *, beside: Raw) -> Raw:
    """An instruction to insert, with the place in the source and the handler of its neighbour."""
    sizes = vars(dis)["_inline_cache_entries"]
    caches = sizes[dis.opmap[name]] if isinstance(sizes, list) else sizes.get(name, 0)
    return Raw(name, arg, caches, beside.start, beside.unit, beside.position, None, beside.handler)


def decode(code: CodeType) -> list[Raw]:
    instructions, jumps = [], []
    opcodes, arguments, names = code.co_code[::2], code.co_code[1::2], dis.opname
    units = list(itertools.compress(itertools.count(), opcodes))  # The opcode of a cache is 0.
    prefix = start = 0
    for unit, end in itertools.pairwise([*units, len(opcodes)]):
        opcode, arg = opcodes[unit], prefix | arguments[unit]
        if opcode == dis.EXTENDED_ARG:
            prefix = arg << 8
            continue
        instructions.append(Raw(names[opcode], arg, end - unit - 1, start, unit, unit))
        if opcode in _JUMPS:
            jumps.append(instructions[-1])
        prefix, start = 0, end

    starting_at = {raw.start: raw for raw in instructions}
    for raw in jumps:
        is_backward = "BACKWARD" in raw.name or raw.name == "END_ASYNC_FOR"
        raw.target = starting_at[raw.end + (-raw.arg if is_backward else raw.arg)]
    for entry in vars(dis)["_parse_exception_table"](code):
        handler = RawHandler(starting_at[entry.target // 2], entry.depth, entry.lasti)
        for raw in filter(None, map(starting_at.get, range(entry.start // 2, entry.end // 2))):
            raw.handler = handler
    return instructions


def encode(instructions: list[Raw], decoded: CodeType) -> dict[str, bytes]:
    """Places the instructions, and gives the fields for `decoded.replace`."""
    _place(instructions)
    data = bytearray(2 * instructions[-1].end)
    for raw in instructions:
        at, arg = 2 * raw.unit, raw.arg
        data[at], data[at + 1] = dis.opmap[raw.name], arg & 255
        while at > 2 * raw.start:
            at, arg = at - 2, arg >> 8
            data[at], data[at + 1] = dis.EXTENDED_ARG, arg & 255
    return {
        "co_code": bytes(data),
        "co_linetable": _line_table(instructions, decoded),
        "co_exceptiontable": _exception_table(instructions),
    }


def _place(instructions: list[Raw]) -> None:
    # A longer jump may need one more prefix, which moves everything after it.
    prefixes = dict.fromkeys(instructions, 0)
    may_be_long = [raw for raw in instructions if raw.target is not None or raw.arg > 255]
    settled = False
    while not settled:
        unit = 0
        for raw, count in prefixes.items():
            raw.start, raw.unit = unit, unit + count
            unit += count + 1 + raw.caches
        settled = True
        for raw in may_be_long:
            if raw.target is not None:
                raw.arg = abs(raw.target.start - raw.end)
            needed = max(raw.arg.bit_length() - 1, 0) // 8
            if needed > prefixes[raw]:
                prefixes[raw], settled = needed, False


def _line_table(instructions: list[Raw], decoded: CodeType) -> bytes:
    table, positions, line = bytearray(), list(decoded.co_positions()), decoded.co_firstlineno
    for raw in instructions:
        first, last, column, end_column = positions[raw.position]
        units = raw.end - raw.start
        while units > 0:
            form = _NO_LOCATION if first is None else _LONG_LOCATION
            table.append(128 | form << 3 | (7 if units > 8 else units - 1))
            units -= 8
            if first is None:
                continue
            for number in (
                (first - line) << 1 if first >= line else (line - first) << 1 | 1,
                last - first if last and last > first else 0,
                0 if column is None else column + 1,
                0 if end_column is None else end_column + 1,
            ):
                while number >= 64:
                    table.append(64 | number & 63)
                    number >>= 6
                table.append(number)
            line = first
    return bytes(table)


def _exception_table(instructions: list[Raw]) -> bytes:
    ranges: list[tuple[int, int, RawHandler]] = []
    for raw in instructions:
        if raw.handler is None:
            continue
        if ranges and ranges[-1][1:] == (raw.start, raw.handler):
            ranges[-1] = ranges[-1][0], raw.end, raw.handler
        else:
            ranges.append((raw.start, raw.end, raw.handler))

    table = bytearray()
    for start, end, (target, depth, pushes_lasti) in ranges:
        entry = len(table)
        for number in (start, end - start, target.start, depth << 1 | pushes_lasti):
            for shift in range(max(number.bit_length() - 1, 0) // 6, -1, -1):
                table.append(number >> 6 * shift & 63 | (64 if shift else 0))
        table[entry] |= 128
    return bytes(table)
