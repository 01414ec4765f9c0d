/* Runs a schedule: a flat list of calls on registers, with no Python between them. */
#include "native.h"

/* A step is these words, then its callable and arguments, then the registers that it frees. */
enum { STEP_RESULT, STEP_KEYWORDS, STEP_OPERANDS, STEP_FREES, STEP_HEADER };
#define NO_REGISTER -1

typedef struct {
    PyObject_HEAD
    PyObject *constants;
    /* The constants and the inputs, which are borrowed, and then the steps' results. */
    PyObject **registers;
    PyObject **operands; /* of the step at hand */
    int *words;
    Py_ssize_t input_count, register_count;
    /* In words. If a step from `first_write` on fails, those from `first_undo` on are run. */
    Py_ssize_t first_write, first_undo, length;
    /* Steps from here on do what can't be undone, so no interrupt ends them. */
    Py_ssize_t first_unpolled;
} Schedule;

/* Schedules share the memory of their buffers, so only one may run at a time. */
static int is_arena_taken;

static Py_ssize_t
step_length(const int *step)
{
    return (Py_ssize_t)STEP_HEADER + step[STEP_OPERANDS] + step[STEP_FREES];
}

static int
run_step(Schedule *schedule, const int *step)
{
    PyObject **registers = schedule->registers, **operands = schedule->operands;
    const int *word = step + STEP_HEADER;
    for (int i = 0; i < step[STEP_OPERANDS]; i++) {
        operands[i] = registers[*word++];
    }
    PyObject *keywords = step[STEP_KEYWORDS] == NO_REGISTER ? NULL : registers[step[STEP_KEYWORDS]];
    Py_ssize_t positional = step[STEP_OPERANDS] - 1 - (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    PyObject *result = PyObject_Vectorcall(operands[0], operands + 1, positional, keywords);
    if (result == NULL) {
        return -1;
    }
    registers[step[STEP_RESULT]] = result;
    for (int i = 0; i < step[STEP_FREES]; i++, word++) {
        Py_CLEAR(registers[*word]);
    }
    return 0;
}

static void
undo(Schedule *schedule)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    for (Py_ssize_t at = schedule->first_undo; at < schedule->length;) {
        if (run_step(schedule, schedule->words + at) < 0) {
            PyErr_WriteUnraisable(NULL);
        }
        at += step_length(schedule->words + at);
    }
    PyErr_Restore(type, value, traceback);
}

/* Gives the last step's result. */
static PyObject *
run_steps(Schedule *schedule)
{
    const int *step = NULL;
    for (Py_ssize_t at = 0; at < schedule->first_undo; at += step_length(step)) {
        step = schedule->words + at;
        int is_polled = at < schedule->first_unpolled;
        if ((is_polled && abandon_for_interrupt() < 0) || run_step(schedule, step) < 0) {
            if (at >= schedule->first_write) {
                undo(schedule);
            }
            return NULL;
        }
    }
    return Py_NewRef(schedule->registers[step[STEP_RESULT]]);
}

static PyObject *
schedule_run(Schedule *schedule, PyObject *const *args, Py_ssize_t count)
{
    if (!expect_arguments(count, schedule->input_count)) {
        return NULL;
    }
    if (is_arena_taken) {
        Py_RETURN_NONE;
    }
    is_arena_taken = 1;
    Py_ssize_t first_input = PyTuple_GET_SIZE(schedule->constants);
    memcpy(schedule->registers + first_input, args, count * sizeof(PyObject *));
    PyObject *result = run_steps(schedule);
    for (Py_ssize_t i = first_input + count; i < schedule->register_count; i++) {
        Py_CLEAR(schedule->registers[i]);
    }
    is_arena_taken = 0;
    return result;
}

