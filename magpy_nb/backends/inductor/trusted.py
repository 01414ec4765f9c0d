"""The ATen ops that Inductor may compile. Any other call runs eager's kernel inside the graph.

Inductor has code for most ops, and for many of them it differs from eager's kernel: for NaN, at
an edge, for one argument or type. So an op is listed here only if fusing it pays, and only with
the types and arguments for which the sweep in `tests/ops/` has held it against eager. A name covers
the op's overloads and its in-place form.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.symbols import holds

Arguments = Mapping[str, Any]

HALVES = frozenset({torch.float16, torch.bfloat16})
FLOATS = HALVES | {torch.float32, torch.float64}
NUMBERS = FLOATS | {torch.int32, torch.int64, torch.bool}
# C++ computes on the narrow integers in a wider type, so those are only moved.
REALS = NUMBERS | {torch.uint8, torch.int8, torch.int16}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They read no values. Eager's kernel can't stand in for a view, or for a question about sizes.
METADATA = _names(
    """
    _reshape_alias _unsafe_view alias as_strided detach diagonal expand lift_fresh permute select
    slice split split_with_sizes squeeze t transpose unbind unfold unsafe_split
    unsafe_split_with_sizes unsqueeze view view_as_complex view_as_real
    """
)
# Inductor calls eager's kernel for these, and knows the layouts that each wants.
KERNELS = _names(
    """
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
    _cudnn_rnn mkldnn_rnn_layer
    """
)
# They take a shape or a type from their operand, which may be empty, and no values.
FACTORIES = _names(
    """
    empty empty_like empty_strided full full_like new_empty new_empty_strided new_full new_ones
    new_zeros ones ones_like scalar_tensor zeros zeros_like
    """
)
MOVES = _names(
    """
    _to_copy cat clone constant_pad_nd copy embedding fill flip gather index index_copy index_fill
    index_put index_select masked_fill repeat scatter select_backward select_scatter slice_backward
    slice_scatter stack tril triu where zero
    """
)
ARITHMETIC = _names(
    """
    abs add all amax amin any arange argmax argmin bitwise_and bitwise_not bitwise_or bitwise_xor
    ceil clamp clamp_max clamp_min div eq floor floor_divide fmod ge gt index_add isinf isnan le
    logical_and logical_not logical_or logical_xor lt max maximum min minimum mul ne neg pow relu
    remainder round rsub scatter_add sgn sign sub sum trunc
    """
)
# Only where their results are floats.
FORMULAS = _names(
    """
    _log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data addcdiv
    addcmul addmm avg_pool2d baddbmm binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits bmm convolution convolution_backward cos elu
    embedding_dense_backward erf exp expm1 gelu gelu_backward hardsigmoid hardswish hardtanh
    huber_loss huber_loss_backward leaky_relu leaky_relu_backward lerp
    linalg_vector_norm log log1p log2 log_sigmoid_forward logsumexp max_pool2d_with_indices mean
    mish mm mse_loss mse_loss_backward native_batch_norm native_batch_norm_backward
    _native_batch_norm_legit native_dropout_backward native_group_norm native_group_norm_backward
    native_layer_norm native_layer_norm_backward nll_loss_backward nll_loss_forward reciprocal rsqrt
    sigmoid sigmoid_backward silu silu_backward sin smooth_l1_loss smooth_l1_loss_backward softplus
    softplus_backward sqrt std tanh tanh_backward threshold_backward var
    cudnn_batch_norm cudnn_batch_norm_backward
    """
)
# The `_foreach` ops that optimisers use. Only on floats, and on the CPU only on wide ones.
LISTS = frozenset(
    f"_foreach_{name}"
    for name in _names(
        """
        abs add addcdiv addcmul clamp_max clamp_min copy div lerp maximum minimum mul neg norm pow
        reciprocal sign sqrt sub zero
        """
    )
)
COMPILED = MOVES | ARITHMETIC | FORMULAS | LISTS


def is_trusted(op: Any, given: Arguments, result: Any) -> bool:
    """`given` has every argument by name, and `result` None for each part that nothing reads.

    The tensors may be fake, and their sizes symbolic.
    """
    name = torch_compat.op_family(op)
    results = [leaf for leaf in torch_compat.leaves(result) if isinstance(leaf, Tensor)]
    leaves = torch_compat.leaves(list(given.values()))
    operands = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    types = {tensor.dtype for tensor in (*operands, *results)}
    if name in METADATA or name in KERNELS:
        return True
    if name in FACTORIES:
        return types <= REALS and _are_ordinary(leaves, results)
    if name not in COMPILED or not types <= (REALS if name in MOVES else NUMBERS):
        return False
    if not results and name not in LISTS:  # Nothing uses it, so Inductor drops it.
        return True
    if name in FORMULAS and not results[0].is_floating_point():
        return False
    if name in LISTS and not types <= (FLOATS - HALVES if operands[0].is_cpu else FLOATS):
        return False
    if name != "cat" and any(holds(tensor.numel() == 0) for tensor in operands):
        return False
    if _has_other_type_out(op, given, operands) or not _are_ordinary(leaves, operands or results):
        return False
    return name not in CONDITIONS or CONDITIONS[name](given, results)


def _has_other_type_out(op: Any, given: Arguments, operands: list[Tensor]) -> bool:
    """Some of eager's kernels then compute in the type of `out`, and others only round to it."""
    outs = [given[parameter.name] for parameter in torch_compat.parameters(op) if parameter.is_out]
    return bool(outs) and len({tensor.dtype for tensor in operands}) > 1


