"""The session's graphs, and the function that runs each under each backend."""

from __future__ import annotations

import functools
import statistics
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Protocol

import torch

from magpy_nb import torch_compat
from magpy_nb.backends.choice import Backend
from magpy_nb.backends.declined import DeclinedError, cause_of
from magpy_nb.backends.eager import hazards
from magpy_nb.backends.eager.recording import record
from magpy_nb.backends.fx_module import GraphFunction, free_numbers_reader, uncompiled
from magpy_nb.backends.inductor.eager_call import BadDataError, MispredictedError
from magpy_nb.backends.openmp import call_with_a_thread_less
from magpy_nb.builds.compiler import Build, Compiler
from magpy_nb.errors import InternalError, is_strict
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.reasons import Cause, Origin, Reason
from magpy_nb.ir.steps import Step
from magpy_nb.policy.account import SessionAccount
from magpy_nb.policy.quota import HITS_PER_CAPTURE
from magpy_nb.policy.trials import BURST_SECONDS
from magpy_nb.policy.weight import WINDOW_RUNS
from magpy_nb.report.events import EventLog, GraphLog, RegionLog
from magpy_nb.report.usage import Usage
from magpy_nb.runtime.heap import raise_trim_threshold
from magpy_nb.runtime.makers import CpuMaker, GpuMaker
from magpy_nb.runtime.scheduled import EagerTier, Scheduled
from magpy_nb.runtime.stand_ins import StandIns
from magpy_nb.runtime.updates import scheduled_update
from magpy_nb.verify.launches import Recorder

MAX_VARIANTS = 4
MAX_REMEMBERED_SIZES = 4096
# What compiled code may raise where eager doesn't, through no fault of ours.
EXCUSES: dict[object, str] = {
    MemoryError: "its code ran out of memory",
    MispredictedError: "torch mispredicts what one of its ops returns",
}


class Holder(Protocol):
    """The runner of a record."""

    def give_up_code(self, shared: SharedGraph) -> None: ...

    def note_schedule(self, shared: SharedGraph) -> None: ...


