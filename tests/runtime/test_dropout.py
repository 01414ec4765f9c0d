"""Our kernel for dropout's masks gives torch's values, and leaves the generator as torch does."""

import pytest
import torch
import torch.nn.functional as F
from harness import counts

import magpy_nb
from magpy_nb import _C
from magpy_nb.backends import bernoulli
from magpy_nb.backends.outputs import are_identical
from magpy_nb.runtime.session import session

pytestmark = pytest.mark.skipif(
    not (bernoulli._draws_as_torch() and bernoulli._drops_as_torch()),
    reason="this build of torch draws masks in another way",
)


@pytest.fixture
def draws(monkeypatch):
    seen, kernel = [], _C.draw_bernoulli
    monkeypatch.setattr(_C, "draw_bernoulli", lambda *args: not seen.append(args) and kernel(*args))
    return seen


@pytest.mark.parametrize("used_words", [0, 1, 2, 311, 623, 624, 625])
@pytest.mark.parametrize("p", [0.0, 1e-9, 0.1, 0.5, 0.999, 1.0])
def test_from_any_place_in_the_stream(used_words, p, draws):
    def run(draw):
        generator = torch.Generator().manual_seed(used_words)
        torch.rand(used_words, generator=generator)
        masks = [draw(torch.empty(n), p, generator=generator) for n in (1248, 1249, 1560, 20_011)]
        torch.randn(1, generator=generator)  # It keeps a second number for the next call.
        masks.append(draw(torch.empty(2000), p, generator=generator))
        return *masks, generator.get_state(), torch.randn(3, generator=generator)

    assert all(map(torch.equal, run(bernoulli.bernoulli_), run(torch.Tensor.bernoulli_)))
    assert len(draws) == 5


def test_all_53_bits_decide():
    fraction = torch.rand(1, dtype=torch.float64, generator=torch.Generator().manual_seed(1)).item()
    for p, first in (fraction, 0), (fraction + 2**-53, 1):
        for draw in bernoulli.bernoulli_, torch.Tensor.bernoulli_:
            assert (
                draw(torch.empty(2000), p, generator=torch.Generator().manual_seed(1))[0] == first
            )


@pytest.mark.parametrize(
    "tensor", [torch.empty(10), torch.empty(50, 50).T, torch.empty(2000, dtype=torch.float64)]
)
def test_other_tensors_are_left_to_torch(tensor, draws):
    torch.manual_seed(0)
    wanted = tensor.clone().bernoulli_(0.3)
    torch.manual_seed(0)
    assert bernoulli.bernoulli_(tensor, 0.3).equal(wanted) and not draws


@pytest.mark.parametrize("p", [-0.1, 1.5, float("nan")])
def test_a_bad_probability_raises_torchs_error(p):
    before = torch.get_rng_state()
    with pytest.raises(RuntimeError, match="expects p to be in"):
        bernoulli.bernoulli_(torch.empty(2000), p)
    assert torch.get_rng_state().equal(before)


def test_a_draw_by_another_thread_is_not_undone():
    class Shared:
        def get_state(self):
            torch.rand(1)
            return torch.get_rng_state()

    target = torch.empty(2000)
    assert _C.draw_bernoulli(Shared(), target.data_ptr(), 2000, 0.5) is False


WEIGHT = torch.randn(64, 64, requires_grad=True)


def step(x):
    hidden = F.dropout(x @ WEIGHT, 0.1)
    mixed = F.scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=0.2)
    return hidden.detach() == 0, *torch.autograd.grad(mixed.square().mean(), WEIGHT)


@pytest.mark.parametrize(
    ("options", "rows", "own_draws"),
    [
        ({"backend": "eager", "wait": True}, [20] * 6, 2),
        ({"backend": "inductor", "wait": True}, [20] * 6, 2),
        ({"backend": "eager", "dynamic": True}, range(20, 26), 1),
    ],
)
def test_in_each_tier(options, rows, own_draws, draws):
    fast = magpy_nb.compile(step, **options)
    for seed, count in enumerate(rows):
        x, results = torch.randn(2, 3, count, 64) / 8, []
        draws.clear()
        for function in fast, step:
            torch.manual_seed(seed)
            results.append((torch.get_rng_state(), *function(x), torch.get_rng_state()))
        if options["backend"] == "eager":
            assert all(map(are_identical, *results))
        torch.testing.assert_close(*results)
    assert len(draws) == own_draws and len(session.log.graphs) == 1
    assert counts()["hits"] == 5 and counts()["breaks"] == 0
