// What the rest of the core needs of an hvdbind._native.Dispatcher. The GIL guards all of it.
#pragma once

#include "python/operation.h"

namespace hvdbind::python {

// The plan for a form, and the series that names its ops.
struct Planned {
    Ref plan;
    Ref names;

    // One that is named and has yet to start. Given no `name`, it takes the next number.
    Handle next_op(PyObject* name) const;
};

// There is none if the dispatcher has forgotten it.
std::optional<Planned> find_plan(PyObject* dispatcher, View form);

}  // namespace hvdbind::python
