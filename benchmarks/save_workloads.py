#!/usr/bin/env python3
"""Run notebook workloads under the JIT, and save their graphs for validate and replay.

Each workload has a process of its own. Other options, such as --inputs, go to %magpy save.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import multiprocessing
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

# Enough for sizes to become symbolic, and for each graph to be timed.
RUNS = 2


def cells_of(path: Path) -> dict[str, str]:
    """Each is padded with comments, so that its lines keep their numbers in the file."""
    parts = re.split(r"^# %% ([\w-]+)\n", path.read_text(), flags=re.MULTILINE)
    cells, line = {}, parts[0].count("\n")
    for name, source in zip(parts[1::2], parts[2::2], strict=True):
        cells[name] = "#\n" * (line + 1) + source
        line += 1 + source.count("\n")
    return cells


def save(path: Path, backend: str, words: list[str]) -> None:
    from IPython.core.interactiveshell import InteractiveShell

    from magpy_nb.report.labels import cell_namers
    from magpy_nb.runtime.session import session

    shell, cells = InteractiveShell.instance(), cells_of(path)

    def run(source: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            shell.run_cell(source, store_history=True).raise_error()

    run("%load_ext magpy_nb")
    cell_namers.insert(0, lambda file: path.name if file.startswith("<ipython-input") else None)
    run(cells["setup"])
    run(f"%magpy on --quiet --backend {backend}")
    for _ in range(RUNS):
        run(cells["run"])
    session.close()  # What is still being compiled is of no use here.
    print(f"{path.stem}: ", end="", flush=True)
    table = shell.run_line_magic("magpy", shlex.join(["save", *words]))
    if "--inputs" in words:
        run(cells["run"])
        session.close()
    sys.exit(int(table.empty or table.attrs["status"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--backend", default="inductor", help="what runs the graphs meanwhile")
    options, others = parser.parse_known_args()
    failed = []
    with tempfile.TemporaryDirectory() as profile:
        os.environ.update(IPYTHONDIR=profile, MAGPY_STRICT="1")
        for path in options.files:
            arguments = path, options.backend, [options.folder, *others]
            process = multiprocessing.get_context("spawn").Process(target=save, args=arguments)
            process.start()
            process.join()
            failed += [path.stem] if process.exitcode else []
    if failed:
        print(f"Not all graphs were saved of: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
