"""Progress bars. Like `print`, an update of one only shows data, so it can be an effect."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from types import CodeType

from magpy_nb import _C
from magpy_nb.capture.state import output
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Obj, Shadow
from magpy_nb.capture.values import host

STALE = "<stale>"
_PACKAGE = f"{os.sep}tqdm{os.sep}"
_UPDATES = frozenset(
    "update set_postfix set_postfix_str set_description set_description_str".split()
)


def defer_update(
    r: Recorder, function: Obj, args: Sequence[Shadow], kwargs: Mapping[str, Shadow]
) -> bool:
    """Return whether the call, which is the last act of its instruction, has become an effect."""
    if function.is_new or function.real.__code__.co_name not in _UPDATES:
        return False
    code: CodeType = function.real.__code__
    if _PACKAGE not in code.co_filename or not args:
        return False
    frame, bar, shown = r.frame, args[0], [*args[1:], *kwargs.values()]
    if not isinstance(bar, Obj) or bar.is_new:
        return False
    is_unused = frame.instructions[frame.index + 1].name == "POP_TOP"
    if (
        not is_unused
        or bar.attributes in r.effects.written
        or not all(host.is_data(r, one) for one in shown)
    ):
        return False
    r.guard(_C.is_same, function.step, function.real)
    operands = [host.Operands(r)(value)[1] for value in shown]
    output.defer(r, _C.call_with_keywords, function.real, tuple(kwargs), bar.step, *operands)
    bar.fields[STALE] = None  # Until the effect, a replay would read its old state.
    frame.is_tolerant, frame.needs_check = True, False
    return True
