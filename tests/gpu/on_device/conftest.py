"""These tests take their device from MAGPY_TEST_DEVICE. `make test-gpu` runs them."""

import os

import pytest
import torch
from gpu.comparing import REPLAYS

from magpy_nb.backends import choice


@pytest.fixture
def device():
    chosen = torch.device(os.environ.get("MAGPY_TEST_DEVICE", "cuda"))
    if chosen.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch.empty(0, device=chosen).device


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("this is about CUDA itself")
    return device


@pytest.fixture(autouse=True)
def cuda_graphs_by_default(monkeypatch):
    monkeypatch.setattr(choice, "CUDA_GRAPHS_BY_DEFAULT", True)


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: REPLAYS.append(replay(self)))
    return REPLAYS
