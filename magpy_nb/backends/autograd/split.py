"""In the worker: from a graph with a history to a plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, fx

from magpy_nb import torch_compat
from magpy_nb.backends import settings
from magpy_nb.backends.autograd.eager_nodes import Rebuilt
from magpy_nb.backends.autograd.formulas import Writer, example_spec
from magpy_nb.backends.autograd.plan import Call, Plan, Stage
from magpy_nb.backends.autograd.rebuild import rebuild
from magpy_nb.backends.autograd.stages import Group, cut_into_stages, saves_tensors, views_among
from magpy_nb.backends.autograd.tails import find_tails
from magpy_nb.backends.autograd.tape import (
    Dataflow,
    Tape,
    as_nodes,
    watching_saves,
    without_unused_views,
)
from magpy_nb.backends.declined import DeclinedError, blaming_the_backend
from magpy_nb.backends.fx_module import autocast_kept
from magpy_nb.backends.outputs import empty_like_spec
from magpy_nb.backends.symbols import Symbols, example_of
from magpy_nb.ir.autograd_nodes import leaves_of_history
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.specs import TensorSpec


def split(graph: Graph, module: fx.GraphModule, has_device: bool = True) -> Plan:
    """`module` runs the graph's ops as they were written. With no device, none is tried out."""
    symbols = Symbols(graph)
    with (
        blaming_the_backend(),
        symbols.mode,
        symbols.with_any_convolution(),
        symbols.with_symbolic_shapes(),
    ):
        with settings.applied(graph.settings), autocast_kept():
            tape, taped_outputs = _record(graph, module, symbols.tracked_fakes(graph.inputs))
        # The casts are on the tape.
        in_force = settings.without_autocast(graph.settings)
        with settings.applied(in_force):
            flow = Dataflow(symbols.tracked_fakes(graph.inputs))
            for call in without_unused_views(tape.calls, taped_outputs):
                flow.run(call)
            outputs = tuple(map(flow.number, taped_outputs))
            views, bases = views_among(flow, outputs)
            bases = [value for value in bases if value >= len(graph.inputs)]
            _check_outputs(graph, flow, outputs, bases)
            exposed = {*range(len(graph.inputs)), *bases, *(at for c in views for at in c.values)}
            groups = cut_into_stages(flow, bases, views)
            written = [at for at, of in zip(outputs, graph.histories, strict=True) if of.version]
            tails = find_tails(flow, groups, exposed, written)
            # Tails are traced too: a stand-in for an op that works in place may lack a derivative.
            stages = {
                g.calls[-1]: _Backward(flow, exposed).stage(g, in_force, graph.gpu) for g in groups
            }
            for tail in tails:
                del stages[tail.calls[-1]]

    if has_device:
        with settings.applied(in_force):
            _check_side_results(flow)
    _check_activations(flow)

    eager = views.union(*(group.calls for group in tails))
    made_eagerly = {value for call in eager for value in call.values}
    read = {flow.values[at].owner for c in flow.calls if c not in eager for at in c.operands}
    recomputed = [at for group in tails for at in group.roots if flow.values[at].owner in read]
    needed = (*bases, *(at for call in flow.calls if call in eager for at in call.operands))
    taken = [at for at in dict.fromkeys(needed) if at in flow.makers and at not in made_eagerly]
    wanted = [flow.values[value].owner for value in (*taken, *recomputed)]
    wanted += [at for stage in stages.values() for at in stage.saved]
    computed = tuple(at for at in dict.fromkeys(wanted) if at >= len(graph.inputs))
    nodes, refs = as_nodes(flow.calls, range(len(graph.inputs)), computed)
    forward = replace(
        graph,
        inputs=tuple(spec.detached() for spec in graph.inputs),
        nodes=nodes,
        outputs=refs,
        output_specs=tuple(flow.values[value].spec.detached() for value in computed),
        histories=(),
        numbers=(),
        settings=in_force,
    )
    steps = tuple(stages.get(call, call) for call in flow.calls if call in stages or call in eager)
    plan = Plan(
        tuple(flow.values), forward, computed, outputs, tuple(taken), tuple(recomputed), steps
    )
    return Writer(graph, symbols).plan(plan) if graph.is_dynamic else plan


