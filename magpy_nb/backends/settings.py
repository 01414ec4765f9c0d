"""Put the worker under the torch settings that a graph was captured in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.ir import torch_settings

Settings = tuple[tuple[str, Any], ...]

SETTERS: dict[str, Callable[[Any], object]] = {
    # It changes no value, and a trace under it would keep composite ops whole.
    "inference mode": lambda _: None,
    "default dtype": torch.set_default_dtype,
    "number of threads": torch.set_num_threads,
    "deterministic algorithms": torch.use_deterministic_algorithms,
    "mkldnn": torch_compat.set_mkldnn_enabled,
    "mkldnn matmul precision": partial(torch_compat.set_fp32_precision, "mkldnn", "matmul"),
    "cpu autocast": partial(torch.set_autocast_enabled, "cpu"),
    "cpu autocast dtype": partial(torch.set_autocast_dtype, "cpu"),
    "cuda autocast": partial(torch.set_autocast_enabled, "cuda"),
    "cuda autocast dtype": partial(torch.set_autocast_dtype, "cuda"),
    "cuda matmul precision": partial(torch_compat.set_fp32_precision, "cuda", "matmul"),
    "cuda conv precision": partial(torch_compat.set_fp32_precision, "cuda", "conv"),
    "cudnn": torch_compat.set_cudnn_enabled,
    "flash attention": torch.backends.cuda.enable_flash_sdp,
    "efficient attention": torch.backends.cuda.enable_mem_efficient_sdp,
    "cudnn attention": torch.backends.cuda.enable_cudnn_sdp,
    "math attention": torch.backends.cuda.enable_math_sdp,
    "current cuda device": torch.cuda.set_device,
}


@contextlib.contextmanager
def applied(settings: Settings) -> Iterator[None]:
    getters = torch_settings.getters(uses_cuda=True)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)
        for name, value in settings:
            before = getters[name]()
            if value != before:
                SETTERS[name](value)
                stack.callback(SETTERS[name], before)
        yield


def without_autocast(settings: Settings) -> Settings:
    return tuple((name, value) for name, value in settings if "autocast" not in name)


def has_exact_cpu_matmul(settings: Settings) -> bool:
    """Whether a product of float32 matrices keeps all of its bits."""
    return dict(settings).get("mkldnn matmul precision", "none") in ("none", "ieee")
