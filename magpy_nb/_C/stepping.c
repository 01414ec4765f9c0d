/* Applies one instruction to a frame's shadows: by its handler, or by a shortcut if it only moves
 * shadows about. capture/tracer/stepping.py has the rarer parts.
 *
 * A shortcut does what the instruction's handler would, and in any doubt leaves it to that. The
 * classes stay Python's, and their slots are found by name.
 */
#include "native.h"

enum { FRAME, RECORDER, INSTRUCTION, PLAIN, OBJ, TENSOR, UNREAD, CLASS_COUNT };
/* What else `set_up_stepping` is given, after the classes. */
enum { NULL_SHADOW, SET_ITEM, HANDLERS, CHECKED, RAISED, REFUSE, ATTEND, UNWIND, CHECK_TAKEN, PARTS };

#define SLOTS(X)                                                                                  \
    X(FRAME, monitor) X(FRAME, code) X(FRAME, instructions) X(FRAME, locals) X(FRAME, stack)      \
    X(FRAME, first_stack) X(FRAME, index) X(FRAME, next) X(FRAME, start) X(FRAME, model)          \
    X(FRAME, is_tolerant) X(FRAME, ignored_calls) X(FRAME, needs_check) X(FRAME, has_own_loops)   \
    X(FRAME, open_loops) X(FRAME, is_own) X(FRAME, is_in_loop) X(FRAME, awaited)                  \
    X(RECORDER, instructions) X(RECORDER, steps) X(RECORDER, changes) X(RECORDER, memory)         \
    X(INSTRUCTION, name) X(INSTRUCTION, arg) X(INSTRUCTION, depth) X(INSTRUCTION, target)         \
    X(INSTRUCTION, loop) X(INSTRUCTION, second)                                                   \
    X(PLAIN, real) X(PLAIN, step) X(PLAIN, is_pinned) X(PLAIN, is_typed) X(PLAIN, is_volatile)    \
    X(OBJ, cls) X(OBJ, base) X(TENSOR, reference) X(UNREAD, shadow)

#define NAMES(X)                                                                                  \
    X(LOAD_FAST) X(STORE_FAST) X(LOAD_CONST) X(POP_TOP) X(PUSH_NULL) X(JUMP) X(NOP)               \
    X(POP_JUMP_IF_TRUE) X(POP_JUMP_IF_FALSE) X(POP_JUMP_IF_NONE) X(POP_JUMP_IF_NOT_NONE)          \
    X(recorder) X(clock) X(seconds) X(needs_exit) X(loop) X(header) X(last)

#define DECLARE_OFFSET(cls, slot) static Py_ssize_t cls##_##slot;
#define DECLARE_NAME(name) static PyObject *name##_name;
SLOTS(DECLARE_OFFSET)
NAMES(DECLARE_NAME)
/* Each slot that is read here has been filled by the time that its frame is attached. */
#define SLOT(object, offset) (*(PyObject **)((char *)(object) + (offset)))
#define SET(object, offset, value) Py_XSETREF(SLOT(object, offset), Py_NewRef(value))
#define NUMBER(object, offset) PyLong_AsSsize_t(SLOT(object, offset))

/* So often, Python looks at the length of the trace. */
#define LIMIT_PERIOD 1024

static PyTypeObject *classes[CLASS_COUNT];
static PyObject *parts[PARTS], *no_calls;

static int
find_slot(int cls, const char *name, Py_ssize_t *offset)
{
    PyObject *found = PyObject_GetAttrString((PyObject *)classes[cls], name);
    int is_slot = found != NULL && Py_IS_TYPE(found, &PyMemberDescr_Type);
    if (is_slot) {
        *offset = ((PyMemberDescrObject *)found)->d_member->offset;
    }
    else if (found != NULL) {
        PyErr_Format(PyExc_TypeError, "%s is no slot", name);
    }
    Py_XDECREF(found);
    return is_slot;
}

