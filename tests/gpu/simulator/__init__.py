"""Made-up GPUs, on which CUDA tensors work in a process that `environment` has set up.

Torch's CUDA build runs as it is, down to its kernels. Those run on the CPU, and Triton's run under
its interpreter. So this shows nothing about speed, races between streams, or a GPU's rounding.

Under `stub_environment`, kernels are compiled and launched as on a GPU, but do nothing.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import torch

HERE = Path(__file__).parent


def is_possible():
    has_triton = importlib.util.find_spec("triton") is not None
    return has_triton and (torch.version.cuda or "").startswith("13.")


def environment(folder):
    library = _build(folder)
    return os.environ | {
        "LD_PRELOAD": str(library),
        "PYTHONPATH": os.pathsep.join([str(HERE / "site"), *filter(None, sys.path)]),
        "TRITON_INTERPRET": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
    }


def stub_environment(folder):
    """Kernels do nothing here, so all that a tensor on the GPU holds is noise."""
    return os.environ | {
        "LD_PRELOAD": str(_build(folder, "-DSTUB_DRIVER")),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "MAGPY_CACHE_DIR": str(folder / "cache"),
        "MAGPY_STRICT": "1",
    }


def _build(folder, *more_flags):
    library = folder / "libcuda.so.1"
    headers = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/include"
    toolkit = Path(torch.__file__).parents[1] / "nvidia/cu13/include"
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{toolkit}", f"-I{headers}"]
    subprocess.run(["gcc", *flags, *more_flags, HERE / "runtime.c", "-o", library], check=True)
    return library
