/* The reads and checks that programs are made of. None of them runs code of the user's. */
#include "native.h"

/* Shared by all classes that are written in Python. */
static destructor python_dealloc;

int
init_primitives(void)
{
    PyObject *sample = PyObject_CallFunction((PyObject *)&PyType_Type, "s(){}", "sample");
    if (sample == NULL) {
        return -1;
    }
    python_dealloc = ((PyTypeObject *)sample)->tp_dealloc;
    Py_DECREF(sample);
    return 0;
}

static PyObject *
wrong_type(const char *expected)
{
    return PyErr_Format(PyExc_TypeError, "expected %s", expected);
}

static PyObject *
or_missing(PyObject *borrowed)
{
    return borrowed == NULL && PyErr_Occurred() ? NULL : Py_NewRef(borrowed ? borrowed : missing);
}

FASTCALL_FUNCTION(item_at)
{
    if (!expect_arguments(count, 2)) {
        return NULL;
    }
    if (!PyList_Check(args[0]) && !PyTuple_Check(args[0])) {
        return wrong_type("a list or a tuple");
    }
    Py_ssize_t position = PyLong_AsSsize_t(args[1]), size = Py_SIZE(args[0]);
    if (position == -1 && PyErr_Occurred()) {
        return NULL;
    }
    position += position < 0 ? size : 0;
    if (position < 0 || position >= size) {
        PyErr_SetString(PyExc_IndexError, "index out of range");
        return NULL;
    }
    return Py_NewRef(PySequence_Fast_ITEMS(args[0])[position]);
}

FASTCALL_FUNCTION(dict_entry)
{
    if (!expect_arguments(count, 2)) {
        return NULL;
    }
    return PyDict_Check(args[0]) ? or_missing(PyDict_GetItemWithError(args[0], args[1]))
                                 : wrong_type("a dict");
}

FASTCALL_FUNCTION(class_entry)
{
    if (!expect_arguments(count, 2)) {
        return NULL;
    }
    return PyType_Check(args[0]) && PyUnicode_CheckExact(args[1])
               ? or_missing(_PyType_Lookup((PyTypeObject *)args[0], args[1]))
               : wrong_type("a class and a name");
}

/* What super(start, instance of cls) finds. */
FASTCALL_FUNCTION(inherited_entry)
{
    if (!expect_arguments(count, 3)) {
        return NULL;
    }
    if (!PyType_Check(args[0]) || !PyUnicode_CheckExact(args[2])) {
        return wrong_type("two classes and a name");
    }
    PyObject *order = ((PyTypeObject *)args[0])->tp_mro, *found = NULL;
    if (order == NULL) { /* A metaclass's `mro` is still working it out. */
        return Py_NewRef(missing);
    }
    int passed = 0;
    for (Py_ssize_t i = 0; found == NULL && i < PyTuple_GET_SIZE(order); i++) {
        PyObject *base = PyTuple_GET_ITEM(order, i);
        if (passed) {
            found = PyDict_GetItemWithError(class_dict((PyTypeObject *)base), args[2]);
        }
        passed |= base == args[1];
    }
    return passed ? or_missing(found) : wrong_type("a subclass");
}

FASTCALL_FUNCTION(instance_dict)
{
    if (!expect_arguments(count, 1)) {
        return NULL;
    }
    return has_instance_dict(args[0]) ? PyObject_GenericGetDict(args[0], NULL) : Py_NewRef(missing);
}

FASTCALL_FUNCTION(cell_content)
{
    if (!expect_arguments(count, 1)) {
        return NULL;
    }
    return PyCell_Check(args[0]) ? or_missing(PyCell_GET(args[0])) : wrong_type("a cell");
}

/* Reads through a native descriptor, such as a slot's. */
FASTCALL_FUNCTION(field)
{
    if (!expect_arguments(count, 2)) {
        return NULL;
    }
    descrgetfunc get = Py_TYPE(args[1])->tp_descr_get;
    if (get == NULL) {
        return wrong_type("a descriptor");
    }
    PyObject *value = get(args[1], args[0], (PyObject *)Py_TYPE(args[0]));
    if (value == NULL && PyErr_ExceptionMatches(PyExc_AttributeError)) {
        PyErr_Clear();
        return Py_NewRef(missing);
    }
    return value;
}

