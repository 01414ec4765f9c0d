"""Whether a leaf, or the node that accumulates its gradient, has hooks.

Torch has no function that says so of a node, or of a hook that is written in C++. So this reads
the lists of hooks from memory. Where they lie is found once, by hooking a tensor of our own and
seeing which words change. If that fails, the functions here raise `MissingError`.
"""

from __future__ import annotations

import ctypes
import os
from array import array
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from magpy_nb._C import accumulator_addresses, may_have_hooks
from magpy_nb.torch_compat.lookup import BACKWARD, HISTORY, MissingError, find
from magpy_nb.torch_compat.tensors import TensorBase

__all__ = ["accumulators_reader", "has_any_hooks", "hook_test"]

_WORD = ctypes.sizeof(ctypes.c_void_p)
# How many words of each C++ object are searched.
_IMPL_WORDS, _META_WORDS, _NODE_WORDS, _HOOK_WORDS = 8, 24, 48, 3
_UNKNOWN = "known layout of autograd's hooks"

_impl_field = find("Tensor._cdata", BACKWARD, HISTORY)


class _Layout(NamedTuple):
    """Offsets in bytes."""

    impl: int  # in a tensor's Python object
    meta: int  # in its `TensorImpl`
    accumulator: int  # this and the next two, in its `AutogradMeta`
    late_hook: int
    tensor_hooks: int
    pre_hooks: int  # this and the next, in a node
    post_hooks: int


def has_any_hooks(*leaves: torch.Tensor) -> bool:
    """Whether a backward pass would run a hook on reaching one of them."""
    test = hook_test()
    return test(*leaves) and any(_has_live_hook(leaf) for leaf in leaves if test(leaf))


@cache
def hook_test() -> Callable[..., bool]:
    """A native test of tensors, which is also true of hooks that have been removed."""
    return _bound(may_have_hooks, _survey()[0])


def accumulators_reader() -> Callable[..., bytes]:
    """A native function of leaves, whose result changes when one has another accumulator."""
    return _bound(accumulator_addresses, _survey()[0])


def _bound(function: Callable[..., Any], layout: _Layout) -> Callable[..., Any]:
    return partial(function, TensorBase, array("q", layout).tobytes())


def _has_live_hook(leaf: torch.Tensor) -> bool:
    if not (leaf.requires_grad and leaf.is_leaf):
        return False
    layout, dict_offsets = _survey()
    with torch.inference_mode(False):
        _held = _accumulator(leaf)  # A node that has died is replaced, and this one can't die.
    # A hook in Python is a dict of functions, and stays behind when they have been removed.
    for hook in _hooks(_word(_word(id(leaf) + layout.impl) + layout.meta), layout):
        offset = dict_offsets.get(_word(hook))
        if offset is None or ctypes.py_object.from_address(hook + offset).value:
            return True
    return False


def _hooks(meta: int, layout: _Layout) -> Iterator[int]:
    node = _word(meta + layout.accumulator)
    for vector in meta + layout.tensor_hooks, node + layout.pre_hooks, node + layout.post_hooks:
        yield from map(_word, range(_word(vector), _word(vector + _WORD), _WORD))
    yield from filter(None, [_word(meta + layout.late_hook)])


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _accumulator(leaf: torch.Tensor) -> Any:
    return torch.autograd.graph.get_gradient_edge(leaf).node


@cache
def _survey() -> tuple[_Layout, dict[int, int]]:
    """Also, for the virtual table of each class of Python hook, where that class keeps its dict."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return _experiment()
    except (OSError, ValueError):
        raise MissingError(_UNKNOWN) from None


def _experiment() -> tuple[_Layout, dict[int, int]]:
    leaf, dict_offsets = torch.zeros((), device="cpu"), {}
    impl = leaf._cdata if _impl_field else 0
    impl_at = _words(id(leaf), TensorBase.__basicsize__ // _WORD).index(impl) * _WORD
    meta_at, _ = _filled_by(leaf.requires_grad_, impl, _IMPL_WORDS)
    (meta,) = _words(impl + meta_at, 1)
    node_at, accumulator = _filled_by(partial(_accumulator, leaf), meta, _META_WORDS)
    (node,) = _words(meta + node_at, 1)

    def place_of(register: Callable[..., Any], owner: int, count: int, is_list: bool = True) -> int:
        offset, handle = _filled_by(partial(register, lambda *_: None), owner, count)
        hook, end = _words(owner + offset, 2)
        if is_list and end != hook + _WORD:
            raise ValueError("not a vector of one pointer")
        fields = _words(_words(hook, 1)[0] if is_list else hook, _HOOK_WORDS)
        dict_offsets[fields[0]] = fields.index(id(handle.hooks_dict_ref())) * _WORD
        return offset

    layout = _Layout(
        impl_at,
        meta_at,
        node_at,
        place_of(leaf.register_post_accumulate_grad_hook, meta, _META_WORDS, is_list=False),
        place_of(leaf.register_hook, meta, _META_WORDS),
        place_of(accumulator.register_prehook, node, _NODE_WORDS),
        place_of(accumulator.register_hook, node, _NODE_WORDS),
    )
    plain, test = torch.zeros((), device="cpu", requires_grad=True), _bound(may_have_hooks, layout)
    _held = _accumulator(plain)
    if test(plain) or not test(leaf):
        raise ValueError("the test is wrong")
    return layout, dict_offsets


def _filled_by(action: Callable[[], Any], address: int, count: int) -> tuple[int, Any]:
    """The offset of the first null word that the action fills in, and what the action returns."""
    before, result, after = _words(address, count), action(), _words(address, count)
    is_filled = [not old and bool(new) for old, new in zip(before, after, strict=True)]
    return is_filled.index(True) * _WORD, result


def _words(address: int, count: int) -> list[int]:
    """Through a pipe, so that a wrong address is an `OSError` and no crash."""
    reader, writer = os.pipe()
    try:
        size = os.write(writer, (ctypes.c_size_t * count).from_address(address))
        return array("Q", os.read(reader, size)).tolist()
    finally:
        os.close(reader)
        os.close(writer)
