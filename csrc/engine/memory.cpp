#include "engine/memory.h"

namespace hvdbind {

Layout::Layout(const std::vector<Axis>& axes, size_t item_bytes) : run_bytes_(item_bytes) {
    for (const Axis& axis : axes)
        if (axis.length != 1) axes_.push_back(axis);
    for (; !axes_.empty() && axes_.back().stride == static_cast<ptrdiff_t>(run_bytes_);
         axes_.pop_back())
        run_bytes_ *= axes_.back().length;
    if (axes_.empty()) axes_.push_back({1, 0});
}

Extent Layout::extent(const char* first) const {
    const auto start = reinterpret_cast<uintptr_t>(first);
    Extent extent{start, start + run_bytes_};
    for (const auto& [length, stride] : axes_)
        (stride < 0 ? extent.start : extent.end) += stride * static_cast<ptrdiff_t>(length - 1);
    return extent;
}

// Calls `copy` with each run's offset in the tensor, its offset when packed, and its bytes.
template <class Copy>
void Layout::for_each_run(Copy copy) const {
    const auto walk = [&](auto run_bytes) {
        const Axis inner = axes_.back();
        std::vector<size_t> index(axes_.size() - 1);
        ptrdiff_t row = 0;
        for (size_t packed = 0;;) {
            ptrdiff_t offset = row;
            for (size_t i = 0; i < inner.length; i++, offset += inner.stride, packed += run_bytes)
                copy(offset, packed, run_bytes);
            size_t axis = index.size();
            for (; axis > 0 && index[axis - 1] + 1 == axes_[axis - 1].length; axis--)
                row -= axes_[axis - 1].stride *
                       static_cast<ptrdiff_t>(std::exchange(index[axis - 1], 0));
            if (axis == 0) return;
            index[axis - 1]++;
            row += axes_[axis - 1].stride;
        }
    };
    switch (run_bytes_) {  // a constant length turns a copy into one instruction
    case 2: return walk(std::integral_constant<size_t, 2>());
    case 4: return walk(std::integral_constant<size_t, 4>());
    case 8: return walk(std::integral_constant<size_t, 8>());
    default: return walk(run_bytes_);
    }
}

void Layout::pack(char* to, const char* first) const {
    for_each_run([=](ptrdiff_t offset, size_t packed, size_t bytes) {
        std::memcpy(to + packed, first + offset, bytes);
    });
}

void Layout::unpack(char* first, const char* from) const {
    for_each_run([=](ptrdiff_t offset, size_t packed, size_t bytes) {
        std::memcpy(first + offset, from + packed, bytes);
    });
}

}  // namespace hvdbind
