"""Turn the errors that eager raises for bad values into a flag.

A kernel that throws in a parallel loop aborts the process, a device assertion is as final, and
some of Inductor's decompositions check nothing. So bad indices and divisors are swapped for
harmless ones, and a flag among the outputs says whether that happened.

A check may be stricter than eager's, which costs an uncompiled run. It is never looser.

Reading a GPU's flag waits for the device. Where a false one can only mean that eager's own kernel
would assert, the device asserts on it instead.
"""

from __future__ import annotations

import enum
import operator
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from magpy_nb import torch_compat
from magpy_nb.backends import number_ops
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.inductor.passes.nodes import value_of
from magpy_nb.backends.symbols import holds
from magpy_nb.ir import branches

# Set in the `meta` of an op whose indices are known to be in range.
INDICES_CHECKED = "magpy indices checked"
# Set in the `meta` of a node that holds the outcome of the checks so far, to the latest's kind.
FLAG = "magpy flag"
INDEX_DTYPES = (torch.int32, torch.int64)
OUT_OF_RANGE = "an index is out of range"
# On a GPU, eager's kernels for these assert on the very indices that our checks refuse.
_ASSERTING = frozenset(
    """
    embedding embedding_dense_backward nll_loss_forward nll_loss_backward index gather scatter
    scatter_add
    """.split()
)
# Their integers are positions, so no rounding takes them out of range.
_CHOOSING = frozenset("argmax argmin max min topk sort multinomial".split())


class Check(enum.Enum):
    INDEX = enum.auto()
    BRANCH = enum.auto()
    OTHER = enum.auto()


def assert_one_hot_classes(graph: fx.Graph) -> None:
    """Runs before tracing: on fake tensors `one_hot` leaves out its own check."""
    for node in graph.find_nodes(op="call_function", target=torch_compat.one_hot):
        with graph.inserting_before(node):
            graph.call_function(_assert_classes, node.args, node.kwargs)


def _assert_classes(input: Tensor, num_classes: int = -1) -> None:
    torch_compat.assert_async(_within(input, 0, num_classes).all())


def fold_checks_into_flags(graph: fx.Graph) -> int:
    """Append one flag to the outputs for each device with checks. Returns how many."""
    checks, must_wait = _Checks(graph), False
    for node in nodes.aten_calls(graph):
        rule = RULES.get(nodes.family(node))
        if rule is not None:
            given, before = nodes.arguments(node), dict(checks.flags)
            # With any other check, eager might stop before it reaches the index.
            is_harmless = (
                _fails_as_in_eager(node) or given.get("assert_msg") == number_ops.OUT_OF_RANGE
            )
            rule(checks, node, given)
            must_wait |= not is_harmless and checks.flags != before
    for device in [one for one in checks.flags if one.type == "cuda" and not must_wait]:
        _assert_on_device(graph, checks.flags.pop(device))
    nodes.append_outputs(graph, list(checks.flags.values()))
    return len(checks.flags)


def _fails_as_in_eager(node: fx.Node) -> bool:
    if nodes.family(node) not in _ASSERTING or os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        return False  # With that setting, the user wants eager's error at its own line.
    tensors = [one for each in (node, *node.all_input_nodes) for one in nodes.tensors_of(each)]
    if not all(tensor.is_cuda and holds(tensor.numel() > 0) for tensor in tensors):
        return False
    given = nodes.arguments(node)
    indices = torch_compat.leaves([given.get(name) for name in ("index", "indices", "target")])
    return not _depends_on_floats([index for index in indices if index is not None])


def _depends_on_floats(indices: list[fx.Node]) -> bool:
    """Fused code rounds otherwise, so such an index might be out of range only there."""
    seen = set(indices)
    while indices:
        node = indices.pop()
        if nodes.is_aten_call(node) and nodes.family(node) in _CHOOSING and _gives_positions(node):
            continue
        if any(tensor.is_floating_point() for tensor in nodes.tensors_of(node)):
            return True
        indices += (source for source in node.all_input_nodes if source not in seen)
        seen.update(node.all_input_nodes)
    return False


def _gives_positions(node: fx.Node) -> bool:
    """`max` of integers gives values too, which may have been made from floats."""
    return any(one.is_floating_point() for one in nodes.tensors_of(node.all_input_nodes[0]))


