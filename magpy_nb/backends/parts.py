"""A graph's generated code, as named texts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Part(NamedTuple):
    name: str
    language: str
    text: str


def parts_of(
    call: str, cpp_kernels: Sequence[str], triton_kernels: Mapping[str, str]
) -> list[Part]:
    """The kernels, and last the function that calls them."""
    parts = [Part(name, "python", code.strip()) for name, code in triton_kernels.items()]
    parts += [Part(f"kernel_{at}", "cpp", code.strip()) for at, code in enumerate(cpp_kernels)]
    return [*parts, Part("call", "python", call)]
