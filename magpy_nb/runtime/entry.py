"""The call that turns the hook on. It is traced when one compiled function calls another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from magpy_nb import _C
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.verifying import verified_call


class Entry:
    drive: Callable[..., Any]

    def call(
        self,
        options: Options,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        call = verified_call if options.verify else _C.call_hooked
        return call((self.drive, options, options.mask), function, args, kwargs)
