"""What the worker sends back, and how the kernel turns it into a function."""

from __future__ import annotations

import functools
import hashlib
import importlib.machinery
import importlib.util
import shutil
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from magpy_nb import torch_compat
from magpy_nb.backends import run_log
from magpy_nb.backends.autograd.plan import Plan
from magpy_nb.backends.cuda.generated import on_tape
from magpy_nb.backends.declined import DeclinedError
from magpy_nb.backends.eager.tape import Tape, on_own_storage
from magpy_nb.backends.fx_module import GraphFunction
from magpy_nb.backends.inductor.eager_call import EagerCall, require
from magpy_nb.backends.inductor.folders import scratch_folders
from magpy_nb.backends.inductor.varying_products import multiply
from magpy_nb.backends.outputs import conforming, copy_with_strides, overwrite
from magpy_nb.backends.parts import parts_of
from magpy_nb.ir import sizes, torch_settings
from magpy_nb.ir.graph import Graph
from magpy_nb.ir.schedule import Schedule
from magpy_nb.torch_compat.gpu import load_kernel

# Inductor's entry point. It empties the list that it is given.
Call = Callable[[list[Any]], Sequence[Any]]

# Triton kernels are specialised for pointers that are multiples of this.
ALIGNMENT = 16

_DTYPES = {name for name, value in vars(torch).items() if type(value) is torch.dtype}
# Some dtypes, such as `bool`, share their name with a tensor's method.
_UNDISPATCHED = {"clear", "empty_strided_cpu", "torch", *_DTYPES.difference(dir(torch.Tensor))}
_NOTHING = torch.empty(0, dtype=torch.bool, device="cpu")
# By digest. A library can't be unloaded, so each is loaded once.
_libraries: dict[str, Any] = {}


