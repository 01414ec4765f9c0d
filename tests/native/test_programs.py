"""Native programs commit whole or not at all, and their checks are strict."""

import itertools
import math
import operator
import random
from array import array
from collections import OrderedDict

import numpy as np
import pytest

from magpy_nb import _C
from magpy_nb.assemble.program import ProgramWriter
from magpy_nb.ir.steps import Kind, Step


def program_that_divides(trail):
    frames = Step(Kind.FRAMES, None, ())
    writer = ProgramWriter(frames)
    divisor = writer.call(_C.item_at, frames, 0)
    writer.check(_C.has_type, divisor, int)
    guards_end = len(writer.steps)
    writer.on_failure(trail.append, "undone last")
    writer.on_failure(trail.append, "undone first")
    quotient = writer.call(operator.floordiv, 6, divisor)
    commit = len(writer.steps)
    writer.add(Step(Kind.EFFECT, trail.append, (quotient,)))
    return writer.finish(guards_end, commit, quotient)


@pytest.mark.parametrize(
    "divisor, outcome, trail",
    [(2, (-1, 3), [3]), (2.0, (1, 2.0), []), (0, (4, 6), ["undone first", "undone last"])],
)
def test_commit_miss_and_undo(divisor, outcome, trail):
    seen = []
    assert program_that_divides(seen).run([divisor], None) == outcome
    assert seen == trail


def test_check_runs_only_the_guards():
    seen = []
    assert program_that_divides(seen).check([0]) == (-1, None)
    assert seen == []


def program_that_checks_entries(is_read_again):
    """The native side runs such an entry and its checks as one step, unless it is used again."""
    frames = Step(Kind.FRAMES, None, ())
    writer = ProgramWriter(frames)
    attributes = writer.call(_C.item_at, frames, 0)
    forward = writer.call(_C.dict_entry, attributes, "forward")
    writer.check(_C.is_same, forward, _C.MISSING)
    hooks = writer.call(_C.dict_entry, attributes, "hooks")
    writer.check(_C.has_type, hooks, OrderedDict)
    size = writer.call(_C.size_of, hooks)
    writer.check(_C.is_falsy, size)
    guards_end = len(writer.steps)
    result = writer.call(_C.make_tuple, forward, hooks, size) if is_read_again else None
    return writer.finish(guards_end, len(writer.steps), result)


@pytest.mark.parametrize("is_read_again", [False, True])
@pytest.mark.parametrize(
    "attributes, failure",
    [
        ({"hooks": OrderedDict(), "forward": len}, (2, len)),
        ({}, (4, _C.MISSING)),
        ({"hooks": {}}, (4, {})),
        ({"hooks": OrderedDict(a=1)}, (6, 1)),
        ([], (1, [])),
    ],
)
def test_checks_of_an_entry_fail_one_by_one(is_read_again, attributes, failure):
    program = program_that_checks_entries(is_read_again)
    assert program.run([attributes], None) == failure
    result = (_C.MISSING, OrderedDict(), 0) if is_read_again else None
    assert program.run([{"hooks": OrderedDict()}], None) == (-1, result)


@pytest.mark.parametrize("words", [[0, 1, 0, 9], [0, 5, 0], [0, -1, 0], [0]])
def test_malformed_program_is_refused(words):
    with pytest.raises(ValueError, match="malformed"):
        _C.Program((len,), array("i", words).tobytes(), 0, 1, 0)


@pytest.mark.parametrize("a, b", [(1, 1.0), (1, True), (0.0, -0.0), ((0, 1), (0, 1.0)), (0j, -0j)])
def test_equal_is_not_enough(a, b):
    assert not _C.is_equal(a, b)


def test_nan_is_itself():
    assert _C.is_equal((float("nan"), "a"), (math.nan, "a"))


def test_distinct_and_disjoint():
    objects = [[] for _ in range(100)]
    assert _C.are_distinct(*objects)
    assert not _C.are_distinct(*objects, objects[57])
    assert _C.are_disjoint(1, 0, 8, 8, 8, 10, 8)
    assert not _C.are_disjoint(2, 0, 8, 8, 8, 10, 8)


def test_disjoint_ranges_in_any_order():
    generator = random.Random(0)
    for _ in range(2000):
        ranges = [(generator.randrange(40), generator.randrange(5)) for _ in range(5)]
        written = generator.randrange(6)
        overlaps = any(
            start < other + other_size and other < start + size
            for at, (start, size) in enumerate(ranges[:written])
            for other, other_size in ranges[at + 1 :]
        )
        assert _C.are_disjoint(written, *itertools.chain(*ranges)) is not overlaps


def test_bytes_in_reach():
    array, cycle = np.ones(10, np.uint8), []
    cycle += cycle, {"a": (array,)}
    assert _C.reachable_bytes((np.ndarray,), None, array) == 10
    assert _C.reachable_bytes((np.ndarray,), cycle, cycle) == 10
    assert _C.reachable_bytes((np.ndarray,), lambda: array, [[] for _ in range(50_000)]) == 0
