"""The hooks in Inductor's generator of C++."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partialmethod
from typing import Any

import torch

from magpy_nb.torch_compat.inductor import configured
from magpy_nb.torch_compat.lookup import replaced

_CPP = "_inductor.codegen.cpp"


@contextlib.contextmanager
def calling_functions_of(namespace: str, names: Iterable[str]) -> Iterator[None]:
    """Kernels call `namespace::name` for each of these, on scalars and on vectors alike."""

    def speller(name: str) -> Callable[[Any], Any]:
        def spell(*operands: Any) -> str:
            return f"{namespace}::{name}({', '.join(map(str, operands))})"

        spell.__name__ = name  # Inductor finds the scalar version of a vector's op by this.
        return lambda _: staticmethod(spell)

    with contextlib.ExitStack() as stack:
        for name in names:
            for owner in "CppOverrides", "CppVecOverrides":
                stack.enter_context(replaced(_CPP, f"{owner}.{name}", speller(name)))
        yield


def with_every_rounding() -> AbstractContextManager[None]:
    """Inductor would take a half type's value from before it was rounded, within one loop."""
    return replaced(_CPP, "CppKernel.cache_dtype_convert", lambda _: lambda *arguments: None)


def with_ordered_scatters() -> AbstractContextManager[None]:
    """Of several values for one place, the last stays. So such a loop gets a single thread."""

    def generate(scheduling: Any, codegen_node: Any, node: Any) -> Any:
        writes = (write for part in node.get_nodes() for write in part.read_writes.writes)
        is_scatter = any(write.is_indirect() and not write.mode for write in writes)
        with configured({"cpp.min_chunk_size": sys.maxsize} if is_scatter else {}):
            return codegen_node(scheduling, node)

    return replaced(_CPP, "CppScheduling.codegen_node", lambda own: partialmethod(generate, own))


def with_stores_in_bounds() -> AbstractContextManager[None]:
    """A reduction over square tiles stores whole vectors, also past the end of a shorter row."""

    def select(selector: Any, select_indices: Any, bodies: Any, lengths: Any, width: int) -> Any:
        indices = select_indices(selector, bodies, lengths, width)
        kept, _ = max(lengths, key=lambda parts: len(parts[1]))
        if len(indices) == 2 and indices[0] < len(kept) <= indices[1]:
            # Inductor may yet choose a wider vector, for a narrower type.
            row = kept[indices[0]]
            return indices[:1] if is_varying(row) or row % (4 * width) else indices
        return indices

    path = "TilingSelect._select_tiling_indices"
    return replaced(_CPP, path, lambda own: partialmethod(select, own))


@contextlib.contextmanager
def for_any_length(is_long: Callable[[Any], bool]) -> Iterator[None]:
    """Inductor tunes a loop for the length that it has in the example. A symbolic one has many.

    `is_long` says whether a sum of such a length should be added up in a cascade.
    """

    def cascades(kernel: Any, ask: Any, reduction: str, dtype: torch.dtype, *args: Any) -> Any:
        """Asking for the exact length would limit the code to one side of a threshold."""
        length = math.prod(kernel.call_ranges[kernel.reduction_depth :])
        is_varying_sum = reduction == "sum" and dtype is torch.float32 and is_varying(length)
        return (is_varying_sum and is_long(length)) or ask(kernel, reduction, dtype, *args)

    def tile(selector: Any, select_tiling: Any, bodies: Any, lengths: Any) -> Any:
        """By its counts of ops, a tail that is short in the example would be left scalar."""
        choice = select_tiling(selector, bodies, lengths)
        if any(is_varying(length) for loop in lengths for part in loop for length in part):
            for statistics in choice[2:]:
                statistics.op_counter.clear()
        return choice

    with (
        replaced(_CPP, "CppKernel.need_use_acc_helper", lambda own: partialmethod(cascades, own)),
        replaced(_CPP, "TilingSelect.select_tiling", lambda own: partialmethod(tile, own)),
    ):
        yield


def is_varying(expression: Any) -> bool:
    return not getattr(expression, "is_number", True)
