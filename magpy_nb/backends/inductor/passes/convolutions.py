"""Compute a CPU convolution as a matrix product where its weights outweigh its image.

oneDNN, and Inductor's channels-last layout before it, each rearrange the weights on every call.
The result can't be kept, since weights may change with no sign of it. Late in a network, at a small
batch, that costs more than the arithmetic. A matrix product reads the weights where they lie, and
rearranges the image instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.symbols import is_symbolic

# The image's patches are at most this many times the size of the weights.
MAX_PIXELS_PER_FILTER = 2
OPERANDS = ("input", "weight", "bias", "stride", "padding", "dilation")


def convolve_by_matmul(graph: fx.Graph) -> None:
    for node in nodes.aten_calls(graph):
        if node.target is torch.ops.aten.convolution.default and _weights_dominate(node):
            given = nodes.arguments(node)
            operands = [given[name] for name in OPERANDS]
            nodes.replace(node, nodes.call(graph, _convolve, *operands, like=node))


def _weights_dominate(node: fx.Node) -> bool:
    given = nodes.arguments(node)
    weight, result = nodes.value_of(given["weight"]), nodes.value_of(node)
    is_plain = weight.dim() == 4 and given["groups"] == 1 and not given["transposed"]
    if not is_plain or result.device.type != "cpu" or result.dtype != torch.float32:
        return False
    if is_symbolic(*nodes.value_of(given["input"]).shape, *weight.shape):
        return False
    batch, filters, height, width = result.shape
    is_few = 0 < batch * height * width <= MAX_PIXELS_PER_FILTER * filters
    return bool(is_few and weight.numel() and weight.is_contiguous() and result.is_contiguous())


def _convolve(
    image: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    patches = _patches(image, weight.shape[2:], stride, padding, dilation)
    filters, pixels = weight.shape[0], patches.shape[3:]
    product = weight.view(filters, -1).mm(patches.reshape(-1, math.prod(pixels)))
    result = product.view(filters, *pixels).transpose(0, 1)
    result = result.clone(memory_format=torch.contiguous_format)
    return result if bias is None else result + bias[:, None, None]


def _patches(
    image: Tensor,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """Indexed by the window's channel, row and column, then the result's image, row and column."""
    # A list of one number stands for both dimensions.
    patches = torch.constant_pad_nd(image, [padding[-1]] * 2 + [padding[0]] * 2)
    for dim, end in ((2, 0), (3, -1)):
        span = (window[end] - 1) * dilation[end] + 1
        patches = patches.unfold(dim, span, stride[end])[..., :: dilation[end]]
    return patches.permute(1, 4, 5, 0, 2, 3)
