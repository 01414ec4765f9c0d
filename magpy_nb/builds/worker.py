"""The compile worker's script: `python worker.py SOCKET_FD FOLDER`.

It answers each graph with an artifact or a cause. The slow imports come after the process has put
itself last in line for the CPU and for memory.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from multiprocessing.connection import Connection
from pathlib import Path

NICENESS = 10
# Linux kills a process with this adjustment before any without, however large. g++ inherits it.
OOM_SCORE = 1000
# A CUDA context takes hundreds of MB of the GPU, and only the end of the process frees it.
IDLE_SECONDS_ON_A_GPU = 20
# New objects between collections. Python's 700 make the collector a fifth of a first compile.
COLLECTION_THRESHOLD = 200_000


def die_before_the_kernel() -> None:
    """If memory runs out."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(str(OOM_SCORE))


def main(socket_fd: int, folder: Path) -> None:
    die_before_the_kernel()
    os.nice(NICENESS)
    os.set_inheritable(socket_fd, False)  # or a running g++ would hide this process's death
    gc.set_threshold(COLLECTION_THRESHOLD)

    import torch

    from magpy_nb.backends.declined import cause_in_worker
    from magpy_nb.backends.inductor.lowering import compile_graph
    from magpy_nb.builds.messages import encode

    connection, patience = Connection(socket_fd), None
    while True:
        try:
            if not connection.poll(patience):
                os._exit(0)
            graph = connection.recv()
        except (EOFError, OSError):
            os._exit(0)
        try:
            if graph.gpu is not None and graph.gpu.type == "cuda":
                patience = IDLE_SECONDS_ON_A_GPU
                torch.cuda.set_device(graph.gpu)  # or it would open a context on the first GPU too
            # Not `send`, which would pass tensors as shared memory that the kernel can't open.
            answer = encode(compile_graph(graph, folder))
        except Exception as error:
            answer = encode(cause_in_worker(error))
        connection.send_bytes(answer)
        gc.collect()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