/* Takes torch's check of tensors, their classes, the descriptor of `is_nested`, and then the tensors.
   That check would end the process if it met a nested one. */
FASTCALL_FUNCTION(passes_check)
{
    if (count < 3 || !PyTuple_Check(args[1]) || Py_TYPE(args[2])->tp_descr_get == NULL) {
        return wrong_type("a check, a tuple of classes and a descriptor");
    }
    PyObject *const *tensors = args + 3;
    if (count - 3 != PyTuple_GET_SIZE(args[1])) {
        Py_RETURN_FALSE;
    }
    for (Py_ssize_t i = 0; i < count - 3; i++) {
        PyObject *cls = PyTuple_GET_ITEM(args[1], i);
        if ((PyObject *)Py_TYPE(tensors[i]) != cls) {
            Py_RETURN_FALSE;
        }
        PyObject *is_nested = Py_TYPE(args[2])->tp_descr_get(args[2], tensors[i], cls);
        Py_XDECREF(is_nested);
        if (is_nested != Py_False) {
            return is_nested == NULL ? NULL : Py_NewRef(Py_False);
        }
    }
    return PyObject_Vectorcall(args[0], tensors, count - 3, NULL);
}

/* What an lru_cache holds for these positional arguments, without counting a hit. */
FASTCALL_FUNCTION(cached_result)
{
    if (!expect_arguments(count, 2)) {
        return NULL;
    }
    if (strcmp(Py_TYPE(args[0])->tp_name, "functools._lru_cache_wrapper") != 0 ||
        !PyType_HasFeature(Py_TYPE(args[0]), Py_TPFLAGS_IMMUTABLETYPE) ||
        !PyTuple_CheckExact(args[1])) {
        return wrong_type("an lru_cache and a tuple");
    }
    CacheWrapper *wrapper = (CacheWrapper *)args[0];
    PyObject *key = args[1];
    if (PyTuple_GET_SIZE(key) == 1) {
        PyObject *only = PyTuple_GET_ITEM(key, 0);
        key = PyUnicode_CheckExact(only) || PyLong_CheckExact(only) ? only : key;
    }
    PyObject *found = wrapper->typed ? NULL : PyDict_GetItemWithError(wrapper->cache, key);
    return or_missing(found && wrapper->maxsize >= 0 ? ((CacheLink *)found)->result : found);
}

FASTCALL_FUNCTION(type_of)
{
    return expect_arguments(count, 1) ? Py_NewRef(Py_TYPE(args[0])) : NULL;
}

/* Whatever its metaclass says. */
FASTCALL_FUNCTION(class_name)
{
    if (!expect_arguments(count, 1)) {
        return NULL;
    }
    return PyType_Check(args[0]) ? PyType_GetName((PyTypeObject *)args[0]) : wrong_type("a class");
}

FASTCALL_FUNCTION(is_subtype)
{
    if (!expect_arguments(count, 2)) {
        return NULL;
    }
    return PyType_Check(args[0]) && PyType_Check(args[1])
               ? PyBool_FromLong(PyType_IsSubtype((PyTypeObject *)args[0], (PyTypeObject *)args[1]))
               : wrong_type("two classes");
}

/* The nearest base that is written in C, and so decides how instances are laid out. */
FASTCALL_FUNCTION(native_base)
{
    if (!expect_arguments(count, 1)) {
        return NULL;
    }
    if (!PyType_Check(args[0])) {
        return wrong_type("a class");
    }
    PyTypeObject *base = (PyTypeObject *)args[0];
    while (PyType_HasFeature(base, Py_TPFLAGS_HEAPTYPE) && base->tp_dealloc == python_dealloc &&
           !PyType_HasFeature(base, Py_TPFLAGS_IMMUTABLETYPE)) {
        base = base->tp_base;
    }
    return Py_NewRef(base);
}

