"""Our max-pooling kernel in a schedule picks the very values and positions that torch's does."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from harness import counts

import magpy_nb
from magpy_nb import _C
from magpy_nb.backends.outputs import are_identical
from magpy_nb.runtime.session import session

SPECIAL = torch.tensor([0.0, -0.0, 1.0, 2.0, -1.0, math.inf, -math.inf, -math.inf, math.nan])


@pytest.fixture
def calls(monkeypatch):
    seen, kernel = [], _C.max_pool
    monkeypatch.setattr(_C, "max_pool", lambda *args: (seen.append(args), kernel(*args)))
    return seen


def assert_pools_as_eager(function, shape, calls, is_ours=True):
    fast = magpy_nb.compile(function, backend="eager", wait=True)
    hits = counts()["hits"]
    for _ in range(6):
        x = SPECIAL[torch.randint(len(SPECIAL), shape)]
        calls.clear()
        assert all(map(are_identical, fast(x), function(x)))
    assert counts()["hits"] == hits + 5 and counts()["breaks"] == 0
    assert session.log.graphs[-1].schedules == 1 and len(calls) == is_ours


@pytest.mark.parametrize("window", [1, 2, 3, 4, (1, 3), (3, 2)])
def test_every_geometry(window, calls):
    paddings = range(min(window if type(window) is tuple else [window]) // 2 + 1)
    for stride, padding, ceil_mode in itertools.product((1, (2, 3), None), paddings, (False, True)):
        magpy_nb.reset()
        options = window, stride, padding, 1, ceil_mode, True
        assert_pools_as_eager(lambda x, o=options: F.max_pool2d(x, *o), (2, 3, 7, 9), calls)


WEIGHT = torch.ones(2, 3, 11, requires_grad=True)


def gradient(x):
    pooled = F.max_pool1d(x * WEIGHT, 3, 2)
    return pooled.detach(), *torch.autograd.grad(pooled.sum(), WEIGHT)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: [F.max_pool2d(x, 2) * 2], (64, 16, 16, 16)),
        (lambda x: [F.max_pool2d(x[1:], 2)], (3, 6, 6)),
        (gradient, (2, 3, 11)),
    ],
    ids=["on several threads", "from an offset", "one dimension, with its gradient"],
)
def test_it_serves(function, shape, calls):
    assert_pools_as_eager(function, shape, calls)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [F.max_pool2d(x, 2, dilation=2)],
        lambda x: [F.max_pool2d(x, 6)],
        lambda x: [F.max_pool2d(x.double(), 2)],
        lambda x: [F.max_pool2d(x.mT, 2)],
        lambda x: [F.max_pool2d(x.contiguous(memory_format=torch.channels_last), 2)],
    ],
    ids=["dilated", "a long window", "float64", "transposed", "channels last"],
)
def test_torchs_kernel_serves_the_rest(function, calls):
    assert_pools_as_eager(function, (2, 3, 8, 8), calls, is_ours=False)
