"""Cut the Python module that Inductor writes down to `call` and what that needs.

As written, the module imports all of Inductor and builds each C++ kernel by itself. What is left
expects to be supplied with the constants, `eager_call`, `commit`, `multiply` and the kernels.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from magpy_nb.backends.inductor import loop_tuning
from magpy_nb.backends.inductor.commit import COMMIT_OP
from magpy_nb.backends.inductor.eager_call import EagerCall
from magpy_nb.backends.inductor.passes.eager_ops import OPAQUE_OP
from magpy_nb.backends.inductor.polls import add_polls
from magpy_nb.backends.inductor.products import product_kernels
from magpy_nb.backends.inductor.shared_products import shared_kernels
from magpy_nb.backends.inductor.varying_products import varying_kernels
from magpy_nb.ir.specs import TensorSpec
from magpy_nb.torch_compat import inductor

INPUT_NAME = re.compile(r"arg\d+_\d+")
SIZE_NAME = re.compile(r"s_?\d+")


@dataclass(frozen=True, slots=True)
class Wrapper:
    source: str
    # The C++ of `kernels.kernel_0`, `kernels.kernel_1` and so on.
    kernels: tuple[str, ...]
    triton_kernels: dict[str, str]


def trim(
    code: inductor.GeneratedCode, has_own_products: bool, eager_calls: Sequence[EagerCall]
) -> Wrapper:
    """`has_own_products` lets our kernels take the place of some matrix products."""
    rewriter = _Rewriter(code, has_own_products)
    module = rewriter.visit(ast.parse(code.source))
    defined = set().union(*(_sets_up(one) for one in module.body if isinstance(one, ast.Assign)))
    helpers = ast.parse(inductor.HELPERS).body
    module.body[:0] = [helper for helper in helpers if not _sets_up(helper) & defined]
    call = _call_in(module)
    module.body = _needed_by_call(module.body, supplied={*code.constants, *rewriter.triton_kernels})
    _allocate_before_commit(call.body)
    _compute_sizes_once(call)
    add_polls(module, call, eager_calls)
    return Wrapper(ast.unparse(module), tuple(rewriter.kernels), rewriter.triton_kernels)


def _call_in(module: ast.Module) -> ast.FunctionDef:
    for statement in module.body:
        if isinstance(statement, ast.FunctionDef) and statement.name == "call":
            return statement
    raise ValueError("Inductor's module has no `call`")


class _Rewriter(ast.NodeTransformer):
    def __init__(self, code: inductor.GeneratedCode, has_own_products: bool) -> None:
        products = {
            name: tuple(TensorSpec(*buffer, requires_grad=False) for buffer in buffers)
            for name, buffers in code.products.items()
            if has_own_products
        }
        self.products = shared_kernels(products) | product_kernels(products)
        self.varying = varying_kernels(products)
        self.host_scalars = code.host_scalars
        # An unrolled loop repeats the same few kernels. Each is built once.
        self.kernels: dict[str, int] = {}
        self.triton_kernels: dict[str, str] = {}

    def visit_Assign(self, node: ast.Assign) -> ast.AST | list[ast.stmt]:
        match node.value:
            case ast.Call(ast.Attribute(ast.Name("async_compile"), "triton"), [name, source]):
                self.triton_kernels[ast.literal_eval(name)] = ast.literal_eval(source)
                return []
            case ast.Call(ast.Name("copy_if_misaligned"), [ast.Name(name)]):
                if INPUT_NAME.fullmatch(name):  # The artifact has aligned those.
                    return []
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = ast.unparse(node.func)
        if function == "async_compile.cpp_pybinding":
            # Inductor would round a number that an op has read from a float64 tensor.
            source = ast.literal_eval(node.args[1]).replace("const float ks", "const double ks")
            return self._kernel(loop_tuning.compute_sizes_once(source))
        if function == "empty_strided_cpu_pinned":
            # Inductor reuses such a buffer while a copy from it may still be queued.
            node.func = _expression("empty_strided_cpu")
        if function.removesuffix(".run") in self.triton_kernels:
            # Inductor forgets this for one that the graph writes to, if its last kernel is C++.
            node.args = [
                _expression(f"{name}.item()") if name in self.host_scalars else argument
                for name, argument in zip(map(ast.unparse, node.args), node.args, strict=True)
            ]
        if function in inductor.PRODUCT_CALLS:
            options = {keyword.arg: ast.unparse(keyword.value) for keyword in node.keywords}
            out = options.pop("out", "")
            if out in self.products and set(options.values()) <= {"1"}:
                operands = [*map(_same_address, node.args), _expression(out)]
                return ast.Call(self._kernel(self.products[out]), operands, [])
            if out in self.varying and set(options.values()) <= {"1"}:
                operands = [self._kernel(self.varying[out]), *node.args]
                return ast.Call(
                    ast.Name("multiply"), operands, [ast.keyword("out", _expression(out))]
                )
        return self.generic_visit(node)

    def _kernel(self, source: str) -> ast.expr:
        return _expression(f"kernels.kernel_{self.kernels.setdefault(source, len(self.kernels))}")

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        text = ast.unparse(node)
        if text == OPAQUE_OP:
            return _expression("eager_call")
        if text == COMMIT_OP:
            return _expression("commit")
        is_extern = text == f"extern_kernels.{node.attr}"
        if is_extern and inductor.extern_kernel(node.attr) is getattr(torch, node.attr, None):
            return _expression(f"torch.{node.attr}")
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.stmt]:
        match node.value:
            case ast.Call(ast.Name(name), [*_, ast.Constant(op)]) if op in (OPAQUE_OP, COMMIT_OP):
                if name.startswith("assert_"):  # We check what our own ops return.
                    return []
            case ast.Call(ast.Name("assert_tensor_metadata"), [_, _, _, _, *_] as args):
                # The same check, without the import of Inductor that it would need.
                tensor, size, stride, dtype = map(ast.unparse, args[:4])
                sizes = f"assert_size_stride({tensor}, {size}, {stride})"
                return ast.parse(f"{sizes}\nassert {tensor}.dtype == {dtype}").body
            case ast.Call(ast.Name("assert_size_stride" | "assert_size_stride_grouped"), args):
                # The guards have checked the inputs. What torch returns is still checked.
                if all(map(INPUT_NAME.fullmatch, _names_in(args[0]))):
                    return []
        return self.generic_visit(node)


def _same_address(tensor: ast.expr) -> ast.expr:
    """A kernel takes only an address, so it needs no view that starts where its base does."""
    match tensor:
        case ast.Call(ast.Name("reinterpret_tensor"), [base, _, _, ast.Constant(0)]):
            return base
    return tensor


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _allocate_before_commit(body: list[ast.stmt]) -> None:
    """Running out of memory is a failure like any other, so it may not follow a write."""
    for position, statement in enumerate(body):
        if "commit" not in _names_in(statement):
            continue
        later = body[position + 1 :]
        body[position + 1 :] = []
        allocations = _take_allocations(later)
        if isinstance(statement, ast.With):
            _allocate_before_commit(statement.body)
        body[position:] = [*allocations, statement, *later]
        return


def _take_allocations(body: list[ast.stmt]) -> list[ast.stmt]:
    taken: list[ast.stmt] = []
    for statement in list(body):
        match statement:
            case ast.Assign(value=value) if any(
                "empty_strided" in name for name in _names_in(value)
            ):
                body.remove(statement)
                taken.append(statement)
            case ast.With(items=device_guard) if inner := _take_allocations(statement.body):
                taken.append(ast.copy_location(ast.With(device_guard, inner), statement))
    return taken


def _compute_sizes_once(call: ast.FunctionDef) -> None:
    """Inductor spells a formula out at each use, and one such as a `max` of many is slow."""
    reads = [at for at, statement in enumerate(call.body) if _defines_a_size(statement)]
    if not reads or reads != list(range(reads[0], reads[-1] + 1)):
        return
    namer = _SizeNamer()
    rest = [namer.visit(statement) for statement in call.body[reads[-1] + 1 :]]
    named = [ast.parse(f"{name} = {formula}").body[0] for formula, name in namer.names.items()]
    call.body[reads[-1] + 1 :] = [*named, *rest]


def _defines_a_size(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(targets=[ast.Name(name)]):
            return bool(SIZE_NAME.fullmatch(name))
    return False


class _SizeNamer(ast.NodeTransformer):
    def __init__(self) -> None:
        self.names: dict[str, str] = {}

    def visit(self, node: ast.AST) -> Any:
        node = self.generic_visit(node)
        match node:
            case ast.BinOp(left, _, right):
                operands = [left, right]
            case ast.Call(ast.Name("max" | "min"), operands):
                pass
            case _:
                return node
        names = [one.id for one in operands if isinstance(one, ast.Name)]
        is_flat = all(isinstance(one, ast.Name | ast.Constant) for one in operands)
        if not (is_flat and names and all(map(SIZE_NAME.fullmatch, names))):
            return node
        return ast.Name(self.names.setdefault(ast.unparse(node), f"s_{len(self.names)}"))


def _needed_by_call(statements: list[ast.stmt], supplied: set[str]) -> list[ast.stmt]:
    needed = {"call"}
    kept: set[ast.stmt] = set()
    while found := [s for s in statements if s not in kept and _sets_up(s) & needed]:
        kept.update(found)
        for statement in found:
            needed |= _names_in(statement) - supplied
    body = [statement for statement in statements if statement in kept]
    if any(inductor.OWN_PRIMITIVES in ast.unparse(statement) for statement in body):
        body[:0] = ast.parse(inductor.IMPORT_OF_PRIMITIVES).body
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
