/* Everything that differs between versions of CPython, behind named functions. */
#ifndef MAGPY_COMPAT_H
#define MAGPY_COMPAT_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>
#include <structmember.h>

#if PY_VERSION_HEX < 0x030B0000 || PY_VERSION_HEX >= 0x03100000
#error "magpy_nb needs CPython 3.11 to 3.15"
#endif
#ifdef Py_GIL_DISABLED
#error "magpy_nb needs a build of CPython with the GIL, and this one is free-threaded"
#endif
/* Each stands for that version or a later one. */
#define PYTHON_312 (PY_VERSION_HEX >= 0x030C0000)
#define PYTHON_313 (PY_VERSION_HEX >= 0x030D0000)
#define PYTHON_314 (PY_VERSION_HEX >= 0x030E0000)
#define PYTHON_315 (PY_VERSION_HEX >= 0x030F0000)

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wsign-compare"
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#define Py_BUILD_CORE
#include <internal/pycore_code.h>
#include <internal/pycore_frame.h>
#undef _PyGC_FINALIZED /* Python.h has made its own, for code outside the core. */
#include <internal/pycore_ceval.h>
#include <internal/pycore_dict.h>
#include <internal/pycore_runtime.h>
#if PYTHON_314
#include <internal/pycore_interpframe.h>
#endif
#if PYTHON_315
#include <internal/pycore_lazyimportobject.h>
#include <internal/pycore_list.h>
#endif
#undef Py_BUILD_CORE
#pragma GCC diagnostic pop

typedef _PyInterpreterFrame Frame;

/* 3.11 delivers instruction events to a trace function, later versions through sys.monitoring. */
#define EVENTS_USE_MONITORING PYTHON_312

#define UNITS_OF_RESUME (PYTHON_315 ? 2 : 1)

static inline PyFunctionObject *
frame_function(Frame *frame)
{
#if PYTHON_314
    return _PyFrame_GetFunction(frame);
#elif PYTHON_312
    return (PyFunctionObject *)frame->f_funcobj;
#else
    return frame->f_func;
#endif
}

static inline PyCodeObject *
frame_code(Frame *frame)
{
#if PYTHON_313
    return _PyFrame_GetCode(frame);
#else
    return frame->f_code;
#endif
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
#if PYTHON_313
    frame->instr_ptr = _PyCode_CODE(frame_code(frame)) + unit;
#else
    frame->prev_instr = _PyCode_CODE(frame_code(frame)) + unit;
#endif
}

static inline void
frame_set_next(Frame *frame, int unit)
{
    frame_set_running_at(frame, PYTHON_313 ? unit : unit - 1);
}

/* The frame must have room for the new code's locals and stack. */
static inline void
frame_replace_code(Frame *frame, PyCodeObject *code)
{
#if PYTHON_314
    PyStackRef_XSETREF(frame->f_executable, PyStackRef_FromPyObjectNew(code));
#elif PYTHON_313
    Py_SETREF(frame->f_executable, Py_NewRef(code));
#else
    Py_SETREF(frame->f_code, (PyCodeObject *)Py_NewRef(code));
#endif
    frame_set_next(frame, 0);
}

/* How many slots, locals and then stack, are in use. Only for a frame that isn't running. */
static inline int
frame_height(Frame *frame)
{
#if PYTHON_314
    return (int)(frame->stackpointer - frame->localsplus);
#else
    return frame->stacktop;
#endif
}

static inline void
frame_set_height(Frame *frame, int slots)
{
#if PYTHON_314
    frame->stackpointer = frame->localsplus + slots;
#else
    frame->stacktop = slots;
#endif
}

/* From 3.14 on, an exception handler keeps a bare integer on the stack. Outside a frame, it is one of
   these, which tells it from an int of the user's. */
extern PyObject *bare_integer_type;

