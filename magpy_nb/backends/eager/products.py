"""Which matrix products the kernel of `_C/product.c` stands in for.

Torch's BLAS is slow to start a small product, and on some processors slow at any size. The kernel
is tried against it on each set of layouts, and is used where it gives the same bits, sooner.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable, Iterator, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from magpy_nb import _C, torch_compat
from magpy_nb.backends.openmp import address_of, team_address
from magpy_nb.backends.outputs import are_identical
from magpy_nb.ir.memory import SLACK_BYTES
from magpy_nb.ir.schedule import Call, View

_OPS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default
# Fewer multiplications don't pay for waking a thread.
WORK_PER_THREAD = 1 << 19
# Adding 1 to it changes nothing, in float32.
_HUGE = 2.0**24
_RANDOM_TRIALS = 3
# What a product with no bias starts from.
_ZERO = torch.zeros((), dtype=torch.float32, device="cpu")
ZERO_ADDRESS = _ZERO.data_ptr()


def as_product(call: Call, result: View) -> _C.Product | None:
    if call.op not in _OPS or any(one != 1 for one in call.kwargs.values()):
        return None
    return find_product(result, call.args)


def find_product(result: View, operands: Sequence[View]) -> _C.Product | None:
    """For the operands of `mm`, `addmm` or `bmm`.

    It takes the addresses of the result's buffer, the bias's or `ZERO_ADDRESS`, and the others'.
    """
    views = result, *operands
    if not all(map(_suits, views)) or sum(view.extent for view in views) > SLACK_BYTES:
        return None
    # With one row or column, a BLAS adds in another order. Without OpenMP, only it has threads.
    if min(result.shape[-2:]) < 2 or result.stride[-1] != 1 or not team_address():
        return None
    if flushes_denormals():
        return None
    layouts = tuple(view._replace(buffer=0, offset=0) for view in views)
    block = _winning_block(layouts, current_settings())
    return None if block is None else product_of(views, block)


def current_settings() -> Hashable:
    """All but the layouts that decides whether the kernel serves a product."""
    precision = torch_compat.fp32_precision("mkldnn", "matmul")
    return torch.get_num_threads(), precision, flushes_denormals()


def flushes_denormals() -> bool:
    """As after `torch.set_flush_denormal(True)`, which has no getter. The kernel then raises."""
    return sys.float_info.min / 2 == 0


def product_of(views: Sequence[View], block: int, *lanes: int) -> _C.Product:
    """The result comes first."""
    result, *bias, left, right = views
    count, rows, depth, columns = (1, *left.shape, right.shape[-1])[-4:]
    places = _place(result), _place(*bias) if bias else (0, 0, 0, 0), _place(left), _place(right)
    team = team_address(), address_of("omp_get_max_threads")
    threads = max(count * rows * depth * columns // WORK_PER_THREAD, 1) if all(team) else 1
    return _C.Product((count, rows, depth, columns), places, block, threads, team, *lanes)


def _place(view: View) -> tuple[int, ...]:
    """With the strides that broadcast it."""
    steps = [step * (size > 1) for size, step in zip(view.shape, view.stride, strict=True)]
    return view.offset, *(0, 0, 0, *steps)[-3:]


def _suits(view: View) -> bool:
    is_expanded = any(size > 1 and not step for size, step in zip(*view[2:4], strict=True))
    return view.dtype is torch.float32 and view.size > 0 and not is_expanded


@functools.lru_cache(maxsize=4096)
def _winning_block(layouts: tuple[View, ...], *settings: object) -> int | None:
    """The length of torch's blocks along the depth, if the kernel wins with it."""
    with torch.no_grad():
        trial = _Trial(layouts)
        return next((block for block in trial.likely_blocks() if trial.is_won_with(block)), None)


class _Trial:
    def __init__(self, layouts: tuple[View, ...]) -> None:
        self._layouts = layouts
        self._wanted, self._found, *self._operands = map(_empty, (layouts[0], *layouts))
        *self._bias, self._left, self._right = self._operands
        is_batch = len(layouts[0].shape) == 3
        self._function: Any = torch.addmm if self._bias else torch.bmm if is_batch else torch.mm

    def likely_blocks(self) -> list[int]:
        """Ones are lost on a huge first term until its block ends. The rest round to even."""
        self._fill_for_order()
        self._function(*self._operands, out=self._wanted)
        depth = self._left.shape[-1]
        lost = depth - int(self._wanted.flatten()[0].item() - _HUGE)
        blocks = lost, lost - 1, lost + 1
        return [block for block in blocks if 0 < block <= min(depth, _C.MAX_PRODUCT_BLOCK)]

    def is_won_with(self, block: int) -> bool:
        product = product_of(self._layouts, block)
        start = self._bias[0].data_ptr() if self._bias else ZERO_ADDRESS
        addresses = self._found.data_ptr(), start, self._left.data_ptr(), self._right.data_ptr()
        ours, theirs = [], []
        for _ in self._fillings():
            first = perf_counter()
            product(*addresses)
            second = perf_counter()
            self._function(*self._operands, out=self._wanted)
            ours.append(second - first)
            theirs.append(perf_counter() - second)
            if not are_identical(self._found, self._wanted):
                return False
        return min(ours) < min(theirs)

    def _fillings(self) -> Iterator[None]:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

        for _ in range(_RANDOM_TRIALS):
            for matrix in (self._left, self._right):  # Drawing all of it would take too long.
                rows, columns = matrix.shape[-2:]
                torch.add(random(rows, 1).expand(matrix.shape), random(columns), out=matrix)
            for bias in self._bias:
                bias.copy_(random(*bias.shape))
            yield
        # Random values may agree by chance in a corner that torch sums otherwise. These can't.
        self._fill_for_order()
        yield
        self._fill(bias=-0.0, left=1e-30, right=-1e-30)  # for the sign of a zero
        yield
        self._fill(bias=0.0, left=0.0, right=0.0)  # A BLAS may skip zeros, and so give no NaN.
        self._left[..., 0, 0] = self._right[..., -1, -1] = torch.inf
        yield

    def _fill_for_order(self) -> None:
        self._fill(bias=0.0, left=1.0, right=1.0)
        self._left[..., 0] = _HUGE

    def _fill(self, bias: float, left: float, right: float) -> None:
        for tensor, value in zip(self._operands[::-1], (right, left, bias), strict=False):
            tensor.fill_(value)


def _empty(view: View) -> Tensor:
    return torch.empty_strided(view.shape, view.stride, dtype=view.dtype, device="cpu")
