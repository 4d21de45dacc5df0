// Python's limited API, as C++ would have it. All of it needs the GIL, except `with_gil`.
//
// A wheel that is built on the newest Python must also run on the oldest. Py_LIMITED_API does not
// see to that by itself, in two ways:
// - From 3.12 the macros assume that None and its like are immortal, and take no reference to them.
//   So references are counted here by functions, which belong to the Python that is running.
// - From 3.13 PY_SSIZE_T_CLEAN no longer picks the functions that older Pythons need for a length
//   in a format, as in "y#". So nothing here uses a format.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <initializer_list>
#include <string>
#include <type_traits>
#include <vector>

#include "base/bytes.h"
#include "base/on_exit.h"

#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_INCREF
#undef Py_XINCREF
#undef Py_DECREF
#undef Py_XDECREF
#undef Py_CLEAR
#pragma GCC poison Py_RETURN_NONE Py_RETURN_TRUE Py_RETURN_FALSE
#pragma GCC poison Py_INCREF Py_XINCREF Py_DECREF Py_XDECREF Py_CLEAR

namespace hvdbind::python {

// Python has an exception set.
struct Raised : std::exception {};

[[noreturn]] void raise(PyObject* type, const char* message);

// An owned reference, or none.
class Ref {
  public:
    Ref() = default;
    Ref(const Ref& other) : object_(other.object_) { Py_IncRef(object_); }
    Ref(Ref&& other) noexcept : object_(other.release()) {}
    Ref& operator=(Ref other) noexcept {
        std::swap(object_, other.object_);
        return *this;
    }
    ~Ref() {
        if (object_ != nullptr) Py_DecRef(object_);
    }

    // Takes what a function of the API has returned, which is null if it has raised.
    static Ref take(PyObject* object) {
        if (object == nullptr) throw Raised();
        return Ref(object);
    }

    static Ref to(PyObject* object) {
        Py_IncRef(object);
        return take(object);
    }

    operator PyObject*() const { return object_; }
    PyObject* release() { return std::exchange(object_, nullptr); }

  private:
    explicit Ref(PyObject* object) : object_(object) {}

    PyObject* object_ = nullptr;
};

// The exception that is set, which this takes out of Python's hands.
class Caught {
  public:
    Caught();
    PyObject* value() const { return value_; }
    bool is(PyObject* type) const { return PyErr_GivenExceptionMatches(value_, type) != 0; }
    [[noreturn]] void raise_again() const;

  private:
    Ref value_;
};

// An older Python ends a thread that wants the GIL while it shuts down, by unwinding its stack. Our
// destructors would then run without the GIL, so the thread sleeps instead, as in newer ones.
template <class Call>
auto or_sleep_for_ever(Call call) {
    bool is_unwinding = true;
    const OnExit guard([&] {
        while (is_unwinding) pause();  // NOLINT(bugprone-infinite-loop)
    });
    auto result = call();
    is_unwinding = false;
    return result;
}

template <class Work>
auto without_gil(Work work) {
    PyThreadState* thread = PyEval_SaveThread();
    const auto restore = [&] {
        or_sleep_for_ever([&] { return PyEval_RestoreThread(thread), 0; });
    };
    std::exception_ptr error;
    decltype(work()) result{};
    try {
        result = work();
    } catch (const std::exception&) {
        error = std::current_exception();
    }
    restore();
    if (error) std::rethrow_exception(error);
    return result;
}

// For any thread, whether it has the GIL or not.
template <class Work>
auto with_gil(Work work) {
    const PyGILState_STATE state = or_sleep_for_ever(PyGILState_Ensure);
    const OnExit release([state] { PyGILState_Release(state); });
    return work();
}

// The name of an attribute, which is made once and never freed.
class Name {
  public:
    constexpr explicit Name(const char* text) noexcept : text_(text) {}

    operator PyObject*() const {
        if (object_ == nullptr) object_ = Ref::take(PyUnicode_InternFromString(text_)).release();
        return object_;
    }

