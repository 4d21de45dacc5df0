// Reads an ordinary torch tensor from torch's own record of it, in a small part of the time that
// the adapter's methods take. It does what those would, and leaves every other tensor to them.
// hvdbind/torch/adapter.py finds the places in those records. The GIL guards all that is here.
#pragma once

#include <array>
#include <optional>

#include "base/kernels.h"
#include "engine/memory.h"
#include "python/types.h"

namespace hvdbind::python {

class TorchReader {
  public:
    explicit TorchReader(Arguments arguments);

    // For a contiguous CPU tensor with no lazy sign, it adds the dtype and the shape to `form`, and
    // returns the address. It returns null for any other, and for one that is empty.
    char* read(PyObject* tensor, Bytes& form);

    // Makes a Bucket of a list of tensors, or None unless it can read them all.
    Ref bucket(Arguments arguments);

    static Ref storage_of(PyObject* tensor);
    static char* address_of(PyObject* tensor);
    StorageWatch watch(PyObject* storage) const;

    // A large result is for the adapter, which reuses memory.
    bool can_allocate(size_t bytes) const { return bytes < large_bytes_; }

    // Both make a tensor with the dtype of one on the CPU. The first takes half the time.
    Ref allocate_like(PyObject* prototype) const { return call(empty_like_, prototype); }
    static Ref allocate(PyObject* prototype, PyObject* shape);

    // Autograd cannot see a raw write.
    void note_writes(PyObject* tensors) const { call(note_writes_, tensors); }

  private:
    static constexpr size_t MOST_DIMENSIONS = 5;  // torch keeps a longer shape elsewhere

    struct Facts {
        size_t dimensions;
        std::array<int64_t, MOST_DIMENSIONS> sizes;
        std::array<int64_t, MOST_DIMENSIONS> strides;
        int64_t storage_offset;
        int64_t elements;
        uint16_t dtype;
        uint64_t dispatch_keys;  // which tell the device, the layout and any lazy sign

        bool is_contiguous() const;
    };

    // What these numbers stand for is learnt by asking about the first tensor that has them.
    struct Sort {
        uint64_t dispatch_keys;
        uint16_t dtype;
        std::optional<Dtype> ordinary_dtype;  // none for a tensor that is left to the adapter
    };

    const Facts& facts_of(PyObject* tensor) const;
    std::optional<Dtype> ordinary_dtype(PyObject* tensor);

    const std::vector<Ref> types_;
    const Ref ordinary_dtype_;
    const Ref empty_like_;
    const Ref note_writes_;
    const size_t large_bytes_;
    const size_t address_offset_;  // of the words in a storage
    const size_t size_offset_;
    const size_t record_offset_;  // of the pointer in a Python tensor
    const size_t facts_offset_;   // in that record
    std::vector<Sort> sorts_;
};

}  // namespace hvdbind::python
