/* Looks for hooks in autograd's own memory, since no function of torch's tells of them.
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

static int
may_be_hooked(PyObject *tensor, const Py_ssize_t *at)
{
    const char *impl = pointer_at(tensor, at[IMPL]);
    const char *meta = impl ? pointer_at(impl, at[META]) : NULL;
    if (meta == NULL) {
        return 0;
    }
    /* The tensor's weak pointer keeps the node's memory, even once the node has died. */
    const char *node = pointer_at(meta, at[ACCUMULATOR]);
    return pointer_at(meta, at[LATE_HOOK]) || has_items(meta, at[TENSOR_HOOKS]) ||
           (node && (has_items(node, at[PRE_HOOKS]) || has_items(node, at[POST_HOOKS])));
}

FASTCALL_FUNCTION(may_have_hooks)
{
    Py_ssize_t offsets[OFFSETS];
    if (count < 2 || !PyType_Check(args[0]) || !PyBytes_CheckExact(args[1]) ||
        PyBytes_GET_SIZE(args[1]) != sizeof(offsets)) {
        return PyErr_Format(PyExc_TypeError, "expected a class, offsets and tensors");
    }
    memcpy(offsets, PyBytes_AS_STRING(args[1]), sizeof(offsets));
    for (Py_ssize_t i = 2; i < count; i++) {
        if (!PyObject_TypeCheck(args[i], (PyTypeObject *)args[0])) {
            return PyErr_Format(PyExc_TypeError, "expected a tensor");
        }
        if (may_be_hooked(args[i], offsets)) {
            Py_RETURN_TRUE;
        }
    }
    Py_RETURN_FALSE;
}

PyMethodDef autograd_functions[] = {
    FASTCALL("may_have_hooks", may_have_hooks),
    {0},
};
