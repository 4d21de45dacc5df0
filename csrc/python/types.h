// Makes Python types and functions of C++ ones. hvdbind/_native.pyi documents what they all do.
#pragma once

#include <system_error>

#include "python/api.h"

namespace hvdbind::python {

// The positional arguments of a call.
class Arguments {
  public:
    Arguments(PyObject* const* items, size_t count) : items_(items), count_(count) {}

    PyObject* operator[](size_t index) const {
        if (index >= count_) raise(PyExc_TypeError, "an argument is missing");
        return items_[index];
    }

    // One that is false if it is left out.
    bool flag(size_t index) const { return index < count_ && is_true(items_[index]); }

  private:
    PyObject* const* items_;
    size_t count_;
};

// Turns C++'s exceptions into Python's.
template <class Work>
PyObject* guarded(Work work) {
    try {
        return work().release();
    } catch (const Raised&) {  // NOLINT(bugprone-empty-catch): it is set already
    } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
    } catch (const std::system_error& error) {
        errno = error.code().value();
        PyErr_SetFromErrno(PyExc_OSError);
    } catch (const std::exception& error) {
        PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
}

// A Python object that holds a T.
template <class T>
struct Object {
    PyObject head;
    T value;

    static inline PyTypeObject* type = nullptr;

    static bool is_one(PyObject* object) { return Py_TYPE(object) == type; }

    static T& of(PyObject* object) {
        if (!is_one(object)) raise(PyExc_TypeError, "an argument has the wrong type");
        return reinterpret_cast<Object*>(object)->value;
    }

    static Ref holding(const T& value) {
        return Ref::to(reinterpret_cast<PyObject*>(const_cast<char*>(
            reinterpret_cast<const char*>(&value) - round_up(sizeof(PyObject), alignof(T)))));
    }

    template <class... Values>
    static Ref make(Values&&... values) {
        PyObject* object = Ref::take(PyType_GenericAlloc(type, 0)).release();
        try {
            new (&reinterpret_cast<Object*>(object)->value) T(std::forward<Values>(values)...);
        } catch (const std::exception&) {
            free(object);
            throw;
        }
        return Ref::take(object);
    }

    static PyObject* construct(PyTypeObject* /*type*/, PyObject* arguments,
                               PyObject* /*keywords*/) {
        return guarded([&]() -> Ref {
            if constexpr (std::is_constructible_v<T, Arguments>) {
                const auto items = to_vector(arguments, [](PyObject* each) { return each; });
                return make(Arguments(items.data(), items.size()));
            }
            raise(PyExc_TypeError, "only the engine makes these");
        });
    }

    static void destroy(PyObject* object) {
        reinterpret_cast<Object*>(object)->value.~T();
        free(object);
    }

  private:
    static void free(PyObject* object) {
        PyObject_Free(object);
        Py_DecRef(reinterpret_cast<PyObject*>(type));
    }
};

template <class T>
T* owner_of(Ref (T::*)(Arguments));
template <class T>
T* owner_of(Ref (T::*)(Arguments) const);

// Takes a function, or a method of a T. Either gets its Arguments and returns a Ref.
template <auto Function>
PyMethodDef define(const char* name) noexcept {
    // METH_FASTCALL, which is the same in 3.9, though the limited API names it only from 3.10.
    constexpr int FAST_CALL = 0x80;
    PyObject* (*entry)(PyObject*, PyObject* const*, Py_ssize_t) =
        []([[maybe_unused]] PyObject* self, PyObject* const* items, Py_ssize_t count) {
            return guarded([&] {
                const Arguments arguments(items, static_cast<size_t>(count));
                if constexpr (std::is_member_function_pointer_v<decltype(Function)>) {
                    using T = std::remove_pointer_t<decltype(owner_of(Function))>;
                    return (Object<T>::of(self).*Function)(arguments);
                } else {
                    return Function(arguments);
                }
            });
        };
    return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(entry)), FAST_CALL,
            nullptr};
}

inline void add_to(PyObject* module, const char* name, const Ref& value) {
    if (PyObject_SetAttrString(module, name, value) != 0) throw Raised();
}

// `name` is the full one. Call it once for each T.
template <class T>
void add_type(PyObject* module, const char* name, std::initializer_list<PyMethodDef> methods) {
    static auto* const table = new std::vector<PyMethodDef>(methods);  // which Python keeps using
    table->push_back({});
    std::vector<PyType_Slot> slots{{Py_tp_new, reinterpret_cast<void*>(Object<T>::construct)},
                                   {Py_tp_dealloc, reinterpret_cast<void*>(Object<T>::destroy)},
                                   {Py_tp_methods, table->data()},
                                   {0, nullptr}};
    PyType_Spec spec{name, sizeof(Object<T>), 0, Py_TPFLAGS_DEFAULT, slots.data()};
    Ref type = Ref::take(PyType_FromSpec(&spec));
    add_to(module, std::strrchr(name, '.') + 1, type);
    Object<T>::type = reinterpret_cast<PyTypeObject*>(type.release());
}

// Each file adds its own.
void add_engine(PyObject* module);
void add_operations(PyObject* module);
void add_dispatcher(PyObject* module);
void add_handles(PyObject* module);
void add_torch_reader(PyObject* module);
void add_bucket(PyObject* module);
void add_board(PyObject* module);
void add_relay(PyObject* module);
void add_xla_handler(PyObject* module);

}  // namespace hvdbind::python
