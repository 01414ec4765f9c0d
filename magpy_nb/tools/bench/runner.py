"""One side of a comparison, in the process that it has to itself."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import magpy_nb
from magpy_nb import torch_compat
from magpy_nb.tools.bench import dump, timers, watching
from magpy_nb.tools.bench.plan import EAGER, MAGPY, TORCH_COMPILE, Case, Side
from magpy_nb.tools.bench.tuning import Choice, Tuning
from magpy_nb.tools.bench.workload import Workload, seed_all
from magpy_nb.tools.command import as_bad_input, counted
from magpy_nb.tools.targets import Target
from magpy_nb.torch_compat import tuning_hooks

# The same for all sides, so that a target with state is compared at the same step. A backward
# graph of ours is compiled later than its forward graph, and a CUDA graph is recorded later still.
WARM_UP_CALLS, LONG_WARM_UP_CALLS = 4, 12


@dataclass(frozen=True, slots=True)
class Job:
    side: Side
    case: Case
    target: Target
    backend: str | Target
    # None leaves autotuning alone.
    choices: dict[str, Choice] | None
    dumps: bool


class Prepared(NamedTuple):
    shapes: str
    results: dict[str, Any]
    draws_random_numbers: bool
    warm_up_seconds: float
    tuning: Tuning | None


class Finished(NamedTuple):
    ran_as: str
    notes: list[str]
    files: dump.Files


class Runner:
    """For each case: `prepare`, `use_timer`, many a `take_turn`, and `finish`."""

    def __init__(self) -> None:
        self._lasting = contextlib.ExitStack()

    def prepare(self, job: Job) -> Prepared:
        self.close()
        self._job, case = job, job.case
        self._launched: list[Any] = []
        self._sources: list[str] = []
        seed_all(case.seed)
        with case.place.blamed():
            target = job.target.load()
        workload = Workload(case, target)
        self._lasting.enter_context(torch.set_grad_enabled(case.backward))
        if case.threads is not None:
            self._lasting.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(case.threads)
        is_on_gpu = workload.device.type == "cuda"
        if is_on_gpu:
            has_cuda_graphs = job.side.arguments.get("cuda_graphs")
            torch.cuda.synchronize(workload.device)
            self._lasting.enter_context(torch.cuda.device(workload.device))
            # Our own CUDA graphs are for the default stream.
            stream = torch.cuda.default_stream() if has_cuda_graphs else _own_stream(case.device)
            self._lasting.enter_context(torch.cuda.stream(stream))
        self._call = workload.bind(self._wrap(workload.target))

        tuning = None if job.choices is None else Tuning(job.choices)
        with self._hooks(tuning):
            start = time.perf_counter()
            for _ in range(LONG_WARM_UP_CALLS if case.backward or is_on_gpu else WARM_UP_CALLS):
                self._call()
                magpy_nb.wait()
            seconds = time.perf_counter() - start
            results = workload.observe(self._call)
        return Prepared(workload.shapes, results, workload.has_drawn(), seconds, tuning)

    def obstacle_to_recording(self) -> str:
        """Why this side's call can't be put in a CUDA graph, if that is known without trying."""
        arguments = self._job.side.arguments
        if (
            arguments.get("cuda_graphs")
            or arguments.get("mode") in ("reduce-overhead", "max-autotune")
            or arguments.get("backend") == "cudagraphs"
            or arguments.get("options", {}).get("triton.cudagraphs")
        ):
            return "replays CUDA graphs of its own"
        return "waits for the device" if timers.waits_for_the_device(self._call) else ""

    def use_timer(self, kind: str) -> None:
        self._timer = timers.TIMERS[kind](self._call)

    def take_turn(self, calls: int) -> float:
        return timers.take_turn(self._timer, calls)

    def finish(self, gpu_target: str | None) -> Finished:
        side, dumps = self._job.side, self._job.dumps
        seen = watching.watch(self._call)
        launched = self._launched
        is_inductor = self._job.backend == "inductor"
        if side.use == MAGPY and is_inductor:  # Code that proved slower ran only in the warm-up.
            names = {part.name for parts in seen.log.code for part in parts}
            launched = [one for one in launched if tuning_hooks.kernel_name(one) in names]
        files = dump.of_launches(launched) if dumps else {}
        if side.use == MAGPY:
            ran_as, notes = watching.judge(seen)
            if dumps and ran_as != watching.PLAIN:
                files |= dump.of_code(seen.log.code) or dump.of_captured_graphs()
            if gpu_target is not None:
                try:
                    files |= dump.for_target(gpu_target)
                except (RuntimeError, ImportError) as error:  # The timings still stand.
                    notes.append(str(error))
            return Finished(ran_as, notes, files)
        ran_as, notes = (EAGER, []) if side.use == EAGER else self._judge_torch()
        if seen.hits:
            notes.append("the target itself calls code that is under magpy_nb.compile")
        files |= dump.of_sources(self._sources, "output_code.py" if is_inductor else "captured.py")
        return Finished(ran_as, notes, files)

    def close(self) -> None:
        """The next case starts from nothing: no record, no size that has become symbolic."""
        self._lasting.close()
        for name in ("_call", "_timer"):
            vars(self).pop(name, None)

    def _wrap(self, target: Any) -> Callable[..., Any]:
        side = self._job.side
        if side.use == EAGER:
            plain: Callable[..., Any] = target
            return plain
        backend = self._job.backend
        with side.place.blamed():
            found = backend if isinstance(backend, str) else backend.load_function()
        arguments: dict[str, Any] = side.arguments | {"backend": found}
        with as_bad_input(side.place.error, f"side {side.name}"):
            if side.use == MAGPY:
                self._lasting.callback(magpy_nb.reset)
                ours: Callable[..., Any] = magpy_nb.compile(target, wait=True, **arguments)
                return ours
            self._lasting.callback(torch.compiler.reset)
            self._counts_before = tuning_hooks.dynamo_counts()
            if self._job.dumps and backend != "inductor":
                arguments["backend"] = self._noting_graphs(found)
            theirs: Callable[..., Any] = torch.compile(target, **arguments)
            return theirs

    def _noting_graphs(self, backend: Any) -> Callable[..., Any]:
        compile_graph = torch_compat.registered_backend(backend)

        def noting(module: torch.fx.GraphModule, inputs: Any, **settings: Any) -> Any:
            self._sources.append(module.code)
            return compile_graph(module, inputs, **settings)

        return noting

    @contextlib.contextmanager
    def _hooks(self, tuning: Tuning | None) -> Iterator[None]:
        """Only for the warm-up, so that none of them is timed."""
        job = self._job
        with contextlib.ExitStack() as stack:
            if job.side.use == TORCH_COMPILE and job.dumps:
                stack.enter_context(tuning_hooks.collecting_output_code(self._sources))
            if job.side.use == TORCH_COMPILE and tuning is not None:
                stack.enter_context(tuning_hooks.choosing_algorithms(tuning))
            if job.case.device != "cpu" and (job.dumps or tuning is not None):
                stack.enter_context(tuning_hooks.watching_launches(self._launched, tuning))
            yield

    def _judge_torch(self) -> tuple[str, list[str]]:
        now = tuning_hooks.dynamo_counts()
        graphs, breaks = (a - b for a, b in zip(now, self._counts_before, strict=True))
        if not graphs:
            return watching.PLAIN, ["torch.compile made no graph"]
        return (watching.PARTLY, [counted(breaks, "break")]) if breaks else (watching.COMPILED, [])


@functools.cache
def _own_stream(device: str) -> Any:
    """Work on the default stream can't be recorded."""
    stream: Any = torch.cuda.Stream
    return stream(device)
