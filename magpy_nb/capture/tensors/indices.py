"""Indices that take a view of a tensor."""

from __future__ import annotations

from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import INTEGERS, Plain, Shadow
from magpy_nb.capture.values import host
from magpy_nb.capture.values.stores import items_of


def basic_parts(r: Recorder, index: Shadow) -> list[Plain] | None:
    """Its integers and its slices' bounds. None unless all are known before the graph."""
    parts = items_of(r, index).all(r) if r.kind(index) is tuple else [index]
    leaves = [
        leaf
        for part in parts
        for leaf in (host.slice_parts(r, part) if r.kind(part) is slice else [part])
    ]
    numbers = [leaf for leaf in leaves if isinstance(leaf, Plain)]
    is_basic = len(numbers) == len(leaves) and all(
        r.kind(leaf) in (*INTEGERS, type(None), type(...)) and not (leaf.step and leaf.step.late)
        for leaf in numbers
    )
    return numbers if is_basic else None


def slice_bounds(r: Recorder, index: Shadow) -> list[Plain]:
    parts = items_of(r, index).all(r) if r.kind(index) is tuple else [index]
    bounds = (one for part in parts if r.kind(part) is slice for one in host.slice_parts(r, part))
    return [bound for bound in bounds if isinstance(bound, Plain)]
