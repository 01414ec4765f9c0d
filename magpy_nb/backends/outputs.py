"""Make a backend's results look like eager's: same strides, and memory of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from magpy_nb import torch_compat
from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.ir.specs import TensorSpec


def conforming(
    function: Callable[..., Sequence[torch.Tensor]],
    specs: Sequence[TensorSpec],
    constants: Sequence[torch.Tensor] = (),
    keeps_free_strides: bool = False,
    on_needless: Callable[[], None] = lambda: None,
) -> GraphFunction:
    """Wrap `function` so that outputs which are laid out wrongly, or shared, are copied.

    A compiler may turn `x * 1` into `x`, or build one output inside another. It then does so on
    every call, so only the first call is inspected. `keeps_free_strides` is for a function that
    runs the ops as they were written, and so knows best how they lay out a result of a new size.
    `on_needless` is called if nothing has to be copied.
    """
    to_copy: list[int] | None = None
    fixed: list[int] = []

    def wanted(index: int, output: torch.Tensor) -> TensorSpec:
        spec = specs[index]
        if spec.free is None:
            return spec
        if keeps_free_strides or output.dim() != len(spec.shape):
            return replace(spec, shape=tuple(output.shape), stride=output.stride())
        return spec.filled(iter(spec.free_numbers(output.shape, output.stride())))

    def run(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        nonlocal to_copy
        # Memory is taken first, so that nothing can fail once `function` has written to inputs.
        copies = {index: empty_like_spec(specs[index]) for index in fixed} if fixed else {}
        outputs = function(*inputs)
        if to_copy is None:
            layouts = [wanted(index, output) for index, output in enumerate(outputs)]
            to_copy = _misfits(outputs, layouts, (*inputs, *constants))
            fixed[:] = [index for index in to_copy if specs[index].free is None]
            if not to_copy:
                on_needless()
        if to_copy:
            outputs = list(outputs)
            for index in to_copy:
                if index not in copies:
                    copies[index] = empty_like_spec(wanted(index, outputs[index]))
                outputs[index] = overwrite(copies[index], outputs[index])
        return tuple(outputs)

    return run


def may_be_a_seed(spec: TensorSpec) -> bool:
    """Attention saves its seed on the CPU, where fake tensors predict the GPU."""
    return not spec.shape and spec.dtype is torch.int64 and spec.device.type == "cuda"


def empty_like_spec(spec: TensorSpec) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=spec.device)


def copy_with_strides(tensor: torch.Tensor, stride: Sequence[int]) -> torch.Tensor:
    return overwrite(tensor.new_empty_strided(tensor.shape, stride), tensor)


def overwrite(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if all(target.stride()):
        return target.copy_(source)
    # An expanded dimension has one element in memory, and `copy_` refuses to write it twice.
    once = tuple(slice(None) if step else slice(1) for step in target.stride())
    target[once] = source[once]
    return target


def are_identical(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Bit for bit, but that all NaNs are alike."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.is_complex():
        return are_identical(torch.view_as_real(one), torch.view_as_real(other))
    if not one.is_floating_point():
        return one.equal(other)
    bits = getattr(torch, f"int{8 * one.itemsize}")
    ours, theirs = one.view(bits), other.view(bits)
    return ours.equal(theirs) or bool(((ours == theirs) | (one.isnan() & other.isnan())).all())


def _misfits(
    outputs: Sequence[torch.Tensor], specs: Sequence[TensorSpec], others: Iterable[torch.Tensor]
) -> list[int]:
    taken = set(map(torch_compat.storage_id, others))
    misfits = []
    for index, (output, spec) in enumerate(zip(outputs, specs, strict=True)):
        if may_be_a_seed(spec) and (output.shape, output.dtype) == (spec.shape, spec.dtype):
            spec = replace(spec, device=output.device)
        if (output.shape, output.dtype, output.device) != (spec.shape, spec.dtype, spec.device):
            raise TypeError(f"the backend's output {index} is {TensorSpec.of(output)}, not {spec}")
        if spec.requires_grad:  # may be a view, and a copy would change its history
            continue
        storage = torch_compat.storage_id(output)
        is_shared = storage in taken or torch_compat.is_view(output) or output.storage_offset()
        if is_shared or output.stride() != spec.stride:
            misfits.append(index)
        else:
            taken.add(storage)
    return misfits
