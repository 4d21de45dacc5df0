// The one handler that XLA calls, from any thread, through its plain C interface.
//
// The structures are those of xla/ffi/api/c_api.h. They hold from version 0.1 of the interface, and
// stop at the last field that we use. A call has one attribute, which is its instruction. Its first
// operand and its first result are a token, which keeps the calls in the program's order.
//
// Python carries out a call. For messages it may answer with a shortcut, by which the core repeats
// the call alone for as long as the dispatcher has the plans.
#include <sys/mman.h>
#include <unistd.h>

#include <array>

#include "python/dispatcher.h"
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

constexpr Py_ssize_t MOST_SHORTCUTS = 4096;

// The fields of an ffi.Shortcut.
enum Field : uint8_t { DISPATCHER, SENDING, RECEIVING, NAME, NBYTES, HEADER, CHECK_HEADER };

PyObject* shortcuts() {
    static PyObject* const by_form = Ref::take(PyDict_New()).release();
    return by_form;
}

// The instruction, and the dtype and shape of each buffer.
Ref form_of(const xla::Frame& frame, View instruction) {
    static Bytes form;  // the GIL guards it
    form.clear();
    put_text(form, instruction);
    for (const xla::Buffers* buffers : {&frame.operands, &frame.results}) {
        for (int64_t i = 1; i < buffers->count; i++) {
            const xla::Buffer& buffer = *buffers->items[i];
            put_number(form, buffer.dtype);
            put_number(form, buffer.rank);
            for (int64_t axis = 0; axis < buffer.rank; axis++)
                put_number(form, buffer.dimensions[axis]);
        }
    }
    return bytes(form);
}

// XLA often gives a large result new memory. Its pages would fault one by one, and each rank's in
// turn while its peer waits, so all ranks ask for theirs at once beforehand. It is only advice.
void ask_for_pages(char* memory, size_t nbytes) {
    constexpr size_t FROM_BYTES = 128 << 10;
    constexpr size_t HUGE_FROM_BYTES = 4 << 20;
    constexpr int POPULATE_WRITE = 23;  // since Linux 5.14, and so missing from older headers
    if (nbytes < FROM_BYTES) return;
    const auto page = static_cast<size_t>(getpagesize());
    char* const first = memory + (page - reinterpret_cast<uintptr_t>(memory) % page);
    const size_t whole_pages = (nbytes / page - 1) * page;
    unsigned char presence = 0;
    if (mincore(first + whole_pages - page, page, &presence) != 0 || (presence & 1) != 0) return;
    without_gil([&] {
        if (nbytes >= HUGE_FROM_BYTES) madvise(first, whole_pages, MADV_HUGEPAGE);
        return madvise(first, whole_pages, POPULATE_WRITE);
    });
}

// Returns false, and has started nothing, if a plan is gone. After an error the handles abandon
// what is in flight, so that nothing touches XLA's memory later.
bool take_shortcut(PyObject* shortcut, const xla::Frame& frame) {
    const size_t nbytes = to_size(item(shortcut, NBYTES));
    const auto memory = [](const xla::Buffers& buffers) {
        return static_cast<char*>(buffers.items[1]->data);
    };
    if (frame.results.count > 1) ask_for_pages(memory(frame.results), nbytes);
    const auto has = [&](Field field) { return item(shortcut, field) != Py_None; };
    const auto plan_for = [&](Field way) {
        return has(way) ? find_plan(item(shortcut, DISPATCHER), to_view(item(shortcut, way)))
                        : std::nullopt;
    };
    const std::optional<Planned> send = plan_for(SENDING);
    const std::optional<Planned> recv = plan_for(RECEIVING);
    if (send.has_value() != has(SENDING) || recv.has_value() != has(RECEIVING)) return false;
    PyObject* const name = has(NAME) ? item(shortcut, NAME) : nullptr;
    std::optional<Handle> sending;
    std::optional<Handle> receiving;
    if (send) sending.emplace(send->next_op(name))->start_in(memory(frame.operands), nbytes);
    if (recv) receiving.emplace(recv->next_op(name))->start_in(memory(frame.results), nbytes);
    if (sending) (*sending)->await_end();
    if (receiving) {
        (*receiving)->await_end();
        if (const View header = (*receiving)->root_header();
            header != to_view(item(shortcut, HEADER)))
            call(item(shortcut, CHECK_HEADER), text(header));
    } else if (frame.results.count > 1) {
        std::fill_n(memory(frame.results), nbytes, 0);
    }
    return true;
}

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

Ref carry_out(const xla::Frame& frame) {
    const xla::Text& attribute = *frame.attributes.items[0];
    const View instruction(attribute.data, attribute.length);
    const Ref form = form_of(frame, instruction);
    if (PyObject* known = PyDict_GetItem(shortcuts(), form))
        if (take_shortcut(Ref::to(known), frame)) return none();
    const Ref shortcut = call(given.run, bytes(instruction), without_token(frame.operands),
                              without_token(frame.results));
    if (shortcut == Py_None) return none();
    if (PyDict_Size(shortcuts()) >= MOST_SHORTCUTS) PyDict_Clear(shortcuts());
    if (PyDict_SetItem(shortcuts(), form, shortcut) != 0) throw Raised();
    return none();
}

// Python would make a state for one of XLA's threads in each call, and free it again.
void keep_thread_state() {
    thread_local bool is_kept = false;
    if (!std::exchange(is_kept, true)) PyGILState_Ensure();
}

void* handle(const xla::Frame* frame) {
    const auto* query = static_cast<const xla::Extension*>(frame->header.extension);
    if (query != nullptr && query->type == xla::METADATA_QUERY) {
        query->metadata->version = frame->api != nullptr ? frame->api->version : xla::FIRST_VERSION;
        query->metadata->traits = 0;
        return nullptr;
    }
    return with_gil([&]() -> void* {
        keep_thread_state();
        PyObject* result = guarded([&] { return carry_out(*frame); });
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
