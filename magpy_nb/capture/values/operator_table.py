"""Python's binary operators: each one's symbol, function and special methods."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple


class Operator(NamedTuple):
    function: Callable[..., Any]
    method: str
    reflected: str
    in_place: str | None = None


def _arithmetic(symbol: str, name: str) -> dict[str, Operator]:
    methods = f"__{name}__", f"__r{name}__"
    return {
        symbol: Operator(getattr(operator, methods[0]), *methods),
        f"{symbol}=": Operator(getattr(operator, f"i{name}"), *methods, f"__i{name}__"),
    }


OPERATORS: dict[str, Operator] = {}
for _symbol, _name in zip(
    ("+ - * / // % ** @ << >> & | ^").split(),
    ("add sub mul truediv floordiv mod pow matmul lshift rshift and or xor").split(),
    strict=True,
):
    OPERATORS |= _arithmetic(_symbol, _name)
COMPARISONS = {
    symbol: Operator(getattr(operator, name), f"__{name}__", f"__{reflected}__")
    for symbol, name, reflected in zip(
        ("< <= == != > >=").split(),
        ("lt le eq ne gt ge").split(),
        ("gt ge eq ne lt le").split(),
        strict=True,
    )
}
OPERATORS |= COMPARISONS