def _assert_on_device(graph: fx.Graph, flag: fx.Node) -> None:
    for node in graph.nodes:
        if nodes.is_aten_call(node) and nodes.family(node) == "release":
            flags = [
                one
                for one in nodes.arguments(node)["flags"]
                if value_of(one).device != value_of(flag).device
            ]
            nodes.set_argument(node, "flags", flags)
    with graph.inserting_after(flag):
        nodes.call(graph, torch_compat.assert_with_message, flag, OUT_OF_RANGE)


class _Checks:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.flags: dict[torch.device, fx.Node] = {}

    def require(
        self, test: Callable[..., Tensor], tensor: fx.Node, *args: Any, kind: Check = Check.OTHER
    ) -> fx.Node:
        """Lower the flag unless the test holds for every element. Returns the test's result."""
        passes = nodes.call(self.graph, test, tensor, *args)
        flag = nodes.call(self.graph, torch.all, passes)
        # A 0-d CPU tensor may be tested against tensors on another device.
        devices = [x.device for x in map(value_of, (tensor, *args)) if isinstance(x, Tensor)]
        device = max(devices, key=lambda device: device.type != "cpu")
        if device in self.flags:
            flag = nodes.call(self.graph, operator.and_, self.flags[device], flag)
        flag.meta["val"] = value_of(tensor).new_empty((), dtype=torch.bool, device=device)
        flag.meta[FLAG] = kind
        self.flags[device] = flag
        return passes

    def made_safe(
        self, test: Callable[..., Tensor], tensor: fx.Node, *args: Any, harmless: int
    ) -> fx.Node:
        passes = self.require(test, tensor, *args, kind=Check.INDEX)
        return nodes.call(self.graph, torch.where, passes, tensor, harmless, like=tensor)

    def index(self, index: fx.Node, size: int, *, wraps: bool) -> fx.Node:
        return self.made_safe(_within, index, -size if wraps else 0, size, harmless=0)


def _within(index: Tensor, low: int, high: int) -> Tensor:
    index = index.long()  # the bounds may not fit a narrower type
    return (index >= low) & (index < high)


def _is_class(target: Tensor, classes: int, ignore_index: int) -> Tensor:
    return _within(target, 0, classes) | (target.long() == ignore_index)


def _is_probability(tensor: Tensor) -> Tensor:
    return (tensor >= 0) & (tensor <= 1)


def _can_divide(divisor: Tensor, dividend: Tensor | int, dtype: torch.dtype) -> Tensor:
    divisor = divisor.to(dtype)
    if not dtype.is_signed:
        return divisor != 0
    # The one quotient that overflows traps just as a zero divisor does.
    return (divisor != 0) & ((divisor != -1) | (dividend != torch.iinfo(dtype).min))


def _embedding(checks: _Checks, node: fx.Node, given: dict[str, Any]) -> None:
    if holds((rows := value_of(given["weight"]).shape[0]) > 0):
        nodes.set_argument(node, "indices", checks.index(given["indices"], rows, wraps=False))
        node.meta[INDICES_CHECKED] = True


def _embedding_gradient(checks: _Checks, node: fx.Node, given: dict[str, Any]) -> None:
    if holds((rows := value_of(given["num_weights"])) > 0):
        nodes.set_argument(node, "indices", checks.index(given["indices"], rows, wraps=False))
        node.meta[INDICES_CHECKED] = True


def _pooled_positions(checks: _Checks, node: fx.Node, given: dict[str, Any]) -> None:
    """Only autograd calls this op, with the positions that eager's own pooling has found."""
    node.meta[INDICES_CHECKED] = True


def _along_dim(checks: _Checks, node: fx.Node, given: dict[str, Any], wraps: bool = False) -> None:
    if holds((size := (value_of(given["self"]).shape or (1,))[given["dim"]]) > 0):
        nodes.set_argument(node, "index", checks.index(given["index"], size, wraps=wraps))
        node.meta[INDICES_CHECKED] = True


