"""The public functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from magpy_nb.report.stats import Stats, snapshot
from magpy_nb.requirements import mention_untested_torch
from magpy_nb.runtime.captured import CapturedGraph
from magpy_nb.runtime.session import session
from magpy_nb.wrappers import BackendChoice, CompiledModule, compiled_function, make_options

Target = TypeVar("Target", bound=Callable[..., Any])


@overload
def compile(
    fn_or_module: Target,
    *,
    backend: BackendChoice = ...,
    wait: bool = ...,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    verify: bool = ...,
    cuda_graphs: bool | None = ...,
) -> Target: ...
@overload
def compile(
    *,
    backend: BackendChoice = ...,
    wait: bool = ...,
    fullgraph: bool = ...,
    dynamic: bool | None = ...,
    verify: bool = ...,
    cuda_graphs: bool | None = ...,
) -> Callable[[Target], Target]: ...
def compile(
    fn_or_module: Callable[..., Any] | None = None,
    *,
    backend: BackendChoice = "inductor",
    wait: bool = False,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    verify: bool = False,
    cuda_graphs: bool | None = None,
) -> Callable[..., Any]:
    """Return a function or module that does what `fn_or_module` does, under the JIT.

    Also a decorator, with or without arguments. A compiled module shares its parameters and
    attributes with the original, and calling the original still runs plain Python.

    Args:
        backend: "inductor", "eager", "script" (where torch has `jit.trace`), a name registered with
            `torch.compile`, or a callable `(fx.GraphModule, example_inputs) -> callable`.
        wait: Compile each graph as soon as it is captured, and always run the compiled code.
            By default compiling happens in the background, and the faster way is kept.
        fullgraph: Raise `GraphBreakError` where the tensor work is not one graph.
        dynamic: Whether the sizes of inputs are symbolic from the first call (True), or never
            (False). By default they become so at the third shape.
        verify: Hold each run of compiled code against an uncompiled run on clones. A graph that
            differs gives a `RuntimeWarning`, and runs uncompiled from that call on. Implies `wait`.
        cuda_graphs: Launch a GPU's kernels as CUDA graphs. It needs the inductor or eager backend.

    Raises:
        ValueError: The backend is unknown, is gone from this torch, or can't do CUDA graphs.
        TypeError: `fn_or_module` is a class or can't be called, or `dynamic` is no bool.
    """
    mention_untested_torch()
    options = make_options(backend, wait, fullgraph, dynamic, cuda_graphs, verify)
    session.reconsider(options)
    if fn_or_module is None:
        return functools.partial(
            compile,
            backend=backend,
            wait=wait,
            fullgraph=fullgraph,
            dynamic=dynamic,
            verify=verify,
            cuda_graphs=cuda_graphs,
        )
    if isinstance(fn_or_module, torch.nn.Module):
        return CompiledModule(fn_or_module, backend, wait, fullgraph, dynamic, cuda_graphs, verify)
    if isinstance(fn_or_module, type):
        name = fn_or_module.__name__
        raise TypeError(f"{name} is a class: compile an instance of it, or one of its methods")
    if not callable(fn_or_module):
        raise TypeError(f"expected a function or a module, got {type(fn_or_module).__name__}")
    return compiled_function(fn_or_module, options)


def stats() -> Stats:
    """Return a snapshot of what the JIT has done since the last `reset`."""
    return snapshot(session.log)


def graphs() -> list[CapturedGraph]:
    """Return the distinct graphs since the last `reset`, in the order of their capture."""
    return list(map(CapturedGraph, session.graphs.by_key().values()))


def wait() -> None:
    """Block until nothing is being compiled or loaded."""
    session.wait()


def reset() -> None:
    """Forget all records and statistics."""
    session.reset()
