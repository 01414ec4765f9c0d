"""The autograd engine. A pass that stays within the trace, and runs no hook, is a graph node."""

from __future__ import annotations

import contextvars
import functools
import time
from collections.abc import Collection
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.capture.autograd import histories
from magpy_nb.capture.models.torch import backwards, retained
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import operators
from magpy_nb.capture.state.cuts import Cut, Transient
from magpy_nb.capture.state.reader import is_dense
from magpy_nb.capture.state.recomputed import STALE
from magpy_nb.capture.state.recorder import EARLY_RELEASE_BYTES, Recorder
from magpy_nb.capture.state.shadows import CALLED, NONE, WAIT, Obj, Run, Shadow, Tensor
from magpy_nb.capture.state.turns import may_repeat
from magpy_nb.capture.tensors import dispatch, nodes, op_warnings, tensor_values
from magpy_nb.capture.values import classes, host
from magpy_nb.capture.values.identity import identical
from magpy_nb.capture.values.stores import items_of, new_sequence
from magpy_nb.ir.autograd_nodes import history_of
from magpy_nb.ir.graph import Op
from magpy_nb.ir.memory import megabytes
from magpy_nb.ir.reasons import REACHES_BACK, Reason
from magpy_nb.ir.steps import Step, TensorStep
from magpy_nb.torch_compat import storage_id


def _in_eager(why: str) -> Cut:
    return Cut(Reason.BACKWARD, why)


@models(torch_compat.run_backward)
def _run_backward(
    r: Recorder,
    engine: Shadow,
    outputs: Shadow,
    seeds: Shadow,
    retain_graph: Shadow,
    create_graph: Shadow,
    inputs: Shadow,
    allow_unreachable: Shadow,
    accumulate_grad: Shadow,
    disallow_implicit_grad_accumulation: Shadow = NONE,  # Older versions don't pass it.
) -> Run[Shadow]:
    torch_compat.BACKWARD.require()
    if r.pin(disallow_implicit_grad_accumulation):
        raise _in_eager("it is given `disallow_implicit_grad_accumulation`")
    roots, gradients, wanted = (_tensors(r, group) for group in (outputs, seeds, inputs))
    retains, creates = bool(r.pin(retain_graph)), bool(r.pin(create_graph))
    r.pin(allow_unreachable)
    accumulates = r.pin(accumulate_grad)
    unrolled = [loop for at in r.frame.chain() for loop in at.open_loops if may_repeat(at, loop)]
    if accumulates and not retains and unrolled:  # Each turn of that loop is a step of its own.
        raise Cut(Reason.LOOP, checkpoint=unrolled[-1].entry)
    if accumulates and r.pin(host.read_state(r, _has_process_group, (), {})):
        # DistributedDataParallel reduces gradients in native hooks, which nothing can ask about.
        raise _in_eager("a process group may have hooks on it")
    r.recomputed.refuse("its function holds a backward pass")
    if r.recomputed.is_stale:
        raise Cut(Reason.CHECKPOINT, STALE)
    tensor_values.guard_all_apart(r)
    r.memory.before_operation()
    history = dict.fromkeys(history_of(root.tensor.grad_fn for root in roots))
    if r.autograd.functions and r.uses_gpu:
        raise Cut(Reason.CUSTOM_FUNCTION)
    leaves = yield from _leaves_beneath(r, roots, history)
    arguments = tuple([tensor.node for tensor in group] for group in (roots, gradients))
    if not accumulates:
        result = yield from _grad(r, (*arguments, [one.node for one in wanted], retains, creates))
    elif wanted or creates:
        raise _in_eager("it is given `inputs` or `create_graph`")
    else:
        storages = {storage_id(seed.tensor) for seed in gradients}
        result = yield from _backward(r, arguments, leaves, retains, storages)
    retained.read_gradients(r)
    if not retains:
        histories.outline(r, r.results, after_a_pass=True)
    nodes.count_operation(r)
    r.autograd.has_backward = True
    r.feedback.paths.note_backward(r.open_paths.values())
    return result


def _has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _tensors(r: Recorder, group: Shadow) -> list[Tensor]:
    found = []
    for item in items_of(r, group).all(r):
        if not isinstance(item, Tensor):
            raise _in_eager("it is given something other than plain tensors")
        tensor_values.guarded(r, item)
        found.append(item)
    return found


