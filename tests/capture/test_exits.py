"""Where a trace ends, the interpreter takes over in rebuilt frames, and later hands back."""

import pytest
from harness import Pair, check, explanations

import magpy_nb
from magpy_nb.capture.tracer import loops


def test_unknown_call_in_nested_frames():
    check(
        """
        def inner(t):
            with torch.no_grad():
                try:
                    return t.sin() * (1 + 0 * os.getpid())
                finally:
                    trail.append(t.shape)
        def middle(t):
            return [t, inner(t + 1) * 2]
        trail = []
        def run():
            return middle(x * 2)[1] - 1
    """,
        graphs=2,
        breaks=1,
    )
    assert explanations()[-1] == "getpid() can't be seen into"


def test_unknown_call_outside_the_tensor_work_is_no_break():
    check("""
        def work(t):
            os.getpid()
            y = t * 2
            os.getpid()
            return y
        def run():
            return work(x)
    """)


def test_unknown_call_may_change_what_was_read():
    check(
        """
        import heapq
        queue = [1]
        def run():
            y = x * len(queue)
            heapq.heappush(queue, 0)
            y = y * len(queue)
            heapq.heappop(queue)
            return y
    """,
        graphs=2,
        breaks=1,
    )


def test_error_from_an_unknown_call_has_the_users_traceback():
    pair = Pair("""
        path = "."
        def inner(t):
            os.stat(path)
            return t * 2
        def run():
            return inner(x + 1)
    """)
    pair.run(2).change("path = 'no such file'").run(2, raises=FileNotFoundError)
    assert [name for name, _ in pair.error[2]] == ["run", "inner"]
    pair.expect(hits=3, graphs=2, breaks=1)


def test_error_from_an_unknown_call_reaches_an_outer_handler():
    check(
        """
        def inner(t):
            y = t + 1
            os.stat("no such file")
        def run():
            try:
                inner(x)
            except OSError as error:
                return x * 2, error.errno
    """,
        graphs=2,
        breaks=1,
    )


def test_frames_are_real_to_those_who_read_them():
    check("""
        import sys
        def inner(t):
            y = t * 2
            caller = sys._getframe(1).f_code.co_name, sys._getframe(1).f_lineno
            return sorted(locals()), caller, eval("y")
        def run():
            return inner(x + 1)
    """)


@pytest.mark.parametrize(
    "use",
    [
        "Made(y).t",
        "next(work(y) for _ in 'a')",
        "sorted([1], key=lambda _: work(y).dim()) and y",
        "Made.__new__(Made).lazy",
    ],
)
def test_unknown_call_in_a_frame_that_cannot_be_resumed(use):
    Pair(f"""
        def work(t):
            os.getpid()
            return t.sin()
        class Made:
            def __init__(self, t): self.t = work(t)
            lazy = property(lambda self: work(x))
        def run():
            y = x + 1
            return {use} * 2
    """).run(4)
    stats = magpy_nb.stats()
    assert (stats.graphs, stats.breaks, stats.misses) == (3, 1, 2)


def test_unknown_call_while_an_exception_is_handled():
    check(
        """
        import sys, traceback
        def run():
            y = x + 1
            try:
                {}["k"]
            except KeyError:
                name = traceback.format_exc(0)
            return y * 2, name, sys.exc_info()[0]
    """,
        graphs=2,
        breaks=1,
    )


@pytest.mark.parametrize("header", ["for _ in range(10):", "while (n := n + 1) <= 10:"])
def test_loop_with_an_unknown_call_is_replayed_by_the_turn(header):
    Pair(f"""
        def run():
            y, n = x, 0
            {header}
                y = y * 2
                os.getpid()
            return y
    """).run(2).expect(hits=18)


def test_long_loop_is_replayed_by_the_turn(monkeypatch):
    monkeypatch.setattr(loops, "MAX_OPERATIONS", 10)
    Pair("""
        def run():
            y = x
            for k in range(50):
                y = y * 0.5 + k
            return y
    """).run(2).expect(hits=47 + 50)


