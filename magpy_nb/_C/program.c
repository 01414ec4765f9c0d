/* Programs: a record's reads, guards, graph call and effects, as one flat list of calls. */
#include "program.h"

/* So many arguments, and so many registers, fit on the C stack. */
#define SMALL 16
#define FEW_REGISTERS 384

typedef struct {
    PyObject_HEAD
    PyObject *constants;
    StepList whole;
    Memory memory;
} Program;

/* One run of a program's list, or of the rest that a memo has left of it. */
typedef struct {
    const StepList *list;
    const Memo *memo;
    PyObject **registers, **results;
    Py_ssize_t done; /* the next step, or the one that has failed */
    PyObject *few[FEW_REGISTERS];
} Run;

static PyObject *
call_step(const Step *step, PyObject **registers)
{
    PyObject *small[SMALL];
    PyObject **args = step->count <= SMALL ? small : PyMem_Malloc(step->count * sizeof(*args));
    if (args == NULL) {
        return PyErr_NoMemory();
    }
    for (int i = 0; i < step->count; i++) {
        args[i] = registers[step->operands[i + 1]];
    }
    PyObject *callable = registers[step->operands[0]];
    PyObject *result = step->fast ? step->fast(PyCFunction_GET_SELF(callable), args, step->count)
                                  : PyObject_Vectorcall(callable, args, step->count, NULL);
    if (args != small) {
        PyMem_Free(args);
    }
    return result;
}

/* Runs steps whose results don't matter, to the last one, and keeps the first exception. */
static void
run_regardless(Run *run, int kind, Py_ssize_t first, Py_ssize_t end)
{
    int direction = end < first ? -1 : 1;
    for (Py_ssize_t i = first; i != end; i += direction) {
        if (run->list->steps[i].kind == kind) {
            PyObject *type, *value, *traceback;
            PyErr_Fetch(&type, &value, &traceback);
            Py_XDECREF(call_step(&run->list->steps[i], run->registers));
            if (type != NULL) {
                PyErr_Restore(type, value, traceback);
            }
        }
    }
}

static int
repeats_known_object(Run *run, const Step *step)
{
    for (int i = 1; run->memo && run->done == run->memo->distinct_step && i <= step->count; i++) {
        if (is_among_distinct(run->memo, run->registers[step->operands[i]])) {
            return 1;
        }
    }
    return 0;
}

/* A memo fills some registers ahead of their turn, and their references own nothing. */
static void
shift_later_references(Run *run, int change)
{
    const Memo *memo = run->memo;
    for (Py_ssize_t i = 0; i < memo->early_count + memo->known_count; i++) {
        PyObject *held = run->results[i];
        if (held != NULL && memo->origins[i] > memo->origins[run->done]) {
            Py_SET_REFCNT(held, Py_REFCNT(held) + change);
        }
    }
}

static int
dies_quietly_under_memo(Run *run, const Step *step)
{
    if (step->count == 1 && surely_dies_quietly(run->registers[step->first])) {
        return 1;
    }
    shift_later_references(run, -1);
    PyObject *result = call_step(step, run->registers);
    shift_later_references(run, 1);
    Py_XDECREF(result);
    return result == Py_True;
}

/* Gives whether all steps up to `end` held. Only calls leave a result; the others leave NULL. */
static int
run_steps(Run *run, Py_ssize_t end)
{
    PyObject **registers = run->registers, *zero = PyLong_FromLong(0);
    Py_DECREF(zero); /* Small integers are never freed. */
    for (; run->done < end; run->done++) {
        const Step *step = &run->list->steps[run->done];
        PyObject *first = registers[step->first], *result;
        int holds = step->kind == STEP_UNDO;
        /* The usual outcome of the commonest steps is found without a call. */
        switch (step->primitive) {
        case IS_SAME:
        case IS_EQUAL:
            holds = first == registers[step->last];
            break;
        case HAS_TYPE:
            holds = (PyObject *)Py_TYPE(first) == registers[step->last];
            break;
        case IS_PRESENT:
            holds = first != missing && !is_lazy_import(first);
            break;
        case IS_FALSY:
            holds = first == zero || first == Py_False || first == Py_None;
            break;
        case ARE_DISTINCT:
            if (repeats_known_object(run, step)) {
                return 0;
            }
            break;
        case DIES_QUIETLY:
            if (run->memo != NULL && !(holds = dies_quietly_under_memo(run, step))) {
                return 0;
            }
            break;
        case DICT_ENTRY:
            if (!PyDict_Check(first)) {
                break;
            }
            result = PyDict_GetItemWithError(first, registers[step->last]);
            if (result == NULL && PyErr_Occurred()) {
                return 0;
            }
            run->results[run->done] = Py_NewRef(result ? result : missing);
            continue;
        }
        if (holds) {
            continue;
        }
        result = call_step(step, registers);
        if (result != NULL && step->kind == STEP_CALL) {
            run->results[run->done] = result;
            continue;
        }
        Py_XDECREF(result);
        if (result != Py_True) {
            return 0;
        }
    }
    return 1;
}

