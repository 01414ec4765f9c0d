"""Compiles graphs with the chosen backend, and compares them with the chosen baseline."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from magpy_nb.backends import settings
from magpy_nb.backends.choice import resolve_backend
from magpy_nb.backends.declined import summary
from magpy_nb.backends.fx_module import uncompiled
from magpy_nb.builds.compiler import Build, Compiler
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.tools.command import BadInput
from magpy_nb.tools.validate.messages import Request
from magpy_nb.tools.validate.variants import run_in_float64
from magpy_nb.verify.comparison import Comparison, Standard
from magpy_nb.verify.differences import Difference


class NotCompiledError(Exception):
    def __init__(self, cause: Cause, part: str = "") -> None:
        super().__init__(f"{part}{cause.message}")
        # Otherwise the backend has turned the graph down, as it may.
        is_error = re.match(r"\w+: |it returned ", cause.detail) is not None
        self.is_failure = is_error or cause.reason in (Reason.FAULT, Reason.WORKER_DIED)


class _ListingCompiler(Compiler):
    """Compiled code asks for its backward graphs itself, and says nothing if it gets no code."""

    checks_code = False

    def __init__(self) -> None:
        super().__init__()
        # Since the last graph that was ours to ask for.
        self.later_builds: list[Build] = []

    def request(self, *arguments: Any, **keywords: Any) -> Build:
        self.later_builds.append(build := super().request(*arguments, **keywords))
        return build


@contextlib.contextmanager
def as_captured(graph: Graph) -> Iterator[None]:
    is_inference = bool(dict(graph.settings).get("inference mode"))
    with settings.applied(graph.settings), torch.inference_mode(is_inference):
        yield


class Referee:
    """Raises `BadInput` if the backend or the metric isn't there. Use it `as_captured`."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.compiler = _ListingCompiler()
        backend, metric = request.backend, request.metric
        try:
            self.backend = resolve_backend(
                backend if isinstance(backend, str) else backend.load_function()
            )
        except ValueError as error:
            raise BadInput("--backend", f"{error}, or give module:function") from None
        self._standard = Standard(
            request.rtol, request.atol, _checked(metric.load_function()) if metric else None
        )

    def compile(self, graph: Graph, inputs: Sequence[Tensor]) -> Build:
        """Raises `NotCompiledError`."""
        with torch.set_grad_enabled(graph.grad_enabled):
            build = self.compiler.request(graph, self.backend, inputs, lambda _: None)
        self.compiler.later_builds.clear()
        self.compiler.wait(build)
        if build.cause is not None:
            raise NotCompiledError(build.cause)
        return build

    def baseline(self, graph: Graph, inputs: Sequence[Tensor], seed: int) -> tuple[Comparison, str]:
        """With the name of the baseline that could be had. Raises what eager raises."""
        torch.manual_seed(seed)
        comparison = Comparison(graph, uncompiled(graph), inputs, self._standard)
        _ = comparison.expected
        precise = run_in_float64(comparison) if self.request.baseline == "float64" else None
        if precise is None:
            return comparison, "eager"
        comparison.expected = precise
        return comparison, "float64"

    def difference(self, comparison: Comparison, build: Build) -> Difference | None:
        """Raises what the compiled code raises, in either direction."""
        assert build.function is not None
        actual = comparison.run(build.function)
        if actual.backward_error is not None and comparison.expected.backward_error is None:
            raise actual.backward_error
        return comparison.difference(actual)

    def why_backward_is_uncompiled(self) -> str:
        """Of the last graph, once it has run. Raises `NotCompiledError` if that is a failure."""
        causes = filter(None, (build.cause for build in self.compiler.later_builds))
        errors = [NotCompiledError(cause, "a backward graph has no code: ") for cause in causes]
        for error in errors:
            if error.is_failure:
                raise error
        return str(errors[0]) if errors else ""

    def compile_and_compare(
        self, graph: Graph, inputs: Sequence[Tensor], seed: int
    ) -> Difference | None:
        comparison, _ = self.baseline(graph, inputs, seed)
        build = self.compile(graph, comparison.fresh_inputs())
        return self.difference(comparison, build)


class MetricError(Exception):
    pass


def _checked(metric: Callable[[Tensor, Tensor], object]) -> Callable[[Tensor, Tensor], bool]:
    def agree(expected: Tensor, actual: Tensor) -> bool:
        try:
            answer = metric(expected, actual)
            verdict = torch.as_tensor(answer) if hasattr(answer, "dtype") else answer
        except Exception as error:
            raise MetricError(f"the metric raised {summary(error)}") from error
        if isinstance(verdict, Tensor) and verdict.dtype is torch.bool:
            return bool(verdict.all())
        if not isinstance(verdict, bool):  # A distance of 0 would count as a refusal.
            raise MetricError(f"the metric returned {type(answer).__name__}, not a bool")
        return verdict

    return agree