@dataclass(frozen=True, slots=True)
class Artifact:
    """It refers to no file, so it can be kept as one, and outlive it."""

    # A Python module that defines `call`. That returns the graph's outputs, then some of its own.
    source: str
    # An extension module with the C++ kernels that `call` uses, if there are any.
    library: bytes | None
    # The source of each Triton kernel, by name.
    triton_kernels: dict[str, str]
    constants: dict[str, torch.Tensor]
    # What `call` takes after the graph's inputs.
    literals: tuple[torch.Tensor, ...]
    eager_calls: tuple[EagerCall, ...]
    # The inputs that `call` may have written to by the time that it raises.
    written_early: tuple[int, ...]
    # An input's index, once for each time that eager bumps its version.
    version_bumps: tuple[int, ...]
    # The worker's `cache_keys.toolchain()`, and its version of torch.
    made_with: str
    torch_version: str
    # If the graph's results have a history. The code is then that of the plan's forward graph.
    plan: Plan | None = None
    # Python that says whether the code serves a dynamic graph's free numbers, which are `n`.
    condition: str = "True"
    # The kernels that `library` was built from, for people to read.
    cpp_kernels: tuple[str, ...] = ()
    # What `build_kernel` has made of each Triton kernel, so that loading compiles nothing.
    built_kernels: dict[str, bytes | None] = field(default_factory=dict)

    def size_test(self) -> Callable[[Sequence[int]], bool]:
        def fits(numbers: Sequence[int]) -> bool:
            try:
                return bool(sizes.evaluate(self.condition, *numbers))
            except (ArithmeticError, NameError, ValueError):
                return False

        return fits

    def load(
        self, graph: Graph, on_error: Callable[[BaseException], None] = lambda error: None
    ) -> GraphFunction:
        """Safe on any thread: this runs no tensor op and changes no setting."""
        module = self._import()
        call = _as_called(module.call, graph)
        count, literals, bumps = len(graph.outputs), self.literals, self.version_bumps
        at_risk = self.written_early
        parts = parts_of(self.source, self.cpp_kernels, self.triton_kernels)
        is_conforming, is_bare = False, call is module.call and not at_risk and _is_bare(call)

        def note_conformity() -> None:
            nonlocal is_conforming
            is_conforming = True

        conformed = conforming(
            lambda *inputs: call([*inputs, *literals])[:count],
            graph.output_specs,
            (*self.constants.values(), *literals),
            on_needless=note_conformity,
        )
        below_autograd, bump_versions = torch_compat.below_autograd, torch_compat.bump_versions

        def run_below_autograd(inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            with below_autograd():
                backups = [(inputs[index], inputs[index].clone()) for index in at_risk]
                try:
                    if is_conforming:
                        return tuple(call([*inputs, *literals])[:count])
                    return conformed(*inputs)
                except BaseException:
                    for tensor, backup in backups:
                        overwrite(tensor, backup)
                    raise

        def run(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            if run_log.open_logs:
                run_log.note_code(parts)
            try:
                if is_conforming and is_bare:
                    results = tuple(call([*inputs, *literals])[:count])
                else:
                    results = run_below_autograd(inputs)
            except BaseException as error:  # A poll's, too.
                on_error(error)
                raise
            if bumps:
                bump_versions([inputs[index] for index in bumps])
            return results

        run.is_atomic = True  # type: ignore[attr-defined]
        run.record = functools.partial(self._record, module, graph)  # type: ignore[attr-defined]
        return run

    def _record(self, module: Any, graph: Graph, inputs: Sequence[torch.Tensor]) -> Schedule:
        """It writes to the inputs and draws random numbers, as the code does."""
        aliases = list(map(on_own_storage, inputs))
        tape, constants = Tape(aliases, graph.gpu), (*self.constants.values(), *self.literals)
        for constant in constants:
            tape.add_constant(constant)
        call = _as_called(
            on_tape(module.call, tape, self.triton_kernels, self.written_early), graph
        )
        function = conforming(
            lambda *given: call([*given, *self.literals])[: len(graph.outputs)],
            graph.output_specs,
            constants,
        )
        with torch_compat.below_autograd(), torch_compat.dispatching_to(tape):
            outputs = function(*aliases)
        return tape.finish(outputs)

    def _import(self) -> Any:
        module: Any = types.ModuleType("magpy_compiled")
        vars(module).update(self.constants, eager_call=_eager_call_function(self.eager_calls))
        module.commit, module.multiply = _commit, multiply
        if self.library is not None:
            module.kernels = _library(self.library)
        for name, source in self.triton_kernels.items():
            setattr(module, name, load_kernel(name, source, self.built_kernels[name]))
        exec(compile(self.source, "<compiled graph>", "exec"), vars(module))
        return module


def _as_called(call: Call, graph: Graph) -> Call:
    if graph.gpu is not None:
        call = with_aligned_inputs(call, graph.mutated)
    return _without_autocast(call) if torch_settings.has_autocast(graph.settings) else call


def _is_bare(call: Any) -> bool:
    """Whether it only allocates and runs C++ kernels, so that autograd could see none of it."""
    names = call.__code__.co_names
    return all(name in _UNDISPATCHED or name.startswith("cpp_fused") for name in names)


def _commit(flags: list[torch.Tensor]) -> torch.Tensor:
    """There is one flag for each device with checks."""
    require(*flags)
    return _NOTHING


def _eager_call_function(calls: Sequence[EagerCall]) -> Callable[..., list[torch.Tensor]]:
    functions = [call.function() for call in calls]

    def eager_call(
        index: int, tensors: list[torch.Tensor], numbers: list[int], token: Any
    ) -> list[torch.Tensor]:
        return [torch.empty_like(token), *functions[index](tensors, numbers)]

    return eager_call


def _library(content: bytes) -> Any:
    digest = hashlib.sha256(content).hexdigest()
    if digest not in _libraries:
        library = _load_from_copy(content, f"{digest}.so")
        library.bind(torch_compat.data_pointer_function())
        _libraries[digest] = library
    return _libraries[digest]


def _load_from_copy(content: bytes, name: str) -> Any:
    """The copy is gone on return. Truncating a library that is in use would crash the process."""
    failure: Exception = OSError("no private temporary folder has room")
    for folder in scratch_folders(len(content)):
        try:
            (folder / name).write_bytes(content)
            path = str(folder / name)
            loader = importlib.machinery.ExtensionFileLoader("magpy_compiled.kernel", path)
            spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
            assert spec is not None
            return importlib.util.module_from_spec(spec)
        except (OSError, ImportError) as error:
            failure = error
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    raise DeclinedError(f"its library can't be loaded ({failure})") from failure


def with_aligned_inputs(call: Call, mutated: Sequence[int]) -> Call:
    """A slice such as `x[1:]` has the same spec as an aligned tensor, so it may come any time."""

    def aligned_call(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        write_back = []
        for index, tensor in enumerate(inputs):
            if tensor.data_ptr() % ALIGNMENT:
                inputs[index] = copy_with_strides(tensor, tensor.stride())
                if index in mutated:
                    write_back.append((tensor, inputs[index]))
        results = call(inputs)
        for tensor, copy in write_back:
            tensor.copy_(copy)
        return results

    return aligned_call


def _without_autocast(call: Call) -> Call:
    """The casts are compiled in already."""

    def uncast_call(inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        with torch_compat.autocast_disabled():
            return call(inputs)

    return uncast_call
