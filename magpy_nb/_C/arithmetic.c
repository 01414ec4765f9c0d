/* Element-wise float32 arithmetic, for tensors so small that torch's set-up outweighs its loop.
 *
 * A formula is used only once it has given torch's very bits on this machine. Whether torch rounds
 * a product before it adds depends on its build and on the processor, so those come in both ways.
 */
#include "native.h"

#include <float.h>
#include <math.h>

#define MAX_SOURCES 4
/* Sources that aren't contiguous are gathered, so many values at a time. */
#define BLOCK 256

/* Each is a name, its number of sources, and its value. */
#define FORMULAS(X)                                                                           \
    X(copy, 1, a[i])                                                                          \
    X(neg, 1, -a[i])                                                                          \
    X(abs, 1, fabsf(a[i]))                                                                    \
    X(sqrt, 1, sqrtf(a[i]))                                                                   \
    X(reciprocal, 1, 1 / a[i])                                                                \
    X(relu, 1, a[i] < 0 ? 0 : a[i])                                                           \
    X(square, 1, a[i] * a[i])                                                                 \
    X(mul, 2, a[i] * b[i])                                                                    \
    X(div, 2, a[i] / b[i])                                                                    \
    X(add, 3, a[i] + c[i] * b[i])                                                             \
    X(add_fused, 3, fmaf(c[i], b[i], a[i]))                                                   \
    X(sub, 3, a[i] - c[i] * b[i])                                                             \
    X(sub_fused, 3, fmaf(-c[i], b[i], a[i]))                                                  \
    X(lerp_fused, 3,                                                                          \
      fmaf(c[i] - (fabsf(c[i]) < 0.5f ? 0 : 1), b[i] - a[i], fabsf(c[i]) < 0.5f ? a[i] : b[i])) \
    X(addcmul, 4, a[i] + d[i] * b[i] * c[i])                                                  \
    X(addcmul_fused, 4, fmaf(d[i] * b[i], c[i], a[i]))                                        \
    X(addcdiv, 4, a[i] + d[i] * b[i] / c[i])                                                  \
    X(tanh_backward, 2, a[i] * (1 - b[i] * b[i]))                                             \
    X(tanh_backward_fused, 2, a[i] * fmaf(-b[i], b[i], 1))                                    \
    X(sigmoid_backward, 2, a[i] * (1 - b[i]) * b[i])                                          \
    X(threshold_backward, 3, b[i] <= c[i] ? 0 : a[i])

typedef void Kernel(Py_ssize_t count, float *target, const float *const *sources);

#define DEFINE_KERNEL(name, arity, value)                                                   \
    FOR_EACH_PROCESSOR static void name##_kernel(Py_ssize_t count, float *target,           \
                                                 const float *const *sources)               \
    {                                                                                       \
        const float *a = sources[0], *b = sources[1], *c = sources[2], *d = sources[3];     \
        (void)b, (void)c, (void)d;                                                          \
        _Pragma("omp simd") for (Py_ssize_t i = 0; i < count; i++) { target[i] = (value); } \
    }
FORMULAS(DEFINE_KERNEL)

#define LIST_KERNEL(name, arity, value) {#name, arity, name##_kernel},
static const struct {
    const char *name;
    int arity;
    Kernel *kernel;
} formulas[] = {FORMULAS(LIST_KERNEL)};

/* In values, from the address that the loop is called with. */
typedef struct {
    Py_ssize_t offset, row_stride, column_stride;
    char is_number;
} Placement;

typedef struct {
    PyObject_HEAD
    vectorcallfunc call;
    Kernel *kernel;
    int arity;
    Py_ssize_t rows, columns;
    Placement target, sources[MAX_SOURCES];
} Loop;

FOR_EACH_PROCESSOR static void
gather(Py_ssize_t count, float *block, const float *source, Py_ssize_t stride)
{
    if (stride == 0) {
        float value = *source;
#pragma omp simd
        for (Py_ssize_t i = 0; i < count; i++) {
            block[i] = value;
        }
        return;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        block[i] = source[i * stride];
    }
}

