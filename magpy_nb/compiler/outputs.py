"""Make a backend's results look like eager's: same strides, and memory of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch

from magpy_nb.compiler import torch_private
from magpy_nb.compiler.fx_module import GraphFunction
from magpy_nb.trace.graph import TensorSpec


def conforming(
    function: Callable[..., Sequence[torch.Tensor]],
    specs: Sequence[TensorSpec],
    constants: Sequence[torch.Tensor] = (),
    on_misfit: Callable[[], object] = lambda: None,
) -> GraphFunction:
    """Wrap `function` so that outputs which are laid out wrongly, or shared, are copied.

    A compiler may turn `x * 1` into `x`, or build one output inside another. It then does so on
    every call, so only the first call is inspected, and calls `on_misfit` if it finds one.
    """
    to_copy: list[int] | None = None

    def run(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        nonlocal to_copy
        outputs = function(*inputs)
        if to_copy is None:
            to_copy = _misfits(outputs, specs, (*inputs, *constants))
            if to_copy:
                on_misfit()
        if to_copy:
            outputs = list(outputs)
            for index in to_copy:
                outputs[index] = copy_with_strides(outputs[index], specs[index].stride)
        return tuple(outputs)

    return run


def copy_with_strides(tensor: torch.Tensor, stride: Sequence[int]) -> torch.Tensor:
    return overwrite(tensor.new_empty_strided(tensor.shape, stride), tensor)


def overwrite(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if all(target.stride()):
        return target.copy_(source)
    # An expanded dimension has one element in memory, and `copy_` refuses to write it twice.
    once = tuple(slice(None) if step else slice(1) for step in target.stride())
    target[once] = source[once]
    return target


def _misfits(
    outputs: Sequence[torch.Tensor], specs: Sequence[TensorSpec], others: Iterable[torch.Tensor]
) -> list[int]:
    taken = set(map(torch_private.storage_id, others))
    misfits = []
    for index, (output, spec) in enumerate(zip(outputs, specs, strict=True)):
        if (output.shape, output.dtype, output.device) != (spec.shape, spec.dtype, spec.device):
            raise TypeError(f"the backend's output {index} is {TensorSpec.of(output)}, not {spec}")
        if spec.requires_grad:  # may be a view, and a copy would change its history
            continue
        storage = torch_private.storage_id(output)
        is_shared = storage in taken or torch_private.is_view(output) or output.storage_offset()
        if is_shared or output.stride() != spec.stride:
            misfits.append(index)
        else:
            taken.add(storage)
    return misfits
