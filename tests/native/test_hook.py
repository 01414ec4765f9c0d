"""The hook, probes and resuming, under a driver that only resumes."""

import sys
import threading
import traceback
import weakref

import pytest
from harness import compile_source

from magpy_nb import _C
from magpy_nb.capture.code.routines import routine_of
from magpy_nb.ir.frames import CODE, INDEX, SLOTS


def define(source):
    names = {}
    exec(compile_source(source), names)
    return names["run"]


class Driver:
    def __init__(self, visit=lambda frames: None):
        self.visit = visit
        self.stops = []

    def __call__(self, frames, options):
        while True:
            self.stops.append([frame[CODE].co_name for frame in frames])
            self.visit(frames)
            result = _C.resume(frames, None, True, False)
            if result is not _C.LEFT:
                return result

    def call(self, function, *args):
        return _C.call_hooked((self, None, 1), function, args, {})


LOOP = """
    def run(count):
        total = 0
        try:
            for turn in range(count):
                total += 10 // (3 - turn) if turn < 4 else 0
        finally:
            total += 1
        return total
"""


def test_each_turn_of_a_loop_reaches_the_driver():
    driver, run = Driver(), define(LOOP)
    assert driver.call(run, 3) == run(3)
    assert driver.stops == [["run"]] * 4
    assert not _C.is_installed()


def test_driver_can_change_the_frame():
    def double_the_count(frames):
        if frames[0][INDEX] == 0:
            frames[0][SLOTS] *= 2

    run = define(LOOP)
    assert Driver(double_the_count).call(run, 1) == run(2)


def test_traceback_has_only_the_users_frames():
    with pytest.raises(ZeroDivisionError) as caught:
        _C.call_hooked((lambda frames, _: Driver()(frames, None), None, 1), define(LOOP), (5,), {})
    last = traceback.extract_tb(caught.tb)[-1]
    assert (last.name, last.line) == ("run", "total += 10 // (3 - turn) if turn < 4 else 0")


def test_drivers_exception_is_thrown_into_the_frames():
    def interrupt(frames):
        if frames[0][INDEX]:
            raise KeyboardInterrupt

    run = define("""
        def run():
            try:
                for _ in range(3):
                    pass
            except KeyboardInterrupt:
                return "caught"
    """)
    assert Driver(interrupt).call(run) == "caught"


def test_frames_do_not_nest_as_a_loop_turns():
    run = define("""
        import traceback
        def run():
            depths = set()
            for _ in range(50):
                depths.add(len(traceback.extract_stack()))
            return len(depths)
    """)
    assert Driver().call(run) == 1


def test_locals_are_owned_by_the_frame_alone():
    class Payload:
        pass

    run = define("""
        def run(make, reference):
            held = make()
            watcher = reference(held)
            for _ in range(2):
                held = None
            return watcher()
    """)
    assert Driver().call(run, Payload, weakref.ref) is None


def test_references_are_not_leaked():
    run, token = define("def run(a):\n for _ in range(3):\n  b = lambda: a\n return b()"), object()
    Driver().call(run, token)
    before = sys.getrefcount(token)
    for _ in range(100):
        assert Driver().call(run, token) is token
    assert sys.getrefcount(token) == before


def test_other_threads_are_left_alone():
    run, driver, results = define(LOOP), Driver(), []

    def in_thread(frames):
        if len(driver.stops) == 1:
            thread = threading.Thread(target=lambda: results.append(run(3)))
            thread.start()
            thread.join()

    driver.visit = in_thread
    driver.call(run, 0)
    assert (results, len(driver.stops)) == ([run(3)], 1)


def test_recursion_is_no_shallower_than_without_the_hook():
    run = define("def run(n):\n return n and 1 + run(n - 1)")
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(60_000)
    try:
        assert Driver().call(run, 50_000) == 50_000
    finally:
        sys.setrecursionlimit(limit)


