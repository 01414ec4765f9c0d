"""The private callables that torch's own Python calls, and that capture has models of.

A model of a missing one is never used. Whatever torch calls in its place is unknown, and a break.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.utils.checkpoint

from magpy_nb.torch_compat.lookup import (
    BACKWARD,
    CHECKPOINTS,
    FUNCTIONS,
    HISTORY,
    TRANSFORMS,
    Missing,
    find,
)

has_torch_function = find("_C._has_torch_function")
has_torch_function_unary = find("_C._has_torch_function_unary")
has_torch_function_variadic = find("_C._has_torch_function_variadic")
log_api_usage = find("_C._log_api_usage_once")
group_tensors = find("_C._group_tensors_by_device_and_dtype")
can_take_data = find("_has_compatible_shallow_copy_type")
parse_to = find("_C._nn._parse_to")
compare_versions = find("torch_version.TorchVersion._cmp_wrapper")
enter_profiler_range = find("ops.profiler._record_function_enter_new")
set_dynamo_callback = find("_C._dynamo.eval_frame.set_eval_frame")
dynamo_callback = find("_C._dynamo.eval_frame.get_eval_frame_callback")
accelerator_stream = find("_C._accelerator_getStream")
accelerator_index = find("_C._accelerator_getDeviceIndex")

# They read the state of the process. Not every build has those for devices.
STATE_READERS = [
    find(f"_C.{name}")
    for name in (
        "_is_autocast_available _get_tracing_state "
        "_get_deterministic_algorithms_warn_only _get_privateuse1_backend_name "
        "_accelerator_getAccelerator _cuda_getDeviceCount _xpu_getDeviceCount _cuda_getDevice "
        "_cuda_isCurrentStreamCapturing _xpu_isCurrentStreamCapturing _cuda_isInBadFork "
        "_mps_is_available"
    ).split()
]

# Custom Functions.

FunctionBase = find("_C._FunctionBase")
new_function: Any = vars(FunctionBase).get("__new__") or Missing("torch._C._FunctionBase")
apply_function: Any = vars(FunctionBase).get("apply") or Missing("torch._C._FunctionBase")
unwrap_if_dead = find("_C._functorch.unwrap_if_dead")
# The attribute of a Function that holds the class of its contexts.
CONTEXT_CLASS = "_backward_cls"
find(f"autograd.Function.{CONTEXT_CLASS}", FUNCTIONS, BACKWARD, HISTORY)

# Checkpoints.

# The generator that turns the hooks on and off. Newer versions keep the old name for a wrapper.
checkpoint_steps = find("utils.checkpoint._checkpoint_without_reentrant_generator_impl") or find(
    "utils.checkpoint._checkpoint_without_reentrant_generator", CHECKPOINTS
)
# The module's variables that, unless they are None, override a call's options.
CHECKPOINT_OVERRIDES = ("_checkpoint_debug_enabled", "_enable_checkpoint_early_stop")
for _name in CHECKPOINT_OVERRIDES:
    find(f"utils.checkpoint.{_name}", CHECKPOINTS)

# The transforms of `torch.func`.

is_wrapped = find("_C._functorch.is_functorch_wrapped_tensor", TRANSFORMS)
without_transforms = find("_C._DisableFuncTorch", TRANSFORMS)
ZEROS_KEY = find("_C.DispatchKey.ZeroTensor", TRANSFORMS)
transform_backward = find("_functorch.eager_transforms._autograd_grad", TRANSFORMS)
# Each turns a transform on, calls the user's function, and turns it off.
TRANSFORM_CALLS = [
    find(f"_functorch.{name}", TRANSFORMS)
    for name in (
        "apis.vmap_impl eager_transforms.grad_and_value_impl eager_transforms._vjp_with_argnums "
        "eager_transforms._jvp_with_argnums"
    ).split()
]
# They wrap and unwrap tensors, or change state that is back as it was when such a call ends.
TRANSFORM_STEPS = [
    find(f"{owner}.{name}")
    for owner, names in {
        "_functorch.vmap": "_vmap_increment_nesting _vmap_decrement_nesting _add_batch_dim "
        "_remove_batch_dim is_batchedtensor lazy_load_decompositions",
        "_functorch.eager_transforms": "_grad_increment_nesting _grad_decrement_nesting "
        "_wrap_for_grad _unwrap_for_grad get_inplace_requires_grad_allowed "
        "set_inplace_requires_grad_allowed _jvp_increment_nesting _jvp_decrement_nesting "
        "safe_unpack_dual",
        "autograd.forward_ad": "enter_dual_level exit_dual_level make_dual",
        "_C": "_is_fwd_grad_enabled _set_fwd_grad_enabled",
        "_C._autograd": "_saved_tensors_hooks_get_disabled_error_message "
        "_saved_tensors_hooks_disable _saved_tensors_hooks_enable",
    }.items()
    for name in names.split()
]

# TorchScript.

ScriptFunction = find("_C.ScriptFunction")
ScriptMethod = find("_C.ScriptMethod")
parse_schema = find("_C.parse_schema")

# The module that defines a tensor's operators in Python.
TENSOR_MODULE = torch.Tensor.__rsub__.__module__