static int
begin_run(Run *run, const StepList *list, const Memo *memo, PyObject *frames, PyObject *graph)
{
    int results = first_result(list), constants = results - ARGUMENTS;
    Py_ssize_t count = results + list->commit;
    run->list = list;
    run->memo = memo;
    run->done = 0;
    run->registers = count <= FEW_REGISTERS ? run->few : PyMem_New(PyObject *, count);
    if (run->registers == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    run->results = run->registers + results;
    memcpy(run->registers, &PyTuple_GET_ITEM(list->constants, 0), constants * sizeof(void *));
    run->registers[constants] = frames;
    run->registers[constants + 1] = graph;
    memset(run->results, 0, list->commit * sizeof(void *));
    return 0;
}

static void
end_run(Run *run)
{
    for (Py_ssize_t i = 0; i < run->done; i++) {
        Py_XDECREF(run->results[i]);
    }
    if (run->registers != run->few) {
        PyMem_Free(run->registers);
    }
}

/* A step that raises has only failed. Gives whether something graver is left. */
static int
clear_failure(void)
{
    if (PyErr_Occurred() &&
        (PyErr_ExceptionMatches(PyExc_Exception) || PyErr_ExceptionMatches(abandoned))) {
        PyErr_Clear();
    }
    return PyErr_Occurred() != NULL;
}

static PyObject *
report_failure(Run *run)
{
    Py_ssize_t failed = run->done;
    clear_failure();
    if (failed > run->list->guards_end) {
        run_regardless(run, STEP_UNDO, failed - 1, run->list->guards_end - 1);
    }
    const Step *step = &run->list->steps[failed];
    PyObject *subject = step->count > 0 ? run->registers[step->first] : Py_None;
    failed = run->memo != NULL ? run->memo->origins[failed] : failed;
    return PyErr_Occurred() ? NULL : Py_BuildValue("nO", failed, subject);
}

/* Py_BuildValue would parse its format on every hit. */
static PyObject *
report_success(PyObject *result)
{
    PyObject *no_step = PyLong_FromLong(-1);
    PyObject *outcome = no_step ? PyTuple_Pack(2, no_step, result) : NULL;
    Py_XDECREF(no_step);
    return outcome;
}

/* All that follows the guards. */
static PyObject *
replay(Run *run)
{
    const StepList *list = run->list;
    /* The graph may free what was read only to be guarded, such as an old gradient. */
    for (Py_ssize_t i = 0; i < run->done; i++) {
        if (run->results[i] != NULL && !list->steps[i].outlives_guards) {
            Py_CLEAR(run->results[i]);
        }
    }
    if (!run_steps(run, list->commit)) {
        return report_failure(run);
    }
    run_regardless(run, STEP_CALL, list->commit, list->length);
    return PyErr_Occurred() ? NULL : report_success(run->registers[list->result]);
}

/* Of a guard that has failed under a memo. One has lost operands, and the other counts
   references, of which the steps that are left out would hold some. */
static int
is_for_the_whole_program(Run *run)
{
    return run->done == run->memo->distinct_step ||
           run->list->steps[run->done].primitive == DIES_QUIETLY;
}

/* Gives NULL with no exception if the memo is stale. */
static PyObject *
execute(Program *program, Memo *memo, PyObject *frames, PyObject *graph, int is_replay)
{
    Run run;
    if (begin_run(&run, memo ? &memo->rest : &program->whole, memo, frames, graph) < 0) {
        return NULL;
    }
    PyObject *outcome = NULL;
    long earlier_runs = program->memory.runs;
    if (memo != NULL && !(run_steps(&run, memo->early_count) && recall(memo, run.results))) {
        clear_failure();
        end_run(&run);
        return NULL;
    }
    run.done += memo != NULL ? memo->known_count : 0;
    if (!run_steps(&run, run.list->guards_end)) {
        outcome = memo != NULL && is_for_the_whole_program(&run) ? NULL : report_failure(&run);
    }
    else {
        /* A stamp vouches only for a run that began after the look before. */
        if (memo == NULL && program->memory.runs == earlier_runs) {
            learn(&program->memory, &program->whole, run.registers);
        }
        else if (memo != NULL && memo == program->memory.memo) {
            count_use(&program->memory);
        }
        outcome = is_replay ? replay(&run) : report_success(Py_None);
    }
    end_run(&run);
    return outcome;
}

static PyObject *
execute_somehow(Program *program, PyObject *frames, PyObject *graph, int is_replay)
{
    Memo *memo = program->memory.memo;
    if (memo != NULL) {
        memo->users++; /* Another thread may drop it meanwhile. */
        PyObject *outcome = execute(program, memo, frames, graph, is_replay);
        release_memo(memo);
        if (outcome != NULL || PyErr_Occurred()) {
            return outcome;
        }
    }
    return execute(program, NULL, frames, graph, is_replay);
}

static PyObject *
program_run(Program *program, PyObject *const *args, Py_ssize_t count)
{
    return expect_arguments(count, 2) ? execute_somehow(program, args[0], args[1], 1) : NULL;
}

static PyObject *
program_check(Program *program, PyObject *frames)
{
    return execute_somehow(program, frames, Py_None, 0);
}

static PyObject *
count_guard_steps(Program *program, void *Py_UNUSED(closure))
{
    Memo *memo = program->memory.memo;
    return PyLong_FromSsize_t(memo ? memo->rest.guards_end - memo->known_count
                                   : program->whole.guards_end);
}

static PyObject *
program_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Program *program = (Program *)type->tp_alloc(type, 0);
    if (program == NULL) {
        return NULL;
    }
    StepList *whole = &program->whole;
    const char *bytes;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "O!y#nnn", &PyTuple_Type, &whole->constants, &bytes, &size,
                          &whole->guards_end, &whole->commit, &whole->result)) {
        Py_DECREF(program);
        return NULL;
    }
    Py_ssize_t words = size / (Py_ssize_t)sizeof(int);
    program->constants = Py_NewRef(whole->constants);
    whole->words = PyMem_Malloc(size + 1);
    whole->steps = PyMem_Malloc((words / 3 + 1) * sizeof(Step));
    if (whole->words == NULL || whole->steps == NULL) {
        Py_DECREF(program);
        return PyErr_NoMemory();
    }
    memcpy(whole->words, bytes, size);
    if (decode_step_list(whole, words) < 0) {
        PyErr_SetString(PyExc_ValueError, "malformed program");
        Py_CLEAR(program);
    }
    return (PyObject *)program;
}

static int
program_traverse(Program *program, visitproc visit, void *arg)
{
    Py_VISIT(program->constants);
    return 0;
}

static void
program_dealloc(Program *program)
{
    PyObject_GC_UnTrack(program);
    forget(&program->memory);
    free_step_list(&program->whole);
    Py_XDECREF(program->constants);
    Py_TYPE(program)->tp_free(program);
}

static PyMethodDef program_methods[] = {
    FASTCALL("run", program_run),
    {"check", (PyCFunction)program_check, METH_O, NULL},
    {0},
};

static PyGetSetDef program_fields[] = {
    {"guard_steps", (getter)count_guard_steps, NULL, NULL, NULL},
    {0},
};

PyTypeObject ProgramType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "magpy_nb._C.Program",
    .tp_basicsize = sizeof(Program),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = program_new,
    .tp_traverse = (traverseproc)program_traverse,
    .tp_dealloc = (destructor)program_dealloc,
    .tp_methods = program_methods,
    .tp_getset = program_fields,
};
