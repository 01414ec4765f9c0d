"""A quick guess at whether a call could get at a tensor, from the names and objects in its reach.

Code that can't is run with the hook off, and never watched. A wrong guess costs speed alone, and
the next call gets a new one. Nothing here calls the user's code.
"""

from __future__ import annotations

import collections
import dis
import functools
import gc
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from magpy_nb import _C
from magpy_nb.capture.code.bytecode.dialect import LAZY_IMPORT, NAME_SHIFTS
from magpy_nb.capture.code.libraries import Library, is_installed, library_of
from magpy_nb.ir.frames import CODE, GLOBALS, NAMES, SLOTS, Suspended

MAX_OBJECTS = 3000
# Of a long container, these many at each end are looked at, and one of each type among the next.
END_ITEMS, TYPED_ITEMS = 16, 500

_ATOMS = frozenset(map(id, (int, float, str, bytes, bool, complex, type(None), range)))
_CONTAINERS: tuple[Any, ...] = dict, list, tuple, set, frozenset, collections.deque
# Through these, code gets at anything.
_WILD_NAMES = frozenset("eval exec globals locals vars get_ipython __import__ modules".split())
_STORES = "STORE_NAME", "STORE_GLOBAL"
_NAMING = {dis.opmap[name]: name for name in (*_STORES, "LOAD_NAME", "LOAD_GLOBAL", "IMPORT_NAME")}
_MODULE, _MRO, _DICT = (vars(type)[name].__get__ for name in ("__module__", "__mro__", "__dict__"))


class _FoundError(Exception):
    """Something of torch's is in reach, or there is no telling."""


def may_reach_tensors(frame: Suspended, has_run: bool) -> bool:
    """Once the code has run, the variables that it assigns to say what it has come across."""
    code, names = frame[CODE], frame[GLOBALS]
    seen: dict[int, Any] = {id(names): names}
    try:
        pending = [*_named_by(code, names), frame[NAMES], *frame[SLOTS:]]
        if has_run:
            pending += (dict.get(names, name) for how, name in _naming(code) if how in _STORES)
        while pending:
            value = pending.pop()
            if id(type(value)) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                if len(seen) > MAX_OBJECTS:
                    return True
                pending += _parts(value)
    except (_FoundError, RuntimeError):  # Another thread may resize a container.
        return True
    return False


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        is_own = _library(dict.get(value.__globals__, "__name__")) is Library.OTHER
        return [*held, *_named_by(value.__code__, value.__globals__)] if is_own else held
    if kind is BuiltinFunctionType:
        _library(value.__module__)
        return [value.__self__]
    if kind is LAZY_IMPORT:
        raise _FoundError
    if kind is weakref.ref:
        return [value()]
    if _C.is_subtype(kind, ModuleType):
        names = _C.instance_dict(value)
        is_own = _library(names.get("__name__")) is Library.OTHER
        return [one for name, one in names.items() if name != "__builtins__"] if is_own else ()
    if _C.is_subtype(kind, type):
        is_own = _library(_module_of(value)) is Library.OTHER
        return [_MRO(value), *_DICT(value).values()] if is_own else ()
    if kind is FrameType or _library(_module_of(kind)) is Library.SEALED:
        return ()
    for base in _CONTAINERS:
        if _C.is_subtype(kind, base) and base.__len__(value) > 2 * END_ITEMS:
            return [kind, *_sample(value, base)]
    return [kind, *gc.get_referents(value)]


def _sample(container: Any, base: Any) -> Iterator[Any]:
    if base is dict:
        ends = [iter(dict.values(container)), reversed(dict.values(container))]
    else:
        ends = [base.__iter__(container)]
        ends += [base.__reversed__(container)] if hasattr(base, "__reversed__") else []
    for end in ends:
        yield from itertools.islice(end, END_ITEMS)
        yield from {id(type(item)): item for item in itertools.islice(end, TYPED_ITEMS)}.values()


def _named_by(code: CodeType, names: dict[str, Any]) -> Iterator[Any]:
    if not _WILD_NAMES.isdisjoint(code.co_names):
        raise _FoundError
    assigned: set[str] = set()
    for action, name in _naming(code):
        if action in _STORES:
            assigned.add(name)
        elif action != "IMPORT_NAME":
            yield None if name in assigned else dict.get(names, name)
        elif _library(name) is Library.OTHER:
            if name not in sys.modules:
                raise _FoundError
            yield sys.modules[name]
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _named_by(constant, names)


def _naming(code: CodeType) -> Iterator[tuple[str, str]]:
    """A listing would take a hundred times as long."""
    raw, high = code.co_code, 0
    for opcode, low in zip(raw[::2], raw[1::2], strict=True):
        if (action := _NAMING.get(opcode)) is not None:
            yield action, code.co_names[(high | low) >> NAME_SHIFTS.get(action, 0)]
        high = (high | low) << 8 if opcode == dis.EXTENDED_ARG else 0


def _module_of(cls: type) -> object:
    try:
        return _MODULE(cls)
    except AttributeError:
        return None


def _library(module: object) -> Library:
    library = library_of(module)
    if library is Library.OTHER and type(module) is str:
        library = _installed_library(module.partition(".")[0], len(sys.modules))
    if library is Library.TENSORS:
        raise _FoundError
    return library


@functools.lru_cache(maxsize=256)
def _installed_library(root: str, modules_loaded: int) -> Library:
    """One is too large to search, so it goes by whether any of its modules has imported torch."""
    package = sys.modules.get(root)
    if type(package) is not ModuleType or not is_installed(str(vars(package).get("__file__"))):
        return Library.OTHER
    for name, module in sys.modules.copy().items():
        is_part = name.partition(".")[0] == root and _C.is_subtype(type(module), ModuleType)
        if is_part and any(map(_is_torchs, _C.instance_dict(module).copy().values())):
            return Library.TENSORS
    return Library.STANDARD


def _is_torchs(value: Any) -> bool:
    if _C.is_subtype(type(value), ModuleType):
        module = _C.instance_dict(value).get("__name__")
    else:
        module = _module_of(value if _C.is_subtype(type(value), type) else type(value))
    return type(module) is str and module.partition(".")[0] == "torch"
