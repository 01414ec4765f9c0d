"""The private callables that torch's own Python calls, and that capture has models of.

A model of a missing one is never used. Whatever torch calls in its place is unknown, and a break.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.utils.checkpoint

from magpy_nb.torch_compat.lookup import BACKWARD, CHECKPOINTS, FUNCTIONS, HISTORY, Missing, find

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
        "_cuda_isCurrentStreamCapturing _xpu_isCurrentStreamCapturing _cuda_isInBadFork"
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

# TorchScript.

ScriptFunction = find("_C.ScriptFunction")
ScriptMethod = find("_C.ScriptMethod")
parse_schema = find("_C.parse_schema")

# The module that defines a tensor's operators in Python.
TENSOR_MODULE = torch.Tensor.__rsub__.__module__
