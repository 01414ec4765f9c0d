"""Runs one generated program on both sides."""

import contextlib
import gc
import io

from harness import Pair, compile_source

import magpy_nb
from magpy_nb.runtime.session import session


class Trial(Pair):
    """Its calls and its changes may raise, so long as both sides do."""

    def attempt(self, source):
        code = compile_source(source)
        self._compare(lambda side: exec(code, side.names))

    def call(self, cell):
        if cell is None:
            self._compare(lambda side: side.wrap(side.names["run"])())
        else:
            self._compare(lambda side: side.wrap(exec)(cell, side.names))


@contextlib.contextmanager
def no_collection():
    """The collector would run the finalizers of what is in a cycle at any time, on either side."""
    gc.disable()
    try:
        yield
    finally:
        with contextlib.redirect_stdout(io.StringIO()):
            gc.collect(0)
        gc.enable()


def run(program, repeats=1, between_calls=lambda: None, **options):
    """Assert that the JIT does what plain Python does. Return which of its powers that took."""
    magpy_nb.reset()
    with no_collection():
        return _run(program, repeats, between_calls, options)


def _has_memo():
    points = session._driver.points._points.values()
    records = (record for point in points for record in point.records if record.graph)
    return any(record.runner.program.guard_steps < record.guards_end for record in records)


def _run(program, repeats, between_calls, options):
    trial = Trial(program.setup, dynamic=program.dynamic, **options)
    cell = program.cell and compile_source(program.cell)
    seen, hits, sizes = set(), 0, set()
    for change in program.changes:
        if change:
            seen.update(["a change under a memo"] if _has_memo() else [])
            trial.attempt(change)
        size = trial.plain.names["x"].shape
        for _ in range(repeats):
            trial.call(cell)
            between_calls()
        stats = magpy_nb.stats()
        if stats.hits > hits:
            seen.add("hits")
            seen.update(["hits after a change"] if change else [])
            seen.update(["hits on a new size"] if sizes and size not in sizes else [])
        seen.update(["exceptions"] if trial.error else [])
        hits = stats.hits
        sizes.add(size)
    builds = [graph.build for graph in session.graphs.distinct() if graph.backend.is_inductor]
    seen.update(["checked code"] if any(build and build.is_trusted for build in builds) else [])
    return seen | {name for name in ("graphs", "breaks") if getattr(stats, name)}
