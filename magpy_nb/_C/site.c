/* Sites, which hang on code objects, and the probes through which a frame leaves. */
#include "native.h"

#include <time.h>

static Py_ssize_t site_slot = -1;
static double in_debt_until, scouting_until;
static PyObject *describe, *call_name, *layout_name, *bare_name;

static void
release_site(void *site)
{
    Py_XDECREF((PyObject *)site);
}

int
init_sites(void)
{
    site_slot = request_code_extra(release_site);
    if (site_slot < 0) {
        PyErr_SetString(PyExc_ImportError, "no slot is left on code objects");
    }
    call_name = PyUnicode_InternFromString("__call__");
    layout_name = PyUnicode_InternFromString("make_layout");
    bare_name = PyUnicode_InternFromString("make_bare_layout");
    return PyErr_Occurred() ? -1 : 0;
}

/* Returns a reference that the code object owns. */
Site *
site_of(PyObject *code)
{
    void *site = NULL;
    if (get_code_extra(code, site_slot, &site) < 0 || site != NULL) {
        return site;
    }
    if (describe == NULL) {
        PyErr_SetString(PyExc_RuntimeError, "set_describer has not been called");
        return NULL;
    }
    PyObject *args[] = {describe, code};
    PyObject *made = call_paused(PyThreadState_Get(), call_name, args, 2);
    if (made == NULL) {
        return NULL;
    }
    if (!PyObject_TypeCheck(made, &SiteType)) {
        PyErr_SetString(PyExc_TypeError, "the describer must return a Site");
    }
    /* Another thread may have got there first, and be using its site. */
    else if (get_code_extra(code, site_slot, &site) == 0 && site == NULL &&
             set_code_extra(code, site_slot, made) == 0) {
        return (Site *)made;
    }
    Py_DECREF(made);
    return site;
}

PyObject *
layout_of(Site *site, PyObject *code, int is_bare)
{
    PyObject **kept = is_bare ? &site->bare : &site->layout;
    if (*kept != NULL && *kept != Py_None) {
        return Py_NewRef(*kept);
    }
    PyObject *args[] = {(PyObject *)site, code};
    PyObject *layout = call_paused(PyThreadState_Get(), is_bare ? bare_name : layout_name, args, 2);
    if (layout != NULL) {
        Py_XSETREF(*kept, Py_NewRef(layout));
    }
    return layout;
}

/* Gives -1 for a position outside the table. */
int
layout_get(PyObject *layout, int table, Py_ssize_t position)
{
    PyObject *bytes = PyTuple_GET_ITEM(layout, table);
    int entry = -1;
    if (position >= 0 && (size_t)position < PyBytes_GET_SIZE(bytes) / sizeof(int)) {
        memcpy(&entry, PyBytes_AS_STRING(bytes) + position * sizeof(int), sizeof(int));
    }
    return entry;
}

static void
site_dealloc(Site *site)
{
    Py_CLEAR(site->routine);
    Py_CLEAR(site->entry);
    Py_CLEAR(site->layout);
    Py_CLEAR(site->bare);
    Py_CLEAR(site->armed);
    Py_TYPE(site)->tp_free(site);
}

static PyMemberDef site_members[] = {
    {"treatment", T_INT, offsetof(Site, treatment), 0, NULL},
    {"may_loop", T_BOOL, offsetof(Site, may_loop), 0, NULL},
    {"routine", T_OBJECT, offsetof(Site, routine), 0, NULL},
    {"entry", T_OBJECT, offsetof(Site, entry), 0, NULL},
    {"layout", T_OBJECT, offsetof(Site, layout), 0, NULL},
    {"armed", T_OBJECT, offsetof(Site, armed), 0, NULL},
    {0},
};

PyTypeObject SiteType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "magpy_nb._C.Site",
    .tp_basicsize = sizeof(Site),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)site_dealloc,
    .tp_members = site_members,
};

static double
now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* A deadline that has passed becomes 0, which needs no look at the clock. */
static int
is_before(double *deadline)
{
    if (*deadline != 0 && now() >= *deadline) {
        *deadline = 0;
    }
    return *deadline != 0;
}

static PyObject *
set_deadline(double *deadline, PyObject *duration)
{
    double seconds = PyFloat_AsDouble(duration);
    if (seconds == -1 && PyErr_Occurred()) {
        return NULL;
    }
    *deadline = seconds > 0 ? now() + seconds : 0;
    Py_RETURN_NONE;
}

int
probe_sleeps(Probe *probe, int option_bits)
{
    return (option_bits & ACCOUNTED) && is_before(&probe->wakes_at);
}

