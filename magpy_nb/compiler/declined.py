"""How any stage of compiling says that a graph will stay uncompiled."""

from __future__ import annotations

from magpy_nb.trace.reasons import Cause, Reason

MAX_DETAIL = 300


class DeclinedError(Exception):
    def __init__(self, detail: str = "", reason: Reason = Reason.NOT_COMPILABLE) -> None:
        super().__init__(detail)
        self.cause = Cause(reason, detail)


def summary(error: BaseException) -> str:
    """One line about an error, for a `Cause`."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:MAX_DETAIL]


def cause_of(error: Exception) -> Cause:
    if isinstance(error, DeclinedError):
        return error.cause
    return Cause(Reason.FAULT, summary(error))
