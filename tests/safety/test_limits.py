"""Past each stated limit, code runs as plain Python and the statistics say why."""

import pytest
from harness import Pair, counts, explanations

import magpy_nb
from magpy_nb.capture.objects.calls import MAX_DEPTH
from magpy_nb.capture.tracer.loops import HARD_LIMIT, MAX_OPERATIONS
from magpy_nb.capture.values.stores import MAX_ITEMS
from magpy_nb.runtime import capturing
from magpy_nb.runtime.points import MAX_RECORDS


def given_up():
    return [reason for reason in magpy_nb.stats().to_frame("regions")["reason"] if reason]


def test_trace_length():
    limit = HARD_LIMIT * MAX_OPERATIONS
    Pair(f"def ten(h): return {'-' * 10}h\ndef run():\n h = x\n" + " h = ten(h)\n" * 1100).run(2)
    assert f"the trace passed its limit of {limit} tensor ops" in explanations()
    assert counts() == {"hits": 1, "graphs": 2, "breaks": 1}


@pytest.mark.parametrize("depth", [MAX_DEPTH - 5, MAX_DEPTH + 5])
def test_nesting(depth):
    calls = "".join(f"def f{n}(h): return f{n + 1}(h + 1) * 1\n" for n in range(depth))
    Pair(f"{calls}def f{depth}(h): return h\ndef run(): return f0(x)").run(2)
    is_said = f"the trace passed its limit of {MAX_DEPTH} nested calls" in explanations()
    assert (is_said, bool(counts()["breaks"])) == (depth > MAX_DEPTH,) * 2 and counts()["hits"]


def test_items_in_a_container():
    Pair(f"many = [1] * {MAX_ITEMS + 1}\ndef run(): return x.sin() * len([*many])").run(2)
    assert f"the trace passed its limit of {MAX_ITEMS} items" in "".join(explanations())


@pytest.mark.parametrize("count", [MAX_ITEMS, 2 * MAX_ITEMS])
@pytest.mark.parametrize(
    "use", ["sum(range({}))", "all(itertools.repeat(1, {}))", "0 in itertools.repeat(1, {})"]
)
def test_items_that_one_native_call_takes(use, count):
    Pair(f"def run(): return x.sin() * ({use.format(count)})").run(2)
    is_said = f"the trace passed its limit of {MAX_ITEMS} items" in explanations()
    assert (is_said, bool(counts()["breaks"])) == (count > MAX_ITEMS,) * 2 and counts()["hits"]


def test_records_per_region():
    pair = Pair("def run(): return x * 2", dynamic=False)
    for rank in range(2 * MAX_RECORDS):
        pair.change(f"x = torch.ones([1] * {rank})").run(1)
    assert 0 < counts()["graphs"] <= MAX_RECORDS
    assert given_up()[0].startswith("its guards keep failing")


@pytest.mark.parametrize("what", ["graphs", "regions"])
def test_size_of_the_sessions_cache(what, monkeypatch):
    monkeypatch.setattr(capturing, f"MAX_{what.upper()}", 3)
    pairs = [Pair(f"def run(): return x * {number}").run(2) for number in range(5)]
    assert counts() == {"hits": 3, "graphs": 3, "breaks": 0}
    assert given_up() == [f"the session's cache is full: 3 {what}"] * 2
    pairs[0].run(1).expect(hits=4, graphs=3)
    magpy_nb.reset()
    pairs[4].run(2).expect(hits=1)
