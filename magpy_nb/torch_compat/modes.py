"""Torch's thread-local and global state: grad mode, autocast, settings and interceptors."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import torch

from magpy_nb.torch_compat.lookup import (
    COMPILING,
    DEFAULT_DEVICE,
    HISTORY,
    INDUCTOR,
    REPLAY,
    find,
    find_in_library,
    load,
)

_Switch = Callable[[], AbstractContextManager[None]]

set_grad_enabled: Callable[[bool], None] = find("_C._set_grad_enabled", REPLAY)
is_any_autocast_enabled: Callable[[], bool] = find("_C._is_any_autocast_enabled", REPLAY)
autocast_disabled: _Switch = find("_C._DisableAutocast", COMPILING)
# Ops under this record no history, make no views and bump no version counter.
below_autograd: _Switch = find("_C._AutoDispatchBelowADInplaceOrView", COMPILING)

# Settings. With no getter there could be no guard, and so there is no record.

are_algorithms_deterministic = find("_C._get_deterministic_algorithms", REPLAY)
is_mkldnn_enabled = find("_C._get_mkldnn_enabled", REPLAY)
fp32_precision = find("_C._get_fp32_precision_getter", REPLAY)
# Only a trace on a GPU, or with attention, reads these. It ends in a `MissingError` without one.
is_cudnn_enabled = find("_C._get_cudnn_enabled")
is_flash_attention_enabled = find("_C._get_flash_sdp_enabled")
is_efficient_attention_enabled = find("_C._get_mem_efficient_sdp_enabled")
is_cudnn_attention_enabled = find("_C._get_cudnn_sdp_enabled")
is_math_attention_enabled = find("_C._get_math_sdp_enabled")

set_fp32_precision: Callable[[str, str, str], None] = find(
    "_C._set_fp32_precision_setter", INDUCTOR
)
set_mkldnn_enabled: Callable[[bool], None] = find("_C._set_mkldnn_enabled", INDUCTOR)
set_cudnn_enabled: Callable[[bool], None] = find("_C._set_cudnn_enabled", INDUCTOR)

# Interceptors.

function_mode_count = find("_C._len_torch_function_stack", REPLAY)
dispatch_mode_count = find("_C._len_torch_dispatch_stack", REPLAY)
is_transform_active = find("_C._are_functorch_transforms_active", REPLAY)
is_script_tracing = find("_C._is_tracing", REPLAY)
is_profiler_enabled = find("_C._autograd._profiler_enabled", REPLAY)
saved_tensor_hooks = find("_C._autograd._top_saved_tensors_default_hooks", REPLAY)
is_warning_always = find("_C._get_warnAlways", REPLAY)
default_device_type = find("_C._get_default_device", REPLAY)

pop_function_mode = find("_C._pop_torch_function_stack", DEFAULT_DEVICE)
push_function_mode = find("_C._push_on_torch_function_stack", DEFAULT_DEVICE)
is_function_mode_enabled = find("_C._is_torch_function_mode_enabled", DEFAULT_DEVICE)
_function_mode_at = find("_C._get_function_stack_at", DEFAULT_DEVICE)
# These functions of torch's leave a parameter out when they hand their call to a mode.
LOST_UNDER_A_MODE = {"l1_loss": "weight", "chain_matmul": "out", "dim_order": "ambiguity_check"}
_DEVICE_MODULE = "torch.utils._device"  # The first default device imports it.


def has_only_device_mode() -> bool:
    if DEFAULT_DEVICE.missing or function_mode_count() != 1 or not is_function_mode_enabled():
        return False
    mode, module = _function_mode_at(0), sys.modules.get(_DEVICE_MODULE)
    if type(mode) is not getattr(module, "DeviceContext", None):
        return False
    return hasattr(module, "_device_constructors") and mode.device.type in ("cpu", "cuda")


def device_constructors() -> Collection[Any]:
    """The functions that such a mode gives its device to."""
    constructors: Collection[Any] = sys.modules[_DEVICE_MODULE]._device_constructors()
    return constructors


# Each is None in a version of torch that doesn't have the feature at all.
has_no_node_hooks = is_grad_layout_enforced = None
if hasattr(torch.autograd.graph, "node_creation_hook"):
    # It is at::impl::NodeCreationHooks::empty().
    _symbol = "_ZN2at4impl17NodeCreationHooks5emptyEv"
    has_no_node_hooks = find_in_library(_symbol, ctypes.c_bool, REPLAY)
if hasattr(torch.autograd, "enforce_grad_layout_policy"):
    is_grad_layout_enforced = find("_C._is_grad_layout_enforcement_enabled", REPLAY)

# These two are variables, so they are read anew each time.
find("autograd.forward_ad._current_level", REPLAY)
find("cuda._initialized", REPLAY)
_FORWARD_AD: Any = torch.autograd.forward_ad
_CUDA: Any = torch.cuda


def is_forward_ad_active() -> bool:
    level: int = _FORWARD_AD._current_level
    return level >= 0


def is_capturing_cuda_graph() -> bool:
    is_capturing: bool = _CUDA._initialized and _CUDA.is_current_stream_capturing()
    return is_capturing


outside_transforms: _Switch = find(
    "_functorch.pyfunctorch.temporarily_clear_interpreter_stack", HISTORY
)


def literal_values(tensor: torch.Tensor) -> Any:
    """Of a real tensor, while fake ones are being traced."""
    with load("_subclasses.fake_tensor", "unset_fake_temporarily")():
        return tensor.tolist()
