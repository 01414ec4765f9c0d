"""Ops that are given a changing number, restated so that the number is a tensor.

Whatever traces a graph would take the result of `tolist` for a constant. So a `Number` stands for
each element, and the ops that take one are replaced by the functions below. A Python number differs
from a 0-d tensor in three ways, all of which are kept: it never widens a result within its kind,
it is not rounded to a half type before arithmetic, and some ops raise if it doesn't fit.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.ir import numbers
from magpy_nb.ir.graph import Op

CPU = torch.device("cpu")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# The message of every assertion about a number. These read nothing but its vector.
OUT_OF_RANGE = "a number is out of range for the op that uses it"
# Newer torch drops a bound that lies beyond an integer type. Older torch wraps it, or raises.
IGNORES_IDLE_BOUNDS = not torch.zeros(1, dtype=torch.uint8, device=CPU).clamp(min=-1).item()


@dataclass(frozen=True, slots=True)
class Number:
    # All of the graph's vectors, on each device that has asked for an element.
    vectors: dict[torch.device, Sequence[Tensor]]
    vector: int
    position: int

    @property
    def sample(self) -> float:
        """A Python number of the same type."""
        return 1.0 if self.vectors[CPU][self.vector].is_floating_point() else 1

    def on(self, device: torch.device) -> Tensor:
        if device not in self.vectors:
            self.vectors[device] = _in_one_copy(self.vectors[CPU], device)
        return self.vectors[device][self.vector][self.position]


def _in_one_copy(vectors: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    if len(vectors) == 1:
        return [vectors[0].to(device, non_blocking=True)]
    bits = torch.cat([vector.view(torch.int64) for vector in vectors])
    parts = bits.to(device, non_blocking=True).split_with_sizes(list(map(len, vectors)))
    return [part.view(vector.dtype) for part, vector in zip(parts, vectors, strict=True)]


def unpack(*vectors: Tensor) -> list[list[Number]]:
    """Takes the place of `tolist` on each."""
    shared: dict[torch.device, Sequence[Tensor]] = {CPU: vectors}
    return [
        [Number(shared, index, position) for position in range(len(vector))]
        for index, vector in enumerate(vectors)
    ]


@functools.cache
def taking_numbers(op: Op) -> Callable[..., Any]:
    """A function like `op`, for a call that has a `Number` among its arguments."""
    family = numbers.family(op)
    if family.startswith("_fused"):
        function = functools.partial(_with_tensor_rate, op.resolve())
    else:
        function = functools.partial(_apply, _rule(op, family), numbers.is_in_place(op))
    if op.name.startswith("_foreach"):
        function = functools.partial(_for_each, function)

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__name__ = call.__qualname__ = f"{op.name.strip('_')}_with_numbers"
    return call


def _rule(op: Op, family: str) -> Callable[..., Tensor]:
    if family in COMPARISONS:
        return functools.partial(_compare, getattr(operator, family))
    if op == Op("method", "where"):
        return lambda input, condition, other: _where(condition, input, other)
    # Torch 2.11 ignores a bound that is NaN, if there is no other.
    if family == "clamp" and not torch.ones(1).clamp(max=torch.nan).isnan():
        return _clamp_ignoring_nan
    return _mul_by_rounded if op.name == "_foreach_mul_" else _RULES[family]


def _apply(rule: Callable[..., Tensor], is_in_place: bool, *args: Any, **kwargs: Any) -> Tensor:
    target: Tensor | None = kwargs.pop("out", None)
    if is_in_place:
        target = args[0]
        if args[0].requires_grad and torch.is_grad_enabled():
            args = (args[0].clone(), *args[1:])  # the backward pass may need the old values
    requires_grad = kwargs.pop("requires_grad", False)
    result = rule(*args, **kwargs)
    if target is not None:
        return target.copy_(result)
    return result.requires_grad_() if requires_grad else result


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    def part(value: Any, index: int) -> Any:
        return value[index] if isinstance(value, list | tuple) else value

    if "scalars" in kwargs:
        args = (*args, kwargs.pop("scalars"))
    count = next(len(value) for value in args if isinstance(value, list | tuple))
    return tuple(
        function(*(part(x, at) for x in args), **{key: part(x, at) for key, x in kwargs.items()})
        for at in range(count)
    )


def _with_tensor_rate(function: Callable[..., Any], *args: Any, lr: Number, **kwargs: Any) -> Any:
    return function(*args, lr=lr.on(CPU), **kwargs)


class _Types:
    """Where an op on these operands runs, the type that it computes in, and that of its result."""

    def __init__(self, *operands: Any, is_division: bool = False) -> None:
        samples = [x.sample if isinstance(x, Number) else x for x in operands if x is not None]
        self.wide, self.result = torch_compat.promoted_types(samples, to_float=is_division)
        devices = (x.device for x in operands if isinstance(x, Tensor))
        self.device = next((device for device in devices if device != CPU), CPU)

    def widened(self, value: Any) -> Tensor:
        return _cast(value, self.wide, self.device)

    def rounded(self, value: Any) -> Tensor:
        return _cast(value, self.result, self.device)

    def fitted(self, value: Any) -> Tensor:
        return self.rounded(_checked(value, self.result))

    def filler(self, value: Any, count: int) -> Tensor:
        """The CPU lets a single element of a half type overflow."""
        is_lenient = count == 1 and self.device == CPU and self.wide is not self.result
        return self.rounded(value) if is_lenient else self.fitted(value)

    def addend(self, value: Any) -> Tensor:
        """For these, the CPU rounds a number to the result's type first, and a GPU doesn't."""
        return self.widened(self.rounded(value) if self.device == CPU else value)

    def factor(self, value: Any) -> Tensor:
        return self.widened(_checked(value, self.wide))


def _cast(value: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Number):
        value = value.on(device)
    if isinstance(value, Tensor):
        return value.to(dtype)
    exact = {float: torch.float64, complex: torch.complex128}.get(type(value))
    return torch.full((), value, dtype=exact, device=device).to(dtype)


def _checked(value: Any, dtype: torch.dtype) -> Any:
    """Raise for a number that overflows. This is tested on the CPU, where it is not fatal."""
    if isinstance(value, Number) and dtype is not torch.bool:
        number = value.on(CPU)
        if dtype.is_floating_point or dtype.is_complex:
            limit = torch.finfo(dtype).max
            if (
                limit
                < (torch.finfo if number.is_floating_point() else torch.iinfo)(number.dtype).max
            ):
                size = number.double().abs()
                _require(~(size > limit) | (size == torch.inf))
        elif dtype is not number.dtype:
            limits = torch.iinfo(dtype)
            # An unsigned type lets a negative integer wrap around.
            wraps = not dtype.is_signed and not number.is_floating_point()
            _require((number >= (-limits.max if wraps else limits.min)) & (number <= limits.max))
    return value


def _require(condition: Tensor) -> None:
    torch_compat.assert_async(condition, OUT_OF_RANGE)


def _add(sign: Callable[[Tensor, Tensor], Tensor], input: Any, *args: Any, **kwargs: Any) -> Tensor:
    # An old spelling, which torch still takes, puts `alpha` first.
    given = dict(zip(("other", "alpha"), reversed(args), strict=False)) | kwargs
    other, alpha = given["other"], given.get("alpha", 1)
    types = _Types(input, other)
    term = types.addend(other)
    if alpha != 1:
        limit = types.result if types.device == CPU else types.wide
        term = term * types.addend(_checked(alpha, limit))
    return sign(types.addend(input), term).to(types.result)


def _mul(input: Any, other: Any) -> Tensor:
    types = _Types(input, other)
    return (types.widened(input) * types.widened(other)).to(types.result)


def _mul_by_rounded(input: Tensor, other: Any) -> Tensor:
    types = _Types(input, other)
    return (types.widened(input) * types.addend(other)).to(types.result)


def _div(input: Any, other: Any, rounding_mode: str | None = None) -> Tensor:
    types = _Types(input, other, is_division=rounding_mode is None)
    quotient = torch.div(types.widened(input), types.widened(other), rounding_mode=rounding_mode)
    return quotient.to(types.result)


def _true_divide(left: Any, right: Any) -> Tensor:
    return _div(left, right) if isinstance(left, Tensor) else _mul(right.reciprocal(), left)


def _pow(input: Any, exponent: Any) -> Tensor:
    types = _Types(input, exponent)
    if isinstance(exponent, Number) and not (types.wide.is_floating_point or types.wide.is_complex):
        _require(exponent.on(CPU) >= 0)
    if types.wide is not types.result or not types.wide.is_floating_point:
        _checked(exponent, types.result)
    return torch.pow(types.rounded(input), types.rounded(exponent))


def _compare(comparison: Callable[[Tensor, Tensor], Tensor], input: Any, other: Any) -> Tensor:
    types = _Types(input, other)
    return comparison(types.rounded(input), types.rounded(other))


def _add_combined(
    combine: Callable[[Tensor, Tensor], Tensor],
    input: Tensor,
    tensor1: Tensor,
    tensor2: Tensor,
    value: Any = 1,
) -> Tensor:
    types = _Types(input, tensor1, tensor2)
    term = combine(types.factor(value) * types.widened(tensor1), types.widened(tensor2))
    return (types.widened(input) + term).to(types.result)


def _lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    types = _Types(input, end)
    result = torch.lerp(types.widened(input), types.widened(end), types.factor(weight))
    return result.to(types.result)


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    types = _Types(input, min, max)
    low, high = (
        None if bound is None else _bound(types, bound, is_low)
        for bound, is_low in ((min, True), (max, False))
    )
    return torch.clamp(types.rounded(input), low, high)


def _bound(types: _Types, bound: Any, is_low: bool) -> Tensor:
    is_whole = not types.result.is_floating_point and types.result is not torch.bool
    if isinstance(bound, Tensor) or not is_whole or not IGNORES_IDLE_BOUNDS:
        return types.fitted(bound)
    limits = torch.iinfo(types.result)
    if isinstance(bound, Number):
        _require(bound.on(CPU) <= limits.max if is_low else bound.on(CPU) >= limits.min)
    return types.rounded(_cast(bound, torch.int64, types.device).clamp(limits.min, limits.max))


def _clamp_ignoring_nan(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    result = _clamp(input, min, max)
    bound = max if min is None else min if max is None else None
    if not isinstance(bound, Number):
        return result
    return torch.where(bound.on(result.device).isnan(), input.to(result.dtype), result)


def _clamp_max(input: Tensor, max: Any) -> Tensor:
    return _clamp(input, max=max)


def _where(condition: Tensor, input: Any, other: Any) -> Tensor:
    types = _Types(input, other)
    types.device = _Types(condition, input, other).device
    return torch.where(condition, types.filler(input, 1), types.filler(other, 1))


def _fill(input: Tensor, value: Any) -> Tensor:
    return input.clone().fill_(_Types(input).filler(value, input.numel()))


def _masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    return input.masked_fill(mask, _Types(input).fitted(value))


def _full(size: Any, fill_value: Number, **options: Any) -> Tensor:
    ones = torch.full(size, fill_value.sample, **options)
    return ones * _Types(ones).filler(fill_value, ones.numel())


def _full_like(input: Tensor, fill_value: Number, **options: Any) -> Tensor:
    ones = torch.ones_like(input, **options)
    return ones * _Types(ones).filler(fill_value, ones.numel())


def _tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    items = torch_compat.leaves(data)
    if dtype is None:
        dtype = functools.reduce(torch.promote_types, (_Types(item).result for item in items))
    place = torch.empty(0, device=device).device

    def build(part: Any) -> Tensor:
        if isinstance(part, list | tuple):
            return torch.stack([build(item) for item in part])
        if isinstance(part, Tensor):
            return part.detach().reshape(()).to(place, dtype)
        # Here, a number that is too large for a float is infinite.
        is_integer = not (dtype.is_floating_point or dtype.is_complex)
        return _cast(_checked(part, dtype) if is_integer else part, dtype, place)

    return build(data).clone()


_RULES: dict[str, Callable[..., Tensor]] = {
    "add": functools.partial(_add, operator.add),
    "sub": functools.partial(_add, operator.sub),
    "mul": _mul,
    "div": _div,
    "truediv": _true_divide,
    "pow": _pow,
    "addcmul": functools.partial(_add_combined, operator.mul),
    "addcdiv": functools.partial(_add_combined, operator.truediv),
    "lerp": _lerp,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": _clamp_max,
    "maximum": _clamp,
    "minimum": _clamp_max,
    "where": _where,
    "fill": _fill,
    "masked_fill": _masked_fill,
    "full": _full,
    "full_like": _full_like,
    "tensor": _tensor,
}
