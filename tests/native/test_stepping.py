"""Native shortcuts for simple instructions give the very trace that their handlers give."""

import dataclasses
import gc
import weakref

import pytest

import magpy_nb
from magpy_nb import _C
from magpy_nb.capture.tracer import monitor
from magpy_nb.capture.tracer.instructions import HANDLERS
from magpy_nb.ir.quick import quick_to_make
from magpy_nb.ir.steps import Kind, Step
from magpy_nb.runtime import capturing
from tests.harness import Pair

PROGRAMS = {
    "branches": """
flag, nothing, count = True, None, 3
def pick(a, b=None, c=False):
    if b is None and not c:
        a, b = 1.5, a
    return a if c is not None and flag else b
def run():
    y = x
    for turn in range(count):
        if nothing is not None or turn == 1:
            continue
        y = y * pick(turn) + pick(y, y, True)
    return y
""",
    "a cut in a loop": """
import time
def run():
    y = x
    for item in (one for one in [x + 1, x + 2]):
        y = y + item
    z = [y.sin(), time.time() > 0, y][0]
    del y
    return z * 2
""",
    "training": """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
optimiser = torch.optim.Adam(model.parameters())
def run():
    optimiser.zero_grad()
    model(x).sum().backward()
    optimiser.step()
""",
}


def outline(trace):
    steps = [*trace.steps, *trace.builds, *trace.effects]
    names = [getattr(step.function, "__name__", None) for step in steps]
    return trace.instructions, names, [(step.kind, len(step.args)) for step in steps]


def capture(source, patch):
    """The outlines of its traces, and how many instructions were left to Python."""
    magpy_nb.reset()
    outlines, executed, assemble = [], [], capturing.assemble
    patch.setattr(capturing, "assemble", lambda *a: outlines.append(outline(a[0])) or assemble(*a))
    for name, handler in HANDLERS.items():
        patch.setitem(HANDLERS, name, lambda *a, run=handler: executed.append(None) or run(*a))
    Pair(source).run(4)
    assert magpy_nb.stats().hits >= 2
    return outlines, len(executed)


@pytest.mark.parametrize("name", PROGRAMS)
def test_shortcuts_change_no_trace(name):
    class Unknown(monitor.Recorder):
        """The native side takes shortcuts only for the class that it was given."""

    with pytest.MonkeyPatch.context() as patch:
        quick, few = capture(PROGRAMS[name], patch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(monitor, "Recorder", Unknown)
        slow, many = capture(PROGRAMS[name], patch)
    assert quick == slow and few < many


def test_a_long_chain_of_steps_is_freed_without_the_collector():
    def function():
        pass

    step, reference = Step(Kind.HOST, function, ()), weakref.ref(function)
    for _ in range(200_000):
        step = Step(Kind.HOST, abs, (step,))
    assert not gc.is_tracked(step)
    del step, function
    assert reference() is None


def test_a_class_that_is_quick_to_make_takes_the_calls_that_it_took():
    @quick_to_make
    @dataclasses.dataclass(frozen=True, slots=True)
    class Point:
        y: int
        x: int = 2

    made = Point(1), Point(1, 2), Point(1, x=2), Point(x=2, y=1), dataclasses.replace(Point(0), y=1)
    assert {(one.y, one.x) for one in made} == {(1, 2)}
    for arguments in (), (1, 2, 3):
        with pytest.raises(TypeError):
            Point(*arguments)


def test_text_keys_are_told_from_others():
    class Text(str):
        pass

    emptied = {1: 1, "a": 1}
    del emptied[1]
    assert all(map(_C.has_text_keys, [{}, {"a": 1}, emptied, vars(Text())]))
    assert not any(map(_C.has_text_keys, [{"a": 1, 1: 1}, {Text("a"): 1}]))
