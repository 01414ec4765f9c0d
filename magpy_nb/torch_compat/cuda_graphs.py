"""What launching a schedule as CUDA graphs needs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from magpy_nb.torch_compat.lookup import CUDA_GRAPHS, Missing, find

copy_each: Callable[..., None] = find("_foreach_copy_", CUDA_GRAPHS)
# Takes sizes, strides and a type. It passes the dispatcher by, and so takes half the time.
empty_on_gpu = find("_C._dynamo.guards._empty_strided_cuda", CUDA_GRAPHS)
# Only a build for CUDA has these two. The default stream is 0.
_find_for_cuda: Any = find if torch.version.cuda else lambda path, _: Missing(path)
current_raw_stream: Callable[[int], int] = _find_for_cuda(
    "_C._cuda_getCurrentRawStream", CUDA_GRAPHS
)
end_allocating_to_pool = _find_for_cuda("_C._cuda_endAllocateToPool", CUDA_GRAPHS)

_storage_at = find("_C._construct_storage_from_data_pointer", CUDA_GRAPHS)
_is_cudnn_deterministic = find("_C._get_cudnn_deterministic", CUDA_GRAPHS)
_is_cudnn_tuned = find("_C._get_cudnn_benchmark", CUDA_GRAPHS)
_half_reductions = find("_C._get_cublas_allow_fp16_reduced_precision_reduction", CUDA_GRAPHS)
_bfloat_reductions = find("_C._get_cublas_allow_bf16_reduced_precision_reduction", CUDA_GRAPHS)
_precision = find("_C._get_fp32_precision_getter", CUDA_GRAPHS)


def borrowed_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """On the same memory, which it doesn't keep from being freed."""
    borrowed: torch.UntypedStorage = _storage_at(
        storage.data_ptr(), storage.device, storage.nbytes()
    )
    return borrowed


def unguarded_gpu_settings() -> tuple[Any, ...]:
    """They choose among kernels, and matter to no graph until its kernels are recorded."""
    cudnn = _is_cudnn_deterministic(), _is_cudnn_tuned(), _precision("cuda", "rnn")
    return cudnn, _half_reductions(), _bfloat_reductions()
