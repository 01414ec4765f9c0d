"""An op that warns is left to the interpreter, which gives the warning as eager does on every run.

Torch gives some warnings only once in a process. The capture has had that one, so its op may stay.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.listener import Listener
from magpy_nb.capture.state.op_observer import tensors_in
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Plain, Shadow, Shape, Tensor
from magpy_nb.capture.tensors import layouts
from magpy_nb.capture.values import host, size_arithmetic
from magpy_nb.capture.values.stores import items_of
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.specs import Varies
from magpy_nb.ir.steps import TensorStep, steps_in
from magpy_nb.torch_compat import storage_id

_COVARIANCES = frozenset({"cov", "corrcoef"})
_VARIANCES = _COVARIANCES | {"var", "std", "var_mean", "std_mean"}


def check_op(
    r: Recorder, node: TensorStep, args: Sequence[Shadow], kwargs: Mapping[str, Shadow]
) -> None:
    """For an op that has just run, and is not in the trace yet."""
    if r.op_observer.listener.has_heard and _always_warns(r, node, args, kwargs):
        raise Cut(Reason.TENSOR_OP, f"{node.function.name}(), which warns,")
    if node.varies is Varies.SIZES and node.function.name in _VARIANCES:
        _expect_enough_values(r, node, args[0] if args else kwargs["input"])


def has_warned_before(r: Recorder) -> bool:
    """For an instruction that can't be tried again. The next capture shows if it always warns."""
    place = r.frame.routine, r.frame.index
    if place in r.feedback.warning_places:
        return True
    r.op_observer.doubts.add(place)
    return False


def _expect_enough_values(r: Recorder, node: TensorStep, tensor: Shadow) -> None:
    """At other sizes, a variance warns that it has too few."""
    assert isinstance(tensor, Tensor)
    rest, named = node.args[1:], node.kwargs
    dims: Any = named.get("dim", named.get("axis", rest[0] if rest else None))
    dims = -1 if node.function.name in _COVARIANCES else dims
    flags = (value for value in rest if type(value) is bool)
    correction = named.get("correction", named.get("unbiased", next(flags, None)))
    if any(steps_in((dims, correction))):
        raise Cut(Reason.TENSOR_OP, f"{node.function.name}() with changing arguments")
    shape = layouts.shape_of(r, tensor)
    parts = shape.parts if isinstance(shape, Shape) else [*map(Plain, shape.real)]
    if isinstance(dims, int):  # A bool in that place is `unbiased`.
        dims = () if isinstance(dims, bool) else (dims,)
    count = size_arithmetic.product(r, [parts[dim] for dim in dims] if dims and parts else parts)
    least = Plain(1 if correction is None else math.floor(correction))
    if r.sizes.includes(count):
        r.pin(size_arithmetic.apply(r, operator.gt, count, least))


def _always_warns(
    r: Recorder, node: TensorStep, args: Sequence[Shadow], kwargs: Mapping[str, Shadow]
) -> bool:
    """An op with no effect is simply run again."""
    reals = [_real(r, value) for value in args]
    named = {name: _real(r, value) for name, value in kwargs.items()}
    changed = r.op_observer.written | r.op_observer.reshaped
    storages = map(storage_id, tensors_in([reals, [*named.values()]]))
    # A checkpoint's hooks would count what a second run saves.
    if r.op_observer.random_device or r.recomputed.open or not changed.isdisjoint(storages):
        return has_warned_before(r)
    listener = Listener(__name__)
    listener.start({})
    try:
        node.function.resolve()(*reals, **named)
    except Exception:
        return True
    finally:
        listener.stop()
    return listener.has_heard


def _real(r: Recorder, value: Shadow) -> Any:
    if isinstance(value, Tensor):
        return value.tensor
    if isinstance(value, Plain):
        return value.real
    if r.kind(value) is slice:
        return slice(*(_real(r, part) for part in host.slice_parts(r, value)))
    items = [_real(r, item) for item in items_of(r, value).all(r)]
    return items if r.kind(value) is list else tuple(items)
