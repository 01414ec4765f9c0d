"""Products with symbolic sizes, by the kernel of `products`. It is told the sizes at each call.

Where the right operand is small, BLAS spends as long on rearranging it and on clearing the result
as on arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from magpy_nb.backends.inductor import products
from magpy_nb.ir.specs import TensorSpec

# The elements of one right operand. It has to stay in a core's cache.
MAX_RIGHT = 1 << 15
# Fewer multiplications don't pay for waking a thread.
MIN_SHARED_WORK = 1 << 18

_KERNEL = """
void kernel(const T* bias, const T* left, const T* right, T* out, int64_t has_bias, int64_t count,
            int64_t rows, int64_t depth, int64_t columns,
            int64_t left_next, int64_t left_down, int64_t left_across,
            int64_t right_next, int64_t right_down, int64_t right_across,
            int64_t out_next, int64_t out_down) {
    bool is_shared = count * rows * depth * columns >= MIN_SHARED_WORK;
    int64_t parts = is_shared && count == 1 ? omp_get_max_threads() : 1;
    int64_t block = (rows + parts - 1) / parts;
    #pragma omp parallel for if (is_shared)
    for (int64_t task = 0; task < count * parts; task++) {
        int64_t at = task / parts, row = task % parts * block;
        if (row >= rows) continue;
        Matrix<T> a{left + at * left_next + row * left_down, left_down, left_across};
        Matrix<T> b{right + at * right_next, right_down, right_across};
        Matrix<T> c{has_bias ? bias : nullptr, 0, has_bias};
        bool by_dots = rows < MIN_ROWS && left_across == 1 && right_down == 1;
        (by_dots ? ::multiply_by_dots<T> : ::multiply<T>)(a, b, c,
            out + at * out_next + row * out_down, out_down, std::min(block, rows - row), depth,
            columns);
    }
}
""".replace("MIN_SHARED_WORK", str(MIN_SHARED_WORK)).replace("MIN_ROWS", str(products.MIN_ROWS))


def varying_kernels(specs: Mapping[str, Sequence[TensorSpec]]) -> dict[str, str]:
    """A kernel for each product that may be worth one, to be called through `multiply`."""
    if not products.has_vector_units():
        return {}
    return {
        name: f"using T = {products.C_TYPES[operands[-1].dtype]};{_KERNEL}"
        for name, operands in specs.items()
        if _is_suited(*operands)
    }


def _is_suited(*specs: TensorSpec) -> bool:
    *bias, _, right, out = specs
    if not products.is_of_one_cpu_type(specs) or products.has_constant_sizes(specs):
        return False
    depth, columns = (size if type(size) is int else 1 for size in right.shape[-2:])
    is_row = all((one.shape, one.stride) == (right.shape[-1:], (1,)) for one in bias)
    return is_row and out.stride[-1] == 1 and _fits(depth, columns)


def _fits(depth: int, columns: int) -> bool:
    return depth <= products.MAX_DEPTH and depth * columns <= MAX_RIGHT


def multiply(kernel: Callable[..., None], *operands: Tensor, out: Tensor) -> None:
    """As `mm`, `addmm` or `bmm`."""
    left, right = operands[-2:]
    sizes, has_bias = (*left.shape, out.size(-1)), len(operands) == 3
    if not _fits(*sizes[-2:]):
        function: Any = torch.addmm if has_bias else torch.mm if len(sizes) == 3 else torch.bmm
        function(*operands, out=out)
    elif len(sizes) == 3:
        steps = 0, *left.stride(), 0, *right.stride(), 0, out.stride(0)
        kernel(operands[0], left, right, out, has_bias, 1, *sizes, *steps)
    else:
        kernel(
            left, left, right, out, 0, *sizes, *left.stride(), *right.stride(), *out.stride()[:2]
        )
