"""Finds seeded inputs that a graph takes: no bad index, no wrong branch and no needless NaN.

No op's rules are known here. Eager is the judge: where it fails, the inputs nearest to the failure
get another recipe, and a change is kept if the run then gets further. That happens on the CPU,
where a bad index only raises.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from magpy_nb.backends.declined import summary
from magpy_nb.backends.fx_module import uncompiled
from magpy_nb.ir.branches import WrongBranchError
from magpy_nb.ir.graph import RESUME, Graph
from magpy_nb.ir.sizes import WrongSizeError
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.tools.validate import recipes
from magpy_nb.tools.validate.faults import Fault, Watcher
from magpy_nb.tools.validate.recipes import Recipe
from magpy_nb.tools.validate.referee import as_captured
from magpy_nb.tools.validate.variants import CPU, on_device
from magpy_nb.verify.comparison import Comparison
from magpy_nb.verify.observations import INPUT, Observation
from magpy_nb.verify.rounding import is_inexact

MAX_ATTEMPTS = 300
# A branch may go the right way by luck, which leaves the values as varied as they can be.
REDRAWS = 4
SINGLE_SUSPECTS = 4


class NoInputsError(Exception):
    pass


@dataclass(frozen=True)
class _Attempt:
    recipes: Mapping[int, Recipe]
    watcher: Watcher
    error: Exception | None
    is_clean: bool

    @property
    def progress(self) -> tuple[bool, float, int]:
        reached = self.watcher.operations if self.error else float("inf")
        return self.is_clean, reached, -len(self.watcher.faults)


def made_by(graph: Graph, run: Observation) -> list[Tensor]:
    """The results that hold floats, without the inputs that the graph only reads."""
    return [
        tensor
        for name, tensor in run.results.items()
        if (name.kind != INPUT or name.number in graph.mutated)
        and is_inexact(tensor)
        and tensor.numel()
    ]


class InputSearch:
    """For one graph. Each search starts from the recipes that the last one found."""

    def __init__(self, graph: Graph, deadline: float) -> None:
        self._graph = on_device(graph, CPU)
        self._eager = uncompiled(self._graph)
        self._deadline = deadline
        self._recipes = {
            index: recipes.usual_recipe(spec, index in graph.numbers)
            for index, spec in enumerate(graph.inputs)
        }
        self._states = {node.args[0].index for node in graph.nodes if node.op == RESUME}
        self._specs: Sequence[TensorSpec] = ()
        self._given: Mapping[int, Tensor] = {}
        self._seed = self._attempts = 0

    def find(
        self, specs: Sequence[TensorSpec], seed: int, given: Mapping[int, Tensor]
    ) -> list[Tensor]:
        """`given` has the values of some inputs. Raises `NoInputsError`."""
        self._specs, self._seed, self._given, self._attempts = specs, seed, given, 0
        if len(given) == len(specs):
            return self._tensors(self._recipes, on_cpu=False)
        with as_captured(self._graph):
            best = self._attempt(self._recipes)
            # No values mend sizes that don't suit the graph, unless sizes come from values.
            is_futile = (
                isinstance(best.error, WrongSizeError) and not self._graph.has_sizes_from_data
            )
            while not (best.is_clean or is_futile) and (better := self._improved(best)):
                best = better
            if best.error is not None:
                is_branch = isinstance(best.error, WrongBranchError)
                why = "a branch goes the other way" if is_branch else summary(best.error)
                raise NoInputsError(f"no inputs were found that it takes ({why})")
            self._recipes = dict(self._with_full_ranges(best).recipes)
        return self._tensors(self._recipes, on_cpu=False)

    def _tensors(self, chosen: Mapping[int, Recipe], on_cpu: bool) -> list[Tensor]:
        tensors = []
        for index, spec in enumerate(self._specs):
            values = self._given.get(index)
            recipe = Recipe("generator's state") if index in self._states else chosen[index]
            if values is None:
                values = recipes.values_for(spec, recipe, (self._seed, index))
            tensors.append(recipes.laid_out(spec, values, CPU if on_cpu else spec.device))
        return tensors

    def _attempt(self, chosen: Mapping[int, Recipe]) -> _Attempt:
        self._attempts += 1
        graph, watcher = self._graph, Watcher(self._eager)
        inputs = self._tensors(chosen, on_cpu=True)
        try:
            run = Comparison(graph, watcher, inputs).expected
            if watcher.faults:  # The graph may deal with them itself, as `where` does.
                run = Comparison(graph, self._eager, inputs).expected
        except Exception as error:
            return _Attempt(chosen, watcher, error.with_traceback(None), is_clean=False)
        floats = made_by(graph, run)
        is_clean = not any(one.isnan().any() or one.isinf().all() for one in floats)
        # An index or a flag that comes from a NaN shows no sign of it.
        is_hidden = not floats and any(fault.is_nan for fault in watcher.faults)
        return _Attempt(chosen, watcher, None, is_clean and not is_hidden)

    def _improved(self, attempt: _Attempt) -> _Attempt | None:
        tried = [attempt.recipes]
        for changes in self._changes(attempt):
            if self._attempts >= MAX_ATTEMPTS or time.monotonic() > self._deadline:
                break
            if (chosen := {**attempt.recipes, **changes}) not in tried:
                tried.append(chosen)
                if (new := self._attempt(chosen)).progress > attempt.progress:
                    return new
        return None

    def _changes(self, attempt: _Attempt) -> Iterator[dict[int, Recipe]]:
        groups = [
            [index for index in group if index not in self._given]
            for group in self._suspects(attempt)
        ]
        if isinstance(attempt.error, WrongBranchError):
            for draw in range(self._attempts, self._attempts + REDRAWS):
                yield {index: attempt.recipes[index]._replace(draw=draw) for index in groups[-1]}
        # An op that raises has most likely met a bad index.
        kinds = ["integer", "bool", "float"] if attempt.error else ["float", "bool", "integer"]
        names = {kind: list(recipes.KINDS[kind])[1:] for kind in kinds}
        for rank in range(max(map(len, names.values()))):
            for kind in (kind for kind in kinds if rank < len(names[kind])):
                for group in groups:
                    alike = (at for at in group if recipes.kind_of(self._specs[at]) == kind)
                    yield dict.fromkeys(alike, Recipe(names[kind][rank]))

    def _suspects(self, attempt: _Attempt) -> list[list[int]]:
        """Groups of inputs, from the likeliest to all."""
        watcher = attempt.watcher
        faults = [*([watcher.last_call] if attempt.error else []), *watcher.faults]
        tiers = [fault.suspects() for fault in faults]
        nearest = [index for tier in (tiers[0] if tiers else []) for index in tier]
        return [
            [
                index
                for one in zip(faults, tiers, strict=True)
                for index in self._state_behind(*one)
            ],
            *([index] for index in nearest[:SINGLE_SUSPECTS]),
            [index for one in tiers for tier in one[:1] for index in tier],
            list(self._graph.numbers),
            [at for at, spec in enumerate(self._specs) if not spec.requires_grad],
            list(range(len(self._specs))),
        ]

    def _state_behind(self, fault: Fault, tiers: list[list[int]]) -> list[int]:
        """The nearest input of its own shape that is no weight, as an optimiser's state is."""
        specs = self._specs
        found = (at for tier in tiers for at in tier if not specs[at].requires_grad)
        return [at for at in found if specs[at].shape == fault.shape][:1]

    def _with_full_ranges(self, best: _Attempt) -> _Attempt:
        """Indices that merely work may never leave the first rows."""
        for index, use in best.watcher.index_uses.items():
            if index in self._given or best.recipes[index].name not in (
                "signed",
                "bits",
                "positive",
            ):
                continue
            name = "distinct indices" if use.is_write else "indices"
            for bound in sorted(use.sizes, reverse=True):
                wider = self._attempt({**best.recipes, index: Recipe(name, bound)})
                if wider.error is None and wider.is_clean >= best.is_clean:
                    best = wider
                    break
        return best
