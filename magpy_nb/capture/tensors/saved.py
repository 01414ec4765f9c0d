"""What a custom Function's `backward` reads from `ctx.saved_tensors`."""

from __future__ import annotations

from magpy_nb.capture.autograd import subgraphs
from magpy_nb.capture.state.contexts import Context
from magpy_nb.capture.state.cuts import Cut
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import WAIT, Run, Shadow, Tensor
from magpy_nb.capture.values.stores import new_sequence
from magpy_nb.ir.reasons import Reason


def unpack(r: Recorder, context: Context, tail: bool) -> Run[Shadow]:
    if not tail or context.unpacked is None:
        raise Cut(Reason.CUSTOM_FUNCTION)
    reals = yield WAIT
    # Autograd makes a saved result anew, and hands any other tensor back.
    unpacked = [
        subgraphs.parameter(r, real, saved.node)
        if isinstance(saved, Tensor) and saved.reference() is not real
        else saved
        for saved, real in zip(context.saved, reals, strict=True)
    ]
    context.unpacked.append([one for one in unpacked if isinstance(one, Tensor)])
    return new_sequence(tuple, unpacked)
