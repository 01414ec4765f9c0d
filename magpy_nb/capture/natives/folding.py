"""Arrays that the run makes from constants. Each is worked out at capture, on a copy of our own.

So a replay does none of that NumPy work. An array from outside counts as a constant if it is small
and keeps its contents, which a guard compares. A view of one is taken again at each replay.
"""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from magpy_nb import _C
from magpy_nb.capture.state.builder import Builder, Rebuildable
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.reader import Span, name_of_type
from magpy_nb.capture.state.recomputed import ARRAYS
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import FLOATS, Obj, Plain, Shadow, Tensor, is_plain
from magpy_nb.capture.values import host
from magpy_nb.capture.values.stores import MAX_ITEMS, items_of, new_sequence
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step, TensorStep

# A record keeps the arrays that leave it, and compares those from outside on each hit.
MAX_MADE_BYTES = 16 << 20
MAX_COMPARED_BYTES = 64 << 10
_VIEWING = "reshape ravel squeeze expand_dims transpose swapaxes moveaxis getattr".split()
_NUMERIC = "biufc"
_TENSOR = "<tensor>"  # the field for a tensor that shares the array's memory


class Array(Rebuildable):
    """`value` is our copy. Copies share memory where the real arrays do."""

    __slots__ = ("owner", "value")

    def __init__(self, r: Recorder, value: np.ndarray, owner: Array | None = None) -> None:
        super().__init__(np.ndarray, r.frame.checkpoint())
        self.value = value
        self.owner = owner or self

    def share_with(self, r: Recorder, tensor: Tensor) -> None:
        self.refuse_shared()
        r.put(self.owner.fields, _TENSOR, tensor)

    def refuse_shared(self) -> None:
        if _TENSOR in self.owner.fields:
            raise unmodelled("an array that shares its memory with a tensor")

    def read(self, r: Recorder) -> np.ndarray:
        r.recomputed.note_read(self.owner)
        r.recomputed.note_read(ARRAYS)
        tensor = self.owner.fields.get(_TENSOR)
        if isinstance(tensor, Tensor) and any(
            isinstance(step, TensorStep) and tensor.node.owner in step.writes for step in r.steps
        ):
            self.refuse_shared()
        return self.value

    def rebuild(self, escape: Builder) -> Step | None:
        value, whole = self.value, self.owner.value
        if _TENSOR in self.owner.fields or not value.flags.writeable or not whole.flags.owndata:
            return None
        if self is self.owner:
            return escape.build(np.ndarray.copy, value.copy("K"), "K")
        if not whole.flags.forc or not value.size:
            return None
        layout = value.ctypes.data - whole.ctypes.data, value.strides
        return escape.build(np.ndarray, value.shape, value.dtype, escape(self.owner), *layout)


def is_array(r: Recorder, value: Shadow) -> bool:
    return isinstance(value, Obj) and not isinstance(value, Tensor) and r.kind(value) is np.ndarray


class Constants:
    """Turns shadows into real values, and collects the arrays among them."""

    def __init__(self, r: Recorder) -> None:
        self.r = r
        self.arrays: list[tuple[Obj, np.ndarray]] = []

    def __call__(self, value: Shadow, depth: int = host.MAX_NESTING) -> Any:
        r, kind = self.r, self.r.kind(value)
        if isinstance(value, Plain):
            if kind in FLOATS and not (value.step and value.step.late) and r.varies(value):
                raise unmodelled("an array of changing numbers")
            return r.pin(value)
        if isinstance(value, Array):
            self.arrays.append((value, value.read(r)))
            return value.value
        if isinstance(value, Obj) and kind is np.ndarray:
            read_early(r, value)
            self.arrays.append((value, _numeric(value.real)))
            return value.real
        if issubclass(kind, np.dtype) and value.real.isbuiltin == 1:
            r.guard(_C.is_same, value.step, value.real)
            return value.real
        if kind is slice:
            return slice(*(self(part, 0) for part in host.slice_parts(r, value)))
        if kind in (tuple, list) and isinstance(r.class_of(value), Plain) and depth:
            return kind(self(item, depth - 1) for item in items_of(r, value).all(r))
        raise unmodelled(f"a {name_of_type(value)} in NumPy")

    @property
    def outside(self) -> list[Obj]:
        return [shadow for shadow, _ in self.arrays if not shadow.is_new]

    def guard_contents(self) -> None:
        for array in self.outside:
            if array.real.nbytes > MAX_COMPARED_BYTES:
                raise unmodelled("computing with a large array")
            if "<contents>" not in array.fields:
                contents = Plain(_contents(array.real), Step(Kind.HOST, _contents, (array.step,)))
                if self.r.varies(contents):
                    raise unmodelled("computing with an array that changes")
                self.r.pin(contents)
                self.r.put(array.fields, "<contents>", None)