@pytest.mark.parametrize(
    "header",
    ["for _ in range(600):", "for _ in reversed([0] * 600):", "while len(ys) < 600:"],
)
def test_a_loop_that_will_be_too_long_is_rolled_after_a_few_turns(monkeypatch, header):
    lengths, check_budget = [], loops._check_budget

    def noting(r, *rest):
        lengths.append(r.operations)
        check_budget(r, *rest)

    monkeypatch.setattr(loops, "MAX_OPERATIONS", 500)
    monkeypatch.setattr(loops, "_check_budget", noting)
    Pair(f"""
        @torch.no_grad()
        def run():
            ys = [x]
            {header}
                ys.append(x.sin())
            return ys[-1]
    """).run(1)
    assert 0 < max(lengths) < 60 and magpy_nb.stats().hits > 530


def test_a_few_layers_are_unrolled_though_the_first_are_large(monkeypatch):
    monkeypatch.setattr(loops, "MAX_OPERATIONS", 20)
    check("""
        layers = [lambda y: y.sin().cos().sin().cos()] * 2 + [torch.tanh] * 9
        def run():
            y = x
            for layer in layers:
                y = layer(y)
            return y
    """)


def test_loop_that_ends_on_a_tensors_value():
    pair = Pair("""
        def run():
            y = x + 1
            for turn in itertools.count():
                y = y / 2
                if y.max() < 0.01:
                    break
            return y, turn
    """)
    pair.run(1).change("x *= 50").run(1)
    stats = magpy_nb.stats()
    assert (stats.graphs, stats.misses, stats.breaks) == (2, 2, 0)
    assert stats.hits > 20


def test_loop_over_a_generator_from_outside():
    Pair("""
        trail = []
        def batches():
            for k in range(5):
                trail.append(k)
                yield torch.full((4,), float(k))
        def run():
            total = x
            for batch in _source:
                total = total + batch
                trail.append("step")
            return total
        _source = batches()
    """).run(1).expect(hits=4)


def test_error_in_a_replayed_loop():
    pair = Pair("""
        rows = [torch.tensor([k]) for k in (0, 1, 2, 3, 9, 0)]
        def run():
            for row in rows:
                os.getpid()
                x.add_(1)
                x.add_(x[row])
    """)
    pair.run(2, raises=IndexError)
    assert magpy_nb.stats().hits == 6


def test_recursion_deeper_than_the_hook_goes():
    Pair("""
        def down(t, n):
            return t if n == 0 else down(t + 1, n - 1)
        def run():
            return down(x, 600)
    """).run(3)
    assert magpy_nb.stats().hits >= 2


def test_code_without_tensors_leaves_no_trace():
    Pair("def run():\n return sum(k * k for k in range(100_000))").run(3).expect(hits=0, graphs=0)
    assert magpy_nb.stats().misses == 0


@pytest.mark.parametrize(
    "expression",
    [
        "list(reversed(collections.OrderedDict(a=1, b=2).items()))",
        "list(map(next, [iter([1]), iter([])]))",
        "isinstance(OSError(2, ''), FileNotFoundError)",
        "(lambda items: (items.sort(key=lambda k: k * len(items)), items))([2, 1])",
        "(lambda items: (items.append(items), str(items)))([])",
        "functools.reduce(lambda inner, _: [inner], range(900), []) and 1",
        "functools.reduce(lambda view, _: view[:], range(600), x)",
        "[1].__len__()",
        "(lambda size: size())([1].__len__)",
    ],
)
def test_corner_of_a_builtin(expression):
    Pair(f"def run():\n return x * 2, {expression}").run(3)
    assert magpy_nb.stats().hits == 2 or reason_for_giving_up().startswith("the trace passed")


def reason_for_giving_up():
    return magpy_nb.stats().to_frame("regions")["reason"][0]


def test_set_up_on_first_use_does_not_split_a_loop_for_good():
    pair = Pair("""
        cache = {}
        def scale():
            if "scale" not in cache:
                cache["scale"] = len(os.listdir(os.sep)) * 0 + 2
            return cache["scale"]
        def run():
            y = x + 1
            for _ in range(3):
                y = y * scale()
            return y
    """)
    hits = pair.run(2) and magpy_nb.stats().hits
    pair.run(1)
    assert magpy_nb.stats().hits == hits + 1
