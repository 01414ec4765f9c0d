/* The guards of a program that keep reading the same objects become a memo.
 *
 * Most guards walk a model that nobody has touched. For those, the memo lists the few words of
 * memory that decide their outcomes: a dict's or a class's stamp, an object's class, a slot. While
 * each word holds what it did, those steps would give what they gave, and are left out.
 *
 * A memo keeps no object of the user's alive, so an address may have passed to another object.
 * That does no harm, since all that a step reads at the address is watched too.
 *
 * No Python runs here, so nothing changes between one word and the next.
 */
#include "program.h"

/* What is known of a register without running its step. */
enum {
    UNKNOWN,
    EARLY,   /* nothing, but its step runs before the memo is checked */
    ADDRESS, /* some live object is at the same address */
    OBJECT,  /* it is the same object, as its holder hasn't changed */
};

#define MAX_KEPT_TEXT 256
#define WATCHES_PER_STEP 4

typedef struct {
    char knowledge;
    char is_early;
    char is_looked_into;
    char is_root;
    char is_needed; /* by a step that is left */
    int renumbered;
} Register;

typedef struct {
    const StepList *whole;
    PyObject **values;
    Register *registers;
    Memo *memo;
    const void **watched; /* an open hash table, so that no word is watched twice */
    size_t watched_mask;
    int lookup_count;
} MemoBuilder;

static void
watch(MemoBuilder *self, const void *address)
{
    size_t at = (size_t)(scramble(address) >> 32) & self->watched_mask;
    while (self->watched[at] != NULL && self->watched[at] != address) {
        at = (at + 1) & self->watched_mask;
    }
    if (self->watched[at] == NULL) {
        self->watched[at] = address;
        self->memo->watches[self->memo->watch_count++] = (Watch){address, word_at(address)};
    }
}

static int
is_known(MemoBuilder *self, int operand)
{
    return self->registers[operand].knowledge >= ADDRESS;
}

/* Immutable, small, and with no reference to anything that a user would want freed. */
static int
is_atom(PyObject *value)
{
    if (PyTuple_CheckExact(value)) {
        int is_flat = PyTuple_GET_SIZE(value) <= MAX_KEPT_TEXT;
        for (Py_ssize_t i = 0; is_flat && i < PyTuple_GET_SIZE(value); i++) {
            is_flat = !PyTuple_Check(PyTuple_GET_ITEM(value, i)) && is_atom(PyTuple_GET_ITEM(value, i));
        }
        return is_flat;
    }
    return value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
           PyFloat_CheckExact(value) ||
           (PyUnicode_CheckExact(value) && PyUnicode_GET_LENGTH(value) <= MAX_KEPT_TEXT);
}

static int
is_known_atom(MemoBuilder *self, int operand)
{
    return self->registers[operand].knowledge == OBJECT && is_atom(self->values[operand]);
}

/* Comes before any other word of an object: what has taken its address may be smaller. */
static int
watch_class(MemoBuilder *self, int operand)
{
    PyObject *object = self->values[operand];
    PyTypeObject *type = Py_TYPE(object);
    int is_fixed = PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) && !PyModule_Check(object);
    if (is_fixed && self->registers[operand].knowledge == OBJECT) {
        return 1;
    }
    int can_be_freed = PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE);
    const void *stamp = can_be_freed ? stamp_of((PyObject *)type, 0) : NULL;
    if (can_be_freed && stamp == NULL) {
        return 0;
    }
    watch(self, &object->ob_type);
    if (can_be_freed) {
        watch(self, stamp);
    }
    return 1;
}

static int
watch_stamp(MemoBuilder *self, int operand)
{
    const void *stamp = stamp_of(self->values[operand], 0);
    if (stamp == NULL || !watch_class(self, operand)) {
        return UNKNOWN;
    }
    watch(self, stamp);
    return OBJECT;
}

/* For a result that was read from a slot of the operand. An empty slot gives a constant. */
static int
watch_slot(MemoBuilder *self, int operand, PyObject *const *slot, PyObject *result)
{
    int is_source = slot != NULL && (*slot ? *slot == result : result == missing || result == Py_None);
    if (!is_source || !watch_class(self, operand)) {
        return UNKNOWN;
    }
    watch(self, slot);
    return ADDRESS;
}

