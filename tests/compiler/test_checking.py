"""Rounding that a graph amplifies is no difference, and a fault beside it still is."""

import pytest
import torch
import torch.nn.functional as F
from compiler.recording import record

from magpy_nb.backends.fx_module import uncompiled
from magpy_nb.verify.comparison import Comparison, Standard


def compare(function, other, *inputs, standard=None):
    graph, inputs = record(function, *inputs)
    comparison = Comparison(graph, uncompiled(graph), inputs, standard)
    difference = comparison.difference(comparison.run(lambda *clones: (other(*clones),)))
    return difference, comparison.needed_allowance


def precisely(function):
    def run(*inputs):
        result = function(*(one.double() for one in inputs))
        return result.to(inputs[0].dtype) if result.is_floating_point() else result

    return run


def cancelling():
    """Rows whose sums are nothing but rounding error."""
    rows = torch.randn(300, 64, dtype=torch.float64)
    return (rows - rows.mean(1, keepdim=True)).float()


AMPLIFIERS = {
    "Adam's first step": lambda x: x.sum(1) / (x.sum(1).square().sqrt() + 1e-8),
    "a kink": lambda x: (x.sum(1) > 0) * x[:, 0],
    "a tie": lambda x: (x.view(30, 10, 64).sum(2) + 0.3).argmax(1),
    "an edge": lambda x: x.sum(1).sqrt(),
}


@pytest.mark.parametrize("case", AMPLIFIERS)
def test_amplified_rounding_is_allowed_for(case):
    function = AMPLIFIERS[case]
    assert compare(function, precisely(function), cancelling()) == (None, True)


@pytest.mark.parametrize("name, operand", [("cos", 1e-5), ("exp", 1e-9), ("tanh", 11), ("erf", 5)])
def test_a_function_may_level_off_a_bit_later_than_eagers(name, operand):
    def gap(x, error=0.0):
        return 1 - (getattr(torch, name)(x) - error)

    x = operand * (1 + torch.rand(64))
    assert not gap(x).any()
    assert compare(gap, lambda x: gap(x, 2**-24), x) == (None, True)
    assert compare(gap, lambda x: gap(x, 1e-4), x)[0] is not None


@pytest.mark.parametrize("wrong_at", [0, 3])
def test_an_exact_power_stays_exact(wrong_at):
    def powers(x):
        return x.exp2().long()

    def wrong(x):
        return powers(x) + (x == wrong_at)

    assert compare(powers, wrong, torch.arange(8.0))[0] is not None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_another_precision_passes_and_another_formula_does_not(dtype):
    def layers(x, weight, activation=F.gelu):
        return F.layer_norm(activation(x @ weight) @ weight, (64,)).softmax(1)

    inputs = torch.randn(200, 64).to(dtype), (torch.randn(64, 64) / 8).to(dtype)
    assert compare(layers, precisely(layers), *inputs)[0] is None
    assert compare(layers, lambda *given: layers(*given, F.relu), *inputs)[0] is not None


@pytest.mark.parametrize("norm", ["batch", "layer", "softmax"])
def test_a_gradient_that_cancels_inside_one_op(norm):
    def function(x, bias, spelled_out=False):
        h, dim = x + bias, int(norm != "batch")
        if norm == "softmax":
            return (h.exp() / h.exp().sum(1, True) if spelled_out else h.softmax(1)).sum()
        if spelled_out:
            return ((h - h.mean(dim, True)) / (h.var(dim, False, True) + 1e-5).sqrt()).sum() + 9
        return (
            F.layer_norm(h, (8,)) if dim else F.batch_norm(h, None, None, training=True)
        ).sum() + 9

    other = lambda *inputs: function(*inputs, spelled_out=True)
    inputs = torch.randn(32, 8), torch.randn(8, requires_grad=True)
    assert compare(function, other, *inputs) == (None, True)
    assert compare(function, lambda x, b: other(x, b) + (b - b.detach())[0] * 0.01, *inputs)[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_loss_of_a_confident_model(dtype):
    """Eager's kernel rounds a sum that is nearly 1, so its own error is most of the result."""
    scores = torch.randn(64, 10)
    scores[:, 0] += 9 if dtype is torch.bfloat16 else 15
    loss = lambda x: -x.log_softmax(1)[:, 0].mean()
    assert compare(loss, precisely(loss), scores.to(dtype)) == (None, True)
    assert compare(loss, lambda x: loss(x) + 0.05, scores.to(dtype))[0] is not None


def test_a_probability_of_nearly_one_spoils_no_trial():
    def loss(x):
        likely = (x[:, 0] * 0.1 + 15).sigmoid()
        return F.binary_cross_entropy(likely, torch.ones_like(likely)) * 0 + x.sum(1).sign()

    assert compare(loss, precisely(loss), cancelling()) == (None, True)


def test_the_tail_of_gelu():
    spelled_out = lambda x: x * 0.5 * (1 + (x.double() / 2**0.5).erf()).float()
    assert compare(F.gelu, spelled_out, -4 - torch.rand(50)) == (None, True)


def test_the_allowance_is_for_each_value_alone():
    function, x = AMPLIFIERS["Adam's first step"], cancelling()
    x[:200] += 0.1

    def wrong(x):
        result = precisely(function)(x)
        result[7] *= 1.001
        return result

    assert "is off by 0.001 at [7]" in str(compare(function, wrong, x)[0])


def test_a_nan_that_rounding_could_make_excuses_no_number():
    def function(x):
        return (x.exp() - x.exp()).sqrt().sum() + x

    assert compare(function, lambda x: x * 1.5, torch.randn(50))[0] is not None


def test_a_tie_that_is_exact_has_one_answer():
    difference, _ = compare(lambda x: (x * 2).argmax(), lambda x: torch.tensor(2), torch.ones(3))
    assert str(difference) == "output 0 is off by 2: 2, not 0"


def test_uninitialised_memory_may_hold_anything():
    blank = lambda x: torch.empty_like(x)
    assert compare(blank, lambda x: x * 1e9, torch.randn(5))[0] is None


def test_a_given_standard_is_applied_as_it_is():
    function, x = AMPLIFIERS["Adam's first step"], cancelling()
    verdict = lambda **given: compare(function, precisely(function), x, standard=Standard(**given))
    assert verdict(rtol=1e-3)[0] and verdict(metric=torch.equal)[0]
    assert verdict(atol=2.0)[0] is verdict(metric=lambda want, got: True)[0] is None
