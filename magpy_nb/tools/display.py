"""How the tools show things, in a terminal and in a notebook: colours, times and progress."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator

from tqdm.auto import tqdm

from magpy_nb.tools.command import printable

_COLOURS = {"bold": 1, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def shows_colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    return bool(os.environ.get("FORCE_COLOR")) or in_notebook() or sys.stdout.isatty()


def coloured(text: str, colour: str) -> str:
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if shows_colour() else text


def duration(seconds: float, digits: str = ".4g") -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:{digits}} {unit}"


class _Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # or tqdm would leave a thread in the kernel


# Making tqdm's own lock would fix the start method of the user's `multiprocessing`.
_Bar.set_lock(threading.RLock())


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function that counts one step, with a note. A log gets no bar."""
    with _Bar(desc=label, total=total, leave=False, disable=None, miniters=1) as bar:

        def advance(note: str) -> None:
            bar.set_postfix_str(printable(note), refresh=False)
            bar.update()

        try:
            yield advance
        finally:
            bar.total = bar.n  # An unfinished bar would stay in a notebook.