def _record(graph: Graph, module: fx.GraphModule, inputs: list[Tensor]) -> tuple[Tape, list[int]]:
    tape = Tape()
    for tensor in inputs:
        tape.add(tensor)
    with torch.set_grad_enabled(graph.grad_enabled), torch_compat.dispatching_to(tape):
        outputs = module(*inputs)
    tracked = [tensor for tensor in outputs if tensor.requires_grad]
    leaves = leaves_of_history(tracked)
    if not {id(leaf) for leaf in leaves} <= set(map(id, inputs)):
        raise DeclinedError("a history starts at a tensor that the graph makes")
    # If eager's backward pass is bound to raise, then eager must be there to do it.
    torch.autograd.grad(tracked, leaves, [torch.empty_like(tensor) for tensor in tracked])
    _check_version_counters(tape, [*inputs, *outputs])
    return tape, [tape.number(tensor) for tensor in outputs]


def _check_version_counters(tape: Tape, in_reach: list[Tensor]) -> None:
    """A plan has one counter for each piece of memory, but `.data` has its own."""
    storages = set(map(torch_compat.storage_id, in_reach))
    tracked = [c for c in tape.calls if any(tape.tensors[at].requires_grad for at in c.values)]
    operands = [tape.tensors[at] for call in tracked for at in call.operands]
    aliases = [
        (tensor, torch_compat.version(tensor))
        for tensor in operands
        if not tensor.requires_grad and torch_compat.storage_id(tensor) in storages
    ]
    torch_compat.bump_versions(in_reach)
    if any(torch_compat.version(tensor) == before for tensor, before in aliases):
        raise DeclinedError("autograd records an op on the `.data` of an input or a result")


def _check_outputs(
    graph: Graph, flow: Dataflow, outputs: Sequence[int], bases: Sequence[int]
) -> None:
    owners = [flow.values[value].owner for value in bases]
    if not owners:
        raise DeclinedError("it only takes views")
    if len(set(owners)) < len(owners) or min(owners) < len(graph.inputs):
        raise DeclinedError("a result shares memory with a tensor that it is no view of")
    for value, real in zip(outputs, graph.output_specs, strict=True):
        spec = example_spec(flow.values[value].spec)
        steps = zip(real.shape, real.stride, spec.stride, strict=False)
        if replace(spec, stride=real.stride) != real or any(n > 1 and a != b for n, a, b in steps):
            raise DeclinedError(f"torch predicts {spec} for {real}")


def _check_activations(flow: Dataflow) -> None:
    """With some arguments, one that works in place has no derivative. Fake tensors don't say so."""
    for call in (call for call in flow.calls if call.in_place is not None):
        assert call.in_place is not None
        leaf = torch.ones(1, device="cpu", requires_grad=True)
        with torch.enable_grad(), torch.random.fork_rng([]), blaming_the_backend():
            args, kwargs = call.arguments(lambda _: torch.ones(1, device="cpu"))
            call.in_place.resolve()(leaf.clone(), *args[1:], **kwargs).backward()


def _check_side_results(flow: Dataflow) -> None:
    """Fake tensors mispredict some of what ops return for their backward pass's sake."""
    checked = set()
    for call in flow.calls:
        is_tracked = any(flow.values[value].spec.requires_grad for value in call.values)
        if not is_tracked or not call.returns_several or call.is_view:
            continue
        args, kwargs = call.arguments(lambda value: flow.values[value].spec.detached())
        key = repr((call.op, args, kwargs))
        if key not in checked and not _is_predicted(flow, call):
            raise DeclinedError(f"torch can't predict what {call.op.name} saves")
        checked.add(key)


def _is_predicted(flow: Dataflow, call: Call) -> bool:
    specs = [example_spec(flow.values[value].spec) for value in call.values]
    if specs[0].device.type != "cpu":  # A trial would take the user's GPU memory.
        return "rnn" not in call.op.name
    args, kwargs = torch_compat.map_leaves(
        lambda given: example_of(given, 0) if isinstance(given, torch.SymInt) else given,
        call.arguments(lambda at: empty_like_spec(example_spec(flow.values[at].spec)).zero_()),
    )
    try:
        with torch.enable_grad():  # An RNN fills its workspace only then.
            parts = call.op.resolve()(*args, **kwargs)
    except RuntimeError:  # Zeros are no valid input to it.
        return True
    reals = [part for part, value in zip(parts, call.results, strict=True) if value is not None]
    return all(
        real is not None and (real.shape, real.dtype) == (spec.shape, spec.dtype)
        for real, spec in zip(reals, specs, strict=True)
    )


