"""Finds the prompt, such as `In[3]`, behind the file name that IPython gave a cell's code."""

from __future__ import annotations

import linecache

from IPython.core.interactiveshell import InteractiveShell


def cell_label(shell: InteractiveShell, filename: str) -> str | None:
    if hasattr(shell.compile, "format_code_name"):
        known = shell.compile.format_code_name(filename)
        return known[1] if known else None
    # Older versions keep no map of names, but their history holds the same text.
    source = cell_source(filename)
    history = shell.history_manager.input_hist_parsed if shell.history_manager and source else []
    numbers = (n for n in reversed(range(len(history))) if history[n].rstrip() == source)
    return next((f"In[{number}]" for number in numbers), None)


def cell_source(filename: str) -> str:
    return "".join(linecache.getlines(filename)).rstrip()
