"""The errors that the JIT itself raises."""

from __future__ import annotations

import os


class GraphBreakError(RuntimeError):
    """A region's tensor work is not one graph, and `fullgraph` asked that it be."""


class InternalError(RuntimeError):
    """A fault of ours. Raised only under `MAGPY_STRICT=1`; otherwise the region is given up."""


def is_strict() -> bool:
    return os.environ.get("MAGPY_STRICT", "") not in ("", "0")
