/* Suspending a frame into a list, and resuming a stack of such lists in the interpreter. */
#include "native.h"

/* `return None`, with no locals. Copies of it with larger stacks give us frames to fill. */
static PyObject *blank_code;
static PyObject *blank_by_size;

PyObject *bare_integer_type;

int
init_frames(void)
{
    blank_code = Py_CompileString("", "<magpy_nb>", Py_file_input);
    blank_by_size = PyDict_New();
    bare_integer_type = PyObject_CallFunction((PyObject *)&PyType_Type, "s(O){s:()}", "BareInteger",
                                              &PyLong_Type, "__slots__");
    return blank_code != NULL && blank_by_size != NULL && bare_integer_type != NULL ? 0 : -1;
}

PyObject *
copy_frame(Frame *frame, PyObject *code, int index, int depth)
{
    if (depth < 0 || depth > frame_code(frame)->co_stacksize) {
        PyErr_SetString(PyExc_IndexError, "stack depth out of range");
        return NULL;
    }
    int slots = frame_code(frame)->co_nlocalsplus + depth;
    PyObject *number = give_loops_iterators(frame, slots) < 0 ? NULL : PyLong_FromLong(index);
    PyObject *list = number == NULL ? NULL : PyList_New(FRAME_SLOTS + slots);
    if (list == NULL) {
        Py_XDECREF(number);
        return NULL;
    }
    PyList_SET_ITEM(list, FRAME_CODE, Py_NewRef(code));
    PyList_SET_ITEM(list, FRAME_GLOBALS, Py_NewRef(frame->f_globals));
    PyList_SET_ITEM(list, FRAME_NAMES, Py_NewRef(frame->f_locals ? frame->f_locals : Py_None));
    PyList_SET_ITEM(list, FRAME_INDEX, number);
    for (int i = 0; i < slots; i++) {
        PyObject *value = slot_read(frame, i, missing);
        if (value == NULL) {
            Py_DECREF(list);
            return NULL;
        }
        PyList_SET_ITEM(list, FRAME_SLOTS + i, value);
    }
    return list;
}

/* Leaves None on the stack, for the frame to pop. */
void
empty_frame(Frame *frame, int depth)
{
    int locals = frame_code(frame)->co_nlocalsplus;
    for (int i = 0; i < locals + depth; i++) {
        slot_replace(frame, i, i < locals ? NULL : Py_None);
    }
}

/* Does what the instructions before a function's first RESUME would. */
int
run_prologue(Frame *frame)
{
    PyCodeObject *code = frame_code(frame);
    int first_free = code->co_nlocalsplus - code->co_nfreevars;
    for (int i = 0; i < code->co_nfreevars; i++) {
        PyObject *cell = PyTuple_GET_ITEM(frame_function(frame)->func_closure, i);
        slot_fill(frame, first_free + i, cell);
    }
    for (int i = 0; code->co_ncellvars > 0 && i < first_free; i++) {
        if (slot_is_cell(code, i)) {
            PyObject *value = slot_read(frame, i, missing);
            PyObject *cell = value == NULL ? NULL : PyCell_New(value == missing ? NULL : value);
            Py_XDECREF(value);
            if (cell == NULL) {
                return -1;
            }
            slot_replace(frame, i, cell);
            Py_DECREF(cell);
        }
    }
    return 0;
}

static void
clear_slots(Frame *frame)
{
    int slots = frame_height(frame);
    frame_set_height(frame, 0);
    for (int i = 0; i < slots; i++) {
        slot_replace(frame, i, NULL);
    }
}

/* Only the interpreter can pop a frame, so it is given one that does nothing. */
void
discard_frame(PyThreadState *thread, Frame *frame)
{
    clear_slots(frame);
    frame_replace_code(frame, (PyCodeObject *)blank_code);
    /* Skipping RESUME keeps signal handlers, and so exceptions, out of it. */
    frame_set_next(frame, UNITS_OF_RESUME);
    HookState outer = pause_hook(thread);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(_PyEval_EvalFrameDefault(thread, frame, 0));
    PyErr_Restore(type, value, traceback);
    set_hook_state(thread, outer);
}

