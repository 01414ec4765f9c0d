"""Context variables."""

from __future__ import annotations

from contextvars import ContextVar, Token

from magpy_nb import _C
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state.cuts import Cut, unmodelled
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Obj, Shadow
from magpy_nb.ir.reasons import Reason


def _context_value(r: Recorder, variable: Obj) -> Shadow | None:
    r.recomputed.note_read(variable)
    if "<value>" not in variable.fields:
        r.touch(variable)
        real = variable.real.get(_C.MISSING)
        variable.fields["<value>"] = r.find(real, ContextVar.get, variable.step, _C.MISSING)
    return variable.fields["<value>"]


@models(ContextVar.get)
def _get(r: Recorder, variable: Obj, default: Shadow | None = None, /) -> Shadow:
    value = _context_value(r, variable) or default
    if value is not None:
        return value
    try:
        return r.read(variable.real.get(), ContextVar.get, variable.step)
    except LookupError:
        raise Cut(Reason.RAISES, "ContextVar.get()") from None


@models(ContextVar.set)
def _set(r: Recorder, variable: Obj, value: Shadow, /) -> Shadow:
    """No replay can make a token, so a trace covers a `set` only together with its `reset`."""
    token = r.begin_block(Token)
    token.fields |= {"<variable>": variable, "<old>": _context_value(r, variable)}
    token.fields["<outer>"] = variable.fields.get("<token>")
    if r.recomputed.open is None:  # A block that resets it again has changed nothing.
        r.recomputed.note_write(r, variable)
    r.put(variable.fields, "<value>", value)
    r.put(variable.fields, "<token>", token)
    r.assign(r, "must_be_distinct", True)
    return token


@models(ContextVar.reset)
def _reset(r: Recorder, variable: Obj, token: Shadow, /) -> None:
    if not isinstance(token, Obj) or variable.fields.get("<token>") is not token:
        raise unmodelled("this reset of a context variable")
    r.recomputed.note_write(r, variable if r.recomputed.open is None else token)
    r.put(variable.fields, "<value>", token.fields["<old>"])
    r.put(variable.fields, "<token>", token.fields["<outer>"])
    r.put(r.effects.obligations, token, False)
