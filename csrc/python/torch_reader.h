// Reads an ordinary torch tensor through its Python attributes, in a tenth of the time that the
// adapter's methods take. It does what those would, and leaves every other tensor to them.
#pragma once

#include "engine/memory.h"
#include "python/types.h"

namespace hvdbind::python {

class TorchReader {
  public:
    explicit TorchReader(Arguments arguments);

    // For a contiguous CPU tensor with no lazy sign, it adds the dtype and the shape to `form`, and
    // returns the address. It returns null for any other, and for one that is empty.
    char* read(PyObject* tensor, Bytes& form) const;

    static Ref storage_of(PyObject* tensor);
    static char* address_of(PyObject* tensor);
    StorageWatch watch(PyObject* storage) const;

    // Like `prototype`, which is on the CPU. A large one is for the adapter, which reuses memory.
    bool can_allocate(size_t bytes) const { return bytes < large_bytes_; }
    static Ref allocate(PyObject* prototype, PyObject* shape);

    // Autograd cannot see a raw write.
    void note_writes(PyObject* tensors) const { call(note_writes_, tensors); }

  private:
    const std::vector<Ref> types_;
    const std::vector<Ref> complex_dtypes_;
    const Ref note_writes_;
    const size_t large_bytes_;
    const size_t address_offset_;  // of the words in a storage
    const size_t size_offset_;
};

}  // namespace hvdbind::python
