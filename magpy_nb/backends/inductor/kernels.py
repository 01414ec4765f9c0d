"""Build all of a graph's C++ kernels as one extension module, in one run of the compiler."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from string import Template
from unittest import mock

from magpy_nb.backends.declined import blaming_the_backend
from magpy_nb.backends.inductor import products
from magpy_nb.backends.inductor.folders import has_room, private_folder
from magpy_nb.torch_compat import inductor, inductor_build

HEADER_BYTES = 1 << 30
INCLUDE = re.compile(r"^#include .*$", re.MULTILINE)

# Our versions of the inexact functions, and their names.
MATH, MATH_NAMESPACE = Path(__file__).with_name("vector_math.h").read_text(), "magpy"
MATH_FUNCTIONS = re.findall(r"^MAGPY_FUNCTION\((\w+)\)", MATH, re.MULTILINE)

LIBRARY = Template("""
$includes
#include <Python.h>
#include <utility>

namespace {

$math
$support
$kernels

void* (*data_pointer)(PyObject*);

template <typename T>
T unwrap(PyObject* object) {
    if constexpr (std::is_pointer_v<T>) {
        return static_cast<T>(data_pointer(object));
    } else if constexpr (std::is_integral_v<T>) {
        return static_cast<T>(PyLong_AsLongLong(object));
    } else {
        return static_cast<T>(PyFloat_AsDouble(object));
    }
}

template <typename... T, size_t... I>
void spread(void (*kernel)(T...), PyObject* const* args, std::index_sequence<I...>) {
    kernel(unwrap<T>(args[I])...);
}

template <typename... T>
PyObject* invoke(void (*kernel)(T...), PyObject* const* args, Py_ssize_t count) {
    if (count != sizeof...(T)) {
        return PyErr_Format(PyExc_TypeError, "the kernel takes %zu arguments", sizeof...(T));
    }
    try {
        spread(kernel, args, std::index_sequence_for<T...>{});
    } catch (const std::exception& error) {
        PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

template <auto kernel>
PyObject* entry(PyObject*, PyObject* const* args, Py_ssize_t count) {
    return invoke(kernel, args, count);
}

PyObject* bind_data_pointer(PyObject*, PyObject* address) {
    data_pointer = reinterpret_cast<decltype(data_pointer)>(PyLong_AsVoidPtr(address));
    return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
}

PyMethodDef methods[] = {
    {"bind", bind_data_pointer, METH_O, nullptr},
$methods
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "kernel", nullptr, 0, methods};

}

PyMODINIT_FUNC PyInit_kernel() { return PyModuleDef_Init(&definition); }
""")
METHOD = Template("""\
    {"$name", reinterpret_cast<PyCFunction>(&entry<$name::kernel>), METH_FASTCALL, nullptr},""")


def build_library(kernels: Sequence[str], folder: Path) -> bytes:
    """A module with a function `kernel_N` for each kernel. It is built under `folder`."""
    named = {f"kernel_{number}": source for number, source in enumerate(kernels)}
    support = products.SUPPORT if any(products.CALL in kernel for kernel in kernels) else ""
    library = LIBRARY.substitute(
        includes="\n".join(dict.fromkeys(INCLUDE.findall("\n".join([*kernels, support])))),
        math=MATH if any(f"{MATH_NAMESPACE}::" in kernel for kernel in kernels) else "",
        support=_local(support),
        kernels="\n".join(f"namespace {name} {{{_local(code)}}}" for name, code in named.items()),
        methods="\n".join(METHOD.substitute(name=name) for name in named),
    )
    options = {"cpp_cache_precompile_headers": _may_share_header()}
    # Only for this step: Triton's cache stays where the kernel's process will look for it.
    places = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), str(folder))
    with (
        inductor.configured(options),
        mock.patch.dict(os.environ, places),
        blaming_the_backend(),
    ):
        return Path(inductor_build.build_extension(library)).read_bytes()


def _may_share_header() -> bool:
    """Inductor keeps a precompiled header in the temporary folder, where anyone may come first."""
    folder = inductor_build.header_folder()
    # Inductor hashes the header with this program.
    if folder is None or shutil.which("openssl") is None:
        return False
    try:
        return has_room(private_folder(folder), HEADER_BYTES)
    except OSError:
        return False


def _local(kernel: str) -> str:
    return INCLUDE.sub("", kernel).replace('extern "C"', "")
