"""The tables that a native callable is looked up in. Any other is left to the interpreter."""

from __future__ import annotations

import bisect
import cmath
import math
import operator
import sys
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from magpy_nb import torch_compat
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import DATA_TYPES, DESCRIPTORS, NONE, NUMPY_SCALARS, Run, Shadow
from magpy_nb.ir import torch_settings
from magpy_nb.ir.reasons import Reason

Function = TypeVar("Function", bound=Callable[..., Any])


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
            try:
                if self.wants_tail:
                    result = self.function(r, *args, **kwargs, _tail=tail)
                else:
                    result = (
                        self.function(r, *args, **kwargs) if kwargs else self.function(r, *args)
                    )
            except TypeError as error:
                assert error.__traceback__ is not None
                if error.__traceback__.tb_next is not None:
                    raise
                raise unmodelled(f"{self.name}() with these arguments") from None
            if type(result) is types.GeneratorType:
                result = yield from result
        except torch_compat.MissingError as error:
            raise Cut(Reason.MISSING, str(error)) from None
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
    *(torch.device, torch.finfo, torch.iinfo, torch_compat.parse_to),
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
    *(
        getter
        for getter in torch_settings.SETTINGS.values()
        if type(getter) is types.BuiltinFunctionType
    ),
    *(torch_compat.default_device_type, torch_compat.is_cudnn_enabled),
    *(torch_compat.is_script_tracing, torch_compat.is_transform_active),
    torch_compat.dispatch_mode_count,
    *(torch_compat.accelerator_index, *torch_compat.STATE_READERS),
    *(sys.getrecursionlimit, threading.get_ident),
}


_NUMPY_METHODS = (np.generic.item, np.generic.astype)
# A device is data, but these set and unset it as the default.
_DEVICE_BLOCK = (torch.device.__enter__, torch.device.__exit__)


def is_numpys(function: Any) -> bool:
    """Of the pure ones."""
    owner = function.__objclass__ if type(function) in DESCRIPTORS else function
    return type(function) is np.ufunc or owner in NUMPY_SCALARS


def is_pure(function: Any) -> bool:
    if type(function) in DESCRIPTORS:
        is_on_data = function.__objclass__ in DATA_TYPES and function not in _DEVICE_BLOCK
        return is_on_data or function in _NUMPY_METHODS
    if type(function) is np.ufunc:
        return getattr(np, function.__name__, None) is function
    return function in _PURE
