"""The graph ops that deal with sizes which change from one replay to the next.

Such a graph reads its sizes from its tensors, and checks each thing that its capture took for
granted about them. So run as it is written, it is right at any size, or else it raises. The ops
also work on symbolic sizes, where the checks become the conditions of the compiled code.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.ir.specs import TensorSpec

# Torch treats a size of 0 or 1 apart, as in broadcasting. So each is a constant.
SMALLEST = 2

minimum, maximum = torch.sym_min, torch.sym_max
to_int, to_float, sqrt = torch.sym_int, torch.sym_float, vars(torch)["sym_sqrt"]
floor, ceil = math.floor, math.ceil


class WrongSizeError(RuntimeError):
    """At these sizes, the code would not do what it did when it was captured."""


def expect(condition: Any, outcome: bool = True) -> None:
    if bool(condition) is not outcome:
        raise WrongSizeError


def expect_rank(tensor: torch.Tensor, rank: int) -> None:
    expect(tensor.dim() == rank)


def expect_empty(tensor: torch.Tensor) -> None:
    expect(tensor.numel() == 0)


def expect_count(results: Sequence[Any], count: int) -> None:
    expect(len(results) == count)


def expect_same(result: Any, operand: Any) -> None:
    """For an op that had nothing to do, as `contiguous` may."""
    if isinstance(operand, list):
        expect(all(one is other for one, other in zip(result, operand, strict=True)))
    else:
        expect(result is operand)


def expect_view(result: torch.Tensor, operands: Sequence[torch.Tensor], is_view: bool) -> None:
    memory = torch_compat.storage_id(result)
    expect(any(torch_compat.storage_id(operand) == memory for operand in operands), is_view)


def carry(size: int) -> torch.Tensor:
    """A tensor that is this long and takes no memory. A number enters or leaves a graph as one."""
    return torch.empty_strided((size,), (0,), dtype=torch.bool, device="cpu")


def carrier_spec(size: int) -> TensorSpec:
    return TensorSpec((size,), (0,), torch.bool, torch.device("cpu"), False).freed([0])


def evaluate(formula: str, *numbers: Any) -> Any:
    """For formulas that the compiler writes, in Python, of the numbers `n`."""
    return _function(formula)(numbers)


@functools.lru_cache(maxsize=4096)
def _function(formula: str) -> Any:
    names = {"math": math, "torch": torch, "max": _reduce(maximum), "min": _reduce(minimum)}
    return eval(f"lambda n: {formula}", names)


def _reduce(function: Any) -> Any:
    return lambda *numbers: functools.reduce(function, numbers)
