"""Code from the real worker gives what eager gives."""

import pytest
import torch
import torch.nn.functional as F
from compiler.comparing import check, compiled
from compiler.programs import PROGRAMS
from torch import nn


@pytest.mark.parametrize("name", PROGRAMS)
def test_same_as_eager(compiler, name):
    check(compiler, *PROGRAMS[name]())


def test_weights_changed_through_data_are_seen(compiler):
    model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.Flatten(), nn.Linear(512, 2))
    image = torch.randn(1, 3, 6, 6)
    with torch.no_grad():
        function = check(compiler, model.eval(), image)
        for tensor in (*model.parameters(), model[1].running_var):
            tensor.data.mul_(1.5)
        assert check(compiler, model, image) is function


def test_autocast(compiler):
    def run(x, weight):
        hidden = F.linear(x, weight)
        return hidden.relu(), F.mse_loss(hidden, x)

    with torch.autocast("cpu", torch.bfloat16):
        check(compiler, run, torch.randn(4, 8), torch.randn(8, 8))


def test_default_dtype(compiler):
    torch.set_default_dtype(torch.float64)
    try:
        check(compiler, lambda n: (n / 3, torch.ones(2)), torch.arange(4))
    finally:
        torch.set_default_dtype(torch.float32)


def test_inference_mode(compiler):
    def run(total, x):
        total += x
        return total.exp()

    with torch.inference_mode():
        check(compiler, run, torch.zeros(3), torch.randn(3))


def test_inputs_may_be_one_tensor_or_start_anywhere(compiler):
    function = compiled(compiler, lambda x, y: x * y.flip(0), torch.randn(16), torch.randn(16))
    x = torch.randn(17)[1:]
    torch.testing.assert_close(function(x, x), (x * x.flip(0),))


def test_a_write_is_noticed_by_a_pending_backward(compiler):
    function = compiled(compiler, lambda x: x.mul_(2).sum(), torch.randn(3))
    weight, x = torch.randn(3, requires_grad=True), torch.randn(3)
    loss = (weight * x).sum()
    function(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_transformer_with_a_mask_and_a_cache(compiler):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()

    @torch.no_grad()
    def run(tokens, mask):
        result = model(tokens, attention_mask=mask)
        return result.logits, result.past_key_values.layers[1].keys

    check(compiler, run, torch.randint(50, (2, 5)), torch.tensor([[1] * 5, [1, 1, 1, 0, 0]]))
