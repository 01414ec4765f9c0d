"""Native programs commit whole or not at all, and their checks are strict."""

import math
import operator
from array import array

import pytest

from magpy_nb import _C
from magpy_nb.compiler.program import ProgramWriter
from magpy_nb.trace.steps import Kind, Step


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
