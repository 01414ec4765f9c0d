/* The PEP 523 hook: decides how each new frame runs, and hands regions to the driver. */
#include "native.h"

/* Hooked calls use the C stack, which plain calls don't. Deeper than this, the hook is off. */
#define MAX_DEPTH 200
#define MAX_PASSING_DEPTH 250
#define DRIVER_DEPTH 2
/* The driver and the monitor need this much of the recursion limit for themselves. */
#define RECURSION_RESERVE 150

_Thread_local HookState hook_state;
static int hooked_threads;
static int ignores_monitors;
/* Threads that are too deep to bear the hook, and how often there has been one. */
static int deep_threads;
static long suspensions;

static PyObject *hook(PyThreadState *thread, Frame *frame, int throwing);

/* The hook is installed only while some thread wants it, and never over one that another tool
   has installed since. */
static void
install_hook(PyThreadState *thread)
{
    _PyFrameEvalFunction installed = _PyInterpreterState_GetEvalFrameFunc(thread->interp);
    if (installed == hook || installed == _PyEval_EvalFrameDefault) {
        int is_wanted = hooked_threads > 0 && deep_threads == 0;
        _PyInterpreterState_SetEvalFrameFunc(thread->interp,
                                             is_wanted ? hook : _PyEval_EvalFrameDefault);
    }
}

/* For a frame that isn't ours. It is on the C stack even so, while any thread wants the hook. */
static PyObject *
pass_through(PyThreadState *thread, Frame *frame, int throwing)
{
    static _Thread_local int depth;
    int is_deep = ++depth > MAX_PASSING_DEPTH;
    if (is_deep) {
        deep_threads++, suspensions++;
        install_hook(thread);
    }
    PyObject *result = _PyEval_EvalFrameDefault(thread, frame, throwing);
    depth--;
    if (is_deep) {
        deep_threads--;
        install_hook(thread);
    }
    return result;
}

void
set_hook_state(PyThreadState *thread, HookState state)
{
    int change = (state.mode != MODE_OFF) - (hook_state.mode != MODE_OFF);
    hook_state = state;
    switch_tracer(thread, trace_instruction, state.events);
    if (change != 0) {
        hooked_threads += change;
        install_hook(thread);
    }
}

/* Another tool's hook makes way while a cell or a compiled function runs. TorchDynamo's stays
   installed for good once a backend has raised. */
static void
count_entries(PyThreadState *thread, int change)
{
    static int entries;
    static _PyFrameEvalFunction displaced;
    _PyFrameEvalFunction installed = _PyInterpreterState_GetEvalFrameFunc(thread->interp);
    if (entries == 0 && change > 0 && installed != _PyEval_EvalFrameDefault && installed != hook) {
        displaced = installed;
        _PyInterpreterState_SetEvalFrameFunc(thread->interp, _PyEval_EvalFrameDefault);
    }
    entries += change;
    if (entries == 0 && displaced != NULL) {
        if (installed == _PyEval_EvalFrameDefault) {
            _PyInterpreterState_SetEvalFrameFunc(thread->interp, displaced);
        }
        displaced = NULL;
    }
}

HookState
pause_hook(PyThreadState *thread)
{
    HookState outer = hook_state, paused = outer;
    paused.mode = MODE_OFF;
    paused.events = 0;
    paused.activation = NULL;
    set_hook_state(thread, paused);
    return outer;
}

/* Calls a method of ours, unhooked and untraced. A pending exception survives, unless it raises. */
PyObject *
call_paused(PyThreadState *thread, PyObject *name, PyObject *const *args, size_t count)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    HookState outer = pause_hook(thread);
    int hold = hold_signals(HOLD_UNTIL_POLLED);
    PyObject *result = PyObject_VectorcallMethod(name, args, count, NULL);
    hold_signals(hold);
    set_hook_state(thread, outer);
    if (result != NULL) {
        PyErr_Restore(type, value, traceback);
    }
    else {
        Py_XDECREF(type);
        Py_XDECREF(value);
        Py_XDECREF(traceback);
    }
    return result;
}

