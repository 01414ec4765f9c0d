"""Numbers from `random` and NumPy are drawn within a trace, and their streams stay eager's."""

import numpy as np
import pytest
from harness import Pair, counts, define

import magpy_nb
from magpy_nb.runtime.session import session

SETUP = """
import random
import numpy as np
w = nn.Parameter(torch.ones(4))
w.grad = torch.ones(4)
data = torch.arange(160.0).view(40, 4)
rows = list(data.clone())
def fresh():
    global _own, _legacy, _new
    _own, _legacy, _new = random.Random(1), np.random.RandomState(2), np.random.default_rng(3)
fresh()
def next_numbers(): return _own.gauss(0, 1), _legacy.normal(), _new.random()
"""


def step(body, **options):
    source = f"{SETUP}def run():\n w.grad = None\n h = w * x\n {body}\n h.sum().backward()"
    return Pair(source, **options)


def assert_same_streams(pair):
    assert pair.plain.names["next_numbers"]() == pair.jitted.names["next_numbers"]()


def breaks():
    return list(magpy_nb.stats().to_frame("breaks").reason)


@pytest.mark.parametrize(
    "number",
    [
        "random.random()",
        "random.uniform(0.5, 2) + random.random()",
        "random.gauss(0, 1)",
        "_own.gauss(0, 1) * _own.betavariate(2, 3) - random.expovariate(1)",
        "random.randint(1, 9) / random.randrange(1, 50, 3)",
        "_legacy.rand() + _legacy.randn() + _legacy.randint(3, 9)",
        "_new.uniform(1, 2) * _new.integers(1, 7)",
        "random.choice(rows)",
        "data[random.randrange(40)]",
        "data[(at := random.randint(0, 30)) : at + 5].sum(0)",
    ],
)
def test_a_draw_does_not_split_a_step(number):
    pair = step(f"h = h * ({number})").run(12).expect(hits=11)
    assert_same_streams(pair)


def test_draws_reach_compiled_code():
    step("h = h * random.randint(1, 99)", backend="inductor").run(6).expect(hits=5)


def test_draws_are_captured_under_default_options():
    pair = step("h = h * _own.random()", wait=False).run(6)
    assert counts()["hits"] and counts()["graphs"] == 1 and not breaks()
    assert_same_streams(pair)


def test_numpys_own_generator_is_followed_though_it_is_seeded_again():
    run = define("import numpy as np\ndef run(): return x.sin() * np.random.beta(2, 2)")["run"]
    results = []
    for function in run, magpy_nb.compile(run, backend="eager", wait=True):
        for seed in 0, 1:
            np.random.seed(seed)
            results.append([*(function().tolist() for _ in range(3)), np.random.rand()])
    assert results[:2] == results[2:] and counts() == {"hits": 5, "graphs": 1, "breaks": 0}


def test_each_way_of_a_branch_gets_a_record_and_a_miss_draws_nothing():
    pair = step("h = h.sin() if _own.random() < 0.5 else h * _own.random()")
    assert_same_streams(pair.run(30).expect(hits=28, graphs=2))


def test_a_replay_that_raises_has_drawn_what_eager_has():
    pair = step("h = h * _own.random(); h = h[index] * _own.random()")
    pair.change("index = torch.tensor([1])").run(3).expect(hits=2)
    assert_same_streams(pair.change("index = torch.tensor([9])").run(1, raises=IndexError))


def test_many_branches_end_the_trace_instead_of_multiplying_its_records():
    body = "\n ".join(f"if random.random() < 0.5: h = h * {factor}" for factor in range(2, 8))
    step(body).run(60)
    assert "a random number decides what runs" in breaks()
    assert counts()["hits"] > 50 and counts()["graphs"] < 20


def test_two_generators_that_become_one():
    pair = step("h = h * _own.random() + _other.random()").change("_other = random.Random(5)")
    pair.run(3).expect(hits=2).change("_other = _own").run(3).expect(hits=4)
    assert_same_streams(pair)


@pytest.mark.parametrize(
    "change",
    [
        "_own.random = lambda: 0.25",
        "class Fixed(random.Random):\n def random(self): return 0.25\n_own = Fixed()",
    ],
)
def test_a_generator_with_methods_of_the_users(change):
    step("h = h * _own.uniform(1, 2)").run(3).expect(hits=2).change(change).run(3)
    assert breaks()