static int
remember_size(MemoBuilder *self, int operand, PyObject *result)
{
    PyObject *container = self->values[operand];
    const Py_ssize_t *size = PyDict_Check(container)     ? &((PyDictObject *)container)->ma_used
                             : PyAnySet_Check(container) ? &((PySetObject *)container)->used
                                                         : &((PyVarObject *)container)->ob_size;
    if (*size != PyLong_AsSsize_t(result) || !watch_class(self, operand)) {
        return UNKNOWN;
    }
    watch(self, size);
    return ADDRESS;
}

static int
remember_item(MemoBuilder *self, const Step *step, PyObject *result)
{
    PyObject *sequence = self->values[step->first];
    if (!is_known_atom(self, step->last)) {
        return UNKNOWN;
    }
    if (PyTuple_Check(sequence) && self->registers[step->first].knowledge == OBJECT) {
        return OBJECT;
    }
    Py_ssize_t position = PyLong_AsSsize_t(self->values[step->last]), size = Py_SIZE(sequence);
    position += position < 0 ? size : 0;
    PyObject **items = PySequence_Fast_ITEMS(sequence);
    if (position < 0 || position >= size || items[position] != result ||
        !watch_class(self, step->first)) {
        return UNKNOWN;
    }
    watch(self, &((PyVarObject *)sequence)->ob_size);
    if (PyList_Check(sequence)) {
        watch(self, &((PyListObject *)sequence)->ob_item);
    }
    watch(self, &items[position]);
    return ADDRESS;
}

/* A dict that keeps changing may still lead to much that doesn't. */
static int
remember_lookup(MemoBuilder *self, const Step *step, int target)
{
    Lookup lookup = {self->values[step->first], self->values[step->last], self->values[target]};
    if (!self->registers[target].is_looked_into || !PyUnicode_CheckExact(lookup.key) ||
        !has_only_text_keys(lookup.dict) || !watch_class(self, step->first)) {
        return UNKNOWN;
    }
    self->memo->lookups[self->lookup_count++] = lookup;
    self->memo->watches[self->memo->watch_count++] = (Watch){0};
    return ADDRESS;
}

/* Where a descriptor finds an object's field, if that is all it does. */
static PyObject **
slot_of_field(PyObject *object, PyObject *descriptor)
{
    int is_member = Py_IS_TYPE(descriptor, &PyMemberDescr_Type);
    if (!(is_member || Py_IS_TYPE(descriptor, &PyGetSetDescr_Type)) ||
        !PyObject_TypeCheck(object, PyDescr_TYPE(descriptor))) {
        return NULL;
    }
    if (is_member) {
        PyMemberDef *member = ((PyMemberDescrObject *)descriptor)->d_member;
        int holds_object = member->type == T_OBJECT || member->type == T_OBJECT_EX;
        return holds_object ? (PyObject **)((char *)object + member->offset) : NULL;
    }
    if (PyDescr_TYPE(descriptor) != &PyFunction_Type) {
        return NULL;
    }
    PyFunctionObject *function = (PyFunctionObject *)object;
    const char *name = ((PyGetSetDescrObject *)descriptor)->d_getset->name;
    return strcmp(name, "__code__") == 0         ? &function->func_code
           : strcmp(name, "__defaults__") == 0   ? &function->func_defaults
           : strcmp(name, "__kwdefaults__") == 0 ? &function->func_kwdefaults
                                                 : NULL;
}

/* Whether its result follows from its arguments alone, when those are atoms. */
static int
is_pure(const Step *step, PyObject *callable)
{
    if (Py_IS_TYPE(callable, &PyMethodDescr_Type)) {
        const char *name = ((PyMethodDescrObject *)callable)->d_method->ml_name;
        return PyDescr_TYPE(callable) == &PyUnicode_Type && strstr(name, "format") == NULL;
    }
    PyObject *owner = PyCFunction_CheckExact(callable) ? PyCFunction_GET_SELF(callable) : NULL;
    PyModuleDef *module = owner && PyModule_CheckExact(owner) ? PyModule_GetDef(owner) : NULL;
    return step->primitive == MAKE_TUPLE || step->primitive == IS_FALSY ||
           step->primitive == IS_EQUAL || (module && strcmp(module->m_name, "_operator") == 0);
}

