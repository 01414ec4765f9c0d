"""Finds the quickest way to call an ATen op.

Torch's Python functions reach a kernel in half the time that `torch.ops` takes. But one of the same
name may mean something else, so each is first tried under a mode that stops it at the dispatcher.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends import bernoulli
from magpy_nb.ir.schedule import Call

_Binding = Callable[..., Any] | None

# Beside the element-wise ops: these write a result of their final size straight into `out`.
_DIRECT = frozenset(
    "mm addmm bmm baddbmm cat stack sum mean _softmax _log_softmax _softmax_backward_data".split()
)
# So do these, but they may raise.
_INDEXING = frozenset({"index_select", "gather"})
# On integers, other ops may raise for some values, as a division by zero does.
_SAFE_ON_INTEGERS = frozenset("add sub mul lt le gt ge eq ne".split())
_OWNERS = *torch_compat.NATIVE_NAMESPACES.values(), torch_compat.TensorBase

_found: dict[tuple[Any, ...], tuple[_Binding, _Binding]] = {}


def bind(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    """Fill in how to make the call, given the real arguments and result of one."""
    op = call.op
    is_direct = False
    if len(call.results) == 1 and type(result) is Tensor:
        family = torch_compat.op_family(op)
        is_direct = _is_direct(op) and (result.is_floating_point() or family in _SAFE_ON_INTEGERS)
        # A changing number may not fit the dtype.
        call.is_pure = is_direct and family not in _INDEXING and not call.needs_host
    key = op, is_direct, *map(_kind, args), *kwargs, *map(_kind, kwargs.values())
    if key not in _found:
        with_out = _find(op, args, kwargs, {"out": result}) if is_direct else None
        _found[key] = _find(op, args, kwargs, {}), with_out
    function, call.with_out = _found[key]
    call.function = function or call.function
    if op is bernoulli.OP and args[0].is_cpu:
        call.function = bernoulli.bernoulli_


@functools.cache
def _is_direct(op: Any) -> bool:
    traits = torch_compat.traits_of(op)
    is_listed = torch.Tag.pointwise in op.tags or torch_compat.op_family(op) in _DIRECT | _INDEXING
    return is_listed and not (traits.written or traits.is_random)


def _kind(value: Any) -> Any:
    """All that decides which overload a Python function picks."""
    if isinstance(value, Tensor):
        return Tensor, value.dim() == 0, value.is_floating_point()
    return frozenset(map(_kind, value)) if type(value) is list else type(value)


class _ReachedError(Exception):
    """Holds the op, and its arguments by name."""


class _Stop:
    supports_higher_order_operators = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _ReachedError(op, torch_compat.named_arguments(op, args, kwargs or {}))


def _find(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], out: dict[str, Any]) -> _Binding:
    wanted = torch_compat.named_arguments(op, args, kwargs) | out
    for owner in _OWNERS:
        function: _Binding = getattr(owner, op.overloadpacket.__name__, None)
        if function is None:
            continue
        try:
            with torch_compat.dispatching_to(_Stop()):
                function(*args, **kwargs, **out)
        except _ReachedError as reached:
            other, given = reached.args
            is_alike = other.overloadpacket is op.overloadpacket and given.keys() == wanted.keys()
            if is_alike and all(_is_same(given[name], wanted[name]) for name in wanted):
                return function
        except (TypeError, RuntimeError):
            continue
    return None


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is list and type(other) is list:
        return len(one) == len(other) and all(map(_is_same, one, other))
    is_tensor = isinstance(one, Tensor) or isinstance(other, Tensor)
    return one is other if is_tensor else type(one) is type(other) and one == other
