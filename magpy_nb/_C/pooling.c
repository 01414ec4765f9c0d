/* Max-pooling of contiguous float32 planes, in small windows.
 *
 * Torch's kernel branches on each value, which the processor mispredicts. This one does not.
 */
#include "native.h"

#include <math.h>
#include <stdatomic.h>
#include <stdint.h>

/* A thread takes so many results' worth of planes at a time. */
#define CHUNK 2048

typedef struct {
    Py_ssize_t size, results, window, stride, padding;
} Axis;

typedef struct {
    const float *source;
    float *values;
    int64_t *indices;
    Py_ssize_t planes;
    Axis down, across;
    _Atomic Py_ssize_t next_plane;
} Job;

/* The index of the first maximum, or of the last NaN. */
static inline __attribute__((always_inline)) Py_ssize_t
find_maximum(const float *plane, Py_ssize_t width, Py_ssize_t first, Py_ssize_t rows,
             Py_ssize_t columns)
{
    Py_ssize_t found = first;
    float best = plane[first];
#pragma GCC unroll 3
    for (Py_ssize_t row = 0; row < rows; row++) {
#pragma GCC unroll 3
        for (Py_ssize_t column = row == 0; column < columns; column++) {
            Py_ssize_t at = first + row * width + column;
            float value = plane[at];
            if (__builtin_expect(isnan(value), 0)) {
                best = value, found = at;
            }
            found ^= (found ^ at) & -(Py_ssize_t)(value > best);
            best = value > best ? value : best;
        }
    }
    return found;
}

static void
pool_plane(const float *plane, float *values, int64_t *indices, Axis down, Axis across)
{
    for (Py_ssize_t y = 0; y < down.results; y++) {
        Py_ssize_t start = y * down.stride - down.padding, top = Py_MAX(start, 0);
        Py_ssize_t rows = Py_MIN(start + down.window, down.size) - top;
        for (Py_ssize_t x = 0; x < across.results; x++) {
            Py_ssize_t start = x * across.stride - across.padding, left = Py_MAX(start, 0);
            Py_ssize_t columns = Py_MIN(start + across.window, across.size) - left;
            Py_ssize_t width = across.size, first = top * width + left;
            /* The usual windows get unrolled code. */
            Py_ssize_t found = rows == 2 && columns == 2   ? find_maximum(plane, width, first, 2, 2)
                               : rows == 3 && columns == 3 ? find_maximum(plane, width, first, 3, 3)
                                   : find_maximum(plane, width, first, rows, columns);
            *values++ = plane[found];
            *indices++ = found;
        }
    }
}

static void
pool_planes(void *shared)
{
    Job *job = shared;
    Py_ssize_t size = job->down.size * job->across.size;
    Py_ssize_t results = job->down.results * job->across.results, count = CHUNK / results + 1;
    for (Py_ssize_t first; (first = atomic_fetch_add(&job->next_plane, count)) < job->planes;) {
        for (Py_ssize_t at = first; at < Py_MIN(first + count, job->planes); at++) {
            pool_plane(job->source + at * size, job->values + at * results,
                       job->indices + at * results, job->down, job->across);
        }
    }
}

/* Each window has to hold a value. */
static int
read_axis(PyObject *tuple, Axis *axis)
{
    if (!PyArg_Parse(tuple, "(nnnnn)", &axis->size, &axis->results, &axis->window, &axis->stride,
                     &axis->padding)) {
        return 0;
    }
    int is_valid = axis->size > 0 && axis->results > 0 && axis->stride > 0 && axis->padding >= 0 &&
                   axis->padding < axis->window &&
                   (axis->results - 1) * axis->stride - axis->padding < axis->size;
    if (!is_valid) {
        PyErr_SetString(PyExc_ValueError, "a window lies outside the plane");
    }
    return is_valid;
}

static PyObject *
max_pool(PyObject *Py_UNUSED(module), PyObject *args)
{
    Job job = {0};
    PyObject *down, *across;
    Py_ssize_t team, source, values, indices;
    if (!PyArg_ParseTuple(args, "nnOOnnn", &team, &job.planes, &down, &across, &source, &values,
                          &indices) ||
        !read_axis(down, &job.down) || !read_axis(across, &job.across)) {
        return NULL;
    }
    job.source = (float *)source, job.values = (float *)values, job.indices = (int64_t *)indices;
    if (job.planes * job.down.results * job.across.results > CHUNK) {
        ((Team *)team)(pool_planes, &job, 0, 0);
    }
    else {
        pool_planes(&job);
    }
    Py_RETURN_NONE;
}

PyMethodDef pooling_functions[] = {
    {"max_pool", max_pool, METH_VARARGS, NULL},
    {0},
};
