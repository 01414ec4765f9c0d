"""Products of middling size on AMD's processors, by the kernel of `products` on several threads.

MKL, which is torch's BLAS on x86, keeps its fastest code for Intel's processors.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from string import Template
from typing import Any

import torch

from magpy_nb.backends import cache_keys
from magpy_nb.backends.inductor import products
from magpy_nb.ir.specs import TensorSpec

# In multiplications. Above these BLAS catches up, and sooner if the left operand is transposed.
MAX_WORK = 1 << 29
MAX_TRANSPOSED_WORK = 1 << 24
WORK_PER_THREAD = 1 << 19
# Each element of the right operand is copied, and of the result stored, for this many uses.
MIN_ROWS = MIN_DEPTH = 16

# A task is a block of rows in one strip of columns. Strips are cut only to keep all threads busy.
_KERNEL = Template("""
void kernel($parameters float* out) {
    constexpr int64_t WIDTH = 2 * at::vec::Vectorized<float>::size();
    constexpr int64_t STRIPS = ($columns + WIDTH - 1) / WIDTH;
    int64_t threads = std::min(omp_get_max_threads(), $threads);
    int64_t blocks = STRIPS % threads == 0 || STRIPS > 4 * threads ? 1 : threads;
    int64_t block = (($rows + blocks - 1) / blocks + 5) / 6 * 6;
    #pragma omp parallel for num_threads(threads)
    for (int64_t task = 0; task < STRIPS * blocks; task++) {
        int64_t row = task / STRIPS * block, column = task % STRIPS * WIDTH;
        int64_t width = std::min(WIDTH, $columns - column);
        Matrix<float> a$left, b$right, c$bias;
        Matrix<float> earlier = c.from(row, column);
        float* part = out + row * $down + column;
        for (int64_t k = 0; row < $rows && k < $depth; k += $chunk) {
            int64_t depth = std::min<int64_t>($chunk, $depth - k);
            Matrix<float> strip = b.from(k, column);
            alignas(64) float copy[$chunk * WIDTH];
            // Rows that lie far apart compete for the same lines of the cache.
            if (strip.across == 1 && width == WIDTH) {
                for (int64_t at = 0; at < depth; at++) {
                    std::copy_n(strip.from(at, 0).data, WIDTH, copy + at * WIDTH);
                }
                strip = {copy, WIDTH, 1};
            }
            ::multiply<float>(a.from(row, k), strip, earlier, part, $down,
                              std::min(block, $rows - row), depth, width);
            earlier = {part, $down, 1};
        }
    }
}
""")


def shared_kernels(specs: Mapping[str, Sequence[TensorSpec]]) -> dict[str, str]:
    """A kernel for each product that is worth one. It takes the operands, then the result."""
    if not outruns_blas():
        return {}
    return {name: kernel(*operands) for name, operands in specs.items() if _is_suited(*operands)}


def outruns_blas() -> bool:
    is_amd = any("model name" in line and "AMD" in line for line in cache_keys.processor())
    mkl: Any = torch.backends.mkl
    return is_amd and products.has_vector_units() and mkl.is_available()


def _is_suited(*specs: TensorSpec) -> bool:
    *_, left, right, out = specs
    is_plain = products.is_of_one_cpu_type(specs) and products.has_constant_sizes(specs)
    if not is_plain or out.dtype is not torch.float32 or out.stride[1:] != (1,):
        return False
    (rows, depth), columns = left.shape, right.shape[1]
    limit = MAX_WORK if left.stride[1] == 1 else MAX_TRANSPOSED_WORK
    is_stout = rows >= MIN_ROWS and depth >= MIN_DEPTH and columns >= products.LANES
    return is_stout and 1 in right.stride and rows * depth * columns <= limit


def kernel(*specs: TensorSpec) -> str:
    *bias, left, right, out = specs
    names = ["bias"] * len(bias) + ["left", "right"]
    matrices = dict(zip(names, map(products.matrix, names, specs), strict=True))
    (rows, depth), columns = left.shape, right.shape[1]
    return _KERNEL.substitute(
        {"bias": "{}", **matrices},
        parameters=" ".join(f"const float* {name}," for name in names),
        threads=max(rows * depth * columns // WORK_PER_THREAD, 1),
        rows=rows,
        depth=depth,
        columns=columns,
        down=out.stride[0],
        chunk=products.MAX_DEPTH,
    )
