"""Records launches as CUDA graphs, whose memory comes from one pool for each device.

A launch leaves nothing in the pool, and all go on the default stream. So they can share it.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator

import torch

from magpy_nb import torch_compat
from magpy_nb.backends.declined import DeclinedError, summary
from magpy_nb.torch_compat.gpu import device_lock


class Pool:
    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        # Torch hands its streams out in turn, and cuBLAS keeps scratch memory for each. Few others
        # ask for this priority.
        self._stream = torch.cuda.Stream(gpu, priority=-1)  # type: ignore[no-untyped-call]
        self.size = 0  # in bytes, without cuBLAS's
        self.largest_need = 0
        # Torch frees a pool with its last graph, though cuBLAS's scratch memory may lie in it.
        self._kept: list[torch.cuda.CUDAGraph] = []
        with self._capturing():
            self._open()

    def record(self, launch: Callable[[], object]) -> Callable[[], None]:
        """Returns the replay. If `launch` would wait for the device, it raises instead."""
        graph = torch.cuda.CUDAGraph()
        with self._capturing():
            self._begin(graph)
            try:
                launch()
            finally:
                self._end(graph)
        return graph.replay

    @contextlib.contextmanager
    def measured(self, need: int) -> Iterator[None]:
        before = self._unused_bytes()
        try:
            yield
        finally:
            self.size += max(self._unused_bytes() - before, 0)
            self.largest_need = max(self.largest_need, need)

    def _unused_bytes(self) -> int:
        return torch.cuda.memory_reserved(self._gpu) - torch.cuda.memory_allocated(self._gpu)

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._gpu)
        self._stream.wait_stream(current)  # Beginning a capture resets the generator's counters.
        try:
            with device_lock, torch.cuda.stream(self._stream), _undisturbed():
                yield
        finally:
            current.wait_stream(self._stream)

    def _open(self) -> None:
        self._handle = torch.cuda.graph_pool_handle()
        self._kept.append(anchor := torch.cuda.CUDAGraph())
        self._begin(anchor)
        anchor.capture_end()

    def _begin(self, graph: torch.cuda.CUDAGraph) -> None:
        graph.capture_begin(self._handle, capture_error_mode="thread_local")

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError as error:
            # A library has done what no capture allows. Torch's allocators and its generator may
            # then act as if the capture went on. A whole one, in a new pool, resets the generator.
            self._kept.append(graph)
            with contextlib.suppress(RuntimeError):
                torch_compat.end_allocating_to_pool(self._gpu.index, self._handle)
            self._open()
            raise DeclinedError(f"CUDA can't record it ({summary(error)})") from error


@functools.cache
def pool_of(gpu: torch.device) -> Pool:
    return Pool(gpu)


def may_disturb_a_thread() -> bool:
    """During a capture, another thread that waits for the device or draws numbers would raise."""
    others = sys._current_frames()
    del others[threading.get_ident()]  # In a variable, this frame would keep all its callers alive.
    for frame in others.values():
        while frame is not None:
            names = frame.f_globals
            package = str(names.get("__name__")).partition(".")[0]
            if package not in ("torch", "magpy_nb") and "torch" in names:
                return True
            frame = frame.f_back  # type: ignore[assignment]
    return False


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """A wait, or a finalizer that frees a CUDA object, would spoil the capture."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")
        yield
