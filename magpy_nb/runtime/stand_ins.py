"""Our kernels for the linear layers and the dropout of a graph that runs as it was written."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from magpy_nb import _C
from magpy_nb.backends import bernoulli
from magpy_nb.backends.eager.products import (
    WORK_PER_THREAD,
    ZERO_ADDRESS,
    current_settings,
    find_product,
)
from magpy_nb.backends.outputs import are_identical
from magpy_nb.ir import torch_settings
from magpy_nb.ir.graph import Graph, Op
from magpy_nb.ir.schedule import View
from magpy_nb.policy.account import SessionAccount
from magpy_nb.policy.demand import RUNS_TO_PAY

LINEAR = Op("nn", "linear")
MAX_REMEMBERED = 4096


class StandIns:
    """All graphs share it, since layers and sizes recur. A trial waits until it would have paid."""

    def __init__(self, account: SessionAccount) -> None:
        self._account = account
        self._runs: Counter[Hashable] = Counter()
        self._products: dict[Hashable, _C.Product | None] = {}

    def for_graph(self, graph: Graph) -> dict[Op, Callable[..., Any]]:
        has_modes = any(node.op.namespace == "mode" for node in graph.nodes)
        if graph.gpu or has_modes or torch_settings.has_autocast(graph.settings):
            return {}
        found: dict[Op, Callable[..., Any]] = {}
        if any(node.op == LINEAR and not node.grad_enabled for node in graph.nodes):
            found[LINEAR] = self._linear
        if any(node.op == bernoulli.DROPOUT and node.args[2:] == (True,) for node in graph.nodes):
            found[bernoulli.DROPOUT] = bernoulli.dropout
        return found

    @functools.cached_property
    def _eager(self) -> Callable[..., Any]:
        return LINEAR.resolve()

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if input.numel() * weight.size(0) < WORK_PER_THREAD or not _are_plain(input, weight, bias):
            return self._eager(input, weight, bias)
        key = input.numel(), weight.shape, bias is None, current_settings()
        if (product := self._products.get(key)) is not None:
            return _apply(product, input, weight, bias)
        result = self._eager(input, weight, bias)
        if key not in self._products and self._is_due(key):
            start, product = perf_counter(), _find(input, weight, bias)
            if product and not are_identical(_apply(product, input, weight, bias), result):
                product = None
            self._products[key] = product
            self._account.charge_since(start, perf_counter())
        return result

    def _is_due(self, key: Hashable) -> bool:
        if len(self._runs) >= MAX_REMEMBERED:
            self._runs.clear()
            self._products.clear()
        self._runs[key] += 1
        return self._runs[key] >= RUNS_TO_PAY and self._account.is_solvent(perf_counter())


def _are_plain(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Dense float32 of sizes that fit, with no need of autograd."""
    has_autograd = torch.is_grad_enabled()
    for one in (input, weight) if bias is None else (input, weight, bias):
        if (has_autograd and one.requires_grad) or one.layout is not torch.strided or one.is_neg():
            return False
        if not (one.dtype is torch.float32 and one.is_cpu and one.is_contiguous()):
            return False
    fits_bias = bias is None or bias.shape == weight.shape[:1]
    return input.dim() > 1 and weight.shape[1:] == input.shape[-1:] and fits_bias


def _find(input: Tensor, weight: Tensor, bias: Tensor | None) -> _C.Product | None:
    def view(shape: tuple[int, ...], *stride: int) -> View:
        return View(0, 0, shape, stride, torch.float32)

    columns, depth = weight.shape
    rows = input.numel() // depth
    operands = view((rows, depth), depth, 1), view((depth, columns), 1, depth)
    biases = () if bias is None else (view((columns,), 1),)
    return find_product(view((rows, columns), columns, 1), (*biases, *operands))


def _apply(product: _C.Product, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = input.new_empty((*input.shape[:-1], weight.size(0)))
    start = ZERO_ADDRESS if bias is None else bias.data_ptr()
    product(result.data_ptr(), start, input.data_ptr(), weight.data_ptr())
    return result
