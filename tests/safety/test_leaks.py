"""Nothing of the user's is kept alive, and nothing of ours grows with the number of runs."""

import gc
import sys
import weakref

import pytest
import torch
from harness import compile_source, counts, define

import magpy_nb

MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
    def forward(self, t):
        return self.norm(self.layer(t).tanh()).square()
model, data = Net(), torch.ones(2, 4)
optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
def infer():
    with torch.no_grad():
        return model(data)
def forward():
    return model(data)
def train():
    for _ in range(4):
        optimiser.zero_grad()
        model(data).sum().backward()
        optimiser.step()
def with_a_break():
    with torch.no_grad():
        hidden = model(data)
        os.getpid()
        return model(hidden)
"""


def objects_in_use():
    gc.collect()
    return sys.getallocatedblocks() or len(gc.get_objects())  # The first needs Python's allocator.


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
@pytest.mark.parametrize("work", ["infer", "forward", "train", "with_a_break"])
def test_del_frees_the_model_at_once(work, backend):
    names = define(MODEL)
    run = magpy_nb.compile(names[work], backend=backend, wait=True)
    gc.collect()
    gc.disable()
    try:
        for _ in range(3):
            run()
        model = names["model"]
        mortal = [model, *model.parameters(), names["data"], model.layer.weight.untyped_storage()]
        references = [*map(weakref.ref, mortal)]
        del model, mortal, names["model"], names["optimiser"], names["data"]
        assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()
    assert counts()["hits"] >= 2
    cls = weakref.ref(names["Net"])
    del names, run
    gc.collect()
    assert cls() is None


def test_a_missed_and_a_failed_run_keep_nothing():
    run = magpy_nb.compile(lambda t, index: t[index] * 2, backend="eager", wait=True)
    for size, index in (3, 1), (3, 1), (4, 1), (4, 9):
        tensor = torch.ones(size)
        try:
            run(tensor, torch.tensor([index]))
        except IndexError:
            assert index == 9
        reference = weakref.ref(tensor)
        del tensor
        assert reference() is None
    assert counts() == {"hits": 1, "graphs": 2, "breaks": 0}


def test_memory_is_flat_over_replayed_turns():
    source = "def run(turns):\n total = x\n for turn in range(turns):\n  total = total * 0.5 + turn"
    names = define(source)
    run = magpy_nb.compile(names["run"], backend="eager", wait=True)
    run(30_000)
    before, hits = objects_in_use(), counts()["hits"]
    run(50_000)
    assert counts()["hits"] - hits >= 49_999
    assert objects_in_use() - before < 500


@pytest.mark.parametrize(
    ("source", "hits"),
    [
        (MODEL + "run = infer", 1),
        ("def run(): return sum(n * EDIT for n in range(3))", 0),
        ("def run(): return x is None or EDIT", 0),
    ],
    ids=["a model", "edited Python", "edited Python that is watched"],
)
def test_memory_is_flat_over_redefinitions(source, hits):
    def redefine(numbers):
        for number in numbers:
            exec(compile(source.replace("EDIT", str(number)), "<cell>", "exec"), names)
            magpy_nb.compile(names["run"], backend="eager", wait=True)()

    names = define("")
    redefine(range(300))
    before, earlier_hits = objects_in_use(), counts()["hits"]
    redefine(range(300, 1300))
    # Up to 128 places in dead code wait to be swept, with some 100 objects each.
    assert objects_in_use() - before < (1000 if hits else 20_000)
    assert counts()["hits"] - earlier_hits == 1000 * hits


PATHS = {
    "hit": "return x * 2, token",
    "effects": "held.append(token); y = x * 2; held.clear()",
    "break": "y = x * 2; os.getpid(); return y * 2, token",
    "nested break": "return (lambda t: (t * 2, os.getpid(), t * 3, token))(x)",
    "loop": "\n for _ in (token, token, token): y = x * 2; os.getpid()",
    "late failure": "\n try: return x[index] * 2\n except IndexError: return token",
    "exception": "y = x * 2; raise KeyError(token)",
    "generator": "made = (token for _ in 'ab'); next(made); return x * 2, made",
    "miss": "return x.view([1] * next(ranks) + [4]) * 2, token",
}


@pytest.mark.parametrize("path", PATHS)
def test_reference_counts_hold(path):
    names = define("held, index, ranks = [], torch.tensor([1]), itertools.cycle(range(20))")
    exec(compile_source(f"def run(token): {PATHS[path]}"), names)
    run, token = magpy_nb.compile(names["run"], backend="eager", wait=True), object()
    watched = token, names["x"], names, names["run"].__code__, magpy_nb._C.MISSING, magpy_nb._C.LEFT

    def references_after(runs):
        for turn in range(runs):
            names["index"].fill_(9 * (turn % 2))
            try:
                run(token)
            except KeyError:
                assert path == "exception"
        gc.collect()
        return [*map(sys.getrefcount, watched)]

    before, after = references_after(100), references_after(400)
    # A further capture may hold one of our own markers.
    assert after[:4] == before[:4] and all(abs(a - b) < 200 for a, b in zip(after, before))
    assert counts()["hits"] > 40


CAUGHT = """
import weakref
def look_up(key): return {}[key]
def run():
    t = torch.ones(4) * 2
    try:
        look_up(1)
    except KeyError:
        pass
    return t + 1
def caller(step):
    held = torch.ones(4)
    step()
    return weakref.ref(held)
"""


@pytest.mark.parametrize("wait", [True, False])
def test_an_error_that_is_caught_in_a_capture_keeps_no_callers_variables(wait):
    names = define(CAUGHT)
    step = magpy_nb.compile(names["run"], backend="eager", wait=wait)
    gc.disable()
    try:
        assert [names["caller"](step)() for _ in range(4)] == [None] * 4
    finally:
        gc.enable()
    assert counts() == {"hits": 3, "graphs": 1, "breaks": 0}
