"""Undoes the compiler's shortcuts that would hide something from the monitor.

A frame under the hook runs a copy of its code with these changes, which mean the same.
"""

from __future__ import annotations

import inspect
from types import CodeType

from magpy_nb.capture.code.bytecode.dialect import HAS_SHORTCUTS, coerces_to_bool, without_coercion
from magpy_nb.capture.code.bytecode.raw import Raw, decode, new_raw

SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TEST_FOR_A_BUILTIN = ["COPY", "LOAD_COMMON_CONSTANT", "IS_OP", "POP_JUMP_IF_FALSE"]


def rewritten(code: CodeType) -> tuple[list[Raw], bool]:
    """The instructions to run, and whether they differ from the code's own."""
    raws = decode(code)
    # A frame that outlives a call keeps its code.
    if code.co_flags & SUSPENDS or not HAS_SHORTCUTS:
        return raws, False
    result, is_changed = [], False
    for number, raw in enumerate(raws):
        result.append(raw)
        if raw.name == "COMPARE_OP" and coerces_to_bool(raw):
            # A comparison of tensors is an op, whose result has to reach the stack.
            raw.arg, is_changed = without_coercion(raw), True
            result.append(new_raw("TO_BOOL", beside=raw))
        elif raw.name == "COPY" and _is_test_for_a_builtin(raws[number : number + 4]):
            # `any`, `all` or `tuple` of a generator: take the call, not the loop that imitates it.
            raw.name, raw.target, is_changed = "JUMP_FORWARD", raws[number + 3].target, True
    return result, is_changed


def _is_test_for_a_builtin(raws: list[Raw]) -> bool:
    return [raw.name for raw in raws] == _TEST_FOR_A_BUILTIN
