"""A batch of tensors in which some are the same, and each time others, as from a replay buffer."""

import pytest
from harness import Pair, counts

BUFFER = """
import random
states = [torch.randn(2) for _ in range(9)]
memory = list(zip(states, states[1:]))
def draw():
    global now, later
    now, later = zip(*random.sample(memory, 6))
def run():
    total = torch.cat(now).sum() * torch.stack(later).max()
"""


def run_on_draws(body, times):
    pair = Pair(BUFFER + f"    {body}")
    for _ in range(times):
        pair.change("draw()").run(1)
    return pair


def test_one_record_serves_all_the_ways():
    run_on_draws("return total, later[0][1:], now[1].float()", 12).expect(hits=9, graphs=3)


@pytest.mark.parametrize(
    "body",
    [
        "return total, [a is b for a in now for b in later]",
        "return total, len({*now, *later})",
        "for a in now: a.add_(1)\n    return total, torch.stack(later)",
        "for a in now: a.tag = 1\n    return total, [vars(b).pop('tag', 0) for b in later]",
        "for a in now: a.data = a * 2\n    return total, torch.stack(later)",
        "return total, [torch.broadcast_tensors(a, b) for a in now for b in later]",
        "return total, [a.view_as(b) for a in now for b in later]",
    ],
)
def test_code_that_can_tell_gets_eagers_answers(body):
    pair = run_on_draws(body, 6)
    hits = counts()["hits"]
    pair.run(2)
    assert counts()["hits"] > hits
