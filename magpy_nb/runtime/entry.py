"""The call that turns the hook on. It is traced when one compiled function calls another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from magpy_nb import _C
from magpy_nb.runtime.options import Options


class Entry:
    drive: Callable[..., Any]

    def call(
        self,
        options: Options,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        return _C.call_hooked((self.drive, options, options.flavour), function, args, kwargs)
