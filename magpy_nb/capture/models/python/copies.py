"""The native ends of `copy`. Its Python is traced like any other."""

from __future__ import annotations

import collections
import copy
import copyreg
import functools
import types
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.capture.natives.folding import kept
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import attributes, calls, iteration
from magpy_nb.capture.state.cuts import Identity, unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, Obj, Plain, Run, Shadow, Tensor
from magpy_nb.capture.tensors import dispatch, tensor_values
from magpy_nb.capture.values import classes
from magpy_nb.capture.values.identity import identical
from magpy_nb.capture.values.iterators import EntryIterator
from magpy_nb.capture.values.stores import entries_of, items_of, new_sequence
from magpy_nb.ir.graph import Op
from magpy_nb.ir.steps import Kind, TensorStep

_ATOMS = (type(None), type(...), bool, int, float, complex, str, bytes, range, torch.dtype)
_NEW: Any = vars(copyreg)["__newobj__"]
# It only notes on a class which slots that has.
_SLOT_NAMES = vars(copyreg)["_slotnames"].__code__
_GIVEN = "<given>"  # the field of a memo that the user made, and so may look into
_COPIED = "<tensors>"  # the field of a memo that lists the tensors copied under it


@models(copy.deepcopy)
def _deepcopy(r: Recorder, value: Shadow, memo: Shadow = NONE, *, _tail: bool) -> Run[Shadow]:
    """What is its own copy is not followed: it has no identity that `id` could stand for."""
    if _is_own_copy(r, value) and _has_only_objects(r, memo):
        r.frame.is_tolerant = True
        return value
    is_nested = r.frame.code.real.co_filename == copy.__file__
    if isinstance(memo, Obj) and not is_nested and not entries_of(r, memo).written:
        memo.fields[_GIVEN] = None
    function = kept(r, copy.deepcopy)
    assert isinstance(function, Obj)
    return (yield from calls.call_function(r, function, [value, memo], {}, _tail))


def _is_own_copy(r: Recorder, value: Shadow) -> bool:
    kind = r.kind(value)
    if isinstance(value, Plain):
        return kind in _ATOMS or kind is types.BuiltinFunctionType or issubclass(kind, type)
    is_tuple = kind is tuple and isinstance(r.class_of(value), Plain)
    return is_tuple and all(_is_own_copy(r, item) for item in items_of(r, value).all(r))


def _has_only_objects(r: Recorder, memo: Shadow) -> bool:
    if not isinstance(memo, Obj):
        return r.pin(memo) is None
    if not memo.is_new or r.class_of(memo).real is not dict:
        return False
    return all(isinstance(key, Identity) for key, _ in entries_of(r, memo).written.values())


@models(object.__reduce_ex__)
def _reduce(r: Recorder, value: Shadow, protocol: Shadow, /) -> Run[Shadow]:
    cls = r.class_of(value)
    method = yield from attributes.get(r, value, "__reduce__")
    if not classes.inherits(r, cls, object, "__reduce__"):
        return (yield from calls.call(r, method, []))
    hooks = ("__getnewargs_ex__", "__getnewargs__")
    is_simple = r.kind(value) is object and r.kind(protocol) is int and r.pin(protocol) >= 2
    if not is_simple or any(classes.lookup(r, cls, name) is not None for name in hooks):
        raise unmodelled(f"copying a {name_of_type(value)}")
    state = yield from calls.call(r, (yield from attributes.get(r, value, "__getstate__")), [])
    return new_sequence(tuple, [kept(r, _NEW), new_sequence(tuple, [cls]), state, NONE, NONE])


@models(set.__reduce__)
def _reduce_set(r: Recorder, value: Shadow, /) -> Run[Shadow]:
    if not isinstance(r.class_of(value), Plain):
        raise unmodelled(f"copying a {name_of_type(value)}")
    r.frame.ignored_calls += (_SLOT_NAMES,)
    items = new_sequence(list, (yield from iteration.unpack(r, value)))
    return new_sequence(tuple, [Plain(set), new_sequence(tuple, [items]), NONE])


@models(collections.OrderedDict.__reduce__)
def _reduce_ordered(r: Recorder, value: Obj, /) -> Shadow:
    cls = r.class_of(value)
    if not isinstance(cls, Plain) or _own_state(r, value) is not NONE:
        raise unmodelled(f"copying this {name_of_type(value)}")
    pairs = EntryIterator(r, value, "items")
    return new_sequence(tuple, [cls, new_sequence(tuple, []), NONE, NONE, pairs])