class SharedGraph:
    """One graph under one backend, shared by all the records that hold it."""

    def __init__(self, graphs: Graphs, graph: Graph, backend: Backend, origin: Origin) -> None:
        self.graph = graph
        self.backend = backend
        self.build: Build | None = None
        self.log = GraphLog(graph.key, origin, len(graph.nodes), backend.name)
        # The region that it was first captured in, and the steps of that record.
        self.region: RegionLog | None = None
        self.steps: list[Step] = []
        self.effects: list[Step] = []
        self.usage = Usage()
        self.runners: weakref.WeakSet[Holder] = weakref.WeakSet()
        self.account, self.is_awaited = graphs.account, False
        self._graphs = graphs
        self._compiling_backend = replace(backend, cuda_graphs=None)  # The code is the same.
        # On a GPU, what launches the code of each trusted build.
        self._launchers: dict[Build, GraphFunction] = {}
        # Its latest uncompiled runs on all threads, and their median. One that the worker has
        # slowed would otherwise hide all that the worker costs.
        self._recent_seconds: deque[float] = deque(maxlen=WINDOW_RUNS)
        self._usual_seconds = 0.0
        # Of the parameters of its latest timed run, by their ids.
        self._versions: dict[int, int] = {}
        # Those of its builds that are done, or have had a setback.
        self._reported: dict[Build, None] = {}

    @functools.cached_property
    def as_written(self) -> GraphFunction:
        start, function = perf_counter(), uncompiled(self.graph)
        self.account.charge_since(start, perf_counter())
        return function

    @functools.cached_property
    def eager_tier(self) -> EagerTier | None:
        graph = self.graph
        if not (self.backend.is_own and self._admits_schedules(hazards.check_graph)):
            return None
        if graph.gpu is None:
            function = self._partly_scheduled if graph.is_dynamic else self.as_written
            return EagerTier(self, function, CpuMaker(graph, self.as_written))
        maker = self._gpu_maker(self.as_written, functools.partial(record, graph))
        return EagerTier(self, self.as_written, maker)

    @functools.cached_property
    def _partly_scheduled(self) -> GraphFunction:
        """For a graph that has no schedule, or none for most sizes."""
        if not self.backend.is_own:
            return self.as_written
        start, stand_ins = perf_counter(), self._graphs.stand_ins.for_graph(self.graph)
        update = scheduled_update(self)
        function = uncompiled(self.graph, update, stand_ins) if update or stand_ins else None
        self.account.charge_since(start, perf_counter())
        return function or self.as_written

    def _admits_schedules(self, check: Callable[[Graph], None]) -> bool:
        try:
            if self.graph.gpu is not None and not self.backend.has_cuda_graphs:
                raise DeclinedError("CUDA graphs are off")
            check(self.graph)
        except (DeclinedError, torch_compat.MissingError) as error:
            self.log.schedule_cause = cause_of(error)
            return False
        return True

    def _gpu_maker(self, plain: GraphFunction, recorder: Recorder) -> GpuMaker:
        return GpuMaker(self.graph, plain, recorder, is_bounded=not self.backend.cuda_graphs)

    def function_of(self, build: Build) -> GraphFunction | None:
        """Once it is trusted, Inductor's code for a GPU is launched from schedules too."""
        is_trusted, function = build.is_trusted, build.function
        if function is None or not (is_trusted and self.graph.gpu and self.backend.is_inductor):
            return function
        if build not in self._launchers:
            if self._admits_schedules(hazards.check_any_schedule):
                recorder = function.record  # type: ignore[attr-defined]
                function = Scheduled(self, function, self._gpu_maker(function, recorder))
            self._launchers[build] = function
        return self._launchers[build]

    @functools.cached_property
    def uncompiled(self) -> GraphFunction:
        """The quickest way to run eager's kernels."""
        return self.eager_tier or self._partly_scheduled

    def note_schedule(self) -> None:
        self.account.note_news()
        if self._recent_seconds:  # It is faster now, and is timed anew with the worker paused.
            self._recent_seconds.clear()
            self._graphs.compiler.pause_worker()
        for runner in list(self.runners):
            runner.note_schedule(self)

    @property
    def compiled(self) -> GraphFunction | None:
        return self.function_of(self.build) if self.build and self.log.state == "compiled" else None

    @property
    def is_being_checked(self) -> bool:
        """Whether its compiled code still takes longer than it will, and so is not to be timed."""
        return self.compiled is not None and not any(one.is_trusted for one in list(self._reported))

    @property
    def is_settled(self) -> bool:
        return self.log.state in ("compiled", "uncompiled")

    @functools.cached_property
    def _may_lend(self) -> bool:
        """Fewer threads add in another order, as Inductor's code will."""
        return (
            self.backend.is_inductor and self.graph.gpu is None and not self.graph.is_deterministic
        )

    def request(self, inputs: Sequence[torch.Tensor]) -> None:
        """Whatever an interrupt leaves undone here, the next call does."""
        grad_enabled = torch.is_grad_enabled()
        try:
            if self.build is None and self.backend.is_eager and not torch_compat.COMPILING.missing:
                self.build = Build(self.uncompiled)
            elif self.build is None and self.backend.is_inductor and self.graph.is_deterministic:
                # Fused code rounds otherwise, and timing decides at which step it arrives.
                self.build = Build(cause=Cause(Reason.DETERMINISTIC))
            elif self.build is None:
                self.log.state = "compiling"
                torch_compat.set_grad_enabled(self.graph.grad_enabled)
                self.build = self._graphs.compiler.request(
                    self.graph, self._compiling_backend, inputs, self._on_done, self._count
                )
                torch_compat.set_grad_enabled(grad_enabled)
            if self.build.is_done:
                self._on_done(self.build)
            else:
                self._graphs.compiler.resume()
        except BaseException:
            torch_compat.set_grad_enabled(grad_enabled)
            if self.build is None:
                self.log.state = "captured"
            elif self.build.is_done:
                self._on_done(self.build)
            raise

    @property
    def quiet_runs(self) -> int:
        """So many short runs may follow one that is timed, since the timing would slow them."""
        if not self._usual_seconds or self._graphs.compiler.needs_core:
            return 0
        return min(int(BURST_SECONDS / self._usual_seconds), HITS_PER_CAPTURE)

    def run_while_compiling(
        self, inputs: Sequence[torch.Tensor], runs: int = 1
    ) -> tuple[torch.Tensor, ...]:
        """It leaves the worker a core, if that has none. The account pays for the time lost.

        Its time stands for so many `runs`.
        """
        function, compiler, account = self.uncompiled, self._graphs.compiler, self.account
        lends = self._usual_seconds and compiler.needs_core and self._may_lend
        start, one_off = perf_counter(), account.one_off_seconds
        outputs = call_with_a_thread_less(function, inputs) if lends else function(*inputs)
        seconds = max(perf_counter() - start - (account.one_off_seconds - one_off), 0.0)
        if lends:
            compiler.lending_seconds += seconds
            compiler.lost_seconds += seconds - self._usual_seconds
        else:
            self._recent_seconds.append(seconds)
            self._usual_seconds = statistics.median_low(self._recent_seconds.copy() or [seconds])
        self.note_uncompiled_run(seconds, runs)
        if self.graph.histories:
            self._look_for_training(inputs)
        return outputs

    def _look_for_training(self, inputs: Sequence[torch.Tensor]) -> None:
        """Inference without `no_grad` has histories too, and needs no backward graph."""
        if self.build is None or (job := self.build.job) is None or job.is_trained:
            return
        leaves = (one for one in inputs if one.requires_grad and one.is_leaf)
        versions = {id(one): torch_compat.version_or_zero(one) for one in leaves}
        job.is_trained = any(versions.get(key, old) != old for key, old in self._versions.items())
        self._versions = versions

    def note_uncompiled_run(self, seconds: float, runs: int = 1) -> None:
        if self.build is not None:
            self._graphs.compiler.note_run(self.build, seconds, runs)

    def wait(self) -> None:
        self._graphs.compiler.wait(self.build)
        self.raise_fault(self.log.cause)

    @property
    def has_refused_data(self) -> bool:
        """Whether its code last raised at values that it leaves to eager, which is no fault."""
        return self._last_error() is BadDataError

    def _last_error(self) -> type[BaseException] | None:
        errors = [build.last_error for build in list(self._reported)]
        return max(errors, key=lambda error: error[0])[1] if errors else None

    def reject(self) -> None:
        if self.compiled is not None:
            # Only Inductor's code is ours to answer for.
            reason = Reason.FAULT if self.backend.is_inductor else Reason.NOT_COMPILABLE
            cause = Cause(reason, "the compiled code raised where eager doesn't")
            if excuse := EXCUSES.get(self._last_error()):
                cause = Cause(Reason.NOT_COMPILABLE, excuse)
            self.log.state, self.log.cause = "uncompiled", cause
        self.raise_fault(self.log.cause)

    def drop(self, cause: Cause) -> None:
        """No record runs its compiled code again, under any flags."""
        self.log.state, self.log.cause = "uncompiled", cause
        for runner in list(self.runners):
            runner.give_up_code(self)

    def raise_fault(self, cause: Cause | None) -> None:
        if cause is not None and cause.reason is Reason.FAULT and is_strict():
            raise InternalError(cause.detail)

    def _on_done(self, build: Build) -> None:
        if not self.is_settled:
            self.build = build
            self.log.cause = build.cause
            self._count(build)
            self.log.state = "uncompiled" if build.function is None else "compiled"

    def _count(self, build: Build) -> None:
        """It may be called again for the same build."""
        self._reported[build] = None
        build.watchers[self._note_verdict] = None
        log, builds = self.log, list(self._reported)
        if build is self.build and not build.is_done:
            log.state = "captured" if build.is_shelved else "compiling"
        before, log.compile_seconds = log.compile_seconds, sum(one.seconds for one in builds)
        if self.region is not None:
            self.region.compile_seconds += log.compile_seconds - before
        usable = [one for one in builds if one.function is not None]
        log.loads = sum(one.is_from_disk for one in usable)
        log.compiles = len(usable) - log.loads
        log.setbacks = tuple(cause for one in builds for cause in one.setbacks)
        log.cache_problem = build.cache_problem or log.cache_problem
        if build.is_dropped and build is not self.build:  # A variant, whose verdict was on disk.
            self._note_verdict(build)

    def _note_verdict(self, build: Build) -> None:
        causes = (cause for one in list(self._reported) for cause in one.backward_causes)
        self.log.backward_causes = tuple(dict.fromkeys(causes))
        if build.cause is not None:  # One wrong variant discredits the others.
            self.drop(build.cause)


