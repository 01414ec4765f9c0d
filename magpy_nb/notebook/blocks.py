"""Groups a cell's top-level statements into blocks, each of which becomes one code object.

IPython compiles every statement alone, which would make `y = f(x)` and `y.sum()` two regions.
The blocks depend on the cell's text only, so a re-run cell finds its records.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

# Where a block leaves its value. It is no identifier, so it can't be a name of the user's.
VALUE = "<value>"

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_IMPORTS = (ast.Import, ast.ImportFrom)
# What follows a loop, an await or an import starts a region of its own. A `global` is illegal
# once its code object has used the name.
_SEPARATORS = (ast.For, ast.While, ast.AsyncFor, ast.AsyncWith, ast.Await, ast.Global, *_IMPORTS)
# Magics whose point is to time the user's code, which should then run under the JIT.
_TIMING_MAGICS = ("time", "timeit")


@dataclass(slots=True)
class Block:
    statements: list[ast.stmt]
    # False for imports and magics, which hold no tensor work.
    watched: bool = True
    # The last statement is an expression, and running the block stores its value under VALUE.
    has_value: bool = False
    # A compound statement in which every expression is displayed as it runs.
    interactive: bool = False

    def tree(self) -> ast.Module | ast.Interactive:
        if self.interactive:
            return ast.Interactive(self.statements)
        *body, last = self.statements
        if self.has_value and isinstance(last, ast.Expr):
            store = ast.Assign([ast.Name(VALUE, ast.Store())], last.value)
            last = ast.fix_missing_locations(ast.copy_location(store, last))
        return ast.Module([*body, last], [])


def split(statements: list[ast.stmt], interactivity: str) -> list[Block]:
    """`interactivity` is a value of IPython's `ast_node_interactivity`."""
    if interactivity == "last_expr_or_assign" and statements:
        statements = [*statements, *_echo_of_assignment(statements[-1])]
    blocks: list[Block] = []
    may_extend = False
    for statement in statements:
        is_expression = isinstance(statement, ast.Expr)
        displays = interactivity == "all" or (
            statement is statements[-1]
            and (interactivity == "last" or (is_expression and interactivity != "none"))
        )
        block = Block([statement], _is_watched(statement), has_value=displays and is_expression)
        block.interactive = displays and not is_expression and _holds(statement, (ast.Expr,))
        alone = block.interactive or _stands_alone(statement)
        if may_extend and not alone:
            block.statements[:0] = blocks.pop().statements
        blocks.append(block)
        may_extend = not alone and not block.has_value
    return blocks


def _stands_alone(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Constant(str())):  # At the start of its code, it sets `__doc__`.
            return True
    return any(map(_is_separator, _walk(statement))) or _shell_call(statement) is not None


def _is_separator(node: ast.AST) -> bool:
    return isinstance(node, _SEPARATORS) or (type(node) is ast.comprehension and node.is_async > 0)


def _is_watched(statement: ast.stmt) -> bool:
    match _shell_call(statement):
        case ast.Call(args=[ast.Constant(name), *_]):
            return name in _TIMING_MAGICS
    return not isinstance(statement, _IMPORTS)


def _shell_call(statement: ast.stmt) -> ast.Call | None:
    """The `get_ipython().method(...)` that a magic, a `!command` or a `name?` has become."""
    match statement:
        case ast.Expr(call) | ast.Assign(value=call):
            match call:
                case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")))):
                    return call
    return None


def _echo_of_assignment(statement: ast.stmt) -> Iterator[ast.stmt]:
    match statement:
        case (
            ast.Assign([ast.Name(name)])
            | ast.AugAssign(ast.Name(name))
            | ast.AnnAssign(ast.Name(name))
        ):
            echo = ast.Expr(ast.Name(name, ast.Load()))
            yield ast.fix_missing_locations(ast.copy_location(echo, statement))


def _holds(statement: ast.stmt, kinds: tuple[type[ast.AST], ...]) -> bool:
    return any(isinstance(node, kinds) for node in _walk(statement))


def _walk(statement: ast.stmt) -> Iterator[ast.AST]:
    """The nodes of a statement, without those of the functions and classes that it defines."""
    pending: list[ast.AST] = [statement]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, _DEFINITIONS):
            pending.extend(ast.iter_child_nodes(node))