def fold(
    r: Recorder, function: Callable[..., Any], args: Sequence[Shadow], kwargs: Mapping[str, Shadow]
) -> Shadow:
    """For a function whose result depends on its arguments alone."""
    convert, names = Constants(r), tuple(kwargs)
    reals = [convert(value) for value in (*args, *kwargs.values())]
    r.frame.is_tolerant = True
    if getattr(function, "__name__", None) not in _VIEWING:
        convert.guard_contents()  # It may refuse, and then the work needn't be done twice.
    # It can't write to these, as it would to an `out` argument.
    result = attempt(function, names, *map(_read_only, reals))
    if _shares_memory(result, [array for _, array in convert.arrays]):
        result = attempt(function, names, *reals)
    for shadow, array in convert.arrays:
        if result is array:
            convert.guard_contents()  # Whether it copies depends on the layout.
            return shadow
    if _shares_memory(result, [array.real for array in convert.outside]):
        if (
            type(result) is not np.ndarray
            or len(convert.arrays) > 1
            or reals[0] is not args[0].real
        ):
            raise unmodelled("these views of an array")
        return view_of_outside(r, result, function, names, args[0].step, *reals[1:])
    convert.guard_contents()
    owners = [shadow.owner for shadow, _ in convert.arrays if isinstance(shadow, Array)]
    return _shadow_of(r, result, owners)


def view_of_outside(r: Recorder, real: np.ndarray, *call: Any) -> Shadow:
    r.steps.append(Step(Kind.HOST, _C.call_with_keywords, call))
    return r.wrap(real, r.steps[-1])


def attempt(function: Callable[..., Any], names: tuple[str, ...], *args: Any) -> Any:
    """A call that raises or warns is left to the interpreter, so that it does so in its place."""
    filters: Any = warnings.filters
    # `catch_warnings` would make Python forget which warnings it has shown.
    filters.insert(0, ("error", None, Warning, None, 0))
    try:
        with np.errstate(divide="raise", over="raise", invalid="raise"):
            return _C.call_with_keywords(function, names, *args)
    except Exception:
        raise unmodelled(f"this call of {getattr(function, '__name__', 'NumPy')}()") from None
    finally:
        del filters[0]


def write(r: Recorder, array: Shadow, function: Callable[..., Any], *args: Shadow) -> None:
    """For a method that changes the array's items. A call that fails may have changed some."""
    if not isinstance(array, Array):
        raise unmodelled("writing to an array from outside")
    array.refuse_shared()
    r.recomputed.note_write(r, array.owner)
    convert, value = Constants(r), array.value
    reals = [convert(one) for one in args]
    convert.guard_contents()
    if not value.flags.writeable:
        raise Cut(Reason.RAISES, "writing to an array")
    part = reals[0] if function is np.ndarray.__setitem__ else ...
    before = np.array(attempt(np.ndarray.__getitem__, (), value, part))
    r.changes.append((value.__setitem__, part, before))
    attempt(function, (), value, *reals)


def kept(r: Recorder, value: Any) -> Shadow:
    """An object that nothing changes, which the record holds and reads as if it were outside."""
    return r.read(value, _C.cell_content, types.CellType(value))


def read_early(r: Recorder, array: Obj) -> None:
    """A tensor that the graph writes to may share its memory."""
    assert array.step is not None
    if r.class_of(array).real is not np.ndarray or (r.written_inputs and r.feedback.has_aliases):
        raise unmodelled("reading this array")
    r.recomputed.note_read(ARRAYS)
    bounds = tuple(Step(Kind.HOST, measure, (array.step,)) for measure in (_start, _extent))
    r.assume_unaliased(array.step, Span((_start(array.real), _extent(array.real)), bounds))


def _shadow_of(r: Recorder, value: Any, owners: list[Array]) -> Shadow:
    kind = type(value)
    if kind is np.ndarray and _numeric(value).nbytes <= MAX_MADE_BYTES:
        whole = value
        while type(whole.base) is np.ndarray:
            whole = whole.base
        owner = next((one for one in owners if _shares_memory(value, [one.value])), None)
        if owner is None:
            owners.append(owner := Array(r, whole))
        return owner if value is owner.value else Array(r, value, owner)
    if kind in (tuple, list) and len(value) <= MAX_ITEMS:
        return new_sequence(kind, [_shadow_of(r, item, owners) for item in value])
    if isinstance(value, np.dtype | np.finfo | np.iinfo):
        return kept(r, value)
    if not is_plain(value):
        raise unmodelled(f"this {kind.__name__} from NumPy")
    return Plain(value)


def _numeric(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in _NUMERIC:
        raise unmodelled(f"an array of {array.dtype.name}")
    return array


def _read_only(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_read_only, value))
    if type(value) is np.ndarray:
        value = value.view()
        value.flags.writeable = False
    return value


def _shares_memory(result: Any, arrays: list[np.ndarray]) -> bool:
    if type(result) in (tuple, list):
        return any(_shares_memory(item, arrays) for item in result)
    if type(result) is not np.ndarray:
        return False
    # An empty view overlaps nothing, and is still tied to its base.
    bases = [array if array.base is None else array.base for array in arrays]
    return any(result is base or result.base is base for base in bases) or any(
        np.may_share_memory(result, array) for array in arrays
    )


def _contents(array: np.ndarray) -> tuple[Any, ...] | None:
    if array.nbytes > MAX_COMPARED_BYTES:
        return None
    return array.dtype.str, array.shape, array.strides, array.tobytes()


def _start(array: np.ndarray) -> int:
    backwards = (
        min(stride * (size - 1), 0) for size, stride in zip(array.shape, array.strides, strict=True)
    )
    return array.ctypes.data + sum(backwards)


def _extent(array: np.ndarray) -> int:
    reaches = (
        abs(stride) * (size - 1) for size, stride in zip(array.shape, array.strides, strict=True)
    )
    return sum(reaches) + array.itemsize