def _are_ordinary(arguments: list[Any], tensors: list[Tensor]) -> bool:
    """Whether the constants among them mean the same in C++ as to eager, in the tensors' types."""
    integers = {one.dtype for one in tensors} - FLOATS - {torch.bool, torch.int64}
    for number in arguments:
        if type(number) is float and (math.isnan(number) or repr(number) == "-0.0"):
            return False
        if type(number) is int and integers and abs(number) >= 1 << 31:
            return False
    return True


def _is_whole(given: Arguments, results: list[Tensor]) -> bool:
    """Inductor would round a float's quotient first, which makes `1.0 // 0.1` ten, and not nine."""
    return not results[0].is_floating_point()


def _is_wide(given: Arguments, results: list[Tensor]) -> bool:
    """Inductor would round a half type's total after each term."""
    return results[0].dtype not in HALVES and results[0].dtype in NUMBERS - {torch.bool}


def _has_one_dimension(given: Arguments, results: list[Tensor]) -> bool:
    """Over several, Inductor would count positions in the order of memory."""
    return given["dim"] is not None or sum(not holds(n == 1) for n in given["self"].shape) <= 1


def _is_plain_product(given: Arguments, results: list[Tensor]) -> bool:
    return all(given.get(name, 1) == 1 for name in ("alpha", "beta")) and "out_dtype" not in given


def _is_usual_power(given: Arguments, results: list[Tensor]) -> bool:
    exponent = given["exponent"]
    return results[0].is_floating_point() or (type(exponent) is int and exponent >= 0)


def _is_usual_cast(given: Arguments, results: list[Tensor]) -> bool:
    """In C++, a float that doesn't fit an integer type becomes any value."""
    source = given.get("src", given["self"])
    return results[0].dtype in NUMBERS or not source.is_floating_point()


def _has_degrees_of_freedom(given: Arguments, results: list[Tensor]) -> bool:
    correction = 1 if given.get("correction") is None else given["correction"]
    return "correction" in given and holds(given["self"].numel() > correction * results[0].numel())


def _is_usual_norm(given: Arguments, results: list[Tensor]) -> bool:
    return given["ord"] in (1, 2, math.inf)


CONDITIONS: dict[str, Callable[[Arguments, list[Tensor]], bool]] = {
    "_foreach_norm": _is_usual_norm,
    "_to_copy": _is_usual_cast,
    "addmm": _is_plain_product,
    "arange": lambda given, _: float not in map(type, given.values()),
    "argmax": _has_one_dimension,
    "argmin": _has_one_dimension,
    "avg_pool2d": lambda given, _: not given["ceil_mode"],
    "baddbmm": _is_plain_product,
    "bmm": _is_plain_product,
    "copy": _is_usual_cast,
    "div": lambda given, results: not given.get("rounding_mode") or _is_whole(given, results),
    "embedding_dense_backward": lambda given, results: (
        _is_wide(given, results) and not given["scale_grad_by_freq"]
    ),
    "floor_divide": _is_whole,
    "fmod": _is_whole,
    "index_add": lambda given, results: (
        _is_wide(given, results) and (type(given["alpha"]) is int or not _is_whole(given, results))
    ),
    "index_put": lambda given, results: not given["accumulate"] or _is_wide(given, results),
    "linalg_vector_norm": _is_usual_norm,
    # Inductor's positions may lie outside the image, where a backward pass would write.
    "max_pool2d_with_indices": lambda _, results: results[-1].is_floating_point(),
    "mm": _is_plain_product,
    "pow": _is_usual_power,
    "remainder": _is_whole,
    "round": lambda given, _: "decimals" not in given,
    # Of several values for one place, eager keeps the last, and Inductor's threads any.
    "scatter": lambda given, _: "value" in given and "reduce" not in given,
    "scatter_add": _is_wide,
    "std": _has_degrees_of_freedom,
    "sum": lambda _, results: results[0].dtype is not torch.bool,
    "var": _has_degrees_of_freedom,
}