/* Moves the slots out of `suspended`, so that the frame is their only owner again. */
static int
fill_frame(Frame *frame, PyObject *suspended, Py_ssize_t first)
{
    Py_ssize_t slots = PyList_GET_SIZE(suspended) - first;
    PyCodeObject *code = frame_code(frame);
    if (slots < code->co_nlocalsplus || slots > code->co_nlocalsplus + code->co_stacksize) {
        PyErr_SetString(PyExc_ValueError, "the slots don't fit the frame");
        return -1;
    }
    clear_slots(frame);
    for (int i = 0; i < slots; i++) {
        PyObject *value = PyList_GET_ITEM(suspended, first + i);
        slot_fill(frame, i, value == missing ? NULL : value);
    }
    frame_set_height(frame, (int)slots);
    return PyList_SetSlice(suspended, first, PY_SSIZE_T_MAX, NULL);
}

typedef struct {
    PyObject *pending;   /* the frames to resume, outermost first */
    PyObject *watchers;  /* one for each, or NULL */
    PyObject *frames;    /* receives the frames again if they leave */
    PyObject *error[3];  /* to be thrown into the innermost */
    int manner;
    int start;           /* the layout table that says where the innermost starts */
    Probe *plain_loop;   /* for a single frame, the loop whose turn runs as plain Python */
    Py_ssize_t level;
    Activation *activation;
} Resumption;

static Resumption *resumption;
static _PyFrameEvalFunction displaced_hook;

static PyObject *resume_level(PyThreadState *thread, Resumption *job, Py_ssize_t level);

/* Runs the inner frames on top of this one, as if it had called them at its instruction. */
static PyObject *
run_inner_frames(PyThreadState *thread, Resumption *job, Py_ssize_t level, Frame *frame)
{
    Frame *beneath = current_frame(thread);
    frame->previous = beneath;
    set_current_frame(thread, frame);
    hook_state.depth++;
    PyObject *result = resume_level(thread, job, level + 1);
    hook_state.depth--;
    set_current_frame(thread, beneath);
    return result;
}

static PyObject *
run_filled(PyThreadState *thread, Resumption *job, Activation *activation, int index)
{
    Frame *frame = activation->frame;
    Py_ssize_t level = job->level;
    int throwing = 0;
    if (level + 1 < PyList_GET_SIZE(job->pending)) {
        PyObject *result = run_inner_frames(thread, job, level, frame);
        if (result == left) {
            int depth = frame_height(frame) - frame_code(frame)->co_nlocalsplus;
            PyObject *suspended = copy_frame(frame, activation->code, index, depth);
            if (suspended == NULL || PyList_Insert(job->frames, 0, suspended) < 0) {
                Py_CLEAR(result);
            }
            Py_XDECREF(suspended);
            discard_frame(thread, frame);
            return end_watching(thread, activation, result);
        }
        throwing = result == NULL;
        if (!throwing) {
            slot_fill(frame, frame_height(frame), result);
            frame_set_height(frame, frame_height(frame) + 1);
            Py_DECREF(result);
            frame_set_next(frame, layout_get(activation->layout, LAYOUT_BEFORE_PROBE, index + 1));
        }
    }
    else if (job->error[0] != NULL) {
        PyErr_Restore(job->error[0], job->error[1], job->error[2]);
        job->error[0] = NULL;
        throwing = 1;
    }
    else {
        frame_set_next(frame, layout_get(activation->layout, job->start, index));
    }
    if (throwing) {
        frame_set_running_at(frame, layout_get(activation->layout, LAYOUT_THROW, index));
    }
    int mode = job->manner == RESUME_HOOKED ? MODE_ON : MODE_OFF;
    PyObject *result = evaluate(thread, activation, mode, throwing);
    if (result != left) {
        return result;
    }
    if (level > 0 && activation->left_at_loop) {
        /* The loop gets a driver of its own, so the outer frames stay put while it turns. */
        Py_SETREF(result, drive(thread, activation->suspended));
        return result;
    }
    if (PyList_Append(job->frames, activation->suspended) < 0) {
        Py_CLEAR(result);
    }
    Py_DECREF(activation->suspended);
    return result;
}

