"""Makes torch describe a GPU that isn't there. This can't be undone, so it is for a subprocess."""

from __future__ import annotations

import ctypes
import types
from typing import Any

import torch

from magpy_nb.compiler.cuda.engine import run_backward
from magpy_nb.torch_compat import torch_module
from magpy_nb.torch_compat.inductor import loaded_libraries

# By compute capability, for the A100, the H100 and the B200. Other chips get the first's figure.
PROCESSORS = {80: 108, 90: 132, 100: 148}


def pretend(capability: int) -> None:
    major, minor = divmod(capability, 10)
    properties = types.SimpleNamespace(
        name=f"sm_{capability}",
        gcnArchName="",
        major=major,
        minor=minor,
        multi_processor_count=PROCESSORS.get(capability, PROCESSORS[80]),
        total_memory=80 << 30,
        L2_cache_size=40 << 20,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
    )
    interface = torch_module("_dynamo.device_interface").CudaInterface
    for owner in (torch.cuda, interface, interface.Worker):
        _answer(owner, get_device_properties=properties, current_device=0)
        _answer(owner, is_bf16_supported=major >= 8)
    if torch.version.cuda is None:
        _borrow_the_cpus_device_guard()
    _answer(torch.cuda, _lazy_init=None)
    _answer(interface, is_available=True, raise_if_triton_unavailable=None)
    _answer(
        torch_module("utils._triton"), has_triton=True, triton_hash_with_backend=properties.name
    )
    _answer(torch_module("_inductor.scheduler"), has_triton=True)
    _answer(torch_module("_inductor.runtime.triton_helpers"), set_driver_to_gpu=None)
    torch_module("autograd")._engine_run_backward = run_backward
    # The tracer would really compute with a literal of one element.
    torch_module("fx.experimental.proxy_tensor").CONSTANT_NUMEL_LIMIT = 0
    # Inductor's own launcher would keep nothing of a kernel but the path of its binary.
    torch_module("_inductor.config").use_static_cuda_launcher = False


def _borrow_the_cpus_device_guard() -> None:
    """A build without CUDA has none for it, and indexing asks for one. The CPU's does nothing."""
    (path,) = loaded_libraries("libc10.so")
    registry = "_ZN3c104impl26device_guard_impl_registryE"
    guards = (ctypes.c_void_p * 2).in_dll(ctypes.CDLL(path), registry)
    guards[1] = guards[0]  # by device type: the CPU, then CUDA


def _answer(owner: Any, **answers: Any) -> None:
    for name, answer in answers.items():
        setattr(owner, name, staticmethod(lambda *_, answer=answer, **__: answer))


def build(name: str, source: str) -> tuple[str, bytes, str]:
    """A kernel's PTX, cubin and TTGIR, as Inductor would build them for its source's GPU."""
    kernel = getattr(torch_module("_inductor.codecache").PyCodeCache.load(source), name)
    kernel.precompile(warm_cache_only=True)
    (result,) = kernel.compile_results
    return result.kernel.asm["ptx"], result.kernel.asm["cubin"], result.kernel.asm["ttgir"]