static int
is_debugged(PyThreadState *thread)
{
    return thread->c_profilefunc != NULL || (!ignores_monitors && debugger_is_monitoring()) ||
           (thread->c_tracefunc != NULL && thread->c_tracefunc != trace_instruction);
}

/* Drops our own frames from the head of the current exception's traceback. */
void
hide_internal_frames(void)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    while (traceback != NULL && traceback != Py_None) {
        PyTracebackObject *head = (PyTracebackObject *)traceback;
        Site *site = site_of((PyObject *)frame_code(head->tb_frame->f_frame));
        if (site == NULL || site->treatment != TREAT_INTERNAL) {
            break;
        }
        /* Given NULL in place of None, 3.14 would let the exception keep its old traceback. */
        Py_SETREF(traceback, Py_NewRef(head->tb_next ? (PyObject *)head->tb_next : Py_None));
    }
    PyErr_Restore(type, value, traceback);
}

/* Runs a prepared frame. Returns `left` if it left through a probe. */
PyObject *
evaluate(PyThreadState *thread, Activation *activation, int mode, int throwing)
{
    HookState outer = hook_state, inner = outer;
    inner.mode = mode;
    inner.depth++;
    inner.next_is_region = 0;
    inner.events = is_watched(activation);
    inner.activation = activation;
    set_hook_state(thread, inner);
    int hold = hold_signals(HOLD_NONE);
    PyObject *result = _PyEval_EvalFrameDefault(thread, activation->frame, throwing);
    activation->generator_outcome = generator_outcome(thread);
    hold_signals(hold);
    set_hook_state(thread, outer);
    if (activation->suspended != NULL && result != NULL) {
        Py_SETREF(result, Py_NewRef(left));
    }
    else {
        Py_CLEAR(activation->suspended);
    }
    return end_watching(thread, activation, result);
}

/* Has the driver run a suspended frame, which this steals, to its end. */
PyObject *
drive(PyThreadState *thread, PyObject *suspended)
{
    PyObject *frames = PyList_New(1);
    if (frames == NULL) {
        Py_DECREF(suspended);
        return NULL;
    }
    PyList_SET_ITEM(frames, 0, suspended);
    HookState outer = pause_hook(thread);
    hook_state.depth += DRIVER_DEPTH;
    hook_state.caller = current_frame(thread);
    hook_state.caller_depth = recursion_depth(thread);
    PyObject *args[] = {frames, PyTuple_GET_ITEM(outer.context, CONTEXT_OPTIONS)};
    PyObject *driver = PyTuple_GET_ITEM(outer.context, CONTEXT_DRIVER);
    int hold = hold_signals(HOLD_UNTIL_POLLED);
    PyObject *result = PyObject_Vectorcall(driver, args, 2, NULL);
    if (result == NULL) {
        hide_internal_frames();
        /* An exception that leaves the driver belongs to the code that it was running. */
        if (PyList_GET_SIZE(frames) > 0) {
            hook_state.option_bits = 0;
            result = resume_frames(thread, frames, NULL, RESUME_PROBED, LAYOUT_AFTER_PROBE, NULL);
        }
    }
    hold_signals(hold);
    set_hook_state(thread, outer);
    Py_DECREF(frames);
    return result;
}

static PyObject *
run_sealed(PyThreadState *thread, Frame *frame, int throwing)
{
    HookState outer = pause_hook(thread);
    PyObject *result = _PyEval_EvalFrameDefault(thread, frame, throwing);
    set_hook_state(thread, outer);
    return result;
}

/* A frame that the hook was given has to be evaluated, even when we failed before it began. */
static PyObject *
fail_frame(PyThreadState *thread, Frame *frame)
{
    return run_sealed(thread, frame, 1);
}

static PyObject *
run_region(PyThreadState *thread, Frame *frame, Probe *entry)
{
    if (run_prologue(frame) < 0) {
        return fail_frame(thread, frame);
    }
    PyObject *suspended = copy_frame(frame, (PyObject *)frame_code(frame), entry->index, 0);
    if (suspended == NULL) {
        return fail_frame(thread, frame);
    }
    discard_frame(thread, frame);
    return drive(thread, suspended);
}