  private:
    const char* text_;
    mutable PyObject* object_ = nullptr;
};

inline Ref attribute(PyObject* object, PyObject* name) {
    return Ref::take(PyObject_GetAttr(object, name));
}
inline Ref attribute(PyObject* object, const char* name) {
    return Ref::take(PyObject_GetAttrString(object, name));
}

template <class... Objects>
Ref call(PyObject* callable, const Objects&... arguments) {
    return Ref::take(or_sleep_for_ever([&] {
        return PyObject_CallFunctionObjArgs(callable, static_cast<PyObject*>(arguments)...,
                                            nullptr);
    }));
}

template <class... Objects>
Ref call_method(PyObject* object, PyObject* name, const Objects&... arguments) {
    return Ref::take(or_sleep_for_ever([&] {
        return PyObject_CallMethodObjArgs(object, name, static_cast<PyObject*>(arguments)...,
                                          nullptr);
    }));
}

template <class... Objects>
Ref call_method(PyObject* object, const char* name, const Objects&... arguments) {
    return call(attribute(object, name), arguments...);
}

// From C++ to Python. Texts may hold lone surrogates, and those from other processes anything.

inline Ref none() { return Ref::to(Py_None); }
inline Ref boolean(bool value) { return Ref::to(value ? Py_True : Py_False); }
inline Ref real(double value) { return Ref::take(PyFloat_FromDouble(value)); }
Ref text(View value);
Ref bytes(View value);
Ref memory_view(const char* address, size_t size);

template <class Integer>
Ref number(Integer value) {
    if constexpr (std::is_signed_v<Integer>) return Ref::take(PyLong_FromLongLong(value));
    return Ref::take(PyLong_FromUnsignedLongLong(static_cast<uint64_t>(value)));
}

template <class Items, class Convert>
Ref list(const Items& items, Convert convert) {
    Ref made = Ref::take(PyList_New(static_cast<Py_ssize_t>(items.size())));
    Py_ssize_t index = 0;
    for (auto&& item : items) PyList_SetItem(made, index++, convert(item).release());
    return made;
}

template <class Integers>
Ref numbers(const Integers& values) {
    return list(values, [](auto value) { return number(value); });
}

Ref tuple(std::initializer_list<Ref> items);
inline Ref as_tuple(PyObject* sequence) { return Ref::take(PySequence_Tuple(sequence)); }

// An object that has those attributes.
Ref record(std::initializer_list<std::pair<const char*, Ref>> fields);

// From Python to C++.

inline bool is_true(PyObject* object) {
    const int truth = object == Py_True ? 1 : object == Py_False ? 0 : PyObject_IsTrue(object);
    if (truth < 0) throw Raised();
    return truth != 0;
}

inline int64_t to_integer(PyObject* object) {
    const int64_t value = PyLong_AsLongLong(object);
    if (value == -1 && PyErr_Occurred() != nullptr) throw Raised();
    return value;
}

inline char* to_address(PyObject* object) {
    void* address = PyLong_AsVoidPtr(object);
    if (address == nullptr && PyErr_Occurred() != nullptr) throw Raised();
    return static_cast<char*>(address);
}

int to_int(PyObject* object);
size_t to_size(PyObject* object);
double to_real(PyObject* object);
View to_view(PyObject* bytes);  // which is valid for as long as the object
Ref to_utf8(PyObject* text);
inline std::string to_string(PyObject* text) { return std::string(to_view(to_utf8(text))); }

// Of a tuple. The reference is borrowed.
inline PyObject* item(PyObject* tuple, size_t index) {
    PyObject* found = PyTuple_GetItem(tuple, static_cast<Py_ssize_t>(index));
    if (found == nullptr) throw Raised();
    return found;
}

inline size_t length(PyObject* sequence) {
    const Py_ssize_t size = PyObject_Size(sequence);
    if (size < 0) throw Raised();
    return static_cast<size_t>(size);
}

template <class Convert>
auto to_vector(PyObject* sequence, Convert convert) {
    const Ref items = as_tuple(sequence);
    std::vector<decltype(convert(sequence))> converted;
    for (size_t i = 0, size = length(items); i < size; i++)
        converted.push_back(convert(item(items, i)));
    return converted;
}

}  // namespace hvdbind::python
