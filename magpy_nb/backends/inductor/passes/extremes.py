"""Where eager's CPU kernel gives extreme values a result that no formula would."""

from __future__ import annotations

import math
import operator

import torch
from torch import Tensor, fx

from magpy_nb import torch_compat
from magpy_nb.backends.inductor.passes import nodes
from magpy_nb.backends.symbols import example_of, is_contiguous

aten = torch.ops.aten
NORMS = ("native_layer_norm", "native_group_norm", "native_batch_norm", "_native_batch_norm_legit")


def leave_overflowing_norms_to_eager(graph: fx.Graph) -> None:
    """Whether eager then gives zeros or NaN depends on its order of adding, so it has to run."""
    for node in list(filter(nodes.is_aten_call, graph.nodes)):
        if nodes.family(node) not in NORMS or not nodes.arguments(node).get("training", True):
            continue
        readers = (user for part in node.users if part.args[1:] == (1,) for user in part.users)
        shows_mean = any("backward" not in str(reader.target) for reader in readers)
        if (result := nodes.value_of(node)[0]).is_cpu:
            with graph.inserting_before(node.next):
                moments = [nodes.call(graph, operator.getitem, node, at) for at in (1, 2)]
                fits = nodes.call(graph, _has_small_squares, *moments, result.dtype, shows_mean)
                fits.meta["val"] = result.new_empty((), dtype=torch.bool)
                nodes.call(graph, torch_compat.assert_with_message, fits, "a norm overflows")


def _has_small_squares(
    mean: Tensor, inverse_deviation: Tensor, dtype: torch.dtype, shows_mean: bool
) -> Tensor:
    """A NaN passes, since it gives NaN in any order. The limit leaves room for adding squares."""
    limit = torch.finfo(torch.promote_types(dtype, torch.float32)).max ** 0.375
    is_large = mean.double().abs() > limit
    if not shows_mean:  # That of an infinity is itself or NaN, by where the infinity stands.
        is_large = is_large & ~inverse_deviation.isnan()
    return torch.logical_not(torch.any(is_large | (inverse_deviation.double() < 1 / limit)))


def scale_batch_norms_as_eager(graph: fx.Graph) -> None:
    """On dense tensors, eager folds the mean into the bias. That decides between inf and NaN."""
    for node in graph.find_nodes(op="call_function", target=aten.native_batch_norm.default):
        given, fake = nodes.arguments(node), nodes.value_of(node.args[0])
        if not fake.is_cpu or fake.dtype.itemsize < 4 or not _is_dense(fake):
            continue
        for result in [part for part in node.users if part.args[1] == 0]:
            with graph.inserting_before(result):
                if given["training"]:
                    mean, scale = (nodes.call(graph, operator.getitem, node, at) for at in (1, 2))
                else:
                    mean, variance = given["running_mean"], given["running_var"]
                    scale = nodes.call(graph, _inverse_deviation, variance, given["eps"])
                operands = given["input"], mean, scale, given["weight"], given["bias"]
                nodes.replace(result, nodes.call(graph, _scaled, *operands, like=result))


def _is_dense(fake: Tensor) -> bool:
    return is_contiguous(fake) or (fake.dim() > 3 and is_contiguous(fake.movedim(1, -1)))


def _inverse_deviation(variance: Tensor, eps: float) -> Tensor:
    return (variance + eps).rsqrt()


def _scaled(
    values: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    scale = scale if weight is None else scale * weight.flatten()
    shift = (0 if bias is None else bias.flatten()) - mean * scale
    shape = -1, *[1] * (values.dim() - 2)
    return values * scale.view(shape) + shift.view(shape)


def follow_gelu_at_infinity(graph: fx.Graph) -> None:
    """Where eager calls oneDNN, that may give NaN. It depends on the type, layout and processor."""
    for node in nodes.aten_calls(graph):
        if node.target is aten.gelu.default and _gives_nan_at_infinity(node):
            with graph.inserting_before(node):
                node.update_arg(
                    0, nodes.call(graph, _infinity_as_nan, node.args[0], like=node.args[0])
                )


def _gives_nan_at_infinity(gelu: fx.Node) -> bool:
    fake = nodes.value_of(gelu.args[0])
    if not fake.is_cpu:
        return False
    count = min(example_of(fake.numel(), 2), 2)
    probe = torch.full((2 * count,), math.inf, dtype=fake.dtype, device="cpu")
    probe = probe[:count] if is_contiguous(fake) else probe[::2]
    return bool(aten.gelu.default(probe, **gelu.kwargs).isnan().any())


def _infinity_as_nan(values: Tensor) -> Tensor:
    return torch.where(values == math.inf, math.nan, values)