class NoVariantError(RuntimeError):
    """None of a graph's compiled functions serves these sizes."""


class DynamicGraph(SharedGraph):
    """Compiled code holds for a range of sizes. Sizes outside that get a variant of their own."""

    def __init__(self, graphs: Graphs, graph: Graph, backend: Backend, origin: Origin) -> None:
        super().__init__(graphs, graph, backend, origin)
        self.read_numbers = free_numbers_reader(graph)
        self._variants: list[Build] = []
        self._chosen: dict[tuple[int, ...], GraphFunction] = {}

        def run(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            numbers = self.read_numbers(*inputs)
            function = self._chosen.get(numbers) or self.function_for(numbers)
            if function is None:
                raise NoVariantError
            return function(*inputs)

        run.is_atomic = backend.is_inductor and not graph.histories  # type: ignore[attr-defined]
        run.has_variants = backend.is_inductor  # type: ignore[attr-defined]
        self._run = run

    @property
    def compiled(self) -> GraphFunction | None:
        function = super().compiled
        return function if self.backend.is_eager else function and self._run

    def function_for(self, numbers: tuple[int, ...]) -> GraphFunction | None:
        if len(self._chosen) >= MAX_REMEMBERED_SIZES:
            self._chosen.clear()
        for build in filter(None, (self.build, *self._variants)):
            is_trusted, function = build.is_trusted, self.function_of(build)
            if function is not None and build.fits(numbers):
                return self._chosen.setdefault(numbers, function) if is_trusted else function
        return None

    def note_uncompiled_run(self, seconds: float, runs: int = 1) -> None:
        for build in filter(None, (self.build, *self._variants)):
            self._graphs.compiler.note_run(build, seconds, runs)

    @property
    def may_add_variant(self) -> bool:
        is_idle = all(build.is_done for build in self._variants)
        return is_idle and self.compiled is not None and len(self._variants) < MAX_VARIANTS

    def request_variant(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], wait: bool
    ) -> None:
        """For the sizes of a run. One that is on its way may well serve them too."""
        if not self.may_add_variant:
            self._graphs.compiler.resume()
            return
        compiler, graph = self._graphs.compiler, self.graph.at(inputs, outputs)
        build = compiler.request(graph, self._compiling_backend, inputs, self._count, self._count)
        self._variants.append(build)
        if build.is_done:
            self._count(build)
        if wait:
            compiler.wait(build)


