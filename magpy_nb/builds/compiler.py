"""The session's compiled graphs, and the queue of those that are on their way."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from magpy_nb import _C, torch_compat
from magpy_nb.backends.autograd.backward import passes_being_checked
from magpy_nb.backends.autograd.nodes import with_history
from magpy_nb.backends.choice import Backend
from magpy_nb.backends.declined import cause_of, is_out_of_memory, summary
from magpy_nb.backends.fx_module import GraphFunction, free_numbers_reader, uncompiled
from magpy_nb.backends.in_process import compile_in_process
from magpy_nb.backends.inductor.admission import admit, check_graph
from magpy_nb.backends.inductor.artifact import Artifact
from magpy_nb.backends.run_log import noting_uncompiled_backward
from magpy_nb.builds.background import BackgroundLoop
from magpy_nb.builds.client import Worker, WorkerStoppedError
from magpy_nb.builds.disk_cache import Entry
from magpy_nb.builds.load import count_cores, read_load
from magpy_nb.builds.pools import is_pool_worker
from magpy_nb.builds.tier_choice import TierChoice
from magpy_nb.errors import InternalError, is_strict
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.reasons import Cause, Reason
from magpy_nb.policy.account import SessionAccount
from magpy_nb.policy.demand import Clock, Demand
from magpy_nb.policy.pacing import Pacer, Reading
from magpy_nb.verify.gate import Code, Gate

# A wait polls: it holds no lock, and it notices a signal that another thread has handled.
FIRST_SLICE_SECONDS, MAX_SLICE_SECONDS = 0.001, 0.02
# A graph waits this long while a cell runs, so that the queue can see how much it is used.
HEAD_START_SECONDS = 2.0
PACE_SECONDS = 0.25
# A shorter backward graph has nothing to fuse.
MIN_BACKWARD_NODES = 3

_Key = tuple[str, tuple[int, ...], Backend]
Listener = Callable[["Build"], None]


@dataclass(slots=True, eq=False)
class Build:
    """One graph under one backend. In the end it has either a function or a cause."""

    # Inductor's code is behind a `Gate` here, until it has passed the check or been dropped.
    function: GraphFunction | None = None
    cause: Cause | None = None
    # The same with no gate, for a caller that checks each run itself.
    unchecked: GraphFunction | None = None
    # Why the code of its stages' backward graphs has been dropped.
    backward_causes: tuple[Cause, ...] = ()
    # They are told of each verdict on its code, and on that of those graphs.
    watchers: dict[Listener, None] = field(default_factory=dict)
    seconds: float = 0.0
    # Whether the function serves these free numbers.
    fits: Callable[[Sequence[int]], bool] = lambda numbers: True
    is_from_disk: bool = False
    # Why its code could not be kept on disk.
    cache_problem: str = ""
    # The deaths of the worker after which it was tried again.
    setbacks: tuple[Cause, ...] = ()
    # When its code last raised, and what kind of error.
    last_error: tuple[float, type[BaseException]] = (0.0, Exception)
    # What is still to do. It goes once the listeners have been told.
    job: _Job | None = None

    @property
    def is_done(self) -> bool:
        return self.function is not None or self.cause is not None

    @property
    def is_shelved(self) -> bool:
        """Whether it is out of the queue until its graph runs again."""
        return (job := self.job) is not None and (job.is_unwanted or job.is_dropped)

    @property
    def is_trusted(self) -> bool:
        return self.function is not None and not isinstance(self.function, Gate)

    @property
    def is_dropped(self) -> bool:
        return self.cause is not None and self.cause.reason is Reason.WRONG_ANSWER

    def note_verdict(self, entry: Entry, cause: Cause | None) -> None:
        if cause is None:
            self.function = self.unchecked
        else:
            self.cause = cause
            self.function = self.unchecked = None
            if self.is_dropped:
                entry.write(cause)
        self._tell_watchers()

    def note_backward_verdict(self, backward: Build) -> None:
        if backward.cause is not None and backward.cause not in self.backward_causes:
            self.backward_causes += (backward.cause,)
            self._tell_watchers()

    def _tell_watchers(self) -> None:
        for watcher in self.watchers.copy():
            watcher(self)

    def note_error(self, error: BaseException) -> None:
        self.last_error = time.monotonic(), MemoryError if is_out_of_memory(error) else type(error)


@dataclass(slots=True, eq=False)
class _Job:
    graph: Graph
    demand: Demand
    # Each `on_done`, with its `on_change`.
    listeners: dict[Listener, Listener | None] = field(default_factory=dict)
    # Set once the disk cache is known to lack the graph.
    entry: Entry | None = None
    not_before: float = field(default_factory=lambda: time.monotonic() + HEAD_START_SECONDS)
    # A pool's worker compiles only what it waits for, or each would start a compiler of its own.
    is_awaited: bool = False
    # Either keeps it out of the queue. A wait for all takes the unwanted ones back in.
    is_unwanted: bool = False
    is_dropped: bool = False
    # Whether its graph's parameters have been updated, so that backward graphs will be needed.
    is_trained: bool = False

    def tell_of_change(self, build: Build) -> None:
        for on_change in filter(None, self.listeners.copy().values()):
            on_change(build)


class Compiler:
    """Compiles each graph once. Inductor's come from disk, or else from the worker.

    The worker takes the graph that is in most demand first.

    An interrupt may land anywhere in the public methods. So they take no lock, and each change
    that they make is one store. The table of builds is also the queue, and a job that an interrupt
    has left in it goes on at the next `request` or `wait`.
    """

    # Off where the caller compares Inductor's code with eager itself, and has to see its faults.
    checks_code = True

    def __init__(self) -> None:
        self._builds: dict[_Key, Build] = {}
        self._threads: _WorkerThreads | None = None
        self._clock = Clock()
        # It pays for what the worker slows, and hears of new code. A session puts its own here.
        self.account = SessionAccount(time.perf_counter())
        # How long graphs have left a core to the worker, and how much of that they lost by it.
        self.lending_seconds = self.lost_seconds = 0.0
        _compilers.add(self)

    @property
    def needs_core(self) -> bool:
        """Whether the worker is compiling, and torch's threads would take every core."""
        threads = self._threads
        return (
            threads is not None
            and threads.is_working
            and torch.get_num_threads() >= threads.cores > 1
        )

    def pause_worker(self) -> None:
        """For a run that is to be timed: until `unpause_worker`, or until the pacer next looks.

        With a core taken from them, torch's threads can be tens of times slower than they are.
        Both methods take the worker's lock.
        """
        if self.needs_core and (threads := self._threads) is not None:
            threads.pause()

    def unpause_worker(self) -> None:
        if (threads := self._threads) is not None:
            threads.unpause()

    def request(
        self,
        graph: Graph,
        backend: Backend,
        example_inputs: Sequence[torch.Tensor],
        on_done: Listener,
        on_change: Listener | None = None,
    ) -> Build:
        """The graph's build. If that was done before, `on_done` is not called.

        `on_change` is told of a setback, and when the build leaves the queue or comes back to it.
        Call this under the graph's torch settings, and but for Inductor under its grad mode.
        """
        key = graph.key, graph.example, backend
        build = self._builds.get(key)
        if build is None:
            new = _begin(graph, backend, example_inputs, self._clock)
            if new.job is not None:
                new.job.listeners[on_done] = on_change
            is_done = new.is_done
            build = self._builds.setdefault(key, new)
            if build is new and is_done:
                on_done(build)
        if (job := build.job) is not None:
            job.listeners[on_done] = on_change
            self._wake()
        return build

    def note_run(self, build: Build, seconds: float, runs: int = 1) -> None:
        """For runs of its graph, each of this length, that had to do without its code."""
        if (job := build.job) is not None:
            job.demand.note_run(seconds, runs)
            if job.is_dropped or (job.is_unwanted and not job.demand.is_too_small):
                self._take_back(build, job)

    def wait(
        self, build: Build | None = None, on_progress: Callable[[int], None] | None = None
    ) -> None:
        """Return when `build`, or every build that has not been dropped, is done or forgotten.

        `on_progress` gets the number that are left, many times a second.
        """
        seconds = FIRST_SLICE_SECONDS
        while wanted := [
            (one, job)
            for one, job in self._pending()
            if one is build or (build is None and not job.is_dropped)
        ]:
            if on_progress is not None:
                on_progress(len(wanted))
            self.hurry()
            for one, job in wanted:
                job.is_awaited = True
                if one.is_shelved:
                    self._take_back(one, job)
            self._wake()
            _C.poll_signals()
            time.sleep(seconds)
            seconds = min(2 * seconds, MAX_SLICE_SECONDS)

    def drop_queue(self) -> None:
        """A compile that is under way runs on."""
        for build, job in self._pending():
            job.is_dropped, job.is_awaited = True, False
            job.tell_of_change(build)

    def _take_back(self, build: Build, job: _Job) -> None:
        job.is_unwanted = job.is_dropped = False
        job.tell_of_change(build)
        self._wake()

    def resume(self) -> None:
        """Go on with what `close` has left unfinished."""
        if self._threads is None:
            self._wake()

    def hurry(self) -> None:
        """The user's code has stopped running, so the worker would slow nothing."""
        for _, job in self._pending():
            job.not_before = 0.0

    def reset(self) -> None:
        """Forget every build. A compile that is under way runs on, for the disk cache alone."""
        self._builds = {}

    def close(self) -> None:
        """End the worker. Unfinished builds go on at the next `request`, `resume` or `wait`."""
        threads, self._threads = self._threads, None
        if threads is not None:
            threads.worker.close()

    def _pending(self) -> list[tuple[Build, _Job]]:
        return [(one, job) for one in self._builds.copy().values() if (job := one.job) is not None]

    def _wake(self) -> None:
        threads = self._threads = self._threads or _WorkerThreads(self)
        threads.wake()

    def _leave_parent(self) -> None:
        """A forked child has none of the threads, and must not talk to its parent's worker."""
        threads, self._threads = self._threads, None
        if threads is not None:
            threads.worker.disown()
        for _, job in self._pending():
            job.is_awaited = False


