"""The graphs for which one run's ATen calls might not stand for every run's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.ir import numbers, recomputation, torch_settings
from magpy_nb.ir.graph import RECURRENT_OPS, STORAGE_OPS, Graph, Node, Ref, refs_in

# A run copies what it writes to, and the check holds results twice. Past this, kernels take so long
# that there is little to gain.
MAX_COPIED_BYTES = 8 << 20

# Under a dispatch mode, torch avoids formulas that branch on values, and takes others. Those may
# round otherwise, or turn an infinity into a NaN. Some ops read values unseen by any mode.
_CHANGED_BY_RECORDING = frozenset(
    """
    det logdet slogdet cov corrcoef quantile nanquantile istft ctc_loss embedding_bag ormqr
    matrix_exp gradient histogram histogramdd tensor_split item numpy
    _pack_padded_sequence _pad_packed_sequence
    """.split()
)
# The same holds for the gradients of these overloads, by the argument at this position.
_CHANGED_GRADIENTS = {
    **dict.fromkeys("max min median nanmedian prod prod.dim_int cumprod cumprod_".split(), 0),
    **dict.fromkeys(("masked_fill.Tensor", "masked_fill_.Tensor"), 2),
    "_foreach_max": 0,
}
# The linear algebra that has one formula, and one for its gradient, whatever the values and modes.
_STEADY_LINALG = frozenset(
    """
    linalg_cholesky linalg_cholesky_ex linalg_solve_triangular linalg_inv linalg_inv_ex linalg_cross
    linalg_vector_norm _linalg_check_errors
    """.split()
)
# Their gradients do arithmetic on a number, so what reaches a kernel is no longer that number.
_DERIVING_NUMBERS = ("pow", "lerp")


def check_graph(graph: Graph) -> None:
    """Of a schedule of eager's kernels."""
    check_any_schedule(graph)
    is_on_cpu = graph.gpu is None
    # A block that began before the graph keeps casts of its parameters, which no schedule sees.
    has_casts = is_on_cpu or any(spec.requires_grad for spec in graph.inputs)
    if has_casts and torch_settings.has_autocast(graph.settings):
        raise DeclinedError("it runs under autocast")
    for node in graph.all_nodes:
        name = node.op.name.removesuffix("_")
        is_hazard = name in _CHANGED_BY_RECORDING or node.op.name in STORAGE_OPS
        if (is_on_cpu and node.op.namespace == "mode") or is_hazard:
            raise DeclinedError(f"it holds {node.op.name}")
        # Over padded sequences, `has_biases` comes fourth.
        if name in RECURRENT_OPS and bool not in map(type, node.args[3:4]):
            raise DeclinedError("it holds a recurrent layer over packed sequences")
        if node.op.namespace == "linalg" and not (name.endswith("norm") or name in _STEADY_LINALG):
            raise DeclinedError(f"it holds {name}")
        if name == "cross_entropy_loss" and len(node.args) > 5 and node.args[2] and node.args[5]:
            raise DeclinedError("it holds a cross entropy with both weights and smoothing")


def check_any_schedule(graph: Graph) -> None:
    torch_compat.COMPILING.require()
    torch_compat.SCHEDULES.require()
    if graph.gpu is not None:
        torch_compat.CUDA_GRAPHS.require()
    specs = *graph.inputs, *graph.output_specs
    devices = {(graph.gpu or torch.device("cpu")).type, *(spec.device.type for spec in specs)}
    if not devices <= {"cpu", "cuda"}:
        raise DeclinedError("it is on neither the CPU nor a CUDA device")
    if any(spec.requires_grad for spec in graph.output_specs):
        raise DeclinedError("autograd must see its ops")
    if graph.overlapping:
        raise DeclinedError("it writes to an input that shares memory with another")
    for spec in (graph.inputs[index] for index in graph.mutated):
        if spec.extent > math.prod(spec.shape) * spec.dtype.itemsize:
            raise DeclinedError("it writes to a tensor with gaps, which a backup would copy too")
    if graph.has_sizes_from_data and graph.gpu is not None:
        raise DeclinedError("a size depends on the values in a tensor")
    check_recurrent_dropout(graph)


def check_recurrent_dropout(graph: Graph) -> None:
    """cuDNN draws its masks from a state of its own, which no trial run could put back."""
    for node in graph.all_nodes:
        if graph.gpu and node.op.name in RECURRENT_OPS:
            at = next(at for at, one in enumerate(node.args) if type(one) is bool)  # has_biases
            layers, dropout, is_training = node.args[at + 1 : at + 4]
            if layers > 1 and dropout and is_training:
                raise DeclinedError("it holds a recurrent layer with dropout")


def check_node(node: Node, operands: Sequence[Any]) -> None:
    is_half = any(
        getattr(one, "dtype", None) in (torch.float16, torch.bfloat16) for one in operands
    )
    if is_half and "attention" in node.op.name:  # No guard reads the setting of its precision.
        raise DeclinedError("it holds attention in half precision")


def check_call(op: Any, args: Sequence[Any], is_differentiated: bool) -> None:
    name = op.__name__.removesuffix(".default")
    is_known = op.namespace == "aten" or op.name() == recomputation.SWAP
    if not is_known or ("linalg" in name and torch_compat.op_family(op) not in _STEADY_LINALG):
        raise DeclinedError(f"it holds {op.name()}")
    if is_differentiated and name in _CHANGED_GRADIENTS:
        tensors = torch_compat.leaves(args[_CHANGED_GRADIENTS[name]])
        if any(getattr(tensor, "requires_grad", False) for tensor in tensors):
            raise DeclinedError(f"it holds the gradient of {torch_compat.op_family(op)}")


def is_attention(op: Any) -> bool:
    return op is not None and "attention" in op.name()


def check_copies(size: int) -> None:
    if size > MAX_COPIED_BYTES:
        raise DeclinedError("its tensors are large")


def hides_numbers(node: Node, given: Iterable[float]) -> bool:
    """Whether a backward pass through it would use its changing numbers unseen.

    An integer there can't be told from a count of values.
    """
    return numbers.family(node.op) in _DERIVING_NUMBERS or any(type(one) is int for one in given)


def may_read_values(node: Node) -> bool:
    """Torch makes a literal of a list by reading the tensors in it, which no mode sees."""
    arguments = *node.args, *node.kwargs.values()
    if node.op.name in ("__getitem__", "__setitem__") and type(node.args[1]) is tuple:
        arguments = *node.args[1], *node.args[2:]
    return any(type(one) is not Ref and any(refs_in(one)) for one in arguments)
