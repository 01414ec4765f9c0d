/* Matrix products of float32, which add in the order that a BLAS does.
 *
 * The depth is cut into blocks. Each block's terms are summed in turn, by fused multiply-adds, and
 * that sum is added to the result. So the bits depend on the length of a block, and on nothing
 * else: not on the vectors, the threads or the operands' layouts.
 */
#include "native.h"

#include <float.h>
#include <math.h>
#include <stdatomic.h>

/* A panel is a packed copy of part of the right operand. It stays in cache. */
#define PANEL 32768
#define MAX_ROWS 8
#define UNROLLED _Pragma("GCC unroll 16")

typedef struct {
    float *data;
    Py_ssize_t down, across;
} Matrix;

/* out = start + left @ right */
typedef struct {
    Matrix out, start, left, right;
    Py_ssize_t rows, depth, columns;
} Part;

typedef struct {
    _Alignas(64) float panel[PANEL];
    float rows[MAX_PRODUCT_BLOCK * MAX_ROWS]; /* of the left operand */
} Scratch;

/* A thread's stack may be too small for it. */
static _Thread_local Scratch own_scratch;

typedef struct {
    void (*multiply)(Part, Scratch *);
    Py_ssize_t rows, columns; /* of its tiles */
} Kernel;

static inline Matrix
from(Matrix matrix, Py_ssize_t row, Py_ssize_t column)
{
    matrix.data += row * matrix.down + column * matrix.across;
    return matrix;
}

static inline Part
rows_of(Part part, Py_ssize_t first, Py_ssize_t most)
{
    part.out = from(part.out, first, 0), part.start = from(part.start, first, 0);
    part.left = from(part.left, first, 0), part.rows = Py_MIN(most, part.rows - first);
    return part;
}

static inline Part
columns_of(Part part, Py_ssize_t first, Py_ssize_t most)
{
    part.out = from(part.out, 0, first), part.start = from(part.start, 0, first);
    part.right = from(part.right, 0, first), part.columns = Py_MIN(most, part.columns - first);
    return part;
}

#ifdef __x86_64__
#include <immintrin.h>

#define NAMED(name) name##_avx512
#define TARGET __attribute__((target("avx512f")))
#define LANES 16
#define ROWS 8
#define FUSED _mm512_fmadd_ps
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#include "product_tiles.h"

#define NAMED(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define ROWS 6
#define FUSED _mm256_fmadd_ps
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#include "product_tiles.h"
#endif

/* For any processor. On Arm, compilers make one instruction of the four. */
#define NAMED(name) name##_portable
#define TARGET
#define LANES 4
#define ROWS 8
#define FUSED(a, b, c)                                                                \
    (Vector){fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]), \
             fmaf(a[3], b[3], c[3])}
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#include "product_tiles.h"

/* The widest that the processor has, with at most so many lanes. */
static const Kernel *
find_kernel(int lanes)
{
#ifdef __x86_64__
    if (lanes >= 16 && __builtin_cpu_supports("avx512f")) {
        return &kernel_avx512;
    }
    if (lanes >= 8 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        return &kernel_avx2;
    }
#endif
    return &kernel_portable;
}

enum { OUT, START, LEFT, RIGHT, OPERANDS };

/* In values, from the address that the product is called with. */
typedef struct {
    Py_ssize_t offset, next, down, across;
} Placement;

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    const Kernel *kernel;
    Team *team;
    int (*team_size)(void); /* `omp_get_max_threads` */
    Py_ssize_t count, rows, depth, columns, block, threads;
    Placement places[OPERANDS];
} Product;

typedef struct {
    const Product *product;
    float *starts[OPERANDS];
    Py_ssize_t shares; /* of each matrix */
    _Atomic Py_ssize_t next;
} Job;

static void
multiply_by_panels(const Product *product, Part whole)
{
    const Kernel *kernel = product->kernel;
    Py_ssize_t width = PANEL / product->block / kernel->columns * kernel->columns;
    for (Py_ssize_t column = 0; column < whole.columns; column += width) {
        Part part = columns_of(whole, column, width);
        for (Py_ssize_t k = 0; k < whole.depth; k += product->block) {
            part.depth = Py_MIN(product->block, whole.depth - k);
            kernel->multiply(part, &own_scratch);
            part.left = from(part.left, 0, part.depth);
            part.right = from(part.right, part.depth, 0);
            part.start = part.out;
        }
    }
}