@pytest.mark.parametrize(
    "call", ["_new.random(3)", "_legacy.rand(2)", "random.shuffle(rows)", "_own.seed(4)"]
)
def test_other_calls_of_a_generator_are_left_to_python(call):
    assert_same_streams(step(f"h = h * _own.random(); {call}; h = h * _own.random()").run(4))
    assert counts()["hits"] and breaks()


def test_a_draw_in_an_unrolled_loop():
    pair = step("for _ in range(3): h = h * _own.random() + _new.normal()")
    assert_same_streams(pair.run(5).expect(hits=4))


def test_a_checkpointed_block_draws_again_when_it_is_recomputed():
    body = "h = checkpoint(lambda t: (t.sin() * _own.random()).exp(), h, use_reentrant=False)"
    pair = step(body).change("from torch.utils.checkpoint import checkpoint")
    assert_same_streams(pair.run(6))
    assert counts()["hits"] and breaks()


@pytest.mark.parametrize("kind", ["Generator", "RandomState"])
def test_two_generators_that_come_to_share_their_bits(kind):
    pair = step("h = h * _new.random() + w * _other.random()")
    pair.change(f"_other = np.random.{kind}(np.random.PCG64(5))").run().expect(hits=2)
    pair.change(f"_other = np.random.{kind}(_new.bit_generator)").run(4)
    assert breaks()
    assert_same_streams(pair)


def test_reading_the_number_that_gauss_keeps():
    pair = step("global kept; h = h * _own.gauss(0, 1); kept = _own.gauss_next").run(5)
    assert counts()["hits"] >= 3 and not breaks()
    assert_same_streams(pair)


def test_clearing_the_number_that_gauss_keeps():
    pair = step("h = h * _own.gauss(0, 1); _own.gauss_next = None; h = h * _own.gauss(0, 1)")
    assert_same_streams(pair.run(5))
    assert counts()["hits"] >= 3 and breaks()


PATCHED = f"""{SETUP}
def corners():
    top, left = _legacy.randint(0, 30, size=None), _own.randint(0, 2)
    return np.clip(top, 2, 40), top + _legacy.randint(3, 9), left
def run():
    w.grad, batch = None, data.clone() if is_copied else data
    top, bottom, left = corners()
    {{}}
    (batch * w * ((bottom - top) / 40)).sin().sum().backward()
"""


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("is_copied", [True, False])
@pytest.mark.parametrize(
    "patch",
    [
        "batch[top:bottom, left:] = batch.flip(0)[top:bottom, left:]",
        "batch[top:bottom] = 0.5",
        "batch = batch.roll(int(bottom), 0)",
    ],
)
def test_a_random_patch_is_left_to_python_by_the_first_capture(patch, is_copied, wait):
    pair = Pair(f"is_copied = {is_copied}\n{PATCHED.format(patch)}", wait=wait).run(7)
    assert_same_streams(pair)
    assert counts()["hits"] == 6
    steps = [log for log in session.log.records if log.hits == 6]
    assert len(steps) == len(session.log.records)
    assert sum(graph.operations > 4 for graph in session.log.graphs) == 1


def test_a_window_at_a_random_offset_needs_one_capture():
    body = "w.grad = None\n at = _own.randint(0, 30)\n (data[at : at + 5] * w).sum().backward()"
    Pair(f"{SETUP}def run():\n {body}").run(8).expect(hits=7)


def test_a_random_size_does_not_split_a_model_that_has_begun():
    body = "w.grad = None\n n = _own.randint(1, 2)\n (data * w).roll(n, 0)[0].sum().backward()"
    Pair(f"{SETUP}def run():\n {body}").run(12).expect(hits=10, graphs=2)


@pytest.mark.parametrize(
    ("body", "hits", "graphs"),
    [
        ("item = items[_own.randrange(40)]\n y = data.sum(item['axis']).sin()", 11, 1),
        ("axis = _own.randint(0, 1)\n y = data.cumsum(axis).sin().cumsum(axis)", 10, 2),
    ],
)
def test_a_draw_that_leads_to_few_constants_splits_nothing(body, hits, graphs):
    source = f"{SETUP}items = [{{'axis': 0}} for _ in range(40)]\ndef run():\n {body}\n return y"
    Pair(source).run(12).expect(hits=hits, graphs=graphs)


def test_a_write_at_a_random_index_splits_nothing():
    Pair(f"{SETUP}def run():\n data[_own.randrange(40)] = x.sin()\n return x * 2").run(8).expect(7)
