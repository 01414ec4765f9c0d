"""`warnings.warn` is an effect, while no filter would make it raise."""

from __future__ import annotations

import warnings
from types import CodeType
from typing import Any

from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state import output
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.frames import origin_of
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, Plain, Shadow
from magpy_nb.ir.reasons import Reason


@models(warnings.warn)
def _warn(r: Recorder, message: Shadow, category: Any = NONE, stacklevel: Any = None) -> None:
    frame: Any = r.frame
    index = frame.index
    for _ in range(1, 1 if stacklevel is None else r.pin(stacklevel)):
        frame, index = frame and frame.caller, frame and frame.caller_index
    kind = r.pin(category) or UserWarning if isinstance(category, Plain) else None
    is_plain = r.kind(message) is str and isinstance(kind, type) and issubclass(kind, Warning)
    # A trace that writes to the module may have changed its filters, or how it shows warnings.
    is_changed = any(
        written.real is vars(warnings) or written.real is warnings.filters
        for written in r.effects.written
    )
    if frame is None or not is_plain or is_changed or not _only_shows(kind):
        raise Cut(Reason.UNKNOWN_CALL, "this warn()")
    r.guard(_only_shows, kind)
    output.defer(r, _warn_at, r.operand(message), kind, frame.code.step, index, frame.globals.step)
    r.frame.is_tolerant = True


def _only_shows(category: Any) -> bool:
    filters: Any = warnings.filters
    raises = any(
        action == "error" and issubclass(category, kind) for action, _, kind, *_ in filters
    )
    is_usual = vars(warnings)["showwarning"] is vars(warnings)["_showwarning_orig"]
    return is_usual and not raises and vars(warnings)["defaultaction"] != "error"


def _warn_at(message: str, category: type[Warning], code: CodeType, index: int, scope: Any) -> None:
    filename, line, _ = origin_of(code, index)
    registry = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(
        message, category, filename, line, scope.get("__name__", "<string>"), registry
    )