FASTCALL_FUNCTION(set_up_stepping)
{
    if (!expect_arguments(count, CLASS_COUNT + PARTS)) {
        return NULL;
    }
    for (int i = 0; i < CLASS_COUNT; i++) {
        if (!PyType_Check(args[i])) {
            return PyErr_Format(PyExc_TypeError, "expected a class");
        }
        Py_XSETREF(classes[i], (PyTypeObject *)Py_NewRef(args[i]));
    }
    for (int i = 0; i < PARTS; i++) {
        Py_XSETREF(parts[i], Py_NewRef(args[CLASS_COUNT + i]));
    }
#define FIND(cls, slot) &&find_slot(cls, #slot, &cls##_##slot)
#define INTERN(name) &&(name##_name = PyUnicode_InternFromString(#name))
    return (no_calls = PyTuple_New(0)) SLOTS(FIND) NAMES(INTERN) ? Py_NewRef(Py_None) : NULL;
}

static int
is_a(PyObject *value, int cls)
{
    return classes[cls] != NULL && PyObject_TypeCheck(value, classes[cls]);
}

static int
expect_a(PyObject *value, int cls)
{
    if (!is_a(value, cls)) {
        PyErr_Format(PyExc_TypeError, "didn't expect a %s", Py_TYPE(value)->tp_name);
        return 0;
    }
    return 1;
}

PyObject *
monitor_of(Watcher *frame)
{
    return expect_a((PyObject *)frame, FRAME) ? SLOT(frame, FRAME_monitor) : NULL;
}

static PyObject *
last_of(PyObject *list)
{
    return PyList_GET_SIZE(list) ? PyList_GET_ITEM(list, PyList_GET_SIZE(list) - 1) : NULL;
}

static int
drop_last(PyObject *list)
{
    return PyList_SetSlice(list, PyList_GET_SIZE(list) - 1, PyList_GET_SIZE(list), NULL);
}

static int
set_number(PyObject *object, Py_ssize_t offset, Py_ssize_t number)
{
    PyObject *value = PyLong_FromSsize_t(number);
    if (value != NULL) {
        Py_XSETREF(SLOT(object, offset), value);
    }
    return value == NULL ? -1 : 0;
}

static Py_ssize_t
number_named(PyObject *object, PyObject *name)
{
    PyObject *value = object == NULL ? NULL : PyObject_GetAttr(object, name);
    Py_ssize_t number = value == NULL ? -1 : PyLong_AsSsize_t(value);
    Py_XDECREF(value);
    return number;
}

/* Whether the last shadow on the stack fits the real value there. */
static int
top_agrees(Watcher *frame)
{
    PyObject *stack = SLOT(frame, FRAME_stack), *shadow = last_of(stack);
    PyObject *real = read_stack_at(frame, PyList_GET_SIZE(stack) - 1);
    if (real == NULL) {
        return -1;
    }
    int agrees = 1;
    if (Py_IS_TYPE(shadow, classes[OBJ])) {
        PyObject *base = SLOT(shadow, OBJ_base);
        agrees = PyType_Check(base) && PyObject_TypeCheck(real, (PyTypeObject *)base);
    }
    else if (is_a(shadow, PLAIN)) {
        agrees = equal_constants(real, SLOT(shadow, PLAIN_real));
    }
    else if (is_a(shadow, TENSOR)) {
        PyObject *tensor = PyObject_CallNoArgs(SLOT(shadow, TENSOR_reference));
        agrees = tensor == NULL ? -1 : tensor == real;
        Py_XDECREF(tensor);
    }
    Py_DECREF(real);
    return agrees;
}

/* Whether an instruction needs more than its handler: for a loop, for memory or for a limit. */
static int
needs_attention(PyObject *r, Watcher *frame, PyObject *instruction, Py_ssize_t index)
{
    PyObject *unrolled = last_of(SLOT(frame, FRAME_open_loops));
    int has_loops = SLOT(frame, FRAME_has_own_loops) == Py_True;
    if ((NUMBER(r, RECORDER_instructions) + 1) % LIMIT_PERIOD == 0 ||
        (has_loops && SLOT(instruction, INSTRUCTION_loop) != Py_None)) {
        return 1;
    }
    if (unrolled != NULL) {
        PyObject *loop = PyObject_GetAttr(unrolled, loop_name);
        Py_ssize_t header = number_named(loop, header_name);
        Py_ssize_t last = header < 0 ? -1 : number_named(loop, last_name);
        Py_XDECREF(loop);
        return last < 0 ? -1 : index < header || index > last;
    }
    if (SLOT(frame, FRAME_is_own) != Py_True || SLOT(frame, FRAME_is_in_loop) == Py_True) {
        return 0;
    }
    return (int)number_named(SLOT(r, RECORDER_memory), needs_exit_name);
}

