"""`%magpy wait`, with a bar that counts the compiles."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

from magpy_nb.interrupts import import_slow_module
from magpy_nb.runtime.session import session

# A shorter wait, as for code from the disk cache, shows nothing.
QUIET_SECONDS = 1.0


def wait_with_progress() -> None:
    start, shown = time.monotonic(), 0
    advance: Callable[[str], None] | None = None

    def show(left: int) -> None:
        nonlocal advance, shown
        if advance is None and time.monotonic() - start > QUIET_SECONDS:
            display = import_slow_module("magpy_nb.tools.display")
            advance, shown = stack.enter_context(display.progress("Compiling", left)), left
        while advance is not None and shown > left:
            advance("")
            shown -= 1

    with contextlib.ExitStack() as stack:
        session.wait(show)
