"""Execute a notebook in a kernel of this interpreter, and print its outputs as they come.

Usage: python notebooks/execute.py NOTEBOOK. The file is left as it is.
"""

import sys
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient


def print_outputs(cell: nbformat.NotebookNode, **_: object) -> None:
    for output in cell.outputs:
        if output.output_type == "stream":
            print(output.text, end="", file=getattr(sys, output.name), flush=True)
        elif "data" in output:
            print(output.data.get("text/plain", ""), flush=True)


def main(path: Path) -> None:
    # With no folder to search, a kernel that the user has registered can't take this one's place.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(
        nbformat.read(path, as_version=4),
        km=manager,
        timeout=None,
        on_cell_executed=print_outputs,
    )
    client.execute(cwd=path.parent, cleanup_kc=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
