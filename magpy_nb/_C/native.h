/* What the files of the extension share. magpy_nb/_C.pyi documents the Python side. */
#ifndef MAGPY_NATIVE_H
#define MAGPY_NATIVE_H

#include "compat.h"

/* A suspended frame is a list: these fields, then its locals, then its stack. */
enum { FRAME_CODE, FRAME_GLOBALS, FRAME_NAMES, FRAME_INDEX, FRAME_SLOTS };

/* How the hook treats a code object. */
enum { TREAT_REGION, TREAT_INLINE, TREAT_PASS, TREAT_SEALED, TREAT_INTERNAL };

/* What the hook does on one thread. */
enum { MODE_OFF, MODE_ARMED, MODE_ON };

/* The option bit that says that the account rules, and so that probes may sleep. */
#define ACCOUNTED 4

/* How frames are resumed: with neither hook nor probes, with probes alone, or with both. */
enum { RESUME_BARE, RESUME_PROBED, RESUME_HOOKED };

/* How long a signal waits: not at all, until work that can be undone polls, or to the end. */
enum { HOLD_NONE, HOLD_UNTIL_POLLED, HOLD_THROUGHOUT };

/* signals.c */
extern PyObject *abandoned;
int init_signals(PyObject *module);
int hold_signals(int wanted);
int signal_waits(void);
int interrupt_waits(void);
int abandon_for_interrupt(void);

/* A place where a frame can be handed to the driver. Its truth test does the handing. */
typedef struct {
    PyObject_HEAD
    int index;
    int depth;
    char is_loop;
    int header, last; /* the instructions of its loop */
    int active;       /* one bit for each kind of options */
    int skips;        /* the turns to pass while its loop runs as plain Python */
    double wakes_at;  /* until then its region runs as plain Python; 0 while it is awake */
} Probe;

/* While an interrupt waits, frames stay in the interpreter, which handles it where it always would. */
static inline int
probe_is_due(Probe *probe, int option_bits)
{
    return (probe->active & option_bits) && !interrupt_waits();
}

/* A layout is a tuple: the code to run, or None for the original, then tables of C ints. */
enum {
    LAYOUT_CODE,
    LAYOUT_EVENTS,
    LAYOUT_BEFORE_PROBE,
    LAYOUT_AFTER_PROBE,
    LAYOUT_OPCODE,
    LAYOUT_THROW,
};

/* What is known of one code object. It must not refer to it: the collector can't see code. */
typedef struct {
    PyObject_HEAD
    int treatment;
    char may_loop;
    PyObject *routine;
    PyObject *entry;  /* a Probe */
    PyObject *layout; /* NULL or None when it has to be made again */
    PyObject *bare;   /* a layout with no probes, or NULL */
    PyObject *armed;  /* a context, while this code is a cell's */
} Site;

typedef struct {
    PyObject_HEAD
    Frame *frame;       /* NULL unless the frame is live */
    PyObject *code;     /* the original, borrowed while the frame is live */
    char attached;
    char hooks_callees; /* for callees that it declines to watch */
    char awaits_end;    /* of its call, even once it is detached or the driver has the frame */
} Watcher;

/* A frame that runs under the hook. It lives on the C stack. */
typedef struct {
    Frame *frame;
    PyObject *code;
    PyObject *layout;
    Watcher *watcher;
    PyObject *suspended; /* set by the probe that the frame left through */
    char left_at_loop;
    Probe *plain_loop; /* the loop that runs with the hook off and its inner probes passed by */
    int generator_outcome; /* as its frame left it */
} Activation;

/* A context is a tuple. */
enum { CONTEXT_DRIVER, CONTEXT_OPTIONS, CONTEXT_OPTION_BITS };

/* Saved and restored whole around everything that changes it. */
typedef struct {
    int mode;
    int depth;
    int option_bits;
    char next_is_region;
    char events;
    PyObject *context;
    Activation *activation;
    Frame *caller;    /* the frame beneath the running driver */
    int caller_depth; /* as the recursion limit counts it */
} HookState;

/* The most terms of a matrix product that are summed at once. */
#define MAX_PRODUCT_BLOCK 512