static PyObject *
probe_sleep(Probe *probe, PyObject *duration)
{
    return set_deadline(&probe->wakes_at, duration);
}

/* A layout takes far longer than most calls do. In debt, and in a loop's first turn, only a
   loop is worth a new one. */
int
is_too_dear(Site *site, int option_bits)
{
    int is_new = site->layout == NULL && !site->may_loop;
    return is_new && (option_bits & ACCOUNTED) &&
           (is_before(&in_debt_until) || is_before(&scouting_until));
}

static PyObject *
set_debt(PyObject *Py_UNUSED(module), PyObject *duration)
{
    return set_deadline(&in_debt_until, duration);
}

static PyObject *
set_scouting(PyObject *Py_UNUSED(module), PyObject *duration)
{
    return set_deadline(&scouting_until, duration);
}

/* NULL ends the plain turns, and the hook comes back. */
static void
set_plain_loop(PyThreadState *thread, Activation *activation, Probe *loop)
{
    HookState state = hook_state;
    state.mode = loop == NULL ? MODE_ON : MODE_OFF;
    activation->plain_loop = loop;
    set_hook_state(thread, state);
}

/* True makes the frame jump to code that pops its emptied stack and returns. */
static int
probe_fires(Probe *probe)
{
    Activation *activation = hook_state.activation;
    PyThreadState *thread = PyThreadState_Get();
    Frame *frame = current_frame(thread);
    if (activation == NULL || frame != activation->frame || is_watched(activation)) {
        return 0;
    }
    Probe *loop = activation->plain_loop;
    if (loop != NULL && loop != probe) {
        if (loop->header <= probe->index && probe->index <= loop->last) {
            return 0;
        }
        set_plain_loop(thread, activation, NULL);
    }
    if (loop == probe && probe->skips > 0) {
        probe->skips--;
        return 0;
    }
    if (!probe_is_due(probe, hook_state.option_bits)) {
        return 0;
    }
    if (probe_sleeps(probe, hook_state.option_bits)) {
        if (activation->plain_loop == NULL) {
            set_plain_loop(thread, activation, probe);
        }
        return 0;
    }
    /* Whoever holds the frame object, a debugger or a traceback, must go on seeing its locals. */
    if (frame->frame_obj && Py_REFCNT(frame->frame_obj) > 1) {
        return 0;
    }
    /* The turns that are replayed never pass the jump at which Python would do this. */
    if (probe->is_loop && signal_waits() && PyErr_CheckSignals() < 0) {
        return -1;
    }
    activation->suspended = copy_frame(frame, activation->code, probe->index, probe->depth);
    if (activation->suspended == NULL) {
        return -1;
    }
    activation->left_at_loop = probe->is_loop;
    empty_frame(frame, probe->depth);
    return 1;
}

static PyNumberMethods probe_as_number = {.nb_bool = (inquiry)probe_fires};

static PyMemberDef probe_members[] = {
    {"index", T_INT, offsetof(Probe, index), 0, NULL},
    {"depth", T_INT, offsetof(Probe, depth), 0, NULL},
    {"is_loop", T_BOOL, offsetof(Probe, is_loop), 0, NULL},
    {"header", T_INT, offsetof(Probe, header), 0, NULL},
    {"last", T_INT, offsetof(Probe, last), 0, NULL},
    {"active", T_INT, offsetof(Probe, active), 0, NULL},
    {"skips", T_INT, offsetof(Probe, skips), 0, NULL},
    {0},
};

static PyMethodDef probe_methods[] = {
    {"sleep", (PyCFunction)probe_sleep, METH_O, NULL},
    {0},
};

PyTypeObject ProbeType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "magpy_nb._C.Probe",
    .tp_basicsize = sizeof(Probe),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_as_number = &probe_as_number,
    .tp_members = probe_members,
    .tp_methods = probe_methods,
};

static PyObject *
set_describer(PyObject *Py_UNUSED(module), PyObject *function)
{
    Py_XSETREF(describe, Py_NewRef(function));
    Py_RETURN_NONE;
}

static PyObject *
get_site(PyObject *Py_UNUSED(module), PyObject *code)
{
    if (!PyCode_Check(code)) {
        PyErr_SetString(PyExc_TypeError, "expected a code object");
        return NULL;
    }
    return Py_XNewRef(site_of(code));
}

PyMethodDef site_functions[] = {
    {"set_describer", set_describer, METH_O, NULL},
    {"set_debt", set_debt, METH_O, NULL},
    {"set_scouting", set_scouting, METH_O, NULL},
    {"site_of", get_site, METH_O, NULL},
    {0},
};
