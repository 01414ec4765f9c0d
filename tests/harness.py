"""Runs a program twice, plainly and under the JIT, and demands that nobody could tell.

A program is source that defines `run()`. Between calls, a test may change its globals with more
source. Falling back to plain Python would pass any comparison, so tests also state the counts.
"""

import collections
import contextlib
import enum
import functools
import io
import itertools
import linecache
import math
import random
import textwrap
import traceback
import types

import torch

import magpy_nb

PRELUDE = """\
import collections, contextlib, dataclasses, enum, functools, itertools, math, operator, os, types
import torch
import torch.nn.functional as F
from torch import nn
x = torch.arange(4.0)
"""
_numbers = itertools.count()


def compile_source(source):
    """With a file name of its own and readable lines, as a notebook's cell has."""
    source, name = textwrap.dedent(source), f"<program {next(_numbers)}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    return compile(source, name, "exec")


def define(source):
    """The globals of a program that runs on one side only."""
    names = {"__name__": "program"}
    exec(compile_source(PRELUDE + textwrap.dedent(source)), names)
    return names


class Side:
    def __init__(self, wrap):
        self.names = {"__name__": "program"}
        self.wrap = wrap
        self.random_state = (
            torch.Generator().manual_seed(0).get_state(),
            random.Random(0).getstate(),
        )
        is_on_gpu = torch.get_default_device().type == "cuda"
        self.gpu_states = [torch.Generator("cuda").manual_seed(0).get_state()] if is_on_gpu else []

    def observe(self, action):
        torch.set_rng_state(self.random_state[0])
        random.setstate(self.random_state[1])
        for state in self.gpu_states:
            torch.cuda.set_rng_state(state)
        printed, result, error = io.StringIO(), None, None
        with contextlib.redirect_stdout(printed), torch.enable_grad():
            try:
                result = action()
            except Exception as raised:
                if isinstance(raised, magpy_nb.errors.InternalError):
                    raise
                stack = traceback.extract_tb(raised.__traceback__)
                ours = [(f.name, f.lineno) for f in stack if f.filename.startswith("<program")]
                error = type(raised).__name__, str(raised), ours
            grad_mode = torch.is_grad_enabled()
        self.random_state = torch.get_rng_state(), random.getstate()
        self.gpu_states = [torch.cuda.get_rng_state() for _ in self.gpu_states]
        names = {name: value for name, value in self.names.items() if not name.startswith("_")}
        return {
            "error": error,
            "printed": printed.getvalue(),
            "grad mode": grad_mode,
            "random state": (self.random_state[0].tolist(), self.random_state[1]),
            "random state of the GPU": [state.tolist() for state in self.gpu_states],
            "values": describe((result, names), {}),
        }


class Pair:
    """One program, on a plain side and a compiled side."""

    def __init__(self, source, backend="eager", wait=True, **options):
        jit = functools.partial(magpy_nb.compile, backend=backend, wait=wait, **options)
        self.plain, self.jitted = Side(lambda function: function), Side(jit)
        self.error = None
        self.change(PRELUDE)
        self.change(source)

    def change(self, source):
        code = compile_source(source)
        self._compare(lambda side: exec(code, side.names))
        assert self.error is None
        return self

    def run(self, times=3, raises=None):
        for _ in range(times):
            self._compare(lambda side: side.wrap(side.names["run"])())
            assert (self.error and self.error[0]) == (raises and raises.__name__), self.error
        return self

    def expect(self, hits, graphs=1, breaks=0):
        expected = {"hits": hits, "graphs": graphs, "breaks": breaks}
        assert counts() == expected, (counts(), explanations())
        return self

    def _compare(self, action):
        plain = self.plain.observe(lambda: action(self.plain))
        jitted = self.jitted.observe(lambda: action(self.jitted))
        for aspect in plain:
            assert jitted[aspect] == plain[aspect], _difference(
                plain[aspect], jitted[aspect], aspect
            )
        self.error = plain["error"]


def _difference(plain, jitted, path):
    if (
        isinstance(plain, tuple | list)
        and type(jitted) is type(plain)
        and len(plain) == len(jitted)
    ):
        at = next(at for at in range(len(plain)) if plain[at] != jitted[at])
        first = plain[1][0] if plain[0] == "tuple" and plain[1] else None
        is_named = type(first) is tuple and first[0] == "str"
        label = f".{plain[1][0][1]}" if is_named else f"[{at}]" if type(plain) is list else ""
        return _difference(plain[at], jitted[at], path + label)
    return f"{path}: {plain!r:.200} in plain Python, {jitted!r:.200} under the JIT"


def check(source, hits=2, graphs=1, breaks=0):
    """Three runs: by default, a capture and two replays of one graph."""
    return Pair(source).run().expect(hits, graphs, breaks)


def counts():
    stats = magpy_nb.stats()
    return {"hits": stats.hits, "graphs": stats.graphs, "breaks": stats.breaks}


def explanations():
    log = magpy_nb.stats()._log
    return [miss.explanation for miss in log.recent_misses] + [b.message for b in log.breaks]


def describe(value, seen):
    """Plain data that is equal for two values if their structure and their sharing are."""
    kind = type(value)
    if kind is float:
        return repr(value) if not math.isfinite(value) or not value else float(f"{value:.6g}")
    if value is None or kind in (bool, int, complex, str, bytes, range, slice, torch.Size):
        return kind.__name__, value
    if isinstance(value, enum.Enum | torch.dtype | torch.device):
        return repr(value)
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return value.__name__
    if isinstance(value, tuple):
        return kind.__name__, [describe(item, seen) for item in value]
    if id(value) in seen:
        return "again", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    return kind.__name__, _contents(value, seen)


def _contents(value, seen):
    if isinstance(value, torch.Tensor):
        return _tensor(value, seen)
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        is_ours = value.__code__.co_filename.startswith("<program")
        parts = value.__defaults__, value.__kwdefaults__, value.__annotations__, tuple(cells)
        return value.__qualname__, describe(parts, seen) if is_ours else None
    parts = []
    if isinstance(value, dict):
        parts += (
            dict.items(value) if not isinstance(value, collections.OrderedDict) else value.items()
        )
    elif isinstance(value, list | collections.deque):
        parts += value
    elif isinstance(value, set | frozenset):
        parts += sorted(value, key=repr)
    parts += [getattr(value, name, "<empty>") for name in getattr(type(value), "__slots__", ())]
    if type(value).__module__ in ("program", "types") or isinstance(value, torch.nn.Module):
        attributes = (
            object.__getattribute__(value, "__dict__") if "__dict__" in dir(type(value)) else {}
        )
        parts += [item for item in attributes.items() if "hook" not in item[0]]
    return describe(tuple(parts), seen)


def _tensor(tensor, seen):
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.layout is not torch.strided:
            return describe(tensor.to_dense(), seen)
        storage = seen.setdefault(("storage", tensor.untyped_storage()._cdata), (len(seen), tensor))
        grad = tensor.grad if tensor.is_leaf else None
        layout = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        version = None if tensor.is_inference() else tensor._version
        autograd = version, tensor.requires_grad, tensor.is_leaf, tensor.is_inference(), grad
        return storage[0], describe((layout, autograd, tensor.tolist(), vars(tensor)), seen)