def _subscript(checks: _Checks, node: fx.Node, given: dict[str, Any]) -> None:
    indices, shape = given["indices"], value_of(given["self"]).shape
    dtypes = [value_of(index).dtype for index in indices if index is not None]
    # Only a dimension that isn't empty has a harmless index.
    sizes = [size for index, size in zip(indices, shape, strict=False) if index is not None]
    if all(holds(size > 0) for size in sizes) and all(dtype in INDEX_DTYPES for dtype in dtypes):
        safe = [
            None if index is None else checks.index(index, size, wraps=True)
            for index, size in zip(indices, shape, strict=False)
        ]
        nodes.set_argument(node, "indices", safe)
        node.meta[INDICES_CHECKED] = True
    elif (
        dtypes == [torch.bool]
        and "values" in given
        and holds(value_of(given["values"]).numel() == 1)
    ):
        node.meta[INDICES_CHECKED] = True  # `x[mask] = scalar` can't fail


def _class_targets(checks: _Checks, node: fx.Node, given: dict[str, Any]) -> None:
    if holds((classes := value_of(given["self"]).shape[:2][-1]) > 0):
        limits = classes, given["ignore_index"]
        safe = checks.made_safe(_is_class, given["target"], *limits, harmless=0)
        nodes.set_argument(node, "target", safe)
        node.meta[INDICES_CHECKED] = True


def _division(checks: _Checks, node: fx.Node, given: dict[str, Any]) -> None:
    dividend, divisor = given["self"], given["other"]
    is_true_division = nodes.family(node) == "div" and given.get("rounding_mode") is None
    if is_true_division or not isinstance(divisor, fx.Node):
        return
    samples = {torch.SymInt: 1, torch.SymFloat: 1.0}
    dtype = torch.result_type(
        *(samples.get(type(x), x) for x in map(value_of, (dividend, divisor)))
    )
    if dtype.is_floating_point or dtype.is_complex:
        return
    if isinstance(size := value_of(divisor), torch.SymInt):
        if not 0 < size <= torch.iinfo(value_of(node).dtype).max:
            raise DeclinedError("it divides integers by a size that is negative or too large")
    else:
        passes = checks.require(_can_divide, divisor, dividend, dtype)
        safe = nodes.call(checks.graph, _divisor_or_one, passes, divisor, dtype, like=node)
        nodes.set_argument(node, "other", safe)


def _divisor_or_one(passes: Tensor, divisor: Tensor, dtype: torch.dtype) -> Tensor:
    # Cast now: once broadcast, a 0-d divisor would no longer yield to the dividend's type.
    return torch.where(passes, divisor.to(dtype), 1)


def _probabilities(checks: _Checks, node: fx.Node, given: dict[str, Any]) -> None:
    checks.require(_is_probability, given["self"])
    checks.require(_is_probability, given["target"])


def _assertion(checks: _Checks, node: fx.Node, given: dict[str, Any]) -> None:
    kind = Check.BRANCH if given.get("assert_msg") == branches.MESSAGE else Check.OTHER
    checks.require(operator.ne, given["self"], 0, kind=kind)
    checks.graph.erase_node(node)


def _linalg_status(checks: _Checks, node: fx.Node, given: dict[str, Any]) -> None:
    checks.require(operator.eq, given["info"], 0)
    checks.graph.erase_node(node)


def _all_true(checks: _Checks, node: fx.Node, given: dict[str, Any]) -> None:
    """`torch.distributions` validates with this op, which Inductor would leave to torch."""
    node.target = torch.ops.aten.all.default


def _release(checks: _Checks, node: fx.Node, given: dict[str, Any]) -> None:
    nodes.set_argument(node, "flags", list(checks.flags.values()))


RULES: dict[str, Callable[[_Checks, fx.Node, dict[str, Any]], None]] = {
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_gradient,
    "max_pool2d_with_indices_backward": _pooled_positions,
    "gather": _along_dim,
    "index_add": _along_dim,
    "index_copy": _along_dim,
    "index_fill": partial(_along_dim, wraps=True),
    "index_select": _along_dim,
    "scatter": _along_dim,
    "scatter_add": _along_dim,
    "scatter_reduce": _along_dim,
    "index": _subscript,
    "index_put": _subscript,
    "nll_loss_forward": _class_targets,
    "nll_loss2d_forward": _class_targets,
    "nll_loss_backward": _class_targets,
    "nll_loss2d_backward": _class_targets,
    "div": _division,
    "floor_divide": _division,
    "fmod": _division,
    "remainder": _division,
    "binary_cross_entropy": _probabilities,
    "_assert_async": _assertion,
    "_linalg_check_errors": _linalg_status,
    "_is_all_true": _all_true,
    "release": _release,
}
