"""Code with no tensor in its reach is not watched, and all other code is."""

import numpy as np
import pytest
from harness import Pair, counts, define

import magpy_nb
from magpy_nb import _C
from magpy_nb.capture.tracer.monitor import Monitor

HELPERS = """
import json, weakref
import numpy as np
class Box:
    def __init__(self, held): self.held = held
    def __getattr__(self, name): raise AssertionError(name)
    def __len__(self): raise AssertionError
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
"""


@pytest.mark.parametrize(
    ("held", "work"),
    [
        ("None", "fib(12)"),
        ("list(range(10**5))", "sum(item for item in held)"),
        ("{n: Box(n) for n in range(10**4)}", "held[7].held"),
        ("np.arange(5)", "json.dumps(np.cumsum(held).tolist())"),
        ("collections.Counter(range(10**4))", "held[5]"),
        ("__import__('networkx')", "len(held.path_graph(3))"),
        ("types.SimpleNamespace(x=1)", "held.x"),
        ("collections.deque(range(10**4))", "__name__ * held[1]"),
    ],
)
def test_it_runs_with_the_hook_off_and_no_probes(held, work, monkeypatch):
    names = define(f"""{HELPERS}
held = {held}
def run(is_installed):
    import statistics, sys
    for _ in range(2):
        result = {work}
    return result, is_installed(), sys._getframe().f_code.co_stacksize
""")
    monkeypatch.setattr(Monitor, "run", None)
    run = magpy_nb.compile(names["run"], backend="eager")
    is_installed = np.frompyfunc(_C.is_installed, 0, 1)  # Ours would count as a way to tensors.
    assert run(is_installed) == names["run"](is_installed)


@pytest.mark.parametrize(
    ("held", "work"),
    [
        ("Box([{'a': (x,)}])", "held.held[0]['a'][0]"),
        ("[0] * 10**4 + [x]", "held[-1]"),
        ("dict(enumerate([0] * 40 + [x] + [0] * 40))", "held[40]"),
        ("functools.partial(torch.ones, 2)", "held()"),
        ("(lambda t: lambda: t)(x)", "held()"),
        ("lambda t=x: t", "held()"),
        ("type('Holder', (), {'t': x})()", "held.t"),
        ("weakref.ref(x)", "held()"),
        ("types.ModuleType('own'); held.t = x", "held.t"),
        ("type('Own', (nn.Module,), {'forward': lambda _: x})()", "held()"),
        ("None", "globals()['x']"),
        ("None", "[x for _ in 'a'][0]"),
    ],
)
def test_a_tensor_is_found_wherever_it_is_held(held, work):
    names = define(f"{HELPERS}\nheld = {held}\ndef run(): return {work} * 2")
    run = magpy_nb.compile(names["run"], backend="eager", wait=True)
    assert run().equal(run()) and run().equal(names["run"]())
    assert (counts()["hits"], counts()["graphs"]) == (2, 1)


def test_tensor_that_was_overlooked_is_found_once_it_has_been_stored():
    pair = Pair("held = [0] * 999 + [x] + [0] * 999\ndef run():\n global y\n y = held[999] * 2")
    pair.run(1).expect(hits=0, graphs=0).run(2).expect(hits=1)


def test_tensors_that_come_from_a_pickle_are_expected():
    source = "import pickle\nheld = pickle.dumps(x)\ndef run(): return pickle.loads(held) * 2"
    run = magpy_nb.compile(define(source)["run"], backend="eager", wait=True)
    assert run().equal(run()) and counts()["hits"] == 1


def test_a_variable_that_is_assigned_first_does_not_count(monkeypatch):
    names = define("def run():\n global x\n for x in range(3): y = x * 2")
    monkeypatch.setattr(Monitor, "run", None)
    magpy_nb.compile(names["run"], backend="eager")()
    assert names["x"] == 2


def test_function_that_gets_a_tensor_later_is_captured_then():
    double = magpy_nb.compile(lambda value: value * 2, backend="eager", wait=True)
    x = define("")["x"]
    assert [double(3), double(x).sum(), double(x).sum(), double(4)] == [6, 12, 12, 8]
    assert counts() == {"hits": 1, "graphs": 1, "breaks": 0}
