"""The labels of a function that the run has made, which `functools.wraps` reads and sets."""

from __future__ import annotations

import types

from magpy_nb import _C
from magpy_nb.capture.state.cuts import unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, Obj, Plain, Shadow
from magpy_nb.capture.values.stores import items_of, namespace, new_dict, new_sequence

# The classes of the values that each takes. None stands for any.
LABELS: dict[str, tuple[type, ...] | None] = {
    "__module__": None,
    "__doc__": None,
    "__name__": (str,),
    "__qualname__": (str,),
    "__annotations__": (dict,),
    "__annotate__": (types.FunctionType, type(None)),
    "__type_params__": (tuple,),
}


def is_label(owner: Obj, name: str) -> bool:
    return owner.is_new and owner.base is types.FunctionType and name in LABELS


def first_label(r: Recorder, function: Obj, name: str) -> Shadow:
    """For one that has not been set."""
    code, scope = function.fields["__code__"], function.fields["__globals__"]
    assert code is not None and scope is not None
    if name == "__module__" and "__name__" not in namespace(r, scope).written:
        return namespace(r, scope).named(r, "__name__") or NONE
    if name == "__doc__":
        return Plain(types.FunctionType(code.real, {}, closure=_empty_cells(code.real)).__doc__)
    if name == "__qualname__":  # Code is known by its content, of which this is no part.
        return r.read(code.real.co_qualname, getattr, r.operand(code), "co_qualname")
    if name == "__type_params__":
        return new_sequence(tuple, [])
    if name != "__annotations__" or function.fields["__annotate__"] is not NONE:
        raise unmodelled(f"the attribute {name} of a function")
    given = function.fields["<annotations>"] or NONE
    flat = [] if given is NONE else items_of(r, given).all(r)
    set_label(r, function, name, made := new_dict(r, zip(flat[::2], flat[1::2], strict=True)))
    return made


def set_label(r: Recorder, function: Obj, name: str, value: Shadow | None) -> None:
    kinds, fields = LABELS[name], function.fields
    # Setting either of these two resets the other.
    is_lost = name == "__annotations__" and fields["__annotate__"] is not NONE
    is_lost |= name == "__annotate__" and "__annotations__" in fields
    if value is None or is_lost or (kinds is not None and r.kind(value) not in kinds):
        raise unmodelled(f"setting {name} on a function")
    r.recomputed.note_write(r, function, name)
    r.put(fields, name, value)
    descriptor = Plain(_C.class_entry(types.FunctionType, name))
    r.put(r.effects.written_fields, (function, name), descriptor)


def _empty_cells(code: types.CodeType) -> tuple[types.CellType, ...]:
    return tuple(types.CellType() for _ in code.co_freevars)
