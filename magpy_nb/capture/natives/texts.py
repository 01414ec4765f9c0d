"""Regular expressions, JSON, pickles, paths and versions, mostly of what is taken as constant."""

from __future__ import annotations

import json
import os
import pickle
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch.torch_version import TorchVersion

from magpy_nb import _C, torch_compat
from magpy_nb.capture.natives.folding import attempt
from magpy_nb.capture.natives.table import models
from magpy_nb.capture.state.cuts import Transient, unmodelled
from magpy_nb.capture.state.reader import name_of_type
from magpy_nb.capture.state.recorder import Recorder
from magpy_nb.capture.state.shadows import Obj, Plain, Shadow
from magpy_nb.capture.values import classes, host
from magpy_nb.capture.values.stores import MAX_ITEMS, constant, new_dict, new_sequence

# These never give back an instance of a subclass, nor ask it anything.
OF_EXACT_TEXT = frozenset(
    getattr(str, name)
    for name in "split rsplit strip startswith endswith find count replace lower upper".split()
)
_loads, _dumps = json.loads, pickle.dumps
_SEARCHES = "match fullmatch search findall split sub subn".split()
_ON_MATCHES = "group groups start end span __getitem__".split()


def exact_text(r: Recorder, value: Shadow) -> Shadow:
    """The text of an instance of a subclass of `str`. Any other value stays as it is."""
    if isinstance(value, Obj) and not value.is_new and r.kind(value) is str:
        return r.read(str.__str__(value.real), str.__str__, value.step)
    return value


class _Match(Transient):
    __slots__ = ("match",)

    def __init__(self, r: Recorder, match: re.Match[Any]) -> None:
        super().__init__(re.Match, r.frame.checkpoint())
        self.match = match


def _constants(r: Recorder, values: Sequence[Shadow]) -> list[Any]:
    def real(value: Shadow) -> Any:
        if isinstance(value, _Match):
            return value.match
        kind = r.kind(value)
        if kind is re.Pattern or type(value.real) is re.RegexFlag:
            r.guard(_C.is_equal, value.step, value.real)
            return value.real
        if isinstance(value, Plain) and callable(value.real):
            raise unmodelled(f"a {name_of_type(value)} as a replacement")
        return host.Operands(r, pin=True)(exact_text(r, value))[0]

    return list(map(real, values))


def _model_pure(function: Any) -> None:
    @models(function)
    def _compute(r: Recorder, /, *args: Shadow, **kwargs: Shadow) -> Shadow:
        r.frame.is_tolerant = True
        result = attempt(function, tuple(kwargs), *_constants(r, [*args, *kwargs.values()]))
        if type(result) is re.Match:
            return _Match(r, result)
        return constant(r, result)


for _function in (
    *(getattr(owner, name) for owner in (re, re.Pattern) for name in _SEARCHES),
    *(getattr(re.Match, name) for name in _ON_MATCHES),
    re.escape,
):
    _model_pure(_function)


def _model_of_data(function: Any) -> None:
    """For Python whose result depends only on the plain data that it is given."""

    @models(function)
    def _compute(r: Recorder, /, *args: Shadow, **kwargs: Shadow) -> Shadow:
        values = *args, *kwargs.values()
        if any(isinstance(value, Plain) and callable(value.real) for value in values):
            raise unmodelled(f"{function.__name__}() with a function")
        r.frame.is_tolerant = True
        return host.compute(r, function, args, kwargs)


for _function in (json.dumps, os.path.join, os.path.basename, os.path.dirname):
    _model_of_data(_function)


@models(pickle.dumps)
def _pickled(r: Recorder, value: Shadow, /, *args: Shadow, **kwargs: Shadow) -> Shadow:
    """A pickle shows whether two equal parts are one object, which shadows don't know."""
    real, *options = (
        host.Operands(r, pin=True)(one)[0] for one in (value, *args, *kwargs.values())
    )
    parts = list(_remembered_parts(real))
    if len(set(map(repr, parts))) < len(parts) or any(map(callable, options)):
        raise unmodelled("this pickle")
    return Plain(attempt(_dumps, tuple(kwargs), real, *options))


def _remembered_parts(value: Any) -> Iterator[Any]:
    kind = type(value)
    if kind in (str, bytes, tuple, list, dict):
        yield value
    elif value is not None and kind not in (bool, int, float):
        raise unmodelled(f"pickling a {kind.__name__}")
    if kind in (tuple, list, dict):
        for part in (*value, *value.values()) if kind is dict else value:
            yield from _remembered_parts(part)


@models(json.loads)
def _parse(r: Recorder, text: Shadow, /) -> Shadow:
    """For settings, as in an environment variable. Data would need a record for each text."""
    if not isinstance(text, Plain) or r.kind(text) is not str or r.varies(text):
        raise unmodelled("parsing this JSON")
    if len(text.real) > MAX_ITEMS:
        raise unmodelled("parsing so much JSON")
    r.frame.is_tolerant = True
    return _parsed(r, attempt(_loads, (), r.pin(text)), host.MAX_NESTING)


def _parsed(r: Recorder, value: Any, depth: int) -> Shadow:
    if type(value) not in (dict, list):
        return Plain(value)
    if not depth:
        raise unmodelled("a deeply nested value")
    if type(value) is list:
        return new_sequence(list, [_parsed(r, item, depth - 1) for item in value])
    return new_dict(r, [(Plain(key), _parsed(r, item, depth - 1)) for key, item in value.items()])


@models(torch_compat.compare_versions)
def _compare_versions(r: Recorder, version: Shadow, other: Shadow, method: Shadow, /) -> Shadow:
    cls = r.class_of(version)
    if cls.real is not TorchVersion or classes.is_class(r, other):
        raise unmodelled("this comparison of versions")
    r.guard(_C.is_same, cls.step, TorchVersion)
    r.frame.is_tolerant = True
    text, *rest = _constants(r, [version, other, method])
    return constant(r, attempt(torch_compat.compare_versions, (), TorchVersion(text), *rest))
