"""Which host ops may raise. After a graph, those need its writes to be undone."""

from __future__ import annotations

import operator
from typing import Any

from magpy_nb import _C, torch_compat
from magpy_nb.ir.steps import Kind, Step

_BASE: Any = torch_compat.TensorBase
# The types of their arguments are guarded, and for those types no value makes them raise.
_TOTAL = {
    *(_BASE.item, _BASE.tolist, bool, float, abs, min, max, sum, str, repr, str.join),
    *(_C.make_tuple, _C.make_list, dict),
    *(getattr(operator, name) for name in "add iadd sub isub mul imul neg abs".split()),
    *(getattr(operator, name) for name in "lt le eq ne gt ge".split()),
}
_DIVISIONS = (operator.truediv, operator.itruediv)
_FORMATS = (format, float.__format__, int.__format__)


def can_fail(step: Step) -> bool:
    if step.kind is not Kind.HOST:
        return False
    if step.function in _TOTAL:
        return False
    if step.function is round:  # With no digits, or None for them, it raises for `inf` and NaN.
        return len(step.args) < 2 or type(step.args[1]) is not int
    if step.function in (_C.item_at, *_DIVISIONS, *_FORMATS):
        # With a constant position, divisor or format, it worked once and so works always.
        return isinstance(step.args[-1], Step) or step.args[-1] == "c"
    return True
