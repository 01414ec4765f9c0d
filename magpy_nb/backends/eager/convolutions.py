"""Convolutions that torch computes as one matrix product, which our kernel can then take.

It does so for a single small image: the weights, times a column for each window.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magpy_nb import _C, torch_compat
from magpy_nb.backends.eager.products import find_product
from magpy_nb.backends.outputs import are_identical
from magpy_nb.ir.memory import SLACK_BYTES
from magpy_nb.ir.schedule import Call, View

_OP = torch.ops.aten.convolution.default
_OPTIONS = "dilation", "padding", "stride"
# Torch gives an image of more values than this to oneDNN, so a trial would be wasted.
MAX_IMAGE = 20_480


class Convolution(NamedTuple):
    image: View
    to_columns: Callable[[Tensor], Tensor]
    product: _C.Product
    # The product's operands but for the columns: the bias, if there is one, and the weights.
    parameters: tuple[View, ...]


def as_convolution(call: Call, result: View) -> Convolution | None:
    if call.op is not _OP:
        return None
    given = torch_compat.named_arguments(_OP, call.args, call.kwargs)
    image, weight, bias = given["input"], given["weight"], given["bias"]
    is_simple = given["groups"] == 1 and not given["transposed"] and len(image.shape) == 4
    if not is_simple or image.shape[0] != 1 or not 0 < image.size <= MAX_IMAGE:
        return None
    views = [view for view in (result, image, weight, bias) if view is not None]
    if not all(view.dtype is torch.float32 and view.is_contiguous for view in views):
        return None
    rows, depth, columns = weight.shape[0], math.prod(weight.shape[1:]), math.prod(result.shape[2:])
    options = tuple((given[name][0], given[name][-1]) for name in _OPTIONS)
    if weight.extent + 4 * depth * columns > SLACK_BYTES:
        return None
    if not _is_a_product(image.shape, weight.shape, options, torch.get_num_threads()):
        return None
    biases = () if bias is None else (_matrix(bias, rows, 1),)
    parameters = *biases, _matrix(weight, rows, depth)
    windows = _matrix(result._replace(offset=0), depth, columns)
    product = find_product(_matrix(result, rows, columns), (*parameters, windows))
    if product is None:
        return None
    return Convolution(image, _unfolder(weight.shape, options), product, parameters)


def _matrix(view: View, rows: int, columns: int) -> View:
    return view._replace(shape=(rows, columns), stride=(columns, 1))


def _unfolder(weight: tuple[int, ...], options: Any) -> Callable[[Tensor], Tensor]:
    named = dict(zip(_OPTIONS, options, strict=True))
    return functools.partial(torch.nn.functional.unfold, kernel_size=weight[2:], **named)


@functools.lru_cache(maxsize=1024)
def _is_a_product(
    image: tuple[int, ...], weight: tuple[int, ...], options: Any, threads: int
) -> bool:
    """Whether torch's convolution has the bits of torch's product."""
    generator = torch.Generator().manual_seed(0)
    random = functools.partial(torch.rand, generator=generator, dtype=torch.float32, device="cpu")
    values, weights = random(image), random(weight[0], 1, 1, 1) * random(weight[1:])
    wanted = torch.conv2d(values, weights, **dict(zip(_OPTIONS, options, strict=True)))
    found = weights.flatten(1) @ _unfolder(weight, options)(values)[0]
    return are_identical(found, wanted.flatten(2)[0])
