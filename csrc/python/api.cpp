#include "python/api.h"

#include <climits>

namespace hvdbind::python {

void raise(PyObject* type, const char* message) {
    PyErr_SetString(type, message);
    throw Raised();
}

Caught::Caught() {
    PyObject* type = nullptr;
    PyObject* value = nullptr;
    PyObject* traceback = nullptr;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback != nullptr) PyException_SetTraceback(value, traceback);
    Py_DecRef(type);
    Py_DecRef(traceback);
    value_ = Ref::take(value);
}

void Caught::raise_again() const {
    PyErr_Restore(PyObject_Type(value_), Ref(value_).release(), PyException_GetTraceback(value_));
    throw Raised();
}

Ref text(View value) {
    const auto size = static_cast<Py_ssize_t>(value.size());
    if (PyObject* decoded = PyUnicode_DecodeUTF8(value.data(), size, "surrogatepass"))
        return Ref::take(decoded);
    PyErr_Clear();
    return Ref::take(PyUnicode_DecodeUTF8(value.data(), size, "replace"));
}

Ref bytes(View value) {
    return Ref::take(
        PyBytes_FromStringAndSize(value.data(), static_cast<Py_ssize_t>(value.size())));
}

Ref memory_view(const char* address, size_t size) {
    constexpr int WRITABLE = 0x200;  // PyBUF_WRITE, which the limited API names only from 3.11
    return Ref::take(PyMemoryView_FromMemory(const_cast<char*>(address),
                                             static_cast<Py_ssize_t>(size), WRITABLE));
}

Ref tuple(std::initializer_list<Ref> items) {
    Ref made = Ref::take(PyTuple_New(static_cast<Py_ssize_t>(items.size())));
    Py_ssize_t index = 0;
    for (Ref each : items) PyTuple_SetItem(made, index++, each.release());
    return made;
}

Ref record(std::initializer_list<std::pair<const char*, Ref>> fields) {
    static PyObject* type = nullptr;
    if (type == nullptr)
        type = attribute(Ref::take(PyImport_ImportModule("types")), "SimpleNamespace").release();
    Ref made = call(type);
    for (const auto& [name, value] : fields)
        if (PyObject_SetAttrString(made, name, value) != 0) throw Raised();
    return made;
}

int to_int(PyObject* object) {
    const int64_t value = to_integer(object);
    if (value < INT_MIN || value > INT_MAX) raise(PyExc_OverflowError, "a number is too large");
    return static_cast<int>(value);
}

size_t to_size(PyObject* object) {
    const int64_t value = to_integer(object);
    if (value < 0) raise(PyExc_ValueError, "a size is negative");
    return static_cast<size_t>(value);
}

double to_real(PyObject* object) {
    const double value = PyFloat_AsDouble(object);
    if (value == -1 && PyErr_Occurred() != nullptr) throw Raised();
    return value;
}

View to_view(PyObject* bytes) {
    char* data = nullptr;
    Py_ssize_t size = 0;
    if (PyBytes_AsStringAndSize(bytes, &data, &size) != 0) throw Raised();
    return {data, static_cast<size_t>(size)};
}

Ref to_utf8(PyObject* text) {
    if (PyObject* encoded = PyUnicode_AsUTF8String(text)) return Ref::take(encoded);
    PyErr_Clear();
    return Ref::take(PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass"));
}

}  // namespace hvdbind::python
