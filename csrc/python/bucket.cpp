#include "python/bucket.h"

#include "python/records.h"

namespace hvdbind::python {
namespace {

// A shorter pass keeps the GIL, since taking it back from another thread could take longer.
constexpr size_t LONG_PASS_BYTES = 1 << 20;
// A model with such gradients has more of them than stay in the cache until its step.
constexpr size_t UNCACHED_BYTES = 256 << 10;

Bucket::Member to_member(PyObject* fields) {
    return {to_dtype(item(fields, 0)), to_address(item(fields, 1)), to_size(item(fields, 2))};
}

}  // namespace

Bucket::Bucket(Arguments arguments) : Bucket(to_vector(arguments[0], to_member), bytes({})) {}

std::vector<char*> Bucket::to_copies(PyObject* addresses) const {
    std::vector<char*> copies = to_vector(addresses, to_address);
    if (copies.size() != members_.size()) raise(PyExc_ValueError, "each member needs an address");
    return copies;
}

template <class Visit>
void Bucket::for_each_member(Visit visit) const {
    const auto pass = [&] {
        for (size_t i = 0; i < members_.size(); i++) visit(i, members_[i]);
        return 0;
    };
    size_t total = 0;
    for (const Member& member : members_) total += member.bytes;
    total < LONG_PASS_BYTES ? pass() : without_gil(pass);
}

Ref Bucket::inspect(Arguments /*arguments*/) const { return read(nullptr, 1); }

Ref Bucket::pack(Arguments arguments) const {
    const std::vector<char*> copies = to_copies(arguments[0]);
    const double factor = to_real(arguments[1]);
    for (const Member& member : members_)
        if (factor != 1 && !can_scale_early(member.dtype))
            raise(PyExc_ValueError, "only floats of 32 or 64 bits can be scaled");
    return read(copies.data(), factor);
}

Ref Bucket::read(char* const* copies, double factor) const {
    std::vector<uint64_t> checksums;
    std::vector<size_t> not_finite;
    for_each_member([&](size_t i, const Member& member) {
        char* copy = copies != nullptr ? copies[i] : nullptr;
        const size_t bytes = copies != nullptr && copy == nullptr ? 0 : member.bytes;
        const Inspection found =
            hvdbind::inspect(member.dtype, member.address, bytes, copy, factor);
        checksums.push_back(found.checksum);
        if (!found.is_finite) not_finite.push_back(i);
    });
    return record({{"checksums", numbers(checksums)}, {"not_finite", numbers(not_finite)}});
}

Ref Bucket::unpack(Arguments arguments) const {
    const std::vector<char*> copies = to_copies(arguments[0]);
    for_each_member([&](size_t i, const Member& member) {
        const auto copy = member.bytes < UNCACHED_BYTES ? copy_bytes : copy_past_cache;
        if (copies[i] != nullptr) copy(member.address, copies[i], member.bytes);
    });
    return none();
}

void add_bucket(PyObject* module) {
    add_type<Bucket>(module, "hvdbind._native.Bucket",
                     {
                         define<&Bucket::form>("form"),
                         define<&Bucket::inspect>("inspect"),
                         define<&Bucket::pack>("pack"),
                         define<&Bucket::unpack>("unpack"),
                     });
}

}  // namespace hvdbind::python
