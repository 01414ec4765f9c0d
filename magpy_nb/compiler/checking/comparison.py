"""Whether a run's results are the baseline's, and if not, where they differ most."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from magpy_nb import torch_compat
from magpy_nb.compiler.checking.clones import clones
from magpy_nb.compiler.checking.observations import (
    GRADIENT,
    INPUT,
    OUTPUT,
    RANDOM_STATE,
    Name,
    Observation,
    observe,
    random_state,
)
from magpy_nb.compiler.checking.rounding import other_rounding
from magpy_nb.compiler.fx_module import GraphFunction
from magpy_nb.trace import numbers
from magpy_nb.trace.graph import PART, Graph, Node, Ref

# Relative to a value's size plus a typical one's in its tensor.
RELATIVE_TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5}
HALF_TOLERANCE_BITS = 2
# A value may be this many times as far off as other rounding has moved it, in so many trials.
ROUNDING_MARGIN, ROUNDING_TRIALS = 3, 32
SAMPLE = 1024


@dataclass(frozen=True, slots=True)
class Standard:
    """What counts as the same. Whatever is set here is applied with no allowance for rounding."""

    rtol: float | None = None
    atol: float | None = None
    metric: Callable[[Tensor, Tensor], bool] | None = None


@dataclass(frozen=True, slots=True)
class Difference:
    name: Name
    largest: float
    # What is wrong with that result, in words.
    detail: str
    # How many more results differ.
    others: int = 0
    is_only_in_gradients: bool = False

    def __str__(self) -> str:
        return self.described()

    def described(self, *asides: str) -> str:
        more = f"; {self.others} more {'results differ' if self.others > 1 else 'result differs'}"
        return " ".join([str(self.name), *asides, self.detail]) + (more if self.others else "")

    def node(self, graph: Graph) -> Node | None:
        """The one that makes the result, or last writes to it."""
        kind, number = self.name
        if kind == OUTPUT:
            return _maker(graph, graph.outputs[number])
        writers = (
            node
            for node in reversed(graph.nodes)
            if numbers.is_in_place(node.op) and Ref(number) in torch_compat.leaves(node.args[:1])
        )
        return next(writers, None) if kind == INPUT else None


def _maker(graph: Graph, value: Ref) -> Node | None:
    """For one of a call's several results, that call."""
    if value.index < len(graph.inputs):
        return None
    node = graph.nodes[value.index - len(graph.inputs)]
    is_part = node.op == PART and isinstance(node.args[0], Ref)
    whole = _maker(graph, node.args[0]) if is_part else None
    return whole if whole is not None and whole.shape is None else node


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
                if suspect := self._suspect(name, want, got):
                    suspects.append(suspect)

        had_suspects = bool(suspects)
        if self._standard == Standard():
            suspects = self._beyond_rounding(suspects)
        self.needed_allowance = had_suspects and not suspects
        found = [suspect.difference() for suspect in suspects]
        worst = max(
            found, key=lambda one: (one.name.kind != RANDOM_STATE, one.largest), default=None
        )
        is_backward = all(one.name.kind == GRADIENT for one in found)
        return worst and replace(worst, others=len(found) - 1, is_only_in_gradients=is_backward)

    def _run_eager(self) -> Observation:
        inputs = clones(self.graph, self.inputs, copied=set(self.graph.mutated))
        return observe(self.graph, self._eager, inputs, self.random_state)

    def _suspect(self, name: Name, want: Tensor, got: Tensor) -> _Suspect | None:
        metric = self._standard.metric
        is_untouched = name.kind == INPUT and name.number not in self.graph.mutated
        if metric is not None and name.kind != RANDOM_STATE and not is_untouched:
            is_same = metric(want.clone(), got.clone())
            return None if is_same else _Suspect(name, want, got, allowed=torch.tensor(-1.0))
        if want.is_meta or (want.dtype == got.dtype and torch.equal(want, got)):
            return None
        is_exact = is_untouched or not (got.is_floating_point() or got.is_complex())
        allowed = torch.tensor(0.0) if is_exact else self._tolerance(want, got.dtype)
        suspect = _Suspect(name, want, got, allowed)
        return suspect if suspect.is_wrong.any() else None

    def _tolerance(self, want: Tensor, dtype: torch.dtype) -> Tensor:
        limits, sizes = torch.finfo(dtype), _widened(want).abs().nan_to_num(0.0, 0.0)
        usual = RELATIVE_TOLERANCES.get(dtype.to_real(), HALF_TOLERANCE_BITS * limits.eps)
        rtol, atol = self._standard.rtol, self._standard.atol
        rtol = usual if rtol is None else rtol
        # No fixed number would do for both a loss and the square of a gradient.
        return sizes * rtol + (rtol * (typical_size(sizes) + limits.tiny) if atol is None else atol)

    def _beyond_rounding(self, suspects: list[_Suspect]) -> list[_Suspect]:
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
                suspects = [suspect for suspect in suspects if suspect.is_wrong.any()]
        return suspects


