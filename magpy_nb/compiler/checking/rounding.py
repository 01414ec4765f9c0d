"""Runs a graph with rounding errors other than eager's, to see how far each result can move."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.compiler.outputs import copy_with_strides, overwrite

# In units of a type's precision. A long sum in another order is off by many. Half types add up in
# float32, so they are only ever off by their last bit.
ERROR, HALF_ERROR = 32, 1
# Whole numbers this far below a type's limit are counts, masks and the like, which are exact.
WHOLE_LIMIT = 2**-7

UNINITIALISED = frozenset("empty empty_like empty_strided new_empty new_empty_strided".split())
# They move, choose or compare values, so any correct code gives the same bits.
EXACT = frozenset(
    """
    _local_scalar_dense _to_copy _unsafe_view abs all amax amin aminmax any arange argmax argmin
    argsort bucketize cat ceil clamp clamp_max clamp_min clone constant_pad_nd copy embedding eq
    equal fill flip floor full full_like gather ge gt index index_copy index_select isfinite isinf
    isnan item le lift_fresh_copy lt masked_fill masked_select max max_pool2d
    max_pool2d_with_indices maximum min minimum ne neg new_full new_ones new_zeros nonzero ones
    ones_like relu repeat resize roll round scalar_tensor searchsorted select_backward set sgn sign
    slice_backward sort stack threshold_backward topk tril triu trunc where zero zeros zeros_like
    """.split()
)
# Without `alpha` they round once, so what cancels exactly in eager does so in any code.
_BASIC = frozenset({"add", "div", "mul", "rsub", "sub"})
# Their first operand times 1 + erf(x), which cancels in the left tail.
_GELU = frozenset({"gelu", "gelu_backward"})


def family(op: Any) -> str:
    """The same for an ATen op's overloads, and its in-place and `_foreach` forms."""
    name: str = op.overloadpacket.__name__
    return name.removeprefix("_foreach_").rstrip("_")


def is_inexact(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_nested:
        return False
    return (value.is_floating_point() or value.is_complex()) and value.itemsize > 1


@contextlib.contextmanager
def other_rounding(trial: int) -> Iterator[None]:
    """Trials come in pairs with opposite errors, so one of them crosses any edge that is near."""
    with torch_compat.dispatching_to(_Noise(trial)):
        yield


class _Noise:
    """Disturbs operands as well as results: a sum that cancels is as uncertain as its terms."""

    def __init__(self, trial: int) -> None:
        self._trial = trial
        self._sign = -1 if trial % 2 else 1
        self._generator = torch.Generator().manual_seed(trial // 2)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = family(op), kwargs or {}
        if name in UNINITIALISED:
            blank = op(*args, **kwargs)
            return overwrite(blank, blank.new_tensor(self._garbage(blank)).expand(blank.shape))
        if name in EXACT or op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)

        written = torch_compat.written_arguments(op, args, kwargs)
        kept = set(map(id, written))
        if "batch_norm" in name or "instance_norm" in name:  # They write with no sign of it.
            kept.update(map(id, args[1:]))
        originals: dict[int, Tensor] = {}

        def operand(value: Any) -> Any:
            if id(value) in kept or not is_inexact(value):
                return value
            disturbed = self._disturb(copy_with_strides(value, value.stride()))
            originals[id(disturbed)] = value
            return disturbed

        is_basic = name in _BASIC and "alpha" not in kwargs
        operands = args if is_basic else torch_compat.map_leaves(operand, args)
        result = op(*operands, **kwargs)
        if id(result) in originals:  # It had nothing to do.
            return originals[id(result)]
        made = {id(one): one for one in (*torch_compat.leaves(result), *written)}
        for tensor in filter(is_inexact, made.values()):
            self._disturb(tensor)
        is_fused_backward = "backward" in name and torch.Tag.pointwise not in op.tags
        if is_fused_backward and not written and is_inexact(args[0]):
            # A norm takes a constant gradient to zero. A scrambled one shows the size of its terms.
            self._disturb_terms(result, op(self._scrambled(args[0]), *args[1:], **kwargs))
        elif name in _GELU:
            self._disturb_terms(result, args[0])
        return result

    def _scrambled(self, gradient: Tensor) -> Tensor:
        return gradient * self._noise(gradient).to(gradient.dtype)

    def _disturb_terms(self, result: Any, sizes: Any) -> None:
        """Terms of these sizes round inside the op, even where they cancel."""
        pairs = zip(torch_compat.leaves(result), torch_compat.leaves(sizes), strict=True)
        for tensor, terms in pairs:
            if is_inexact(tensor):
                precision = torch.finfo(torch.promote_types(tensor.dtype, torch.float32)).eps
                errors = terms.nan_to_num(0, 0, 0) * self._noise(tensor) * (precision * ERROR)
                overwrite(tensor, tensor + errors * self._sign)

    def _noise(self, like: Tensor) -> Tensor:
        noise = torch.rand(like.shape, generator=self._generator, device="cpu") * 2 - 1
        return noise.to(like.device)

    def _garbage(self, blank: Tensor) -> float:
        return math.inf if is_inexact(blank) else self._trial

    def _disturb(self, tensor: Tensor) -> Tensor:
        precision = torch.finfo(tensor.dtype).eps
        error = self._sign * precision * (HALF_ERROR if tensor.itemsize == 2 else ERROR)
        wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        moved = wide + wide * (self._noise(tensor) * error)
        size = wide.abs()
        is_whole = (size == size.round()) & (size * precision <= WHOLE_LIMIT)
        is_kept = is_whole | ~moved.to(tensor.dtype).isfinite()
        return overwrite(tensor, torch.where(is_kept, wide, moved))
