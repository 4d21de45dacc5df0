// The one handler that XLA calls, from any thread, through its plain C interface.
//
// The structures are those of xla/ffi/api/c_api.h. They hold from version 0.1 of the interface, and
// stop at the last field that we use. A call has one attribute, which is its instruction. Its first
// operand and its first result are a token, which keeps the calls in the program's order.
#include <array>

#include "python/types.h"

namespace hvdbind::python {
namespace {

namespace xla {

struct Header {
    size_t struct_size;
    void* extension;
};

struct Version {
    Header header;
    int major;
    int minor;
};

struct Text {
    const char* data;
    size_t length;
};

struct Error {
    Header header;
    const char* message;
    int code;
};

struct Api {
    Header header;
    Version version;
    void* internal;
    void* (*create_error)(Error*);
    void* read_error;
    void* destroy_error;
    void* (*register_handler)(void*);
};

struct Buffer {
    Header header;
    int dtype;
    void* data;
    int64_t rank;
    const int64_t* dimensions;
};

struct Buffers {
    Header header;
    int64_t count;
    void* types;
    const Buffer* const* items;
};

struct Attributes {
    Header header;
    int64_t count;
    void* types;
    void* names;
    const Text* const* items;
};

struct Frame {
    Header header;
    const Api* api;
    void* context;
    int stage;
    Buffers operands;
    Buffers results;
    Attributes attributes;
};

struct Metadata {
    size_t struct_size;
    Version version;
    uint32_t traits;
};

struct Extension {
    size_t struct_size;
    int type;
    void* next;
    Metadata* metadata;
};

// It has a handler for each stage of a call, of which version 0.4 added a fifth.
template <size_t STAGES>
struct Registration {
    Header header;
    Text name;
    Text platform;
    std::array<void*, STAGES> handlers;
    uint32_t traits;
};

constexpr Version FIRST_VERSION{{sizeof(Version), nullptr}, 0, 1};  // whose query does not name it
constexpr int METADATA_QUERY = 1;
constexpr size_t EXECUTE_STAGE = 3;
constexpr int INTERNAL_ERROR = 13;

}  // namespace xla

// What `xla_handler` was given. They are never freed, as XLA keeps the handler for good.
struct {
    PyObject* run = nullptr;
    PyObject* status_of = nullptr;
    PyObject* buffer_type = nullptr;
    PyObject* dtypes = nullptr;
} given;

// It fills each record in directly, since a named tuple's constructor is written in Python.
Ref without_token(const xla::Buffers& buffers) {
    Ref made = Ref::take(PyList_New(buffers.count - 1));
    for (int64_t i = 1; i < buffers.count; i++) {
        const xla::Buffer& buffer = *buffers.items[i];
        Ref shape = Ref::take(PyTuple_New(buffer.rank));
        for (int64_t axis = 0; axis < buffer.rank; axis++)
            PyTuple_SetItem(shape, axis, number(buffer.dimensions[axis]).release());
        std::array fields{Ref::take(PyObject_GetItem(given.dtypes, number(buffer.dtype))), shape,
                          Ref::take(PyLong_FromVoidPtr(buffer.data)), none()};
        Ref record = Ref::take(
            PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(given.buffer_type), fields.size()));
        for (size_t field = 0; field < fields.size(); field++)
            PyTuple_SetItem(record, static_cast<Py_ssize_t>(field), fields[field].release());
        PyList_SetItem(made, i - 1, record.release());
    }
    return made;
}

void* new_error(const xla::Frame& frame) {
    xla::Error error{
        {sizeof error, nullptr}, "hvdbind could not word an error", xla::INTERNAL_ERROR};
    Ref status;
    try {
        status = call(given.status_of, Caught().value());
        error.code = to_int(item(status, 0));
        error.message = to_view(item(status, 1)).data();
    } catch (const Raised&) {
        PyErr_Clear();
    }
    return frame.api->create_error(&error);
}

void* handle(const xla::Frame* frame) {
    const auto* query = static_cast<const xla::Extension*>(frame->header.extension);
    if (query != nullptr && query->type == xla::METADATA_QUERY) {
        query->metadata->version = frame->api != nullptr ? frame->api->version : xla::FIRST_VERSION;
        query->metadata->traits = 0;
        return nullptr;
    }
    return with_gil([&]() -> void* {
        const xla::Text& instruction = *frame->attributes.items[0];
        PyObject* result = guarded([&] {
            return call(given.run, bytes({instruction.data, instruction.length}),
                        without_token(frame->operands), without_token(frame->results));
        });
        Py_DecRef(result);
        return result != nullptr ? nullptr : new_error(*frame);
    });
}

Ref xla_handler(Arguments arguments) {
    given = {Ref::to(arguments[0]).release(), Ref::to(arguments[1]).release(),
             Ref::to(arguments[2]).release(), Ref::to(arguments[3]).release()};
    return Ref::take(PyLong_FromVoidPtr(reinterpret_cast<void*>(handle)));
}

template <size_t STAGES>
bool register_with(const xla::Api& api, View name, View platform) {
    xla::Registration<STAGES> registration{{sizeof registration, nullptr},
                                           {name.data(), name.size()},
                                           {platform.data(), platform.size()},
                                           {},
                                           0};
    registration.handlers[xla::EXECUTE_STAGE] = reinterpret_cast<void*>(handle);
    return api.register_handler(&registration) == nullptr;
}

Ref register_xla_handler(Arguments arguments) {
    const auto& api = *reinterpret_cast<const xla::Api*>(to_address(arguments[0]));
    const bool has_fifth_stage = api.version.major > 0 || api.version.minor >= 4;
    const auto add = has_fifth_stage ? register_with<5> : register_with<4>;
    return boolean(add(api, to_view(arguments[1]), to_view(arguments[2])));
}

}  // namespace

void add_xla_handler(PyObject* module) {
    static std::array functions{define<xla_handler>("xla_handler"),
                                define<register_xla_handler>("register_xla_handler"),
                                PyMethodDef{}};
    if (PyModule_AddFunctions(module, functions.data()) != 0) throw Raised();
}

}  // namespace hvdbind::python
