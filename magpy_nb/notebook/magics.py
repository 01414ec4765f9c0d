"""The magics, and their installation in a shell."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class
from traitlets import Bool, Callable, Unicode, Union

from magpy_nb.interrupts import import_slow_module
from magpy_nb.notebook import flags
from magpy_nb.notebook.cache import clear_cache, describe_cache
from magpy_nb.notebook.clears import holding_clears
from magpy_nb.notebook.flags import Settings
from magpy_nb.notebook.header import HeaderTransformer
from magpy_nb.notebook.labels import cell_label
from magpy_nb.notebook.runner import CellRunner, enclosing
from magpy_nb.notebook.summary import Summaries
from magpy_nb.notebook.ticker import Ticker
from magpy_nb.notebook.views.report import Report
from magpy_nb.notebook.waiting import wait_with_progress
from magpy_nb.report.labels import cell_namers
from magpy_nb.report.stats import snapshot
from magpy_nb.requirements import mention_untested_torch
from magpy_nb.runtime.session import session
from magpy_nb.tools import cli

if TYPE_CHECKING:
    from magpy_nb.notebook.widget import Dashboard


@magics_class
class MagpyMagics(Magics):
    """Runs cells under the magpy_nb JIT. Each setting is the default of the flag of its name."""

    shell: InteractiveShell

    backend = Union(
        [Unicode(), Callable()],
        default_value="inductor",
        help="What compiles graphs: a backend's name, a variable's name or a callable.",
    ).tag(config=True)
    wait = Bool(False, help="Compile at once, and always run the compiled code.").tag(config=True)
    quiet = Bool(False, help="Show no summary under a cell.").tag(config=True)
    fullgraph = Bool(False, help="Make a graph break an error.").tag(config=True)
    dynamic = Bool(
        None, allow_none=True, help="Make sizes symbolic from the start (True), or never (False)."
    ).tag(config=True)
    verify = Bool(False, help="Check each run of compiled code against eager.").tag(config=True)
    cuda_graphs = Bool(
        None,
        allow_none=True,
        help="Launch a GPU's kernels as CUDA graphs.",
    ).tag(config=True)

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._header = HeaderTransformer()
        self._ticker = Ticker()
        self._dashboard: Dashboard | None = None
        self._summaries = Summaries(shell, self._ticker)
        self._runner = CellRunner(shell, self._summaries)
        self._every_cell: Settings | None = None
        self._undo = contextlib.ExitStack()

    @cell_magic("magpy")  # type: ignore[arg-type]
    def run_cell(self, line: str, cell: str) -> Any:
        """Run this cell under the JIT: same results, faster once its graphs are compiled.

        Usage::

          %%magpy [--backend NAME] [--wait] [--quiet] [--fullgraph] [--dynamic] [--verify]
                  [--cuda-graphs]

        --backend NAME  inductor (the default), eager, script (before torch 2.16), a name
                        registered with torch.compile, or a variable that holds a name or a
                        callable
        --wait          compile each graph as soon as it is captured, and always run the
                        compiled code; by default compiling happens in the background
        --quiet         show no summary under the cell
        --fullgraph     raise GraphBreakError where the tensor work is not one graph
        --dynamic       make sizes symbolic from the first run, and not from the third shape
        --verify        also run each graph uncompiled, on clones, and say where the two differ;
                        a graph that differs is no longer used; implies --wait
        --cuda-graphs   launch a GPU's kernels as CUDA graphs

        Set defaults with %config MagpyMagics. See also %magpy and %magpy_stats.
        """
        # Reached only beneath another magic, or by a call: see header.py.
        __tracebackhide__ = True
        return self._runner.run_nested(cell, self._settings(flags.split_words(line)))

    @line_magic("magpy")  # type: ignore[arg-type]
    def control(self, line: str) -> Any:
        """Control the JIT.

        Usage::

          %magpy on [flags]   run every later cell under the JIT, with the flags of %%magpy
          %magpy off          go back to running only %%magpy cells under it, and drop
                              the compiles that have not begun
          %magpy reset        forget all records and statistics
          %magpy wait         block until nothing is being compiled or loaded
          %magpy cache        show the disk cache; `%magpy cache clear` empties it

        To check the compiler (each takes --help, and returns a DataFrame)::

          %magpy save DIR         write the session's graphs to a folder
          %magpy validate DIR     run saved graphs compiled and uncompiled, and compare
          %magpy replay DIR       generate their code again, and show what has changed
          %magpy bench FILE.yaml  time two or more ways to run the same functions
        """
        match flags.split_words(line):
            case ["on", *words]:
                self._every_cell = self._settings(words)
            case ["off"]:
                self._every_cell = None
                session.drop_queue()
            case ["reset"]:
                session.reset()
            case ["wait"]:
                wait_with_progress()
            case ["cache"]:
                print(describe_cache())
            case ["cache", "clear"]:
                print(clear_cache())
            case ["cache", *words]:
                raise flags.unknown("command", " ".join(words), flags.CACHE_COMMANDS)
            case [tool, *words] if tool in cli.MAGICS:
                return self._run_tool(tool, words)
            case [command, *_] if command in flags.COMMANDS:
                raise UsageError(f"%magpy {command} takes no arguments")
            case [command, *_]:
                raise flags.unknown("command", command, flags.COMMANDS)
            case _:
                raise UsageError(
                    f"%magpy needs a command: {', '.join(flags.COMMANDS)}. "
                    "To run one cell under the JIT, start it with %%magpy."
                )
        return None

    @line_magic("magpy_stats")  # type: ignore[arg-type]
    def show_stats(self, line: str) -> None:
        """Show whether the JIT helped, and its guards, breaks, timings, graphs and passes.

        Usage::

          %magpy_stats [--text]

        --text  print plain text in place of the widget

        magpy_nb.stats().to_frame(kind) gives the same tables as DataFrames.
        """
        words = flags.split_words(line)
        for word in words:
            if word not in flags.STATS_FLAGS:
                raise flags.unknown("flag", word, flags.STATS_FLAGS)
        if "--text" in words:
            print(Report(snapshot(session.log)).text())
            return
        import_slow_module("ipywidgets")
        from magpy_nb.notebook.widget import Dashboard

        # Nothing says when an output has been cleared, so only the latest stays live.
        if self._dashboard is not None:
            self._dashboard.freeze()
        self._dashboard = Dashboard(self.shell)
        self._ticker.add(self._dashboard.tick)

    def install(self) -> None:
        shell, on_unload = self.shell, self._undo.callback
        shell.magics_manager.register(self)
        self._undo.enter_context(holding_clears(shell))
        on_unload(self._ticker.close)
        on_unload(shell.configurables.remove, self)  # type: ignore[arg-type]
        on_unload(shell.magics_manager.registry.pop, type(self).__name__)
        for kind, escape in (("line", "%"), ("cell", "%%")):
            for name in self.magics[kind]:
                on_unload(shell.magics_manager.magics[kind].pop, name, None)
                shell.set_hook("complete_command", _complete, str_key=escape + name)
                on_unload(shell.strdispatchers["complete_command"].strs.pop, escape + name, None)

        # Not a clean-up transformer: a terminal must still see `%%` to know that more lines follow.
        transformers = shell.input_transformer_manager.line_transforms
        transformers.insert(0, self._header)
        on_unload(transformers.remove, self._header)

        for event, callback in (
            ("pre_execute", self._before_any_cell),
            ("pre_run_cell", self._before_user_cell),
            ("post_execute", self._after_any_cell),
            ("post_run_cell", self._after_user_cell),
        ):
            shell.events.register(event, callback)
            on_unload(shell.events.unregister, event, callback)

        namer = functools.partial(cell_label, shell)
        cell_namers.append(namer)
        on_unload(cell_namers.remove, namer)

    def uninstall(self) -> None:
        self._undo.close()

    def _run_tool(self, name: str, words: list[str]) -> Any:
        try:
            result = cli.run(name, words, self.shell.user_ns, cli.MAGIC)
        except cli.CommandLineError as error:
            raise UsageError(str(error)) from None
        if result is None:
            return None
        outcome = result.outcome
        if outcome.problems and not outcome.rows:
            raise UsageError("\n".join(map(str, outcome.problems)))
        result.show()
        if outcome.failure is not None:
            raise UsageError(outcome.failure)
        return None if result.as_json else outcome.to_frame()

    def _settings(self, words: list[str]) -> Settings:
        defaults = {name: getattr(self, name) for name in ("backend", *flags.SWITCHES)}
        return flags.parse_flags(words, defaults, self.shell.user_ns)

    def _before_any_cell(self) -> None:
        self._summaries.begin_cell()
        line = self._header.take_flags()
        if line is not None:
            try:
                words = flags.split_words(self.shell.var_expand(line))
                self._runner.take_next_cell(self._settings(words))
            except UsageError as error:  # Raised from here, it would not stop the cell.
                self._runner.take_next_cell(error)

    def _before_user_cell(self, info: object) -> None:
        self._summaries.name_cell(getattr(info, "cell_id", None))
        settings = enclosing.get() or self._every_cell
        if settings and not self._header.had_flags:
            self._runner.take_next_cell(settings)

    def _after_any_cell(self) -> None:
        self._runner.release()  # The cell may not have parsed.

    def _after_user_cell(self, result: object) -> None:
        if enclosing.get() is None:  # A background compile may have failed since the last cell.
            self._summaries.ask_for_compiler()
            if self._dashboard is not None:
                self._dashboard.end_cell()


def _complete(shell: InteractiveShell, event: Any) -> list[str]:
    return flags.completions(event.text_until_cursor)


def load(shell: InteractiveShell) -> None:
    mention_untested_torch()
    MagpyMagics(shell).install()


def unload(shell: InteractiveShell) -> None:
    shell.magics_manager.registry[MagpyMagics.__name__].uninstall()
    session.close()
