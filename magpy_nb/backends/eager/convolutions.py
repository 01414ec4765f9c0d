"""Convolutions that torch computes as one matrix product, which our kernel can then take.

It does so for a single small image: the weights, times a column for each window.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magpy_nb import _C, torch_compat
from magpy_nb.backends.eager.products import ZERO_ADDRESS, find_product
from magpy_nb.backends.outputs import are_identical
from magpy_nb.ir.schedule import Call, View

_Shape = tuple[int, ...]
_OP = torch.ops.aten.convolution.default
_OPTIONS = "stride", "padding", "dilation"
_TRIALS = 3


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
    views = [view for view in (result, image, weight, bias) if view is not None]
    is_dense = all(view.dtype is torch.float32 and view.is_contiguous for view in views)
    if not (is_simple and is_dense and image.shape[0] == 1):
        return None
    options = tuple((given[name][0], given[name][-1]) for name in _OPTIONS)
    blanks = _empty(image.shape), _empty(weight.shape)
    if not torch_compat.convolves_by_product(*blanks, None, *options, False, (0, 0), 1):
        return None
    product = _product(result, weight, bias)
    shapes = result.shape, image.shape, weight.shape
    if product is None or not _wins(*shapes, options, torch.get_num_threads()):
        return None
    parameters = (weight,) if bias is None else (bias, weight)
    return Convolution(image, _unfolder(weight.shape, options), product, parameters)


def _product(result: View, weight: View, bias: View | None) -> _C.Product | None:
    def matrix(view: View, rows: int, columns: int) -> View:
        return view._replace(shape=(rows, columns), stride=(columns, 1))

    rows, depth, columns = weight.shape[0], math.prod(weight.shape[1:]), math.prod(result.shape[2:])
    biases = () if bias is None else (matrix(bias, rows, 1),)
    operands = matrix(weight, rows, depth), matrix(result._replace(offset=0), depth, columns)
    return find_product(matrix(result, rows, columns), (*biases, *operands))


def _unfolder(weight: _Shape, options: Any) -> Callable[[Tensor], Tensor]:
    named = dict(zip(_OPTIONS, options, strict=True))
    return functools.partial(torch.nn.functional.unfold, kernel_size=weight[2:], **named)


def _empty(shape: _Shape) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


@functools.lru_cache(maxsize=1024)
def _wins(result: _Shape, image: _Shape, weight: _Shape, options: Any, threads: int) -> bool:
    """Whether unfolding and our product give the bits of torch's convolution, sooner."""
    out, left = (View(0, 0, shape, (), torch.float32) for shape in (result, weight))
    product = _product(out, left, None)
    if product is None:
        return False
    generator = torch.Generator().manual_seed(0)
    random = functools.partial(torch.rand, generator=generator, dtype=torch.float32, device="cpu")
    values, weights = random(image), random(weight[0], 1, 1, 1) * random(weight[1:])
    found, ours, theirs = _empty(result), [], []
    for _ in range(_TRIALS):
        first, columns = perf_counter(), _unfolder(weight, options)(values)
        product(found.data_ptr(), ZERO_ADDRESS, weights.data_ptr(), columns.data_ptr())
        second, wanted = perf_counter(), torch.conv2d(values, weights, None, *options)
        ours.append(second - first)
        theirs.append(perf_counter() - second)
    return are_identical(found, wanted) and min(ours) < min(theirs)
