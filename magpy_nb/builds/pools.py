"""Whether this process is one of a pool's workers, which are many and often short-lived."""

from __future__ import annotations

import multiprocessing
import sys

import torch

# `multiprocess` is the copy of `multiprocessing` that dill's users, such as `datasets`, run on.
_PROCESS_PACKAGES = ("multiprocessing", "multiprocess")
# Where the main loop of a pool's worker is defined. torch and joblib have these in their packages.
_POOL_MODULES = (
    *(f"{package}.pool" for package in _PROCESS_PACKAGES),
    "concurrent.futures.process",
    "loky.process_executor",
)


def is_child_process() -> bool:
    """`parent_process` can't tell while a spawned child is still importing. The name can."""
    return multiprocessing.current_process().name != "MainProcess"


def is_loader_worker() -> bool:
    return torch.utils.data.get_worker_info() is not None


def is_pool_worker() -> bool:
    """A process that is started on a function of the user's, as a rank is, is none."""
    packages = filter(None, map(sys.modules.get, _PROCESS_PACKAGES))
    targets = (getattr(package.current_process(), "_target", None) for package in packages)
    return any(str(getattr(target, "__module__", "")).endswith(_POOL_MODULES) for target in targets)
