"""Says why a guard failed, in the user's own names. It calls no code of the user's."""

from __future__ import annotations

import dataclasses
import linecache
import operator
import types
from typing import Any, NamedTuple

import torch

from magpy_nb import _C
from magpy_nb.capture.code.libraries import is_installed, is_users
from magpy_nb.capture.state.naming import variable_of
from magpy_nb.capture.state.reader import is_dense
from magpy_nb.capture.state.shadows import DATA_TYPES, is_tensor_class
from magpy_nb.capture.values.operator_table import OPERATORS
from magpy_nb.ir.reasons import HINTS, Cause, Origin, Reason
from magpy_nb.ir.sizes import WrongSizeError
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.ir.steps import Kind, Step
from magpy_nb.report.labels import source_label

MAX_TEXT = 60
_MODULE_TABLES = ("._modules", "._parameters", "._buffers")
_SYMBOLS = {
    op.function: symbol.removesuffix("=") if op.in_place else symbol
    for symbol, op in OPERATORS.items()
}
# The hints of these, which are the reasons for a break, ask for an edit at its line.
_IN_THE_CODE = list(Reason)[: list(Reason).index(Reason.TOO_LONG) + 1]
_MEMBERS = type.__dict__["__dict__"].__get__


class Explanation(NamedTuple):
    text: str
    is_new_size: bool


def explain(step: Step, subject: Any) -> Explanation:
    """For a step that has failed, and its first operand."""
    if step.note is WrongSizeError:
        return Explanation("at these sizes, the code does something else", is_new_size=True)
    if isinstance(step.note, TensorSpec):
        is_tensor = is_tensor_class(type(subject)) and is_dense(subject)
        is_new_size = is_tensor and subject.shape != step.note.shape
    else:
        is_new_size = step.function is _C.is_equal and step.args[0].function is _C.size_of
    return Explanation(_in_words(step, subject), is_new_size)


def _in_words(step: Step, subject: Any) -> str:
    if step.late:
        return "a branch on a tensor's value went the other way"
    function, name = step.function, name_of(step.args[0] if step.args else None)
    if step.kind is not Kind.GUARD:
        return f"`{name_of(step)}` can no longer be computed"
    if isinstance(step.note, TensorSpec):
        return _tensor_change(name, step.note, subject)
    if function is _C.are_distinct:
        return "two objects that were separate are now one"
    if function is int.__le__ and step.args[0].function is _C.reachable_bytes:
        return "what the code lets go of has grown, and may have to be freed sooner"
    if function is int.__le__:
        return f"`{name_of(step.args[0].args[0])}` has grown past {step.args[1]:,} elements"
    if function is _C.are_disjoint:
        return "a tensor that is written to now overlaps another"
    if redefinition := _redefinition(step, subject):
        return redefinition
    if function is _C.is_routine:
        return f"`{name.removesuffix('.__code__')}` is no longer the same `{step.note}`"
    if function is _C.is_present or subject is _C.MISSING:
        return f"`{name}` no longer exists"
    if function is _C.dies_quietly:
        return f"`{name}` now has a finalizer"
    if function is _C.has_type:
        return f"`{name}` was a {step.args[1].__name__}, now a {_C.class_name(type(subject))}"
    if function in (operator.truth, _C.is_falsy):
        return f"`{name}` was {function is operator.truth}, now {_show(subject)}"
    expected = step.args[-1]
    if expected is _C.MISSING:
        return f"`{name}` didn't exist, and is now {_show(subject)}"
    if function in (_C.is_equal, _C.is_same) and not isinstance(expected, Step):
        return f"`{name}` was {_show(expected)}, now {_show(subject)}"
    if function is operator.ge and not isinstance(expected, Step):
        return f"`{name}` was at least {expected}, now {_show(subject)}"
    if function is _C.is_same:
        return f"`{name}` is no longer `{name_of(expected)}`"
    if function is operator.is_not:
        return f"`{name}` is now `{name_of(expected)}`"
    return f"`{name_of(step)}` no longer holds"


def _redefinition(step: Step, subject: Any) -> str | None:
    """If a function or a class has given way to another of its name."""
    if step.function is _C.is_routine and type(subject) is types.CodeType:
        name, old = subject.co_qualname, step.note
        filename: str | None = subject.co_filename
    elif step.function is _C.is_same and all(_is_class(one) for one in (subject, step.args[1])):
        name, old = _C.class_name(subject), _C.class_name(step.args[1])
        members = _MEMBERS(subject).values()
        methods = (one for one in members if type(one) is types.FunctionType)
        filename = next((method.__code__.co_filename for method in methods), None)
    else:
        return None
    if name != old or "<lambda>" in name:
        return None
    owner = name.rpartition("<locals>.")[2].partition(".")[0]
    return f"`{owner}` was redefined" + (f" in {source_label(filename)}" if filename else "")


def _is_class(value: Any) -> bool:
    return _C.is_subtype(type(value), type)


