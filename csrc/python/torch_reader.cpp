#include "python/torch_reader.h"

namespace hvdbind::python {
namespace {

const Name CDATA("_cdata");
const Name DATA_PTR("data_ptr");
const Name DTYPE("dtype");
const Name IS_CONJ("is_conj");
const Name IS_CONTIGUOUS("is_contiguous");
const Name IS_CPU("is_cpu");
const Name IS_NEG("is_neg");
const Name NEW_EMPTY("new_empty");
const Name SHAPE("shape");
const Name UNTYPED_STORAGE("untyped_storage");

bool is_among(const void* object, const std::vector<Ref>& objects) {
    return std::any_of(objects.begin(), objects.end(),
                       [&](PyObject* each) { return each == object; });
}

}  // namespace

TorchReader::TorchReader(Arguments arguments)
    : types_(to_vector(arguments[0], Ref::to)),
      complex_dtypes_(to_vector(arguments[1], Ref::to)),
      note_writes_(Ref::to(arguments[2])),
      large_bytes_(to_size(arguments[3])),
      address_offset_(to_size(item(arguments[4], 0))),
      size_offset_(to_size(item(arguments[4], 1))) {}

// A tensor that is not dense raises when it is asked for its address, and the adapter then says
// why.
char* TorchReader::read(PyObject* tensor, Bytes& form) const {
    if (!is_among(Py_TYPE(tensor), types_) || attribute(tensor, IS_CPU) != Py_True) return nullptr;
    char* address = address_of(tensor);
    if (address == nullptr || call_method(tensor, IS_CONTIGUOUS) != Py_True) return nullptr;
    const Ref dtype = attribute(tensor, DTYPE);  // of which there is one object for each
    if (is_among(dtype, complex_dtypes_) && call_method(tensor, IS_CONJ) != Py_False)
        return nullptr;
    if (call_method(tensor, IS_NEG) != Py_False) return nullptr;
    const Ref shape = attribute(tensor, SHAPE);
    const auto dimensions = static_cast<size_t>(PyTuple_Size(shape));
    put_plain(form, reinterpret_cast<uintptr_t>(static_cast<PyObject*>(dtype)));
    put_plain(form, dimensions);
    for (size_t i = 0; i < dimensions; i++) put_plain(form, to_integer(item(shape, i)));
    return address;
}

Ref TorchReader::storage_of(PyObject* tensor) { return call_method(tensor, UNTYPED_STORAGE); }

char* TorchReader::address_of(PyObject* tensor) {
    return to_address(call_method(tensor, DATA_PTR));
}

StorageWatch TorchReader::watch(PyObject* storage) const {
    const char* words = to_address(attribute(storage, CDATA));
    return StorageWatch({reinterpret_cast<const uintptr_t*>(words + address_offset_),
                         reinterpret_cast<const size_t*>(words + size_offset_)});
}

Ref TorchReader::allocate(PyObject* prototype, PyObject* shape) {
    return call_method(prototype, NEW_EMPTY, shape);
}

void add_torch_reader(PyObject* module) {
    add_type<TorchReader>(module, "hvdbind._native.TorchReader", {});
}

}  // namespace hvdbind::python
