"""Which statements share a code object."""

import ast

import pytest

from magpy_nb.notebook.blocks import split


def sizes(source):
    return [len(block.statements) for block in split(ast.parse(source).body, "last_expr")]


@pytest.mark.parametrize(
    "middle",
    [
        "for i in r: pass",
        "while a: pass",
        "with c:\n for i in r: pass",
        "await f()",
        "[i async for i in r]",
        "import math",
        "from __future__ import annotations",
        "out = get_ipython().run_line_magic('pwd', '')",
    ],
)
def test_stands_alone(middle):
    assert sizes(f"a = 1\nb = 2\n{middle}\nc = 3\nc") == [2, 1, 2]


@pytest.mark.parametrize(
    "middle",
    [
        "[i for i in r]",
        "def f():\n for i in r: import math",
        "async def f(): await g()",
        "class A:\n while a: pass",
        "with c: d = 1",
    ],
)
def test_joins_its_neighbours(middle):
    assert sizes(f"a = 1\n{middle}\na") == [3]
