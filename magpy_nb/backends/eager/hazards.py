"""The graphs for which one run's ATen calls might not stand for every run's."""

from __future__ import annotations

from magpy_nb import torch_compat
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.inductor.admission import STORAGE_OPS
from magpy_nb.ir import ambient, numbers
from magpy_nb.ir.graph import Graph, Node, Ref, refs_in

# A run copies what it writes to, and the check holds results twice. Past this, kernels take so long
# that there is little to gain.
MAX_COPIED_BYTES = 8 << 20

# These, or their gradients, take another path under a dispatch mode, or read values unseen by it.
_CHANGED_BY_RECORDING = frozenset(
    """
    prod cumprod det logdet slogdet cov corrcoef quantile nanquantile istft ctc_loss embedding_bag
    matrix_exp gradient histogram histogramdd tensor_split item numpy
    """.split()
)
# Their gradients do arithmetic on a number, so what reaches a kernel is no longer that number.
_DERIVING_NUMBERS = ("pow", "lerp")


def check_graph(graph: Graph) -> None:
    """At the sizes of its specs."""
    torch_compat.COMPILING.require()
    torch_compat.SCHEDULES.require()
    specs = *graph.inputs, *graph.output_specs
    if graph.gpu is not None or any(spec.device.type != "cpu" for spec in specs):
        raise DeclinedError("it is not on the CPU")
    if any(spec.requires_grad for spec in graph.output_specs):
        raise DeclinedError("autograd must see its ops")
    if graph.overlapping:
        raise DeclinedError("it writes to an input that shares memory with another")
    if graph.has_sizes_from_data:
        raise DeclinedError("a size depends on the values in a tensor")
    if ambient.has_autocast(graph.ambient):
        raise DeclinedError("it runs under autocast")
    for node in graph.nodes:
        name = node.op.name.removesuffix("_")
        is_hazard = name in _CHANGED_BY_RECORDING or node.op.name in STORAGE_OPS
        if node.op.namespace == "mode" or is_hazard:
            raise DeclinedError(f"it holds {node.op.name}")
        if node.op.namespace == "linalg" and not name.endswith("norm"):
            raise DeclinedError(f"it holds {name}")


def check_copies(size: int) -> None:
    if size > MAX_COPIED_BYTES:
        raise DeclinedError("its tensors are large")


def derives_numbers(node: Node) -> bool:
    """For one that takes a changing number, and whose result requires grad."""
    return numbers.family(node.op) in _DERIVING_NUMBERS


def may_read_values(node: Node) -> bool:
    """Torch makes a literal of a list by reading the tensors in it, which no mode sees."""
    arguments = *node.args, *node.kwargs.values()
    if node.op.name in ("__getitem__", "__setitem__") and type(node.args[1]) is tuple:
        arguments = *node.args[1], *node.args[2:]
    return any(type(one) is not Ref and any(refs_in(one)) for one in arguments)
