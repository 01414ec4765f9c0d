/* Everything that differs between versions of CPython, behind named functions. */
#ifndef MAGPY_COMPAT_H
#define MAGPY_COMPAT_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>
#include <structmember.h>

#if PY_VERSION_HEX < 0x030B0000 || PY_VERSION_HEX >= 0x030D0000
#error "magpy_nb needs CPython 3.11 or 3.12"
#endif
#define PYTHON_312 (PY_VERSION_HEX >= 0x030C0000)

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wsign-compare"
#define Py_BUILD_CORE
#include <internal/pycore_code.h>
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#pragma GCC diagnostic pop

typedef _PyInterpreterFrame Frame;

/* 3.11 delivers instruction events to a trace function, 3.12 through sys.monitoring. */
#define EVENTS_USE_MONITORING PYTHON_312

static inline PyFunctionObject *
frame_function(Frame *frame)
{
#if PYTHON_312
    return (PyFunctionObject *)frame->f_funcobj;
#else
    return frame->f_func;
#endif
}

static inline PyCodeObject *
frame_code(Frame *frame)
{
    return frame->f_code;
}

/* The index of the code unit that is running. */
static inline int
frame_unit(Frame *frame)
{
    return _PyInterpreterFrame_LASTI(frame);
}

static inline void
frame_set_running_at(Frame *frame, int unit)
{
    frame->prev_instr = _PyCode_CODE(frame->f_code) + unit;
}

static inline void
frame_set_next(Frame *frame, int unit)
{
    frame_set_running_at(frame, unit - 1);
}

/* The frame must have room for the new code's locals and stack. */
static inline void
frame_replace_code(Frame *frame, PyCodeObject *code)
{
    Py_SETREF(frame->f_code, (PyCodeObject *)Py_NewRef(code));
    frame_set_next(frame, 0);
}

/* Makes room for a probe on the stack. CPython always keeps one slot spare above a new frame. */
static inline void
grow_newest_frame(PyThreadState *thread)
{
    thread->datastack_top++;
}

static inline int
frame_is_generator(Frame *frame)
{
    return frame->owner == FRAME_OWNED_BY_GENERATOR;
}

static inline Frame *
generator_frame(PyGenObject *generator)
{
    return (Frame *)generator->gi_iframe;
}

static inline Frame *
current_frame(PyThreadState *thread)
{
    return thread->cframe->current_frame;
}

static inline void
set_current_frame(PyThreadState *thread, Frame *frame)
{
    thread->cframe->current_frame = frame;
}

static inline int
recursion_remaining(PyThreadState *thread)
{
#if PYTHON_312
    return Py_MIN(thread->py_recursion_remaining, thread->c_recursion_remaining);
#else
    return thread->recursion_remaining;
#endif
}

static inline int
slot_is_cell(PyCodeObject *code, int slot)
{
    return _PyLocals_GetKind(code->co_localspluskinds, slot) & CO_FAST_CELL;
}

/* Borrowed. */
static inline PyObject *
class_dict(PyTypeObject *type)
{
#if PYTHON_312
    PyObject *dict = PyType_GetDict(type);
    Py_DECREF(dict);
    return dict;
#else
    return type->tp_dict;
#endif
}

static inline PyWeakReference *
first_weak_reference(PyObject *object)
{
    if (!PyType_SUPPORTS_WEAKREFS(Py_TYPE(object))) {
        return NULL;
    }
    return *(PyWeakReference **)PyObject_GET_WEAKREFS_LISTPTR(object);
}

/* The leading fields of _functools' private structures. */
typedef struct {
    PyObject_HEAD
    void *previous, *next;
    Py_hash_t hash;
    PyObject *key, *result;
} CacheLink;

typedef struct {
    CacheLink root;
    void *wrapper;
    int typed;
    PyObject *cache;
    Py_ssize_t hits;
    PyObject *function;
    Py_ssize_t maxsize; /* -1 if unbounded, and then the cache holds results, not links */
} CacheWrapper;

#if PYTHON_312
#define request_code_extra PyUnstable_Eval_RequestCodeExtraIndex
#define get_code_extra PyUnstable_Code_GetExtra
#define set_code_extra PyUnstable_Code_SetExtra
#else
#define request_code_extra _PyEval_RequestCodeExtraIndex
#define get_code_extra _PyCode_GetExtra
#define set_code_extra _PyCode_SetExtra
#endif

/* Turns `tracer` on or off for this thread, unless someone else's tracer is installed. */
static inline void
switch_tracer(PyThreadState *thread, Py_tracefunc tracer, int on)
{
#if EVENTS_USE_MONITORING
    (void)thread, (void)tracer, (void)on;
#else
    if (thread->c_tracefunc == NULL || thread->c_tracefunc == tracer) {
        thread->c_tracefunc = on ? tracer : NULL;
        int wanted = thread->tracing == 0 && (on || thread->c_profilefunc != NULL);
        thread->cframe->use_tracing = wanted ? 255 : 0;
    }
#endif
}

#endif