static Py_ssize_t
length_of_share(Py_ssize_t size, Py_ssize_t shares, Py_ssize_t unit)
{
    return (size + shares * unit - 1) / (shares * unit) * unit;
}

static void
multiply_shares(void *shared)
{
    Job *job = shared;
    const Product *product = job->product;
    Py_ssize_t shares = job->shares;
    for (Py_ssize_t task; (task = atomic_fetch_add(&job->next, 1)) < product->count * shares;) {
        Matrix at[OPERANDS];
        for (int i = 0; i < OPERANDS; i++) {
            Placement place = product->places[i];
            at[i] = (Matrix){job->starts[i] + task / shares * place.next, place.down, place.across};
        }
        Part part = {at[OUT], at[START], at[LEFT], at[RIGHT],
                     product->rows, product->depth, product->columns};
        /* Threads that share rows each pack all of the right operand. */
        int shares_rows = part.rows > part.columns;
        Py_ssize_t size = shares_rows ? part.rows : part.columns;
        Py_ssize_t unit = shares_rows ? product->kernel->rows : product->kernel->columns;
        Py_ssize_t length = length_of_share(size, shares, unit), first = task % shares * length;
        if (first < size) {
            multiply_by_panels(product, (shares_rows ? rows_of : columns_of)(part, first, length));
        }
    }
}

/* Only the calling thread is told to, so the bits would depend on which thread computes what. */
static int
flushes_denormals(void)
{
    volatile float smallest = FLT_MIN, half = smallest / 2;
    return half == 0;
}

/* It takes the addresses of the result, the start and both operands. */
static PyObject *
product_call(PyObject *self, PyObject *const *args, size_t flags, PyObject *Py_UNUSED(keywords))
{
    const Product *product = (Product *)self;
    Py_ssize_t threads = product->threads > 1 ? Py_MIN(product->threads, product->team_size()) : 1;
    Job job = {product, .shares = (threads + product->count - 1) / product->count};
    if (!expect_arguments(PyVectorcall_NARGS(flags), OPERANDS)) {
        return NULL;
    }
    if (flushes_denormals()) {
        return PyErr_Format(PyExc_FloatingPointError, "denormal numbers are now flushed to zero");
    }
    for (int i = 0; i < OPERANDS; i++) {
        float *address = PyLong_AsVoidPtr(args[i]);
        if (address == NULL) {
            return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "there is no memory");
        }
        job.starts[i] = address + product->places[i].offset;
    }
    if (threads == 1) {
        multiply_shares(&job);
        Py_RETURN_NONE;
    }
    Py_BEGIN_ALLOW_THREADS
    product->team(multiply_shares, &job, 0, 0);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *
product_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Product *product = (Product *)type->tp_alloc(type, 0);
    PyObject *places;
    Py_ssize_t team, team_size;
    int lanes = INT_MAX;
    int is_read = product != NULL &&
                  PyArg_ParseTuple(args, "(nnnn)O!nn(nn)|i", &product->count, &product->rows,
                                   &product->depth, &product->columns, &PyTuple_Type, &places,
                                   &product->block, &product->threads, &team, &team_size, &lanes);
    for (int i = 0; is_read && i < OPERANDS; i++) {
        Placement *at = &product->places[i];
        PyObject *place = PyTuple_GetItem(places, i);
        is_read = place && PyArg_Parse(place, "(nnnn)", &at->offset, &at->next, &at->down, &at->across);
    }
    if (is_read && (product->count < 1 || product->depth < 1 || product->block < 1 ||
                    product->block > MAX_PRODUCT_BLOCK || product->threads < 1 ||
                    (product->threads > 1 && !(team && team_size)))) {
        PyErr_SetString(PyExc_ValueError, "no product has these sizes, blocks and threads");
        is_read = 0;
    }
    if (!is_read) {
        Py_XDECREF(product);
        return NULL;
    }
    product->kernel = find_kernel(lanes);
    product->team = (Team *)team;
    product->team_size = (int (*)(void))team_size;
    product->call = product_call;
    return (PyObject *)product;
}

PyTypeObject ProductType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "magpy_nb._C.Product",
    .tp_basicsize = sizeof(Product),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = product_new,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Product, call),
};
