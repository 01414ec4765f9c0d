"""Our own decompositions, for ops that are worth fusing and whose stock formula is not eager's.

One that returns `NotImplemented` leaves the op to Inductor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.inductor.trusted import HALVES
from magpy_nb.torch_compat.inductor import multiply_add

Dims = Sequence[int] | None
MEAN = 1  # ATen's number for `reduction="mean"`


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _moments(values: Tensor, dim: Dims, correction: Any, keepdim: bool) -> tuple[Tensor, Tensor]:
    """In two passes. Inductor's single one loses digits far from zero, and makes NaN of inf."""
    dims = list(dim or range(values.dim()))
    count = math.prod(values.shape[at] for at in dims) if values.dim() else 1
    # Measured from one of the values, the mean of equal ones is exact, and their variance zero.
    origin = values
    for at in dims if values.dim() else ():
        origin = origin.narrow(at, 0, 1)
    origin = torch.where(origin.abs() < math.inf, origin, 0)
    mean = origin + (values - origin).sum(dims, keepdim=True) / count
    deviations = values - mean
    freedom = count - (1 if correction is None else correction)
    variance = (deviations * deviations).sum(dims, keepdim=keepdim) / freedom
    return variance, mean.view(variance.shape)


def _var_mean(x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """Only the decompositions of norms call this."""
    if not x.is_cpu:
        return NotImplemented
    return tuple(one.to(x.dtype) for one in _moments(_wide(x), dim, correction, keepdim))


def _var(x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    return _precise_variance(x, dim, correction, keepdim).to(x.dtype)


def _std(x: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    return _precise_variance(x, dim, correction, keepdim).sqrt().to(x.dtype)


def _precise_variance(x: Tensor, dim: Dims, correction: Any, keepdim: bool) -> Tensor:
    """Eager adds up in float64 on the CPU."""
    return _moments(x.double() if x.is_cpu else _wide(x), dim, correction, keepdim)[0]


def _smooth_l1_loss_backward(
    gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    """The stock formula takes the sign of a NaN, which is zero."""
    gap = _wide(x) - _wide(target)
    slope = torch.where(gap <= -beta, -1, torch.where(gap >= beta, 1, gap / beta))
    return (slope * _wide(gradient) / (gap.numel() if reduction == MEAN else 1)).to(x.dtype)


def _cross_entropy_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Any:
    """Of the binary one. Eager's least divisor is a float32, whatever the tensors' type."""
    if x.dtype is not torch.float64:
        return NotImplemented
    slope = gradient * (x - target) / (x * (1 - x)).clamp(min=float(np.float32(1e-12)))
    return (slope if weight is None else slope * weight) / (x.numel() if reduction == MEAN else 1)


def _nll_loss_backward(
    gradient: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    """The stock formula scatters, which doesn't fuse, and spreads an infinity over its row."""
    shape = (-1, 1) if x.dim() == 2 else ()
    target = target.long().reshape(shape)
    share = -_wide(gradient).reshape(shape if gradient.dim() else ())
    if reduction == MEAN:
        share = share / _wide(total_weight)
    if weight is not None:
        share = share * _wide(weight)
    classes = torch.arange(x.shape[-1], device=x.device)
    return torch.where((classes == target) & (target != ignore_index), share, 0).to(x.dtype)


def _layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> Any:
    """Grouped as in eager's CPU kernel, which decides between inf and NaN."""
    if not x.is_cpu:
        return NotImplemented
    outer = x.dim() - len(shape)
    inner, count = list(range(outer, x.dim())), math.prod(shape)
    values, gradient = _wide(x), _wide(gradient)
    mean, scale = (_wide(one).reshape(*x.shape[:outer], *[1] * len(shape)) for one in (mean, scale))
    weighted = gradient if weight is None else gradient * _wide(weight)
    total, moment = (one.sum(inner, keepdim=True) for one in (weighted, weighted * values))
    slope = (total * mean - moment) * scale * scale * scale / count
    of_input = scale * weighted + slope * values - (slope * mean + total * scale / count)
    parts = (of_input, x), (gradient * ((values - mean) * scale), weight), (gradient, bias)
    return tuple(
        terms.sum_to_size(like.shape).to(like.dtype) if is_wanted and like is not None else None
        for (terms, like), is_wanted in zip(parts, wanted, strict=True)
    )


def _with_wide_number(op: Callable[[Tensor, Any], Tensor], x: Any, other: Any) -> Any:
    """Eager scales a half type by a number in float32. Inductor would round the number first."""
    is_number = not isinstance(other, Tensor) or (other.is_cpu and other.dim() == 0)
    if not (isinstance(x, Tensor) and x.dtype in HALVES and is_number):
        return NotImplemented
    _, result = torch_compat.promoted_types([x, other], to_float=False)
    if result not in HALVES:
        return NotImplemented
    return op(x.float(), other.float() if isinstance(other, Tensor) else other).to(result)


def _power(base: Tensor, exponent: Any) -> Any:
    """Eager takes a root here, which differs from the power at -0.0 and -inf."""
    is_root = type(exponent) is float and exponent == -0.5
    return base.rsqrt() if is_root else NotImplemented


def _add_combined(
    add: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, a: Tensor, b: Tensor, value: Any = 1
) -> Any:
    """On the CPU, eager scales the first operand and not the product, which may overflow."""
    if not x.is_cpu:
        return NotImplemented
    wide, result = torch_compat.promoted_types([x, a, b], to_float=False)
    scaled = a.to(wide) if value == 1 else a.to(wide) * value
    return add(scaled, b.to(wide), x.to(wide)).to(result)


def _on_each(formula: Callable[..., Tensor], tensors: Sequence[Tensor], *others: Any) -> Any:
    """On the CPU, eager's `_foreach` op is a loop."""
    if not all(tensor.is_cpu for tensor in tensors):
        return NotImplemented
    columns = (one if isinstance(one, list | tuple) else [one] * len(tensors) for one in others)
    return list(map(formula, tensors, *columns))


_add_product = partial(_add_combined, multiply_add)
_add_quotient = partial(_add_combined, lambda a, b, total: total + a / b)

FORMULAS: dict[str, Callable[..., Any]] = {
    "_foreach_addcdiv.Scalar": partial(_on_each, _add_quotient),
    "_foreach_addcdiv.ScalarList": partial(_on_each, _add_quotient),
    "_foreach_addcmul.Scalar": partial(_on_each, _add_product),
    "_foreach_addcmul.ScalarList": partial(_on_each, _add_product),
    "_foreach_lerp.Scalar": partial(_on_each, torch.lerp),
    "_foreach_lerp.ScalarList": partial(_on_each, torch.lerp),
    "_foreach_pow.Scalar": partial(_on_each, torch.pow),
    "_foreach_pow.ScalarList": partial(_on_each, torch.pow),
    "addcdiv.default": _add_quotient,
    "addcmul.default": _add_product,
    "binary_cross_entropy_backward.default": _cross_entropy_backward,
    "div.Scalar": partial(_with_wide_number, torch.div),
    "div.Tensor": partial(_with_wide_number, torch.div),
    "mul.Scalar": partial(_with_wide_number, torch.mul),
    "mul.Tensor": partial(_with_wide_number, torch.mul),
    "native_layer_norm_backward.default": _layer_norm_backward,
    "nll_loss_backward.default": _nll_loss_backward,
    "pow.Tensor_Scalar": _power,
    "smooth_l1_loss_backward.default": _smooth_l1_loss_backward,
    "std.correction": _std,
    "var.correction": _var,
    "var_mean.correction": _var_mean,
}
