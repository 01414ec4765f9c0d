"""NumPy's functions, and the methods of its arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from magpy_nb.capture.natives import folding
from magpy_nb.capture.natives.folding import Array, fold
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state.builder import Builder
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NUMPY_SCALARS, Obj, Plain, Run, Shadow, is_plain
from magpy_nb.capture.values import host
from magpy_nb.capture.values.iterators import Iterator
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step

_FUNCTIONS = (
    "array asarray asanyarray ascontiguousarray copy arange linspace logspace geomspace eye "
    "identity zeros ones full empty zeros_like ones_like full_like empty_like meshgrid indices ix_ "
    "tri tril triu tril_indices triu_indices diag diagflat diagonal diag_indices trace "
    "reshape ravel squeeze expand_dims transpose swapaxes moveaxis rollaxis broadcast_to "
    "atleast_1d atleast_2d atleast_3d concatenate stack hstack vstack dstack column_stack append "
    "insert delete split array_split tile repeat roll rot90 flip fliplr flipud pad take where "
    "nonzero flatnonzero argwhere count_nonzero unique setdiff1d isin sort argsort searchsorted "
    "argmax argmin amax amin cumsum cumprod diff std var median all any around real imag angle "
    "dot inner outer kron cross tensordot convolve interp sinc hanning hamming blackman bartlett "
    "kaiser unravel_index ravel_multi_index array_equal allclose isclose isscalar ndim shape size "
    "dtype finfo iinfo"
).split()
_LINEAR_ALGEBRA = "norm inv pinv det solve matrix_power".split()
# Of plain numbers, such as a shape, these give a number that may stay symbolic.
_REDUCTIONS = (np.prod, np.sum, np.mean, np.min, np.max, np.round, np.clip)
_METHODS = (
    "astype copy reshape ravel flatten squeeze transpose swapaxes repeat take diagonal trace dot "
    "sum prod mean std var min max all any argmin argmax argsort cumsum cumprod nonzero clip round "
    "conj item tolist __neg__ __pos__ __abs__ __invert__ __bool__ __index__ __contains__ "
    "__lt__ __le__ __eq__ __ne__ __gt__ __ge__"
).split()
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor".split()
_LAYOUT = frozenset("shape ndim size itemsize nbytes".split())


def call(
    r: Recorder, function: Any, args: Sequence[Shadow], kwargs: Mapping[str, Shadow]
) -> Shadow:
    """A pure function that takes numbers as well as arrays, such as a ufunc."""
    if all(isinstance(value, Plain) for value in (*args, *kwargs.values())):
        return host.compute(r, function, args, kwargs)
    return fold(r, function, args, kwargs)


def get_field(r: Recorder, array: Obj, name: str) -> Shadow:
    if name in _LAYOUT and not array.is_new and r.class_of(array).real is np.ndarray:
        return r.read(getattr(array.real, name), getattr, array.step, name)
    if name not in (*_LAYOUT, "dtype", "T", "real", "imag"):
        raise unmodelled(f"the attribute {name} of an array")
    return fold(r, getattr, [array, Plain(name)], {})


def _model_folded(function: Any) -> None:
    @models(function)
    def _fold(r: Recorder, /, *args: Shadow, **kwargs: Shadow) -> Shadow:
        return fold(r, function, args, kwargs)


def _model_reduction(function: Any) -> None:
    @models(function)
    def _reduce(r: Recorder, /, *args: Shadow, **kwargs: Shadow) -> Shadow:
        if kwargs or not all(host.is_data(r, value) for value in args):
            return fold(r, function, args, kwargs)
        if not is_plain(folding.attempt(function, (), *(host.Operands(r)(a)[0] for a in args))):
            return fold(r, function, args, kwargs)
        r.frame.is_tolerant = True
        result = host.compute(r, function, args)
        if isinstance(result, Plain):
            result.is_typed = result.is_pinned  # A large product is no `int64`.
        return result


def _model_write(method: Any, returns_array: bool) -> None:
    @models(method)
    def _write(r: Recorder, array: Shadow, /, *args: Shadow) -> Shadow | None:
        folding.write(r, array, method, *args)
        return array if returns_array else None


for _function in (
    *(getattr(np, name) for name in _FUNCTIONS),
    *(vars(np.dtype)[name] for name in ("__eq__", "__ne__")),
    *(getattr(np.linalg, name) for name in _LINEAR_ALGEBRA),
    *(getattr(np.ndarray, name) for name in _METHODS),
    *(getattr(np.ndarray, f"__{side}{name}__") for name in _ARITHMETIC for side in ("", "r")),
):
    _model_folded(_function)
for _function in _REDUCTIONS:
    _model_reduction(_function)
for _name in _ARITHMETIC:
    _model_write(getattr(np.ndarray, f"__i{_name}__"), returns_array=True)
for _function in (np.ndarray.__setitem__, np.ndarray.fill, np.ndarray.sort):
    _model_write(_function, returns_array=False)


@models(np.ndarray.__getitem__)
def _getitem(r: Recorder, array: Obj, index: Shadow, /) -> Shadow:
    """An array from outside, such as a schedule or a data set, is indexed again at each replay."""
    if isinstance(array, Array) or not host.is_data(r, index):
        return fold(r, np.ndarray.__getitem__, [array, index], {})
    folding.read_early(r, array)
    convert = host.Operands(r)
    real_index, operand = convert(index)
    try:
        real = array.real[real_index]
    except Exception:
        raise Cut(Reason.RAISES, "indexing an array") from None
    step = Step(Kind.HOST, np.ndarray.__getitem__, (array.step, operand))
    if step.late and type(real) not in NUMPY_SCALARS:
        raise Cut(Reason.NUMBER_FROM_TENSOR, "indexing an array")
    if array.real.dtype.hasobject or type(real) not in (np.ndarray, *NUMPY_SCALARS):
        raise unmodelled("this part of an array")
    r.steps.append(step)
    return (
        r.wrap(real, step) if type(real) is np.ndarray else Plain(real, step, convert.is_volatile)
    )


@models(np.ndarray.__len__)
def _len(r: Recorder, array: Obj, /) -> Shadow:
    if isinstance(array, Array):
        return fold(r, len, [array], {})
    if r.class_of(array).real is not np.ndarray or not array.real.ndim:
        raise unmodelled("the length of this array")
    r.steps.append(Step(Kind.HOST, np.ndarray.__len__, (array.step,)))
    return Plain(len(array.real), r.steps[-1])


class _Rows(Iterator):
    __slots__ = ("array", "count")

    def __init__(self, r: Recorder, array: Obj) -> None:
        super().__init__(r, type(iter(np.zeros(0))))
        self.array = array
        self.count = r.pin(_len(r, array))

    def advance(self, r: Recorder) -> Run[Shadow | None]:
        yield from ()
        if self.position >= self.count:
            return None
        return _getitem(r, self.array, Plain(self._move(r)))

    def rebuild(self, escape: Builder) -> Step:
        made = escape.build(iter, escape(self.array))
        escape.build(self.base.__setstate__, made, self.position)  # type: ignore[attr-defined]
        return made


@models(np.ndarray.__iter__)
def _iter(r: Recorder, array: Obj, /) -> Shadow:
    return _Rows(r, array)