static void
run_loop(const Loop *loop, float *target, const float *const *starts)
{
    _Alignas(64) float blocks[MAX_SOURCES][BLOCK];
    const float *sources[MAX_SOURCES] = {0}, *gathered[MAX_SOURCES] = {0};
    for (Py_ssize_t row = 0; row < loop->rows; row++) {
        for (Py_ssize_t column = 0; column < loop->columns; column += BLOCK) {
            Py_ssize_t count = Py_MIN(BLOCK, loop->columns - column);
            for (int i = 0; i < loop->arity; i++) {
                const Placement *place = &loop->sources[i];
                const float *first =
                    starts[i] + row * place->row_stride + column * place->column_stride;
                sources[i] = place->column_stride == 1 ? first : blocks[i];
                /* A row's first block is its longest, so one repeated value is gathered once. */
                if (place->column_stride != 1 && (place->column_stride || first != gathered[i])) {
                    gather(count, blocks[i], gathered[i] = first, place->column_stride);
                }
            }
            loop->kernel(count, target + row * loop->target.row_stride + column, sources);
        }
    }
}

/* Torch raises for some numbers that float32 can't hold, and rounds a large integer only once. */
static int
read_number(PyObject *object, float *number)
{
    double wide = PyFloat_AsDouble(object);
    if (wide == -1 && PyErr_Occurred()) {
        return -1;
    }
    if (isfinite(wide) && fabs(wide) > (PyFloat_Check(object) ? FLT_MAX : 0x1p52)) {
        PyErr_SetString(PyExc_OverflowError, "the number is too large for a loop");
        return -1;
    }
    *number = (float)wide;
    return 0;
}

static PyObject *
loop_call(PyObject *self, PyObject *const *args, size_t flags, PyObject *Py_UNUSED(keywords))
{
    const Loop *loop = (Loop *)self;
    float numbers[MAX_SOURCES];
    const float *starts[MAX_SOURCES];
    if (!expect_arguments(PyVectorcall_NARGS(flags), loop->arity + 1)) {
        return NULL;
    }
    for (int i = 0; i < loop->arity; i++) {
        if (!loop->sources[i].is_number) {
            starts[i] = (float *)PyLong_AsVoidPtr(args[i + 1]) + loop->sources[i].offset;
        }
        else if (read_number(args[i + 1], &numbers[i]) == 0) {
            starts[i] = &numbers[i];
        }
        else {
            return NULL;
        }
    }
    float *target = (float *)PyLong_AsVoidPtr(args[0]) + loop->target.offset;
    if (PyErr_Occurred()) {
        return NULL;
    }
    run_loop(loop, target, starts);
    Py_RETURN_NONE;
}

static int
read_placement(PyObject *object, Placement *place)
{
    place->is_number = object == Py_None;
    return place->is_number || PyArg_Parse(object, "(nnn)", &place->offset, &place->row_stride,
                                           &place->column_stride);
}

static PyObject *
loop_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Loop *loop = (Loop *)type->tp_alloc(type, 0);
    const char *name;
    PyObject *places;
    if (loop == NULL ||
        !PyArg_ParseTuple(args, "snnO!", &name, &loop->rows, &loop->columns, &PyTuple_Type, &places)) {
        Py_XDECREF(loop);
        return NULL;
    }
    for (size_t i = 0; i < Py_ARRAY_LENGTH(formulas); i++) {
        if (strcmp(name, formulas[i].name) == 0 && PyTuple_GET_SIZE(places) == formulas[i].arity + 1) {
            loop->kernel = formulas[i].kernel;
            loop->arity = formulas[i].arity;
        }
    }
    int is_read = loop->kernel != NULL && read_placement(PyTuple_GET_ITEM(places, 0), &loop->target);
    for (int i = 0; is_read && i < loop->arity; i++) {
        is_read = read_placement(PyTuple_GET_ITEM(places, i + 1), &loop->sources[i]);
    }
    if (!is_read || loop->target.column_stride != 1) {
        Py_DECREF(loop);
        return PyErr_Format(PyExc_ValueError, "no loop is %s with these operands", name);
    }
    loop->call = loop_call;
    return (PyObject *)loop;
}

PyTypeObject LoopType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "magpy_nb._C.Loop",
    .tp_basicsize = sizeof(Loop),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = loop_new,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Loop, call),
};
