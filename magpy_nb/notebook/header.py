"""Takes `%%magpy` off the top of a cell, so that IPython runs the rest as ordinary code.

A true cell magic would lose top-level `await`, and add its own frames to tracebacks.
"""

from __future__ import annotations

import re
import sys
import threading
from types import FrameType

from IPython.core.inputtransformer2 import cell_magic, leading_indent
from IPython.core.interactiveshell import InteractiveShell

_HEADER = re.compile(r"%%magpy(\s.*)?", re.DOTALL)
_MAGIC_RUNNERS = (
    InteractiveShell.run_cell_magic.__code__,
    InteractiveShell.run_line_magic.__code__,
)


class HeaderTransformer(threading.local):
    """An input transformer that turns the magic's line into a comment, and keeps its flags.

    Each thread has flags of its own: a subshell transforms cells and fires events at any time.
    """

    def __init__(self) -> None:
        self._flags: str | None = None
        # Whether the last `take_flags` found any.
        self.had_flags = False

    def __call__(self, lines: list[str]) -> list[str]:
        header = _HEADER.fullmatch(lines[0]) if lines else None
        # Magics such as %%time execute what they transform. Those get the true cell magic.
        if header is None or _inside_magic():
            self._flags = None
            return lines
        self._flags = (header[1] or "").strip()
        start = next((n for n, line in enumerate(lines) if n and line.strip()), len(lines))
        # IPython does these two things only at the very top of a cell.
        body = cell_magic(leading_indent(lines[start:]))
        return [f"# {lines[0]}", *lines[1:start], *body]

    def take_flags(self) -> str | None:
        """The flags of the cell that was just transformed, or None if it had no header."""
        flags, self._flags = self._flags, None
        self.had_flags = flags is not None
        return flags


def _inside_magic() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code not in _MAGIC_RUNNERS:
        frame = frame.f_back
    return frame is not None
