"""A trace ends where it would hold too much, and only there. Here, 4 KB is too much."""

import pytest
import torch
from harness import Pair, check, counts, explanations

import magpy_nb
from magpy_nb.ir import memory
from magpy_nb.ir.reasons import Reason

FREED = Reason.MEMORY.message
BIG = "big = lambda: torch.ones(2000)\n"


@pytest.fixture(autouse=True)
def little_slack(monkeypatch):
    monkeypatch.setattr(memory, "SLACK_BYTES", 4000)


def dropping(value, drop="held = None"):
    """Each run lets go of a new such value, between two ops."""
    pair = Pair(f"{BIG}def run():\n global held\n y = x + 1\n {drop}\n return y * 2")
    for _ in range(3):
        pair.change(value).run(1)
    return pair


@pytest.mark.parametrize(
    "value",
    [
        "held = big()",
        "held = [big()[:1]]",
        "held = {'a': (big().detach(), 1)}",
        "held = [torch.ones(400) for _ in range(5)]",
        "held = types.SimpleNamespace(layers=[nn.Parameter(big())])",
        "held = torch.ones(700, requires_grad=True); held.grad = torch.ones(700)",
        "held = big().numpy().copy()",
        "held = (big() * torch.ones((), requires_grad=True)).exp().sum()",
        "held = {'loss': (big() * torch.ones((), requires_grad=True)).exp().sum()}",
        "held = [[] for _ in range(20_000)]",
        "held = [big()] * 2; held.append(held[0][1:])",
    ],
)
@pytest.mark.parametrize("drop", ["held = None", "del held"])
def test_what_eager_frees_ends_the_trace(value, drop):
    dropping(f"{value}\n_held = None", drop).expect(hits=2, graphs=2, breaks=1)
    assert FREED in explanations()


@pytest.mark.parametrize(
    "value",
    [
        "held = torch.ones(10)",
        "held = other = big()",
        "other = big(); held = other[:1900]",
        "other = big().view(2, -1); held = [other[0], other[1]]",
        "other = big(); held = other.detach()",
        "other = [big()]; held = types.SimpleNamespace(layers=other)",
        "other = big(); held = (other[:9] * torch.ones((), requires_grad=True)).sum()",
        "other = big().requires_grad_(); held = (other @ other)",
    ],
)
def test_what_lives_on_does_not(value):
    dropping(value).expect(hits=2)


def test_a_replay_notices_that_more_is_dropped():
    pair = Pair(f"{BIG}held = None\ndef run():\n global held\n held = None\n return big() * 2")
    pair.run().expect(hits=2)
    pair.change("held = big()").run(1).expect(hits=2)
    assert any("lets go of has grown" in text for text in explanations())


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_it_is_gone_before_the_next_op(backend):
    seen = []

    @torch.library.custom_op(f"test_memory::look_{backend}", mutates_args=())
    def look(x: torch.Tensor) -> torch.Tensor:
        seen.append(reference() is None)
        return x.clone()

    holder = [None]

    def run(x):
        y = holder[0] * 2
        holder[0] = None
        return look(y + x)

    fast = magpy_nb.compile(run, backend=backend)
    for _ in range(4):
        holder[0] = torch.ones(2000)
        reference = torch.utils.weak.TensorWeakRef(holder[0])
        assert fast(torch.ones(())).sum() == 6000
    assert seen == [True] * 4 and magpy_nb.stats().hits


def test_replacing_the_items_of_a_list_holds_few_at_a_time():
    pair = Pair("""
        xs = [torch.ones(400) for _ in range(9)]
        def run():
            for i in range(len(xs)):
                xs[i] = xs[i] * 2
    """).run()
    assert magpy_nb.stats().hits >= 18
    assert max(len(graph._graph.inputs) for graph in magpy_nb.graphs()) <= 3
    assert pair.jitted.names["xs"][8][0] == 8


