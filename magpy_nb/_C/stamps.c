/* A stamp is a word that changes whenever a dict or a class does, or another takes its address. */
#include "program.h"

static PyObject *any_name;

#if DICTS_HAVE_VERSIONS
static const void *
dict_stamp(PyObject *dict, int Py_UNUSED(is_first_look))
{
    return dict_version(dict);
}

static void
init_dict_stamps(void)
{
}
#else
/* Dicts share these by their addresses. A neighbour's change is only a false alarm. */
#define COUNTER_BITS 14
static uint64_t counters[1 << COUNTER_BITS];
static int watcher = -1;

static uint64_t *
counter_of(PyObject *dict)
{
    return &counters[scramble(dict) >> (64 - COUNTER_BITS)];
}

static int
note_change(PyDict_WatchEvent Py_UNUSED(event), PyObject *dict, PyObject *Py_UNUSED(key),
            PyObject *Py_UNUSED(value))
{
    ++*counter_of(dict);
    return PyDict_Unwatch(watcher, dict);
}

/* A dict is watched from a first look until it changes. */
static const void *
dict_stamp(PyObject *dict, int is_first_look)
{
    return watcher < 0 || (is_first_look && PyDict_Watch(watcher, dict) < 0) ? NULL
                                                                             : counter_of(dict);
}

static void
init_dict_stamps(void)
{
    if (dict_watchers_see_attributes() && (watcher = PyDict_AddWatcher(note_change)) < 0) {
        PyErr_Clear(); /* Other tools have taken them all. */
    }
}
#endif

int
init_stamps(void)
{
    init_dict_stamps();
    any_name = PyUnicode_InternFromString("__class__");
    return any_name == NULL ? -1 : 0;
}

/* Where a dict's or a class's stamp is, or NULL if it has none. Runs no Python. */
const void *
stamp_of(PyObject *object, int is_first_look)
{
    if (PyDict_Check(object)) {
        return dict_stamp(object, is_first_look);
    }
    PyTypeObject *type = (PyTypeObject *)object;
    if (type->tp_version_tag == 0) {
        _PyType_Lookup(type, any_name); /* A look-up is what gives a class its version. */
    }
    /* The other half of that word is padding. */
    return type->tp_version_tag == 0 ? NULL : &type->tp_version_tag;
}
