"""Autograd's nodes, as a trace notes them once a backward pass has freed some."""

from __future__ import annotations

from typing import NamedTuple

from magpy_nb.ir.steps import Step

# Where a gradient goes. That is a node's number and one of its outputs; or the step of an input
# or of a new leaf; or None, for a leaf that the trace has lost sight of.
Edge = tuple[int, int] | Step | None


class Link(NamedTuple):
    """One node of autograd's."""

    saved: str  # whether its saved tensors are "freed" or "held", or there are "none"
    edges: tuple[Edge, ...]
    # These two hold here, or further down among the trace's own nodes.
    meets_freed: bool
    meets_leaf: bool
