"""Hears the warnings that one real instruction gives, whatever the filters make of them.

It is a filter in front of the user's, which matches nothing of theirs. `catch_warnings` won't do:
it makes Python forget which warnings it has shown, and would keep an "error" filter from raising.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


class Listener:
    """Warnings that would be blamed on a line of `module` are held back, for `pass_on`."""

    def __init__(self, module: str) -> None:
        self.has_heard = False
        self._module = module
        self._text, self._is_ours = "", False
        self._held: list[tuple[str, type[Warning]]] = []
        self._filters: Any = None
        self._registry: dict[Any, Any] = {}
        self._thread = threading.get_ident()

    def start(self, scope: dict[str, Any], on_warning: Callable[[], None] = lambda: None) -> None:
        """`scope` has the globals of the frame that runs the instruction."""
        self.has_heard, self._on_warning = False, on_warning
        texts, modules = (
            SimpleNamespace(match=self._on_text),
            SimpleNamespace(match=self._on_module),
        )
        self._filter: Any = ("ignore", texts, self, modules, 0)
        self._filters = warnings.filters
        self._filters.insert(0, self._filter)
        # Python asks no filter about a warning that the registry says it has shown.
        registry = scope.get("__warningregistry__")
        self._registry = registry if type(registry) is dict else {}
        self._replace_marks(True, self)

    def stop(self) -> None:
        if self._filters is not None:
            with contextlib.suppress(ValueError):  # `resetwarnings` has been called.
                self._filters.remove(self._filter)
            self._replace_marks(self, True)
            self._filters = self._filter = None
            self._registry, self._on_warning = {}, lambda: None

    def pass_on(self) -> None:
        """Give those that were held back again, as from the nearest frame of another module."""
        if not self._held:
            return
        held, self._held = self._held, []
        level, frame = 2, sys._getframe(1)
        while frame.f_back is not None and frame.f_globals.get("__name__") == self._module:
            level, frame = level + 1, frame.f_back
        for text, category in held:
            warnings.warn(text, category, stacklevel=level)

    def _replace_marks(self, old: object, new: object) -> None:
        for key in [key for key, mark in self._registry.items() if mark is old]:
            self._registry[key] = new

    # What `warnings` calls, in this order for a filter.

    def _on_text(self, text: str) -> bool:
        if threading.get_ident() != self._thread:
            return False
        self.has_heard, self._text = True, text
        self._on_warning()
        return True

    def _on_module(self, module: str) -> bool:
        if threading.get_ident() != self._thread:
            return False
        self._is_ours = module == self._module
        return self._is_ours

    def __subclasscheck__(self, category: type[Warning]) -> bool:
        if self._is_ours and threading.get_ident() == self._thread:
            self._is_ours = False
            self._held.append((self._text, category))
        return True

    def __bool__(self) -> bool:
        """As a mark in the registry."""
        self.has_heard |= threading.get_ident() == self._thread
        return True
