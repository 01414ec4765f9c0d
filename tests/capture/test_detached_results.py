"""Results that leave a graph only through `detach`, and so need no history."""

import pytest
from harness import Pair

from magpy_nb.runtime.session import session

RECURRENT = """
rnn, state = nn.{}(4, 4), None
def run():
    global state
    out, last = rnn(x.expand(3, 2, 4), state)
    state = last.detach() if torch.is_tensor(last) else tuple(one.detach() for one in last)
    rnn.zero_grad()
    loss = out.square().mean()
    loss.backward()
    return loss
"""
SETUP = "w = torch.ones(4, requires_grad=True)\ndef run():\n h = (x * w).exp()\n "


def keeps_history():
    return [bool(shared.graph.histories) for shared in session.graphs.distinct()]


@pytest.mark.parametrize("layer", ["LSTM", "GRU"])
def test_a_step_that_carries_its_state_keeps_no_history(layer):
    Pair(RECURRENT.format(layer)).run(6).expect(hits=4, graphs=2)
    assert keeps_history() == [False, False]


@pytest.mark.parametrize(
    "body, keeps",
    [
        ("return h.detach(), h.detach()[1:]", False),
        ("d = h.detach(); d.add_(1); return d, h.detach()", False),
        ("return h.detach(), h", True),
        ("return h[1:], h.detach()", True),
        ("return h.detach(), h.sum()", True),
    ],
)
def test_memory_and_versions_are_shared_as_in_eager(body, keeps):
    Pair(SETUP + body).run(5).expect(hits=4)
    assert keeps_history() == [keeps]


@pytest.mark.parametrize(
    "change", ["d.requires_grad_()", "d.requires_grad = True", "d += w", "d[0] = w[0] * 2"]
)
def test_one_that_comes_to_require_grad_still_does(change):
    Pair(f"{SETUP}d = (h * 2).detach(); {change}; return d").run(5).expect(hits=4)
