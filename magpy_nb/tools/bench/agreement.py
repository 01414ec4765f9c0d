"""Whether two sides gave the same results."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from magpy_nb.tools.bench.plan import GRADIENT, Case
from magpy_nb.tools.command import shortened
from magpy_nb.verify.suspects import gaps_between, typical_size

# Wider than for one graph: a whole model's errors add up, and each side rounds in its own places.
RELATIVE_TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 1e-4,
    torch.float16: 8e-3,
    torch.bfloat16: 6e-2,
}
# From a tensor's lower quartile to about its standard deviation.
TYPICAL_TO_SCALE = 4


class Agreement(NamedTuple):
    largest_difference: float
    # Empty if they agree.
    complaint: str


def compare(expected: Mapping[str, Any], actual: Mapping[str, Any], case: Case) -> Agreement:
    # A gradient that is zero in exact arithmetic, as a bias has before a norm, is all noise.
    gradients = (one for name, one in expected.items() if name.startswith(GRADIENT))
    noise = max((_typical(one.abs().double()) for one in gradients), default=0.0)
    found = []
    for name in {**expected, **actual}:
        if name not in expected or name not in actual:
            found.append(Agreement(math.inf, f"{name} is on one side only"))
        else:
            floor = noise if name.startswith(GRADIENT) else 0.0
            found.append(_compare_one(name, expected[name], actual[name], case, floor))
    return max(
        found,
        key=lambda one: (bool(one.complaint), one.largest_difference),
        default=Agreement(0.0, ""),
    )


def first_all_nan(results: Mapping[str, Any]) -> str | None:
    tensors = ((name, one) for name, one in results.items() if isinstance(one, Tensor))
    return next((name for name, one in tensors if one.numel() and one.isnan().all()), None)


def _compare_one(name: str, want: Any, got: Any, case: Case, least_scale: float) -> Agreement:
    dtype = None
    if type(want) is type(got) and isinstance(want, float | complex):
        # It has the range of a double, but has most likely come out of a float32.
        wide, dtype = torch.complex128 if isinstance(want, complex) else torch.double, torch.float32
        want, got = torch.tensor(want, dtype=wide), torch.tensor(got, dtype=wide)
    if _kind(want) != _kind(got) or (not isinstance(want, Tensor) and want != got):
        return Agreement(math.inf, f"{name} is {_kind(got)}, not {_kind(want)}")
    if not isinstance(want, Tensor) or not want.numel():
        return Agreement(0.0, "")
    gaps = gaps_between(want, got)
    wrong = gaps > _allowed(want, dtype or want.dtype, case, least_scale)
    if not wrong.any():
        return Agreement(float(gaps.max()), "")
    at = tuple(map(int, torch.unravel_index(torch.where(wrong, gaps, -1).argmax(), gaps.shape)))
    values = f"{got[at].item():.7g}, not {want[at].item():.7g}"
    share = f"{int(wrong.sum())} of {wrong.numel()} values differ"
    return Agreement(float(gaps[at]), f"{name}{list(at) if at else ''} is {values} ({share})")


def _typical(sizes: Tensor) -> float:
    """In half precision, all large values are whole numbers."""
    return typical_size(sizes) or typical_size(sizes, of_all=True)


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return shortened(repr(value), 60)


def _allowed(want: Tensor, dtype: torch.dtype, case: Case, least_scale: float) -> Tensor | float:
    if not (want.is_floating_point() or want.is_complex()):
        return 0.0
    sizes = (want.abs() if want.is_complex() else want.double().abs()).nan_to_num(0.0, 0.0)
    dtypes = dtype.to_real(), getattr(torch, case.dtype or "float64")
    usual = max(RELATIVE_TOLERANCES.get(one, 0.0) for one in dtypes)
    rtol = usual if case.rtol is None else case.rtol
    scale = max(TYPICAL_TO_SCALE * _typical(sizes), least_scale)
    return sizes * rtol + (rtol * scale if case.atol is None else case.atol)
