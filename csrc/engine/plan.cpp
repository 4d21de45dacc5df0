#include "engine/plan.h"

namespace hvdbind {
namespace {

// All members read the data that goes with a request, so there is little where only some need it.
constexpr size_t MESSAGE_PAYLOAD_BYTES = 4096;
constexpr size_t PARTIAL_PAYLOAD_BYTES = 256;

size_t payload_limit(const Plan& plan, const Control& control) {
    const bool has_one_sender = plan.motion == Kind::broadcast || plan.motion == Kind::scatter;
    const size_t limit =
        control.payload_limit(has_one_sender || plan.is_combinable ? 1 : plan.member_count);
    if (plan.spares_the_link) return std::min(limit, PARTIAL_PAYLOAD_BYTES);
    if (plan.kind == Kind::send) return std::min(limit, MESSAGE_PAYLOAD_BYTES);
    const bool is_for_all = plan.kind == Kind::allreduce || plan.kind == Kind::broadcast ||
                            plan.kind == Kind::allgather;
    return is_for_all ? limit : std::min(limit, PARTIAL_PAYLOAD_BYTES);
}

}  // namespace

void Share::put(Bytes& out, int rank) const {
    if (empty()) return;
    Bytes fields;
    put_text(fields, header);
    put_number(fields, rows.size());
    for (const uint64_t count : rows) put_number(fields, count);
    put_number(fields, row_bytes);
    put_text(fields, card);
    copy_bytes(Parcel::put(out, rank, fields.size()), fields.data(), fields.size());
}

void Share::take(View bytes) {
    Reader in(bytes);
    header = in.text();
    rows.clear();
    for (uint64_t left = in.number(); left > 0; left--) rows.push_back(in.number());
    row_bytes = in.number();
    card = in.text();
}

void Plan::complete(int rank, const Control& control) {
    Key::put_prefix(key_prefix, members, is_named ? kind : Kind::unnamed);
    for (const TensorPlan& tensor : tensors) bytes += tensor.bytes;
    can_carry = tensors.empty();
    if (tensors.empty()) return;
    const Reduction& how = tensors.front().how;
    const bool is_uniform = std::all_of(tensors.begin(), tensors.end(),
                                        [&](const TensorPlan& each) { return each.how == how; });
    is_combinable = is_reduction() && is_uniform && how.is_combinable();
    const bool is_simple = motion == Kind::allreduce   ? is_uniform
                           : motion == Kind::broadcast ? true
                                                       : tensors.size() == 1;
    const bool sends = (motion != Kind::broadcast && motion != Kind::scatter) || rank == root;
    payload_bytes = sends ? bytes : 0;
    can_carry = is_simple && (!is_reduction() || how.can_fold()) &&
                payload_bytes <= payload_limit(*this, control);
}

}  // namespace hvdbind
