"""One comparison of compiled code with eager on a call's own inputs, in little memory.

Small inputs are copied. Large ones are used where they lie, and what a run writes to them is put
back from a `Stash`. The results of only one run are in memory at any time.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from magpy_nb import _C, torch_compat
from magpy_nb.backends.declined import is_out_of_memory
from magpy_nb.backends.fx_module import GraphFunction, autocast_kept
from magpy_nb.backends.outputs import empty_like_spec, may_be_a_seed
from magpy_nb.ir.graph import Graph, refs_in
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.verify.clones import clones, smallest_inputs
from magpy_nb.verify.differences import Difference, worst_of
from magpy_nb.verify.observations import (
    INPUT,
    RANDOM_STATE,
    Name,
    left_behind,
    random_state,
    set_random_state,
    without_warnings,
)
from magpy_nb.verify.pieces import pieces
from magpy_nb.verify.rounding import other_rounding
from magpy_nb.verify.stash import Stash, Stashed
from magpy_nb.verify.suspects import ROUNDING_TRIALS, Suspect, tolerance

COPIED_BYTES = 8 << 20
# Trials are slow, and the user waits. They end once so many in a row have not halved the suspects.
PATIENCE = 8

Results = dict[Name, Tensor]
Found = TypeVar("Found")


class RunError(Exception):
    """Eager or the compiled code raised its `__cause__`. Any other error is the check's own."""

    def take_cause(self) -> BaseException:
        """To raise in its place. The two would otherwise keep their frames alive, in a cycle."""
        cause, self.__cause__ = self.__cause__, None
        assert cause is not None
        return cause


