"""A record's guards and effects, in the user's own names. It calls no code of the user's."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from magpy_nb import _C
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.ir.steps import Kind, Step
from magpy_nb.report.explanations import name_of

_ABSENT = " doesn't exist"
# It is what a step with no name stands for.
_GLOBALS = "globals()"


def describe_guards(steps: Iterable[Step]) -> list[str]:
    """Those of tensors come first, and those of Python's own machinery last."""
    guards = [step for step in steps if step.kind is Kind.GUARD]
    ranked = [(not isinstance(step.note, TensorSpec), _guard(step)) for step in guards]
    ranked.sort(key=lambda pair: (pair[0], "(" in pair[1] or "._" in pair[1]))
    texts = dict.fromkeys(text for _, text in ranked if not text.startswith(_GLOBALS))
    # A name may be looked for in one scope, and found in the next.
    found = {text.partition(" ")[0] for text in texts if not text.endswith(_ABSENT)}
    return [text for text in texts if text.removesuffix(_ABSENT) not in found]


def describe_effects(effects: Iterable[Step]) -> list[str]:
    return list(map(_effect, effects))


def _guard(step: Step) -> str:
    function, spec = step.function, step.note
    if step.late:
        return "a branch on a result goes the same way"
    if function is _C.are_distinct:
        return f"{len(step.args)} objects are not one another"
    if function is _C.are_disjoint:
        return "no tensor that is written to overlaps another"
    name = (name_of(step.args[0]) if step.args else "") or _GLOBALS
    if isinstance(spec, TensorSpec):
        sizes = ", ".join("any" if size is None else str(size) for size in spec.constants()[0])
        kind = str(spec.dtype).removeprefix("torch.")
        return f"{name} is {kind}[{sizes}] on {spec.device}" + ", with grad" * spec.requires_grad
    if function is _C.is_routine:
        return f"{name.removesuffix('.__code__')} has the code of {step.note}"
    if function is _C.is_present:
        return f"{name} exists"
    if function is _C.has_type:
        return f"{name} is a {name_of(step.args[1])}"
    if function in (operator.truth, _C.is_falsy):
        return f"{name} is {function is operator.truth}"
    if function in (_C.is_equal, _C.is_same):
        is_absent = step.args[1] is _C.MISSING
        return name + (_ABSENT if is_absent else f" is {name_of(step.args[1]) or _GLOBALS}")
    return name_of(step)


def _effect(step: Step) -> str:
    name, args = getattr(step.function, "__name__", ""), step.args
    if args and getattr(args[0], "kind", None) is Kind.FRAMES:
        return "the code returns" if name == "clear" else "Python goes on from where the trace ends"
    if name == "__setitem__" and type(args[1]) is not slice:
        target, value = name_of(Step(Kind.HOST, _C.dict_entry, args[:2])), _value(args[2])
        return f"{target} = {'the next item' if value == target else value}"
    if name == "extend":
        return f"{name_of(args[0])} gets new items"
    if name == "__set__":
        return f"{name_of(Step(Kind.HOST, _C.field, (args[1], args[0])))} = {_value(args[2])}"
    return name_of(step)


def _value(value: object) -> str:
    if isinstance(value, Step) and value.late:
        return "a result of the graph" if value.kind is Kind.TENSOR else "a value made of results"
    return name_of(value)
