"""Slices whose start is in a tensor, as in the usual `get_batch`."""

import pytest
from harness import Pair, explanations

from magpy_nb.runtime import points
from magpy_nb.runtime.points import Points
from magpy_nb.runtime.session import session

SETUP = """
data, at = torch.arange(40.0).view(20, 2), torch.tensor([3, 9, 0])
net = nn.Linear(2, 1)
def run():
"""
BATCH = """
    starts = torch.randint(15, (3,))
    inputs = torch.stack([data[s : s + 4] for s in starts])
    targets = torch.stack([data[s + 1 : 4 + s + 1] for s in starts])
"""


def graphs():
    return [(shared.graph.is_dynamic, shared.log.schedules) for shared in session.graphs.distinct()]


def test_a_step_that_draws_its_batch_runs_from_a_schedule():
    step = """
    net.zero_grad()
    loss = (net(inputs) - targets).square().mean()
    loss.backward()
    return loss
    """
    Pair(SETUP + BATCH + step).run(6).expect(hits=4)
    assert graphs() == [(False, 1)]
    (shared,) = session.graphs.distinct()
    assert [node.op.name for node in shared.graph.nodes].count("index_select") == 2


def test_a_start_that_is_left_out_may_be_out_of_range():
    body = "    return torch.cat([data[s : s + 2] for s in list(at)[:2]])"
    Pair(SETUP + body).run(3).change("at[2] = 99").run(2).expect(hits=4)


@pytest.mark.parametrize("wait", [True, False])
def test_a_window_that_leaves_is_a_view(wait):
    source = SETUP + "    s = at[1]\n    w = data[s - 1 : s + 2]\n    return w, w[1:], w * len(w)"
    Pair(source, wait=wait).run(3).change("at += 2").run(3).expect(hits=5)
    assert not graphs()[0][0]


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.inductor)])
def test_one_that_is_clipped_or_counts_from_the_end_is_eagers(backend, monkeypatch):
    source = SETUP + "    s, t = at[0], at[1]\n    return data[s : s + 4] * 2, len(data[t : t + 4])"
    pair = Pair(source, backend=backend).run(40).expect(hits=39)
    monkeypatch.setattr(Points, "may_capture", lambda *_: False)
    monkeypatch.setattr(points, "MAX_LATE_FAILURES", 4)
    for change in ("at[0] = 18", "at[0] = -3", "at[:2] = torch.tensor([3, 19])"):
        pair.change(change).run(1)
    pair.change("at[:2] = torch.tensor([16, 0])").run(1).expect(hits=40)
    assert session.log.graphs[0].state == "compiled"


def test_one_that_is_often_clipped_gets_a_size_that_depends_on_data():
    pair = Pair(SETUP + "    s = at[0] * 1\n    return data[s : s + 4] * 2").run(2)
    for start in (17, 18, 17, 18):
        pair.change(f"at[0] = {start}").run(1)
    pair.expect(hits=4, graphs=2)
    assert explanations()[1] == "a tensor's values led another way"


@pytest.mark.parametrize(
    "body",
    [
        "w = data[s : s + 4]; data.add_(1); return w * 1",
        "data[s : s + 4].mul_(2)",
        "w = data[s : s + 4]; same.add_(1); return w * 1",
        "return data[s : s + 4].as_strided((3,), (4,)) * 1",
        "t = s + 4; t -= 1; return data[s:t] * 1",
        "t = s + 4; s += 1; return data[s:t] * 1",
        "return net(data[s : s + 4])",
        "return data[s : s + 4].view(torch.int32) + 1",
        "return data[s : s + 4].requires_grad_()",
    ],
)
def test_where_a_copy_would_show_it_stays_a_view(body):
    pair = Pair(f"{SETUP}    s = at[0] * 1; {body}\nsame = data[:]").run(3).expect(hits=2)
    pair.change("at[0] = 5").run(1).expect(hits=3)
    assert graphs()[0][0]
    if "as_strided" not in body:
        pair.change("at[0] = 18").run(1)


def test_one_that_seeds_a_gradient_stays_a_view():
    body = "s, made = at[0] * 1, data[:, 0] * 2; y = net.bias.expand(4) + 1"
    source = f"{SETUP}    {body}; g = torch.autograd.grad(y, y, made[s : s + 4]); return g"
    Pair(source).run(3).expect(hits=2)
    assert graphs()[0][0]
