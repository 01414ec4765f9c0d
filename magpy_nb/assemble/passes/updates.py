"""Makes `total += 1` read `total` again after the graph, during which other threads run.

In eager nothing comes between such a read and its write, so programs count on that with no lock.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable
from typing import Any

from magpy_nb import _C
from magpy_nb.ir.steps import Kind, Step

_SUMS = (operator.add, operator.iadd, operator.sub, operator.isub)
_DICT_SETTERS = (dict.__setitem__, collections.OrderedDict.__setitem__)


def reread_totals(effects: list[Step], steps: list[Step]) -> list[Step]:
    """`steps` has the guards, which tell what is a number."""
    kinds = {step.args[0]: step.args[1] for step in steps if step.function is _C.has_type}

    def renewed(effect: Step) -> Step:
        is_own_read = _test_for_read(effect)
        sums, value = [], effect.args[-1]
        while isinstance(value, Step) and value.kind is Kind.HOST and value.function in _SUMS:
            sums.append(value)
            value = value.args[0]
        is_number = isinstance(value, Step) and kinds.get(value) in (int, float)
        if not (sums and is_number and is_own_read(value)):
            return effect
        # Nothing may fail this late. If it is no such number now, the earlier one stands.
        again = _late(value.function, *value.args)
        choices = _late(_C.make_tuple, value, again)
        total = _late(_C.item_at, choices, _late(_C.has_type, again, kinds[value]))
        for step in reversed(sums):
            total = _late(step.function, total, step.args[1])
        return Step(effect.kind, effect.function, (*effect.args[:-1], total))

    return [renewed(effect) if effect.args else effect for effect in effects]


def _test_for_read(effect: Step) -> Callable[[Step], bool]:
    """Whether a step reads the place that this effect writes to."""
    place = effect.args[:-1]
    if effect.function in _DICT_SETTERS:
        return lambda read: read.function is _C.dict_entry and read.args == place
    if getattr(effect.function, "__name__", None) == "__set__":  # of a cell or a slot
        return lambda read: (
            (read.function is _C.cell_content and read.args == place[1:])
            or (read.function is _C.field and read.args == place[::-1])
        )
    return lambda read: False


def _late(function: Callable[..., Any], *args: Any) -> Step:
    step = Step(Kind.HOST, function, args)
    step.late = True
    return step
