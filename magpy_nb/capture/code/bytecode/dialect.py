"""How this version of CPython spells each step, and the one name that handlers know it by."""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import sys
import types
from collections.abc import Iterator
from types import CodeType
from typing import Any, TypeVar

from magpy_nb.capture.code.bytecode.raw import Raw, new_raw

T = TypeVar("T")

_IS_311 = sys.version_info < (3, 12)
_SINCE_313 = sys.version_info >= (3, 13)
_SINCE_314 = sys.version_info >= (3, 14)
_SINCE_315 = sys.version_info >= (3, 15)

# These do nothing that a shadow frame has to follow, and most send no event.
_SILENT = frozenset({"RESUME", "END_FOR", "NOT_TAKEN"})
# Each run is one step. No frame is suspended within it, and so no probe can split it.
_RUNS = [
    ["KW_NAMES", "PRECALL", "CALL"],
    ["KW_NAMES", "CALL"],
    ["PRECALL", "CALL"],
    ["LOAD_CONST", "CALL_KW"],
    ["TO_BOOL", "POP_JUMP_IF_FALSE"],
    ["TO_BOOL", "POP_JUMP_IF_TRUE"],
    ["TO_BOOL", "UNARY_NOT"],
    ["COPY", "LOAD_SPECIAL", "SWAP", "SWAP", "LOAD_SPECIAL", "CALL"],
    *(["MAKE_FUNCTION", *["SET_FUNCTION_ATTRIBUTE"] * count] for count in (4, 3, 2, 1)),
]
_RUNS_FROM = {first: [run for run in _RUNS if run[0] == first] for first, *_ in _RUNS}

_SYNONYMS = {
    "CALL_KW": "CALL",
    "JUMP_FORWARD": "JUMP",
    "JUMP_BACKWARD": "JUMP",
    "JUMP_BACKWARD_NO_INTERRUPT": "JUMP",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_CLOSURE": "LOAD_FAST",
    "LOAD_SMALL_INT": "LOAD_VALUE",
    **{
        f"POP_JUMP_{direction}_IF_{test}": sys.intern(f"POP_JUMP_IF_{test}")
        for direction in ("FORWARD", "BACKWARD")
        for test in ("TRUE", "FALSE", "NONE", "NOT_NONE")
    },
}
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_FIXED: dict[str, tuple[str, Any]] = {
    # Whether `__exit__` takes two slots, as a callee does.
    "BEFORE_WITH": ("BEFORE_WITH", False),
    "WITH_EXCEPT_START": ("WITH_EXCEPT_START", _SINCE_314),
    "FORMAT_SIMPLE": ("FORMAT_VALUE", 0),
    "FORMAT_WITH_SPEC": ("FORMAT_VALUE", 4),
    "LOAD_ASSERTION_ERROR": ("LOAD_VALUE", AssertionError),
    "SEND": ("SEND", not _IS_311),  # whether END_SEND removes the receiver
}
_INTRINSICS = {1: "PRINT_EXPR", 2: "IMPORT_STAR", 5: "UNARY_POSITIVE", 6: "LIST_TO_TUPLE"}
_NAMED = frozenset(dis.opname[opcode] for opcode in dis.hasname)
_OPERATORS = [symbol for _, symbol in vars(dis)["_nb_ops"]]
_COMPARISON_SHIFT = 5 if _SINCE_313 else 0 if _IS_311 else 4
_COERCES = 16 if _SINCE_313 else 0
HAS_SHORTCUTS = _SINCE_313  # of those that `rewrites` undoes
# On the stack, 3.15 has an index above each iterator. In a frame that we read, that slot is empty.
ITERATOR_SLOTS = 2 if _SINCE_315 else 1
# The low bits of these instructions' arguments are flags, and the rest is the index of a name.
NAME_SHIFTS = {"LOAD_GLOBAL": 1, "IMPORT_NAME": 2 if _SINCE_315 else 0}
# What a name holds until its `lazy import` has run.
LAZY_IMPORT = getattr(types, "LazyImportType", None)
# Most steps are one of these, whose name and argument need no work.
AS_THEY_ARE = frozenset(
    "LOAD_FAST STORE_FAST LOAD_CONST LOAD_DEREF POP_TOP PUSH_NULL RETURN_VALUE".split()
)


def first_raw(raws: list[Raw]) -> int:
    """The position of the RESUME at which the code starts, or its generator does."""
    names = [raw.name for raw in raws]
    made = names.index("RETURN_GENERATOR") if "RETURN_GENERATOR" in names else 0
    return names.index("RESUME", made)


def starts_with_iterator(code: CodeType) -> bool:
    """In 3.15, calling a generator expression leaves the iterator of its argument on its stack."""
    is_generator = code.co_flags & inspect.CO_GENERATOR
    return _SINCE_315 and bool(is_generator) and code.co_varnames[:1] == (".0",)


