"""The parts of a recorder's state, one for each job."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from magpy_nb.capture.state.contexts import Context
from magpy_nb.capture.state.cuts import Transient
from magpy_nb.capture.state.host_copies import HostCopy
from magpy_nb.capture.state.links import Link
from magpy_nb.capture.state.reader import Span
from magpy_nb.capture.state.shadows import Obj, Shadow, Tensor
from magpy_nb.capture.state.transforms import Transforms
from magpy_nb.ir.steps import Step, TensorStep


class Output(NamedTuple):
    """An effect that shows something."""

    place: tuple[Any, int]
    work_seconds: float  # of the trace, so far


@dataclass(slots=True, eq=False)
class Effects:
    """What a replay has to do after its graph."""

    written: dict[Obj, None] = field(default_factory=dict)
    # For each slot or cell that was written, its descriptor.
    written_fields: dict[tuple[Obj, str], Shadow] = field(default_factory=dict)
    # Each is a function and its operands, of which a result may be given as its shadow.
    calls: list[tuple[Any, ...]] = field(default_factory=list)
    outputs: list[Output] = field(default_factory=list)  # the calls that show something
    # For each of torch's generators: the graph's copy, and which of the calls moves it on.
    generators: dict[Obj, tuple[TensorStep, int]] = field(default_factory=dict)
    work_seconds: float = 0.0  # in ops, since the first output
    # New objects that have to exist after a replay, even if nothing refers to them.
    obligations: dict[Obj, bool] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Memos:
    """Answers that the trace has guarded already."""

    fixed_lookups: dict[Any, Shadow | None] = field(default_factory=dict)
    state_reads: dict[Any, Shadow] = field(default_factory=dict)
    computed: dict[Any, Shadow] = field(default_factory=dict)
    known_subclasses: set[tuple[Any, Any]] = field(default_factory=set)
    numbers: dict[Step, Step] = field(default_factory=dict)
    generators: dict[Obj, Step] = field(default_factory=dict)  # the copies that are drawn from


@dataclass(slots=True, eq=False)
class EarlyReads:
    """Tensors' values that a replay reads before its graph, and the memory that they lie in."""

    host_copies: dict[Step, HostCopy | None] = field(default_factory=dict)
    counter_reads: dict[tuple[Step, int], Step] = field(default_factory=dict)
    unaliased: dict[Step, Span] = field(default_factory=dict)
    unaliased_groups: dict[frozenset[Step], None] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Autograd:
    """Backward passes, and what they free and call."""

    has_backward: bool = False
    # Of old gradients that were dropped before the first op, and of each leaf's since then.
    released_bytes: int = 0
    cleared_bytes: dict[Tensor, int] = field(default_factory=dict)
    # Autograd's nodes, once a pass has freed some.
    links: dict[int, Link] = field(default_factory=dict)
    # The custom Functions that autograd has recorded, by the numbers of their nodes, and the
    # steps that exist only within a `backward` of theirs.
    functions: dict[int, Context] = field(default_factory=dict)
    inner_steps: dict[Step, None] = field(default_factory=dict)
    is_in_backward: bool = False
    transforms: Transforms = field(default_factory=Transforms)
    # The results that `retain_grad` has been called on.
    retained: dict[Step, Tensor] = field(default_factory=dict)
    # Of the writes that are effects: the inputs that they change, the results that they take,
    # and how many of those inputs each other one is guarded to lie apart from.
    deferred_targets: dict[Step, Span] = field(default_factory=dict)
    deferred_values: dict[Step, None] = field(default_factory=dict)
    apart: dict[Step, int] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Autocast:
    # For a setter and its first arguments: the value before the trace, and now.
    changes: dict[tuple[Any, ...], tuple[Any, Any]] = field(default_factory=dict)
    depth: int = 0
    block: Transient | None = None
