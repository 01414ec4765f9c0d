"""What a dispatch mode has to know of an ATen op, to run it as the dispatcher would."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch

from magpy_nb.torch_compat.operators import (
    COMPOSITE_KEY,
    VERSIONING_KEY,
    has_kernel,
    has_kernel_for,
    parameters,
)


class Traits(NamedTuple):
    # The position and the name of each parameter that its schema says it writes to.
    written: tuple[tuple[int, str], ...]
    is_random: bool
    depends_on_data: bool
    changes_metadata: bool
    is_composite: bool
    has_cuda_kernel: bool
    # Through the ops that its kernel calls, which beneath a mode would skip that step.
    bumps_versions_itself: bool


@cache
def traits_of(op: Any) -> Traits:
    tags, name = op.tags, op.name()
    is_known = has_kernel(name)
    writes_a_list = any(
        isinstance(argument.type, torch.ListType) and argument.is_write
        for argument in parameters(op)
    )
    return Traits(
        tuple(
            (position, argument.name)
            for position, argument in enumerate(parameters(op))
            if argument.alias_info is not None and argument.alias_info.is_write
        ),
        torch.Tag.nondeterministic_seeded in tags,
        torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags,
        torch.Tag.inplace_view in tags and "lift_fresh" not in op.__name__,
        is_known
        and has_kernel_for(name, COMPOSITE_KEY)
        and not any(has_kernel_for(name, key) for key in ("CPU", "CompositeExplicitAutograd")),
        is_known and has_kernel_for(name, "CUDA"),
        is_known and writes_a_list and not has_kernel_for(name, VERSIONING_KEY),
    )


def is_integer_index(op: Any, args: tuple[Any, ...]) -> bool:
    """`index` is tagged as sized by data, which it is only for a mask."""
    if op is not torch.ops.aten.index.Tensor:
        return False
    return all(index is None or index.dtype not in (torch.bool, torch.uint8) for index in args[1])
