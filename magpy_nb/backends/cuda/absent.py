"""Makes torch describe a GPU that isn't there. This can't be undone, so it is for a subprocess."""

from __future__ import annotations

import types

from magpy_nb.backends.cuda.engine import run_backward
from magpy_nb.torch_compat.gpu import describe_absent_gpu

# By compute capability, for the A100, the H100 and the B200. Other chips get the first's figure.
PROCESSORS = {80: 108, 90: 132, 100: 148}


def pretend(capability: int) -> None:
    major, minor = divmod(capability, 10)
    properties = types.SimpleNamespace(
        name=f"sm_{capability}",
        gcnArchName="",
        major=major,
        minor=minor,
        multi_processor_count=PROCESSORS.get(capability, PROCESSORS[80]),
        total_memory=80 << 30,
        L2_cache_size=40 << 20,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
    )
    describe_absent_gpu(properties, run_backward)
