"""The tables that a native callable is looked up in. Any other is left to the interpreter."""

from __future__ import annotations

import bisect
import cmath
import math
import operator
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from magpy_nb.capture.recorder import Recorder
from magpy_nb.capture.shadows import (
    DATA_TYPES,
    DESCRIPTORS,
    NONE,
    NUMPY_SCALARS,
    Run,
    Shadow,
    unmodelled,
)
from magpy_nb.trace import ambient

Function = TypeVar("Function", bound=Callable[..., Any])
_TORCH: Any = torch._C


class Model:
    """A function of the recorder and the shadows of the arguments. It may be a generator.

    One that has a parameter `_tail` is told whether the call is its instruction's last act.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function = function
        self.name = name
        self.wants_tail = "_tail" in function.__code__.co_varnames

    def run(
        self, r: Recorder, args: Sequence[Shadow], kwargs: Mapping[str, Any], tail: bool
    ) -> Run[Shadow]:
        try:
            result = self.function(r, *args, **kwargs, **{"_tail": tail} if self.wants_tail else {})
        except TypeError as error:
            assert error.__traceback__ is not None
            if error.__traceback__.tb_next is not None:
                raise
            raise unmodelled(f"{self.name}() with these arguments") from None
        if type(result) is types.GeneratorType:
            result = yield from result
        return result or NONE


MODELS: dict[Any, Model] = {}
# The same, for what is no plain value: hashing one of those might run code of the user's.
MODELS_BY_ID: dict[int, Model] = {}


def models(*natives: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for native in natives:
            MODELS[native] = MODELS_BY_ID[id(native)] = Model(function, native.__name__)
        return function

    return register


def methods(name: str, *owners: Any) -> Callable[[Function], Function]:
    return models(*(getattr(owner, name) for owner in owners))


# Given plain data, their result depends on nothing else.
_PURE = {
    *(range, complex, bytes, divmod, round, pow, chr, ord, bin, hex, oct, ascii),
    *(bisect.bisect_left, bisect.bisect_right),
    *(operator.concat, operator.countOf, operator.indexOf),
    *(torch.device, torch.finfo, torch.iinfo, _TORCH._nn._parse_to),
    *(torch.promote_types, torch.can_cast, *NUMPY_SCALARS),
    *(
        function
        for module in (math, cmath)
        for function in vars(module).values()
        if type(function) is types.BuiltinFunctionType
    ),
}

# They read the state of the process, which only a call that ends the trace can change.
READERS = {
    *(getter for getter in ambient.SETTINGS.values() if type(getter) is types.BuiltinFunctionType),
    *(_TORCH._is_autocast_available, _TORCH._get_default_device),
    *(_TORCH._get_tracing_state, _TORCH._is_tracing, _TORCH._get_cudnn_enabled),
    *(_TORCH._are_functorch_transforms_active, _TORCH._is_torch_function_mode_enabled),
    *(_TORCH._len_torch_function_stack, _TORCH._len_torch_dispatch_stack),
    *(_TORCH._get_deterministic_algorithms_warn_only, _TORCH._get_privateuse1_backend_name),
    sys.getrecursionlimit,
    *(
        getattr(_TORCH, name)
        for name in "_accelerator_getAccelerator _cuda_getDeviceCount _xpu_getDeviceCount "
        "_cuda_isCurrentStreamCapturing _xpu_isCurrentStreamCapturing _cuda_getDevice "
        "_accelerator_getDeviceIndex _cuda_isInBadFork".split()
        if hasattr(_TORCH, name)
    ),
}


_NUMPY_METHODS = (np.generic.item, np.generic.astype)


def is_numpys(function: Any) -> bool:
    """Of the pure ones."""
    owner = function.__objclass__ if type(function) in DESCRIPTORS else function
    return type(function) is np.ufunc or owner in NUMPY_SCALARS


def is_pure(function: Any) -> bool:
    if type(function) in DESCRIPTORS:
        return function.__objclass__ in DATA_TYPES or function in _NUMPY_METHODS
    if type(function) is np.ufunc:
        return getattr(np, function.__name__, None) is function
    return function in _PURE