FASTCALL_FUNCTION(size_of)
{
    if (!expect_arguments(count, 1)) {
        return NULL;
    }
    if (PyDict_Check(args[0])) {
        return PyLong_FromSsize_t(PyDict_GET_SIZE(args[0]));
    }
    if (PyList_Check(args[0]) || PyTuple_Check(args[0])) {
        return PyLong_FromSsize_t(Py_SIZE(args[0]));
    }
    return PyAnySet_Check(args[0]) ? PyLong_FromSsize_t(PySet_GET_SIZE(args[0]))
                                   : wrong_type("a container");
}

FASTCALL_FUNCTION(make_list)
{
    PyObject *list = PyList_New(count);
    for (Py_ssize_t i = 0; list != NULL && i < count; i++) {
        PyList_SET_ITEM(list, i, Py_NewRef(args[i]));
    }
    return list;
}

FASTCALL_FUNCTION(make_tuple)
{
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple != NULL && i < count; i++) {
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(args[i]));
    }
    return tuple;
}

FASTCALL_FUNCTION(call_with_keywords)
{
    if (count < 2 || !PyTuple_CheckExact(args[1]) || PyTuple_GET_SIZE(args[1]) > count - 2) {
        return wrong_type("a callable, keyword names and arguments");
    }
    return PyObject_Vectorcall(args[0], args + 2, count - 2 - PyTuple_GET_SIZE(args[1]), args[1]);
}

FASTCALL_FUNCTION(is_same)
{
    return expect_arguments(count, 2) ? PyBool_FromLong(args[0] == args[1]) : NULL;
}

FASTCALL_FUNCTION(is_present)
{
    if (!expect_arguments(count, 1)) {
        return NULL;
    }
    return PyBool_FromLong(args[0] != missing && !is_lazy_import(args[0]));
}

FASTCALL_FUNCTION(is_falsy)
{
    int is_false = expect_arguments(count, 1) ? PyObject_Not(args[0]) : -1;
    return is_false < 0 ? NULL : PyBool_FromLong(is_false);
}

FASTCALL_FUNCTION(has_type)
{
    return expect_arguments(count, 2) ? PyBool_FromLong((PyObject *)Py_TYPE(args[0]) == args[1])
                                      : NULL;
}

static int
same_bits(double first, double second)
{
    return memcmp(&first, &second, sizeof(double)) == 0;
}

/* Stricter than ==: 1 is not 1.0, 0.0 is not -0.0, and a NaN is itself. */
int
equal_constants(PyObject *value, PyObject *constant)
{
    if (value == constant || Py_TYPE(value) != Py_TYPE(constant)) {
        return value == constant;
    }
    if (PyFloat_Check(value)) {
        return same_bits(PyFloat_AS_DOUBLE(value), PyFloat_AS_DOUBLE(constant));
    }
    if (PyComplex_Check(value)) {
        Py_complex a = PyComplex_AsCComplex(value), b = PyComplex_AsCComplex(constant);
        return same_bits(a.real, b.real) && same_bits(a.imag, b.imag);
    }
    if (PyRange_Check(value)) { /* Ranges are equal if their items are, whatever their bounds. */
        PyObject *a = PyObject_CallMethod(value, "__reduce__", NULL);
        PyObject *b = a == NULL ? NULL : PyObject_CallMethod(constant, "__reduce__", NULL);
        int is_same = b == NULL ? -1 : PyObject_RichCompareBool(a, b, Py_EQ);
        Py_XDECREF(a);
        Py_XDECREF(b);
        return is_same;
    }
    if (!PyTuple_Check(value)) {
        return PyObject_RichCompareBool(value, constant, Py_EQ);
    }
    int equal = PyTuple_GET_SIZE(value) == PyTuple_GET_SIZE(constant);
    for (Py_ssize_t i = 0; equal > 0 && i < PyTuple_GET_SIZE(value); i++) {
        equal = equal_constants(PyTuple_GET_ITEM(value, i), PyTuple_GET_ITEM(constant, i));
    }
    return equal;
}

FASTCALL_FUNCTION(is_equal)
{
    int equal = expect_arguments(count, 2) ? equal_constants(args[0], args[1]) : -1;
    return equal < 0 ? NULL : PyBool_FromLong(equal);
}

