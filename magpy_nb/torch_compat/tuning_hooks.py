"""Where Inductor chooses and launches kernels, for the bench to record and replay its choices.

It tunes in two places: among algorithms for a product or a convolution while it compiles, and among
a Triton kernel's configurations at that kernel's first launch.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from magpy_nb.torch_compat.inductor import configured
from magpy_nb.torch_compat.lookup import load, replaced, torch_module

# Code from these caches would come with its choices made, and without its assembly.
WITHOUT_CACHES = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
ASSEMBLY = ("ttgir", "ptx")
_HEURISTICS = "_inductor.runtime.triton_heuristics"


class Tuning(Protocol):
    """Choices by key: those to repeat, and those that are made."""

    def find(self, key: str) -> str | dict[str, Any] | None: ...

    def note(self, key: str, choice: str | dict[str, Any]) -> None: ...


def dynamo_counts() -> tuple[int, int]:
    """The graphs that `torch.compile` has made in this process, and the breaks that it has met."""
    counters = load("_dynamo.utils", "counters")
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


@contextlib.contextmanager
def collecting_output_code(sources: list[str]) -> Iterator[None]:
    with (
        configured(WITHOUT_CACHES),
        replaced("_inductor.graph", "GraphLowering.save_output_code", lambda _: sources.append),
    ):
        yield


@contextlib.contextmanager
def choosing_algorithms(tuning: Tuning) -> Iterator[None]:
    place = "_inductor.select_algorithm", "AlgorithmSelectorCache.lookup"
    time_all = load(*place)

    def lookup(cache: Any, choices: list[Any], op: str, inputs: str, *args: Any, **kw: Any) -> Any:
        key = f"{op} {inputs}"
        chosen = [one for one in choices if _algorithm_name(one) == tuning.find(key)]
        timings = time_all(cache, chosen[:1] or choices, op, inputs, *args, **kw)
        if not timings:
            return timings
        best = min(timings, key=timings.get)
        tuning.note(key, _algorithm_name(best))
        return {best: timings[best]}

    with (
        configured(WITHOUT_CACHES | _without_timed_fusion()),
        replaced(*place, lambda _: lookup),
    ):
        yield


def _without_timed_fusion() -> dict[str, bool]:
    """Whether to fuse into a template would be timed too, in a place that has no hook."""
    is_renamed = hasattr(torch_module("_inductor.config"), "benchmark_template_fusion")
    return {"benchmark_template_fusion" if is_renamed else "benchmark_epilogue_fusion": False}


def _algorithm_name(choice: Any) -> str:
    """Without the number that says how many were made before it."""
    return f"{re.sub(r'_[0-9]+$', '', choice.name)} {choice.description}".strip()


@contextlib.contextmanager
def watching_launches(launched: list[Any], tuning: Tuning | None) -> Iterator[None]:
    """Lists each Triton kernel that is launched, and gives it its recorded configuration."""
    launch = load(_HEURISTICS, "CachingAutotuner.run")

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if kernel in launched:
            return launch(kernel, *args, **kwargs)
        launched.append(kernel)
        if tuning is None:
            return launch(kernel, *args, **kwargs)
        key = _kernel_key(kernel)
        if isinstance(recorded := tuning.find(key), dict):
            _pin(kernel, recorded)
        result = launch(kernel, *args, **kwargs)
        tuning.note(key, configuration_of(kernel))
        return result

    with replaced(_HEURISTICS, "CachingAutotuner.run", lambda _: run):
        yield


def kernel_name(kernel: Any) -> str:
    return str(kernel.inductor_meta.get("kernel_name") or kernel.fn.__name__)


def _kernel_key(kernel: Any) -> str:
    """The same for the same code, whatever its place in a graph."""
    source = getattr(kernel.fn, "src", None) or Path(kernel.filename).read_text(encoding="utf-8")
    body = source.rpartition(f"def {kernel.fn.__name__}(")[2].strip()
    identity = body, kernel.size_hints, kernel.triton_meta["signature"], kernel.device_props.cc
    return f"triton {hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}"


def configuration_of(kernel: Any) -> dict[str, Any]:
    """Under Triton's interpreter a kernel has no launchers, and runs its first configuration."""
    config = kernel.launchers[0].config if kernel.launchers else kernel.configs[0]
    return dict(load(_HEURISTICS, "config_to_dict")(config))


def _pin(kernel: Any, recorded: dict[str, Any]) -> None:
    to_dict, from_dict = load(_HEURISTICS, "config_to_dict"), load(_HEURISTICS, "config_from_dict")
    if kernel.triton_interpret:
        kernel.configs = [from_dict(recorded)]
        return
    if not kernel.launchers:
        kernel.precompile()
    launchers = [one for one in kernel.launchers if to_dict(one.config) == recorded]
    if not launchers:
        if kernel.fn.fn is None:  # It was compiled in another process.
            kernel.fn = kernel._reload_kernel().fn
        built = kernel._precompile_config(from_dict(recorded))
        launchers = [built.make_launcher()]
    launchers[0].config.found_by_coordesc = True  # or that search would start from here
    kernel.launchers, kernel._cached_launcher = launchers[:1], None


def assembly_of(kernel: Any) -> dict[str, str]:
    """By suffix, for the configuration that was launched. Triton keeps these in its cache."""
    if not kernel.launchers:
        return {}
    cache = load("_inductor.runtime.cache_dir_utils", "triton_cache_dir")(
        kernel.triton_meta.get("device", 0)
    )
    folder = Path(cache, kernel.launchers[0].cache_hash)
    return {
        suffix: path.read_text(encoding="utf-8")
        for suffix in ASSEMBLY
        for path in folder.glob(f"*.{suffix}")
    }
