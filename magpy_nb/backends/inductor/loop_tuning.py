"""Inductor tunes a C++ loop for the length that it has in the example. A symbolic one has many."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager
from typing import Any

from magpy_nb.backends.symbols import Symbols
from magpy_nb.torch_compat import inductor_cpp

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


def for_any_length(symbols: Symbols) -> AbstractContextManager[None]:
    def is_long(length: Any) -> bool:
        example = symbols.at_example(length)
        return inductor_cpp.is_varying(example) or bool(example > SHORT_SUM)

    return inductor_cpp.for_any_length(is_long)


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
