"""All that compiled code depends on. If any of it differs, the disk cache has another entry."""

from __future__ import annotations

import functools
import hashlib
import importlib
import itertools
import os
import platform
import sys
from pathlib import Path

import torch

from magpy_nb.ir.graph import Graph

# Environment variables that Inductor, the libraries that it asks, or the C++ compiler read.
PREFIXES = (
    *("TORCHINDUCTOR_", "TORCH_INDUCTOR_", "INDUCTOR_", "TORCHDYNAMO_", "TORCH_COMPILE_"),
    *("TRITON_", "ATEN_", "ONEDNN_", "DNNL_"),
)
NAMES = ("CXX", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "OMP_PREFIX", "CUDA_LAUNCH_BLOCKING")
# These change no code, and Inductor sets some of them itself.
IGNORED_ENDINGS = ("_DIR", "_PATH", "_COMPILE_THREADS")
# The lines of /proc/cpuinfo that say what `-march=native` means, on x86, ARM, POWER and RISC-V.
PROCESSOR_FIELDS = ("model name", "flags", "Features", "CPU implementer", "CPU part", "cpu", "isa")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def source_digest(package: Path) -> str:
    """Of the code that writes and reads entries, which includes their format."""
    found = hashlib.sha256()
    for folder in ("backends", "builds", "ir", "torch_compat"):
        for path in sorted((package / folder).rglob("[!.]*")):
            if path.suffix in (".py", ".h"):
                found.update(path.read_bytes())
    return found.hexdigest()


# Taken on import, since the files may be edited or upgraded under a running kernel.
OWN_SOURCE = source_digest(Path(__file__).parents[1])


def settings() -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(os.environ.copy().items())
        if name in NAMES or (name.startswith(PREFIXES) and not name.endswith(IGNORED_ENDINGS))
    }


def toolchain() -> str:
    """What every graph's code depends on. A kernel and its worker should agree on this."""
    torch_build = torch.__version__, torch.version.git_version, os.path.realpath(torch.__file__)
    return digest(OWN_SOURCE, sys.version, torch_build, _machine(), settings())


def entry_key(graph: Graph, made_with: str) -> str:
    """The graph's own key covers torch's settings, such as the number of threads."""
    return digest(made_with, graph.key, graph.example, graph.gpu and _gpus())


def processor() -> list[str]:
    """What the system says of it, which may be nothing."""
    try:
        with open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
            first = itertools.takewhile(str.strip, lines)
            return [one for one in first if one.partition(":")[0].strip() in PROCESSOR_FIELDS]
    except OSError:
        return []


@functools.cache
def _machine() -> tuple[object, ...]:
    system = sys.platform, platform.machine(), platform.libc_ver()
    vectors = torch.backends.cpu.get_cpu_capability()
    # Where the processor is unknown, code is only trusted on the machine that built it.
    return system, processor() or platform.node(), vectors, os.cpu_count()


def _gpus() -> object:
    """A graph may use several."""
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    kinds = [(one.name, one.major, one.minor, one.multi_processor_count) for one in devices]
    return kinds, torch.version.cuda, importlib.import_module("triton").__version__