class _Backward:
    """Traces one stage's backward pass. Its inputs are the gradients, then the saved owners."""

    def __init__(self, flow: Dataflow, exposed: set[int]) -> None:
        self._flow = flow
        self._exposed = exposed
        self._tape = Tape(self._find_saved)
        self._places: dict[object, int] = {}
        # From values of the forward pass to those on this tape.
        self._taped: dict[int, int] = {}
        self._saved: list[int] = []
        self._saved_whole: set[int] = set()

    def stage(self, group: Group, in_force: settings.Settings, gpu: torch.device | None) -> Stage:
        flow, tape = self._flow, self._tape
        sources = group.sources(flow)
        in_reach = {value for call in group.calls for value in (*call.operands, *call.values)}
        self._places = {_place(flow.tensors[at]): at for at in sorted(in_reach, reverse=True)}
        owners = {at: flow.tensors[at] for at in {flow.values[at].owner for at in in_reach}}
        leaves = {at: flow.tensors[at].detach().requires_grad_() for at in sources}
        # Higher derivatives may need more of what is saved than the first one does.
        with watching_saves(self._find_saved):
            made = rebuild(group.calls, flow.values, owners, leaves)

        roots = [made[at] for at in group.roots]
        order = Rebuilt(made, group.roots, sources).order_of_sources()
        seeds = [torch.empty_like(root) for root in roots]
        inputs = list(map(tape.add, seeds))
        with torch_compat.dispatching_to(tape):
            gradients = torch.autograd.grad(roots, [made[at] for at in sources], seeds)
        if any(gradient.layout is not torch.strided for gradient in gradients):
            raise DeclinedError("a gradient is sparse")
        outputs = list(map(tape.number, gradients))
        inputs += [self._taped[value] for value in self._saved]
        nodes, refs = as_nodes(without_unused_views(tape.calls, outputs), inputs, outputs)
        backward = Graph(
            inputs=tuple(TensorSpec.of(tape.tensors[at]).detached() for at in inputs),
            nodes=nodes,
            outputs=refs,
            output_specs=tuple(TensorSpec.of(gradient).detached() for gradient in gradients),
            gpu=gpu,
            settings=in_force,
        )
        return Stage(
            calls=tuple(group.calls),
            roots=tuple(group.roots),
            sources=tuple(sources),
            name=type(roots[0].grad_fn).__name__,
            order=order,
            is_freed=any(saves_tensors(flow, call) for call in group.calls),
            saved=tuple(self._saved),
            saved_operands=tuple(sorted(self._saved_whole - set(group.calls[-1].values))),
            saved_roots=tuple(sorted(self._saved_whole & set(group.roots))),
            backward=backward,
            seeds=backward.inputs[: len(roots)],
        )

    def _find_saved(self, tensor: Tensor) -> int:
        value = self._places.get(_place(tensor))
        if value is None:
            raise DeclinedError("autograd saves a tensor that no op returns")
        if value in self._exposed:
            self._saved_whole.add(value)
        return self._on_tape(value)

    def _on_tape(self, value: int) -> int:
        """An owner is an input, and a view is taken again."""
        if value not in self._taped:
            self._taped[value] = self._tape.reserve(self._flow.tensors[value])
            if self._flow.values[value].owner == value:
                self._saved.append(value)
            else:
                self._tape.calls.append(self._view_call(value))
        return self._taped[value]

    def _view_call(self, value: int) -> Call:
        call = self._flow.makers[value]
        results = tuple(self._taped[value] if at == value else None for at in call.results)
        return replace(call.renumbered(self._on_tape), results=results)


def _place(tensor: Tensor) -> object:
    layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    return torch_compat.storage_id(tensor), str(layout)  # A symbolic size has no hash.