/* Stands in for the hook during one call, to receive the blank frame that the call makes. */
static PyObject *
receive_blank(PyThreadState *thread, Frame *frame, int throwing)
{
    Resumption *job = resumption;
    resumption = NULL;
    _PyInterpreterState_SetEvalFrameFunc(thread->interp, displaced_hook);
    (void)throwing;

    Activation *activation = job->activation;
    PyObject *suspended = PyList_GET_ITEM(job->pending, job->level);
    PyObject *probed = PyTuple_GET_ITEM(activation->layout, LAYOUT_CODE);
    PyObject *names = PyList_GET_ITEM(suspended, FRAME_NAMES);
    int index = (int)PyLong_AsLong(PyList_GET_ITEM(suspended, FRAME_INDEX));
    activation->frame = frame;
    frame_replace_code(frame, (PyCodeObject *)(probed == Py_None ? activation->code : probed));
    Py_XSETREF(frame->f_locals, names == Py_None ? NULL : Py_NewRef(names));
    frame_set_running_at(frame, layout_get(activation->layout, LAYOUT_OPCODE, index));
    if (fill_frame(frame, suspended, FRAME_SLOTS) < 0 || begin_watching(activation) < 0) {
        discard_frame(thread, frame);
        return end_watching(thread, activation, NULL);
    }
    return run_filled(thread, job, activation, index);
}

/* A function whose frame is at least as large as one for `code` with its probes. */
static PyObject *
make_blank_function(PyCodeObject *code, PyObject *globals)
{
    PyObject *size = PyLong_FromLong(code->co_nlocalsplus + code->co_stacksize + 1);
    PyObject *blank = size == NULL ? NULL : PyDict_GetItemWithError(blank_by_size, size);
    if (blank == NULL && !PyErr_Occurred()) {
        PyObject *replace = PyObject_GetAttrString(blank_code, "replace");
        PyObject *changes = Py_BuildValue("{sO}", "co_stacksize", size);
        PyObject *made = replace && changes ? PyObject_VectorcallDict(replace, NULL, 0, changes) : NULL;
        blank = made == NULL ? NULL : PyDict_SetDefault(blank_by_size, size, made);
        Py_XDECREF(made);
        Py_XDECREF(changes);
        Py_XDECREF(replace);
    }
    Py_XDECREF(size);
    return blank == NULL ? NULL : PyFunction_New(blank, globals);
}

static int
is_suspended_frame(PyObject *frame)
{
    return PyList_CheckExact(frame) && PyList_GET_SIZE(frame) >= FRAME_SLOTS &&
           PyCode_Check(PyList_GET_ITEM(frame, FRAME_CODE)) &&
           PyDict_Check(PyList_GET_ITEM(frame, FRAME_GLOBALS)) &&
           PyLong_CheckExact(PyList_GET_ITEM(frame, FRAME_INDEX));
}

static PyObject *
resume_level(PyThreadState *thread, Resumption *job, Py_ssize_t level)
{
    PyObject *suspended = PyList_GET_ITEM(job->pending, level);
    if (!is_suspended_frame(suspended)) {
        PyErr_SetString(PyExc_TypeError, "expected a suspended frame");
        return NULL;
    }
    PyObject *code = PyList_GET_ITEM(suspended, FRAME_CODE), *function = NULL, *result = NULL;
    Site *site = site_of(code);
    Activation activation = {.code = code, .plain_loop = job->plain_loop};
    activation.layout = site == NULL ? NULL : layout_of(site, code, job->manner == RESUME_BARE);
    if (activation.layout == NULL) {
        return NULL;
    }
    Py_ssize_t index = PyLong_AsSsize_t(PyList_GET_ITEM(suspended, FRAME_INDEX));
    if (layout_get(activation.layout, LAYOUT_OPCODE, index) < 0) {
        PyErr_SetString(PyExc_IndexError, "no such instruction");
    }
    else {
        PyObject *globals = PyList_GET_ITEM(suspended, FRAME_GLOBALS);
        function = make_blank_function((PyCodeObject *)code, globals);
    }
    if (function != NULL) {
        if (job->watchers != NULL) {
            activation.watcher = (Watcher *)PyTuple_GET_ITEM(job->watchers, level);
        }
        job->level = level;
        job->activation = &activation;
        /* No Python runs between here and receive_blank, so no other thread sees the swap. */
        resumption = job;
        displaced_hook = _PyInterpreterState_GetEvalFrameFunc(thread->interp);
        _PyInterpreterState_SetEvalFrameFunc(thread->interp, receive_blank);
        result = PyObject_CallNoArgs(function);
        if (resumption == job) {
            resumption = NULL;
            _PyInterpreterState_SetEvalFrameFunc(thread->interp, displaced_hook);
        }
        Py_DECREF(function);
    }
    Py_DECREF(activation.layout);
    return result;
}

