"""Settings that torch's C++ reads, so that no monitor of Python sees them being read.

A record is guarded on all that can matter to it. A graph carries their values, so that another
process can compile it under the same ones. Grad mode is apart: it may change from node to node.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_C: Any = torch._C
_CUDA: Any = torch.cuda
_FORWARD_AD: Any = torch.autograd.forward_ad
_is_any_autocast_enabled = _C._is_any_autocast_enabled

# They run on every hit. Torch takes longer to parse a device's name than to answer most of them.
SETTINGS: dict[str, Callable[[], Any]] = {
    "inference mode": torch.is_inference_mode_enabled,
    "default dtype": torch.get_default_dtype,
    "number of threads": torch.get_num_threads,
    "deterministic algorithms": _C._get_deterministic_algorithms,
    "mkldnn": _C._get_mkldnn_enabled,
    "mkldnn matmul precision": partial(_C._get_fp32_precision_getter, "mkldnn", "matmul"),
    "cpu autocast": lambda: _is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"),
    "cpu autocast dtype": partial(torch.get_autocast_dtype, "cpu"),
}
CUDA_SETTINGS: dict[str, Callable[[], Any]] = {
    "cuda autocast": partial(torch.is_autocast_enabled, "cuda"),
    "cuda autocast dtype": partial(torch.get_autocast_dtype, "cuda"),
    "cuda matmul precision": partial(_C._get_fp32_precision_getter, "cuda", "matmul"),
    "cuda conv precision": partial(_C._get_fp32_precision_getter, "cuda", "conv"),
    "cudnn": _C._get_cudnn_enabled,
    "flash attention": _C._get_flash_sdp_enabled,
    "efficient attention": _C._get_mem_efficient_sdp_enabled,
    "cudnn attention": _C._get_cudnn_sdp_enabled,
    "math attention": _C._get_math_sdp_enabled,
    "current cuda device": lambda: torch.cuda.current_device(),
}

# While any of these is on, torch runs or records more than the operators that a graph holds.
INTERCEPTORS: dict[str, Callable[[], Any]] = {
    "a torch function mode": _C._len_torch_function_stack,
    "a torch dispatch mode": _C._len_torch_dispatch_stack,
    "a torch.func transform": _C._are_functorch_transforms_active,
    "torch.jit.trace": _C._is_tracing,
    "the profiler": _C._autograd._profiler_enabled,
    "anomaly detection": torch.is_anomaly_enabled,
    "forward-mode autograd": lambda: _FORWARD_AD._current_level >= 0,
    "a saved-tensor hook": partial(_C._autograd._top_saved_tensors_default_hooks, True),
    "a default tensor type on a GPU": lambda: _C._get_default_device() != "cpu",
    "the capture of a CUDA graph": lambda: (
        _CUDA._initialized and _C._cuda_isCurrentStreamCapturing()
    ),
}


def getters(uses_cuda: bool) -> dict[str, Callable[[], Any]]:
    return SETTINGS | CUDA_SETTINGS if uses_cuda else SETTINGS


def read(uses_cuda: bool = False) -> tuple[tuple[str, Any], ...]:
    return tuple((name, getter()) for name, getter in getters(uses_cuda).items())


def has_autocast(settings: tuple[tuple[str, Any], ...]) -> bool:
    return any(is_on for name, is_on in settings if name.endswith("autocast"))


def active_interceptor() -> str | None:
    return next((name for name, is_on in INTERCEPTORS.items() if is_on()), None)
