/* hvdbind._native: its functions. hvdbind/_native.pyi documents the interface. */
#include "arguments.h"
#include "log.h"

#include <sys/mman.h>
#include <unistd.h>

extern PyType_Spec arena_spec;

static PyObject *native_arena_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    if (!PyArg_ParseTuple(args, "i", &size)) return NULL;
    return PyLong_FromSize_t(arena_bytes(size));
}

static PyObject *native_snapshot(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *source;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "O&n", to_address, &source, &bytes)) return NULL;
    return PyBytes_FromStringAndSize(source, bytes);
}

static PyObject *native_reduce(PyObject *Py_UNUSED(module), PyObject *args) {
    char *target;
    PyObject *payloads;
    struct reduction how;
    if (!PyArg_ParseTuple(args, "O&O!O&", to_address, &target, &PyList_Type, &payloads,
                          to_reduction, &how))
        return NULL;
    Py_ssize_t count = PyList_Size(payloads), bytes = 0;
    const char *inputs[MAX_RANKS];
    bool valid = count > 0 && count <= MAX_RANKS;
    for (Py_ssize_t i = 0, own; valid && i < count; i++) {
        if (PyBytes_AsStringAndSize(PyList_GetItem(payloads, i), (char **)&inputs[i], &own))
            return NULL;
        valid = i == 0 || own == bytes;
        bytes = own;
    }
    if (!valid) return PyErr_Format(PyExc_ValueError, "expected a payload of one size per rank");
    how.run(&how, target, inputs, (int)count, (size_t)bytes);
    Py_RETURN_NONE;
}

static PyObject *native_fold(PyObject *Py_UNUSED(module), PyObject *args) {
    char *target;
    PyObject *addresses;
    Py_ssize_t bytes;
    struct reduction how;
    if (!PyArg_ParseTuple(args, "O&O!nO&", to_address, &target, &PyList_Type, &addresses, &bytes,
                          to_reduction, &how))
        return NULL;
    const int count = (int)PyList_Size(addresses);
    if (!count || bytes < 0) return PyErr_Format(PyExc_ValueError, "there is nothing to fold");
    const char **inputs = PyMem_Malloc((size_t)count * sizeof *inputs);
    if (!inputs) return PyErr_NoMemory();
    for (int i = 0; i < count && to_address(PyList_GetItem(addresses, i), &inputs[i]);) i++;
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        how.run(&how, target, inputs, count, (size_t)bytes);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(inputs);
    if (PyErr_Occurred()) return NULL;
    Py_RETURN_NONE;
}

static PyObject *native_view(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { WRITABLE = 0x200 }; /* PyBUF_WRITE, which the limited API names only from 3.11 */
    char *data;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "O&n", to_address, &data, &bytes)) return NULL;
    return PyMemoryView_FromMemory(data, bytes, WRITABLE);
}

static PyObject *native_prefer_huge_pages(PyObject *Py_UNUSED(module), PyObject *args) {
    char *data;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "O&n", to_address, &data, &bytes)) return NULL;
    const size_t into_page = (uintptr_t)data % (size_t)getpagesize();
    madvise(data - into_page, (size_t)bytes + into_page, MADV_HUGEPAGE); /* only advice */
    Py_RETURN_NONE;
}

static PyObject *native_fingerprint(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *data;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "O&n", to_address, &data, &bytes)) return NULL;
    return PyLong_FromUnsignedLongLong(fingerprint(data, (size_t)bytes));
}

#define FUNCTION(name) {#name, native_##name, METH_VARARGS, NULL}

static PyMethodDef functions[] = {
    FUNCTION(arena_bytes), FUNCTION(snapshot), FUNCTION(reduce), FUNCTION(fingerprint),
    FUNCTION(fold),        FUNCTION(view),     FUNCTION(prefer_huge_pages),
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "hvdbind._native", .m_size = -1, .m_methods = functions,
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, MAX_RECORD_BYTES) ||
                   PyModule_AddObject(module, "Arena", PyType_FromSpec(&arena_spec))))
        Py_CLEAR(module);
    return module;
}
