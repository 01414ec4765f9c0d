"""What `is` gives for two shadows, and the guards that keep it so."""

from __future__ import annotations

import operator

import torch

from magpy_nb.capture.state import sizes
from magpy_nb.capture.state.cuts import unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Obj, Plain, Shadow, Tensor

# Equal values of these types may or may not be one object.
_COPIABLE = (int, float, complex, str, bytes, range, torch.Size, torch.device)


def identical(r: Recorder, left: Shadow, right: Shadow) -> bool:
    if left is right:
        return True
    if isinstance(left, Plain) and isinstance(right, Plain):
        if r.kind(left) is not r.kind(right):
            return False
        if r.pin(left) != r.pin(right) and left.real == left.real:
            return False
        if type(left.real) in _COPIABLE and (
            left.real is not right.real or left.step or right.step
        ):
            raise unmodelled("`is` on numbers or text")
        return left.real is right.real
    if isinstance(left, Plain):
        left, right = right, left
    assert isinstance(left, Obj)
    if left.base in (tuple, frozenset) and r.kind(right) is left.base:
        if _holds_the_new(left) != _holds_the_new(right):
            return False
        raise unmodelled("`is` on tuples")
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        if left.real is right.real:
            r.rely_on_identity(left.step)
        sizes.watch(left.node)
        sizes.watch(right.node)
    if left.is_new or (isinstance(right, Obj) and right.is_new):
        return False
    if not (isinstance(right, Plain) and right.real is None and left.cls is not None):
        r.guard(operator.is_not, left.step, r.operand(right))
    return False


def _holds_the_new(value: Shadow) -> bool:
    """Whether it is a tuple with an item that the run has made, and that is no constant."""
    if not isinstance(value, Obj) or not value.is_new or value.base is not tuple:
        return False
    made = (item for item in value.content.known if isinstance(item, Obj) and item.is_new)
    return any(item.base not in (tuple, frozenset, slice) for item in made)
