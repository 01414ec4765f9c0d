"""Single numbers from the generators of `random` and NumPy.

A replay draws them from a copy of the generator, so a failed guard leaves nothing to take back.
The same draws from the real one are its effects.
"""

from __future__ import annotations

import copy
import functools
import operator
import random
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from magpy_nb import _C
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.objects import attributes, calls
from magpy_nb.capture.state.cuts import Cut, DrawCut
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import FLOATS, INTEGERS, Obj, Plain, Run, Shadow
from magpy_nb.capture.values.stores import namespace
from magpy_nb.ir.reasons import Reason
from magpy_nb.ir.steps import Kind, Step
from magpy_nb.policy.widening import CONSTANTS

_OF_INTEGERS = "randint randrange getrandbits".split()
_COUNTING = (*_OF_INTEGERS, "integers", "choice", "binomial")
_OF_NUMBERS = """
    random uniform triangular gauss normalvariate lognormvariate expovariate gammavariate
    betavariate
""".split()
# How many arguments each takes before the one that asks for an array.
_NUMPYS = {"random": 0, "standard_normal": 0, "uniform": 2, "normal": 2, "beta": 2, "binomial": 2}
_LEGACY = {**_NUMPYS, "rand": 0, "randn": 0, "random_sample": 0, "randint": 2, "choice": 1}
# `gauss` makes two numbers at a time, and keeps the second in this attribute.
_KEPT = "gauss_next"


class _Copier(threading.local):
    """Of one of NumPy's generators. A new one takes long to seed, so each thread keeps its own."""

    spare: Any = None

    def copy_of(self, generator: Any) -> Any:
        if self.spare is None:
            self.spare = copy.deepcopy(generator)
        elif type(generator) is np.random.RandomState:
            self.spare.set_state(generator.get_state(legacy=False))
        else:
            self.spare.bit_generator.state = generator.bit_generator.state
        return self.spare


def _copy_of(generator: random.Random) -> random.Random:
    if len(vars(generator)) != 1:
        raise TypeError("one of its methods may have been replaced")
    made = random.Random.__new__(random.Random)
    made.setstate(generator.getstate())
    return made


def _draw(
    r: Recorder, method: Callable[..., Any], owner: Shadow, args: tuple[Shadow, ...], tail: bool
) -> Plain:
    name = f"{method.__name__}()"
    is_wide = not _has_few_values(method, args)
    cut = functools.partial(DrawCut if is_wide else Cut, Reason.UNKNOWN_CALL, name)
    kind = type(owner.real) if isinstance(owner, Obj) else None
    kinds = INTEGERS if method.__name__ in _OF_INTEGERS else (*INTEGERS, *FLOATS)
    is_known = kind in (random.Random, np.random.RandomState, np.random.Generator)
    # Before any op, a cut costs less than the copy does.
    is_midway = r.operations or any(frame.open_loops for frame in r.frame.chain())
    if not (is_known and is_midway and tail) or r.autograd.is_in_backward:
        raise cut()
    if not all(r.kind(arg) in kinds and not (arg.step and arg.step.late) for arg in args):
        raise cut()
    assert isinstance(owner, Obj) and owner.step is not None
    copy_of: Any = _copy_of if kind is random.Random else _Copier().copy_of
    try:
        real = method(trial := copy_of(owner.real), *(arg.real for arg in args))
    except Exception:
        raise cut() from None
    if type(real) not in (*INTEGERS, *FLOATS):
        raise cut()
    if owner not in r.memos.generators:
        r.guard(_C.has_type, owner.step, kind)
        _guard_own_state(r, owner, name)
        r.memos.generators[owner] = copied = Step(Kind.HOST, copy_of, (owner.step,))
        r.read_paths[copied] = r.path_of(owner.step)
    operands = tuple(map(r.operand, args))
    r.steps.append(step := Step(Kind.HOST, method, (r.memos.generators[owner], *operands), name))
    r.push(r.effects.calls, (method, owner.step, *operands))
    r.drawn.add(step)
    if is_wide:
        r.wide_draws.add(step)
    if method is random.Random.gauss:
        _note_kept_number(r, owner, trial)
    r.frame.is_tolerant = True
    return Plain(real, step, is_volatile=True)


def _has_few_values(method: Callable[..., Any], args: tuple[Shadow, ...]) -> bool:
    """Then each is worth a record, as an axis or a number of quarter turns is."""
    bounds = [arg.real for arg in args[:2] if type(arg.real) in INTEGERS]
    if method.__name__ not in _COUNTING or not bounds:
        return False
    return bool(max(bounds) - (min(bounds) if len(bounds) > 1 else 0) <= CONSTANTS)


def _guard_own_state(r: Recorder, owner: Obj, name: str) -> None:
    """Each generator gets a copy of its own, but two of NumPy's may share their source of bits."""
    if type(owner.real) is not random.Random:
        bits = r.read(owner.real._bit_generator, getattr, owner.step, "_bit_generator")
        if not isinstance(bits, Obj) or bits in r.distinct:
            raise Cut(Reason.UNKNOWN_CALL, name)
        r.touch(bits)
    r.touch(owner)
    r.assign(r, "must_be_distinct", True)


def _note_kept_number(r: Recorder, owner: Obj, trial: random.Random) -> None:
    """The run may read that attribute. If it has written to it, the copy knows nothing of that."""
    copied = r.memos.generators[owner]
    entries = namespace(r, attributes.attributes_of(r, owner) or owner)
    if _KEPT in entries.written:
        source = entries.written[_KEPT][1].step
        if source is None or source.args != (copied, _KEPT):
            raise Cut(Reason.UNKNOWN_CALL, "gauss()")
    r.steps.append(step := Step(Kind.HOST, getattr, (copied, _KEPT)))
    r.drawn.add(step)
    entries.set(r, Plain(_KEPT), Plain(getattr(trial, _KEPT), step, is_volatile=True))


def _model_method(method: Callable[..., Any], most: int) -> None:
    @models(method)
    def model(r: Recorder, owner: Shadow, /, *args: Shadow, _tail: bool, **named: Shadow) -> Plain:
        return _draw(r, method, owner, args, _tail and len(args) <= most and not named)


def _model_function(function: Any, most: int) -> None:
    """It is a native method of a generator that its module keeps."""
    method = getattr(type(function.__self__), function.__name__)

    @models(function)
    def model(r: Recorder, /, *args: Shadow, _tail: bool, **named: Shadow) -> Plain:
        owner = r.read(function.__self__, getattr, function, "__self__")
        return _draw(r, method, owner, args, _tail and len(args) <= most and not named)


@models(random.Random.choice)
def _choice(r: Recorder, owner: Shadow, items: Shadow, /, *, _tail: bool) -> Run[Shadow]:
    """It draws as `randrange` does."""
    if r.class_of(items).real not in (list, tuple):
        raise Cut(Reason.UNKNOWN_CALL, "choice()")
    length = yield from calls.call(r, Plain(len), [items])
    index = _draw(r, random.Random.randrange, owner, (length,), _tail)
    return (yield from calls.call(r, Plain(operator.getitem), [items, index]))


for _name in (*_OF_INTEGERS, *_OF_NUMBERS):
    _model_method(getattr(random.Random, _name), most=3)
for _name, _most in (_NUMPYS | {"integers": 2}).items():
    _model_method(getattr(np.random.Generator, _name), _most)
for _name, _most in _LEGACY.items():
    _model_method(getattr(np.random.RandomState, _name), _most)
    _model_function(getattr(np.random, _name), _most)
_model_function(random.random, most=0)
_model_function(random.getrandbits, most=1)
