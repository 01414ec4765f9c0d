"""Where compiled code is kept."""

from __future__ import annotations

import os
from pathlib import Path


def cache_folder() -> Path:
    """A folder that only this user can enter, since the code in it gets loaded."""
    chosen = os.environ.get("MAGPY_CACHE_DIR")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "magpy_nb")
    root = Path(chosen or default).expanduser().absolute()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = root / f"code-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"others can write to {folder}")
    return folder