class _Suspect:
    """A result that has values outside what is allowed so far."""

    def __init__(self, name: Name, want: Tensor, got: Tensor, allowed: Tensor) -> None:
        self.name = name
        self._want, self._got, self._allowed = want, got, allowed
        self._gaps = gaps_between(want, got)
        self.is_wrong = self._gaps > allowed

    def allow_for(self, moved: Tensor | None) -> None:
        if moved is None or moved.shape != self._want.shape:
            return
        spread = gaps_between(self._want, moved)
        if moved.is_floating_point() or moved.is_complex():
            # A NaN that spreads through a trial must not excuse every number in its way.
            spread[moved.isnan() & self._want.isfinite() & self._got.isfinite()] = 0
            # A value may have been lucky, and its neighbours show what is usual.
            spread = ROUNDING_MARGIN * spread.clamp_min(typical_size(spread, of_all=True))
            self.is_wrong &= self._gaps > self._allowed + spread
        else:  # An index that moves at all may move anywhere.
            self.is_wrong &= spread == 0

    def difference(self) -> Difference:
        if self.name.kind == RANDOM_STATE:
            return Difference(self.name, math.nan, "ends elsewhere: other numbers were drawn")
        if not self._gaps.numel():
            return Difference(self.name, 0.0, "is refused by the metric")
        flat = torch.where(self.is_wrong, self._gaps, -1).argmax()
        at = tuple(map(int, torch.unravel_index(flat, self._gaps.shape)))
        largest, got, want = (one[at].item() for one in (self._gaps, self._got, self._want))
        place = f" at {list(at)}" if at else ""
        values = f"{_shown(got)}, not {_shown(want)}"
        return Difference(self.name, largest, f"is off by {largest:.3g}{place}: {values}")


def _shown(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.7g}"


def _widened(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.promote_types(tensor.dtype, torch.complex64))
    return (
        tensor.float() if tensor.is_floating_point() and tensor.itemsize <= 4 else tensor.double()
    )


def gaps_between(want: Tensor, got: Tensor) -> Tensor:
    """Two NaNs are the same, and one is infinitely far from any number."""
    wide_want, wide_got = _widened(want), _widened(got)
    gaps = (wide_got - wide_want).abs()
    if not (got.is_floating_point() or got.is_complex()):  # Large integers round to one float.
        return torch.where(want == got, 0, gaps.clamp_min(1))
    # A baseline in float64 may hold what overflows the result's own type.
    is_same = (_widened(want.to(got.dtype)) == wide_got) | (wide_want.isnan() & wide_got.isnan())
    return torch.where(is_same, 0, gaps.nan_to_num(math.inf, math.inf))


def typical_size(sizes: Tensor, of_all: bool = False) -> float:
    """A low quantile. Whole numbers are mostly padding, or a mask's huge ones."""
    sample = sizes.flatten()[:: sizes.numel() // SAMPLE | 1]
    sample = sample[sample.isfinite()]
    sample = sample if of_all else sample[sample != sample.round()]
    return float(sample.kthvalue(len(sample) // 4 + 1).values) if len(sample) else 0.0
