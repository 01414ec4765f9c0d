"""Code is decoded, listed and given probes without any change to what it means."""

import argparse
import asyncio.base_events
import dis
import gc
import inspect
import tarfile
import types

import pytest

from magpy_nb import _C
from magpy_nb.capture.code.bytecode.listing import Listing
from magpy_nb.capture.code.bytecode.probes import lay_out
from magpy_nb.capture.code.bytecode.raw import decode, encode


def code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


@pytest.fixture(scope="module")
def corpus():
    modules = argparse, asyncio.base_events, tarfile
    compiled = (compile(inspect.getsource(module), "<corpus>", "exec") for module in modules)
    return [code for module in compiled for code in code_objects(module)]


def test_encoding_gives_back_what_was_decoded(corpus):
    for code in corpus:
        copy = code.replace(**encode(decode(code), code))
        assert copy.co_code == code.co_code
        assert list(copy.co_positions()) == list(code.co_positions())
        assert dis.Bytecode(copy).exception_entries == dis.Bytecode(code).exception_entries


def test_a_listing_gives_the_collector_no_instructions_to_visit(corpus):
    instructions = [one for code in corpus[:100] for one in Listing(code).instructions]
    parts = [part for one in instructions for part in (one, one.second, one.handler)]
    assert any(one.handler for one in instructions) and not any(map(gc.is_tracked, parts))


def test_depths_fit_the_stack(corpus):
    for code in corpus:
        assert all(-1 <= step.depth <= code.co_stacksize for step in Listing(code).instructions)


def test_inactive_probes_change_nothing():
    # Long enough for jumps to need prefixes once the probes are in.
    body = "".join(f"  total += k // {n} if k % {n} else 1 // k\n" for n in range(1, 12))
    names = {}
    exec(f"def run(total=0):\n for k in range(1, 9):\n{body} return total", names)
    run = names["run"]
    expected, listing = run(), Listing(run.__code__)
    probes = []
    for index, instruction in enumerate(listing.instructions):
        probes.append(_C.Probe())
        probes[-1].index, probes[-1].depth = index, instruction.depth
    run.__code__ = lay_out(run.__code__, listing, probes).code
    assert run() == expected


def test_loops_are_found():
    def run(items):
        for item in items:
            while item:
                item -= 1
        for item in items:
            if item:
                return item

    loops = Listing(run.__code__).loops
    assert [loop.can_exit_early for loop in loops] == [False, True, True]
    assert loops[1].header in loops[0]
    assert loops[2].header not in loops[0]