def _begin(
    graph: Graph, backend: Backend, example_inputs: Sequence[torch.Tensor], clock: Clock
) -> Build:
    build, start = Build(), time.perf_counter()
    try:
        torch_compat.COMPILING.require()
        if backend.is_inductor:
            check_graph(graph)
            return Build(job=_Job(graph, Demand(clock, len(graph.nodes))))
        build.function = compile_in_process(graph, backend, example_inputs)
    except Exception as error:
        build.cause = cause_of(error)
    build.seconds = time.perf_counter() - start
    return build


def _is_worth_fusing(backward: Graph) -> bool:
    return len(backward.nodes) >= MIN_BACKWARD_NODES


def _priority(job: _Job) -> tuple[bool, float]:
    return job.is_awaited, job.demand.expected_seconds


class _WorkerThreads:
    """A worker, and threads that load, compile and pace it. `close` dismisses it."""

    def __init__(self, compiler: Compiler) -> None:
        self.worker = Worker()
        self._compiler = compiler
        self._compiling: _Job | None = None
        self.cores = count_cores()
        self._pacer, self._is_paused = Pacer(self.cores), False
        self._pacing = BackgroundLoop("magpy pacer", lambda: self._compiling, self._pace)
        self._loops = (
            BackgroundLoop(
                "magpy loader", partial(self._next, False), partial(self._run, self._load)
            ),
            BackgroundLoop(
                "magpy compiler", partial(self._next, True), partial(self._run, self._compile)
            ),
        )

    @property
    def is_working(self) -> bool:
        return self._compiling is not None and not (self._pacer.is_held or self._is_paused)

    def pause(self) -> None:
        if self._pacing.is_running:  # Nothing else would let it go on.
            self._is_paused = True
            self.worker.hold(True)

    def unpause(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self.worker.hold(self._pacer.is_held)

    def wake(self) -> None:
        for is_missing, loop in enumerate(self._loops):
            try:
                loop.wake()
            except RuntimeError as error:
                while (work := self._next(bool(is_missing))) is not None:
                    self._finish(*work, Cause(Reason.WORKER_DIED, f"it can't start ({error})"))

    def _next(self, is_missing: bool) -> tuple[Build, _Job] | None:
        pending = self._compiler._pending() if self._compiler._threads is self else ()
        only_awaited = is_missing and is_pool_worker()
        queue = (
            (build, job)
            for build, job in pending
            if (job.entry is not None) is is_missing
            and not build.is_shelved
            and (job.is_awaited or not only_awaited)
        )
        return max(queue, key=lambda work: _priority(work[1]), default=None)

    def _run(
        self, step: Callable[[Build, _Job], GraphFunction | Cause | None], work: tuple[Build, _Job]
    ) -> None:
        build, job = work
        outcome: GraphFunction | Cause | None
        is_unwanted = job.demand.is_stale or job.demand.is_too_small
        if job.entry is not None and is_unwanted and not job.is_awaited:
            job.is_unwanted = True
            job.tell_of_change(build)
            return
        if job.entry is not None and not self._may_begin(job):
            return
        start = time.perf_counter()
        try:
            outcome = step(build, job)
        except Exception as error:
            outcome = cause_of(error)
        build.seconds += time.perf_counter() - start
        if outcome is None:
            self.wake()
        else:
            self._finish(build, job, outcome)

    def _may_begin(self, job: _Job) -> bool:
        """If not, it has waited a little."""
        if time.monotonic() < job.not_before:
            time.sleep(MAX_SLICE_SECONDS)
            return False
        if job.is_awaited or self._compiler.account.has_surplus(time.perf_counter()):
            return True
        before = self._read_load()
        time.sleep(PACE_SECONDS)
        return self._pacer.admits(before, self._read_load())

    def _load(self, build: Build, job: _Job) -> GraphFunction | Cause | None:
        entry = Entry(job.graph)
        found = entry.read()
        if isinstance(found, Cause):
            return found
        if found is not None:
            with contextlib.suppress(Exception):  # That costs a compile, which replaces the entry.
                function = self._function(found, build, job, entry)
                build.is_from_disk = True
                return function
        admit(job.graph)
        job.entry = entry
        return None

    def _compile(self, build: Build, job: _Job) -> GraphFunction | None:
        assert job.entry is not None
        self._pacer.begin(self._read_load())
        self._compiling = job
        try:
            with contextlib.suppress(RuntimeError):  # With no thread for that, it runs unpaced.
                self._pacing.wake()
            artifact = self.worker.compile(job.graph)
        except WorkerStoppedError as error:
            if not (error.may_retry and self._is_wanted(build)):
                raise
            build.setbacks += (error.cause,)
            job.tell_of_change(build)
            return None
        finally:
            self._compiling = None
        function = self._function(artifact, build, job, job.entry)
        job.entry.write(artifact)
        build.cache_problem = job.entry.problem
        for stage in artifact.plan.stages if artifact.plan and job.is_trained else ():
            if _is_worth_fusing(stage.backward) and not job.is_dropped and self._is_wanted(build):
                self._compiler.request(stage.backward, Backend("inductor"), [], lambda _: None)
        return function

    def _pace(self, _: _Job) -> None:
        time.sleep(PACE_SECONDS)
        is_awaited = any(job.is_awaited for _, job in self._compiler._pending())
        self._is_paused = False
        self.worker.hold(self._pacer.holds(self._compiler.account, is_awaited, self._read_load()))

    def _read_load(self) -> Reading:
        return read_load(self._compiler.lost_seconds, self._compiler.lending_seconds)

    def _function(self, artifact: Artifact, build: Build, job: _Job, entry: Entry) -> GraphFunction:
        """The one place where Inductor's code enters the session."""
        build.fits, plan = artifact.size_test(), artifact.plan
        graph = job.graph if plan is None else plan.forward
        whole = generated = Code(graph, artifact.load(graph, build.note_error))
        if plan is not None:
            backward_for = partial(_BackwardFunction, self._compiler, build)
            whole = Code(job.graph, with_history(job.graph, plan, generated.function, backward_for))
        build.unchecked = whole.function
        if not self._compiler.checks_code:
            return whole.function
        return Gate(whole, generated, partial(build.note_verdict, entry))

    def _finish(self, build: Build, job: _Job, outcome: GraphFunction | Cause) -> None:
        if not self._is_wanted(build):
            return
        try:
            if isinstance(outcome, Cause):
                build.cause = outcome
            else:
                build.function = outcome
            for on_done in job.listeners.copy():
                on_done(build)
            if build.function is not None:
                self._compiler.account.note_news()
        finally:
            build.job = None

    def _is_wanted(self, build: Build) -> bool:
        compiler = self._compiler
        return compiler._threads is self and any(one is build for one, _ in compiler._pending())


class _BackwardFunction:
    """A stage's backward graph: uncompiled, until compiled code has arrived and proved faster."""

    def __init__(self, compiler: Compiler, forward: Build, graph: Graph) -> None:
        self._compiler, self._graph = compiler, graph
        self._uncompiled = uncompiled(graph)
        self._chosen: GraphFunction | None = None
        self._choice: TierChoice | None = None
        self._read_numbers, self._build = free_numbers_reader(graph), Build()
        if not _is_worth_fusing(graph):
            self._chosen = self._uncompiled
        else:
            self._uncompiled = noting_uncompiled_backward(self._uncompiled)

            def note_old_verdict(build: Build) -> None:
                if build.is_dropped:
                    forward.note_backward_verdict(build)

            self._build = compiler.request(graph, Backend("inductor"), [], note_old_verdict)
            self._build.watchers[forward.note_backward_verdict] = None
            note_old_verdict(self._build)

    def __call__(self, *inputs: torch.Tensor) -> Any:
        function = self._chosen
        if passes_being_checked and function is not self._uncompiled:
            self._compiler.wait(self._build)
            function = self._build.unchecked or self._uncompiled
            self._chosen = self._build.function or self._uncompiled
        if function is None and not self._build.is_done:
            start, results = time.perf_counter(), self._uncompiled(*inputs)
            self._compiler.note_run(self._build, time.perf_counter() - start)
            return results
        if self._graph.is_dynamic and not self._fits(inputs):
            return self._uncompiled(*inputs)
        try:
            return function(*inputs) if function else self._choose(inputs)
        except Exception as error:
            results = self._uncompiled(*inputs)  # It writes to nothing, so it can run again.
            self._chosen = self._uncompiled
            if is_strict() and not is_out_of_memory(error):
                raise InternalError(f"a compiled backward pass raised {summary(error)}") from error
            return results

    def _fits(self, inputs: Sequence[torch.Tensor]) -> bool:
        build = self._build
        return build.function is not None and build.fits(self._read_numbers(*inputs))

    def _choose(self, inputs: Sequence[torch.Tensor]) -> Any:
        is_trusted, function = self._build.is_trusted, self._build.function
        if function is None or not is_trusted:
            return (function or self._uncompiled)(*inputs)
        self._choice = self._choice or TierChoice(self._graph, function, self._uncompiled)
        self._compiler.pause_worker()
        results = self._choice.run(inputs)
        self._chosen = self._choice.winner
        return results


_compilers: weakref.WeakSet[Compiler] = weakref.WeakSet()


def _after_fork() -> None:
    for compiler in _compilers:
        compiler._leave_parent()


os.register_at_fork(after_in_child=_after_fork)
