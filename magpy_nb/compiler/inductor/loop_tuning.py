"""Inductor tunes a C++ loop for the length that it has in the example. A symbolic one has many."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from magpy_nb.compiler.symbols import Symbols
from magpy_nb.torch_compat import torch_module

# A long sum needs a cascade for precision. One that is longer than this may well grow long.
SHORT_SUM = 256
# Of sizes and constants alone. None of these can fail, so they may run where they are not needed.
_ATOM = r"(?:ks_?\d+|\d+L|\(-\d+L\))"
_TERM = rf"{_ATOM}(?: ?[+*] ?{_ATOM})*"
_FORMULA = re.compile(
    rf"std::(?:max|min)<int64_t>\(\{{{_TERM}(?:, {_TERM})*\}}\)"
    rf"|c10::div_floor_integer\(static_cast<int64_t>\({_TERM}\), "
    r"static_cast<int64_t>\([1-9]\d*L\)\)"
)


@contextlib.contextmanager
def for_any_length(symbols: Symbols) -> Iterator[None]:
    cpp = torch_module("_inductor.codegen.cpp")
    needs_cascade, select_tiling = cpp.CppKernel.need_use_acc_helper, cpp.TilingSelect.select_tiling

    def cascades(kernel: Any, reduction: str, dtype: torch.dtype, *args: Any) -> Any:
        """Asking for the exact length would limit the code to one side of a threshold."""
        length = math.prod(kernel.call_ranges[kernel.reduction_depth :])
        if reduction == "sum" and dtype is torch.float32 and _is_symbolic(length):
            example = symbols.at_example(length)
            if _is_symbolic(example) or example > SHORT_SUM:
                return True
        return needs_cascade(kernel, reduction, dtype, *args)

    def tile(selector: Any, bodies: Any, lengths: Any) -> Any:
        """By its counts of ops, a tail that is short in the example would be left scalar."""
        choice = select_tiling(selector, bodies, lengths)
        if any(_is_symbolic(length) for loop in lengths for part in loop for length in part):
            for statistics in choice[2:]:
                statistics.op_counter.clear()
        return choice

    with (
        mock.patch.object(cpp.CppKernel, "need_use_acc_helper", cascades),
        mock.patch.object(cpp.TilingSelect, "select_tiling", tile),
    ):
        yield


def compute_sizes_once(kernel: str) -> str:
    """Inductor spells a formula out at each use, and g++ leaves many in the inner loops."""
    head, brace, body = kernel.partition(")\n{\n")
    names: dict[str, str] = {}

    def named(formula: re.Match[str]) -> str:
        return names.setdefault(formula[0], f"ks_{len(names)}")

    while (shorter := _FORMULA.sub(named, body)) != body:
        body = shorter
    definitions = (f"    const int64_t {name} = {formula};\n" for formula, name in names.items())
    return "".join([head, brace, *definitions, body])


def _is_symbolic(expression: Any) -> bool:
    return not getattr(expression, "is_number", True)