/* `GOMP_parallel` of torch's OpenMP runtime. */
typedef void Team(void (*work)(void *), void *job, unsigned threads, unsigned flags);

extern _Thread_local HookState hook_state;
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define FOR_EACH_PROCESSOR __attribute__((target_clones("avx512f", "fma", "default")))
#else
#define FOR_EACH_PROCESSOR
#endif

extern PyTypeObject ProbeType, SiteType, WatcherType, ProgramType, ScheduleType, LoopType,
    ProductType, TraceStepType;
extern PyObject *missing; /* stands for an empty slot or an absent key */
extern PyObject *left;    /* returned by a frame that left through a probe */
extern PyMethodDef site_functions[], hook_functions[], frame_functions[], watcher_functions[],
    primitive_functions[], signal_functions[], autograd_functions[], reachable_functions[],
    schedule_functions[], pooling_functions[], stepping_functions[], trace_step_functions[],
    constructor_functions[], bernoulli_functions[];

/* hook.c */
void set_hook_state(PyThreadState *thread, HookState state);
HookState pause_hook(PyThreadState *thread);
PyObject *call_paused(PyThreadState *thread, PyObject *name, PyObject *const *args, size_t count);
void hide_internal_frames(void);
PyObject *evaluate(PyThreadState *thread, Activation *activation, int mode, int throwing);
PyObject *drive(PyThreadState *thread, PyObject *suspended);

/* site.c */
int init_sites(void);
int probe_sleeps(Probe *probe, int option_bits);
int is_too_dear(Site *site, int option_bits);
Site *site_of(PyObject *code);
PyObject *layout_of(Site *site, PyObject *code, int is_bare);
int layout_get(PyObject *layout, int table, Py_ssize_t position);

/* frames.c */
int init_frames(void);
void keep_stack_chunks(void);
PyObject *copy_frame(Frame *frame, PyObject *code, int index, int depth);
void empty_frame(Frame *frame, int depth);
int run_prologue(Frame *frame);
void discard_frame(PyThreadState *thread, Frame *frame);
PyObject *resume_frames(PyThreadState *thread, PyObject *frames, PyObject *watchers, int manner,
                        int start, Probe *plain_loop);

/* primitives.c */
int init_primitives(void);
int equal_constants(PyObject *value, PyObject *constant);

/* stamps.c */
int init_stamps(void);

/* stepping.c */
PyObject *monitor_of(Watcher *frame);
int step_natively(Watcher *frame, int index, PyObject **error);

/* watcher.c */
int init_watchers(void);
int debugger_is_monitoring(void);
int trace_instruction(PyObject *unused, PyFrameObject *frame, int what, PyObject *arg);
PyObject *read_stack_at(Watcher *watcher, Py_ssize_t position);
int begin_watching(Activation *activation);
PyObject *end_watching(PyThreadState *thread, Activation *activation, PyObject *result);
PyObject *report_end(PyThreadState *thread, Watcher *watcher, PyObject *result);
PyObject *ask_to_watch(PyThreadState *thread, Watcher *parent, Frame *frame, int throwing);

static inline int
recursion_depth(PyThreadState *thread)
{
    return Py_GetRecursionLimit() - *frames_remaining(thread);
}

static inline int
is_watched(Activation *activation)
{
    return activation != NULL && activation->watcher != NULL && activation->watcher->attached;
}

static inline int
has_instance_dict(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    return type->tp_dictoffset != 0 || PyType_HasFeature(type, Py_TPFLAGS_MANAGED_DICT);
}

/* A hash of an address. Its high bits are the good ones. */
static inline uint64_t
scramble(const void *address)
{
    return (uint64_t)(uintptr_t)address * 0x9E3779B97F4A7C15ULL;
}

/* For a call whose result is of no use. */
static inline int
succeeded(PyObject *result)
{
    Py_XDECREF(result);
    return result != NULL;
}

static inline int
expect_arguments(Py_ssize_t given, Py_ssize_t wanted)
{
    if (given != wanted) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", wanted, given);
    }
    return given == wanted;
}

#define FASTCALL(name, function) {name, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}
#define FASTCALL_FUNCTION(name) \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)

#endif