/* Runs a new frame in the interpreter, with probes in its code. Steals `watcher`. */
static PyObject *
run_probed(PyThreadState *thread, Frame *frame, Site *site, Watcher *watcher, int throwing)
{
    PyObject *code = Py_NewRef(frame_code(frame)), *result;
    Activation activation = {.frame = frame, .code = code, .watcher = watcher};
    if (watcher != NULL || site->treatment == TREAT_REGION) {
        activation.layout = layout_of(site, code, 0);
        if (activation.layout == NULL) {
            result = end_watching(thread, &activation, fail_frame(thread, frame));
            goto done;
        }
        PyObject *probed = PyTuple_GET_ITEM(activation.layout, LAYOUT_CODE);
        if (probed != Py_None) {
            grow_newest_frame(thread);
            frame_replace_code(frame, (PyCodeObject *)probed);
        }
    }
    if (begin_watching(&activation) < 0) {
        throwing = 1;
    }
    result = evaluate(thread, &activation, MODE_ON, throwing);
    if (result == left) {
        Py_SETREF(result, drive(thread, activation.suspended));
    }
    if (watcher != NULL && watcher->awaits_end) {
        result = report_end(thread, watcher, result);
    }
done:
    Py_XDECREF(activation.layout);
    Py_XDECREF(watcher);
    Py_DECREF(code);
    set_generator_outcome(thread, activation.generator_outcome);
    return result;
}

static PyObject *
run_hooked(PyThreadState *thread, Frame *frame, Site *site, int throwing)
{
    if (site->treatment == TREAT_INTERNAL) {
        PyObject *result = run_sealed(thread, frame, throwing);
        if (result == NULL) {
            hide_internal_frames();
        }
        return result;
    }
    /* An audit hook, which a library may add and `id` then runs, is no part of the user's code. */
    if (thread->tracing && !is_debugged(thread)) {
        return run_sealed(thread, frame, throwing);
    }
    if (is_watched(hook_state.activation)) {
        /* The `__iter__` that it calls then counts as a call of the watched frame's. */
        if (only_gets_iterator(frame)) {
            return pass_through(thread, frame, throwing);
        }
        Watcher *parent = hook_state.activation->watcher;
        PyObject *watcher = ask_to_watch(thread, parent, frame, throwing);
        if (watcher == NULL) {
            return fail_frame(thread, frame);
        }
        if (watcher != Py_None) {
            return run_probed(thread, frame, site, (Watcher *)watcher, throwing);
        }
        Py_DECREF(watcher);
        if (!parent->hooks_callees) {
            return run_sealed(thread, frame, throwing);
        }
    }
    if (site->treatment == TREAT_SEALED || hook_state.depth > MAX_DEPTH || is_debugged(thread) ||
        recursion_remaining(thread) < RECURSION_RESERVE) {
        return run_sealed(thread, frame, throwing);
    }
    int may_be_region = site->treatment == TREAT_REGION || hook_state.next_is_region;
    if (may_be_region && !hook_state.next_is_region && is_too_dear(site, hook_state.option_bits)) {
        Activation activation = {.frame = frame, .code = (PyObject *)frame_code(frame)};
        return evaluate(thread, &activation, MODE_ON, throwing);
    }
    Probe *entry = (Probe *)site->entry;
    if (may_be_region && entry != NULL && Py_IS_TYPE(entry, &ProbeType) && !throwing &&
        probe_is_due(entry, hook_state.option_bits)) {
        return probe_sleeps(entry, hook_state.option_bits) ? run_sealed(thread, frame, 0)
                                                       : run_region(thread, frame, entry);
    }
    return run_probed(thread, frame, site, NULL, throwing);
}

