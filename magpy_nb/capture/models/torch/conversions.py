"""Tensors that are made from arrays, and from other data that a graph can't hold."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from magpy_nb import _C, torch_compat
from magpy_nb.capture.natives import folding
from magpy_nb.capture.natives.folding import Array, is_array
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state.cuts import unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NUMPY_SCALARS, WAIT, Obj, Plain, Run, Shadow, Tensor
from magpy_nb.capture.tensors import dispatch
from magpy_nb.capture.values import host
from magpy_nb.capture.values.stores import items_of, new_sequence
from magpy_nb.ir.graph import Op
from magpy_nb.ir.steps import Kind, Step

_CLONE = Op("method", "clone")


def holds_numpy(r: Recorder, value: Shadow, depth: int = host.MAX_NESTING) -> bool:
    """Whether it is NumPy's, or a sequence that holds something of NumPy's."""
    kind = r.kind(value)
    if kind in (list, tuple) and isinstance(r.class_of(value), Plain) and depth:
        items = items_of(r, value).all(r)
        return any(holds_numpy(r, item, depth - 1) for item in items)
    return kind is np.ndarray or kind in NUMPY_SCALARS


def convert(
    r: Recorder,
    native: Callable[..., Any],
    data: Shadow,
    options: Mapping[str, Shadow],
    tail: bool,
) -> Run[Shadow]:
    if not tail:
        raise unmodelled(f"{native.__name__}(), inside a native call,")
    if isinstance(data, Obj) and is_array(r, data) and not data.is_new:
        return (yield from _of_outside(r, native, data, options))
    constants = folding.Constants(r)
    real = constants(data)
    constants.guard_contents()
    if constants.arrays and type(real) is not np.ndarray:
        real = _stacked(real)
    sample = folding.attempt(native, tuple(options), real, *map(r.pin, options.values()))
    result = _copy_in_graph(r, sample)
    if isinstance(data, Array) and sample.data_ptr() == data.value.ctypes.data:
        data.share_with(r, result)
    return (yield from dispatch.follow(result))


def _of_outside(r: Recorder, native: Any, array: Obj, options: Mapping[str, Shadow]) -> Run[Shadow]:
    """The tensor is made before the graph, and becomes one of its inputs."""
    if array.real.dtype.hasobject:
        raise unmodelled(f"this use of {native.__name__}()")
    folding.read_early(r, array)
    arguments = native, tuple(options), array.step, *map(r.pin, options.values())
    step = Step(Kind.HOST, _C.call_with_keywords, arguments)
    r.steps.append(step)
    return r.wrap((yield WAIT), step)


def _stacked(rows: Any) -> np.ndarray:
    """Torch warns about a list of arrays only once, and that has to be in the user's call."""
    if any(type(row) is not np.ndarray or row.dtype != rows[0].dtype for row in rows):
        raise unmodelled("a tensor of arrays and other items")
    stacked: np.ndarray = folding.attempt(np.stack, (), [row.copy("C") for row in rows])
    return stacked


def _copy_in_graph(r: Recorder, sample: torch.Tensor) -> Tensor:
    """The record keeps the values, and its graph copies them."""
    constant = sample.clone()
    if sample.requires_grad or sample.is_pinned() or constant.stride() != sample.stride():
        raise unmodelled("this tensor of constants")
    return dispatch.run_unseen(r, _CLONE, folding.kept(r, constant))


def _model_constructor(native: Any) -> None:
    @models(native)
    def _construct(r: Recorder, /, *args: Shadow, _tail: bool, **options: Shadow) -> Run[Shadow]:
        if len(args) == 1 and holds_numpy(r, args[0]):
            return (yield from convert(r, native, args[0], options, _tail))
        op = dispatch.op_of(native)
        assert op is not None
        return (yield from dispatch.call(r, op, args, options, _tail))


for _native in (torch.from_numpy, torch.as_tensor, torch.tensor):
    _model_constructor(_native)


def _model_indexing(name: str) -> None:
    @models(vars(torch_compat.TensorBase)[name])
    def _index(
        r: Recorder, tensor: Shadow, index: Shadow, /, *value: Shadow, _tail: bool
    ) -> Run[Shadow]:
        arguments = [tensor, _with_tensors(r, index), *value]
        return (yield from dispatch.call(r, Op("method", name), arguments, {}, _tail))


_model_indexing("__getitem__")
_model_indexing("__setitem__")


def _with_tensors(r: Recorder, index: Shadow) -> Shadow:
    """An array of positions, such as a shuffled batch's, is taken as a tensor."""
    if r.kind(index) is tuple and isinstance(r.class_of(index), Plain):
        parts = items_of(r, index).all(r)
        if any(is_array(r, part) for part in parts):
            return new_sequence(tuple, [_positions(r, part) for part in parts])
    return _positions(r, index)


def _positions(r: Recorder, index: Shadow) -> Shadow:
    if not isinstance(index, Obj) or not is_array(r, index):
        return index
    array = index.read(r) if isinstance(index, Array) else index.real
    if array.dtype != np.int64 or not array.ndim:
        return index
    if isinstance(index, Array):
        return folding.kept(r, torch.from_numpy(array.copy("C")))
    if not array.flags.carray:
        return index
    folding.read_early(r, index)
    return r.read(torch.from_numpy(array), torch.from_numpy, index.step)