@models(functools.partial.__reduce__)
def _reduce_partial(r: Recorder, value: Obj, /) -> Shadow:
    if value.is_new or not isinstance(r.class_of(value), Plain):
        raise unmodelled(f"copying this {name_of_type(value)}")
    attributes.attributes_of(r, value)  # Until something asks for them, the state has None.
    return r.read(value.real.__reduce__(), functools.partial.__reduce__, value.step)


@models(vars(functools.partial)["__setstate__"])
def _restore_partial(r: Recorder, value: Obj, state: Shadow, /) -> None:
    parts = items_of(r, state).all(r) if r.class_of(state).real is tuple else []
    is_usual = [r.class_of(part).real for part in parts[1:]] == [tuple, dict, dict]
    if not is_usual or classes.special(r, parts[0], "__call__") is None:
        raise unmodelled("this state of a partial")
    attributes.replace_attributes(r, value, Plain(vars(functools.partial)["__dict__"]), parts[3])
    for name, part in zip(("func", "args", "keywords"), parts, strict=False):
        r.put(value.fields, name, part)


@models(object.__getstate__)
def _state(r: Recorder, value: Shadow, /) -> Shadow:
    cls = r.class_of(value)
    if r.kind(value) is not object or classes.lookup(r, cls, "__slots__") is not None:
        raise unmodelled(f"the state of a {name_of_type(value)}")
    assert isinstance(value, Obj)
    return _own_state(r, value)


def _own_state(r: Recorder, value: Obj) -> Shadow:
    r.frame.ignored_calls += (_SLOT_NAMES,)
    state = attributes.attributes_of(r, value)
    return state if state is not None and entries_of(r, state).keys(r) else NONE


@models(torch.Tensor.__deepcopy__)
def _copy_tensor(r: Recorder, tensor: Shadow, memo: Shadow, /, *, _tail: bool) -> Run[Shadow]:
    """It copies the whole storage, once for each memo. That is a clone, if the tensor fills it."""
    if not _tail or not isinstance(tensor, Tensor) or not isinstance(memo, Obj):
        raise unmodelled("copying this tensor")
    if _GIVEN in memo.fields or r.frame.code.real is not copy.deepcopy.__code__:
        raise unmodelled("copying a tensor under this memo")
    real, key = tensor_values.guarded(r, tensor), Identity(tensor, r.frame.checkpoint())
    is_known = not _has_only_objects(r, memo) or entries_of(r, memo).get(r, key) is not None
    if is_known or _has_extras(r, tensor) or not _fills_its_storage(real):
        raise unmodelled("copying this tensor")
    _guard_own_storage(r, tensor, memo)
    made = dispatch.run_unseen(r, Op("method", "clone"), tensor)
    entries, itself = entries_of(r, memo), Identity(memo, r.frame.checkpoint())
    # It copies the tensor's `__dict__` too, so the memo gets its list of what to keep alive.
    entries.set(r, itself, entries.get(r, itself) or new_sequence(list, []))
    entries.set(r, key, made)
    assert isinstance(made.node, TensorStep)
    copied = yield from dispatch.follow(made)
    made.node.version = 0 if made.tensor.is_inference() else torch_compat.version(made.tensor)
    return copied


def _has_extras(r: Recorder, tensor: Tensor) -> bool:
    real = tensor_values.guarded(r, tensor)
    if real.requires_grad or real.is_conj() or real.is_neg():
        return True
    has_grad = not identical(r, dispatch.grad_of(r, tensor), NONE)
    return has_grad or bool(entries_of(r, attributes.attributes_of(r, tensor) or NONE).keys(r))


def _guard_own_storage(r: Recorder, tensor: Tensor, memo: Obj) -> None:
    owner = tensor.node.owner
    if tensor.is_new and tensor.node.varies:
        raise unmodelled("copying a result whose sizes change")
    if owner.kind is not Kind.TENSOR:
        if owner is not tensor.node:
            raise unmodelled("copying a view")
        r.guard(_fills_its_storage, owner)
    earlier = memo.fields.get(_COPIED)
    others: list[Tensor] = earlier.content.known if isinstance(earlier, Obj) else []
    for other in others:
        if other.node.owner is owner or (
            not (other.is_new or tensor.is_new)
            and r.expect(_share_storage(other.real, tensor.real), _share_storage, other.step, owner)
        ):
            raise unmodelled("copying tensors that share their memory")
    r.put(memo.fields, _COPIED, new_sequence(tuple, [*others, tensor]))


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def _share_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.data_ptr() == second.data_ptr()