static int
remember_computation(MemoBuilder *self, const Step *step, PyObject *result)
{
    int holds = step->operands[0] < PyTuple_GET_SIZE(self->whole->constants) &&
                is_pure(step, self->values[step->operands[0]]) && (!result || is_atom(result));
    for (int i = 1; holds && i <= step->count; i++) {
        holds = is_known_atom(self, step->operands[i]);
    }
    return holds ? ADDRESS : UNKNOWN;
}

/* For a step whose arguments are all known. Gives what is then known of its result. */
static int
remember(MemoBuilder *self, const Step *step, const Sighting *seen, int target)
{
    PyObject *first = self->values[step->first], *last = self->values[step->last];
    PyObject *result = self->values[target];
    int is_last_an_object = self->registers[step->last].knowledge == OBJECT;
    int is_steady = seen->has_same_result && seen->has_same_stamp;
    switch (step->primitive) {
    case IS_SAME:
    case IS_PRESENT:
    case ARE_DISTINCT:
        return OBJECT;
    case IS_EQUAL:
        return first == last ? OBJECT : remember_computation(self, step, result);
    case IS_ROUTINE:
        if (self->registers[step->first].knowledge != OBJECT || site_of(first)->routine != last) {
            return UNKNOWN;
        }
        watch(self, &site_of(first)->routine);
        return OBJECT;
    case HAS_TYPE:
    case TYPE_OF:
        return is_steady && (PyObject *)Py_TYPE(first) == (result ? result : last) &&
                       watch_class(self, step->first)
                   ? OBJECT
                   : UNKNOWN;
    case SIZE_OF:
        return is_steady ? remember_size(self, step->first, result) : UNKNOWN;
    case ITEM_AT:
        return is_steady ? remember_item(self, step, result) : UNKNOWN;
    case DICT_ENTRY:
        return !is_last_an_object || !seen->has_same_result ? UNKNOWN
               : is_steady                                  ? watch_stamp(self, step->first)
                                                            : remember_lookup(self, step, target);
    case CLASS_ENTRY:
    case INHERITED_ENTRY:
    case NATIVE_BASE:
    case IS_SUBTYPE:
        return is_steady && is_last_an_object ? watch_stamp(self, step->first) : UNKNOWN;
    case INSTANCE_DICT:
        if (is_steady && result == missing) {
            return has_instance_dict(first) || !watch_class(self, step->first) ? UNKNOWN : OBJECT;
        }
        return is_steady ? watch_slot(self, step->first, _PyObject_GetDictPtr(first), result)
                         : UNKNOWN;
    case CELL_CONTENT:
        return is_steady ? watch_slot(self, step->first, &((PyCellObject *)first)->ob_ref, result)
                         : UNKNOWN;
    case FIELD:
        return is_steady && is_last_an_object
                   ? watch_slot(self, step->first, slot_of_field(first, last), result)
                   : UNKNOWN;
    }
    return remember_computation(self, step, result);
}

/* The way from the frames to the first objects that stay the same. */
static int
can_run_early(MemoBuilder *self, const Step *step, const Sighting *seen)
{
    int is_read = step->primitive == ITEM_AT ||
                  (step->primitive == DICT_ENTRY && !(seen->has_same_result && seen->has_same_stamp));
    return is_read && step->last < PyTuple_GET_SIZE(self->whole->constants);
}

