"""Says what is missing in plain words, before an import can fail obscurely."""

from __future__ import annotations

import importlib.util
import re
import sys

PYTHONS = ((3, 11), (3, 12))
OLDEST_TORCH = (2, 11)


def check_requirements() -> None:
    python = "{}.{}".format(*sys.version_info)
    if sys.implementation.name != "cpython" or sys.version_info[:2] not in PYTHONS:
        supported = " or ".join("{}.{}".format(*version) for version in PYTHONS)
        raise ImportError(
            f"magpy_nb needs CPython {supported}, and this is {sys.implementation.name} {python}."
        )

    # In a checkout, the folder of C sources is found as a package with no file.
    extension = importlib.util.find_spec("magpy_nb._C")
    if extension is None or extension.origin is None:
        raise ImportError(
            f"magpy_nb's native extension is not built for Python {python}. "
            "In the repository, run `pip install .` or `make build`."
        )

    import torch

    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < OLDEST_TORCH:
        oldest = "{}.{}".format(*OLDEST_TORCH)
        raise ImportError(
            f"magpy_nb needs torch {oldest} or newer, and this is {torch.__version__}. "
            "Run `pip install --upgrade torch`."
        )
