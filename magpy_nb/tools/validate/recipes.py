"""Ways to fill a tensor with seeded values. The first of each kind is the usual one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.outputs import empty_like_spec, overwrite
from magpy_nb.ir.specs import TensorSpec

SMALL_INTEGERS = 8


class Recipe(NamedTuple):
    name: str
    # For "indices" and "distinct indices".
    bound: int = 0
    # Another one gives other values.
    draw: int = 0


def _definite(normal: Tensor) -> Tensor:
    if normal.dim() < 2 or normal.shape[-1] != normal.shape[-2]:
        return normal
    square = normal @ normal.mT / normal.shape[-1]
    return (square + square.mT) / 2 + torch.eye(normal.shape[-1])


# Each is given values from a normal distribution.
_FLOATS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda normal: normal,
    "fractions": lambda normal: normal.sigmoid() * 0.8 + 0.1,
    "small": lambda normal: normal * 1e-2,
    "large": lambda normal: normal.abs() * 4 + 2,
    "negative": lambda normal: -normal.abs() - 0.1,
    "small fractions": lambda normal: normal.sigmoid() * 1e-2,
    "probabilities": lambda normal: normal.softmax(-1),
    "positive definite": _definite,
    "bits": lambda normal: (normal > 0).to(normal.dtype),
    "ones": torch.ones_like,
}
_INTEGERS: dict[str, Callable[[Tensor], Tensor]] = {
    "signed": lambda normal: (normal * SMALL_INTEGERS / 2).clamp(-SMALL_INTEGERS, SMALL_INTEGERS),
    "bits": lambda normal: normal > 0,
    "positive": lambda normal: (normal.abs() * SMALL_INTEGERS / 2 + 1).clamp_max(SMALL_INTEGERS),
    "ones": torch.ones_like,
    "counting": lambda normal: torch.arange(normal.numel()).view(normal.shape),
    "zeros": torch.zeros_like,
}
_BOOLEANS = {name: _INTEGERS[name] for name in ("bits", "ones", "zeros")}


def kind_of(spec: TensorSpec) -> str:
    is_inexact = spec.dtype.is_floating_point or spec.dtype.is_complex
    return "float" if is_inexact else "bool" if spec.dtype is torch.bool else "integer"


KINDS = {"float": _FLOATS, "integer": _INTEGERS, "bool": _BOOLEANS}


def usual_recipe(spec: TensorSpec, holds_numbers: bool) -> Recipe:
    """Changing numbers are rates, decays and counts."""
    if holds_numbers:
        return Recipe("fractions" if kind_of(spec) == "float" else "positive")
    return Recipe(next(iter(KINDS[kind_of(spec)])))


def values_for(spec: TensorSpec, recipe: Recipe, seeds: Sequence[int]) -> Tensor:
    """On the CPU, so that a seed means the same on every device."""
    generator = torch.Generator().manual_seed(hash((*seeds, recipe.draw)) % 2**63)
    if recipe.name == "generator's state":
        return generator.get_state()
    if recipe.name == "indices":
        return torch.randint(recipe.bound, spec.shape, generator=generator)
    if recipe.name == "distinct indices":  # or as nearly so as there is room for
        order = torch.randperm(recipe.bound, generator=generator)
        return order[torch.arange(math.prod(spec.shape)) % recipe.bound].view(spec.shape)

    def part() -> Tensor:
        dtype = torch.float64 if spec.dtype.to_real() is torch.float64 else torch.float32
        normal = torch.randn(spec.shape, generator=generator, dtype=dtype)
        with torch_compat.autocast_disabled():
            return KINDS[kind_of(spec)][recipe.name](normal)

    values = torch.complex(part(), part()) if spec.dtype.is_complex else part()
    if recipe.name == "normal" and spec.requires_grad and len(spec.shape) > 1:
        # As weights are set up, so that a deep network's values neither die out nor blow up.
        return values / math.sqrt(math.prod(spec.shape[1:]) or 1)
    return values.abs() if kind_of(spec) == "integer" and not spec.dtype.is_signed else values


def laid_out(spec: TensorSpec, values: Tensor, device: torch.device) -> Tensor:
    tensor = empty_like_spec(replace(spec, device=device))
    torch_compat.set_lazy_bits(tensor, spec.is_conj, spec.is_neg)
    return overwrite(tensor, values.detach()).requires_grad_(spec.requires_grad)
