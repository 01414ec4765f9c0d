"""A write that autograd records in the history of a tensor from outside is an effect."""

import pytest
import torch
from harness import Pair, counts, define

import magpy_nb
from magpy_nb.runtime.session import session


def turn(write, after="h.detach() * 2", before="pass"):
    return f"""
torch.manual_seed(0)
w = torch.randn(4, requires_grad=True)
total, out, i = (w * w).sum(), w * torch.ones(9, 4), 0
other = x + 1
def run():
    global total, i
    {before}
    h = (w * x + 1).tanh()
    {write}
    return {after}
"""


FINISH = """
    names = type(total.grad_fn).__name__, type(out.grad_fn).__name__
    (total.sum() + out.square().sum()).backward()
"""
WHOLE = {
    **{
        write: turn(write)
        for write in (
            *(f"total {symbol}= h.sum()" for symbol in "+-*/"),
            "total.add_(h[0])",
            "out.copy_(h)",
            "out[2] = h",
            "out[1:3, ..., :2] = h[2:]",
            "total += h[0]; total += h[1]; out[1] = h.exp(); out[0] = h; out[2] = h",
        )
    },
    "another input after it": turn("total += h.sum()", "h * other * w"),
    "a look at its size before it": turn("out[last] = h", before="last = len(out) - 1"),
}


@pytest.mark.parametrize("source", WHOLE.values(), ids=WHOLE)
def test_it_is_one_graph(source):
    Pair(source).run(4).expect(hits=3).change(FINISH)


def test_an_index_that_changes_and_goes_out_of_range():
    pair = Pair(turn("out[i] = h; i += 1")).run(9).expect(hits=8)
    pair.run(2, raises=IndexError).change(FINISH)


def test_a_tensor_that_has_no_history_yet():
    pair = Pair(turn("out[i] = h; i += 1"))
    for _ in range(3):
        pair.change("out, i = torch.zeros(3, 4), 0").run(3).change("out.sum().backward()")
    assert counts()["hits"] >= 6 and counts()["breaks"] == 0


@pytest.mark.parametrize(
    "write", ["loss.backward(); total += loss", "total += loss; loss.backward()"]
)
def test_a_training_step_that_sums_its_losses(write):
    pair = Pair(turn(f"loss = h.sum(); {write}", "w.grad * 2")).change("w.grad = x + 1")
    pair.run(6).expect(hits=5)
    assert session.log.graphs[-1].schedules == 1
    pair.change("def run(): total.backward()").run(1, raises=RuntimeError)


CUT = {
    "a later use": turn("total += h.sum()", "h * total"),
    "a later print": turn("total += h.sum(); print(total)"),
    "a later use of a view": turn("out[0] = h", "w * row") + "row = out.detach()[0]",
    "a later use of the value": turn("out[0] = h", "h.exp()"),
    "an earlier use": turn("total += (h + total.detach()).sum()"),
    "a later write to the value": turn("k = h + 1; out[0] = k; k += 1"),
    "a view": turn("row[1] = h[0]") + "row = out[0]",
    "a tensor as the index": turn("out[index] = h") + "index = torch.tensor([1, 3])",
    "a flag that changes": turn("fresh[i][0] = h; i += 1", "fresh[i - 1].is_leaf, w * 2")
    + "fresh = [torch.zeros(2, 4) for _ in range(9)]",
}


@pytest.mark.parametrize("source", CUT.values(), ids=CUT)
def test_any_other_is_a_break(source):
    Pair(source).run(6).change(FINISH)
    assert counts()["hits"] >= 3 and counts()["breaks"]


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ("other = out.detach()[2]", None),
        ("out = torch.ones(9, 4, requires_grad=True)", RuntimeError),
        ("out = torch.ones(2, 9, 4, requires_grad=True)[0]", RuntimeError),
        ("out = (w * torch.ones(2, 9, 4)).unbind()[0]", RuntimeError),
        ("out = w * torch.ones(2, 4)", IndexError),
        ("with torch.inference_mode(): out = torch.ones(9, 4)", RuntimeError),
    ],
)
def test_what_would_show_is_a_miss(change, error):
    pair = Pair(turn("out[2] = h; i += 1", "w * other", "x.add_(1)")).run().expect(hits=2)
    pair.change(change).run(2, raises=error)


def test_a_graph_that_fails_leaves_the_write_to_python():
    pair = Pair(turn("total += h.sum()", "h[index]") + "index = torch.tensor([1])").run()
    pair.expect(hits=2).change("index[0] = 9").run(2, raises=IndexError).change(FINISH)


def test_sizes_that_change():
    pair = Pair(turn("total += h.sum(); out[1] = h"), dynamic=True)
    for rows in range(2, 7):
        pair.change(f"x, out = torch.randn({rows}, 4), w * torch.ones(9, {rows}, 4)").run(1)
    pair.expect(hits=4).change("x = torch.randn(3, 4)").run(2, raises=RuntimeError).change(FINISH)


@pytest.mark.parametrize("options", [{"wait": True}, {}], ids=["compiled", "default"])
def test_through_inductor(options):
    def finished(wrap):
        names = define(turn("total += h.sum(); out[i % 9] = h; i += 1"))
        run = wrap(names["run"])
        for _ in range(30):
            run()
        (names["total"] + names["out"].square().sum()).backward()
        return names["total"], names["out"], names["w"].grad

    torch.testing.assert_close(finished(magpy_nb.compile(**options)), finished(lambda run: run))
    assert counts()["hits"] >= 8 and counts()["breaks"] == 0
    assert session.log.graphs[0].state == "compiled" or not options


def test_a_target_that_comes_to_share_memory_with_a_saved_tensor():
    pair = Pair("""
        w, total, other = torch.ones(4, requires_grad=True), torch.zeros(4), x + 1
        def run():
            w.grad = None
            loss = (other * w).sum()
            total.add_(w * 2)
            loss.backward()
    """).run(1)
    pair.change("total, w.grad = torch.zeros(4), None").run(1).expect(hits=1)
    pair.change("total, w.grad = other.detach(), None").run(1, raises=RuntimeError)