/* Counts the instruction, and notes where it began, so that the trace can be wound back there. */
static int
begin(PyObject *r, Watcher *frame, Py_ssize_t index)
{
    if (set_number(r, RECORDER_instructions, NUMBER(r, RECORDER_instructions) + 1) < 0 ||
        set_number((PyObject *)frame, FRAME_index, index) < 0 ||
        set_number((PyObject *)frame, FRAME_next, index + 1) < 0) {
        return -1;
    }
    PyObject *stack = PyList_GetSlice(SLOT(frame, FRAME_stack), 0, PY_SSIZE_T_MAX);
    PyObject *steps = PyLong_FromSsize_t(PyList_GET_SIZE(SLOT(r, RECORDER_steps)));
    PyObject *changes = PyLong_FromSsize_t(PyList_GET_SIZE(SLOT(r, RECORDER_changes)));
    PyObject *start = !stack || !steps || !changes
                          ? NULL
                          : PyTuple_Pack(5, SLOT(frame, FRAME_index), stack, steps, changes,
                                         SLOT(r, RECORDER_instructions));
    Py_XDECREF(stack);
    Py_XDECREF(steps);
    Py_XDECREF(changes);
    if (start == NULL) {
        return -1;
    }
    Py_XSETREF(SLOT(frame, FRAME_start), start);
    SET(frame, FRAME_is_tolerant, Py_False);
    SET(frame, FRAME_needs_check, Py_False);
    SET(frame, FRAME_ignored_calls, no_calls);
    return 0;
}

/* The shadow in a variable, if reading it needs no guard and can't raise. */
static PyObject *
loadable(Watcher *frame, PyObject *instruction)
{
    if (SLOT(instruction, INSTRUCTION_name) != LOAD_FAST_name) {
        return NULL;
    }
    PyObject *locals = SLOT(frame, FRAME_locals);
    size_t slot = (size_t)NUMBER(instruction, INSTRUCTION_arg);
    PyObject *value = slot < (size_t)PyList_GET_SIZE(locals) ? PyList_GET_ITEM(locals, slot) : Py_None;
    value = Py_IS_TYPE(value, classes[UNREAD]) ? SLOT(value, UNREAD_shadow) : value;
    int is_bound = is_a(value, PLAIN) ? SLOT(value, PLAIN_real) != missing : is_a(value, OBJ);
    return is_bound ? value : NULL;
}

/* The variable may be written to at once unless its value is from before the trace. */
static int
store(PyObject *r, Watcher *frame, PyObject *slot, Py_ssize_t index)
{
    PyObject *locals = SLOT(frame, FRAME_locals), *stack = SLOT(frame, FRAME_stack);
    PyObject *old = PyList_GetItem(locals, PyLong_AsSsize_t(slot));
    if (old == NULL || Py_IS_TYPE(old, classes[UNREAD])) {
        return old == NULL ? -1 : 0;
    }
    PyObject *undo = PyTuple_Pack(4, parts[SET_ITEM], locals, slot, old);
    int failed = undo == NULL || begin(r, frame, index) < 0 ||
                 PyList_Append(SLOT(r, RECORDER_changes), undo) < 0 ||
                 PyObject_SetItem(locals, slot, last_of(stack)) < 0 || drop_last(stack) < 0;
    Py_XDECREF(undo);
    return failed ? -1 : 1;
}

