"""A custom Function and `checkpoint` are within a GPU's step."""

import time

import pytest
import torch
from gpu.comparing import WARM_UP, Sides
from torch import nn
from torch.utils.checkpoint import checkpoint

import magpy_nb

either_tier = pytest.mark.parametrize("backend", ["eager", "inductor"])


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, seed):
        return seed * (ctx.saved_tensors[0].abs() < 1)


class Unseen(Sign):
    @staticmethod
    def backward(ctx, seed):
        return seed * (time.time() > 0)


def training(middle, dtype=None, dropout=0.0):
    def make(device):
        first, last = nn.Linear(4, 8).to(device), nn.Linear(8, 2).to(device)
        block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(dropout), nn.Tanh()).to(device)
        optimiser = torch.optim.SGD(nn.ModuleList([first, block, last]).parameters(), 0.1)
        x = torch.randn(5, 4).to(device)

        def step(call):
            optimiser.zero_grad()
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                loss = last(middle(block, first(x))).float().square().mean()
            loss.backward()
            optimiser.step()
            return loss.detach(), first.weight.grad

        return step

    return make


def checkpointed(block, h):
    return checkpoint(block, h, use_reentrant=False)


@pytest.fixture(autouse=True)
def after_first_use():
    checkpointed(torch.sin, torch.ones(1))  # It imports TorchDynamo.
    yield
    assert torch.autograd.is_multithreading_enabled()


@either_tier
def test_a_custom_backward_is_in_the_launch(gpu, backend):
    sides = Sides(training(lambda block, h: block(Sign.apply(h))), gpu, backend=backend)
    sides.run(WARM_UP).expect(WARM_UP - 2, compiles=1).expect_launches(1)


def test_one_that_cant_be_followed_leaves_the_engines_threads_on(gpu):
    Sides(training(lambda block, h: block(Unseen.apply(h))), gpu, backend="eager").run(6)
    assert magpy_nb.stats().breaks and magpy_nb.stats().hits


@either_tier
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_a_checkpoint_is_in_the_launch(gpu, backend, dtype):
    tolerance = 0.03 if dtype and backend == "inductor" else 1e-4
    sides = Sides(training(checkpointed, dtype), gpu, tolerance, backend=backend)
    sides.run(WARM_UP).expect(WARM_UP - 2, compiles=1).expect_launches(1)


def test_one_that_draws_on_the_gpu_runs_in_eager(gpu):
    Sides(training(checkpointed, dropout=0.5), gpu, backend="eager").run(6)
    stats = magpy_nb.stats()
    assert stats.hits and "draws random numbers on a GPU" in stats._log.breaks[0].message
