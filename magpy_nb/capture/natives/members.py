"""A module's parameters, buffers and submodules, found without following `Module.__getattr__`.

That function would be over a quarter of the instructions of a model's capture.
"""

from __future__ import annotations

import types

import torch

from magpy_nb import _C
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Obj, Shadow
from magpy_nb.capture.values import classes
from magpy_nb.capture.values.stores import namespace

_TABLES = ("_parameters", "_buffers", "_modules")


def _known_code() -> types.CodeType | None:
    """None if it has been patched, or reads anything else in this version of torch."""
    code = getattr(torch.nn.Module.__getattr__, "__code__", None)
    if code is None or code.co_qualname != "Module.__getattr__":
        return None
    keys = tuple(one for one in code.co_consts if type(one) is str and one.isidentifier())
    names = {"__dict__", "AttributeError", "type", "__name__"}
    return code if keys == _TABLES and set(code.co_names) == names else None


LOOK_UP = _known_code()


def is_look_up(r: Recorder, function: Shadow) -> bool:
    if not isinstance(function, Obj) or r.kind(function) is not types.FunctionType:
        return False
    if "<look-up>" in function.fields and r.recomputed.open is None:
        return True
    code = classes.member(r, function, types.FunctionType, "__code__")
    if code is None or code.real is not LOOK_UP:
        return False
    if "<look-up>" not in function.fields:
        r.guard(_C.is_same, code.step, LOOK_UP, note="Module.__getattr__")
        r.put(function.fields, "<look-up>")
    return True


def find(r: Recorder, attributes: Shadow, name: str) -> Shadow | None:
    """In a module's `__dict__`. With None, it is for the real function to say."""
    if not classes.is_plain_dict(r, attributes):
        return None
    entries = namespace(r, attributes)
    for key in _TABLES:
        table = entries.named(r, key)
        if table is None or not classes.is_plain_dict(r, table):
            return None
        if (found := namespace(r, table).named(r, name)) is not None:
            return found
    return None