static int
load_constant(PyObject *r, Watcher *frame, PyObject *slot, Py_ssize_t index)
{
    PyObject *code = SLOT(SLOT(frame, FRAME_code), PLAIN_real);
    if (!PyCode_Check(code)) {
        return 0;
    }
    PyObject *value = PyTuple_GetItem(((PyCodeObject *)code)->co_consts, PyLong_AsSsize_t(slot));
    if (value == NULL || !(value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
                           PyFloat_CheckExact(value) || PyUnicode_CheckExact(value))) {
        return value == NULL ? -1 : 0;
    }
    PyObject *made = PyType_GenericAlloc(classes[PLAIN], 0);
    if (made == NULL) {
        return -1;
    }
    SET(made, PLAIN_real, value);
    SET(made, PLAIN_step, Py_None);
    SET(made, PLAIN_is_pinned, Py_True);
    SET(made, PLAIN_is_typed, Py_True);
    SET(made, PLAIN_is_volatile, Py_False);
    int failed = begin(r, frame, index) < 0 || PyList_Append(SLOT(frame, FRAME_stack), made) < 0;
    Py_DECREF(made);
    return failed ? -1 : 1;
}

/* Whether a branch jumps, or -1 if it is no branch or its way needs a guard. */
static int
known_way(PyObject *name, PyObject *value)
{
    int is_pinned = Py_IS_TYPE(value, classes[PLAIN]) && SLOT(value, PLAIN_is_pinned) == Py_True &&
                    SLOT(value, PLAIN_is_typed) == Py_True;
    PyObject *real = is_pinned ? SLOT(value, PLAIN_real) : NULL;
    if (name == POP_JUMP_IF_TRUE_name || name == POP_JUMP_IF_FALSE_name) {
        int is_known = real == Py_True || real == Py_False || real == Py_None;
        return is_known ? (real == Py_True) == (name == POP_JUMP_IF_TRUE_name) : -1;
    }
    if (name == POP_JUMP_IF_NONE_name || name == POP_JUMP_IF_NOT_NONE_name) {
        int is_known = is_pinned || (is_a(value, OBJ) && SLOT(value, OBJ_cls) != Py_None);
        return is_known ? (real == Py_None) == (name == POP_JUMP_IF_NONE_name) : -1;
    }
    return -1;
}

/* Returns whether there is one, which has then been taken. */
static int
take_shortcut(PyObject *r, Watcher *frame, PyObject *instruction, Py_ssize_t index)
{
    PyObject *name = SLOT(instruction, INSTRUCTION_name), *stack = SLOT(frame, FRAME_stack);
    PyObject *second = SLOT(instruction, INSTRUCTION_second), *top = last_of(stack);
    /* What lay on the stack before the trace may have no other owner, and Python sees to that. */
    PyObject *first = SLOT(frame, FRAME_first_stack);
    Py_ssize_t kept = PyList_GET_SIZE(first), spare = PyList_GET_SIZE(stack) - kept;
    if (spare < 0 || (kept > 0 && PyList_GET_ITEM(stack, kept - 1) != last_of(first))) {
        return 0;
    }
    PyObject *loaded = name == PUSH_NULL_name ? parts[NULL_SHADOW] : loadable(frame, instruction);
    PyObject *also = second == Py_None ? NULL : loadable(frame, second);
    if (second != Py_None && !(loaded && also)) {
        return 0;
    }
    if (loaded != NULL) {
        int failed = begin(r, frame, index) < 0 || PyList_Append(stack, loaded) < 0 ||
                     (also != NULL && PyList_Append(stack, also) < 0);
        return failed ? -1 : 1;
    }
    if (name == LOAD_CONST_name) {
        return load_constant(r, frame, SLOT(instruction, INSTRUCTION_arg), index);
    }
    int pops = name != JUMP_name && name != NOP_name;
    if (pops && spare == 0) {
        return 0;
    }
    if (name == STORE_FAST_name) {
        return store(r, frame, SLOT(instruction, INSTRUCTION_arg), index);
    }
    int jumps = pops && name != POP_TOP_name ? known_way(name, top) : name == JUMP_name;
    if (jumps < 0) {
        return 0;
    }
    if (begin(r, frame, index) < 0 || (pops && drop_last(stack) < 0)) {
        return -1;
    }
    if (jumps) {
        SET(frame, FRAME_next, SLOT(instruction, INSTRUCTION_target));
    }
    return 1;
}

