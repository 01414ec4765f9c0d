"""Inductor on a GPU: Triton kernels, CUDA graphs, and what it asks about the device."""

from __future__ import annotations

import collections
import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from magpy_nb.torch_compat.inductor import configured, loaded_libraries
from magpy_nb.torch_compat.lookup import CUDA_GRAPHS, MissingError, load, torch_module


def load_kernel(name: str, source: str) -> Any:
    """The worker does this first, so that the kernel's process finds the binary in the cache."""
    # With more threads, Inductor would start a pool of processes beside the user's.
    with configured({"compile_threads": 1}):
        return load("_inductor.async_compile", "AsyncCompile")().triton(name, source)


def assemble_kernel(name: str, source: str) -> tuple[str, bytes, str]:
    """A kernel's PTX, cubin and TTGIR, as Inductor would build them for its source's GPU."""
    kernel = getattr(load("_inductor.codecache", "PyCodeCache.load")(source), name)
    kernel.precompile(warm_cache_only=True)
    (result,) = kernel.compile_results
    return result.kernel.asm["ptx"], result.kernel.asm["cubin"], result.kernel.asm["ttgir"]


# CUDA graphs.

_TREES = "_inductor.cudagraph_trees"


def require_cuda_graphs() -> None:
    CUDA_GRAPHS.require()
    for name in ("local", "mark_step_begin", "get_manager", "cudagraphify_impl"):
        load(_TREES, name)


def cuda_graph_trees() -> Any:
    trees = torch_module(_TREES)
    # Older releases set this up only for the thread that imported the module.
    if not hasattr(trees.local, "tree_manager_containers"):
        trees.local.tree_manager_containers = {}
        trees.local.tree_manager_locks = collections.defaultdict(threading.Lock)
    return trees


# A GPU that isn't there.


def describe_absent_gpu(properties: Any, run_backward: Callable[..., Sequence[Any]]) -> None:
    """`run_backward` takes the place of the engine, which would need a driver."""
    interface = load("_dynamo.device_interface", "CudaInterface")
    for owner in (torch.cuda, interface, interface.Worker):
        _answer(owner, get_device_properties=properties, current_device=0)
        _answer(owner, is_bf16_supported=properties.major >= 8)
    if torch.version.cuda is None:
        _borrow_the_cpus_device_guard()
    _answer(torch.cuda, _lazy_init=None)
    _answer(interface, is_available=True, raise_if_triton_unavailable=None)
    _answer(
        torch_module("utils._triton"), has_triton=True, triton_hash_with_backend=properties.name
    )
    _answer(torch_module("_inductor.scheduler"), has_triton=True)
    _answer(torch_module("_inductor.runtime.triton_helpers"), set_driver_to_gpu=None)
    _assign("autograd", "_engine_run_backward", run_backward)
    # The tracer would really compute with a literal of one element.
    _assign("fx.experimental.proxy_tensor", "CONSTANT_NUMEL_LIMIT", 0)
    # Inductor's own launcher would keep nothing of a kernel but the path of its binary.
    _assign("_inductor.config", "use_static_cuda_launcher", False)


def _borrow_the_cpus_device_guard() -> None:
    """A build without CUDA has none for it, and indexing asks for one. The CPU's does nothing."""
    (path,) = loaded_libraries("libc10.so")
    registry = "_ZN3c104impl26device_guard_impl_registryE"
    try:
        guards = (ctypes.c_void_p * 2).in_dll(ctypes.CDLL(path), registry)
    except ValueError:
        raise MissingError("c10::impl::device_guard_impl_registry") from None
    guards[1] = guards[0]  # by device type: the CPU, then CUDA


def _answer(owner: Any, **answers: Any) -> None:
    """Not every version asks each question."""
    for name, answer in answers.items():
        setattr(owner, name, staticmethod(lambda *_, answer=answer, **__: answer))


def _assign(module: str, name: str, value: Any) -> None:
    load(module, name)  # Or a variable that nothing reads would be made.
    setattr(torch_module(module), name, value)


def input_layouts(node: Any) -> Sequence[Any]:
    """The `shape` and `dtype` of each gradient that an autograd node takes."""
    return list(_field(node, "_input_metadata"))


def sequence_number(node: Any) -> int:
    return int(_field(node, "_sequence_nr")())


def _field(node: Any, name: str) -> Any:
    if not hasattr(node, name):
        raise MissingError(f"torch.autograd.graph.Node.{name}")
    return getattr(node, name)