def test_a_debuggers_tracer_turns_regions_off():
    run, driver, previous = define(LOOP), Driver(), sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        result = driver.call(run, 2)
    finally:
        sys.settrace(previous)
    assert (result, driver.stops) == (run(2), [])


def test_equal_code_is_one_routine():
    assert routine_of(define(LOOP).__code__) is routine_of(define("\n" + LOOP).__code__)
    one, other = (define(f"def run(): return {number}").__code__ for number in ("1", "1.0"))
    assert routine_of(one) is not routine_of(other)


def test_resume_refuses_what_is_no_frame():
    def resume_garbage(frames, options):
        return _C.resume([[1, 2, 3]], None, True, False)

    with pytest.raises(TypeError, match="suspended frame"):
        _C.call_hooked((resume_garbage, None, 1), define(LOOP), (1,), {})


def test_interrupt_while_frames_are_being_resumed_reaches_their_handlers():
    run = define("""
        def run(trail):
            try:
                for _ in "ab":
                    pass
            finally:
                trail.append("cleaned up")
    """)
    site, trail = _C.site_of(run.__code__), []
    make_layout = site.make_layout

    def interrupted(code):
        site.make_layout = make_layout
        raise KeyboardInterrupt

    def spoil_the_layout(frames):
        if frames[0][INDEX]:
            site.layout, site.make_layout = None, interrupted

    with pytest.raises(KeyboardInterrupt):
        Driver(spoil_the_layout).call(run, trail)
    assert trail == ["cleaned up"]


def test_exception_that_is_thrown_in_finds_the_handler_of_its_instruction():
    run = define("""
        def run(trail):
            try:
                trail.append(1)
            except KeyboardInterrupt:
                return "caught"
            trail.append(2)
    """)
    instructions = routine_of(run.__code__).listing.instructions
    outcomes = []
    for index, instruction in enumerate(instructions):
        if instruction.depth == 0 and instruction.name == "LOAD_FAST":

            def interrupt(frames):
                frames[0][INDEX] = index
                raise KeyboardInterrupt

            try:
                outcomes.append(Driver(interrupt).call(run, []))
            except KeyboardInterrupt:
                outcomes.append("raised")
    assert outcomes == ["caught", "raised"]


@pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="needs sys.monitoring")
def test_a_debugger_that_monitors_turns_regions_off():
    run, driver = define(LOOP), Driver()
    sys.monitoring.use_tool_id(sys.monitoring.DEBUGGER_ID, "debugger")
    try:
        result = driver.call(run, 2)
    finally:
        sys.monitoring.free_tool_id(sys.monitoring.DEBUGGER_ID)
    assert (result, driver.stops) == (run(2), [])
    assert driver.call(run, 0) == run(0) and driver.stops == [["run"]]


def test_frame_can_be_suspended_before_every_instruction():
    """Also in a `with` block's handler, whose stack holds an offset that may be no object."""
    run = define("""
        class Untraced:
            def __enter__(self): return 2
            def __exit__(self, kind, error, traceback):
                error.__traceback__ = None  # It would hold the frame, which then stays put.
        def run(items):
            squares = []
            for item in items[:2]:
                squares += [f"{k * k!r:>2}" for k in [item, 9] if not k > 2]
            try:
                with Untraced() as two:
                    squares.append(max(*items, two, key=lambda k=0, *, sign=-1: sign * k))
                    raise KeyError(any(k for k in items[1:]))
            except KeyError as error:
                return squares, error.args
    """)
    routine, names = routine_of(run.__code__), set()
    instructions = routine.listing.instructions
    for index, instruction in enumerate(instructions):
        if instruction.depth >= 0:
            routine.add_probe(index).active = 1

    def note(frames):
        if frames[-1][CODE] is run.__code__:
            names.add(instructions[frames[-1][INDEX]].name)

    assert Driver(note).call(run, [1, 2, 3]) == run([1, 2, 3]) == ([" 1", " 4", 1], (True,))
    assert names >= {"FOR_ITER", "MAKE_FUNCTION", "BEFORE_WITH", "RERAISE", "CALL_FUNCTION_EX"}
