/* The module object. */
#include "native.h"

PyObject *missing, *left;

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "magpy_nb._C",
    .m_doc = "The frame hook, live frames, resuming, and guard checks.",
    .m_size = -1,
};

static int
populate(PyObject *module)
{
    PyTypeObject *types[] = {&ProbeType, &SiteType, &WatcherType, &ProgramType,
                             &ScheduleType, &LoopType, &ProductType, &TraceStepType};
    PyMethodDef *tables[] = {site_functions, hook_functions, frame_functions, watcher_functions,
                             primitive_functions, signal_functions, autograd_functions,
                             reachable_functions, schedule_functions, pooling_functions,
                             bernoulli_functions, stepping_functions, trace_step_functions,
                             constructor_functions};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(types); i++) {
        if (PyModule_AddType(module, types[i]) < 0) {
            return -1;
        }
    }
    for (size_t i = 0; i < Py_ARRAY_LENGTH(tables); i++) {
        if (PyModule_AddFunctions(module, tables[i]) < 0) {
            return -1;
        }
    }
    missing = PyObject_CallNoArgs((PyObject *)&PyBaseObject_Type);
    left = PyObject_CallNoArgs((PyObject *)&PyBaseObject_Type);
    if (PyModule_AddObjectRef(module, "MISSING", missing) < 0 ||
        PyModule_AddObjectRef(module, "LEFT", left) < 0 ||
        PyModule_AddIntMacro(module, MAX_PRODUCT_BLOCK) < 0) {
        return -1;
    }
    keep_stack_chunks();
    int failed = init_sites() < 0 || init_frames() < 0 || init_watchers() < 0 ||
                 init_primitives() < 0 || init_stamps() < 0 || init_signals(module) < 0;
    return failed ? -1 : 0;
}

PyMODINIT_FUNC
PyInit__C(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL && populate(module) < 0) {
        Py_CLEAR(module);
    }
    return module;
}
