/* Watchers: a Python object's view of one live frame, and the events that it is sent. */
#include "native.h"

static PyObject *step_name, *enter_name, *leave_name, *end_name;

/* Tells the monitor of the watcher in `args[1]`. If that raises, the watcher hears no more. */
static PyObject *
notify(PyThreadState *thread, PyObject *name, PyObject **args, size_t count)
{
    args[0] = monitor_of((Watcher *)args[1]);
    PyObject *result = args[0] == NULL ? NULL : call_paused(thread, name, args, count);
    if (result == NULL) {
        ((Watcher *)args[1])->attached = 0;
        hide_internal_frames();
    }
    return result;
}

static int
send_step(PyThreadState *thread, Frame *frame)
{
    Activation *activation = hook_state.activation;
    if (activation == NULL || activation->frame != frame) {
        return 0;
    }
    if (!is_watched(activation)) {
        hook_state.events = 0;
        switch_tracer(thread, trace_instruction, 0);
        return 0;
    }
    if (give_loops_iterators(frame, frame_height(frame)) < 0) {
        return -1;
    }
    int index = layout_get(activation->layout, LAYOUT_EVENTS, frame_unit(frame));
    PyObject *error = NULL;
    if (index < 0 || (step_natively(activation->watcher, index, &error) && error == NULL)) {
        return 0;
    }
    PyObject *args[] = {NULL, (PyObject *)activation->watcher, PyLong_FromLong(index), error};
    PyObject *result = args[2] == NULL ? NULL : notify(thread, step_name, args, error ? 4 : 3);
    Py_XDECREF(args[2]);
    Py_XDECREF(error);
    Py_XDECREF(result);
    return result == NULL ? -1 : 0;
}

int
trace_instruction(PyObject *Py_UNUSED(unused), PyFrameObject *frame, int what,
                  PyObject *Py_UNUSED(arg))
{
    if (what == PyTrace_OPCODE) {
        return send_step(PyThreadState_Get(), frame->f_frame);
    }
    if (what == PyTrace_CALL) {
        frame->f_trace_opcodes = 1;
    }
    return 0;
}

#if EVENTS_USE_MONITORING
static PyObject *monitoring, *instruction_event, *instrumented, *get_tool, *debugger_id;
static int tool = -1;

FASTCALL_FUNCTION(on_instruction)
{
    (void)args, (void)count;
    PyThreadState *thread = PyThreadState_Get();
    return send_step(thread, current_frame(thread)) < 0 ? NULL : Py_NewRef(Py_None);
}

static int
claim_tool(void)
{
    static PyMethodDef definition = FASTCALL("on_instruction", on_instruction);
    /* The other identifiers are reserved for debuggers, coverage, profilers and optimisers. */
    for (int candidate = 4; tool < 0 && candidate >= 3; candidate--) {
        PyErr_Clear();
        if (succeeded(PyObject_CallMethod(monitoring, "use_tool_id", "is", candidate, "magpy_nb"))) {
            tool = candidate;
        }
    }
    return tool >= 0 && succeeded(PyObject_CallMethod(monitoring, "register_callback", "iON", tool,
                                                      instruction_event,
                                                      PyCFunction_New(&definition, NULL)));
}

static int
enable_events(Frame *frame)
{
    PyObject *code = (PyObject *)frame_code(frame), *address = PyLong_FromVoidPtr(code);
    int ok = address != NULL &&
             (PyDict_GetItem(instrumented, address) != NULL ||
              ((tool >= 0 || claim_tool()) && PyDict_SetItem(instrumented, address, code) == 0 &&
               succeeded(PyObject_CallMethod(monitoring, "set_local_events", "iOO", tool, code,
                                             instruction_event))));
    Py_XDECREF(address);
    return ok ? 0 : -1;
}

static PyObject *
release_events(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *code;
    for (Py_ssize_t position = 0; PyDict_Next(instrumented, &position, NULL, &code);) {
        if (!succeeded(PyObject_CallMethod(monitoring, "set_local_events", "iOi", tool, code, 0))) {
            return NULL;
        }
    }
    PyDict_Clear(instrumented);
    Py_RETURN_NONE;
}

/* Such a debugger, as pdb is from 3.14 on, installs no trace function. */
int
debugger_is_monitoring(void)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *name = PyObject_CallOneArg(get_tool, debugger_id);
    PyErr_Restore(type, value, traceback);
    int is_taken = name != NULL && name != Py_None;
    Py_XDECREF(name);
    return is_taken;
}

