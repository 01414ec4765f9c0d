"""Each opcode of this Python is either followed by a handler, or known to be left to Python."""

import ast
import dis
import types

import pytest

from magpy_nb.capture.code.bytecode.listing import Listing
from magpy_nb.capture.tracer.instructions import HANDLERS

FOLLOWED = """
import os.path
from os import sep
name = sep
del name
class_free = lambda: 0
def run(a, b, /, *rest, flag: int = 1, **named):
    global counter
    counter = -a + +b * ~a, not a, a is b, a in b, a < b < 9, a and b, a or b, not not a, 1000
    del counter
    c, d = a.field, a.method(b, key=len(b))
    e, *f = [*a, b], (*a,), {a, *b}, {**a, b: 1}, {"k": a, "l": b}, a(*b), a(**b, **a)
    a.field = a[b] = a[b:c] = a[b], a[b:c], a[b:c:d], f"{a!r:{b}} {c}"
    del a.field, a[b], e
    g = a; h = g; i = [k for k in a if k], {k for k in a}, {k: k for k in a}, any(k for k in a)
    for j in a:
        if j is None: continue
        if j is not None: break
    while a: a -= 1
    while not a: a -= 1
    while a is None: a -= 1
    while a is not None: a -= 1
    assert a, j
    with a as shared:
        try: raise a
        except b: pass
        finally: closure = lambda: shared
    del shared
    run(h, i)(c, (g := a), g, h, i)
    match a:
        case [1, _] | {"k": _} | int(real=0): return
def generate(a):
    yield (yield from a)
class_body_free = [lambda: k for k in sep]
"""
METHOD = "class Child(Base):\n def method(self): return super().method()"
# What is left to the interpreter: declarations, asynchronous code, and exception groups.
LEFT = {
    "class Made: pass": "LOAD_BUILD_CLASS",
    "from __future__ import annotations\nx: int": "SETUP_ANNOTATIONS",
    "def f(a):\n class Made: b = a": "LOAD_CLASSDEREF LOAD_LOCALS LOAD_FROM_DICT_OR_DEREF",
    "class Made:\n type Alias[T: int] = b": "LOAD_FROM_DICT_OR_GLOBALS",
    "from os import *": "IMPORT_STAR",
    "t'{a}'": "BUILD_TEMPLATE BUILD_INTERPOLATION",
    "async def f(a):\n async for b in a:\n  async with b: yield await b": (
        "GET_AITER GET_ANEXT END_ASYNC_FOR BEFORE_ASYNC_WITH GET_AWAITABLE ASYNC_GEN_WRAP"
    ),
    "try: a\nexcept* b: c": "CHECK_EG_MATCH PREP_RERAISE_STAR CALL_INTRINSIC_2",
}
# These run only when something is thrown into a generator, or escapes from one.
THROWN = {"CLEANUP_THROW", "CALL_INTRINSIC_1"}
# The compiler emits none of these for a module.
UNEMITTED = "CACHE RESERVED ENTER_EXECUTOR EXIT_INIT_CHECK INTERPRETER_EXIT EXTENDED_ARG PRINT_EXPR"
UNEMITTED += " TRACE_RECORD"


def code_objects(source):
    pending = [compile(source, "<corpus>", "exec")]
    for code in pending:
        pending += [value for value in code.co_consts if isinstance(value, types.CodeType)]
    return pending


def is_valid(source):
    try:
        return bool(ast.parse(source))
    except SyntaxError:
        return False


@pytest.fixture(scope="module")
def followed():
    return code_objects(FOLLOWED) + code_objects(METHOD)[2:]


def opcodes(codes):
    return {step.opname for code in codes for step in dis.get_instructions(code)}


def test_ordinary_code_has_a_handler_for_each_step(followed):
    steps = [step for code in followed for step in Listing(code).instructions]
    names = {half.name for step in steps for half in (step, step.second) if half is not None}
    assert names - THROWN <= HANDLERS.keys()


def test_every_opcode_is_accounted_for(followed):
    real = {name for name, opcode in dis.opmap.items() if opcode < 256}
    real = {name for name in real if not name.startswith("INSTRUMENTED")} - {*UNEMITTED.split()}
    left = set()
    for source in filter(is_valid, LEFT):
        left |= opcodes(code_objects(source)) & {*LEFT[source].split()}
    assert real - opcodes(followed) - left == set()
