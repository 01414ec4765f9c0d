"""Stands between Inductor's code and its callers, until that code has agreed with eager."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.declined import is_out_of_memory, summary
from magpy_nb.backends.fx_module import GraphFunction, uncompiled
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.verify.atomic import made_atomic
from magpy_nb.verify.differences import Difference
from magpy_nb.verify.observations import Name
from magpy_nb.verify.rehearsal import Rehearsal, RunError, is_uniform

# Zeros hide most mistakes. While a check has seen nothing else in some tensor, so many calls are
# watched for better inputs. So many checks may also end for lack of memory.
MAX_CALLS = 8


@dataclass(frozen=True, slots=True)
class Code:
    graph: Graph
    function: GraphFunction


class Gate:
    """Runs like `whole.function`, but only if `generated`, Inductor's part of it, is right.

    The two differ where results have a history. What the forward pass saves for the backward pass
    is then among the results that are compared. `on_verdict` gets None, or why the code is dropped.
    """

    def __init__(
        self,
        whole: Code,
        generated: Code,
        on_verdict: Callable[[Cause | None], None],
    ) -> None:
        self._whole, self._generated = whole, generated
        self._on_verdict = on_verdict
        self.is_atomic: bool = getattr(whole.function, "is_atomic", False)
        # What runs in its place, once there is a verdict.
        self._chosen: GraphFunction | None = None
        self._passes = self._setbacks = 0
        # What has been uniform or blank in every check so far.
        self._uniform_inputs: set[int] = set(range(len(whole.graph.inputs)))
        self._blank_results: set[Name] | None = None

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self._chosen is not None:
            return self._chosen(*inputs)
        try:
            function = self._after_check(self._check(inputs))
        except Exception as error:
            if not self._is_setback(error):
                # The caller runs the graph uncompiled, and sees who is to blame.
                raise error.take_cause() if isinstance(error, RunError) else error from None
            function = self._run_uncompiled
        return function(*inputs)

    def _check(self, inputs: Sequence[Tensor]) -> Difference | None:
        uniform = {index for index in self._uniform_inputs if is_uniform(inputs[index])}
        if uniform == self._uniform_inputs and self._blank_results == set():
            return None  # These inputs would show nothing new.
        graph, blank = self._generated.graph, self._blank_results
        # The casts are spelled out in a history's forward graph.
        is_whole = self._generated is self._whole
        with (
            contextlib.nullcontext() if is_whole else torch_compat.autocast_disabled(),
            Rehearsal(graph, self._eager, inputs) as rehearsal,
        ):
            difference = rehearsal.difference(self._generated.function)
        self._uniform_inputs, seen = uniform, rehearsal.blank_results
        self._blank_results = seen if blank is None else blank & seen
        return difference

    def _after_check(self, difference: Difference | None) -> GraphFunction:
        if difference is not None:
            self._decide(Cause(Reason.WRONG_ANSWER, self._describe(difference)))
            return self._run_uncompiled
        self._passes += 1
        if self._passes >= MAX_CALLS or not (self._uniform_inputs or self._blank_results):
            self._decide(None)
        return self._whole.function

    def _is_setback(self, error: Exception) -> bool:
        raised = error.__cause__ if isinstance(error, RunError) else error
        assert raised is not None
        if is_out_of_memory(raised) or isinstance(error, OSError):
            self._setbacks += 1
            if self._setbacks >= MAX_CALLS:
                self._decide(Cause(Reason.UNCHECKED, summary(raised)))
            return True
        if raised is error:
            self._decide(Cause(Reason.FAULT, f"checking compiled code raised {summary(error)}"))
        return False

    def _decide(self, cause: Cause | None) -> None:
        # Another thread may have had other inputs, and a failure stands.
        if cause is not None or self._chosen is None:
            self._chosen = self._whole.function if cause is None else self._run_uncompiled
            self._on_verdict(cause)

    def _describe(self, difference: Difference) -> str:
        node = difference.node(self._generated.graph)
        return str(difference) if node is None else difference.described(f"({node.op.name})")

    def _run_uncompiled(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The caller of atomic code has kept no copies of what is written."""
        if self.is_atomic:
            return made_atomic(self._whole.graph, self._uncompiled)(*inputs)
        return self._uncompiled(*inputs)

    @functools.cached_property
    def _eager(self) -> GraphFunction:
        return uncompiled(self._generated.graph)

    @functools.cached_property
    def _uncompiled(self) -> GraphFunction:
        return self._eager if self._generated is self._whole else uncompiled(self._whole.graph)
