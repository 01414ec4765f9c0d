"""The values that are outside the tolerance, until rounding is shown to explain them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from magpy_nb.verify.differences import Difference
from magpy_nb.verify.observations import RANDOM_STATE, Name
from magpy_nb.verify.pieces import Piece

# Relative to a value's size plus a typical one's in its tensor.
RELATIVE_TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5}
HALF_TOLERANCE_BITS = 2
# A value may be this many times as far off as other rounding has moved it, in so many trials.
ROUNDING_MARGIN, ROUNDING_TRIALS = 3, 32
SAMPLE = 1024


def tolerance(
    want: Tensor, dtype: torch.dtype, rtol: float | None = None, atol: float | None = None
) -> Tensor:
    """How far each value of a result of this type may be off."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.tensor(0.0)
    limits, sizes = torch.finfo(dtype), _widened(want).abs().nan_to_num(0.0, 0.0)
    usual = RELATIVE_TOLERANCES.get(dtype.to_real(), HALF_TOLERANCE_BITS * limits.eps)
    rtol = usual if rtol is None else rtol
    # No fixed number would do for both a loss and the square of a gradient.
    return sizes * rtol + (rtol * (typical_size(sizes) + limits.tiny) if atol is None else atol)


class Suspect:
    """The values in one piece of a result that are further off than is allowed so far."""

    def __init__(
        self, name: Name, want: Tensor, got: Tensor, allowed: Tensor, piece: Piece = ()
    ) -> None:
        self.name = name
        self._piece, self._shape = piece, want.shape
        gaps = gaps_between(want, got)
        is_wrong = gaps > allowed
        self._places = is_wrong.flatten().nonzero().flatten()
        if len(self):
            self._neighbours = _sample(want).clone()
            self._want, self._got, self._gaps, self._allowed = (
                one.to(gaps.device).expand(gaps.shape).flatten()[self._places]
                for one in (want, got, gaps, allowed)
            )

    def __len__(self) -> int:
        return len(self._places)

    def thin_out(self) -> None:
        """Keep the worst values and an even sample of the rest, which bounds the memory."""
        if len(self) > 2 * SAMPLE:
            worst = self._gaps.topk(SAMPLE).indices
            even = _sample(torch.arange(len(self), device=worst.device))
            self._keep(torch.unique(torch.cat([worst, even])))

    def allow_for(self, moved: Tensor | None) -> None:
        """`moved` is the whole result, from a run with other rounding."""
        if moved is None or (moved := moved[self._piece]).shape != self._shape:
            return
        values = moved.flatten()[self._places]
        spread = gaps_between(self._want, values)
        if moved.is_floating_point() or moved.is_complex():
            # A NaN that spreads through a trial must not excuse every number in its way.
            spread[values.isnan() & self._want.isfinite() & self._got.isfinite()] = 0
            # A value may have been lucky, and its neighbours show what is usual.
            usual = typical_size(gaps_between(self._neighbours, _sample(moved)), of_all=True)
            self._keep(self._gaps > self._allowed + ROUNDING_MARGIN * spread.clamp_min(usual))
        else:  # An index that moves at all may move anywhere.
            self._keep(spread == 0)

    def difference(self) -> Difference:
        if self.name.kind == RANDOM_STATE:
            return Difference(self.name, math.nan, "ends elsewhere: other numbers were drawn")
        if not len(self):
            return Difference(self.name, 0.0, "is refused by the metric")
        worst = self._gaps.argmax()
        largest, got, want = (one[worst].item() for one in (self._gaps, self._got, self._want))
        flat, at = int(self._places[worst]), list[int]()
        for size in reversed(self._shape):
            flat, index = divmod(flat, size)
            at.insert(0, index)
        for dim, part in enumerate(self._piece):
            at[dim] += part.start
        place = f" at {at}" if at else ""
        values = f"{_shown(got)}, not {_shown(want)}"
        return Difference(self.name, largest, f"is off by {largest:.3g}{place}: {values}")

    def _keep(self, chosen: Tensor) -> None:
        parts = self._places, self._want, self._got, self._gaps, self._allowed
        self._places, self._want, self._got, self._gaps, self._allowed = (
            part[chosen] for part in parts
        )


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:: tensor.numel() // SAMPLE | 1]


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
    sample = _sample(sizes)
    sample = sample[sample.isfinite()]
    sample = sample if of_all else sample[sample != sample.round()]
    return float(sample.kthvalue(len(sample) // 4 + 1).values) if len(sample) else 0.0