static void
consider(MemoBuilder *self, const Step *step, const Sighting *sightings, int index)
{
    int results = first_result(self->whole), target = results + index;
    Register *subject = &self->registers[step->first];
    if (subject->is_early && step->primitive >= ITEM_AT) {
        int source = step->first - results;
        int is_steady = source >= 0 && sightings[source].has_same_result;
        if (subject->knowledge == EARLY && is_steady && step->primitive != ITEM_AT &&
            sightings[index].has_same_result && sightings[index].has_same_stamp) {
            subject->knowledge = ADDRESS;
            subject->is_root = 1;
        }
        else if (subject->knowledge == EARLY && can_run_early(self, step, &sightings[index])) {
            self->registers[target].knowledge = EARLY;
            self->registers[target].is_early = 1;
            return;
        }
    }
    for (int i = 0; i <= step->count; i++) {
        if (!is_known(self, step->operands[i])) {
            return;
        }
    }
    int knowledge = step->kind == STEP_UNDO ? UNKNOWN : remember(self, step, &sightings[index], target);
    PyObject *result = self->values[target];
    if (knowledge == ADDRESS && result != NULL && (is_atom(result) || PyCode_Check(result))) {
        self->memo->kept[self->memo->kept_count++] = Py_NewRef(result);
        knowledge = OBJECT;
    }
    self->registers[target].knowledge = (char)knowledge;
}

static int
is_left(MemoBuilder *self, int index)
{
    return self->registers[first_result(self->whole) + index].knowledge == UNKNOWN;
}

/* One step compares thousands of objects, and nearly all are known to differ. */
static int
is_set_aside(MemoBuilder *self, int index, int position)
{
    return index == self->memo->distinct_step && position > 0 &&
           is_known(self, self->whole->steps[index].operands[position]);
}

/* Finds what the steps that are left need, and gives the most words that they can take. */
static Py_ssize_t
find_needs(MemoBuilder *self)
{
    const StepList *whole = self->whole;
    Memo *memo = self->memo;
    Py_ssize_t words = 0;
    self->registers[whole->result].is_needed = 1;
    for (int index = 0; index < whole->length; index++) {
        const Step *step = &whole->steps[index];
        words += 3 + step->count;
        if (is_left(self, index) && step->primitive == ARE_DISTINCT && index < whole->guards_end &&
            memo->distinct == NULL && (memo->distinct = PyMem_New(PyObject *, step->count + 1))) {
            memo->distinct_step = index;
        }
        for (int i = 0; is_left(self, index) && i <= step->count; i++) {
            if (is_set_aside(self, index, i)) {
                memo->distinct[memo->distinct_count++] = self->values[step->operands[i]];
            }
            else {
                self->registers[step->operands[i]].is_needed = 1;
            }
        }
    }
    if (memo->distinct != NULL) {
        qsort(memo->distinct, memo->distinct_count, sizeof(PyObject *), compare_addresses);
    }
    return words;
}

typedef struct {
    int *next;
    int steps;
} Cursor;

/* A blank has no arguments, and is never run. */
static void
write_step(MemoBuilder *self, Cursor *cursor, int index, int is_blank)
{
    const Step *step = &self->whole->steps[index];
    int results = first_result(self->whole), *head = cursor->next;
    cursor->next += 2;
    for (int i = 0; !is_blank && i <= step->count; i++) {
        if (!is_set_aside(self, index, i)) {
            *cursor->next++ = self->registers[step->operands[i]].renumbered;
        }
    }
    if (is_blank) {
        *cursor->next++ = results - 1;
    }
    head[0] = step->kind;
    head[1] = (int)(cursor->next - head) - 3;
    self->memo->origins[cursor->steps] = index;
    self->registers[results + index].renumbered = results + cursor->steps++;
}

