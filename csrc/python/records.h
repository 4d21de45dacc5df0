// The core's records as Python's objects, and back. A set of ranks is an int, with a bit for each.
#pragma once

#include "engine/engine.h"
#include "python/api.h"

namespace hvdbind::python {

Ref to_python(const Ranks& ranks);
Ref to_python(const Label& label);
Ref to_python(const Fault& fault);
Ref to_python(const Share& share);
Ref to_python(const Record& record);
Ref to_python(const Survey& survey);
Ref to_python(Serial serial);

template <class T>
Ref to_python(const std::vector<T>& items) {
    return list(items, [](const T& each) { return to_python(each); });
}

template <class T>
Ref to_python(const std::optional<T>& value) {
    return value ? to_python(*value) : none();
}

Ranks to_ranks(PyObject* mask);
Kind to_kind(PyObject* name);
Dtype to_dtype(PyObject* name);
Reduction to_reduction(PyObject* fields);

}  // namespace hvdbind::python
