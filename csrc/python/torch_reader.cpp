#include "python/torch_reader.h"

#include "python/bucket.h"
#include "python/records.h"

namespace hvdbind::python {
namespace {

const Name CDATA("_cdata");
const Name DATA_PTR("data_ptr");
const Name NEW_EMPTY("new_empty");
const Name UNTYPED_STORAGE("untyped_storage");

}  // namespace

TorchReader::TorchReader(Arguments arguments)
    : types_(to_vector(arguments[0], Ref::to)),
      ordinary_dtype_(Ref::to(arguments[1])),
      empty_like_(Ref::to(arguments[2])),
      note_writes_(Ref::to(arguments[3])),
      large_bytes_(to_size(arguments[4])),
      address_offset_(to_size(attribute(arguments[5], "address"))),
      size_offset_(to_size(attribute(arguments[5], "size"))),
      record_offset_(to_size(attribute(arguments[6], "record"))),
      facts_offset_(to_size(attribute(arguments[6], "facts"))) {}

// torch itself is asked for the address, since it may first have to copy memory that is shared.
char* TorchReader::read(PyObject* tensor, Bytes& form) {
    const auto is_its_type = [&](PyObject* type) {
        return type == reinterpret_cast<PyObject*>(Py_TYPE(tensor));
    };
    if (std::none_of(types_.begin(), types_.end(), is_its_type) || !ordinary_dtype(tensor))
        return nullptr;
    char* address = address_of(tensor);
    const Facts& facts = facts_of(tensor);
    if (facts.dimensions > MOST_DIMENSIONS || !facts.is_contiguous()) return nullptr;
    put_plain(form, 2 * uint64_t{facts.dtype} + 1);  // which no address of an object is
    put_plain(form, facts.dimensions);
    for (size_t i = 0; i < facts.dimensions; i++) put_plain(form, facts.sizes[i]);
    return address;
}

Ref TorchReader::bucket(Arguments arguments) {
    const Ref tensors = as_tuple(arguments[0]);
    std::vector<Bucket::Member> members;
    Bytes form;
    for (size_t i = 0, count = length(tensors); i < count; i++) {
        PyObject* tensor = item(tensors, i);
        char* address = read(tensor, form);
        const std::optional<Dtype> dtype =
            address != nullptr ? ordinary_dtype(tensor) : std::nullopt;
        if (!dtype) return none();
        members.push_back({*dtype, address, facts_of(tensor).elements * item_bytes(*dtype)});
    }
    return Object<Bucket>::make(std::move(members), bytes(form));
}

const TorchReader::Facts& TorchReader::facts_of(PyObject* tensor) const {
    const char* object = reinterpret_cast<const char*>(tensor);
    const char* record = *reinterpret_cast<const char* const*>(object + record_offset_);
    return *reinterpret_cast<const Facts*>(record + facts_offset_);
}

bool TorchReader::Facts::is_contiguous() const {
    int64_t stride = 1;
    for (size_t i = dimensions; i-- > 0; stride *= sizes[i])
        if (sizes[i] == 0 || (sizes[i] != 1 && strides[i] != stride)) return false;
    return true;
}

// Asking may let another thread change the tensor, so the answer counts only if none has.
std::optional<Dtype> TorchReader::ordinary_dtype(PyObject* tensor) {
    const auto has_sort = [&](const Sort& sort) {
        const Facts& facts = facts_of(tensor);
        return facts.dispatch_keys == sort.dispatch_keys && facts.dtype == sort.dtype;
    };
    if (const auto known = std::find_if(sorts_.begin(), sorts_.end(), has_sort);
        known != sorts_.end())
        return known->ordinary_dtype;
    Sort sort{facts_of(tensor).dispatch_keys, facts_of(tensor).dtype, {}};
    if (const Ref name = call(ordinary_dtype_, tensor); name != Py_None)
        sort.ordinary_dtype = to_dtype(name);
    if (!has_sort(sort)) return std::nullopt;
    sorts_.push_back(sort);
    return sort.ordinary_dtype;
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
    add_type<TorchReader>(module, "hvdbind._native.TorchReader",
                          {define<&TorchReader::bucket>("bucket")});
}

}  // namespace hvdbind::python
