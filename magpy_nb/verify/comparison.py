"""Whether a run's results are the baseline's, and if not, where they differ most."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.ir.graph import Graph
from magpy_nb.verify.clones import clones
from magpy_nb.verify.differences import Difference, worst_of
from magpy_nb.verify.observations import (
    GRADIENT,
    INPUT,
    OUTPUT,
    RANDOM_STATE,
    Name,
    Observation,
    observe,
    random_state,
)
from magpy_nb.verify.rounding import other_rounding
from magpy_nb.verify.suspects import ROUNDING_TRIALS, Suspect, tolerance


@dataclass(frozen=True, slots=True)
class Standard:
    """What counts as the same. Whatever is set here is applied with no allowance for rounding."""

    rtol: float | None = None
    atol: float | None = None
    metric: Callable[[Tensor, Tensor], bool] | None = None


class Comparison:
    """Of runs that start from a copy of these inputs, and from the present random state."""

    def __init__(
        self,
        graph: Graph,
        eager: GraphFunction,
        inputs: Sequence[Tensor],
        standard: Standard | None = None,
    ) -> None:
        self.graph = graph
        self.inputs = clones(graph, inputs)
        self.random_state = random_state(graph)
        self._eager = eager
        self._standard = standard or Standard()
        # Whether the last run that agreed did so only with the allowance for rounding.
        self.needed_allowance = False

    @functools.cached_property
    def expected(self) -> Observation:
        """Eager's run, unless a more precise one is assigned. It raises what eager raises."""
        return self._run_eager()

    def fresh_inputs(self) -> list[Tensor]:
        return clones(self.graph, self.inputs)

    def run(self, function: GraphFunction) -> Observation:
        return observe(self.graph, function, self.fresh_inputs(), self.random_state)

    def difference(self, actual: Observation, with_gradients: bool = True) -> Difference | None:
        expected = self.expected.results
        with_gradients &= self.expected.backward_error is None
        suspects = []
        with torch.no_grad(), torch_compat.autocast_disabled():
            for name in expected | actual.results:
                if name.kind == GRADIENT and not with_gradients:
                    continue
                want, got = expected.get(name), actual.results.get(name)
                if name.kind == OUTPUT and (want is None or got is None):
                    return Difference(name, math.inf, "is missing" if got is None else "is extra")
                if want is None or got is None:  # A gradient that is left out stands for zeros.
                    zeros = torch.zeros_like((expected | actual.results)[name])
                    want, got = zeros if want is None else want, zeros if got is None else got
                if want.shape != got.shape:
                    shapes = f"{list(got.shape)}, not {list(want.shape)}"
                    return Difference(name, math.inf, f"has the shape {shapes}")
                if (suspect := self._suspect(name, want, got)) is not None:
                    suspects.append(suspect)

        had_suspects = bool(suspects)
        if self._standard == Standard():
            suspects = self._beyond_rounding(suspects)
        self.needed_allowance = had_suspects and not suspects
        return worst_of([suspect.difference() for suspect in suspects])

    def _run_eager(self) -> Observation:
        inputs = clones(self.graph, self.inputs, copied=set(self.graph.mutated))
        return observe(self.graph, self._eager, inputs, self.random_state)

    def _suspect(self, name: Name, want: Tensor, got: Tensor) -> Suspect | None:
        metric = self._standard.metric
        is_untouched = name.kind == INPUT and name.number not in self.graph.mutated
        if metric is not None and name.kind != RANDOM_STATE and not is_untouched:
            is_same = metric(want.clone(), got.clone())
            return None if is_same else Suspect(name, want, got, allowed=torch.tensor(-1.0))
        if want.is_meta or (want.dtype == got.dtype and torch.equal(want, got)):
            return None
        rtol, atol = self._standard.rtol, self._standard.atol
        allowed = torch.tensor(0.0) if is_untouched else tolerance(want, got.dtype, rtol, atol)
        return Suspect(name, want, got, allowed) or None

    def _beyond_rounding(self, suspects: list[Suspect]) -> list[Suspect]:
        for trial in range(ROUNDING_TRIALS):
            if not suspects:
                break
            inputs = clones(self.graph, self.inputs, copied=set(self.graph.mutated))
            try:
                with other_rounding(trial):
                    moved = observe(self.graph, self._eager, inputs, self.random_state).results
            except Exception:  # A branch went the other way, which says nothing of the values.
                continue
            with torch.no_grad(), torch_compat.autocast_disabled():
                for suspect in suspects:
                    suspect.allow_for(moved.get(suspect.name))
                suspects = list(filter(len, suspects))
        return suspects
