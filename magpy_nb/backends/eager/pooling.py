"""Which calls the kernel of `_C/pooling.c` stands in for. It only picks values, so none rounds."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.backends.openmp import team_address
from magpy_nb.backends.outputs import are_identical
from magpy_nb.ir.schedule import Buffer, Call, View

_OP = torch.ops.aten.max_pool2d_with_indices.default
# In a longer window the maximum seldom changes, so torch's branches are predicted well.
MAX_WINDOW = 4


class Pooling(NamedTuple):
    # The arguments of `_C.max_pool` that come before the addresses.
    geometry: tuple[Any, ...]
    source: View
    values: View
    indices: View


def as_pooling(call: Call, buffers: Sequence[Buffer]) -> Pooling | None:
    if call.op is not _OP or not team_address():
        return None
    given = torch_compat.named_arguments(_OP, call.args, call.kwargs)
    views = given["self"], *(buffers[buffer].whole for buffer, _ in call.results)
    source, values, _ = views
    is_contiguous = all(view.is_contiguous for view in views)
    if source.dtype is not torch.float32 or not source.size or not is_contiguous:
        return None
    window, padding = _pair(given["kernel_size"]), _pair(given["padding"])
    options = window, _pair(given["stride"] or window), padding
    axes = tuple(zip(source.shape[-2:], values.shape[-2:], *options, strict=True))
    if any(type(number) is not int for axis in axes for number in axis):
        return None
    if max(window) > MAX_WINDOW or _pair(given["dilation"]) != (1, 1) or not _picks_as_torch():
        return None
    return Pooling((team_address(), math.prod(source.shape[:-2]), *axes), *views)


def _pair(option: Any) -> tuple[Any, Any]:
    return (option[0], option[-1]) if isinstance(option, list | tuple) else (option, option)


@functools.cache
def _picks_as_torch() -> bool:
    """Among ties and NaNs, which a schedule's own check may never meet."""
    special = torch.tensor([0.0, -0.0, 1.0, -math.inf, -math.inf, math.nan], dtype=torch.float32)
    source = special[torch.randint(6, (16, 7, 7), generator=torch.Generator().manual_seed(0))]
    wanted = _OP(source, 3, 2, 1)
    found = [torch.empty_like(tensor) for tensor in wanted]
    axis = 7, 4, 3, 2, 1
    _C.max_pool(team_address(), 16, axis, axis, *(one.data_ptr() for one in (source, *found)))
    return all(map(are_identical, wanted, found))