def steps(raws: list[Raw], first: int) -> Iterator[tuple[int, int]]:
    """The positions of the first and the last raw instruction of each step, from `first` on."""
    targets, names = {raw.target for raw in raws}, [raw.name for raw in raws]
    at, count = first, len(raws)
    while at < count:
        name, end = names[at], at + 1
        for run in _RUNS_FROM.get(name, ()):
            stop = at + len(run)
            if names[at:stop] == run and targets.isdisjoint(raws[end:stop]):
                end = stop
                break
        # What follows END_FOR drops the iterator, which the step for FOR_ITER has done.
        if name not in _SILENT and not (_SINCE_313 and names[at - 1] == "END_FOR"):
            yield at, end - 1
        at = end


def normalise(code: CodeType, run: list[Raw]) -> list[tuple[str, Any]]:
    """The name and argument of a step, or of both halves of a superinstruction."""
    raw = run[-1]
    if raw.name in _PAIRS:
        return list(zip(_PAIRS[raw.name], divmod(raw.arg, 16), strict=True))
    return [_FIXED.get(raw.name) or _normalise(code, run)]


def _normalise(code: CodeType, run: list[Raw]) -> tuple[str, Any]:
    first, last = run[0], run[-1]
    name, arg = _SYNONYMS.get(last.name, last.name), last.arg
    if first.name == "MAKE_FUNCTION":
        return first.name, functools.reduce(operator.or_, (raw.arg for raw in run))
    if name == "CALL" and first.name == "COPY":
        is_plain = vars(dis)["_special_method_names"][run[1].arg] == "__exit__"
        return "BEFORE_WITH" if is_plain else "BEFORE_ASYNC_WITH", True
    if name == "CALL":
        has_names = first.name in ("KW_NAMES", "LOAD_CONST")
        return name, (arg, code.co_consts[first.arg] if has_names else ())
    if name == "CALL_FUNCTION_EX":
        return name, _SINCE_314 or bool(arg & 1)  # whether there is a slot for keywords
    if name == "CALL_INTRINSIC_1":
        return _INTRINSICS.get(arg, name), None
    if name == "LOAD_COMMON_CONSTANT":
        return "LOAD_VALUE", vars(dis)["_common_constants"][arg]
    if name == "LOAD_GLOBAL":
        return name, (code.co_names[arg >> 1], bool(arg & 1))
    if name == "IMPORT_NAME" and _SINCE_315:
        return "IMPORT_LAZILY" if arg & 1 else name, code.co_names[arg >> NAME_SHIFTS[name]]
    if name == "LOAD_SUPER_ATTR":
        return name, (code.co_names[arg >> 2], bool(arg & 1), bool(arg & 2))
    if name == "LOAD_ATTR" and not _IS_311:
        return "LOAD_METHOD" if arg & 1 else name, code.co_names[arg >> 1]
    if name == "COMPARE_OP":
        symbol = dis.cmp_op[arg >> _COMPARISON_SHIFT]
        return "COMPARE_TO_BOOL" if coerces_to_bool(last) else name, symbol
    if name == "BINARY_OP":
        return ("BINARY_SUBSCR", None) if _OPERATORS[arg] == "[]" else (name, _OPERATORS[arg])
    return name, code.co_names[arg] if name in _NAMED else arg


def coerces_to_bool(comparison: Raw) -> bool:
    return bool(comparison.arg & _COERCES)


def without_coercion(comparison: Raw) -> int:
    return comparison.arg & ~_COERCES


def destination(raw: Raw) -> Raw | None:
    """Where it may jump. END_ASYNC_FOR points back to its loop, but never goes there."""
    return None if raw.name == "END_ASYNC_FOR" else raw.target


def jump_if_false(target: Raw) -> list[Raw]:
    """Pops any object, and tests its truth."""
    jump = new_raw("POP_JUMP_FORWARD_IF_FALSE" if _IS_311 else "POP_JUMP_IF_FALSE", beside=target)
    jump.target = target
    before = [new_raw("TO_BOOL", beside=target)] if _SINCE_313 else []
    after = [new_raw("NOT_TAKEN", beside=target)] if _SINCE_314 else []
    return [*before, jump, *after]


def keep_hooked(raw: Raw, empty_tuple: int) -> list[Raw]:
    """The same instruction, starting with `raw`, in a form whose callee always reaches the hook."""
    if raw.name != "CALL" or not _SINCE_313 or _SINCE_314:
        return [raw]
    # Once warm, 3.13 enters `__init__` past the hook, but never in a call with keyword names.
    call = new_raw("CALL_KW", raw.arg, beside=raw)
    raw.name, raw.arg, raw.caches = "LOAD_CONST", empty_tuple, 0
    return [raw, call]


def units_to_throw_at(raws: list[Raw], numbers: list[int], heads: dict[Raw, Raw]) -> list[int]:
    """Where a frame must stand for an exception that is thrown in to find each one's handler."""
    units = [raws[number].unit for number in numbers]
    for at, number in enumerate(numbers) if _SINCE_313 else ():  # It looks one unit back.
        raw = raws[number]
        if raw.unit == raw.start and heads.get(raw, raws[number - 1]).handler != raw.handler:
            units[at] += 1
    return units


def callee_slots(callee: T, null: T) -> list[T]:
    """A callable as it lies on the stack beneath its arguments."""
    return [callee, null] if _SINCE_313 else [null, callee]


def iterator_slots(iterator: T, null: T) -> list[T]:
    return [iterator, null][:ITERATOR_SLOTS]
