/* Calls of a dataclass with slots, without the frame of its `__init__`. */
#include "native.h"

/* The class attribute with its fields' descriptors, and the defaults of the last of them. */
static PyObject *plan_name;

static PyObject *
call_as_usual(PyObject *cls, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    PyObject *positional = PyTuple_New(count), *named = PyDict_New();
    int failed = positional == NULL || named == NULL;
    for (Py_ssize_t i = 0; !failed && i < count; i++) {
        PyTuple_SET_ITEM(positional, i, Py_NewRef(args[i]));
    }
    for (Py_ssize_t i = 0; !failed && keywords != NULL && i < PyTuple_GET_SIZE(keywords); i++) {
        failed = PyDict_SetItem(named, PyTuple_GET_ITEM(keywords, i), args[count + i]) < 0;
    }
    PyObject *made = failed ? NULL : PyType_Type.tp_call(cls, positional, named);
    Py_XDECREF(positional);
    Py_XDECREF(named);
    return made;
}

static PyObject *
construct(PyObject *cls, PyObject *const *args, size_t flagged_count, PyObject *keywords)
{
    PyObject *plan = _PyType_Lookup((PyTypeObject *)cls, plan_name);
    PyObject *fields = PyTuple_GET_ITEM(plan, 0), *defaults = PyTuple_GET_ITEM(plan, 1);
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count), total = PyTuple_GET_SIZE(fields);
    Py_ssize_t required = total - PyTuple_GET_SIZE(defaults);
    if (keywords != NULL || count < required || count > total) {
        return call_as_usual(cls, args, count, keywords);
    }
    PyObject *made = PyType_GenericAlloc((PyTypeObject *)cls, 0);
    for (Py_ssize_t i = 0; made != NULL && i < total; i++) {
        Py_ssize_t offset = ((PyMemberDescrObject *)PyTuple_GET_ITEM(fields, i))->d_member->offset;
        PyObject *value = i < count ? args[i] : PyTuple_GET_ITEM(defaults, i - required);
        *(PyObject **)((char *)made + offset) = Py_NewRef(value);
    }
    return made;
}

static PyObject *
construct_natively(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyTypeObject *cls;
    PyObject *fields, *defaults;
    if (!PyArg_ParseTuple(args, "O!O!O!", &PyType_Type, &cls, &PyTuple_Type, &fields, &PyTuple_Type,
                          &defaults)) {
        return NULL;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(fields); i++) {
        PyObject *field = PyTuple_GET_ITEM(fields, i);
        if (!Py_IS_TYPE(field, &PyMemberDescr_Type) || PyDescr_TYPE(field) != cls) {
            return PyErr_Format(PyExc_TypeError, "expected the class's own slots");
        }
    }
    plan_name = plan_name ? plan_name : PyUnicode_InternFromString("<fields>");
    PyObject *plan = plan_name ? PyTuple_Pack(2, fields, defaults) : NULL;
    int failed = plan == NULL || PyObject_SetAttr((PyObject *)cls, plan_name, plan) < 0;
    Py_XDECREF(plan);
    if (failed) {
        return NULL;
    }
    cls->tp_vectorcall = construct;
    Py_RETURN_NONE;
}

PyMethodDef constructor_functions[] = {
    {"construct_natively", construct_natively, METH_VARARGS, NULL},
    {0},
};
