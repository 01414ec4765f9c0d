"""Copies of code with probes in them, and the tables that relate a copy to its listing.

A probe is a constant that the frame tests before an instruction. When it fires, it has moved the
frame's locals and stack into a suspended frame, and the real one pops what is left and returns.
The `bytecode` package can insert the same, but doesn't say where each instruction went.
"""

from __future__ import annotations

import itertools
from array import array
from types import CodeType
from typing import Any, NamedTuple

from magpy_nb import _C
from magpy_nb.capture.code.bytecode.dialect import jump_if_false, keep_hooked, units_to_throw_at
from magpy_nb.capture.code.bytecode.listing import Listing
from magpy_nb.capture.code.bytecode.raw import Raw, RawHandler, encode

_LAID_OUT = ("co_code", "co_linetable", "co_exceptiontable", "co_stacksize")


class Layout(NamedTuple):
    """The native side reads these by position. The tables are arrays of C ints."""

    code: CodeType | None  # None if it has neither probes nor rewrites
    index_at_unit: bytes  # -1 where no instruction starts
    before_probe: bytes
    after_probe: bytes
    opcode: bytes
    throw: bytes


def lay_out(code: CodeType, listing: Listing, probes: list[_C.Probe]) -> Layout:
    raws, is_rewritten = listing.take_raws(code)
    heads: dict[Raw, Raw] = {}
    probed = None
    if probes or is_rewritten:
        stubs = {
            raws[listing.instructions[probe.index].first_raw]: (len(code.co_consts) + number, probe)
            for number, probe in enumerate(probes)
        }
        instructions, heads = _insert(raws, stubs, empty_tuple=len(code.co_consts) + len(probes))
        fields: dict[str, Any] = encode(instructions, code)
        probed = code.replace(
            co_consts=(*code.co_consts, *probes, ()), co_stacksize=code.co_stacksize + 1, **fields
        )
    firsts = [raws[instruction.first_raw] for instruction in listing.instructions]
    lasts = [instruction.last_raw for instruction in listing.instructions]
    after = [raw.start for raw in firsts]
    before = [heads.get(raw, raw).start for raw in firsts] if heads else after
    index_at_unit = [-1] * raws[-1].end
    for index, unit in enumerate(before):
        index_at_unit[unit] = index
    return Layout(
        probed,
        _table(index_at_unit),
        _table(before),
        _table(after),
        _table([raws[last].unit for last in lasts]),
        _table(units_to_throw_at(raws, lasts, heads)),
    )


def reused_for(layout: Layout, code: CodeType) -> Layout:
    """For other code with the same instructions and positions, as when a cell is run again."""
    if layout.code is None:
        return layout
    fields: dict[str, Any] = {name: getattr(layout.code, name) for name in _LAID_OUT}
    constants = *code.co_consts, *layout.code.co_consts[len(code.co_consts) :]
    return layout._replace(code=code.replace(co_consts=constants, **fields))


def _table(numbers: list[int]) -> bytes:
    return array("i", numbers).tobytes()


def _insert(
    raws: list[Raw], stubs: dict[Raw, tuple[int, _C.Probe]], empty_tuple: int
) -> tuple[list[Raw], dict[Raw, Raw]]:
    heads = {raw: Raw("LOAD_CONST", constant) for raw, (constant, _) in stubs.items()}
    instructions = []
    for raw, following in itertools.zip_longest(raws, raws[1:]):
        if raw.target is not None:
            raw.target = heads.get(raw.target, raw.target)
        if raw.handler is not None:
            target, depth, pushes_lasti = raw.handler
            raw.handler = RawHandler(heads.get(target, target), depth, pushes_lasti)
        if raw in stubs:
            constant, probe = stubs[raw]
            stub = [heads[raw], *jump_if_false(raw)]
            stub += [Raw("POP_TOP") for _ in range(probe.depth)]
            stub += [Raw("LOAD_CONST", constant), Raw("RETURN_VALUE")]
            for part in stub:
                part.position, part.handler = raw.position, raw.handler
            instructions += stub
        # A trace may have been cut at this instruction, and then its callee is a region.
        instructions += keep_hooked(raw, empty_tuple) if following in stubs else [raw]
    return instructions, heads
