"""`--verify`: each run of compiled code is held against an uncompiled run on clones."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from magpy_nb import _C, torch_compat
from magpy_nb.backends.declined import summary
from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.backends.outputs import overwrite
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.report.labels import source_label
from magpy_nb.runtime.graphs import SharedGraph
from magpy_nb.verify.comparison import Comparison
from magpy_nb.verify.differences import Difference
from magpy_nb.verify.observations import GRADIENT, left_behind, set_random_state


def verified_call(*arguments: Any) -> Any:
    """No capture looks into this, so the call can't become part of a region that isn't checked."""
    return _C.call_hooked(*arguments)


class Verified:
    """Stands in for a graph's compiled function. What it returns is what it has checked."""

    def __init__(self, shared: SharedGraph, compiled: GraphFunction) -> None:
        self._shared = shared
        self._compiled = compiled
        self.has_variants = getattr(compiled, "has_variants", False)

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        shared = self._shared
        with self._own_work():
            comparison = Comparison(shared.graph, shared.as_written, inputs)
        # If eager raises, so does this, before the compiled code has run.
        if any(name.kind == GRADIENT for name in comparison.expected.results):
            # A backward pass through the user's own tensors would call their hooks.
            rehearsal = comparison.run(self._compiled)
            if self._was_dropped():
                return shared.as_written(*inputs)
            if rehearsal.backward_error is not None:
                self._fail(f"its backward pass raised {summary(rehearsal.backward_error)}")
                return shared.as_written(*inputs)
            with self._own_work():
                difference = comparison.difference(rehearsal)
            if difference is not None:
                self._fail(self._describe(difference))
                return shared.as_written(*inputs)

        versions = [None if one.is_inference() else torch_compat.version(one) for one in inputs]
        outputs = self._compiled(*inputs)
        if self._was_dropped():
            return outputs
        with self._own_work():
            actual = left_behind(shared.graph, inputs, outputs)
            difference = comparison.difference(actual, with_gradients=False)
        if difference is None:
            shared.log.verified += 1
            return outputs
        _take_back(inputs, versions, comparison)
        self._fail(self._describe(difference))
        return shared.as_written(*inputs)

    def _describe(self, difference: Difference) -> str:
        node = difference.node(self._shared.graph)
        if node is None or node.origin is None:
            return str(difference)
        place = f"{source_label(node.origin.filename)}, line {node.origin.line}"
        return difference.described(f"({node.op.name} in {place})")

    def _fail(self, detail: str) -> None:
        cause = Cause(Reason.WRONG_ANSWER, detail, self._shared.log.origin)
        self._shared.drop(cause)
        self._warn(cause)

    def _was_dropped(self) -> bool:
        """By the check of its first runs, which then gives eager's results."""
        cause = self._shared.log.cause
        if cause is not None and cause.reason is Reason.WRONG_ANSWER:
            self._warn(cause)
        return cause is not None

    def _warn(self, cause: Cause) -> None:
        origin = self._shared.log.origin
        # A script has no line under a cell, and a quiet cell shows none.
        message = f"magpy_nb: a graph now runs uncompiled, since {cause.message}"
        with contextlib.suppress(RuntimeWarning):  # As an error, it would pass for the graph's.
            warnings.warn_explicit(message, RuntimeWarning, origin.filename, origin.line)

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        """Code that can't be checked isn't used. The replay fails, and is tried uncompiled."""
        try:
            yield
        except Exception as error:
            self._shared.drop(Cause(Reason.FAULT, f"verifying raised {summary(error)}"))
            raise


def _take_back(
    inputs: Sequence[Tensor], versions: Sequence[int | None], comparison: Comparison
) -> None:
    set_random_state(comparison.random_state)
    with torch.no_grad(), torch_compat.below_autograd():
        for tensor, version, before in zip(inputs, versions, comparison.inputs, strict=True):
            # Memory that is read-only, such as a mapped file's, must see no write.
            if not torch.equal(_bytes(tensor), _bytes(before)):
                overwrite(tensor, before)
            if version is not None:
                torch_compat.set_versions([tensor], [version])


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.new_empty(tensor.shape).copy_(tensor).flatten()
    return flat.view(torch.uint8)
