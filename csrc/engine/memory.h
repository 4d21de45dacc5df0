// Where a tensor's values are, and how they are copied to and from contiguous memory.
// Nothing here is thread-safe.
#pragma once

#include <memory>
#include <vector>

#include "base/bytes.h"

namespace hvdbind {

// The addresses from a tensor's first byte to just past its last, gaps included.
struct Extent {
    uintptr_t start = 0;
    uintptr_t end = 0;

    bool empty() const { return start == end; }
};

// The layout of a tensor that is not contiguous, or not aligned. It has at least one element.
class Layout {
  public:
    struct Axis {
        size_t length;
        ptrdiff_t stride;  // in bytes
    };

    Layout(const std::vector<Axis>& axes, size_t item_bytes);

    Extent extent(const char* first) const;
    void pack(char* to, const char* first) const;
    void unpack(char* first, const char* from) const;

  private:
    template <class Copy>
    void for_each_run(Copy copy) const;

    std::vector<Axis> axes_;  // without those that a run covers
    size_t run_bytes_;
};

// Notices that a framework has moved or resized the storage of a tensor, with no call into it.
// Holding a storage keeps the two words in which it has its address and its size, but not its data.
class StorageWatch {
  public:
    // Where those words are.
    struct Words {
        const volatile uintptr_t* address = nullptr;
        const volatile size_t* bytes = nullptr;
    };

    StorageWatch() = default;
    explicit StorageWatch(Words words)
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): callers give both words
        : words_(words), address_(*words.address), bytes_(*words.bytes) {}

    bool holds(Extent extent) const { return extent.end <= address_ + bytes_; }
    bool is_resized() const { return words_.bytes != nullptr && *words_.bytes != bytes_; }

    // How far the data has moved since the last call.
    ptrdiff_t take_shift() {
        if (words_.address == nullptr) return 0;
        const uintptr_t before = std::exchange(address_, uintptr_t{*words_.address});
        return static_cast<ptrdiff_t>(address_ - before);
    }

  private:
    Words words_;
    uintptr_t address_ = 0;
    size_t bytes_ = 0;
};

struct TensorMemory {
    char* first = nullptr;           // the address of its first element
    std::unique_ptr<Layout> layout;  // null if it is contiguous
    StorageWatch storage;

    Extent extent(size_t bytes) const {
        const auto start = reinterpret_cast<uintptr_t>(first);
        return layout ? layout->extent(first) : Extent{start, start + bytes};
    }

    // Follows a storage that has moved. Returns false if it was resized, and may be gone.
    bool refresh() {
        if (storage.is_resized()) return false;
        first += storage.take_shift();
        return true;
    }

    void pack(char* to, size_t bytes) const {
        layout ? layout->pack(to, first) : copy_bytes(to, first, bytes);
    }

    void unpack(const char* from, size_t bytes) const {
        layout ? layout->unpack(first, from) : copy_bytes(first, from, bytes);
    }
};

}  // namespace hvdbind
