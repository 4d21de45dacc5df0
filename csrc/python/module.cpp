// hvdbind._native, and its plain functions. hvdbind/_native.pyi documents the interface.
#include <sys/mman.h>
#include <sys/syscall.h>

#include "base/arena.h"
#include "control/tree.h"
#include "python/records.h"
#include "python/types.h"

namespace hvdbind::python {
namespace {

Ref arena_bytes(Arguments arguments) { return number(Arena::bytes_for(to_int(arguments[0]))); }

// A Python that was built against an old glibc has no os.memfd_create.
Ref memory_file(Arguments /*arguments*/) {
    constexpr int CLOSE_ON_EXEC = 1;  // MFD_CLOEXEC, which that glibc lacks too
    const long fd = syscall(SYS_memfd_create, "hvdbind", CLOSE_ON_EXEC);
    if (fd < 0) throw std::system_error(errno, std::generic_category());
    return number(fd);
}

Ref view(Arguments arguments) {
    return memory_view(to_address(arguments[0]), to_size(arguments[1]));
}

// The start of the structure that NumPy documents as its array interface for C.
struct ArrayInterface {
    int two;
    int dimensions;
    char type_kind;
    int item_bytes;
    int flags;
    void* shape;
    void* strides;
    void* data;
};

Ref array_address(Arguments arguments) {
    static const Name ARRAY_STRUCT("__array_struct__");
    const Ref capsule = attribute(arguments[0], ARRAY_STRUCT);
    const auto* array = static_cast<ArrayInterface*>(PyCapsule_GetPointer(capsule, nullptr));
    if (array == nullptr) throw Raised();
    return Ref::take(PyLong_FromVoidPtr(array->data));
}

Ref prefer_huge_pages(Arguments arguments) {
    char* data = to_address(arguments[0]);
    const size_t into_page = reinterpret_cast<uintptr_t>(data) % static_cast<size_t>(getpagesize());
    madvise(data - into_page, to_size(arguments[1]) + into_page,
            MADV_HUGEPAGE);  // it is only advice
    return none();
}

Ref fingerprint_of(Arguments arguments) {
    const char* data = to_address(arguments[0]);
    return number(inspect(Dtype::uint8, data, to_size(arguments[1]), nullptr, 1).checksum);
}

Ref fold_at(Arguments arguments) {
    const std::vector<char*> inputs = to_vector(arguments[1], to_address);
    const Reduction how = to_reduction(arguments[3]);
    if (inputs.empty() || !how.can_fold()) raise(PyExc_ValueError, "there is no kernel for that");
    fold(how, to_address(arguments[0]), inputs.data(), inputs.size(), to_size(arguments[2]));
    return none();
}

Ref read_running_seconds(Arguments /*arguments*/) { return real(running_seconds()); }

Ref make_module() {
    static std::array functions{
        define<arena_bytes>("arena_bytes"),
        define<memory_file>("memory_file"),
        define<view>("view"),
        define<array_address>("array_address"),
        define<prefer_huge_pages>("prefer_huge_pages"),
        define<fingerprint_of>("fingerprint"),
        define<fold_at>("fold"),
        define<read_running_seconds>("running_seconds"),
        PyMethodDef{},
    };
    static PyModuleDef definition{PyModuleDef_HEAD_INIT,
                                  "hvdbind._native",
                                  nullptr,
                                  -1,
                                  functions.data(),
                                  nullptr,
                                  nullptr,
                                  nullptr,
                                  nullptr};
    Ref module = Ref::take(PyModule_Create(&definition));
    add_to(module, "FAN_OUT", number(FAN_OUT));
    add_to(module, "KINDS", as_tuple(list(KIND_NAMES, text)));
    add_to(module, "MOST_RANKS_ON_A_HOST", number(MOST_RANKS_ON_A_HOST));
    add_to(module, "NAME_TAKEN_SECONDS", real(NAME_TAKEN_SECONDS));
    for (const auto add : {add_engine, add_operations, add_dispatcher, add_handles,
                           add_torch_reader, add_bucket, add_board, add_relay, add_xla_handler})
        add(module);
    return module;
}

}  // namespace
}  // namespace hvdbind::python

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): Python looks for it
PyMODINIT_FUNC PyInit__native() { return hvdbind::python::guarded(hvdbind::python::make_module); }
