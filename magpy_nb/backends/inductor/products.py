"""C++ for small matrix products on the CPU, and for narrow ones.

On a small one, torch and its BLAS spend as long on dispatch and on waking threads as on arithmetic.
On a narrow one, BLAS rearranges a large left operand only to use it once or twice. This code reads
that operand where it lies, and keeps a tile of the result in vector registers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from magpy_nb.ir.specs import TensorSpec

# Above this many multiplications, BLAS and its threads win.
MAX_WORK = 1 << 20
# A strip of the right operand is this long at most, since it is copied to the stack.
MAX_DEPTH = 512
# Fewer rows don't pay for transposing that strip, unless the whole operand is tiny.
MIN_ROWS = 8
TINY = 1024
LANES = 8
# With fewer rows, each element is a dot product, if both operands run along the depth.
MAX_DOT_WORK = 1 << 15
MAX_DOTS = 512
# A narrow product has whole strips, for any size of register, so nothing is copied.
NARROW_COLUMNS = (16, 32)
MIN_NARROW_ROWS = 128
ROWS_PER_TASK = 24
C_TYPES = {torch.float32: "float", torch.float64: "double"}
# A kernel that has this in it needs `SUPPORT`.
CALL = "::multiply"

SUPPORT = """
#include <torch/csrc/inductor/cpp_prefix.h>

template <typename T>
struct Matrix {
    const T* data;
    int64_t down, across;
    Matrix from(int64_t row, int64_t column) const {
        return {data + row * down + column * across, down, across};
    }
};

// The first `width` columns of a tile that is ROWS by VECTORS registers.
template <typename T, int ROWS, int VECTORS>
C10_NOINLINE void multiply_tile(Matrix<T> left, Matrix<T> strip, Matrix<T> bias, T* out,
                                int64_t out_down, int64_t depth, int64_t width) {
    using Vector = at::vec::Vectorized<T>;
    constexpr int LANES = Vector::size();
    Vector sums[ROWS * VECTORS];
    #pragma GCC unroll 12
    for (int at = 0; at < ROWS * VECTORS; at++) sums[at] = Vector(T(0));
    for (int64_t k = 0; k < depth; k++) {
        #pragma GCC unroll 12
        for (int at = 0; at < ROWS * VECTORS; at++) {
            Vector factor(*left.from(at / VECTORS, k).data);
            Vector row = Vector::loadu(strip.data + k * strip.down + at % VECTORS * LANES);
            sums[at] = at::vec::fmadd(factor, row, sums[at]);
        }
    }
    if (width == VECTORS * LANES && (!bias.data || bias.across == 1)) {
        #pragma GCC unroll 12
        for (int at = 0; at < ROWS * VECTORS; at++) {
            int row = at / VECTORS, column = at % VECTORS * LANES;
            Vector sum = sums[at];
            if (bias.data) sum = sum + Vector::loadu(bias.from(row, column).data);
            sum.store(out + row * out_down + column);
        }
        return;
    }
    T tile[ROWS * VECTORS * LANES];
    #pragma GCC unroll 12
    for (int at = 0; at < ROWS * VECTORS; at++) sums[at].store(tile + at * LANES);
    #pragma GCC unroll 1
    for (int64_t column = 0; column < width; column++) {
        for (int row = 0; row < ROWS; row++) {
            T sum = tile[row * VECTORS * LANES + column];
            out[row * out_down + column] = bias.data ? sum + *bias.from(row, column).data : sum;
        }
    }
}

template <typename T, int VECTORS>
void multiply_strip(Matrix<T> left, Matrix<T> right, Matrix<T> bias, T* out, int64_t out_down,
                    int64_t rows, int64_t depth, int64_t width) {
    constexpr int64_t WIDTH = VECTORS * at::vec::Vectorized<T>::size();
    alignas(64) T copy[MAX_DEPTH * WIDTH];
    if (width < WIDTH || right.across != 1) {
        int64_t k = 0;
        if constexpr (std::is_same_v<T, float>) {
            for (; width == WIDTH && right.down == 1 && k + 8 <= depth; k += 8) {
                for (int64_t column = 0; column < WIDTH; column += 8) {
                    at::vec::transpose_mxn<T, 8, 8>(
                        right.from(k, column).data, right.across, copy + k * WIDTH + column, WIDTH);
                }
            }
        }
        std::fill(copy + k * WIDTH, copy + depth * WIDTH, T(0));
        for (int64_t column = 0; column < width; column++) {
            for (int64_t rest = k; rest < depth; rest++) {
                copy[rest * WIDTH + column] = *right.from(rest, column).data;
            }
        }
        right = {copy, WIDTH, 1};
    }
    for (int64_t row = 0, count; row < rows; row += count) {
        count = rows - row >= 6 ? 6 : rows - row >= 2 ? 2 : 1;
        auto tile = count == 6   ? multiply_tile<T, 6, VECTORS>
                    : count == 2 ? multiply_tile<T, 2, VECTORS>
                                 : multiply_tile<T, 1, VECTORS>;
        tile(left.from(row, 0), right, bias.from(row, 0), out + row * out_down, out_down, depth,
             width);
    }
}

