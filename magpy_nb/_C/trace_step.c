/* The steps of a trace, and laying them out as a program. A capture makes tens of thousands. */
#include "native.h"

typedef struct {
    PyObject_HEAD
    PyObject *kind, *function, *args, *note, *late, *spec, *base, *varies;
} TraceStep;

#define FIELD(name) {#name, T_OBJECT_EX, offsetof(TraceStep, name), 0, NULL}
static PyMemberDef members[] = {FIELD(kind), FIELD(function), FIELD(args), FIELD(note), FIELD(late),
                                FIELD(spec), FIELD(base),     FIELD(varies), {0}};
#define FIELDS(step) (&(step)->kind)
#define FIELD_COUNT (Py_ARRAY_LENGTH(members) - 1)

static PyObject *unvarying;

static int
is_step(PyObject *value)
{
    return PyObject_TypeCheck(value, &TraceStepType);
}

static int
fill(TraceStep *step, PyObject *const *args, Py_ssize_t count, int has_keywords)
{
    if (has_keywords || count < 3 || count > 4 || !PyTuple_Check(args[2]) || unvarying == NULL) {
        PyErr_SetString(PyExc_TypeError, "expected a kind, a function, a tuple and perhaps a note");
        return -1;
    }
    PyObject *late = Py_False, *note = count > 3 ? args[3] : Py_None;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args[2]); i++) {
        PyObject *arg = PyTuple_GET_ITEM(args[2], i);
        late = is_step(arg) && ((TraceStep *)arg)->late == Py_True ? Py_True : late;
    }
    PyObject *values[] = {args[0], args[1], args[2], note, late, Py_None, Py_None, unvarying};
    for (size_t i = 0; i < FIELD_COUNT; i++) {
        Py_XSETREF(FIELDS(step)[i], Py_NewRef(values[i]));
    }
    return 0;
}

static int
step_init(TraceStep *step, PyObject *args, PyObject *kwargs)
{
    int has_keywords = kwargs != NULL && PyDict_GET_SIZE(kwargs) > 0;
    return fill(step, PySequence_Fast_ITEMS(args), PyTuple_GET_SIZE(args), has_keywords);
}

/* For the class itself: a subclass has its own `__init__`. */
static PyObject *
step_new(PyObject *type, PyObject *const *args, size_t count, PyObject *keywords)
{
    TraceStep *step = (TraceStep *)PyType_GenericAlloc((PyTypeObject *)type, 0);
    if (step == NULL || fill(step, args, PyVectorcall_NARGS(count), keywords != NULL) < 0) {
        Py_XDECREF(step);
        return NULL;
    }
    /* It refers only to constants and to earlier steps, so the collector need not visit it. */
    if (step->late == Py_False) {
        PyObject_GC_UnTrack(step);
        PyObject_GC_UnTrack(step->args);
    }
    return (PyObject *)step;
}

static int
step_traverse(TraceStep *step, visitproc visit, void *arg)
{
    for (size_t i = 0; i < FIELD_COUNT; i++) {
        Py_VISIT(FIELDS(step)[i]);
    }
    return 0;
}

static int
step_clear(TraceStep *step)
{
    for (size_t i = 0; i < FIELD_COUNT; i++) {
        Py_CLEAR(FIELDS(step)[i]);
    }
    return 0;
}

static void
step_dealloc(TraceStep *step)
{
    PyObject_GC_UnTrack(step);
    Py_TRASHCAN_BEGIN(step, step_dealloc)
    step_clear(step);
    Py_TYPE(step)->tp_free(step);
    Py_TRASHCAN_END
}

static PyObject *
get_owner(TraceStep *step, void *Py_UNUSED(closure))
{
    return Py_NewRef(step->base != NULL && step->base != Py_None ? step->base : (PyObject *)step);
}

static PyGetSetDef properties[] = {{"owner", (getter)get_owner, NULL, NULL, NULL}, {0}};

PyTypeObject TraceStepType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "magpy_nb._C.Step",
    .tp_basicsize = sizeof(TraceStep),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_new = PyType_GenericNew,
    .tp_init = (initproc)step_init,
    .tp_vectorcall = step_new,
    .tp_traverse = (traverseproc)step_traverse,
    .tp_clear = (inquiry)step_clear,
    .tp_dealloc = (destructor)step_dealloc,
    .tp_members = members,
    .tp_getset = properties,
};

static PyObject *
set_unvarying(PyObject *Py_UNUSED(module), PyObject *value)
{
    Py_XSETREF(unvarying, Py_NewRef(value));
    Py_RETURN_NONE;
}

/* How many arguments a step has, or -1 if it is no step. */
static Py_ssize_t
count_arguments(PyObject *value)
{
    TraceStep *step = (TraceStep *)value;
    if (!is_step(value) || !step->kind || !step->function || !step->args ||
        !PyTuple_Check(step->args)) {
        PyErr_SetString(PyExc_TypeError, "expected a step");
        return -1;
    }
    return PyTuple_GET_SIZE(step->args);
}

/* The function is operand 0, and the arguments follow. */
static PyObject *
operand_of(PyObject *step, Py_ssize_t number)
{
    TraceStep *whole = (TraceStep *)step;
    return number == 0 ? whole->function : PyTuple_GET_ITEM(whole->args, number - 1);
}

