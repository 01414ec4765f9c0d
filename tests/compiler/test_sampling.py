"""A single draw from a categorical distribution is eager's, though only its noise is torch's."""

import math

import pytest
import torch
from compiler.comparing import check, compiled, torch_calls


def draw(*weights):
    return [part.multinomial(1, bool(at % 2)) for at, part in enumerate(weights)]


def test_every_layout_draws_eagers_samples(compiler):
    inputs = [
        torch.rand(1),
        torch.rand(5000).double(),
        torch.rand(300, 37),
        torch.rand(37, 300).T,
        torch.rand(300, 40)[:, ::2],
        torch.rand(20).expand(300, 20),
        torch.rand(300, 4).gt(0.5).float().index_fill(1, torch.tensor(2), 1e-40),
    ]
    assert len(torch_calls(check(compiler, draw, *inputs), inputs, "aten::multinomial")) == 0


def test_half_precision_and_several_draws_are_left_to_torch(compiler):
    def run(half, single):
        return half.multinomial(1), single.multinomial(2)

    inputs = torch.rand(50, 50).bfloat16(), torch.rand(50, 50)
    assert len(torch_calls(check(compiler, run, *inputs), inputs, "aten::multinomial")) == 2


@pytest.mark.parametrize("row", [[0.0, 0.0], [1.0, -1.0], [1.0, math.nan], [1.0, math.inf]])
def test_bad_weights_raise(compiler, row):
    for function in draw, compiled(compiler, draw, torch.ones(2, 2)):
        with pytest.raises(RuntimeError):
            function(torch.tensor([[1.0, 1.0], row]))
