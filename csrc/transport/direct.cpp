#include "transport/direct.h"

#include <map>

#include "control/tree.h"

namespace hvdbind {
namespace {

constexpr size_t ALIGNMENT = 64;         // no element is split at a multiple of this
constexpr size_t ROUND_BYTES = 4 << 20;  // what a rank takes in at once, which stays in its cache
// Up to here, in all, one round fewer is worth sending everything to everyone.
constexpr size_t ONE_ROUND_BYTES = 64 << 10;
constexpr size_t LIBRARY_BYTES = 2 << 20;  // from here, a sum goes to the library
constexpr size_t LIBRARY_ROUND_BYTES = 16 << 20;

using Parts = std::vector<Part>;

// The same bytes for each member.
Parts whole(const Group& group, const char* address, size_t bytes) {
    Parts parts;
    for (const int rank : group.ranks) parts.push_back({rank, address, bytes});
    return parts;
}

// The bytes from `address` on, shared among the members.
Parts divided(const Group& group, const char* address, const Sizes& sizes) {
    Parts parts;
    for (size_t i = 0; i < group.size(); address += sizes[i++])
        parts.push_back({group.ranks[i], address, sizes[i]});
    return parts;
}

Parts clipped(Parts parts, size_t start, size_t width) {
    for (Part& part : parts) {
        part.bytes = clip(part.bytes, start, width);
        if (part.bytes != 0) part.address += start;
    }
    return parts;
}

size_t lane_bytes(const Group& group) {
    return even_shares(ROUND_BYTES, std::max<size_t>(1, group.size() - 1)).front();
}

}  // namespace

Sizes even_shares(size_t bytes, size_t parts) {
    const size_t each = round_up(bytes, parts * ALIGNMENT) / parts;
    Sizes sizes;
    for (size_t part = 0; part < parts; part++) sizes.push_back(clip(bytes, part * each, each));
    return sizes;
}

void Direct::allreduce(const Transfer& transfer, const Stream& stream, const Reduction& how) {
    const bool is_plain = how.dtype == Dtype::float32 || how.dtype == Dtype::float64;
    const bool library_can = library_.can_sum() && is_plain && how.is_sum() && how.prescale == 1 &&
                             transfer.group.size() == hosts_.size();
    fusion_.for_each_run(stream, [&](const Span& run, bool is_fused) {
        if (library_can && !is_fused && run.bytes >= LIBRARY_BYTES)
            return sum_in_library(transfer, run, how);
        for (size_t start = 0; start < run.bytes; start += ROUND_BYTES)
            allreduce_round(transfer, run.part(start, ROUND_BYTES), how);
    });
}

void Direct::allreduce_round(const Transfer& transfer, const Span& span, const Reduction& how) {
    const Group& group = transfer.group;
    if (group.size() <= 2 || span.bytes * group.size() <= ONE_ROUND_BYTES)
        return reduce_parts(transfer, whole(group, span.source, span.bytes), span.target, how);
    const Sizes sizes = even_shares(span.bytes, group.size());
    const Parts parts = divided(group, span.source, sizes);
    char* own = span.target + (parts[group.me].address - span.source);
    reduce_parts(transfer, parts, own, how);
    allgather(transfer, own, span.target, sizes);
}

void Direct::sum_in_library(const Transfer& transfer, const Span& span, const Reduction& how) {
    for (size_t start = 0; start < span.bytes; start += LIBRARY_ROUND_BYTES) {
        const Span chunk = span.part(start, LIBRARY_ROUND_BYTES);
        copy_bytes(chunk.target, chunk.source, chunk.bytes);
        library_.start_sum(chunk.target, chunk.bytes, how.dtype);
        finish(transfer);
        if (how.is_scaled()) fold(how, chunk.target, &chunk.target, 1, chunk.bytes);
    }
}

// Among many, each member reduces a share for the root, which would otherwise read everything.
void Direct::reduce(const Transfer& transfer, const Span& span, const Reduction& how, int root) {
    const Group& group = transfer.group;
    for (size_t start = 0; start < span.bytes; start += ROUND_BYTES) {
        const Span chunk = span.part(start, ROUND_BYTES);
        if (group.size() <= 2 || chunk.bytes * group.size() <= ONE_ROUND_BYTES) {
            Parts parts = whole(group, chunk.source, 0);
            parts.at(group.index_of(root)).bytes = chunk.bytes;
            reduce_parts(transfer, parts, chunk.target, how);
            continue;
        }
        const Sizes sizes = even_shares(chunk.bytes, group.size());
        const Parts parts = divided(group, chunk.source, sizes);
        const Part& own = parts[group.me];
        if (group.own_rank() == root) {
            reduce_parts(transfer, parts, chunk.target + (own.address - chunk.source), how);
            exchange(transfer, {}, divided(group, chunk.target, sizes));
        } else {
            reduce_parts(transfer, parts, own_share_.reset(own.bytes), how);
            exchange(transfer, {{root, own_share_.data(), own.bytes}}, {});
        }
    }
}

void Direct::reducescatter(const Transfer& transfer, const char* source, char* target,
                           const Sizes& sizes, const Reduction& how) {
    const Group& group = transfer.group;
    const Parts parts = divided(group, source, sizes);
    const size_t lane = lane_bytes(group);
    for (size_t start = 0, most = largest(sizes); start < most; start += lane) {
        char* own = start < sizes[group.me] ? target + start : nullptr;
        reduce_parts(transfer, clipped(parts, start, lane), own, how);
    }
}

// Sends each member its part, and reduces the parts that are sent to us.
void Direct::reduce_parts(const Transfer& transfer, const Parts& parts, char* target,
                          const Reduction& how) {
    const Group& group = transfer.group;
    const size_t bytes = parts[group.me].bytes;
    Parts inputs = divided(group, inbox_.reset(bytes * group.size()), Sizes(group.size(), bytes));
    inputs[group.me] = parts[group.me];
    exchange(transfer, parts, inputs);
    if (bytes == 0) return;
    if (how.is_combinable()) return fold_along_tree(inputs, target, how);
    std::vector<const char*> addresses;
    for (const Part& input : inputs) addresses.push_back(input.address);
    fold(how, target, addresses.data(), addresses.size(), bytes);
}

// In the order that control/tree.h lays down, from the last host to the first.
void Direct::fold_along_tree(const Parts& inputs, char* target, const Reduction& how) {
    struct Host {
        std::vector<const char*> values;    // of its own ranks
        std::vector<const char*> children;  // theirs, with the last first
    };
    std::map<int, Host> hosts;
    for (const Part& input : inputs) hosts[hosts_[input.peer]].values.push_back(input.address);
    const size_t bytes = inputs.front().bytes;
    char* spare = partial_sums_.reset(bytes * (inputs.size() - 1));
    for (;;) {
        auto last = hosts.extract(std::prev(hosts.end()));
        auto& [values, children] = last.mapped();
        values.insert(values.end(), children.rbegin(), children.rend());
        if (hosts.empty()) return fold(how, target, values.data(), values.size(), bytes);
        if (values.size() > 1) {
            fold(how.unscaled(), spare, values.data(), values.size(), bytes);
            values.front() = std::exchange(spare, spare + bytes);
        }
        hosts[parent_of(last.key())].children.push_back(values.front());
    }
}

void Direct::broadcast(const Transfer& transfer, const Stream& stream, int root) {
    fusion_.for_each_run(stream, [&](const Span& run, bool) {
        for (size_t start = 0; start < run.bytes; start += ROUND_BYTES)
            broadcast_round(transfer, run.part(start, ROUND_BYTES), root);
    });
}

// The root scatters a large message, and the others pass their shares on.
void Direct::broadcast_round(const Transfer& transfer, const Span& span, int root) {
    const int rank = transfer.group.own_rank();
    std::vector<int> receivers = transfer.group.ranks;
    receivers.erase(std::find(receivers.begin(), receivers.end(), root));
    const Group others(std::move(receivers), rank);
    const bool is_whole = others.size() < 2 || span.bytes * others.size() <= ONE_ROUND_BYTES;
    const Sizes sizes = is_whole ? Sizes() : even_shares(span.bytes, others.size());
    const char* start = rank == root ? span.source : span.target;
    const Parts parts = is_whole ? whole(others, start, span.bytes) : divided(others, start, sizes);
    if (rank == root) {
        exchange(transfer, parts, {});
        copy_bytes(span.target, span.source, span.bytes);
        return;
    }
    const Part& own = parts[others.me];
    exchange(transfer, {}, {{root, own.address, own.bytes}});
    if (!is_whole) allgather(transfer.among(others), own.address, span.target, sizes);
}

void Direct::allgather(const Transfer& transfer, const char* source, char* target,
                       const Sizes& sizes) {
    const Group& group = transfer.group;
    swap(transfer, whole(group, source, sizes[group.me]), divided(group, target, sizes));
}

void Direct::alltoall(const Transfer& transfer, const Exchange& exchange) {
    swap(transfer, divided(transfer.group, exchange.source, exchange.outgoing),
         divided(transfer.group, exchange.target, exchange.incoming));
}

void Direct::swap(const Transfer& transfer, const Parts& sends, const Parts& receives) {
    const size_t lane = lane_bytes(transfer.group);
    size_t most = 0;
    for (size_t i = 0; i < sends.size(); i++)
        most = std::max({most, sends[i].bytes, receives[i].bytes});
    for (size_t start = 0; start < most; start += lane)
        exchange(transfer, clipped(sends, start, lane), clipped(receives, start, lane));
    const Part& own = receives[transfer.group.me];
    copy_bytes(const_cast<char*>(own.address), sends[transfer.group.me].address, own.bytes);
}

// Each rank starts with the peer after itself, so that they do not all begin with the same one.
void Direct::exchange(const Transfer& transfer, Parts sends, Parts receives) {
    const int rank = transfer.group.own_rank();
    for (Parts* parts : {&sends, &receives}) {
        const auto is_needless = [&](const Part& part) {
            return part.bytes == 0 || part.peer == rank;
        };
        parts->erase(std::remove_if(parts->begin(), parts->end(), is_needless), parts->end());
        const auto is_after = [&](const Part& part) { return part.peer > rank; };
        std::rotate(parts->begin(), std::find_if(parts->begin(), parts->end(), is_after),
                    parts->end());
    }
    if (sends.empty() && receives.empty()) return;
    library_.start(sends, receives);
    finish(transfer);
}

// A library cannot say whom it waits for.
void Direct::finish(const Transfer& transfer) {
    while (!library_.finish()) transfer.patience.wait_for(NOBODY);
}

}  // namespace hvdbind
