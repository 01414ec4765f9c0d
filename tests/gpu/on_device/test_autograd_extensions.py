"""`checkpoint` and custom Functions on a GPU, whose backward pass runs on another thread."""

import threading

import pytest
import torch
from gpu.comparing import WARM_UP, Sides
from torch import nn
from torch.utils.checkpoint import checkpoint

import magpy_nb

either_tier = pytest.mark.parametrize("backend", ["eager", "inductor"])


local = threading.local()
local.scale = 5.0


class Scaled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, seed: seed * getattr(local, "scale", 1.0))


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


@pytest.mark.parametrize(
    "middle",
    [
        lambda block, h: block(Scaled.apply(h)),
        lambda block, h: checkpointed(lambda t: block(t * getattr(local, "scale", 1.0)), h),
    ],
    ids=["backward", "checkpoint"],
)
def test_the_pass_finds_the_thread_local_values_of_the_engines_thread(gpu, middle):
    Sides(training(middle), gpu, backend="eager").run(6)
    assert magpy_nb.stats().breaks and magpy_nb.stats().hits


def test_a_block_that_moves_its_inputs_to_the_gpu_is_cast_again(gpu):
    def make(device):
        weight, other = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4)

        def block(t):
            return (other.to(device) @ other.to(device)).float() * t.to(device)

        def step(call):
            with torch.autocast("cuda", torch.bfloat16):
                loss = checkpointed(block, weight).sum()
            return torch.autograd.grad(loss, weight)

        return step

    Sides(make, gpu, tolerance=0, backend="eager").run(4).expect(hits=3, compiles=1)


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