def _leaves_beneath(
    r: Recorder, roots: list[Tensor], history: dict[Any, None]
) -> Run[list[Tensor]]:
    known = {
        id(tensor): shadow for shadow in r.results if (tensor := shadow.reference()) is not None
    }
    for tensor in r.inputs.values():
        if tensor.requires_grad:
            shadow = r.outside[id(tensor)]
            assert isinstance(shadow, Tensor)
            r.pin(classes.member(r, shadow, torch_compat.TensorBase, "is_leaf") or NONE)
            if tensor.grad_fn in history:
                raise _in_eager(REACHES_BACK)
            known[id(tensor)] = shadow
            r.touch(shadow)
    # If two of those turned out to be one tensor, each would get the other's gradient too.
    r.assign(r, "must_be_distinct", True)

    reals = [node.variable for node in history if type(node) is histories.ACCUMULATE]
    reals += [root.tensor for root in roots if root.tensor.grad_fn is None]
    if not reals or not all(id(real) in known for real in reals):
        raise _in_eager("it reaches a tensor that the trace has lost sight of")
    leaves = list(dict.fromkeys(known[id(real)] for real in reals))
    for leaf in (leaf for leaf in leaves if not leaf.is_new):
        if tensor_values.REBOUND in leaf.fields:
            raise _in_eager("a tensor's `.data` has been replaced")
        for name in torch_compat.HOOK_FIELDS:
            hooks = classes.member(r, leaf, torch_compat.TensorBase, name) or NONE
            if (yield from operators.truth(r, hooks)):
                raise _in_eager("a tensor has hooks")
        if (
            r.pin(classes.member(r, leaf, torch_compat.TensorBase, "grad_dtype") or NONE)
            != leaf.real.dtype
        ):
            raise _in_eager("a tensor has a `grad_dtype`")
    outside = [leaf for leaf in leaves if not leaf.is_new]
    is_hooked = torch_compat.has_any_hooks(*(leaf.real for leaf in outside))
    if r.expect(is_hooked, torch_compat.has_any_hooks, *(leaf.step for leaf in outside)):
        raise _in_eager("a tensor's accumulator has hooks")
    return leaves


def _real_pass(r: Recorder, creates_graph: bool = False, totals: Collection[Step] = ()) -> Run[Any]:
    frame, listener = r.frame, r.op_observer.listener
    r.require_no_default_device("a direct call of autograd's engine")
    if r.autograd.functions:
        method, frame.callback = backwards.entry_of(r, next(iter(r.autograd.functions.values())))
    if r.recomputed.blocks:
        frame.is_tolerant = True  # The engine runs their functions again.
    # Showing a warning runs Python, which would otherwise be a cut for good.
    tolerate = functools.partial(setattr, frame, "is_tolerant", True)
    listener.start(frame.globals.real, tolerate)
    # On a GPU, the engine's own threads do the work.
    start, wall_start = r.op_observer.clock(), time.perf_counter()
    has_warned = False
    while (result := (yield WAIT)) is CALLED:
        has_warned |= listener.has_heard
        listener.stop()
        yield from backwards.follow(r, method, creates_graph, totals)
        listener.start(frame.globals.real, tolerate)
    frame.callback = None
    own_seconds = r.op_observer.clock() - start
    if r.op_observer.is_timing:
        r.op_observer.seconds += time.perf_counter() - wall_start if r.uses_gpu else own_seconds
    if (has_warned or listener.has_heard) and op_warnings.has_warned_before(r):
        raise _in_eager("it warns")
    return result


def _grad(r: Recorder, arguments: tuple[Any, ...]) -> Run[Shadow]:
    node = TensorStep(Op("autograd", "grad"), arguments, {}, r.grad_mode, r.frame.origin())
    reals = yield from _real_pass(r, creates_graph=arguments[-1])
    # A gradient may be its seed, or a view of it, and then a write to one changes both.
    held = {storage_id(tensor) for tensor in r.inputs.values()}
    if any(real is not None and storage_id(real) in held for real in reals):
        raise _in_eager("a gradient is one of the graph's inputs")
    r.steps.append(node)
    for seed in arguments[1]:
        r.put(r.early_reads.host_copies, seed.owner, None)
    gradients: list[Shadow] = []
    known = {id(shadow.reference()): shadow for shadow in r.results}
    for position, real in enumerate(reals):
        if real is None:
            gradients.append(NONE)
            continue
        same = nodes.known_part(r, node, position, known.get(id(real)))
        known[id(real)] = same or _gradient(r, node, position, real)
        gradients.append(known[id(real)])
    return new_sequence(tuple, gradients)


