"""Building C++ with Inductor's flags and its precompiled header."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from magpy_nb.torch_compat.lookup import MissingError, load, replaced

HEADER_SUFFIXES = (".gch", ".pch")


def loaded_libraries(name: str) -> list[str]:
    """The paths of this process's shared libraries whose file names start so."""
    lines = Path("/proc/self/maps").read_text().splitlines() if sys.platform == "linux" else []
    paths = {line.split(maxsplit=5)[-1] for line in lines}
    return sorted(path for path in paths if Path(path).name.startswith(name))


def header_folder() -> Path | None:
    """Where Inductor keeps precompiled headers, whatever its cache folder is."""
    with contextlib.suppress(MissingError):
        return Path(load("_inductor.codecache", "_HEADER_DIR"))
    return None


def build_extension(source: str) -> str:
    """Build C++ with the flags that Inductor's kernels need. It defines a module, `kernel`."""
    # GCC 12.2, as in Debian 12, makes wrong code of a branch that sets two values (its bug 106590).
    is_gcc = load("_inductor.cpp_builder", "is_gcc")()
    flags: tuple[str, ...] = ("--param=max-rtl-if-conversion-insns=1",) if is_gcc else ()
    # conda-forge's torch has its vector maths in a library of its own, which Inductor doesn't link.
    for library in loaded_libraries("libsleef.so"):
        flags += ("-Wl,--no-as-needed", library)
    cache = load("_inductor.codecache", "CppPythonBindingsCodeCache")
    with (
        replaced("_inductor.cpp_builder", "_get_ffast_math_flags", _with_exact_arithmetic),
        _if_present("_inductor.codecache", "_worker_compile_cpp", _with_whole_headers),
        without_surveys(),
    ):
        return str(cache.load_async(source, extra_flags=flags)().__file__)


def _with_exact_arithmetic(get_flags: Callable[[], list[str]]) -> Callable[[], list[str]]:
    """As in eager, a zero has a sign and an integer wraps. The precompiled header must agree."""
    return lambda: [*get_flags(), "fsigned-zeros", "fwrapv"]


@contextlib.contextmanager
def without_surveys() -> Iterator[None]:
    """Inductor would spend seconds on facts that only its tuning and its own products need.

    It builds a program for each extension of the processor, and hashes all of Triton.
    """
    system = {"hash": "magpy_nb"}  # It names a file.
    with (
        _if_present("_inductor.cpu_vec_isa", "VecISA.check_build", _without_extensions),
        _if_present("_inductor.codecache", "CacheBase.get_system", lambda _: lambda: system),
    ):
        yield


def _without_extensions(check_build: Callable[..., bool]) -> Callable[..., bool]:
    """Unless an option vouches for them, the basic vectors need this check too."""
    return lambda *args: not load("_inductor.config", "cpp.vec_isa_ok") and check_build(*args)


@contextlib.contextmanager
def _if_present(module: str, path: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """For a replacement that only saves time."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(MissingError):
            stack.enter_context(replaced(module, path, wrap))
        yield


class _WholeHeader:
    """Builds a precompiled header, and then a file that says so.

    Inductor takes any header that exists for finished, and the compiler silently ignores one that
    is not. So a worker that was killed while it wrote one would slow every later build.
    """

    def __init__(self, builder: Any) -> None:
        self._builder, header = builder, Path(builder.get_target_file_path())
        self._mark = header.with_suffix(".whole")
        if not header.exists():
            self._mark.unlink(missing_ok=True)

    def get_target_file_path(self) -> str:
        return str(self._mark)

    def build(self) -> None:
        self._builder.build()
        self._mark.touch()


def _with_whole_headers(build_missing: Callable[..., None]) -> Callable[..., None]:
    def build(lock: str, builders: Sequence[Any]) -> None:
        is_header = builders[-1].get_target_file_path().endswith(HEADER_SUFFIXES)
        build_missing(lock, list(map(_WholeHeader, builders)) if is_header else builders)

    return build