def test_fullgraph_keeps_one_graph():
    source = f"{BIG}y = big()\ndef run():\n global y\n y = y * 2\n print(y)\n y = y + 1"
    Pair(source, fullgraph=True).run().expect(hits=2)


def test_an_old_batch_is_freed_before_the_step_and_not_inside_it():
    pair = Pair("""
        net = nn.Sequential(nn.Linear(500, 1), nn.Tanh(), nn.Linear(1, 1), nn.Tanh())
        def run():
            global batch
            batch = torch.ones(4, 500)
            net.zero_grad()
            net(batch).sum().backward()
        run()
    """).run(5)
    before = counts()
    pair.run(2).expect(before["hits"] + 2, before["graphs"], breaks=1)
    names = [[node.op.name for node in graph._graph.nodes] for graph in magpy_nb.graphs()]
    assert any(ops.count("linear") == 2 and "backward" in ops for ops in names)
    assert set(explanations()) == {"first run", FREED}


def test_replaced_data_is_held_too():
    source = f"{BIG}p = nn.Parameter(big())\ndef run():\n p.data = p.data * 2\n return x + 1"
    check(source, graphs=2, breaks=1)


def test_a_start_value_that_lives_on_does_not_decide():
    source = f"{BIG}y = start = big()\ndef run():\n global y\n y = y * 2\n y = y + 1"
    Pair(source).run(4).expect(hits=2, graphs=2, breaks=1)


def test_an_argument_is_held_by_the_caller():
    def run(y):
        y = y * 2
        return y + 1

    fast = magpy_nb.compile(run, backend="eager")
    assert all(fast(torch.ones(2000)).sum() == 6000 for _ in range(3))
    assert counts() == {"hits": 2, "graphs": 1, "breaks": 0}


def test_a_large_tensor_is_printed_by_python():
    check(f"{BIG}def run():\n y = big() * 2\n print(y)\n return y + 1", graphs=2, breaks=1)
    assert Reason.OUTPUT.message in explanations()


def test_a_small_one_is_an_effect():
    check(f"{BIG}def run():\n y = big() * 2\n print(y[:9])\n return y + 1")


def test_a_printed_tensor_may_not_grow_for_ever():
    pair = Pair("def run():\n print(x * 2)\n return x + 1", dynamic=True)
    for size in (4, 8, 16):
        pair.change(f"x = torch.ones({size})").run(1)
    pair.expect(hits=2)
    pair.change("x = torch.ones(2000)").run(1)
    assert any("`x` has grown past" in text for text in explanations())
    assert Reason.OUTPUT.message in explanations()


TRAINING = """
w = torch.ones(2000, requires_grad=True)
w.grad = torch.ones(2000)
"""


def test_large_gradients_are_added_to_by_autograd():
    check(TRAINING + "def run():\n (w[:4] * x).sum().backward()", breaks=1)
    assert any("it adds to" in text for text in explanations())


def test_old_gradients_are_freed_before_a_large_forward_pass():
    pair = Pair(
        TRAINING + "def run():\n y = x.sum()\n w.grad = None\n (w * y).sin().sum().backward()"
    )
    pair.run(4).expect(hits=2, graphs=2, breaks=1)
    assert FREED in explanations()


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_graph_that_needs_large_copies_is_left_to_python(backend):
    # The branch can fail after the write, so no code for it is atomic.
    source = f"{BIG}y = big()\ndef run():\n y.add_(1)\n if y[0].item() > 0: return x * 2"
    Pair(source, backend).run().expect(hits=0)
    [cause] = [region.gave_up for region in magpy_nb.stats()._log.regions]
    assert cause.reason is Reason.TOO_LARGE


@pytest.mark.inductor
def test_one_that_needs_none_once_compiled_is_not():
    source = f"{BIG}y, i = big(), torch.tensor([1])\ndef run():\n y.add_(1)\n return y[i] * 2"
    pair = Pair(source, "inductor").run().expect(hits=2)
    pair.change("i.fill_(9999)").run(1, raises=IndexError)
    pair.change("i.fill_(1)").run(1).expect(hits=3)
