/* Reads a tensor's hooks and accumulator from autograd's memory, which torch has no function for.
 *
 * magpy_nb/torch_compat/hooks.py finds the offsets by experiment, and tests them.
 */
#include "native.h"

/* As `_Layout` in hooks.py has them. */
enum { IMPL, META, ACCUMULATOR, LATE_HOOK, TENSOR_HOOKS, PRE_HOOKS, POST_HOOKS, OFFSETS };

static const char *
pointer_at(const void *object, Py_ssize_t offset)
{
    const char *pointer;
    memcpy(&pointer, (const char *)object + offset, sizeof(pointer));
    return pointer;
}

/* A std::vector starts with the addresses of its first item and of its end. */
static int
has_items(const char *object, Py_ssize_t offset)
{
    return pointer_at(object, offset) != pointer_at(object, offset + sizeof(void *));
}

static const char *
meta_of(PyObject *tensor, const Py_ssize_t *at)
{
    const char *impl = pointer_at(tensor, at[IMPL]);
    return impl ? pointer_at(impl, at[META]) : NULL;
}

static int
may_be_hooked(PyObject *tensor, const Py_ssize_t *at)
{
    const char *meta = meta_of(tensor, at);
    if (meta == NULL) {
        return 0;
    }
    /* The tensor's weak pointer keeps the node's memory, even once the node has died. */
    const char *node = pointer_at(meta, at[ACCUMULATOR]);
    return pointer_at(meta, at[LATE_HOOK]) || has_items(meta, at[TENSOR_HOOKS]) ||
           (node && (has_items(node, at[PRE_HOOKS]) || has_items(node, at[POST_HOOKS])));
}

/* Each function takes the class of tensors, the offsets, and then tensors. */
enum { FIRST_TENSOR = 2 };

static int
read_offsets(PyObject *const *args, Py_ssize_t count, Py_ssize_t *offsets)
{
    int is_valid = count >= FIRST_TENSOR && PyType_Check(args[0]) && PyBytes_CheckExact(args[1]) &&
                   PyBytes_GET_SIZE(args[1]) == OFFSETS * sizeof(*offsets);
    for (Py_ssize_t i = FIRST_TENSOR; is_valid && i < count; i++) {
        is_valid = PyObject_TypeCheck(args[i], (PyTypeObject *)args[0]);
    }
    if (!is_valid) {
        PyErr_SetString(PyExc_TypeError, "expected a class, offsets and tensors");
        return 0;
    }
    memcpy(offsets, PyBytes_AS_STRING(args[1]), OFFSETS * sizeof(*offsets));
    return 1;
}

FASTCALL_FUNCTION(may_have_hooks)
{
    Py_ssize_t offsets[OFFSETS];
    if (!read_offsets(args, count, offsets)) {
        return NULL;
    }
    for (Py_ssize_t i = FIRST_TENSOR; i < count; i++) {
        if (may_be_hooked(args[i], offsets)) {
            Py_RETURN_TRUE;
        }
    }
    Py_RETURN_FALSE;
}

FASTCALL_FUNCTION(accumulator_addresses)
{
    Py_ssize_t offsets[OFFSETS];
    if (!read_offsets(args, count, offsets)) {
        return NULL;
    }
    PyObject *addresses = PyBytes_FromStringAndSize(NULL, (count - FIRST_TENSOR) * sizeof(void *));
    for (Py_ssize_t i = FIRST_TENSOR; addresses != NULL && i < count; i++) {
        const char *meta = meta_of(args[i], offsets);
        const char *node = meta ? pointer_at(meta, offsets[ACCUMULATOR]) : NULL;
        memcpy(PyBytes_AS_STRING(addresses) + (i - FIRST_TENSOR) * sizeof(node), &node, sizeof(node));
    }
    return addresses;
}

PyMethodDef autograd_functions[] = {
    FASTCALL("may_have_hooks", may_have_hooks),
    FASTCALL("accumulator_addresses", accumulator_addresses),
    {0},
};
