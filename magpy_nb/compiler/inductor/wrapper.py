"""Cut the Python module that Inductor writes down to `call` and what that needs.

As written, the module imports all of Inductor and builds each C++ kernel by itself. What is left
expects three kinds of name to be supplied: the constants, `eager_call`, and `kernels`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from magpy_nb.compiler import torch_private
from magpy_nb.compiler.inductor.passes.eager_ops import OPAQUE_OP


@dataclass(frozen=True, slots=True)
class Wrapper:
    source: str
    # The C++ of `kernels.kernel_0`, `kernels.kernel_1` and so on.
    kernels: tuple[str, ...]


def trim(source: str, constants: Iterable[str]) -> Wrapper:
    rewriter = _Rewriter()
    module = rewriter.visit(ast.parse(source))
    module.body = _needed_by_call(module.body, supplied=set(constants))
    return Wrapper(ast.unparse(module), tuple(rewriter.kernels))


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        # An unrolled loop repeats the same few kernels. Each is built once.
        self.kernels: dict[str, int] = {}

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) != "async_compile.cpp_pybinding":
            return self.generic_visit(node)
        number = self.kernels.setdefault(ast.literal_eval(node.args[1]), len(self.kernels))
        return _expression(f"kernels.kernel_{number}")

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        text = ast.unparse(node)
        if text == OPAQUE_OP:
            return _expression("eager_call")
        is_extern = text == f"extern_kernels.{node.attr}"
        if is_extern and torch_private.extern_kernel(node.attr) is getattr(torch, node.attr, None):
            return _expression(f"torch.{node.attr}")
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.stmt]:
        match node.value:
            case ast.Call(ast.Name("assert_tensor_metadata"), [_, _, _, _, *_] as args):
                # The same check, without the import of Inductor that it would need.
                tensor, size, stride, dtype = map(ast.unparse, args[:4])
                sizes = f"assert_size_stride({tensor}, {size}, {stride})"
                return ast.parse(f"{sizes}\nassert {tensor}.dtype == {dtype}").body
        return self.generic_visit(node)


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _needed_by_call(statements: list[ast.stmt], supplied: set[str]) -> list[ast.stmt]:
    needed = {"call"}
    kept: set[ast.stmt] = set()
    while found := [s for s in statements if s not in kept and _sets_up(s) & needed]:
        kept.update(found)
        for statement in found:
            needed |= _names_in(statement) - supplied
    body = [statement for statement in statements if statement in kept]
    if any("ops.prims.inductor" in ast.unparse(statement) for statement in body):
        body[:0] = ast.parse("import torch._inductor.inductor_prims").body
    return body


def _sets_up(statement: ast.stmt) -> set[str]:
    """The names that a top-level statement defines, or whose objects it may change."""
    match statement:
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return {alias.asname or alias.name.partition(".")[0] for alias in aliases}
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Assign(targets=targets):
            return set().union(*map(_names_in, targets))
    return _names_in(statement)  # such as `async_compile.wait(globals())`


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