static int
init_events(void)
{
    monitoring = Py_XNewRef(PySys_GetObject("monitoring"));
    PyObject *events = monitoring ? PyObject_GetAttrString(monitoring, "events") : NULL;
    instruction_event = events ? PyObject_GetAttrString(events, "INSTRUCTION") : NULL;
    Py_XDECREF(events);
    get_tool = instruction_event ? PyObject_GetAttrString(monitoring, "get_tool") : NULL;
    debugger_id = get_tool ? PyObject_GetAttrString(monitoring, "DEBUGGER_ID") : NULL;
    instrumented = debugger_id ? PyDict_New() : NULL;
    return instrumented != NULL ? 0 : -1;
}
#else
/* A resumed frame gets no call event, so it has to ask for instruction events here. */
static int
enable_events(Frame *frame)
{
    if (frame_is_generator(frame) || _PyFrame_IsIncomplete(frame)) {
        return 0;
    }
    PyThreadState *thread = PyThreadState_Get();
    Frame *beneath = current_frame(thread);
    set_current_frame(thread, frame);
    PyFrameObject *object = PyThreadState_GetFrame(thread);
    set_current_frame(thread, beneath);
    if (object == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    object->f_trace_opcodes = 1;
    Py_DECREF(object);
    return 0;
}

static PyObject *
release_events(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    Py_RETURN_NONE;
}

int
debugger_is_monitoring(void)
{
    return 0;
}

static int
init_events(void)
{
    return 0;
}
#endif

int
init_watchers(void)
{
    step_name = PyUnicode_InternFromString("step");
    enter_name = PyUnicode_InternFromString("enter");
    leave_name = PyUnicode_InternFromString("leave");
    end_name = PyUnicode_InternFromString("end");
    return step_name && enter_name && leave_name && end_name ? init_events() : -1;
}

int
begin_watching(Activation *activation)
{
    if (activation->watcher == NULL) {
        return 0;
    }
    activation->watcher->frame = activation->frame;
    activation->watcher->code = activation->code;
    return enable_events(activation->frame);
}

/* Reports the frame's result, or NULL for an exception, and passes it on. */
PyObject *
end_watching(PyThreadState *thread, Activation *activation, PyObject *result)
{
    Watcher *watcher = activation->watcher;
    if (watcher == NULL) {
        return result;
    }
    watcher->frame = NULL;
    if (watcher->attached) {
        PyObject *args[] = {NULL, (PyObject *)watcher, result ? result : missing};
        PyObject *outcome = notify(thread, leave_name, args, 3);
        if (outcome == NULL) {
            Py_CLEAR(result);
            Py_CLEAR(activation->suspended);
        }
        Py_XDECREF(outcome);
    }
    return result;
}

/* Passes the call's result on, or NULL for an exception. */
PyObject *
report_end(PyThreadState *thread, Watcher *watcher, PyObject *result)
{
    PyObject *args[] = {NULL, (PyObject *)watcher};
    if (!succeeded(notify(thread, end_name, args, 2))) {
        Py_CLEAR(result);
    }
    return result;
}

PyObject *
ask_to_watch(PyThreadState *thread, Watcher *parent, Frame *frame, int throwing)
{
    void *generator = frame_is_generator(frame) ? frame_generator(frame) : NULL;
    PyObject *args[] = {NULL, (PyObject *)parent, (PyObject *)frame_code(frame),
                        PyLong_FromVoidPtr(generator), throwing ? Py_True : Py_False};
    PyObject *watcher = args[3] == NULL ? NULL : notify(thread, enter_name, args, 5);
    Py_XDECREF(args[3]);
    if (watcher != NULL && watcher != Py_None && !PyObject_TypeCheck(watcher, &WatcherType)) {
        PyErr_SetString(PyExc_TypeError, "enter must return a Watcher or None");
        Py_CLEAR(watcher);
    }
    return watcher;
}

static int
is_live(Watcher *watcher)
{
    if (watcher->frame == NULL) {
        PyErr_SetString(PyExc_RuntimeError, "the frame is not running");
    }
    return watcher->frame != NULL;
}

PyObject *
read_stack_at(Watcher *watcher, Py_ssize_t position)
{
    if (!is_live(watcher)) {
        return NULL;
    }
    PyCodeObject *code = frame_code(watcher->frame);
    if (position < 0 || position >= code->co_stacksize) {
        PyErr_SetString(PyExc_IndexError, "stack position out of range");
        return NULL;
    }
    return slot_read(watcher->frame, code->co_nlocalsplus + (int)position, missing);
}

static PyObject *
read_stack(Watcher *watcher, PyObject *argument)
{
    Py_ssize_t position = PyLong_AsSsize_t(argument);
    return PyErr_Occurred() ? NULL : read_stack_at(watcher, position);
}

static PyObject *
read_frame(Watcher *watcher, PyObject *args)
{
    int index, depth;
    if (!PyArg_ParseTuple(args, "ii", &index, &depth) || !is_live(watcher)) {
        return NULL;
    }
    return copy_frame(watcher->frame, watcher->code, index, depth);
}

static PyMethodDef watcher_methods[] = {
    {"read_stack", (PyCFunction)read_stack, METH_O, NULL},
    {"read_frame", (PyCFunction)read_frame, METH_VARARGS, NULL},
    {0},
};

static PyMemberDef watcher_members[] = {
    {"attached", T_BOOL, offsetof(Watcher, attached), 0, NULL},
    {"hooks_callees", T_BOOL, offsetof(Watcher, hooks_callees), 0, NULL},
    {"awaits_end", T_BOOL, offsetof(Watcher, awaits_end), 0, NULL},
    {0},
};

PyTypeObject WatcherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "magpy_nb._C.Watcher",
    .tp_basicsize = sizeof(Watcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_methods = watcher_methods,
    .tp_members = watcher_members,
};

PyMethodDef watcher_functions[] = {
    {"release_events", release_events, METH_NOARGS, NULL},
    {0},
};