class Graphs:
    def __init__(self, compiler: Compiler, log: EventLog, account: SessionAccount) -> None:
        self.compiler = compiler
        self.log = log
        self.account = account
        self.stand_ins = StandIns(account)
        self._shared: dict[tuple[str, Backend], SharedGraph] = {}

    def distinct(self) -> list[SharedGraph]:
        """In the order of their capture, whatever their backends."""
        return [first for first, *_ in self.by_key().values()]

    def by_key(self) -> dict[str, list[SharedGraph]]:
        groups: dict[str, list[SharedGraph]] = {}
        for shared in list(self._shared.values()):
            groups.setdefault(shared.graph.key, []).append(shared)
        return groups

    def share(self, graph: Graph, backend: Backend, origin: Origin) -> SharedGraph:
        if backend.cuda_graphs is not None and graph.gpu is None:
            backend = replace(backend, cuda_graphs=None)
        key = graph.key, backend
        if key not in self._shared:
            raise_trim_threshold()
            kind = DynamicGraph if graph.is_dynamic else SharedGraph
            self._shared[key] = kind(self, graph, backend, origin)
        if len(self.log.graphs) < len(self._shared):  # Also after an interrupt just here.
            shared = list(self._shared.values())
            self.log.graphs += [one.log for one in shared[len(self.log.graphs) :]]
        return self._shared[key]
