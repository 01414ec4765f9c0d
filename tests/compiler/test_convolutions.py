"""Convolutions that become matrix products."""

import pytest
import torch
import torch.nn.functional as F
from compiler.comparing import check
from compiler.recording import record

from magpy_nb.backends.fx_module import to_module
from magpy_nb.backends.inductor.passes.convolutions import convolve_by_matmul
from magpy_nb.backends.inductor.tracing import trace
from magpy_nb.backends.symbols import Symbols

# The image's shape, the weight's shape, and options.
REWRITTEN = [
    ((1, 3, 5, 5), (32, 3, 3, 3), {"padding": 1}),
    ((2, 3, 7, 6), (32, 3, 3, 2), {"stride": (2, 1), "padding": (0, 2)}),
    ((1, 2, 9, 8), (32, 2, 2, 3), {"dilation": (3, 2), "stride": [2]}),
    ((3, 4, 4, 4), (16, 4, 1, 1), {"stride": 2}),
    ((3, 4, 4), (16, 3, 3, 3), {"padding": "same"}),
    ((1, 1, 3, 3), (1, 1, 3, 3), {}),
]
KEPT = [
    ((1, 3, 32, 32), (8, 3, 3, 3), {}),
    ((1, 4, 4, 4), (32, 2, 3, 3), {"groups": 2}),
    ((0, 3, 4, 4), (32, 3, 3, 3), {}),
]


def convolution(image, weight, options):
    operands = torch.randn(image), torch.randn(weight), torch.randn(weight[0])
    return lambda *tensors: F.conv2d(*tensors, **options), operands


@pytest.mark.parametrize("case", REWRITTEN + KEPT)
def test_the_pass_keeps_the_result(case):
    function, operands = convolution(*case)
    graph, _ = record(function, *operands)
    module = trace(graph, to_module(graph), Symbols(graph)).module
    convolve_by_matmul(module.graph)
    module.recompile()
    assert ("aten.convolution" in module.code) == (case in KEPT)
    torch.testing.assert_close(module(*operands)[0], function(*operands), check_stride=True)


def test_compiled(compiler):
    calls = [convolution(*case) for case in REWRITTEN + KEPT[:2]]
    check(compiler, lambda: [function(*operands).relu() for function, operands in calls])
