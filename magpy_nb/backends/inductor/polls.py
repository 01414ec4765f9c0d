"""Let an interrupt end compiled code between two kernels, for as long as that can be undone."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from magpy_nb.backends.inductor.eager_call import RELEASE, EagerCall


def add_polls(module: ast.Module, call: ast.FunctionDef, eager_calls: Sequence[EagerCall]) -> None:
    """Launches on a GPU sit in a `with` block and get none: they don't wait for the device."""
    working: list[int] = []
    for position, statement in enumerate(call.body):
        if any(_is_final(node, eager_calls) for node in ast.walk(statement)):
            break
        if _does_work(statement):
            working.append(position)
    for position in reversed(working[1:]):
        call.body.insert(position, ast.parse("poll_interrupt()").body[0])
    if working[1:]:
        module.body[:0] = ast.parse("from magpy_nb._C import poll_interrupt").body


def _is_final(node: ast.AST, eager_calls: Sequence[EagerCall]) -> bool:
    match node:
        case ast.Call(ast.Name("commit")):
            return True
        case ast.Call(ast.Name("eager_call"), [ast.Constant(int(index)), *_]):
            return eager_calls[index].op == RELEASE
    return False


def _does_work(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(function)) | ast.Assign(value=ast.Call(function)):
            name = ast.unparse(function)
            return name.startswith(("cpp_", "torch.", "extern_kernels.", "eager_call"))
    return False