FASTCALL_FUNCTION(is_routine)
{
    if (!expect_arguments(count, 2)) {
        return NULL;
    }
    if (!PyCode_Check(args[0])) {
        Py_RETURN_FALSE;
    }
    Site *site = site_of(args[0]);
    return site == NULL ? NULL : PyBool_FromLong(site->routine == args[1]);
}

FASTCALL_FUNCTION(are_distinct)
{
    size_t size = 16;
    while (size < 2 * (size_t)count) {
        size *= 2;
    }
    PyObject **table = PyMem_Calloc(size, sizeof(*table));
    if (table == NULL) {
        return PyErr_NoMemory();
    }
    int distinct = 1;
    for (Py_ssize_t i = 0; distinct && i < count; i++) {
        size_t at = (size_t)(scramble(args[i]) >> 32) & (size - 1);
        while (table[at] != NULL && table[at] != args[i]) {
            at = (at + 1) & (size - 1);
        }
        distinct = table[at] == NULL;
        table[at] = args[i];
    }
    PyMem_Free(table);
    return PyBool_FromLong(distinct);
}

typedef struct {
    size_t start, end;
    int is_written;
} Range;

static int
compare_ranges(const void *first, const void *second)
{
    const Range *a = first, *b = second;
    return a->start != b->start ? (a->start > b->start) - (a->start < b->start)
                                : (a->end > b->end) - (a->end < b->end);
}

/* Takes the number of ranges that are written to, then an address and a size for each range. */
FASTCALL_FUNCTION(are_disjoint)
{
    if (count % 2 == 0) {
        return wrong_type("a count, then addresses and sizes");
    }
    size_t length = (size_t)count / 2, written = PyLong_AsSize_t(args[0]);
    Range *ranges = PyMem_New(Range, length + 1);
    if (ranges == NULL) {
        return PyErr_NoMemory();
    }
    for (size_t i = 0; i < length; i++) {
        size_t start = PyLong_AsSize_t(args[2 * i + 1]);
        ranges[i] = (Range){start, start + PyLong_AsSize_t(args[2 * i + 2]), i < written};
    }
    qsort(ranges, length, sizeof(Range), compare_ranges);
    size_t any_end = 0, written_end = 0;
    int disjoint = 1;
    for (Range *range = ranges; disjoint && range < ranges + length; range++) {
        disjoint = range->start >= (range->is_written ? any_end : written_end);
        any_end = Py_MAX(any_end, range->end);
        written_end = Py_MAX(written_end, range->is_written ? range->end : 0);
    }
    PyMem_Free(ranges);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(disjoint);
}

#define MAX_VISITS 256
#define TALLIES (3 * MAX_VISITS)

/* A walk over the objects that would be freed with one. */
typedef struct {
    int visits_left;
    int has_tallies; /* Most walks need none, and so don't clear the table. */
    PyObject *tallied[TALLIES];
    short references[TALLIES];
} Walk;

static int visit_owned(PyObject *object, void *walk);

static int
runs_code_when_freed(PyObject *object, Walk *walk)
{
    if (PyType_Check(object)) { /* Classes are never freed at once. */
        return 0;
    }
    if (Py_TYPE(object)->tp_finalize != NULL) {
        return 1;
    }
    for (PyWeakReference *reference = first_weak_reference(object); reference != NULL;
         reference = reference->wr_next) {
        if (reference->wr_callback != NULL) {
            return 1;
        }
    }
    return PyObject_IS_GC(object) && Py_TYPE(object)->tp_traverse(object, visit_owned, walk) > 0;
}

/* The references to an object that have been found among those that are freed. */
static short *
tally_of(PyObject *object, Walk *walk)
{
    if (!walk->has_tallies) {
        memset(walk->tallied, 0, sizeof(walk->tallied));
        walk->has_tallies = 1;
    }
    size_t at = (size_t)(scramble(object) >> 32) % TALLIES;
    while (walk->tallied[at] != NULL && walk->tallied[at] != object) {
        at = (at + 1) % TALLIES;
    }
    if (walk->tallied[at] == NULL) {
        walk->tallied[at] = object;
        walk->references[at] = 0;
    }
    return &walk->references[at];
}

