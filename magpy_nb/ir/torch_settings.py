"""Settings that torch's C++ reads, so that no monitor of Python sees them being read.

A record is guarded on all that can matter to it. A graph carries their values, so that another
process can compile it under the same ones. Grad mode is apart: it may change from node to node.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from magpy_nb import torch_compat

_is_any_autocast_enabled = torch_compat.is_any_autocast_enabled
_default_device_type = torch_compat.default_device_type

# They run on every hit. Torch takes longer to parse a device's name than to answer most of them.
SETTINGS: dict[str, Callable[[], Any]] = {
    "inference mode": torch.is_inference_mode_enabled,
    "default dtype": torch.get_default_dtype,
    "number of threads": torch.get_num_threads,
    "deterministic algorithms": torch_compat.are_algorithms_deterministic,
    "mkldnn": torch_compat.is_mkldnn_enabled,
    "mkldnn matmul precision": partial(torch_compat.fp32_precision, "mkldnn", "matmul"),
    "cpu autocast": lambda: _is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"),
    "cpu autocast dtype": partial(torch.get_autocast_dtype, "cpu"),
}
# These choose attention's kernel on the CPU too, and with it the strides of its result.
ATTENTION_SETTINGS: dict[str, Callable[[], Any]] = {
    "flash attention": torch_compat.is_flash_attention_enabled,
    "math attention": torch_compat.is_math_attention_enabled,
}
CUDA_SETTINGS: dict[str, Callable[[], Any]] = {
    "cuda autocast": partial(torch.is_autocast_enabled, "cuda"),
    "cuda autocast dtype": partial(torch.get_autocast_dtype, "cuda"),
    "cuda matmul precision": partial(torch_compat.fp32_precision, "cuda", "matmul"),
    "cuda conv precision": partial(torch_compat.fp32_precision, "cuda", "conv"),
    "cudnn": torch_compat.is_cudnn_enabled,
    "flash attention": torch_compat.is_flash_attention_enabled,
    "efficient attention": torch_compat.is_efficient_attention_enabled,
    "cudnn attention": torch_compat.is_cudnn_attention_enabled,
    "math attention": torch_compat.is_math_attention_enabled,
    "current cuda device": lambda: torch.cuda.current_device(),
}

# While any of these is on, torch runs or records more than the operators that a graph holds.
INTERCEPTORS: dict[str, Callable[[], Any]] = {
    "a torch function mode": torch_compat.function_mode_count,
    "a torch dispatch mode": torch_compat.dispatch_mode_count,
    "a torch.func transform": torch_compat.is_transform_active,
    "torch.jit.trace": torch_compat.is_script_tracing,
    "the profiler": torch_compat.is_profiler_enabled,
    "anomaly detection": torch.is_anomaly_enabled,
    "torch.set_warn_always(True)": torch_compat.is_warning_always,
    "forward-mode autograd": torch_compat.is_forward_ad_active,
    "a saved-tensor hook": partial(torch_compat.saved_tensor_hooks, True),
    "a default tensor type on a GPU": lambda: _default_device_type() != "cpu",
    "the capture of a CUDA graph": torch_compat.is_capturing_cuda_graph,
}
# The same, for code that autograd records. Here it is a false answer that says that one is on.
AUTOGRAD_INTERCEPTORS: dict[str, Callable[[], Any]] = {
    name: is_off
    for name, is_off in {
        "a node creation hook": torch_compat.has_no_node_hooks,
        "enforce_grad_layout_policy(False)": torch_compat.is_grad_layout_enforced,
    }.items()
    if is_off is not None
}


def getters(uses_cuda: bool) -> dict[str, Callable[[], Any]]:
    return SETTINGS | CUDA_SETTINGS if uses_cuda else SETTINGS


def read(uses_cuda: bool = False, op_names: Iterable[str] = ()) -> tuple[tuple[str, Any], ...]:
    wanted = getters(uses_cuda)
    if any("attention" in name for name in op_names):
        wanted = wanted | ATTENTION_SETTINGS
    return tuple((name, getter()) for name, getter in wanted.items())


def has_autocast(settings: tuple[tuple[str, Any], ...]) -> bool:
    return any(is_on for name, is_on in settings if name.endswith("autocast"))


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    generator: torch.Generator = torch.get_device_module(device).default_generators[device.index]
    return generator


def active_interceptor() -> str | None:
    active = [name for name, is_on in INTERCEPTORS.items() if is_on()]
    active += [name for name, is_off in AUTOGRAD_INTERCEPTORS.items() if not is_off()]
    return active[0] if active else None