/* A new reference, to `empty` if the slot is. NULL on an error. */
static inline PyObject *
slot_read(Frame *frame, int slot, PyObject *empty)
{
#if PYTHON_314
    _PyStackRef held = frame->localsplus[slot];
    if (PyStackRef_IsTaggedInt(held)) {
        return PyObject_CallFunction(bare_integer_type, "n", (Py_ssize_t)PyStackRef_UntagInt(held));
    }
    PyObject *value = PyStackRef_AsPyObjectBorrow(held);
#else
    PyObject *value = frame->localsplus[slot];
#endif
    return Py_NewRef(value ? value : empty);
}

/* For a slot that isn't in use. `value` is borrowed, and may be NULL. */
static inline void
slot_fill(Frame *frame, int slot, PyObject *value)
{
#if PYTHON_314
    frame->localsplus[slot] = value == NULL ? PyStackRef_NULL
                              : Py_IS_TYPE(value, (PyTypeObject *)bare_integer_type)
                                  ? PyStackRef_TagInt(PyLong_AsSsize_t(value))
                                  : PyStackRef_FromPyObjectNew(value);
#else
    frame->localsplus[slot] = Py_XNewRef(value);
#endif
}

/* The same, for a slot that is in use. */
static inline void
slot_replace(Frame *frame, int slot, PyObject *value)
{
#if PYTHON_314
    _PyStackRef old = frame->localsplus[slot];
    slot_fill(frame, slot, value);
    PyStackRef_XCLOSE(old);
#else
    Py_XSETREF(frame->localsplus[slot], Py_XNewRef(value));
#endif
}

/* 3.15 loops over a list, tuple, str or bytes with no iterator, by a bare index on the stack. Such
   a loop is given the iterator that it would have had, so that capture knows one form of loop. */
static inline int
give_loops_iterators(Frame *frame, int height)
{
#if PYTHON_315
    for (int slot = frame_code(frame)->co_nlocalsplus; slot + 1 < height; slot++) {
        _PyStackRef held = frame->localsplus[slot], index = frame->localsplus[slot + 1];
        if (!PyStackRef_IsTaggedInt(index) || PyStackRef_IsTaggedInt(held) || PyStackRef_IsNull(held)) {
            continue;
        }
        PyObject *sequence = PyStackRef_AsPyObjectBorrow(held);
        if (Py_TYPE(sequence)->_tp_iteritem == NULL) {
            continue; /* The integer is a handler's. */
        }
        Py_ssize_t position = PyStackRef_UntagInt(index);
        PyObject *iterator = PyObject_GetIter(sequence);
        if (iterator == NULL) {
            return -1;
        }
        /* __setstate__ would stop at the end of a list that has shrunk, and may yet grow. */
        if (PyList_CheckExact(sequence)) {
            ((_PyListIterObject *)iterator)->it_index = position;
        }
        else if (position > 0) {
            PyObject *none = PyObject_CallMethod(iterator, "__setstate__", "n", position);
            if (none == NULL) {
                Py_DECREF(iterator);
                return -1;
            }
            Py_DECREF(none);
        }
        slot_fill(frame, slot + 1, NULL);
        slot_replace(frame, slot, iterator);
        Py_DECREF(iterator);
    }
#else
    (void)frame, (void)height;
#endif
    return 0;
}

/* Whether this is the call of a generator expression, which in 3.15 asks for its own iterator. */
static inline int
only_gets_iterator(Frame *frame)
{
    PyCodeObject *code = frame_code(frame);
    return PYTHON_315 && code->co_flags & CO_GENERATOR && frame->owner != FRAME_OWNED_BY_GENERATOR &&
           code->co_argcount == 1 &&
           PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(code->co_localsplusnames, 0), ".0") == 0;
}

/* A name whose `lazy import` has yet to run holds one of these. */
static inline int
is_lazy_import(PyObject *value)
{
#if PYTHON_315
    return Py_IS_TYPE(value, &PyLazyImport_Type);
#else
    (void)value;
    return 0;
#endif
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
    return (Frame *)((char *)generator + offsetof(PyGenObject, gi_iframe));
}

static inline PyGenObject *
frame_generator(Frame *frame)
{
    return (PyGenObject *)((char *)frame - offsetof(PyGenObject, gi_iframe));
}

