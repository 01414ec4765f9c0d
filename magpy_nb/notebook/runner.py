"""Runs the blocks of a cell, with the session watching each."""

from __future__ import annotations

import ast
import contextlib
import inspect
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from types import CodeType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from magpy_nb import _C
from magpy_nb.interrupts import UndisturbedStack
from magpy_nb.notebook.blocks import VALUE, Block, split
from magpy_nb.notebook.debuggers import idle_debugger_aside
from magpy_nb.notebook.flags import Settings
from magpy_nb.notebook.summary import Summaries
from magpy_nb.runtime.session import session

# The settings of the cell that is running. Cells that it runs in turn (%%capture) inherit them.
enclosing: ContextVar[Settings | None] = ContextVar("enclosing", default=None)

_SHOW_VALUE = f"get_ipython().user_ns.pop({VALUE!r})"


class CellRunner:
    def __init__(self, shell: InteractiveShell, summaries: Summaries) -> None:
        self._shell = shell
        self._summaries = summaries
        # By thread: a subshell fires the same events, for its own cells and for widget messages.
        self._next_cells: dict[int, Settings | UsageError] = {}
        self._lock = threading.RLock()
        self._restore = contextlib.ExitStack()

    @_C.undisturbed
    def take_next_cell(self, settings: Settings | UsageError) -> None:
        """Stand in for the shell's `run_ast_nodes` on this thread: once, or until `release`."""
        with self._lock:
            if not self._next_cells:
                self._stand_in()
            self._next_cells[threading.get_ident()] = settings

    @_C.undisturbed
    def release(self) -> None:
        with self._lock:
            self._next_cells.pop(threading.get_ident(), None)
            if not self._next_cells:
                self._restore.close()

    def _stand_in(self) -> None:
        attributes, original = vars(self._shell), self._shell.run_ast_nodes
        if "run_ast_nodes" in attributes:  # Another extension's wrapper.
            self._restore.callback(attributes.update, run_ast_nodes=original)
        else:
            self._restore.callback(attributes.pop, "run_ast_nodes", None)

        def run_ast_nodes(*args: Any, **kwargs: Any) -> Any:
            settings = self._next_cells.get(threading.get_ident())
            if settings is None:
                return original(*args, **kwargs)
            self.release()
            return self._run_cell(settings, *args, **kwargs)

        attributes["run_ast_nodes"] = run_ast_nodes

    async def _run_cell(
        self,
        settings: Settings | UsageError,
        statements: list[ast.stmt],
        filename: str,
        *,
        interactivity: str,
        compiler: Any,
        result: ExecutionResult,
    ) -> bool:
        try:
            if isinstance(settings, UsageError):
                raise settings
            blocks = split(statements, interactivity)
            with UndisturbedStack() as stack:
                stack.enter_context(self._running(blocks, filename, settings))
                for block in blocks:
                    if await self._run_block(block, filename, settings, compiler, result):
                        return True
        except (UsageError, KeyboardInterrupt) as error:
            result.error_in_exec = error
            self._shell.showtraceback(exception_only=True)
            return True
        return False

    def run_nested(self, body: str, settings: Settings) -> Any:
        """Run a cell's body for a caller that wants its value, or its exception."""
        __tracebackhide__ = True
        shell = self._shell
        source = self._lines_above(body) + shell.transform_cell(body)
        filename = shell.compile.cache(source, shell.displayhook.prompt_count)
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename=filename))
        blocks = split(tree.body, "none" if _ends_in_semicolon(source, tree) else "last_expr")
        with UndisturbedStack() as stack:
            stack.enter_context(self._running(blocks, filename, settings))
            for block in blocks:
                code = _compile(block, filename, shell.compile)
                with UndisturbedStack() as watch:
                    watch.enter_context(_watching(block, code, settings))
                    exec(code, shell.user_global_ns, shell.user_ns)
            return shell.user_ns.get(VALUE)

    async def _run_block(
        self,
        block: Block,
        filename: str,
        settings: Settings,
        compiler: Any,
        result: ExecutionResult,
    ) -> bool:
        """Return whether the block failed, as IPython's own methods do."""
        shell = self._shell

        async def run_plainly(statements: list[ast.stmt], interactivity: str) -> bool:
            return bool(
                await shell.run_ast_nodes(statements, filename, interactivity, compiler, result)
            )

        try:
            with compiler.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT if shell.autoawait else 0):
                code = _compile(block, filename, compiler)
            if hasattr(shell, "_update_code_co_name"):  # IPython 7 shows this name in tracebacks.
                code = shell._update_code_co_name(code)
        except Exception:
            code = None
        if code is None:
            # IPython runs the statements before the one that doesn't compile, and reports that.
            displays = block.has_value or block.interactive
            return await run_plainly(block.statements, "last" if displays else "none")
        is_async = bool(code.co_flags & inspect.CO_COROUTINE)
        with UndisturbedStack() as watch:
            watch.enter_context(_watching(block, code, settings))
            if await shell.run_code(code, result, async_=is_async):
                return True
        if not block.has_value:
            return False
        show = ast.parse(_SHOW_VALUE)
        for node in ast.walk(show):
            ast.copy_location(node, block.statements[-1])
        return await run_plainly(show.body, "last")

    @contextlib.contextmanager
    def _running(self, blocks: list[Block], filename: str, settings: Settings) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if enclosing.get() is None:
                session.begin_cell()
                stack.callback(session.note_idleness)
                stack.enter_context(idle_debugger_aside(self._shell))
                has_code = any(block.watched for block in blocks)
                stack.enter_context(self._summaries.measuring(filename, settings, has_code))
            stack.callback(enclosing.reset, enclosing.set(settings))
            stack.callback(self._shell.user_ns.pop, VALUE, None)
            yield

    def _lines_above(self, body: str) -> str:
        """The magics stacked above `body` in the current cell, so that line numbers match it."""
        history = self._shell.history_manager
        cell = history.input_hist_raw[-1].strip() if history else ""
        if not (cell.startswith("%%") and cell.endswith(body.strip())):
            return ""
        above = cell.removesuffix(body.strip()).rpartition("\n")[0]
        return "".join(f"# {line}\n" for line in above.split("\n"))


def _compile(block: Block, filename: str, compiler: Any) -> CodeType:
    code: CodeType = compiler(block.tree(), filename, "single" if block.interactive else "exec")
    return code


def _watching(
    block: Block, code: CodeType, settings: Settings
) -> contextlib.AbstractContextManager[Any]:
    return session.watching(code, settings.options) if block.watched else contextlib.nullcontext()


def _ends_in_semicolon(source: str, tree: ast.Module) -> bool:
    if not tree.body:
        return False
    last = tree.body[-1]
    line = source.encode().splitlines()[(last.end_lineno or last.lineno) - 1]
    return line[last.end_col_offset :].lstrip().startswith(b";")