class Rehearsal:
    """Use it in a `with` block. It leaves no mark on the inputs, the random state or a mode."""

    def __init__(
        self,
        graph: Graph,
        eager: GraphFunction,
        inputs: Sequence[Tensor],
        keeps_addresses: bool = False,
    ) -> None:
        self._graph, self._eager, self._live = graph, eager, inputs
        self._keeps_addresses = keeps_addresses
        self._stash, self._undo = Stash(), contextlib.ExitStack()
        self._inputs: list[Tensor] = []
        self._freed_bytes = 0
        # Of the inputs that are written to or copied. Only those are compared.
        self._before: dict[Name, Stashed] = {}
        self._written = [Name(INPUT, index) for index in graph.mutated]
        # Another thread may be drawing, so the state is left alone unless the graph draws too.
        self._random_state = random_state(graph) if graph.random_devices else {}
        # Eager's results that are all zeros or NaN, as wrong code's may well be.
        self.blank_results: set[Name] = set()

    def __enter__(self) -> Rehearsal:
        with contextlib.ExitStack() as stack:
            stack.callback(self._stash.close)
            stack.enter_context(without_warnings())
            with _own_work():
                self._set_old_gradients_aside(stack)
                self._prepare_inputs()
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def difference(self, compiled: GraphFunction, is_exact: bool = False) -> Difference | None:
        expected = self._before | self._run(self._eager, self._remember)
        found = self._run(compiled, lambda actual: self._suspects(expected, actual, is_exact))
        if isinstance(found, Difference):
            return found
        return worst_of([suspect.difference() for suspect in self._beyond_rounding(found)])

    def try_out(self, function: Callable[..., Found]) -> Found:
        """Call it on the inputs, and take back what it does to them."""
        found: list[Found] = []

        def run(*inputs: Tensor) -> tuple[Tensor, ...]:
            found.append(function(*inputs))
            return ()

        self._run(run, len)
        return found[0]

    def _prepare_inputs(self) -> None:
        graph, live = self._graph, self._live
        copied = set() if self._keeps_addresses else smallest_inputs(live, COPIED_BYTES)
        # Putting old values back would undo the writes of another process.
        copied.update(at for at in graph.mutated if _is_shared_memory(live[at]))
        self._inputs = clones(graph, live, copied)
        for index, tensor in enumerate(self._inputs):
            tensor.requires_grad_(graph.inputs[index].requires_grad)
        for index in sorted(copied.union(graph.mutated)):
            self._before[Name(INPUT, index)] = self._stash.put(self._inputs[index])

    def _set_old_gradients_aside(self, stack: contextlib.ExitStack) -> None:
        """Eager has freed the gradients that `zero_grad` drops before it makes new ones."""

        def give_back(
            leaf: Tensor, old: weakref.ref[Tensor], spec: TensorSpec, kept: Stashed
        ) -> None:
            with _own_work():
                if (gradient := old()) is None:
                    self._stash.put_back(kept, gradient := empty_like_spec(spec))
                leaf.grad = gradient

        cleared = [node.kwargs.get("cleared") for node in self._graph.nodes]
        for leaf in (
            self._live[ref.index] for ref in refs_in(cleared) if ref.index < len(self._live)
        ):
            old = leaf.grad
            if type(old) is Tensor and old.layout is torch.strided and not old.requires_grad:
                kept = self._stash.put(old)
                self._freed_bytes += old.nbytes
                stack.callback(give_back, leaf, weakref.ref(old), TensorSpec.of(old), kept)
                leaf.grad = None

    def _run(self, function: GraphFunction, look: Callable[[Results], Found]) -> Found:
        """Run the function, look at what it has left behind, and take that back."""
        try:
            with torch.set_grad_enabled(self._graph.grad_enabled), autocast_kept():
                try:
                    outputs = function(*self._inputs)
                except Exception as error:
                    raise RunError from error
            with _own_work():
                results = left_behind(self._graph, self._inputs, outputs).results
                return look({name: one for name, one in results.items() if self._counts(name)})
        finally:
            set_random_state(self._random_state)
            with _own_work():
                for name in self._written:
                    self._stash.put_back(self._before[name], self._inputs[name.number].data)

    def _counts(self, name: Name) -> bool:
        if name.kind == RANDOM_STATE:
            return bool(self._random_state)
        if name.kind == INPUT:
            return name in self._before
        specs = self._graph.output_specs
        return name.number >= len(specs) or not _holds_no_values(specs[name.number])

    def _is_only_read(self, name: Name) -> bool:
        return name.kind == INPUT and name.number not in self._graph.mutated

    def _remember(self, results: Results) -> dict[Name, Stashed]:
        made = {name: one for name, one in results.items() if not self._is_only_read(name)}
        for name, tensor in made.items():
            may_differ = tensor.is_floating_point() if tensor.numel() else self._graph.is_dynamic
            if may_differ and _is_all(tensor, 0):
                self.blank_results.add(name)
        return {name: self._stash.put(tensor) for name, tensor in made.items()}

    def _suspects(
        self, expected: dict[Name, Stashed], actual: Results, is_all_exact: bool
    ) -> list[Suspect] | Difference:
        suspects = []
        for name, stashed in expected.items():
            result = actual.get(name)
            if result is None:
                return Difference(name, math.inf, "is missing")
            if (result.shape, result.dtype) != (stashed.shape, stashed.dtype):
                got, want = (f"{one.dtype}{list(one.shape)}" for one in (result, stashed))
                return Difference(name, math.inf, f"is {got}, not {want}")
            if result.is_meta:
                continue
            for piece, before, part in self._stash.beside(stashed, result):
                _C.poll_interrupt()
                wanted = before.to(part.device)
                if torch.equal(wanted, part):
                    continue
                is_exact = is_all_exact or self._is_only_read(name)
                allowed = torch.tensor(0.0) if is_exact else tolerance(wanted, part.dtype)
                if suspect := Suspect(name, wanted, part, allowed, piece):
                    if is_exact:
                        return suspect.difference()
                    suspect.thin_out()
                    suspects.append(suspect)
        return suspects

    def _beyond_rounding(self, suspects: list[Suspect]) -> list[Suspect]:
        def disturbed(*inputs: Tensor) -> tuple[Tensor, ...]:
            with other_rounding(trial, self._freed_bytes):
                return self._eager(*inputs)

        def allow_for(moved: Results) -> None:
            for suspect in suspects:
                suspect.allow_for(moved.get(suspect.name))

        counts: list[int] = []
        for trial in range(ROUNDING_TRIALS):
            counts.append(sum(map(len, suspects)))
            if not suspects or (trial >= PATIENCE and 2 * counts[-1] > counts[-1 - PATIENCE]):
                break
            try:
                self._run(disturbed, allow_for)
            except RunError as error:  # If a branch went the other way, that says nothing.
                if is_out_of_memory(error.__cause__):
                    raise
            suspects = list(filter(len, suspects))
        return suspects


def is_uniform(tensor: Tensor) -> bool:
    """Whether an input would hide mistakes: a single zero, or many values that are all the same."""
    if not tensor.numel() or _holds_no_values(TensorSpec.of(tensor)):
        return False
    with _own_work():
        return _is_all(tensor, tensor[(0,) * tensor.dim()] if tensor.numel() > 1 else 0)


def _is_all(tensor: Tensor, value: Tensor | int) -> bool:
    """NaNs aside."""
    parts = (tensor[piece] for piece in pieces(tensor.shape))
    return not tensor.is_meta and not any(((one != value) & (one == one)).any() for one in parts)


def _is_shared_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu and bool(tensor.untyped_storage().is_shared())


def _holds_no_values(spec: TensorSpec) -> bool:
    """Attention's seed may be left unset, and a tensor that carries a size always is."""
    return (spec.dtype is torch.bool and spec.stride == (0,)) or may_be_a_seed(spec)


@contextlib.contextmanager
def _own_work() -> Iterator[None]:
    with torch.no_grad(), torch_compat.autocast_disabled():
        yield