/* Leaves it as the YIELD_VALUE at `unit` would. */
static inline void
suspend_generator(PyGenObject *generator, int unit)
{
    Frame *frame = generator_frame(generator);
    frame_set_next(frame, unit + 1);
    generator->gi_frame_state = FRAME_SUSPENDED;
#if PYTHON_313
    if (_PyCode_CODE(frame_code(frame))[unit].op.arg) {
        generator->gi_frame_state = FRAME_SUSPENDED_YIELD_FROM;
    }
#endif
}

/* 3.15 notes in the thread whether a generator has yielded or returned, and reads that once the
   hook is done. Any generator that runs in between overwrites it. */
static inline int
generator_outcome(PyThreadState *thread)
{
#if PYTHON_315
    return ((_PyThreadStateImpl *)thread)->generator_return_kind;
#else
    (void)thread;
    return 0;
#endif
}

static inline void
set_generator_outcome(PyThreadState *thread, int outcome)
{
#if PYTHON_315
    ((_PyThreadStateImpl *)thread)->generator_return_kind = outcome;
#else
    (void)thread, (void)outcome;
#endif
}

static inline Frame *
current_frame(PyThreadState *thread)
{
#if PYTHON_313
    return thread->current_frame;
#else
    return thread->cframe->current_frame;
#endif
}

static inline void
set_current_frame(PyThreadState *thread, Frame *frame)
{
#if PYTHON_313
    thread->current_frame = frame;
#else
    thread->cframe->current_frame = frame;
#endif
}

/* How many more frames the recursion limit allows. */
static inline int *
frames_remaining(PyThreadState *thread)
{
#if PYTHON_312
    return &thread->py_recursion_remaining;
#else
    return &thread->recursion_remaining;
#endif
}

static inline int
recursion_remaining(PyThreadState *thread)
{
#if PYTHON_312 && !PYTHON_314
    return Py_MIN(*frames_remaining(thread), thread->c_recursion_remaining);
#else
    return *frames_remaining(thread);
#endif
}

/* How often the GIL has passed from one thread to another. */
static inline unsigned long
gil_switches(PyThreadState *thread)
{
#if PYTHON_312
    return thread->interp->ceval.gil->switch_number;
#else
    return thread->interp->runtime->ceval.gil.switch_number;
#endif
}

/* The identifier of the thread that may run signal handlers. */
static inline unsigned long *
main_thread_field(void)
{
    return &_PyRuntime.main_thread;
}

static inline int
signal_is_pending(void)
{
#if PYTHON_313
    return _Py_atomic_load_int_relaxed(&_PyRuntime.signals.is_tripped);
#elif PYTHON_312
    return _Py_atomic_load_relaxed(&_PyRuntime.signals.is_tripped);
#else
    return _Py_atomic_load_relaxed(&_PyRuntime.ceval.signals_pending);
#endif
}

/* Has the interpreter run the pending handlers at its next chance. */
static inline void
request_signal_check(PyThreadState *thread)
{
#if PYTHON_313
    _Py_set_eval_breaker_bit(thread, _PY_SIGNALS_PENDING_BIT);
#else
    _PyEval_SignalReceived(thread->interp);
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

/* Then looking a str up in it runs no Python. */
static inline int
has_only_text_keys(PyObject *dict)
{
    return DK_IS_UNICODE(((PyDictObject *)dict)->ma_keys);
}

/* From 3.13 on, setting an attribute may leave the version of an object's dict as it was. */
#define DICTS_HAVE_VERSIONS (!PYTHON_313)

#if DICTS_HAVE_VERSIONS
static inline const void *
dict_version(PyObject *dict)
{
    _Py_COMP_DIAG_PUSH
    _Py_COMP_DIAG_IGNORE_DEPR_DECLS
    return &((PyDictObject *)dict)->ma_version_tag;
    _Py_COMP_DIAG_POP
}
#endif

/* In 3.13.0 they miss a change that is made through the object. */
static inline int
dict_watchers_see_attributes(void)
{
    return Py_Version >= 0x030D01F0;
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
