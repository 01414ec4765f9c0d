"""The gradient of a max-pool goes to the pixel that eager picks."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiler.training import Trainers
from torch.fx.experimental.proxy_tensor import make_fx

from magpy_nb.backends.inductor.passes.pooling import spread_pooled_gradients

REWRITTEN = [{"kernel_size": 2}, {"kernel_size": (3, 2), "stride": (3, 2)}, {"kernel_size": (1, 4)}]
KEPT = [
    {"kernel_size": 3, "stride": 2},
    {"kernel_size": 2, "padding": 1},
    {"kernel_size": 2, "dilation": 2},
    {"kernel_size": 2, "ceil_mode": True},
    {"kernel_size": 5},
]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("options", REWRITTEN + KEPT)
def test_ties_nans_and_ragged_edges(options, layout):
    def run(image):
        pooled = F.max_pool2d(image, **options)
        seed = torch.arange(1.0, pooled.numel() + 1).view(pooled.shape)
        return pooled, *torch.autograd.grad(pooled, image, seed)

    values = torch.tensor([-math.inf, -math.inf, 0, 0, 1, 1, math.nan])
    image = values[torch.randint(7, (2, 3, 7, 9))].contiguous(memory_format=layout).requires_grad_()
    module = make_fx(run, tracing_mode="fake")(image)
    spread_pooled_gradients(module.graph)
    module.recompile()
    assert ("with_indices_backward" in module.code) == (options in KEPT)
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True, "check_stride": True}
    torch.testing.assert_close(module(image.detach()), run(image), **exactly)


def test_an_image_that_changes_after_it_is_pooled():
    source = """
        image = nn.Parameter(torch.randn(2, 8, 4, 4))

        def run(step):
            image.grad = None
            pooled = F.max_pool2d(image, 2).mul_(2)
            pooled.square().sum().backward()
            image.data.sub_(image.grad * 0.3)
    """
    Trainers(source).train(5)
