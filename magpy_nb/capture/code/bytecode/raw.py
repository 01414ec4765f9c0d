"""CPython's own instructions: decoding a code object, and encoding one again."""

from __future__ import annotations

import dis
from dataclasses import dataclass
from types import CodeType
from typing import NamedTuple

Position = tuple[int | None, int | None, int | None, int | None]

_CACHE = dis.opmap["CACHE"]
_JUMPS = frozenset(dis.hasjrel)
_LONG_LOCATION, _NO_LOCATION = 14, 15


class RawHandler(NamedTuple):
    target: Raw
    depth: int
    pushes_lasti: bool


@dataclass(eq=False, slots=True)
class Raw:
    name: str
    arg: int = 0
    caches: int = 0
    # In code units: where its EXTENDED_ARG prefixes start, and where its opcode is.
    start: int = 0
    unit: int = 0
    target: Raw | None = None
    handler: RawHandler | None = None
    position: Position = (None, None, None, None)

    @property
    def end(self) -> int:
        return self.unit + 1 + self.caches


def new_raw(name: str, arg: int = 0, *, beside: Raw) -> Raw:
    """An instruction to insert, with the place in the source and the handler of its neighbour."""
    sizes = vars(dis)["_inline_cache_entries"]
    caches = sizes.get(name, 0) if isinstance(sizes, dict) else sizes[dis.opmap[name]]
    return Raw(name, arg, caches, beside.start, beside.unit, None, beside.handler, beside.position)


def decode(code: CodeType) -> list[Raw]:
    instructions: list[Raw] = []
    data, positions = code.co_code, list(code.co_positions())
    prefix = start = 0
    for unit, (opcode, byte) in enumerate(zip(data[::2], data[1::2], strict=True)):
        if opcode == dis.EXTENDED_ARG:
            prefix = (prefix | byte) << 8
            continue
        if opcode == _CACHE:
            instructions[-1].caches += 1
        else:
            name = dis.opname[opcode]
            instructions.append(Raw(name, prefix | byte, 0, start, unit, position=positions[unit]))
        prefix, start = 0, unit + 1

    starting_at = {raw.start: raw for raw in instructions}
    for raw in instructions:
        if dis.opmap[raw.name] in _JUMPS:
            is_backward = "BACKWARD" in raw.name or raw.name == "END_ASYNC_FOR"
            raw.target = starting_at[raw.end + (-raw.arg if is_backward else raw.arg)]
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        handler = RawHandler(starting_at[entry.target // 2], entry.depth, entry.lasti)
        for unit in range(entry.start // 2, entry.end // 2):
            if unit in starting_at:
                starting_at[unit].handler = handler
    return instructions


def encode(instructions: list[Raw], first_line: int) -> dict[str, bytes]:
    """Places the instructions, and gives the fields for `code.replace`."""
    _place(instructions)
    data = bytearray()
    for raw in instructions:
        for shift in range(raw.unit - raw.start, 0, -1):
            data += bytes((dis.EXTENDED_ARG, raw.arg >> 8 * shift & 255))
        data += bytes((dis.opmap[raw.name], raw.arg & 255)) + bytes(2 * raw.caches)
    return {
        "co_code": bytes(data),
        "co_linetable": _line_table(instructions, first_line),
        "co_exceptiontable": _exception_table(instructions),
    }


def _place(instructions: list[Raw]) -> None:
    # A longer jump may need one more prefix, which moves everything after it.
    prefixes = dict.fromkeys(instructions, 0)
    settled = False
    while not settled:
        unit = 0
        for raw in instructions:
            raw.start, raw.unit = unit, unit + prefixes[raw]
            unit = raw.end
        settled = True
        for raw in instructions:
            if raw.target is not None:
                raw.arg = abs(raw.target.start - raw.end)
            needed = max(raw.arg.bit_length() - 1, 0) // 8
            if needed > prefixes[raw]:
                prefixes[raw], settled = needed, False


def _line_table(instructions: list[Raw], line: int) -> bytes:
    table = bytearray()

    def write(number: int) -> None:
        while number >= 64:
            table.append(64 | number & 63)
            number >>= 6
        table.append(number)

    for raw in instructions:
        first, last, column, end_column = raw.position
        for start in range(raw.start, raw.end, 8):
            form = _NO_LOCATION if first is None else _LONG_LOCATION
            table.append(128 | form << 3 | min(raw.end - start, 8) - 1)
            if first is not None:
                write((first - line) << 1 if first >= line else (line - first) << 1 | 1)
                write(max((last or first) - first, 0))
                write(0 if column is None else column + 1)
                write(0 if end_column is None else end_column + 1)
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
