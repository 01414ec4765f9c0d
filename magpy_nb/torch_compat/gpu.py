"""Inductor on a GPU: Triton kernels, and what it asks about the device."""

from __future__ import annotations

import ctypes
import functools
import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from magpy_nb.torch_compat.inductor_build import loaded_libraries
from magpy_nb.torch_compat.lookup import MissingError, load, torch_module

# Loading a kernel waits for the whole device, which would spoil the capture of a CUDA graph.
device_lock = threading.Lock()


def build_kernel(name: str, source: str) -> bytes | None:
    """With its cubin, as Inductor's own workers send one. Triton's interpreter needs none."""
    kernel = _from_source(name, source)
    if kernel.triton_interpret:
        return None
    kernel.precompile(warm_cache_only=True)
    for result in kernel.compile_results:
        if hasattr(result.kernel, "cubin_raw"):  # Triton's cache may be gone when it is loaded.
            result.kernel.cubin_path = None
    taken_out = kernel.prepare_for_pickle()
    try:
        return pickle.dumps(kernel)
    finally:
        kernel.restore_after_unpickle(taken_out)


def load_kernel(name: str, source: str, built: bytes | None) -> Any:
    if built is None:
        return _from_source(name, source)
    kernel = pickle.loads(built)
    kernel.restore_after_unpickle(None)
    with device_lock:
        kernel.precompile(reload_kernel=functools.partial(_from_source, name, source))
    return kernel


def _from_source(name: str, source: str) -> Any:
    load("_inductor.runtime.compile_tasks", "_set_triton_ptxas_path")()
    return getattr(load("_inductor.codecache", "PyCodeCache.load")(source), name)


def assemble_kernel(name: str, source: str) -> tuple[str, bytes, str]:
    """A kernel's PTX, cubin and TTGIR, as Inductor would build them for its source's GPU."""
    kernel = _from_source(name, source)
    kernel.precompile(warm_cache_only=True)
    (result,) = kernel.compile_results
    return result.kernel.asm["ptx"], result.kernel.asm["cubin"], result.kernel.asm["ttgir"]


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
