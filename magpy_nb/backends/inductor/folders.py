"""Folders that code is loaded from. Nobody else may be able to change what is in them."""

from __future__ import annotations

import contextlib
import grp
import os
import pwd
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

SCRATCH_PREFIX = "magpy-scratch-"
# What the C++ compiler's files for a large graph may come to.
SCRATCH_BYTES = 64 << 20


def cache_path() -> Path:
    chosen = os.environ.get("MAGPY_CACHE_DIR")
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "magpy_nb")
    return Path(os.path.expanduser(chosen or default), f"code-{os.geteuid()}")


def private_folder(path: Path) -> Path:
    """Its real path. Raises `OSError` if others can write to it, or put another in its place."""
    folder = Path(os.path.realpath(path.parent), path.name)
    administrators = 0, os.stat("/").st_uid
    for step in (*reversed(folder.parents), folder):
        if not os.path.lexists(step):
            step.mkdir(mode=0o700, exist_ok=True)
        status, is_parent = step.lstat(), step != folder
        if not stat.S_ISDIR(status.st_mode):
            raise NotADirectoryError(f"{step} is no folder")
        if status.st_uid != os.geteuid() and not (is_parent and status.st_uid in administrators):
            raise PermissionError(f"{step} belongs to another user")
        # In a sticky folder, such as /tmp, others can add things but not replace ours.
        if others_can_write(status) and not (is_parent and status.st_mode & stat.S_ISVTX):
            raise PermissionError(f"others can write to {step}")
    return folder


def others_can_write(status: os.stat_result) -> bool:
    is_shared = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    return bool(status.st_mode & stat.S_IWOTH or is_shared)


def has_room(folder: Path, size: int) -> bool:
    return shutil.disk_usage(folder).free >= size


def scratch_folders(size: int = SCRATCH_BYTES) -> Iterator[Path]:
    """A new folder in each place that has room and can hold a library. The caller removes it."""
    places: tuple[Callable[[], str | Path], ...] = (
        tempfile.gettempdir,
        lambda: "/var/tmp",
        lambda: "/dev/shm",
        lambda: private_folder(cache_path()),
    )
    for place in places:
        with contextlib.suppress(OSError):
            parent = Path(place())
            if has_room(parent, size) and not _forbids_code(parent):
                made = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent))
                try:
                    folder = private_folder(made)
                except OSError:
                    made.rmdir()
                    raise
                yield folder


def _forbids_code(folder: Path) -> bool:
    return bool(os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0))


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of the same name, and let it write to new folders."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