def _backward(
    r: Recorder, arguments: tuple[Any, ...], leaves: list[Tensor], retains: bool, seeds: set[int]
) -> Run[Shadow]:
    earlier: list[Tensor | None] = []
    for leaf in leaves:
        found = dispatch.grad_of(r, leaf)
        if isinstance(found, Tensor) and not tensor_values.guarded(r, found).requires_grad:
            earlier.append(found)
        elif identical(r, found, NONE):
            earlier.append(None)
        else:
            raise _in_eager("a `.grad` is sparse or requires grad")
    # A graph makes all of the new gradients before it adds any.
    added = sum(total.tensor.nbytes for total in earlier if total)
    if added > r.memory.allowance:
        raise _in_eager(f"it adds to {megabytes(added)} of gradients")
    steps = [leaf.node for leaf in leaves], [total and total.node for total in earlier]
    op = Op("autograd", "backward")
    pairs = zip(leaves, earlier, strict=True)
    cleared = [leaf for leaf, total in pairs if total is None and leaf in r.autograd.cleared_bytes]
    released = sum(r.autograd.cleared_bytes[leaf] for leaf in cleared)
    r.memory.note_backward(released)
    named = {"cleared": [leaf.node for leaf in cleared]} if released >= EARLY_RELEASE_BYTES else {}
    node = TensorStep(op, (*arguments, *steps, retains), named, r.grad_mode, r.frame.origin())
    # Autograd's graph may be the only owner of a leaf that the run made.
    reals = [leaf.tensor for leaf in leaves]
    yield from _real_pass(r, totals=[total.node.owner for total in earlier if total])
    if any(real.grad is not None and storage_id(real.grad) in seeds for real in reals):
        raise _in_eager("a `.grad` shares its memory with the gradient that was passed")

    r.steps.append(node)
    nodes.note_written(r, node, [(total, total.tensor) for total in earlier if total])
    for position, (leaf, real, total) in enumerate(zip(leaves, reals, earlier, strict=True)):
        if total is not None and total.tensor is not real.grad:
            raise _in_eager("it replaces a `.grad`")
        if total is None and real.grad is not None:
            gradient = _gradient(r, node, position, real.grad)
            gradient.real = real.grad  # Python may hold no reference to it.
            r.snapshots.append(gradient)
            dispatch.set_grad(r, leaf, gradient)
    return NONE


def _gradient(r: Recorder, node: TensorStep, position: int, real: torch.Tensor) -> Tensor:
    if type(real) is not torch.Tensor or not is_dense(real):
        raise _in_eager("a gradient is sparse")
    return nodes.new_result(r, nodes.part_of(r, node, position), real)


# Around each pass, torch hands the context variables to the engine's threads.


@models(contextvars.copy_context)
def _copy_context(r: Recorder) -> Shadow:
    return Transient(contextvars.Context, r.frame.checkpoint())


def _stash(r: Recorder, key: Shadow, value: Shadow, /) -> None:
    if identical(r, value, NONE):  # as torch 2.12 ends a pass
        return _unstash(r, key)
    if not isinstance(value, Obj) or value.base is not contextvars.Context or not value.is_new:
        raise _in_eager("its context comes from outside")
    r.put(r.effects.obligations, value, True)


def _unstash(r: Recorder, key: Shadow, /) -> None:
    held = [
        made
        for made, is_due in r.effects.obligations.items()
        if is_due and made.base is contextvars.Context
    ]
    if not held:
        raise Cut(Reason.UNKNOWN_CALL, "the end of a backward pass")
    r.put(r.effects.obligations, held[-1], False)


models(torch_compat.stash_in_thread)(_stash)
models(torch_compat.unstash_from_thread)(_unstash)