def name_of(value: Any, depth: int = 0) -> str:
    if not isinstance(value, Step):
        return _show(value)
    if isinstance(value.note, str) and value.kind is not Kind.GUARD:
        return str(value.note)
    if variable := variable_of(value):
        return variable
    if depth > 30 or value.kind is Kind.TENSOR:
        return "..."
    function, arguments = value.function, value.args
    if function is _C.call_with_keywords:
        function, arguments = arguments[0], arguments[2 : len(arguments) - len(arguments[1])]
    names = [name_of(arg, depth + 1) for arg in arguments[:3]]
    label = {_C.type_of: "type", _C.size_of: "len"}.get(function) or _function_name(function)
    if label in ("__getitem__", "getitem") and len(names) == 2:
        return f"{names[0]}[{names[1]}]"
    if function is slice and len(names) == 3:
        return ":".join("" if name == "None" else name for name in names).removesuffix(":")
    if label == "__new__" and names:
        return f"a new {names[0]}"
    if function in (_C.make_tuple, _C.make_list):
        return f"[{', '.join(names)}{', ...' * (len(arguments) > len(names))}]"
    if type(function) is types.MethodDescriptorType and names:
        return f"{names[0]}.{function.__name__}({', '.join(names[1:])})"
    if function is _C.dict_entry:
        return _entry_name(value.args[0], names[0], value.args[1], names[1])
    if function in (_C.instance_dict, _C.cell_content):
        return names[0]
    if function in (_C.class_entry, _C.inherited_entry):
        return f"{names[0]}.{value.args[-1]}"
    if function is _C.field and not isinstance(value.args[1], Step):
        return f"{names[0]}.{value.args[1].__name__}"
    if function is _C.item_at:
        return f"{names[0]}[{names[1]}]"
    if function in _SYMBOLS:
        text = f" {_SYMBOLS[function]} ".join(names)
        return f"({text})" if depth else text
    return f"{label}({', '.join(names)})"


def _function_name(function: Any) -> str:
    """One that is itself a step was read from the user's code."""
    return name_of(function) if isinstance(function, Step) else getattr(function, "__name__", "f")


def _entry_name(mapping: Any, owner: str, key: Any, key_name: str) -> str:
    if type(key) is not str:
        return f"{owner}[{key_name}]"
    if not owner or owner.endswith((".__globals__", "__builtins__")):
        return key
    if owner.endswith(_MODULE_TABLES):
        return f"{owner.rpartition('.')[0]}.{key}"
    is_attribute = isinstance(mapping, Step) and mapping.function is _C.instance_dict
    return f"{owner}.{key}" if is_attribute else f"{owner}[{key_name}]"


def _tensor_change(name: str, was: TensorSpec, tensor: Any) -> str:
    if not is_tensor_class(type(tensor)) or not is_dense(tensor):
        kind = tensor.layout if is_tensor_class(type(tensor)) else _C.class_name(type(tensor))
        kind = "nested one" if is_tensor_class(type(tensor)) and tensor.is_nested else kind
        return f"`{name}` was a dense tensor, now a {kind}"
    now = TensorSpec.of(tensor)
    also = f", and its dtype was {was.dtype}, now {now.dtype}" * (was.dtype != now.dtype)
    if len(was.shape) == len(now.shape):
        was = was.filled(iter(was.free_numbers(now.shape, now.stride)))
        for axis, (old, new) in enumerate(zip(was.shape, now.shape, strict=True)):
            if old != new:
                return f"`{name}.shape[{axis}]` was {old}, now {new}{also}"
    for field in dataclasses.fields(was):
        old, new = getattr(was, field.name), getattr(now, field.name)
        if old != new and field.compare:
            return f"`{name}.{field.name}` was {old}, now {new}{also * (field.name != 'dtype')}"
    return f"`{name}` is now another kind of tensor ({_C.class_name(type(tensor))})"


def _show(value: Any) -> str:
    kind = type(value)
    if _C.is_subtype(kind, type):
        return _C.class_name(value)
    if kind in (types.FunctionType, types.BuiltinFunctionType, types.ModuleType):
        return str(value.__name__)
    if not _is_data(value):
        return "a tensor" if _C.is_subtype(kind, torch.Tensor) else f"a {_C.class_name(kind)}"
    text = repr(value) if kind is not int or value.bit_length() < 200 else "a huge int"
    return text if len(text) <= MAX_TEXT else text[: MAX_TEXT - 3] + "..."


def _is_data(value: Any) -> bool:
    kind = type(value)
    return all(map(_is_data, value)) if kind is tuple else type(kind) is type and kind in DATA_TYPES


def hint_for(cause: Cause) -> str:
    if cause.first is not None:
        return "Mend the break that it follows from."
    filename = cause.origin.filename if cause.origin else ""
    if cause.reason in _IN_THE_CODE and is_users(filename) and is_installed(filename):
        return "Nothing to do, unless an option of this package avoids that line."
    return HINTS.get(cause.detail, cause.reason.hint)


def source_text(origin: Origin | None) -> tuple[str, int, str] | None:
    """A place, by what is written there."""
    if origin is None:
        return None
    text = linecache.getline(origin.filename, origin.line) or origin.filename
    return origin.function, origin.line, text