/* Gives the most operands of any step, or -1 if a step reaches outside the schedule. */
static Py_ssize_t
check_steps(const Schedule *schedule)
{
    Py_ssize_t most = 0, first_result = PyTuple_GET_SIZE(schedule->constants) + schedule->input_count;
    for (Py_ssize_t at = 0; at < schedule->length; at += step_length(schedule->words + at)) {
        const int *step = schedule->words + at;
        if (at + STEP_HEADER > schedule->length || step[STEP_OPERANDS] < 1 || step[STEP_FREES] < 0 ||
            at + step_length(step) > schedule->length || step[STEP_RESULT] < first_result ||
            step[STEP_RESULT] >= schedule->register_count || step[STEP_KEYWORDS] < NO_REGISTER ||
            step[STEP_KEYWORDS] >= PyTuple_GET_SIZE(schedule->constants)) {
            return -1;
        }
        for (Py_ssize_t i = STEP_HEADER; i < step_length(step); i++) {
            int is_freed = i >= STEP_HEADER + step[STEP_OPERANDS];
            if (step[i] < (is_freed ? first_result : 0) || step[i] >= schedule->register_count) {
                return -1;
            }
        }
        most = Py_MAX(most, step[STEP_OPERANDS]);
    }
    return 0 < schedule->first_undo && schedule->first_undo <= schedule->length ? most : -1;
}

static PyObject *
schedule_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Schedule *schedule = (Schedule *)type->tp_alloc(type, 0);
    PyObject *constants;
    const char *bytes;
    Py_ssize_t size, results;
    if (schedule == NULL ||
        !PyArg_ParseTuple(args, "O!nny#nnn", &PyTuple_Type, &constants, &schedule->input_count,
                          &results, &bytes, &size, &schedule->first_write, &schedule->first_undo,
                          &schedule->first_unpolled)) {
        Py_XDECREF(schedule);
        return NULL;
    }
    schedule->constants = Py_NewRef(constants);
    schedule->register_count = PyTuple_GET_SIZE(constants) + schedule->input_count + results;
    schedule->length = size / (Py_ssize_t)sizeof(int);
    schedule->registers = PyMem_Calloc(schedule->register_count + 1, sizeof(PyObject *));
    schedule->words = PyMem_Malloc(size + 1);
    if (schedule->registers != NULL && schedule->words != NULL) {
        memcpy(schedule->words, bytes, size);
        Py_ssize_t most = check_steps(schedule);
        if (most < 0) {
            Py_DECREF(schedule);
            return PyErr_Format(PyExc_ValueError, "malformed schedule");
        }
        schedule->operands = PyMem_New(PyObject *, most);
    }
    if (schedule->operands == NULL) {
        Py_DECREF(schedule);
        return PyErr_NoMemory();
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(constants); i++) {
        schedule->registers[i] = PyTuple_GET_ITEM(constants, i);
    }
    return (PyObject *)schedule;
}

static void
schedule_dealloc(Schedule *schedule)
{
    Py_XDECREF(schedule->constants);
    PyMem_Free(schedule->registers);
    PyMem_Free(schedule->operands);
    PyMem_Free(schedule->words);
    Py_TYPE(schedule)->tp_free(schedule);
}

static PyMethodDef schedule_methods[] = {
    FASTCALL("run", schedule_run),
    {0},
};

PyTypeObject ScheduleType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "magpy_nb._C.Schedule",
    .tp_basicsize = sizeof(Schedule),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = schedule_new,
    .tp_dealloc = (destructor)schedule_dealloc,
    .tp_methods = schedule_methods,
};

FASTCALL_FUNCTION(copy_memory)
{
    if (!expect_arguments(count, 3)) {
        return NULL;
    }
    void *target = PyLong_AsVoidPtr(args[0]), *source = PyLong_AsVoidPtr(args[1]);
    size_t size = PyLong_AsSize_t(args[2]);
    if (PyErr_Occurred()) {
        return NULL;
    }
    memcpy(target, source, size);
    Py_RETURN_NONE;
}

FASTCALL_FUNCTION(bytes_at)
{
    if (!expect_arguments(count, 2)) {
        return NULL;
    }
    const char *source = PyLong_AsVoidPtr(args[0]);
    Py_ssize_t size = PyLong_AsSsize_t(args[1]);
    if (source == NULL && !PyErr_Occurred()) {
        PyErr_SetString(PyExc_ValueError, "there is no memory to read");
    }
    return PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize(source, size);
}

PyMethodDef schedule_functions[] = {
    FASTCALL("bytes_at", bytes_at),
    FASTCALL("copy_memory", copy_memory),
    {0},
};
