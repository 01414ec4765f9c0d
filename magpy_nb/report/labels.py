"""What the user calls the file that a code object comes from."""

from __future__ import annotations

from collections.abc import Callable

# Each maps a code object's file name to a label such as "In[3]". A notebook adds its own.
cell_namers: list[Callable[[str], str | None]] = []


def source_label(filename: str) -> str:
    """The cell that `filename` stands for, or else the file name itself."""
    return next(filter(None, (namer(filename) for namer in cell_namers)), filename)
