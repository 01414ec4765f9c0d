"""What the user may name as a backend."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from magpy_nb import torch_compat

BUILT_IN = ("inductor", "eager", "script")
# This waits for `make test-gpu` to pass on a real GPU. Those tests turn it on.
CUDA_GRAPHS_BY_DEFAULT = False


@dataclass(frozen=True, slots=True, eq=False)
class Backend:
    name: str
    # The user's `(fx.GraphModule, example_inputs) -> callable`, unless it was chosen by name.
    function: Callable[..., Any] | None = None
    # True lifts the bound on their memory, and None leaves the choice to the default.
    cuda_graphs: bool | None = None

    @property
    def is_inductor(self) -> bool:
        return self.function is None and self.name == "inductor"

    @property
    def is_eager(self) -> bool:
        return self.function is None and self.name == "eager"

    @property
    def is_own(self) -> bool:
        return self.is_inductor or self.is_eager

    @property
    def has_cuda_graphs(self) -> bool:
        return CUDA_GRAPHS_BY_DEFAULT if self.cuda_graphs is None else self.cuda_graphs

    def _identity(self) -> object:
        # Not the callable's own `==`: it may be unhashable, or equal to another that differs.
        function: Any = self.function
        if function is None:
            return self.name, self.cuda_graphs
        if hasattr(function, "__func__"):  # each look-up of a method makes a new object
            return id(function.__self__), id(function.__func__)
        return id(function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


def resolve_backend(backend: str | Callable[..., Any], cuda_graphs: bool | None = None) -> Backend:
    found = _find_backend(backend)
    if cuda_graphs and not found.is_own:
        raise ValueError(f"CUDA graphs need the inductor or eager backend, not {found.name!r}")
    return replace(found, cuda_graphs=cuda_graphs if found.is_own else None)


def _find_backend(backend: str | Callable[..., Any]) -> Backend:
    if isinstance(backend, str):
        if backend in BUILT_IN and backend not in _our_names():
            raise ValueError(
                f"the script backend needs torch.jit.trace, which torch {torch.__version__} "
                f"no longer has; choose from {', '.join(_our_names())}"
            )
        if backend in BUILT_IN or backend in torch_compat.registered_backends(debugging=True):
            return Backend(backend)
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(backend_names())}")
    if not callable(backend):
        raise TypeError(f"a backend is a name or a callable, not {type(backend).__name__}")
    return Backend(getattr(backend, "__name__", type(backend).__name__), backend)


def backend_names() -> list[str]:
    """Ours, then those that `torch.compile` lists. The first call imports TorchDynamo."""
    registered = torch_compat.registered_backends(debugging=False)
    return [*_our_names(), *(name for name in registered if name not in BUILT_IN)]


def _our_names() -> list[str]:
    return [name for name in BUILT_IN if name != "script" or torch_compat.script_trace]
