"""A tensor's values, computed again on the host. `scalars` says when that is done."""

from __future__ import annotations

from typing import NamedTuple

from magpy_nb.ir.steps import Step


class HostCopy(NamedTuple):
    step: Step
    sources: frozenset[Step]  # the inputs that it is computed from
    # If the trace has only added whole numbers to it, their sum. A literal starts from zero.
    offset: int | None = None
    length: int = 0  # in ops
    # For a view: its owner's host copy at the time. Any later write to the owner ends this one.
    base: Step | None = None
