"""Artifacts that need no Inductor: their `call` is plain Python."""

import dataclasses
import time

import torch
from compiler.recording import record

from magpy_nb.backends import cache_keys
from magpy_nb.backends.inductor.artifact import Artifact

PATIENCE = 120


def sine(size=3):
    return record(torch.sin, torch.ones(size))[0]


def sine_artifact(**changes):
    artifact = Artifact(
        source="def call(inputs): return [inputs[0].sin()]",
        library=None,
        triton_kernels={},
        constants={},
        literals=(),
        eager_calls=(),
        written_early=(),
        version_bumps=(),
        made_with=cache_keys.toolchain(),
        torch_version=str(torch.__version__),
    )
    return dataclasses.replace(artifact, **changes)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(min(0.05, (time.monotonic() + PATIENCE - deadline) / 4))
    return result