/* The instruction, if the shadow stack is as deep as it expects. */
static PyObject *
instruction_at(Watcher *frame, Py_ssize_t index)
{
    PyObject *instruction = PyList_GetItem(SLOT(frame, FRAME_instructions), index);
    if (instruction == NULL || !expect_a(instruction, INSTRUCTION)) {
        return NULL;
    }
    if (NUMBER(instruction, INSTRUCTION_depth) != PyList_GET_SIZE(SLOT(frame, FRAME_stack))) {
        return PyErr_Format(PyExc_AssertionError, "the shadow stack is out of step");
    }
    return instruction;
}

/* Takes the exception that has been raised. */
static PyObject *
take_error(void)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback != NULL) {
        PyException_SetTraceback(error, traceback);
    }
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

/* A handler may give a model, which runs until it has to wait. Most end at once. */
static int
run_handler(PyObject *r, Watcher *frame, PyObject *instruction)
{
    PyObject *name = SLOT(instruction, INSTRUCTION_name), *awaited;
    PyObject *handler = PyDict_GetItem(parts[HANDLERS], name);
    PyObject *args[] = {r, (PyObject *)frame, instruction};
    PyObject *model = PyObject_Vectorcall(handler ? handler : parts[REFUSE], args, 3, NULL);
    if (model == NULL) {
        return 0;
    }
    SET(frame, FRAME_needs_check, PySet_Contains(parts[CHECKED], name) == 1 ? Py_True : Py_False);
    Py_XSETREF(SLOT(frame, FRAME_model), model);
    if (model == Py_None) {
        return 1;
    }
    PySendResult outcome = PyIter_Send(model, Py_None, &awaited);
    if (outcome == PYGEN_RETURN) {
        Py_SETREF(awaited, Py_NewRef(Py_None));
        SET(frame, FRAME_model, Py_None);
    }
    if (outcome != PYGEN_ERROR) {
        Py_XSETREF(SLOT(frame, FRAME_awaited), awaited);
    }
    return outcome != PYGEN_ERROR;
}

/* Returns whether all went well. A cut is an exception. */
static int
execute(PyObject *r, Watcher *frame, PyObject *instruction, Py_ssize_t index, int needs_more)
{
    Py_ssize_t previous = NUMBER(frame, FRAME_index);
    if (begin(r, frame, index) < 0 ||
        (needs_more &&
         !succeeded(PyObject_CallFunction(parts[ATTEND], "OOnn", r, frame, index, previous)))) {
        return 0;
    }
    /* Both halves of a superinstruction only move locals, so neither waits. */
    PyObject *second = SLOT(instruction, INSTRUCTION_second);
    if (!run_handler(r, frame, instruction) || (second != Py_None && !run_handler(r, frame, second))) {
        PyObject *raised = PyErr_ExceptionMatches(parts[RAISED]) ? take_error() : NULL;
        int is_unwound =
            raised && succeeded(PyObject_CallFunctionObjArgs(parts[UNWIND], frame, raised, NULL));
        Py_XDECREF(raised);
        if (!is_unwound) {
            return 0;
        }
    }
    return PyList_GET_SIZE(SLOT(frame, FRAME_first_stack)) == 0 ||
           succeeded(PyObject_CallFunctionObjArgs(parts[CHECK_TAKEN], r, frame, NULL));
}

/* Adds the time since `start` to the monitor's own. */
static int
count_time(PyObject *monitor, PyObject *clock, PyObject *start)
{
    PyObject *end = PyObject_CallNoArgs(clock);
    PyObject *spent = end ? PyNumber_Subtract(end, start) : NULL;
    PyObject *before = spent ? PyObject_GetAttr(monitor, seconds_name) : NULL;
    PyObject *total = before ? PyNumber_Add(before, spent) : NULL;
    int is_counted = total && PyObject_SetAttr(monitor, seconds_name, total) == 0;
    Py_XDECREF(end);
    Py_XDECREF(spent);
    Py_XDECREF(before);
    Py_XDECREF(total);
    return is_counted;
}

