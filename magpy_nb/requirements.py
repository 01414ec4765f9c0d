"""Says what is missing in plain words, before an import can fail obscurely."""

from __future__ import annotations

import functools
import importlib.util
import re
import sys
import sysconfig

OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 15)
OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)


def problem_with_python() -> str | None:
    if sys.platform == "win32":
        return "magpy_nb does not run on Windows. Install it in WSL: https://aka.ms/wsl"
    name, version = sys.implementation.name, sys.version_info[:2]
    if name != "cpython" or not OLDEST_PYTHON <= version <= NEWEST_PYTHON:
        supported = f"{_dotted(OLDEST_PYTHON)} to {_dotted(NEWEST_PYTHON)}"
        return f"magpy_nb needs CPython {supported}, and this is {name} {_dotted(version)}."
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return (
            "magpy_nb needs a build of CPython with the GIL, and this one is free-threaded. "
            f"Use python{_dotted(version)}, not python{_dotted(version)}t."
        )
    return None


def check_requirements() -> None:
    if problem := problem_with_python():
        raise ImportError(problem)

    # In a checkout, the folder of C sources is found as a package with no file.
    extension = importlib.util.find_spec("magpy_nb._C")
    if extension is None or extension.origin is None:
        raise ImportError(
            f"magpy_nb's native extension is not built for Python {_dotted(sys.version_info[:2])}. "
            "In the repository, run `pip install .` or `make build`."
        )

    import torch

    if _release(torch.__version__) < OLDEST_TORCH:
        raise ImportError(
            f"magpy_nb needs torch {_dotted(OLDEST_TORCH)} or newer, "
            f"and this is {torch.__version__}. Run `pip install --upgrade torch`."
        )


def is_torch_untested() -> bool:
    import torch

    return _release(torch.__version__) > NEWEST_TORCH


@functools.cache
def mention_untested_torch() -> None:
    """Once in a process. It is printed, since a filter may turn a warning into an exception."""
    import torch

    if is_torch_untested() and sys.stderr is not None:
        print(
            f"magpy_nb is tested up to torch {_dotted(NEWEST_TORCH)}, and this is "
            f"{torch.__version__}. More code may run as plain Python; the statistics say why.",
            file=sys.stderr,
        )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _dotted(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)
