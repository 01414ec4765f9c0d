"""Finding a private name, and keeping count of what its absence costs."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch


class MissingError(Exception):
    """This version of torch lacks a private name. The message is that name."""


class Missing:
    """Stands in for a name that torch lacks."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise MissingError(self.__name__)


class Feature:
    """Something that magpy_nb can do only with all of its private names."""

    def __init__(self) -> None:
        self.missing: list[str] = []

    def require(self) -> None:
        if self.missing:
            raise MissingError(self.missing[0])


# What happens without each.
REPLAY = Feature()  # All code runs as plain Python.
BACKWARD = Feature()  # A backward pass is a break.
FUNCTIONS = Feature()  # A custom `autograd.Function` is a break.
CHECKPOINTS = Feature()  # `torch.utils.checkpoint` is a break.
TRANSFORMS = Feature()  # A transform of `torch.func` is a break.
NUMBERS = Feature()  # A region that passes a changing number to an op runs as plain Python.
DEFAULT_DEVICE = Feature()  # Under a default device, code runs as plain Python.
COMPILING = Feature()  # Graphs stay uncompiled.
SCHEDULES = Feature()  # An uncompiled graph runs as it was written.
INDUCTOR = Feature()  # Graphs stay uncompiled under Inductor.
HISTORY = Feature()  # Under Inductor, graphs whose results have a history stay uncompiled.
CUDA_GRAPHS = Feature()  # On a GPU, kernels are launched one by one.

# Every path that `find` has been asked for.
PATHS: list[str] = []


def find(path: str, *needed_by: Feature) -> Any:
    """What `torch.<path>` is, in a module that `import torch` has loaded."""
    PATHS.append(path)
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return _missing(f"torch.{path}", needed_by)


def find_in_library(symbol: str, result: type[Any], *needed_by: Feature) -> Any:
    """A C++ function with no arguments, for state that torch doesn't show to Python."""
    try:
        function = ctypes.PyDLL(torch._C.__file__)[symbol]
    except (AttributeError, OSError):
        return _missing(symbol, needed_by)
    function.restype = result
    return function


def _missing(name: str, needed_by: tuple[Feature, ...]) -> Missing:
    for feature in needed_by:
        feature.missing.append(name)
    return Missing(name)


def required(found: Any) -> Any:
    """For a name that is about to become a step of a record, where it would fail too late."""
    if isinstance(found, Missing):
        raise MissingError(found.__name__)
    return found


def torch_module(name: str) -> Any:
    """For the parts of torch that are slow to import, or have no types."""
    try:
        return importlib.import_module(f"torch.{name}")
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("torch."):
            raise
        raise MissingError(error.name) from None


def load(module: str, path: str) -> Any:
    """What `path` is in `torch.<module>`, which is imported now. It raises `MissingError`."""
    found = torch_module(module)
    try:
        return functools.reduce(getattr, path.split("."), found)
    except AttributeError:
        raise MissingError(f"torch.{module}.{path}") from None


@contextlib.contextmanager
def replaced(module: str, path: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Within this, what `load` would give is what `wrap` makes of it."""
    original = load(module, path)
    outer, _, name = path.rpartition(".")
    owner = load(module, outer) if outer else torch_module(module)
    own = dict(vars(owner))
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        if name in own:
            setattr(owner, name, own[name])
        else:  # It was inherited.
            delattr(owner, name)
