/* The product kernel for one size of vector. product.c includes it once for each, with:
 *   NAMED(name)  a name of its own for each definition
 *   TARGET       the attribute that enables its instructions
 *   LANES, ROWS  the floats in a vector, and the rows of a tile, which is two vectors wide
 *   FUSED(a, b, c), LOW_HALVES, HIGH_HALVES  a * b + c, and the lanes that interleave two vectors
 */
#define Vector NAMED(Vector)
#define WIDTH (2 * LANES)
#define INLINE static inline __attribute__((always_inline)) TARGET

_Static_assert(ROWS <= MAX_ROWS, "the scratch memory has no room for so many rows");
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#ifdef __clang__
#define INTERLEAVED(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
typedef int NAMED(Lanes) __attribute__((vector_size(4 * LANES)));
#define INTERLEAVED(a, b, lanes) __builtin_shuffle(a, b, (NAMED(Lanes)){lanes})
#endif

/* A square of LANES columns that each run along the depth, into the rows of a strip. */
INLINE void
NAMED(transpose)(float *strip, const float *source, Py_ssize_t across)
{
    Vector now[LANES], next[LANES];
    UNROLLED for (int i = 0; i < LANES; i++)
    {
        now[i] = *(const Vector *)(source + i * across);
        __builtin_prefetch(source + (i + LANES) * across, 0, 2); /* for the next columns */
    }
    UNROLLED for (int stage = 0; stage < __builtin_ctz(LANES); stage++)
    {
        UNROLLED for (int i = 0; i < LANES / 2; i++)
        {
            next[2 * i] = INTERLEAVED(now[i], now[i + LANES / 2], LOW_HALVES);
            next[2 * i + 1] = INTERLEAVED(now[i], now[i + LANES / 2], HIGH_HALVES);
        }
        UNROLLED for (int i = 0; i < LANES; i++) { now[i] = next[i]; }
    }
    UNROLLED for (int i = 0; i < LANES; i++) { *(Vector *)(strip + i * WIDTH) = now[i]; }
}

/* Copies up to LANES columns into one half of a strip. Zeros fill the rest. */
static TARGET void
NAMED(pack)(float *strip, Matrix right, Py_ssize_t depth, Py_ssize_t width)
{
    Py_ssize_t k = 0;
    for (; width >= LANES && right.across == 1 && k < depth; k++) {
        *(Vector *)(strip + k * WIDTH) = *(const Vector *)(right.data + k * right.down);
        __builtin_prefetch(right.data + k * right.down + WIDTH, 0, 2);
    }
    for (; width >= LANES && right.down == 1 && k + LANES <= depth; k += LANES) {
        NAMED(transpose)(strip + k * WIDTH, right.data + k, right.across);
    }
    for (; k < depth; k++) {
        *(Vector *)(strip + k * WIDTH) = (Vector){0};
        for (Py_ssize_t column = 0; column < Py_MIN(width, LANES); column++) {
            strip[k * WIDTH + column] = *from(right, k, column).data;
        }
    }
}

/* `rows` and `vectors` are constants, so the sums stay in registers. */
INLINE void
NAMED(tile)(const Part *part, const float *strip, int rows, int vectors)
{
    Vector sums[ROWS][2];
    const float *starts[ROWS];
    UNROLLED for (int row = 0; row < rows; row++)
    {
        sums[row][0] = sums[row][1] = (Vector){0};
        starts[row] = part->left.data + Py_MIN(row, part->rows - 1) * part->left.down;
    }
    for (Py_ssize_t k = 0, at = 0; k < part->depth; k++, at += part->left.across) {
        const Vector *factors = (const Vector *)(strip + k * WIDTH);
        UNROLLED for (int row = 0; row < rows; row++)
        {
            Vector repeated = starts[row][at] - (Vector){0};
            UNROLLED for (int i = 0; i < vectors; i++)
            {
                sums[row][i] = FUSED(repeated, factors[i], sums[row][i]);
            }
        }
    }
    Matrix out = part->out, start = part->start;
    if (part->columns == vectors * LANES && out.across == 1 && start.across <= 1) {
        UNROLLED for (int row = 0; row < rows; row++)
        {
            UNROLLED for (int i = 0; i < vectors; i++)
            {
                if (row < part->rows) {
                    const float *first = from(start, row, i * LANES).data;
                    Vector before = *first - (Vector){0};
                    if (start.across) {
                        before = *(const Vector *)first;
                    }
                    *(Vector *)from(out, row, i * LANES).data = before + sums[row][i];
                }
            }
        }
        return;
    }
    float spilt[ROWS][WIDTH];
    UNROLLED for (int row = 0; row < rows; row++)
    {
        UNROLLED for (int i = 0; i < vectors; i++) { ((Vector *)spilt[row])[i] = sums[row][i]; }
    }
    for (Py_ssize_t column = 0; column < part->columns; column++) {
        for (Py_ssize_t row = 0; row < part->rows; row++) {
            *from(out, row, column).data = *from(start, row, column).data + spilt[row][column];
        }
    }
}

/* Up to ROWS rows of the result, along all the strips of a panel. */
static TARGET void
NAMED(multiply_rows)(Part part, Scratch *scratch)
{
    float *gathered = scratch->rows;
    /* Values that lie far apart would compete for the same lines of the cache, at each strip. */
    if (part.left.down == 1 && part.rows == ROWS && part.columns > WIDTH) {
        for (Py_ssize_t k = 0; k < part.depth; k++) {
            memcpy(gathered + k * ROWS, from(part.left, 0, k).data, ROWS * sizeof(float));
        }
        part.left = (Matrix){gathered, 1, ROWS};
    }
    for (Py_ssize_t column = 0; column < part.columns; column += WIDTH) {
        Part tile = columns_of(part, column, WIDTH);
        const float *strip = scratch->panel + column * part.depth;
        int is_short = tile.rows <= ROWS / 2;
        if (tile.columns > LANES) {
            is_short ? NAMED(tile)(&tile, strip, ROWS / 2, 2) : NAMED(tile)(&tile, strip, ROWS, 2);
        }
        else {
            is_short ? NAMED(tile)(&tile, strip, ROWS / 2, 1) : NAMED(tile)(&tile, strip, ROWS, 1);
        }
    }
}

/* For a part whose right operand fits one panel. */
static TARGET void
NAMED(multiply)(Part part, Scratch *scratch)
{
    for (Py_ssize_t column = 0; column < part.columns; column += LANES) {
        float *half = scratch->panel + column / WIDTH * WIDTH * part.depth + column % WIDTH;
        NAMED(pack)(half, from(part.right, 0, column), part.depth, part.columns - column);
    }
    for (Py_ssize_t row = 0; row < part.rows; row += ROWS) {
        NAMED(multiply_rows)(rows_of(part, row, ROWS), scratch);
    }
}

static const Kernel NAMED(kernel) = {NAMED(multiply), ROWS, WIDTH};

#undef Vector
#undef WIDTH
#undef INLINE
#undef INTERLEAVED
#undef NAMED
#undef TARGET
#undef LANES
#undef ROWS
#undef FUSED
#undef LOW_HALVES
#undef HIGH_HALVES
