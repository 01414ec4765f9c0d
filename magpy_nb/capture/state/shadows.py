"""Stand-ins for the values of a run."""

from __future__ import annotations

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from magpy_nb import _C, torch_compat
from magpy_nb.ir.steps import Kind, Step

T = TypeVar("T")
# It yields a Frame that is about to be entered, or WAIT for the instruction's real result.
Run: TypeAlias = Generator[Any, Any, T]
WAIT, CALLED = object(), object()
# Tells which of two things the run has made first.
births = itertools.count()

INTEGERS = (int, np.int64, np.int32)
FLOATS = (float, np.float64, np.float32)
NUMBERS_AND_TEXT = (*INTEGERS, *FLOATS, str)
BOOLEANS = (bool, np.bool_)
NUMPY_SCALARS = frozenset({*INTEGERS, *FLOATS, *BOOLEANS} - {int, float, bool})
SUBCLASSED = (int, float, str)  # by enums, mostly
DESCRIPTORS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
# Immutable, and none of their methods has an effect, but for `with device:`.
DATA_TYPES = frozenset(
    {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
    | {torch.finfo, torch.iinfo, types.CodeType}
    | NUMPY_SCALARS
)
_BOUND_TYPES: dict[type, type] = {
    types.MethodDescriptorType: types.BuiltinMethodType,
    types.ClassMethodDescriptorType: types.BuiltinMethodType,
    types.WrapperDescriptorType: types.MethodWrapperType,
}
_PLAIN_TYPES = DATA_TYPES | {*DESCRIPTORS, np.ufunc}


class Shadow:
    """`step` fetches the value again at replay. It is None for constants and for new objects."""

    __slots__ = ("real", "step")
    real: Any
    step: Step | None


class Plain(Shadow):
    """A value that a record may hold as a constant. Until it is pinned, it is symbolic."""

    __slots__ = ("is_pinned", "is_typed", "is_volatile")

    def __init__(self, real: Any, step: Step | None = None, is_volatile: bool = False) -> None:
        self.real = real
        self.step = step
        self.is_pinned = self.is_typed = step is None
        self.is_volatile = is_volatile


class Shape(Plain):
    """A `torch.Size` of which some sizes are symbolic. Pinning it pins them all."""

    __slots__ = ("parts",)

    def __init__(self, parts: Sequence[Plain]) -> None:
        operands = tuple(part.real if part.is_pinned else part.step for part in parts)
        step = Step(Kind.HOST, torch.Size, (Step(Kind.HOST, _C.make_tuple, operands),))
        super().__init__(torch.Size(part.real for part in parts), step)
        self.is_typed = True
        self.parts = list(parts)


class Obj(Shadow):
    """An object with identity. One that the run made has no `real`: it is all in these fields."""

    __slots__ = ("attributes", "base", "born", "cls", "content", "fields", "is_new")

    def __init__(
        self, base: type, cls: Shadow | None, real: Any = None, step: Step | None = None
    ) -> None:
        self.real = real
        self.step = step
        self.is_new = step is None
        self.born = next(births) if step is None else -1
        self.base = base  # the native class that lays it out
        self.cls = cls  # None until it is guarded
        self.attributes: Obj | None = None  # its __dict__
        self.fields: dict[str, Shadow | None] = {}  # slots and native members; None if empty
        self.content: Any = None  # Items or Entries, or the look-ups made on a class


class Tensor(Obj):
    """A result of the graph is held weakly, so that capture frees memory when eager would."""

    __slots__ = ("is_guarded", "node", "reference", "shape")

    def __init__(self, real: torch.Tensor, step: Step, is_result: bool) -> None:
        super().__init__(torch_compat.TensorBase, class_shadow(type(real)) if is_result else None)
        self.node = step
        self.reference = weakref.ref(real)
        self.is_guarded = is_result
        self.shape: Plain | None = None  # once it is known to vary, and has been asked for
        if not is_result:
            self.real, self.step, self.born, self.is_new = real, step, -1, False

    @property
    def tensor(self) -> torch.Tensor:
        tensor = self.reference()
        assert tensor is not None, "the shadow outlived its tensor"
        return tensor


class Unread(Shadow):
    """A local from before the trace. Passing it along unread needs no guard."""

    __slots__ = ("shadow",)

    def __init__(self, real: Any, step: Step) -> None:
        self.real = real
        self.step = step
        self.shadow: Shadow | None = None


NONE, TRUE, FALSE, NULL = Plain(None), Plain(True), Plain(False), Plain(_C.MISSING)


# Of a class that is known by identity. One serves all its instances.
class_shadow: Callable[[type], Plain] = functools.cache(Plain)


def is_fixed_class(cls: type) -> bool:
    """Whether a class is known by identity. Any other may be redefined, and still hit."""
    return is_tensor_class(cls) or _C.native_base(cls) is cls


def is_tensor_class(cls: type) -> bool:
    return cls is torch.Tensor or cls is torch.nn.Parameter


def is_plain(value: Any) -> bool:
    kind = type(value)
    if type(kind) is type and kind in _PLAIN_TYPES:
        return True
    if kind is types.BuiltinFunctionType:
        owner = value.__self__
        return owner is None or type(owner) is types.ModuleType or _is_native_owner(owner)
    return value is _C.MISSING or (issubclass(kind, type) and is_fixed_class(value))


def _is_native_owner(owner: Any) -> bool:
    # A function that pybind11 made is bound to a private record of its own.
    if type(owner).__name__.startswith(("PyCapsule", "pybind11_detail_function_record")):
        return True
    return _C.is_subtype(type(owner), type) and is_fixed_class(owner)


def new_object(base: type, **fields: Shadow | None) -> Obj:
    made = Obj(base, class_shadow(base))
    made.fields = fields
    return made


def new_method(function: Shadow, owner: Shadow) -> Obj:
    base = _BOUND_TYPES.get(type(function.real), types.MethodType)
    made = Obj(base, class_shadow(base))
    made.fields = {"__func__": function, "__self__": owner}
    return made