/* As the monitor would: unhooked, undisturbed and timed. Returns what was raised, if anything. */
static PyObject *
execute_paused(PyObject *r, Watcher *frame, PyObject *instruction, Py_ssize_t index, int needs_more)
{
    PyThreadState *thread = PyThreadState_Get();
    HookState outer = pause_hook(thread);
    int hold = hold_signals(HOLD_UNTIL_POLLED);
    PyObject *monitor = SLOT(frame, FRAME_monitor), *clock = PyObject_GetAttr(monitor, clock_name);
    PyObject *start = clock ? PyObject_CallNoArgs(clock) : NULL;
    PyObject *error = start && execute(r, frame, instruction, index, needs_more) ? NULL : take_error();
    if (start != NULL && !count_time(monitor, clock, start)) {
        Py_XSETREF(error, take_error());
    }
    Py_XDECREF(clock);
    Py_XDECREF(start);
    hold_signals(hold);
    set_hook_state(thread, outer);
    return error;
}

/* The instruction, if the one before it has ended as its shadows have. */
static PyObject *
next_in_step(Watcher *frame, Py_ssize_t index)
{
    if (SLOT(frame, FRAME_model) != Py_None || NUMBER(frame, FRAME_next) != index ||
        (SLOT(frame, FRAME_needs_check) == Py_True && top_agrees(frame) != 1)) {
        return NULL;
    }
    return instruction_at(frame, index);
}

/* In the midst of a trace, the monitor need not hear of an instruction. Returns whether this has
   dealt with it, and then sets `error` to what that has raised, if anything. */
int
step_natively(Watcher *frame, int index, PyObject **error)
{
    if (!is_a((PyObject *)frame, FRAME) || interrupt_waits()) {
        return 0;
    }
    PyObject *r = PyObject_GetAttr(SLOT(frame, FRAME_monitor), recorder_name);
    PyObject *instruction = r && is_a(r, RECORDER) ? next_in_step(frame, index) : NULL;
    int needs_more = instruction ? needs_attention(r, frame, instruction, index) : -1;
    if (needs_more < 0) {
        PyErr_Clear(); /* The monitor will meet the same, and knows what to do about it. */
    }
    else {
        /* A subclass may have ways of its own. */
        int may_be_short = !needs_more && Py_IS_TYPE(r, classes[RECORDER]);
        int is_taken = may_be_short ? take_shortcut(r, frame, instruction, index) : 0;
        *error = is_taken < 0 ? take_error()
                 : is_taken   ? NULL
                              : execute_paused(r, frame, instruction, index, needs_more);
    }
    Py_XDECREF(r);
    return needs_more >= 0;
}

FASTCALL_FUNCTION(execute_instruction)
{
    if (!expect_arguments(count, 3) || !expect_a(args[0], RECORDER) || !expect_a(args[1], FRAME)) {
        return NULL;
    }
    Watcher *frame = (Watcher *)args[1];
    Py_ssize_t index = PyLong_AsSsize_t(args[2]);
    PyObject *instruction = instruction_at(frame, index);
    int needs_more = instruction ? needs_attention(args[0], frame, instruction, index) : -1;
    int went_well = needs_more >= 0 && execute(args[0], frame, instruction, index, needs_more);
    return went_well ? Py_NewRef(Py_None) : NULL;
}

static PyObject *
check_top(PyObject *Py_UNUSED(module), PyObject *frame)
{
    int agrees = expect_a(frame, FRAME) ? top_agrees((Watcher *)frame) : -1;
    return agrees < 0 ? NULL : PyBool_FromLong(agrees);
}

PyMethodDef stepping_functions[] = {
    FASTCALL("set_up_stepping", set_up_stepping),
    FASTCALL("execute", execute_instruction),
    {"top_agrees", check_top, METH_O, NULL},
    {0},
};
