"""The two graph ops that run autograd. Neither touches a tensor's `.grad` attribute."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from magpy_nb import torch_compat
from magpy_nb.interrupts import import_slow_module
from magpy_nb.torch_compat import storage_id

Gradients = tuple[torch.Tensor | None, ...]


def grad(
    outputs: Sequence[torch.Tensor],
    seeds: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    retain_graph: bool,
    create_graph: bool,
) -> Gradients:
    pairs = zip(outputs, seeds, strict=True)
    if torch_compat.run_engine and all(_needs_no_check(*pair) for pair in pairs):
        arguments = tuple(outputs), tuple(seeds), retain_graph, create_graph, tuple(inputs)
        gradients: Gradients = torch_compat.run_engine(*arguments, True, accumulate_grad=False)
        return gradients
    import_slow_module("torch.fx.experimental.symbolic_shapes")  # Torch would, given seeds.
    return torch.autograd.grad(
        outputs, inputs, seeds, retain_graph, create_graph, allow_unused=True
    )


def backward(
    outputs: Sequence[torch.Tensor],
    seeds: Sequence[torch.Tensor],
    leaves: Sequence[torch.Tensor],
    earlier: Sequence[torch.Tensor | None],
    retain_graph: bool,
    cleared: Sequence[torch.Tensor] = (),
) -> Gradients:
    """Add each leaf's gradient to its earlier one. Where there is none, return the new `.grad`.

    In eager, the `.grad` of each leaf in `cleared` is None by now. To save memory, a backend may
    make it so too, if nothing before this op has failed.
    """
    gradients = list(grad(outputs, seeds, leaves, retain_graph, create_graph=False))
    taken = {storage_id(seed) for seed in seeds}
    with torch.no_grad():
        for index, (leaf, total) in enumerate(zip(leaves, earlier, strict=True)):
            gradient, gradients[index] = gradients[index], None
            if gradient is None:
                continue
            if total is not None:
                total.add_(gradient)
            elif _is_laid_out_like(gradient, leaf) and storage_id(gradient) not in taken:
                taken.add(storage_id(gradient))
                gradients[index] = gradient.detach()
            else:
                gradients[index] = torch.empty_like(leaf).copy_(gradient)
    return tuple(gradients)


def _needs_no_check(output: torch.Tensor, seed: torch.Tensor) -> bool:
    """By `torch.autograd.grad`, which imports SymPy for that. It takes longer than most cells."""
    is_real = type(output) is torch.Tensor and type(seed) is torch.Tensor
    return is_real and (output.shape, output.dtype) == (seed.shape, seed.dtype)


def _is_laid_out_like(gradient: torch.Tensor, leaf: torch.Tensor) -> bool:
    """Autograd hands over such a gradient as it is, and copies any other."""
    strides = zip(leaf.shape, gradient.stride(), leaf.stride(), strict=True)
    return all(own == wanted if size != 1 else own != 0 for size, own, wanted in strides)
