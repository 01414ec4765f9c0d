"""What `compile` returns: stand-ins that send each call through the session.

Called from code that is being captured, they are traced like any other Python, so their call
paths stay short and plain.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType, MethodWrapperType
from typing import Any, SupportsIndex

import torch

from magpy_nb.backends.choice import resolve_backend
from magpy_nb.runtime.options import Options
from magpy_nb.runtime.session import session

BackendChoice = str | Callable[..., Any]


def make_options(
    backend: BackendChoice,
    wait: bool,
    fullgraph: bool,
    dynamic: bool | None,
    cuda_graphs: bool | None,
    verify: bool,
) -> Options:
    if dynamic is not None and type(dynamic) is not bool:
        raise TypeError(f"dynamic is True, False or None, not {type(dynamic).__name__}")
    cuda_graphs = None if cuda_graphs is None else bool(cuda_graphs)
    return Options(resolve_backend(backend, cuda_graphs), wait, fullgraph, dynamic, bool(verify))


def compiled_function(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """A true function where that pickles and copies as the original does, as under a decorator."""
    if type(function) is FunctionType and not _has_own_name(function):
        return wrapping_function(function, options)
    return CompiledCallable(function, options)


def wrapping_function(function: Callable[..., Any], options: Options) -> Callable[..., Any]:
    @functools.wraps(function)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return session.call(options, function, args, kwargs)

    return compiled


class CompiledCallable:
    """Stands in for a method, another callable object, or a function that already has its name.

    A function could not: `pickle` would look for it under the original's name, and `deepcopy`
    would leave it bound to the original's object.
    """

    # In slots, since a decorator on top copies the `__dict__`.
    __slots__ = ("__dict__", "__weakref__", "_magpy_function", "_magpy_options")

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self._magpy_function, self._magpy_options = function, options
        functools.update_wrapper(self, function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return session.call(self._magpy_options, self._magpy_function, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name == "__signature__":  # `getfullargspec` would take this for a builtin.
            with contextlib.suppress(ValueError):
                return inspect.signature(self._magpy_function)
        if name in ("__code__", "__defaults__", "__kwdefaults__", "__globals__", "__closure__"):
            return getattr(self._magpy_function, name)
        return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        return f"Compiled({self._magpy_function!r})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        function, options = self._magpy_function, self._magpy_options
        if not _has_own_name(self):
            return CompiledCallable, (function, options), self._added_attributes()
        if int(protocol) < 4:  # These would pickle `f` itself, to reach `f.__call__`.
            return function.__qualname__
        # After `f = compile(f)` no name leads to the original, and a bare name is no use to a
        # process that has no `f`. But `pickle` finds a function that is called `f.__call__`,
        # whether or not `f` is compiled where it is loaded, and cloudpickle sends it by value.
        if "__call__" not in vars(self):
            call = wrapping_function(function, options)
            call.__qualname__ += ".__call__"
            vars(self)["__call__"] = call
        return _from_call, (self.__call__, options)

    def __copy__(self) -> CompiledCallable:
        return self._around(copy.copy(self._magpy_function))

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledCallable:
        function = copy.deepcopy(self._magpy_function, memo)
        # A method's object may hold this, and so have copied it by now.
        return memo.get(id(self)) or self._around(function)

    def _around(self, function: Callable[..., Any]) -> CompiledCallable:
        if function is self._magpy_function:
            return self
        other = CompiledCallable(function, self._magpy_options)
        vars(other).update(self._added_attributes())
        return other

    def _added_attributes(self) -> dict[str, Any]:
        """Those that were set on this, and not copied from the original."""
        copied = vars(CompiledCallable(self._magpy_function, self._magpy_options))
        return {
            name: value
            for name, value in vars(self).items()
            if name not in copied or copied[name] is not value
        }


def _from_call(call: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """What a pickled `f.__call__` stands for in this process."""
    if isinstance(call, MethodWrapperType):  # `f` is a plain function here.
        return CompiledCallable(call.__self__, options)  # type: ignore[arg-type]
    if isinstance(call, MethodType):  # `f` is compiled here too.
        return call.__self__  # type: ignore[return-value]
    owner = _named(call.__module__, call.__qualname__.removesuffix(".__call__"))
    return owner if callable(owner) and owner.__call__ is call else call


def _has_own_name(function: Any) -> bool:
    """Whether `pickle` would find it by its module and name."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    return _named(module, name) is function


def _named(module: str, qualified_name: str) -> Any:
    outermost, *inner = qualified_name.split(".")
    # Not `getattr`: a module's own `__getattr__` may import or warn.
    found = getattr(sys.modules.get(module), "__dict__", {}).get(outermost)
    for name in inner:
        found = getattr(found, name, None)
    return found


class CompiledModule(torch.nn.Module):
    """Stands in for a module, and has no state of its own.

    The original is no child of it: that would put a prefix on every `state_dict` key.
    """

    _magpy_module: Any
    _magpy_options: Options
    _magpy_arguments: tuple[BackendChoice, bool, bool, bool | None, bool | None, bool]

    def __init__(
        self,
        module: torch.nn.Module,
        backend: BackendChoice,
        wait: bool,
        fullgraph: bool,
        dynamic: bool | None = None,
        cuda_graphs: bool | None = None,
        verify: bool = False,
    ) -> None:
        # Module.__init__ is left out, so that `_parameters` and the rest are the original's.
        vars(self).update(
            _magpy_module=module._magpy_module if isinstance(module, CompiledModule) else module,
            _magpy_options=make_options(backend, wait, fullgraph, dynamic, cuda_graphs, verify),
            _magpy_arguments=(backend, wait, fullgraph, dynamic, cuda_graphs, verify),
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return session.call(self._magpy_options, self._magpy_module, args, kwargs)

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        # Training libraries read this signature to choose which inputs to pass.
        return compiled_function(self._magpy_module.forward, self._magpy_options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._magpy_module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._magpy_module, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._magpy_module, name)

    def __dir__(self) -> Iterable[str]:
        return dir(self._magpy_module)

    def __repr__(self) -> str:
        return f"Compiled({self._magpy_module!r})"

    def __bool__(self) -> bool:
        return bool(self._magpy_module)

    def __len__(self) -> int:
        return len(self._magpy_module)

    def __iter__(self) -> Any:
        return iter(self._magpy_module)

    def __getitem__(self, key: Any) -> Any:
        return self._magpy_module[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledModule, (self._magpy_module, *self._magpy_arguments)

    def __copy__(self) -> CompiledModule:
        return CompiledModule(copy.copy(self._magpy_module), *self._magpy_arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModule:
        # The backend is shared, so that the copy finds the original's compiled code.
        return CompiledModule(copy.deepcopy(self._magpy_module, memo), *self._magpy_arguments)


def _forwarded(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(torch.nn.Module, name))
    def method(self: CompiledModule, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._magpy_module, name)(*args, **kwargs)
        # `compile(model).to(device).eval()` must still be compiled.
        return self if result is self._magpy_module else result

    return method


# Inherited methods never reach __getattr__, and would skip the original's overrides.
for _name, _member in vars(torch.nn.Module).items():
    if inspect.isfunction(_member) and not _name.startswith("__") and _name != "forward":
        setattr(CompiledModule, _name, _forwarded(_name))