template <typename T>
T dot(const T* left, const T* right, int64_t depth) {
    using Vector = at::vec::Vectorized<T>;
    Vector sums(T(0));
    int64_t k = 0;
    for (; k + Vector::size() <= depth; k += Vector::size()) {
        sums = at::vec::fmadd(Vector::loadu(left + k), Vector::loadu(right + k), sums);
    }
    T sum = k ? at::vec::vec_reduce_all<T>(std::plus<Vector>(), sums) : T(0);
    for (; k < depth; k++) sum += left[k] * right[k];
    return sum;
}

template <typename T>
C10_NOINLINE void multiply_by_dots(Matrix<T> left, Matrix<T> right, Matrix<T> bias, T* out,
                                   int64_t out_down, int64_t rows, int64_t depth, int64_t columns) {
    for (int64_t row = 0; row < rows; row++) {
        for (int64_t column = 0; column < columns; column++) {
            T sum = dot(left.from(row, 0).data, right.from(0, column).data, depth);
            out[row * out_down + column] = bias.data ? sum + *bias.from(row, column).data : sum;
        }
    }
}

// Without a bias, its data is null and its strides are zero.
template <typename T>
C10_NOINLINE void multiply(Matrix<T> left, Matrix<T> right, Matrix<T> bias, T* out,
                           int64_t out_down, int64_t rows, int64_t depth, int64_t columns) {
    constexpr int64_t LANES = at::vec::Vectorized<T>::size();
    for (int64_t column = 0; column < columns; column += 2 * LANES) {
        int64_t width = std::min(2 * LANES, columns - column);
        auto strip = width > LANES ? multiply_strip<T, 2> : multiply_strip<T, 1>;
        strip(left, right.from(0, column), bias.from(0, column), out + column, out_down, rows,
              depth, width);
    }
}
""".replace("MAX_DEPTH", str(MAX_DEPTH))


def product_kernels(products: Mapping[str, Sequence[TensorSpec]]) -> dict[str, str]:
    """A kernel for each product that is worth one. It takes the operands, then the result."""
    if not has_vector_units():
        return {}
    return {name: _kernel(*specs) for name, specs in products.items() if _is_suited(*specs)}


def has_vector_units() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def is_of_one_cpu_type(specs: Sequence[TensorSpec]) -> bool:
    dtype = specs[-1].dtype
    return dtype in C_TYPES and all((s.dtype, s.device.type) == (dtype, "cpu") for s in specs)


def has_constant_sizes(specs: Sequence[TensorSpec]) -> bool:
    return all(type(n) is int for spec in specs for n in (*spec.shape, *spec.stride))


def _is_suited(*specs: TensorSpec) -> bool:
    *_, left, right, out = specs
    if len(out.shape) != 2 or not (is_of_one_cpu_type(specs) and has_constant_sizes(specs)):
        return False
    (rows, depth), columns = left.shape, right.shape[1]
    work = rows * depth * -(-columns // LANES) * LANES
    is_read_in_place = right.stride[1] == 1 and columns % LANES == 0
    pays = is_read_in_place or rows >= MIN_ROWS or depth * columns <= TINY
    has_plain_rows = out.stride[1] == 1 or columns == 1
    is_small = work <= MAX_WORK and depth <= MAX_DEPTH and pays
    has_kernel = is_small or _is_narrow(left, right) or _is_dots(left, right)
    return work > 0 and has_plain_rows and has_kernel


def _is_dots(left: TensorSpec, right: TensorSpec) -> bool:
    (rows, depth), columns = left.shape, right.shape[1]
    is_along_depth = left.stride[1] == right.stride[0] == 1
    is_small = rows * columns <= MAX_DOTS and rows * depth * columns <= MAX_DOT_WORK
    return is_along_depth and rows < MIN_ROWS and is_small


def _is_narrow(left: TensorSpec, right: TensorSpec) -> bool:
    (rows, depth), columns = left.shape, right.shape[1]
    is_dense = left.stride[1] == 1 and right.stride == (columns, 1)
    is_large = rows >= MIN_NARROW_ROWS and rows * depth * columns > MAX_WORK
    return is_dense and is_large and columns in NARROW_COLUMNS


def _kernel(*specs: TensorSpec) -> str:
    *bias, left, right, out = specs
    kind = C_TYPES[out.dtype]
    names = ["bias"] * len(bias) + ["left", "right"]
    matrices = dict(zip(names, map(matrix, names, specs), strict=True))
    (rows, depth), columns, down = left.shape, right.shape[1], out.stride[0]
    block = ROWS_PER_TASK if _is_narrow(left, right) else rows
    function = f"{CALL}_by_dots" if _is_dots(left, right) else CALL
    parameters = "".join(f"const {kind}* {name}, " for name in names)
    return f"""
void kernel({parameters}{kind}* out) {{
    Matrix<{kind}> a{matrices["left"]}, b{matrices["right"]}, c{matrices.get("bias", "{}")};
    {"#pragma omp parallel for" if block < rows else ""}
    for (int64_t row = 0; row < {rows}; row += {block}) {{
        {function}<{kind}>(a.from(row, 0), b, c.from(row, 0), out + row * {down}, {down},
            std::min<int64_t>({block}, {rows} - row), {depth}, {columns});
    }}
}}
"""


def matrix(name: str, spec: TensorSpec) -> str:
    """With the strides that broadcast it."""
    steps = [0, 0] + [
        step * (size != 1) for size, step in zip(spec.shape, spec.stride, strict=True)
    ]
    return f"{{{name}, {steps[-2]}, {steps[-1]}}}"