static int
write_rest(MemoBuilder *self)
{
    const StepList *whole = self->whole;
    Memo *memo = self->memo;
    StepList *rest = &memo->rest;
    Register *results = self->registers + first_result(whole);
    PyObject **values = self->values + first_result(whole);
    Py_ssize_t words = find_needs(self);
    Cursor cursor = {rest->words = PyMem_New(int, words + 1), 0};
    if (rest->words == NULL) {
        return -1;
    }
    for (int index = 0; index < whole->guards_end; index++) {
        if (results[index].is_early) {
            memo->roots[memo->early_count++] = results[index].is_root ? values[index] : NULL;
            write_step(self, &cursor, index, 0);
        }
    }
    for (int index = 0; index < whole->guards_end; index++) {
        if (!results[index].is_early && !is_left(self, index) && results[index].is_needed) {
            memo->known[memo->known_count++] = values[index];
            write_step(self, &cursor, index, 1);
        }
    }
    for (int index = 0; index <= whole->length; index++) {
        rest->guards_end = index == whole->guards_end ? cursor.steps : rest->guards_end;
        rest->commit = index == whole->commit ? cursor.steps : rest->commit;
        if (index < whole->length && is_left(self, index)) {
            write_step(self, &cursor, index, 0);
        }
    }
    if (memo->distinct != NULL) {
        memo->distinct_step = results[memo->distinct_step].renumbered - first_result(whole);
    }
    rest->constants = whole->constants;
    rest->result = self->registers[whole->result].renumbered;
    rest->steps = PyMem_New(Step, cursor.steps + 1);
    return rest->steps == NULL ? -1 : decode_step_list(rest, cursor.next - rest->words);
}

static int
allocate(MemoBuilder *self)
{
    const StepList *whole = self->whole;
    Memo *memo = self->memo;
    size_t guards = (size_t)whole->guards_end + 1, table = 16;
    while (table < 2 * (WATCHES_PER_STEP + 1) * guards) {
        table *= 2;
    }
    self->watched_mask = table - 1;
    memo->users = 1;
    memo->distinct_step = -1;
    return (self->watched = PyMem_Calloc(table, sizeof(void *))) &&
           (self->registers = PyMem_Calloc(first_result(whole) + whole->length, sizeof(Register))) &&
           (memo->origins = PyMem_New(int, whole->length + 1)) &&
           (memo->watches = PyMem_New(Watch, (WATCHES_PER_STEP + 1) * guards)) &&
           (memo->lookups = PyMem_New(Lookup, guards)) &&
           (memo->roots = PyMem_New(PyObject *, guards)) &&
           (memo->known = PyMem_New(PyObject *, guards)) &&
           (memo->kept = PyMem_New(PyObject *, guards));
}

static void *
shrunk(void *block, size_t size)
{
    void *smaller = PyMem_Realloc(block, size + 1);
    return smaller == NULL ? block : smaller;
}

static void
trim(MemoBuilder *self)
{
    Memo *memo = self->memo;
    memo->watches = shrunk(memo->watches, memo->watch_count * sizeof(Watch));
    memo->lookups = shrunk(memo->lookups, self->lookup_count * sizeof(Lookup));
    memo->roots = shrunk(memo->roots, memo->early_count * sizeof(PyObject *));
    memo->known = shrunk(memo->known, memo->known_count * sizeof(PyObject *));
    memo->kept = shrunk(memo->kept, memo->kept_count * sizeof(PyObject *));
}

/* `values` are the registers of the run that was looked at last. NULL if memory is short. */
Memo *
build_memo(const StepList *whole, const Sighting *sightings, PyObject **values)
{
    MemoBuilder self = {.whole = whole, .values = values, .memo = PyMem_Calloc(1, sizeof(Memo))};
    int is_made = self.memo != NULL && allocate(&self), frames = first_result(whole) - ARGUMENTS;
    if (is_made) {
        for (int i = 0; i < first_result(whole); i++) {
            self.registers[i] = (Register){.knowledge = i < frames ? OBJECT : UNKNOWN, .renumbered = i};
        }
        self.registers[frames].knowledge = EARLY;
        self.registers[frames].is_early = 1;
        for (const Step *step = whole->steps; step < whole->steps + whole->guards_end; step++) {
            self.registers[step->first].is_looked_into |= step->primitive >= ITEM_AT;
        }
        for (int index = 0; index < whole->guards_end; index++) {
            consider(&self, &whole->steps[index], sightings, index);
        }
        is_made = write_rest(&self) == 0;
        trim(&self);
    }
    PyMem_Free(self.watched);
    PyMem_Free(self.registers);
    if (!is_made) {
        release_memo(self.memo);
    }
    return is_made ? self.memo : NULL;
}