static int
enter_context(PyThreadState *thread, PyObject *context)
{
    if (!PyTuple_CheckExact(context) || PyTuple_GET_SIZE(context) != 3) {
        PyErr_SetString(PyExc_TypeError, "expected (driver, options, option_bits)");
        return -1;
    }
    HookState inner = hook_state;
    inner.option_bits = (int)PyLong_AsLong(PyTuple_GET_ITEM(context, CONTEXT_OPTION_BITS));
    if (inner.option_bits == -1 && PyErr_Occurred()) {
        return -1;
    }
    inner.mode = MODE_ON;
    inner.context = context;
    inner.next_is_region = 1;
    set_hook_state(thread, inner);
    return 0;
}

static PyObject *
hook(PyThreadState *thread, Frame *frame, int throwing)
{
    if (hook_state.mode == MODE_OFF) {
        return pass_through(thread, frame, throwing);
    }
    Site *site = site_of((PyObject *)frame_code(frame));
    if (site == NULL) {
        return fail_frame(thread, frame);
    }
    if (site->armed != NULL && site->armed != Py_None) {
        HookState outer = hook_state;
        PyObject *context = Py_NewRef(site->armed);
        PyObject *result = enter_context(thread, context) < 0
                               ? fail_frame(thread, frame)
                               : run_hooked(thread, frame, site, throwing);
        set_hook_state(thread, outer);
        Py_DECREF(context);
        return result;
    }
    if (hook_state.mode == MODE_ARMED) {
        return pass_through(thread, frame, throwing);
    }
    return run_hooked(thread, frame, site, throwing);
}

FASTCALL_FUNCTION(call_hooked)
{
    if (!expect_arguments(count, 4)) {
        return NULL;
    }
    if (!PyTuple_Check(args[2]) || !PyDict_Check(args[3])) {
        PyErr_SetString(PyExc_TypeError, "expected a tuple and a dict of arguments");
        return NULL;
    }
    PyThreadState *thread = PyThreadState_Get();
    HookState outer = hook_state;
    count_entries(thread, 1);
    int failed = enter_context(thread, args[0]) < 0;
    PyObject *result = failed ? NULL : PyObject_Call(args[1], args[2], args[3]);
    set_hook_state(thread, outer);
    count_entries(thread, -1);
    return result;
}

/* Arming is undone by a later call, not on return, so it changes only the mode. */
static PyObject *
set_armed(PyObject *Py_UNUSED(module), PyObject *armed)
{
    HookState state = hook_state;
    int was_armed = state.mode == MODE_ARMED;
    if (state.mode != MODE_ON) {
        PyThreadState *thread = PyThreadState_Get();
        state.mode = armed == Py_True ? MODE_ARMED : MODE_OFF;
        count_entries(thread, state.mode == MODE_ARMED);
        set_hook_state(thread, state);
        count_entries(thread, -was_armed);
    }
    return PyBool_FromLong(was_armed);
}

static PyObject *
is_installed(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) == hook);
}

static PyObject *
is_outermost(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(hook_state.depth <= DRIVER_DEPTH);
}

static PyObject *
has_tracer(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(is_debugged(PyThreadState_Get()));
}

static PyObject *
ignore_monitors(PyObject *Py_UNUSED(module), PyObject *wanted)
{
    int previous = ignores_monitors;
    ignores_monitors = wanted == Py_True;
    return PyBool_FromLong(previous);
}

static PyObject *
count_suspensions(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    /* The count changes at each call while the hook is out, so that no caller misses that. */
    return PyLong_FromLong(deep_threads > 0 ? suspensions++ : suspensions);
}

static PyObject *
thread_switches(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLong(gil_switches(PyThreadState_Get()));
}

PyMethodDef hook_functions[] = {
    {"ignore_monitors", ignore_monitors, METH_O, NULL},
    {"suspensions", count_suspensions, METH_NOARGS, NULL},
    {"thread_switches", thread_switches, METH_NOARGS, NULL},
    FASTCALL("call_hooked", call_hooked),
    {"set_armed", set_armed, METH_O, NULL},
    {"is_installed", is_installed, METH_NOARGS, NULL},
    {"is_outermost", is_outermost, METH_NOARGS, NULL},
    {"is_debugged", has_tracer, METH_NOARGS, NULL},
    {0},
};