/* This may run Python, and so fail. The frames must still be there if it does. */
static int
prepare_layouts(PyObject *frames, int is_bare)
{
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(frames); i++) {
        if (is_suspended_frame(PyList_GET_ITEM(frames, i))) {
            PyObject *code = PyList_GET_ITEM(PyList_GET_ITEM(frames, i), FRAME_CODE);
            Site *site = site_of(code);
            PyObject *layout = site == NULL ? NULL : layout_of(site, code, is_bare);
            if (layout == NULL) {
                return -1;
            }
            Py_DECREF(layout);
        }
    }
    return 0;
}

/* Empties `frames`, and fills it again if they leave. A pending exception is thrown into them. */
PyObject *
resume_frames(PyThreadState *thread, PyObject *frames, PyObject *watchers, int manner, int start,
              Probe *plain_loop)
{
    Resumption job = {.watchers = watchers, .frames = frames, .manner = manner, .start = start};
    job.plain_loop = plain_loop;
    PyErr_Fetch(&job.error[0], &job.error[1], &job.error[2]);
    if (prepare_layouts(frames, manner == RESUME_BARE) == 0) {
        job.pending = PyList_GetSlice(frames, 0, PY_SSIZE_T_MAX);
    }
    PyObject *result = NULL;
    if (job.pending != NULL && PyList_SetSlice(frames, 0, PY_SSIZE_T_MAX, NULL) == 0) {
        /* The driver's own frames are no part of the user's stack. */
        Frame *driver = current_frame(thread);
        int drivers_depth = recursion_depth(thread) - hook_state.caller_depth;
        set_current_frame(thread, hook_state.caller);
        *frames_remaining(thread) += drivers_depth;
        result = resume_level(thread, &job, 0);
        *frames_remaining(thread) -= drivers_depth;
        set_current_frame(thread, driver);
    }
    for (int i = 0; job.error[0] != NULL && i < 3; i++) {
        Py_XDECREF(job.error[2 - i]);
    }
    Py_XDECREF(job.pending);
    return result;
}

FASTCALL_FUNCTION(resume)
{
    if (!expect_arguments(count, 4)) {
        return NULL;
    }
    PyObject *frames = args[0], *watchers = args[1] == Py_None ? NULL : args[1];
    int valid = hook_state.context != NULL && PyList_CheckExact(frames) && PyList_GET_SIZE(frames);
    if (valid && watchers != NULL) {
        valid = PyTuple_Check(watchers) && PyTuple_GET_SIZE(watchers) == PyList_GET_SIZE(frames);
        for (Py_ssize_t i = 0; valid && i < PyTuple_GET_SIZE(watchers); i++) {
            valid = PyObject_TypeCheck(PyTuple_GET_ITEM(watchers, i), &WatcherType);
        }
    }
    if (!valid) {
        PyErr_SetString(PyExc_TypeError, "resume is for a driver's frames, and their watchers");
        return NULL;
    }
    int manner = args[2] == Py_True   ? RESUME_HOOKED
                 : args[2] == Py_None ? RESUME_BARE
                                      : RESUME_PROBED;
    int start = args[3] == Py_True ? LAYOUT_BEFORE_PROBE : LAYOUT_AFTER_PROBE;
    Probe *loop = Py_IS_TYPE(args[2], &ProbeType) ? (Probe *)args[2] : NULL;
    return resume_frames(PyThreadState_Get(), frames, watchers, manner, start, loop);
}

FASTCALL_FUNCTION(refill_generator)
{
    if (!expect_arguments(count, 3)) {
        return NULL;
    }
    PyGenObject *generator = (PyGenObject *)args[0];
    if (!PyGen_CheckExact(args[0]) || generator->gi_frame_state != FRAME_CREATED ||
        !PyList_CheckExact(args[2])) {
        PyErr_SetString(PyExc_TypeError, "expected a new generator, a code unit and a list");
        return NULL;
    }
    Frame *frame = generator_frame(generator);
    Py_ssize_t unit = PyLong_AsSsize_t(args[1]);
    if (unit >= Py_SIZE(frame_code(frame))) {
        PyErr_SetString(PyExc_IndexError, "no such instruction");
    }
    if (PyErr_Occurred() || fill_frame(frame, args[2], 0) < 0) {
        return NULL;
    }
    if (unit >= 0) {
        suspend_generator(generator, (int)unit);
    }
    Py_RETURN_NONE;
}

PyMethodDef frame_functions[] = {
    FASTCALL("resume", resume),
    FASTCALL("refill_generator", refill_generator),
    {0},
};