/* Counts one more reference from the objects that are freed. Gives whether it is the last. */
static int
is_last_reference(PyObject *object, Walk *walk)
{
    if (Py_REFCNT(object) == 1) {
        return 1;
    }
    if (Py_REFCNT(object) > MAX_VISITS || PyType_Check(object) || PyUnicode_CheckExact(object)) {
        return 0;
    }
    return ++*tally_of(object, walk) == Py_REFCNT(object);
}

static int
visit_owned(PyObject *object, void *walk)
{
    if (--((Walk *)walk)->visits_left < 0) {
        return -1;
    }
    return is_last_reference(object, walk) && runs_code_when_freed(object, walk);
}

/* Whether no code would run if it were freed, and it holds nothing that has another owner. */
int
surely_dies_quietly(PyObject *object)
{
    Walk walk;
    walk.visits_left = MAX_VISITS;
    walk.has_tallies = 0;
    return !runs_code_when_freed(object, &walk) && !walk.has_tallies;
}

/* Whether no code would run if all the arguments were freed, with what only they hold. */
FASTCALL_FUNCTION(dies_quietly)
{
    Walk walk;
    walk.visits_left = MAX_VISITS;
    walk.has_tallies = 0;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (count > 1 && i < MAX_VISITS) { /* A second walk would count its references twice. */
            short *tally = tally_of(args[i], &walk);
            if (*tally > MAX_VISITS) {
                continue;
            }
            *tally = MAX_VISITS + 1;
        }
        if (runs_code_when_freed(args[i], &walk)) {
            Py_RETURN_FALSE;
        }
    }
    Py_RETURN_TRUE;
}

/* Whether each key is exactly a `str`, so that no look-up can run code. */
FASTCALL_FUNCTION(has_text_keys)
{
    if (!expect_arguments(count, 1)) {
        return NULL;
    }
    if (!PyDict_Check(args[0])) {
        return wrong_type("a dict");
    }
    PyObject *key;
    int may_hold_others = !DK_IS_UNICODE(((PyDictObject *)args[0])->ma_keys);
    for (Py_ssize_t position = 0; may_hold_others && PyDict_Next(args[0], &position, &key, NULL);) {
        if (!PyUnicode_CheckExact(key)) {
            Py_RETURN_FALSE;
        }
    }
    Py_RETURN_TRUE;
}

/* For objects that are in no cycle, which the collector then need not visit. */
FASTCALL_FUNCTION(untrack)
{
    for (Py_ssize_t i = 0; i < count; i++) {
        if (PyObject_IS_GC(args[i])) {
            PyObject_GC_UnTrack(args[i]);
        }
    }
    Py_RETURN_NONE;
}

PyMethodDef primitive_functions[] = {
    FASTCALL("item_at", item_at),
    FASTCALL("dict_entry", dict_entry),
    FASTCALL("class_entry", class_entry),
    FASTCALL("inherited_entry", inherited_entry),
    FASTCALL("instance_dict", instance_dict),
    FASTCALL("cell_content", cell_content),
    FASTCALL("field", field),
    FASTCALL("passes_check", passes_check),
    FASTCALL("cached_result", cached_result),
    FASTCALL("type_of", type_of),
    FASTCALL("class_name", class_name),
    FASTCALL("is_subtype", is_subtype),
    FASTCALL("native_base", native_base),
    FASTCALL("size_of", size_of),
    FASTCALL("make_list", make_list),
    FASTCALL("make_tuple", make_tuple),
    FASTCALL("call_with_keywords", call_with_keywords),
    FASTCALL("is_same", is_same),
    FASTCALL("is_present", is_present),
    FASTCALL("is_falsy", is_falsy),
    FASTCALL("has_type", has_type),
    FASTCALL("is_equal", is_equal),
    FASTCALL("is_routine", is_routine),
    FASTCALL("are_distinct", are_distinct),
    FASTCALL("are_disjoint", are_disjoint),
    FASTCALL("dies_quietly", dies_quietly),
    FASTCALL("has_text_keys", has_text_keys),
    FASTCALL("untrack", untrack),
    {0},
};
