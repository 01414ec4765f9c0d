/* The memory that is in reach of some objects, for a guard on what a replay lets go of late. */
#include "native.h"

#define MAX_CONTAINERS 1024
#define MAX_VISITS (16 * MAX_CONTAINERS)
#define SLOTS (2 * MAX_CONTAINERS)

typedef struct {
    PyObject *array_types;
    Py_ssize_t bytes, visits, count;
    PyObject *queue[MAX_CONTAINERS];
    PyObject *seen[SLOTS]; /* cleared when the first container is met, since most walks meet none */
} Walk;

static int
is_array(PyObject *object, Walk *walk)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(walk->array_types); i++) {
        if (PyTuple_GET_ITEM(walk->array_types, i) == (PyObject *)Py_TYPE(object)) {
            return 1;
        }
    }
    return 0;
}

static void
add_array(PyObject *array, Walk *walk)
{
    static PyObject *name;
    name = name ? name : PyUnicode_InternFromString("nbytes");
    PyObject *size = name ? PyObject_GetAttr(array, name) : NULL;
    walk->bytes += size ? PyLong_AsSsize_t(size) : 0;
    Py_XDECREF(size);
    PyErr_Clear(); /* A sparse tensor has none. */
}

static void
enqueue(PyObject *container, Walk *walk)
{
    if (walk->count == 0) {
        memset(walk->seen, 0, sizeof(walk->seen));
    }
    size_t at = (size_t)(scramble(container) >> 32) % SLOTS;
    while (walk->seen[at] != NULL && walk->seen[at] != container) {
        at = (at + 1) % SLOTS;
    }
    if (walk->seen[at] == NULL) {
        walk->seen[at] = container;
        walk->queue[walk->count++] = Py_NewRef(container);
    }
}

static int
visit(PyObject *object, void *argument)
{
    Walk *walk = argument;
    int is_code = PyType_Check(object) || PyModule_Check(object) || PyFunction_Check(object) ||
                  PyGen_Check(object) || PyFrame_Check(object); /* These lead to everything. */
    if (is_array(object, walk)) {
        add_array(object, walk);
    }
    else if (!is_code && PyObject_IS_GC(object) && walk->count < MAX_CONTAINERS) {
        int is_empty = PyDict_Check(object) && PyDict_GET_SIZE(object) == 0;
        if (!is_empty) { /* A module has a dozen, for its hooks. */
            enqueue(object, walk);
        }
    }
    return ++walk->visits >= MAX_VISITS;
}

/* Takes the exact types whose `nbytes` count, then the objects. It looks at the nearest only. */
FASTCALL_FUNCTION(reachable_bytes)
{
    if (count < 1 || !PyTuple_CheckExact(args[0])) {
        return PyErr_Format(PyExc_TypeError, "expected a tuple of types, then objects");
    }
    Walk *walk = PyMem_Malloc(sizeof(Walk));
    if (walk == NULL) {
        return PyErr_NoMemory();
    }
    walk->array_types = args[0];
    walk->bytes = walk->visits = walk->count = 0;
    for (Py_ssize_t i = 1; i < count; i++) {
        visit(args[i], walk);
    }
    for (Py_ssize_t i = 0; i < walk->count && walk->visits < MAX_VISITS; i++) {
        Py_TYPE(walk->queue[i])->tp_traverse(walk->queue[i], visit, walk);
    }
    for (Py_ssize_t i = 0; i < walk->count; i++) {
        Py_DECREF(walk->queue[i]);
    }
    PyObject *bytes = PyLong_FromSsize_t(walk->bytes);
    PyMem_Free(walk);
    return bytes;
}

PyMethodDef reachable_functions[] = {
    FASTCALL("reachable_bytes", reachable_bytes),
    {0},
};