/* Looks at the last pending step: places it, or else puts what it needs on top of it. */
static int
place_or_postpone(PyObject *pending, PyObject *places, PyObject *steps)
{
    Py_ssize_t size = PyList_GET_SIZE(pending);
    PyObject *step = PyList_GET_ITEM(pending, size - 1);
    Py_ssize_t count = count_arguments(step);
    int is_placed = count < 0 ? -1 : PyDict_Contains(places, step);
    for (Py_ssize_t number = count; is_placed == 0 && number >= 0; number--) {
        PyObject *operand = operand_of(step, number);
        int is_ready = is_step(operand) ? PyDict_Contains(places, operand) : 1;
        if (is_ready < 0 || (!is_ready && PyList_Append(pending, operand) < 0)) {
            return -1;
        }
    }
    if (is_placed < 0 || PyList_GET_SIZE(pending) > size) {
        return is_placed;
    }
    if (!is_placed) {
        PyObject *place = PyLong_FromSsize_t(PyList_GET_SIZE(steps));
        int failed = !place || PyDict_SetItem(places, step, place) || PyList_Append(steps, step);
        Py_XDECREF(place);
        if (failed) {
            return -1;
        }
    }
    return PyList_SetSlice(pending, size - 1, size, NULL);
}

static PyObject *
place_steps(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *roots, *places, *steps;
    if (!PyArg_ParseTuple(args, "OO!O!", &roots, &PyDict_Type, &places, &PyList_Type, &steps)) {
        return NULL;
    }
    PyObject *pending = PySequence_List(roots);
    int failed = pending == NULL || PyList_Reverse(pending) < 0;
    while (!failed && PyList_GET_SIZE(pending) > 0) {
        failed = place_or_postpone(pending, places, steps) < 0;
    }
    Py_XDECREF(pending);
    return failed ? NULL : Py_NewRef(Py_None);
}

typedef struct {
    PyObject *places, *constants, *numbers; /* `numbers` has each constant's, by its address */
    int *words;
    Py_ssize_t size;
} Encoder;

/* Until the constants have been counted, a step is written as -3 - place, since the first place
   is -2. */
static int
write_operand(Encoder *encoder, PyObject *operand)
{
    if (is_step(operand)) {
        PyObject *place = PyObject_GetItem(encoder->places, operand);
        encoder->words[encoder->size++] = place ? -3 - (int)PyLong_AsLong(place) : 0;
        Py_XDECREF(place);
        return PyErr_Occurred() ? -1 : 0;
    }
    Py_ssize_t next = PyList_GET_SIZE(encoder->constants);
    PyObject *address = PyLong_FromVoidPtr(operand), *fresh = PyLong_FromSsize_t(next);
    PyObject *number = address && fresh ? PyDict_SetDefault(encoder->numbers, address, fresh) : NULL;
    int word = encoder->words[encoder->size++] = number ? (int)PyLong_AsLong(number) : -1;
    Py_XDECREF(address);
    Py_XDECREF(fresh);
    return word < 0 ? -1 : word == next ? PyList_Append(encoder->constants, operand) : 0;
}

static PyObject *
encode_with(Encoder *encoder, PyObject *steps, const char *actions, PyObject *result)
{
    int failed = write_operand(encoder, result) < 0;
    for (Py_ssize_t i = 0; !failed && i < PyList_GET_SIZE(steps); i++) {
        PyObject *step = PyList_GET_ITEM(steps, i);
        Py_ssize_t count = count_arguments(step);
        encoder->words[encoder->size++] = (unsigned char)actions[i];
        encoder->words[encoder->size++] = (int)count;
        for (Py_ssize_t number = 0; !failed && number <= count; number++) {
            failed = write_operand(encoder, operand_of(step, number)) < 0;
        }
    }
    if (failed) {
        return NULL;
    }
    int *words = encoder->words, first = (int)PyList_GET_SIZE(encoder->constants);
    for (Py_ssize_t i = 0; i < encoder->size; i++) {
        words[i] = words[i] < 0 ? first - 1 - words[i] : words[i];
    }
    return Py_BuildValue("Ny#i", PyList_AsTuple(encoder->constants), (char *)(words + 1),
                         (encoder->size - 1) * (Py_ssize_t)sizeof(int), words[0]);
}

static PyObject *
encode_steps(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *steps, *places, *result;
    const char *actions;
    Py_ssize_t length, size = 1;
    if (!PyArg_ParseTuple(args, "O!y#O!O", &PyList_Type, &steps, &actions, &length, &PyDict_Type,
                          &places, &result)) {
        return NULL;
    }
    if (length != PyList_GET_SIZE(steps)) {
        return PyErr_Format(PyExc_ValueError, "expected one action for each step");
    }
    for (Py_ssize_t i = 0; i < length; i++) {
        Py_ssize_t count = count_arguments(PyList_GET_ITEM(steps, i));
        if (count < 0) {
            return NULL;
        }
        size += count + 3;
    }
    Encoder encoder = {places, PyList_New(0), PyDict_New(), PyMem_New(int, size), 0};
    int has_memory = encoder.constants && encoder.numbers && encoder.words;
    PyObject *encoded = has_memory ? encode_with(&encoder, steps, actions, result) : PyErr_NoMemory();
    Py_XDECREF(encoder.constants);
    Py_XDECREF(encoder.numbers);
    PyMem_Free(encoder.words);
    return encoded;
}

PyMethodDef trace_step_functions[] = {
    {"set_unvarying", set_unvarying, METH_O, NULL},
    {"place_steps", place_steps, METH_VARARGS, NULL},
    {"encode_steps", encode_steps, METH_VARARGS, NULL},
    {0},
};
