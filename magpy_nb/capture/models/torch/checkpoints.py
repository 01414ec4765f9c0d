"""`torch.utils.checkpoint`. Its function's ops are nodes like any others, marked with their block.

The monitor follows torch's Python as far as the generator that switches the saved-tensor hooks.
"""

from __future__ import annotations

import inspect
import types

import torch.utils.checkpoint as module

from magpy_nb import _C, torch_compat
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import calls
from magpy_nb.capture.state.builder import Builder
from magpy_nb.capture.state.cuts import Cut, Raised
from magpy_nb.capture.state.recomputed import Block
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import NONE, Obj, Run, Shadow
from magpy_nb.capture.values.iterators import Item, Iterator
from magpy_nb.capture.values.stores import namespace
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, TensorStep

_CHECKPOINT = module.checkpoint
_NOT_WITHIN = ("autograd", "function", "mode")
# The values of its options for which the op does the same.
_OPTIONS = {
    "determinism_check": ("default", "none"),
    "debug": (False,),
    "early_stop": (True,),
    "respect_saved_tensors_hooks": (None,),
}


def _in_eager(why: str) -> Cut:
    return Cut(Reason.CHECKPOINT, why)


@models(_CHECKPOINT)
def _checkpoint(r: Recorder, /, *args: Shadow, **kwargs: Shadow) -> Run[Shadow]:
    """As no tail call, so that no trace ends while the hooks are on."""
    torch_compat.CHECKPOINTS.require()
    if args and r.pin(kwargs.get("use_reentrant", NONE)) is not False:
        raise _in_eager("`use_reentrant` is not False")
    if r.grad_mode and r.feedback.checkpoint_obstacle is not None:
        raise _in_eager(r.feedback.checkpoint_obstacle)
    if r.autograd.transforms.depth:
        raise Cut(Reason.TRANSFORM, "it holds a checkpoint")
    if r.autograd.is_in_backward:
        raise Cut(Reason.CUSTOM_FUNCTION)
    try:
        return (yield from calls.call_function(r, r.outside[id(_CHECKPOINT)], args, kwargs, False))
    except Raised:
        raise Cut(Reason.RAISES, "checkpoint()") from None


@models(torch_compat.checkpoint_steps)
def _steps(r: Recorder, /, *args: Shadow, **kwargs: Shadow) -> Shadow:
    if r.frame.resumed_at is None or r.frame.globals.real is not vars(module):
        raise _in_eager("it is not called by its own name")
    r.require_no_default_device("checkpoint()")
    given = inspect.signature(torch_compat.checkpoint_steps).bind(*args, **kwargs).arguments
    for name, known in _OPTIONS.items():
        if name in given and r.pin(given[name]) not in known:
            raise _in_eager(f"it is given `{name}`")
    if given["context_fn"].real is not module.noop_context_fn:
        raise _in_eager("it is given `context_fn`")
    r.guard(_C.is_same, given["context_fn"].step, module.noop_context_fn)
    for name in torch_compat.CHECKPOINT_OVERRIDES:
        if r.pin(namespace(r, r.frame.globals).named(r, name) or NONE) is not None:
            raise _in_eager("its options are set globally")
    return _Steps(r, keeps_draws=bool(r.pin(given["preserve_rng_state"])))


class _Steps(Iterator):
    """It is advanced once before the function runs, and once after."""

    __slots__ = ("first_change", "first_effect", "first_step", "keeps_draws", "records")

    def __init__(self, r: Recorder, keeps_draws: bool) -> None:
        super().__init__(r, types.GeneratorType)
        self.keeps_draws, self.records = keeps_draws, r.grad_mode
        self.first_step, self.first_change = len(r.steps), len(r.changes)
        self.first_effect = len(r.effects.calls)

    def advance(self, r: Recorder) -> Item:
        yield from ()
        r.frame.is_tolerant = True
        if self.records and self.position:
            self._close(r)
        elif self.records:
            r.recomputed.refuse("it is inside another")
            r.assign(r.recomputed, "open", Block())
        return None if self._move(r) else NONE

    def rebuild(self, escape: Builder) -> None:
        return None

    def _close(self, r: Recorder) -> None:
        block, steps = r.recomputed.open, r.steps[self.first_step :]
        assert block is not None
        # Iterators move, and tensors are reshaped, by assignments to their shadows.
        assigned = (one[1] for one in r.changes[self.first_change :] if one[0] is setattr)
        if (
            len(r.effects.calls) > self.first_effect
            or not r.grad_mode
            or any(is_due and one.born > self.born for one, is_due in r.effects.obligations.items())
            or any(isinstance(one, Obj) and one.born < self.born for one in assigned)
        ):
            raise _in_eager("its function has an effect")
        if any(step.late and step.kind is Kind.GUARD for step in steps):
            raise _in_eager("its function reads a tensor's values")
        nodes = [step for step in steps if isinstance(step, TensorStep)]
        made = set(nodes)
        for node in nodes:
            self._check(node, made)
        r.assign(r.recomputed, "open", None)
        if any(node.grad_fn_name for node in nodes):
            r.push(r.recomputed.blocks, block)
            for node in nodes:
                node.block = block.born

    def _check(self, node: TensorStep, made: set[TensorStep]) -> None:
        if node.function.namespace in _NOT_WITHIN:
            raise _in_eager("its function switches autocast, or holds a Function or a pass")
        if node.sized_at:
            raise _in_eager("its function reads a tensor's values")
        if node.random_device and not self.keeps_draws:
            raise _in_eager("it is given `preserve_rng_state`")
        if node.random_device and node.random_device.type != "cpu":
            raise _in_eager("its function draws random numbers on a GPU")
        changes_flag = node.function.name == "requires_grad_" and node.args[0].owner not in made
        if changes_flag or not made.issuperset(node.writes):
            raise _in_eager("its function writes to a tensor that it has not made")
