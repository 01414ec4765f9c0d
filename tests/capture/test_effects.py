"""What a run changes outside itself happens once in each replay, or not at all."""

import warnings
import weakref

import pytest
from harness import Pair, check, counts

import magpy_nb

PROGRAMS = {
    "globals": """
        def run():
            global x, made, doomed
            doomed = x = x + 1
            made = [x]
            del doomed
    """,
    "growing list": """
        history = []
        def run():
            history.append(x * 2)
            history.extend([1, history[-1]])
    """,
    "replaced items": """
        window = [x + 1, x]
        def run():
            window.pop(0)
            window.append(window[0] + 1)
    """,
    "dict order": """
        table = {"a": 1, "b": 2}
        def run():
            del table["a"]
            table["a"] = x + 1
            table["b"] += 1
    """,
    "attributes": """
        class Meter:
            count = 0
        meter = Meter()
        meter.count = 0
        def run():
            meter.count += 1
            meter.last = x * 2
            x.tag = meter.count
    """,
    "cells": """
        def make():
            count = 0
            def run():
                nonlocal count
                count += 1
                return x + 1, count
            return run
        run = make()
    """,
    "prints": """
        def run():
            print("before", x, end=" | ")
            x.add_(1)
            print(f"{x.sum():.1f}", x.tolist(), x, sep=";")
    """,
    "grad mode": """
        def run():
            y = x + 1
            torch.set_grad_enabled(False)
            return y
    """,
    "module state": """
        norm = nn.BatchNorm1d(2)
        def run():
            return norm(x.view(2, 2))
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_effects_are_replayed(name):
    check(PROGRAMS[name])


def test_generator_that_escapes_goes_on_where_it_was():
    check("""
        def drip(t):
            try:
                for k in range(3):
                    yield t * k
            finally:
                trail.append("closed")
        trail = []
        _made = []
        def run():
            _made.extend([drip(x), drip(x)])
            return next(_made[-1])
    """).change("rest = [list(generator) for generator in _made]")


def test_iterators_that_escape_go_on_where_they_were():
    check("""
        def run():
            global _its
            _its = [iter([1, 2, 3]), enumerate(zip("abc", range(3))), iter({1: 2, 3: 4}.items())]
            return x + 1, [next(it) for it in _its]
    """).change("rest = [list(it) for it in _its]")


def test_dropped_generator_is_closed_in_order():
    check(
        """
        trail = []
        def drip():
            try:
                yield 1
            finally:
                trail.append("closed")
        def run():
            y = x * next(drip())
            trail.append("after")
            return y
    """,
        hits=2,
        graphs=1,
    )


@pytest.mark.parametrize("drop", ["held = None", "del held", "held = [held]; held.clear()"])
def test_finalizer_runs_in_order(drop):
    check(f"""
        trail = []
        class Buffer:
            def __del__(self):
                trail.append("freed")
        def run():
            held = Buffer()
            y = x + 1
            {drop}
            trail.append("after")
            return y
    """)


def test_error_in_an_op_keeps_earlier_effects_once():
    pair = Pair("""
        log, index = [], torch.tensor([0, 3])
        def run():
            log.append("start")
            x.add_(torch.rand(4))
            with torch.no_grad():
                picked = x.index_select(0, index)
            log.append("end")
            return picked, x._version
    """)
    pair.run(2).change("index[1] = 9").run(2, raises=IndexError).change("index[1] = 2").run(1)
    pair.expect(hits=2)


def test_python_error_keeps_earlier_effects_once():
    pair = Pair("""
        log, divisor = [], 1
        def run():
            log.append(x.add_(1) * 2)
            log.append(1 / divisor)
    """)
    pair.run(2).change("divisor = 0").run(2, raises=ZeroDivisionError).expect(hits=2)


@pytest.mark.inductor
def test_number_that_fails_to_round_keeps_earlier_writes_once():
    source = """
        def run():
            x.add_(1)
            rounded = round(x.sum().item(), None)
            x.add_(1)
            return rounded
    """
    pair = Pair(source, backend="inductor").run().expect(hits=2)
    pair.change("x[0] = math.inf").run(1, raises=OverflowError)


def test_records_keep_no_object_alive():
    pair = check("""
        class Net(nn.Linear):
            pass
        net = Net(4, 2)
        def run():
            return net(x)
    """)
    names = pair.jitted.names
    references = [weakref.ref(held) for held in (names["net"], names["net"].weight, names["x"])]
    del names["net"], names["x"]
    assert [reference() for reference in references] == [None] * 3
    assert magpy_nb.stats().graphs == 1


def test_generator_inside_another_iterator_is_closed_on_time():
    Pair("""
        w = torch.ones(4, requires_grad=True)
        def batches():
            with torch.no_grad():
                while True:
                    yield x + 1
        def run():
            for _, batch in enumerate(batches()):
                if (batch * 2).sum().item() > 0:
                    break
            return w * 2
    """).run(4)
    assert magpy_nb.stats().hits > 0


def test_printed_tensor_before_any_op():
    check("def inner(): os.getpid()\ndef run():\n print(x)\n inner()\n return x + 1", graphs=1)


def test_warning_is_given_again_from_the_same_place(recwarn):
    warnings.simplefilter("always")
    pair = check("""
        import warnings
        def old(t):
            warnings.warn("old", FutureWarning, stacklevel=2)
            return t * 2
        def run():
            return old(x + 1)
    """)
    given = [(str(w.message), w.category, w.filename, w.lineno) for w in recwarn]
    assert (len(given), len(set(given)), given[0][3]) == (6, 1, 7)
    warnings.simplefilter("error")
    pair.run(2, raises=FutureWarning)


def test_a_store_over_what_owns_a_finalizer_keeps_hitting_under_a_memo():
    Pair("""
        class Log:
            def __del__(self): pass
        model = types.SimpleNamespace(weight=x + 1, log=Log())
        state = types.SimpleNamespace(model=model)
        def run():
            y = model.weight * x
            state.model = model
            return y
    """).run(30).expect(hits=29)


@pytest.mark.parametrize(
    "held", ["[[None] * 200, _Mortal()]", "[_Mortal()] * 2", "_twice([_Mortal()])"]
)
def test_trace_is_cut_where_freeing_runs_code(held):
    pair = Pair("""
        class _Mortal:
            def __del__(self): print("freed")
        def _twice(item): return [item, [item]]
        def run():
            global held
            y = x * 2
            held = None
            print("dropped")
            return y + 1
    """)
    for _ in range(3):
        pair.change(f"held = {held}").run(1)
    pair.expect(hits=2, graphs=2, breaks=1)


OWNERS = """
import weakref
class _Box:
    def __init__(self, item=None): self.item, self.n = item, 1
class _Mortal(_Box):
    def __del__(self): print("freed")
def _watched():
    global _reference
    box = _Box()
    _reference = weakref.ref(box, lambda _: print("freed"))
    return box
def _closures(item): return (lambda: item), (lambda: item)
_held = _other = None
"""
# How the object is held, and how the trace reads it and lets go of it.
OWNED = {
    "list": ("_held = [_new()]", "n = _held[0].n; _held = None"),
    "tuple": ("_held = (_new(),)", "n = _held[0].n; _held = None"),
    "attribute": ("_held = _Box({'a': _new()})", "n = _held.item['a'].n; _held = None"),
    "unread item": ("_held = [[1, _new()]]", "n = _held[0][0]; _held = None"),
    "closure": ("_held = _closures(_new())[0]", "n = _held().n; _held = None"),
    "popped": ("_held = [[_new()]]", "own = _held.pop(); n = own[0].n; del own"),
    "local": ("_held = [_new()]", "own = _held[0]; _held = None; print(own.n); del own"),
    "tensor": ("_held = x + 1; _held.item_ = _new()", "n = _held.item_.n; _held = None"),
    "two closures": ("_held, _other = _closures(_new())", "_held = None; _other = None"),
}


@pytest.mark.parametrize("mortal", ["_Mortal", "_watched"])
@pytest.mark.parametrize("is_mortal_at_capture", [True, False])
@pytest.mark.parametrize("case", OWNED)
def test_finalizer_runs_when_its_last_owner_is_dropped(case, is_mortal_at_capture, mortal):
    setup, drop = OWNED[case]
    body = "global _held, _other", "y = x * 2", drop, "print('dropped')", "return y + 1"
    pair = Pair(OWNERS + "def run():\n " + "\n ".join(body))
    if not is_mortal_at_capture:
        for _ in range(12):  # long enough for a memo
            pair.change(f"_new = _Box; {setup}").run(1)
        pair.expect(hits=11)
    hits = counts()["hits"]
    for _ in range(3):
        pair.change(f"_new = {mortal}; {setup}").run(1)
    assert counts()["hits"] >= hits + 2 and counts()["breaks"]
