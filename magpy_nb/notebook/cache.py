"""What `%magpy cache` says and does."""

from __future__ import annotations

from IPython.core.error import UsageError

from magpy_nb.builds import disk_cache
from magpy_nb.notebook.views.markup import count
from magpy_nb.runtime.session import session


def describe_cache() -> str:
    usage, log = disk_cache.usage(), session.log
    size = f"{usage.size / 2**20:.1f} MB of at most {disk_cache.MAX_BYTES >> 20} MB"
    problems = dict.fromkeys([usage.problem, *(graph.cache_problem for graph in log.graphs)])
    return "\n".join(
        [
            f"Folder:       {usage.folder}",
            f"Holds:        {count(usage.graphs, 'graph')}, {size}",
            f"This session: {log.loads:,} loaded, {log.compiles:,} compiled",
            *(f"Problem:      {problem}" for problem in problems if problem),
        ]
    )


def clear_cache() -> str:
    try:
        return f"Removed {count(disk_cache.clear(), 'graph')} from the disk cache."
    except OSError as error:
        raise UsageError(f"can't clear the disk cache: {error}") from None
