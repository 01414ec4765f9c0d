/* Signals wait while code of ours runs, so that handlers only ever run in the user's frames.
 *
 * Python runs handlers on its main thread alone. For the length of a hold, it has none.
 */
#include "native.h"

#include <signal.h>

static _Thread_local int hold;
static _Thread_local int is_trace_open;
static _Thread_local unsigned long hidden_main_thread;
/* What a handler raised inside a backend, until it can be raised in the user's frames. */
static PyObject *postponed;
PyObject *abandoned;

static int
raise_postponed(void *Py_UNUSED(unused))
{
    if (postponed == NULL) {
        return 0;
    }
    PyErr_SetObject((PyObject *)Py_TYPE(postponed), postponed);
    Py_CLEAR(postponed);
    return -1;
}

/* Returns the hold to go back to. */
int
hold_signals(int wanted)
{
    int outer = hold;
    unsigned long *main_thread = main_thread_field();
    hold = wanted;
    if (wanted != HOLD_NONE || is_trace_open) {
        if (hidden_main_thread == 0 && *main_thread == PyThread_get_thread_ident()) {
            hidden_main_thread = *main_thread;
            *main_thread = 0;
        }
    }
    else if (hidden_main_thread != 0) {
        *main_thread = hidden_main_thread;
        hidden_main_thread = 0;
        if (postponed != NULL) {
            Py_AddPendingCall(raise_postponed, NULL);
        }
        if (signal_is_pending()) {
            request_signal_check(PyThreadState_Get());
        }
    }
    return outer;
}

/* Whether a handler is due to run on this thread. */
int
signal_waits(void)
{
    return (signal_is_pending() || postponed != NULL) &&
           (hidden_main_thread != 0 || *main_thread_field() == PyThread_get_thread_ident());
}

/* Only such a signal is worth giving work up for. Others may come a hundred times a second. */
int
interrupt_waits(void)
{
    if (!signal_waits()) {
        return 0;
    }
    unsigned long *main_thread = main_thread_field(), held = *main_thread;
    *main_thread = PyThread_get_thread_ident();
    int occurred = PyOS_InterruptOccurred();
    if (occurred) { /* Asking has cleared it. */
        PyErr_SetInterruptEx(SIGINT);
    }
    *main_thread = held;
    return occurred || postponed != NULL;
}

static PyObject *
has_interrupt(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(interrupt_waits());
}

static int
abandon_if(int is_due)
{
    if (is_due && hold == HOLD_UNTIL_POLLED) {
        PyErr_SetNone(abandoned);
        return -1;
    }
    return 0;
}

int
abandon_for_interrupt(void)
{
    return abandon_if(interrupt_waits());
}

FASTCALL_FUNCTION(poll_interrupt)
{
    (void)args, (void)count;
    return abandon_for_interrupt() < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *
poll_signals(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return abandon_if(signal_waits()) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *
set_trace_open(PyObject *Py_UNUSED(module), PyObject *is_open)
{
    is_trace_open = is_open == Py_True;
    Py_RETURN_NONE;
}

static PyObject *
postpone(PyObject *Py_UNUSED(module), PyObject *exception)
{
    int can = hold == HOLD_UNTIL_POLLED && hidden_main_thread && PyExceptionInstance_Check(exception);
    if (can) {
        Py_XSETREF(postponed, Py_NewRef(exception));
    }
    return PyBool_FromLong(can);
}

static PyObject *
call_holding(int wanted, PyObject *function, PyObject *const *args, Py_ssize_t count)
{
    int was_open = is_trace_open;
    is_trace_open = 0;
    int outer = hold_signals(wanted);
    PyObject *result = PyObject_Vectorcall(function, args, count, NULL);
    is_trace_open = was_open;
    hold_signals(outer);
    return result;
}

static PyObject *
call_undisturbed(PyObject *function, PyObject *const *args, Py_ssize_t count)
{
    return call_holding(hold == HOLD_NONE ? HOLD_THROUGHOUT : hold, function, args, count);
}

static PyObject *
call_interruptible(PyObject *function, PyObject *const *args, Py_ssize_t count)
{
    return call_holding(HOLD_NONE, function, args, count);
}

/* The result binds as a method, and has no Python frame in which a handler could run. */
static PyObject *
wrap(PyMethodDef *definition, PyObject *function)
{
    PyObject *native = PyCFunction_New(definition, function);
    PyObject *method = native == NULL ? NULL : PyInstanceMethod_New(native);
    Py_XDECREF(native);
    return method;
}

static PyObject *
undisturbed(PyObject *Py_UNUSED(module), PyObject *function)
{
    static PyMethodDef definition = FASTCALL("undisturbed", call_undisturbed);
    return wrap(&definition, function);
}

static PyObject *
interruptible(PyObject *Py_UNUSED(module), PyObject *function)
{
    static PyMethodDef definition = FASTCALL("interruptible", call_interruptible);
    return wrap(&definition, function);
}

int
init_signals(PyObject *module)
{
    abandoned = PyErr_NewException("magpy_nb._C.Abandoned", PyExc_BaseException, NULL);
    return PyModule_AddObjectRef(module, "Abandoned", abandoned);
}

PyMethodDef signal_functions[] = {
    {"has_interrupt", has_interrupt, METH_NOARGS, NULL},
    FASTCALL("poll_interrupt", poll_interrupt),
    {"poll_signals", poll_signals, METH_NOARGS, NULL},
    {"set_trace_open", set_trace_open, METH_O, NULL},
    {"postpone", postpone, METH_O, NULL},
    {"undisturbed", undisturbed, METH_O, NULL},
    {"interruptible", interruptible, METH_O, NULL},
    {0},
};
