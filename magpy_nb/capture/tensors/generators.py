"""An op's `generator=`. The graph draws from a copy, and an effect moves the real one on."""

from __future__ import annotations

from typing import Any

import torch

from magpy_nb import _C
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Obj
from magpy_nb.ir.graph import RESUME, STATE_OF, Op
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.ir.steps import Kind, Step, TensorStep

_CPU = torch.device("cpu")
_DEVICE = _C.class_entry(torch.Generator, "device")


def operand(r: Recorder, op: Op, generator: Obj) -> TensorStep | None:
    """None stands for the default generator."""
    has_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    is_on_cpu = not generator.is_new and generator.real.device == _CPU
    if not is_on_cpu or has_gpu or r.feedback.cuts_generators:
        raise Cut(Reason.TENSOR_OP, f"{op.name}() of this Generator")
    is_default = generator.real is torch.default_generator
    if r.expect(is_default, _C.is_same, generator.step, torch.default_generator):
        return None
    r.recomputed.refuse("its function is given a Generator")
    if r.autograd.is_in_backward:
        raise Cut(Reason.CUSTOM_FUNCTION)
    if generator not in r.effects.generators:
        r.guard(_C.is_equal, Step(Kind.HOST, _C.field, (generator.step, _DEVICE)), _CPU)
        r.touch(generator)
        r.assign(r, "must_be_distinct", True)
        state = Step(Kind.HOST, torch.Generator.get_state, (generator.step,))
        r.put(r.inputs, state, torch.Generator.get_state(generator.real))
        state.spec = TensorSpec.of(r.inputs[state])
        r.steps.append(copy := TensorStep(RESUME, (state,), {}, r.grad_mode, r.frame.origin()))
        r.put(r.effects.generators, generator, (copy, len(r.effects.calls)))
        r.push(r.effects.calls, (torch.Generator.set_state, generator.step, state))
    return r.effects.generators[generator][0]


def note_draw(r: Recorder, node: TensorStep) -> None:
    """After an op, which may have been given such a copy."""
    copy: Any = node.kwargs.get("generator")
    for generator, (known, effect) in r.effects.generators.items():
        if known is copy:
            state = TensorStep(STATE_OF, (copy,), {}, node.grad_enabled, node.origin)
            state.spec, state.is_incidental = copy.args[0].spec, True
            r.steps.append(state)
            r.changes.append((r.effects.calls.__setitem__, effect, r.effects.calls[effect]))
            r.effects.calls[effect] = torch.Generator.set_state, generator.step, state
