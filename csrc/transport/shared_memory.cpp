#include "transport/shared_memory.h"

#include <numeric>

namespace hvdbind {
namespace {

// Up to here, one step fewer is worth each member reducing everything.
constexpr size_t ONE_STEP_BYTES = 16 << 10;

constexpr size_t CACHED_RESULT_BYTES = 8
                                       << 20;  // a larger result would not stay in a core's caches

std::vector<int> in_order(int size) {
    std::vector<int> slots(size);
    std::iota(slots.begin(), slots.end(), 0);
    return slots;
}

size_t start_of(const Sizes& sizes, size_t index) {
    return std::accumulate(sizes.data(), sizes.data() + index, size_t{0});
}

// Neither tensor need exist if there are no bytes.
void copy_part(char* to, size_t to_offset, const char* from, size_t from_offset, size_t bytes) {
    if (bytes != 0) copy_bytes(to + to_offset, from + from_offset, bytes);
}

// A result that is made of a share from each member.
class Result {
  public:
    Result(char* target, const Sizes& sizes)
        : target_(target), is_cached_(start_of(sizes, sizes.size()) <= CACHED_RESULT_BYTES) {}

    void fill(size_t offset, const char* from, size_t from_offset, size_t bytes) const {
        if (is_cached_ || bytes == 0) return copy_part(target_, offset, from, from_offset, bytes);
        copy_past_cache(target_ + offset, from + from_offset, bytes);
    }

  private:
    char* target_;
    bool is_cached_;
};

}  // namespace

SharedMemory::SharedMemory(const std::shared_ptr<Arena>& arena)
    : steps_(arena, in_order(arena->size())) {}

// A buffer has one lane for each member. They are whole cache lines, so no element is ever split.
size_t SharedMemory::lane_bytes(const Group& group) const {
    return steps_.buffer_bytes() / group.size() / CACHE_LINE * CACHE_LINE;
}

// Reduces our own bytes with those at `offset` in the other members' buffers.
void SharedMemory::fold_buffers(const Group& group, const Buffers& buffers, size_t offset,
                                const Span& own, const Reduction& how) {
    inputs_.resize(group.size());
    for (size_t i = 0; i < group.size(); i++)
        inputs_[i] = i == group.me ? own.source : buffers[i] + offset;
    fold(how, own.target, inputs_.data(), inputs_.size(), own.bytes);
}

void SharedMemory::allreduce(const Transfer& transfer, const Stream& stream, const Reduction& how) {
    const size_t members = transfer.group.size();
    if (members == 1) {
        for (const Span& span : stream.spans()) fold(how, span.target, &span.source, 1, span.bytes);
    } else if (stream.bytes() <= ONE_STEP_BYTES) {
        stream.pack(steps_.begin(transfer), 0, ONE_STEP_BYTES);
        const Buffers& buffers = steps_.swap(transfer);
        stream.for_each_piece(0, ONE_STEP_BYTES, [&](const Span& piece, size_t offset) {
            fold_buffers(transfer.group, buffers, offset, piece, how);
        });
        steps_.release(transfer);
    } else {
        for (size_t start = 0, lane = 0; start < stream.bytes(); start += lane * members) {
            lane = std::min(round_up(stream.bytes() - start, members * CACHE_LINE) / members,
                            lane_bytes(transfer.group));
            allreduce_chunk(transfer, stream, how, start, lane);
        }
    }
}

// Each member reduces one lane of the chunk and writes the result over the inputs that it read.
// Their cache lines then change cores twice, where a buffer of its own would make it four times.
void SharedMemory::allreduce_chunk(const Transfer& transfer, const Stream& stream,
                                   const Reduction& how, size_t start, size_t lane) {
    const Group& group = transfer.group;
    const size_t own_lane = group.me * lane;
    char* buffer = steps_.begin(transfer);
    for (size_t i = 0; i < group.size(); i++)
        if (i != group.me) stream.pack(buffer + i * lane, start + i * lane, lane);
    const Buffers& buffers = steps_.swap(transfer);
    stream.for_each_piece(start + own_lane, lane, [&](const Span& piece, size_t offset) {
        fold_buffers(group, buffers, own_lane + offset, piece, how);
        for (size_t i = 0; i < group.size(); i++)
            if (i != group.me)
                std::memcpy(buffers[i] + own_lane + offset, piece.target, piece.bytes);
    });
    steps_.release(transfer);

    steps_.begin(transfer);  // a step with no data, after which all have written back
    steps_.swap(transfer);
    steps_.release(transfer);
    for (size_t i = 0; i < group.size(); i++)
        if (i != group.me) stream.unpack(buffer + i * lane, start + i * lane, lane);
}

void SharedMemory::reduce(const Transfer& transfer, const Span& span, const Reduction& how,
                          int root) {
    Sizes sizes(transfer.group.size());
    sizes.at(transfer.group.index_of(root)) = span.bytes;
    reducescatter(transfer, span.source, span.target, sizes, how);
}

void SharedMemory::broadcast(const Transfer& transfer, const Stream& stream, int root) {
    const bool is_root = transfer.group.own_rank() == root;
    const size_t width = steps_.buffer_bytes();
    for (size_t start = 0; start < stream.bytes(); start += width) {
        char* buffer = steps_.begin(transfer);
        if (is_root) stream.pack(buffer, start, width);
        const Buffers& buffers = steps_.swap(transfer);
        if (is_root) {
            stream.for_each_piece(start, width, [](const Span& piece, size_t) {
                copy_bytes(piece.target, piece.source, piece.bytes);
            });
        } else {
            stream.unpack(buffers[transfer.group.index_of(root)], start, width);
        }
        steps_.release(transfer);
    }
}

void SharedMemory::allgather(const Transfer& transfer, const char* source, char* target,
                             const Sizes& sizes) {
    const Result result(target, sizes);
    const size_t width = steps_.buffer_bytes();
    for (size_t start = 0, most = largest(sizes); start < most; start += width) {
        const size_t own_bytes = clip(sizes[transfer.group.me], start, width);
        copy_part(steps_.begin(transfer), 0, source, start, own_bytes);
        const Buffers& buffers = steps_.swap(transfer);
        for (size_t i = 0, share = 0; i < sizes.size(); share += sizes[i++])
            result.fill(share + start, buffers[i], 0, clip(sizes[i], start, width));
        steps_.release(transfer);
    }
}

// One step in which each other member gets the next lane of its share of `source`.
const SharedMemory::Buffers& SharedMemory::scatter_step(const Transfer& transfer,
                                                        const char* source, const Sizes& sizes,
                                                        size_t start) {
    const size_t lane = lane_bytes(transfer.group);
    char* buffer = steps_.begin(transfer);
    for (size_t i = 0, share = 0; i < sizes.size(); share += sizes[i++])
        if (i != transfer.group.me)
            copy_part(buffer, i * lane, source, share + start, clip(sizes[i], start, lane));
    return steps_.swap(transfer);
}

void SharedMemory::reducescatter(const Transfer& transfer, const char* source, char* target,
                                 const Sizes& sizes, const Reduction& how) {
    const Group& group = transfer.group;
    const size_t lane = lane_bytes(group);
    const size_t own_start = start_of(sizes, group.me);
    for (size_t start = 0, most = largest(sizes); start < most; start += lane) {
        const Buffers& buffers = scatter_step(transfer, source, sizes, start);
        if (start < sizes[group.me]) {
            const Span own{source + own_start, target, sizes[group.me]};
            fold_buffers(group, buffers, group.me * lane, own.part(start, lane), how);
        }
        steps_.release(transfer);
    }
}

void SharedMemory::alltoall(const Transfer& transfer, const Exchange& exchange) {
    const Group& group = transfer.group;
    const size_t lane = lane_bytes(group);
    const Result result(exchange.target, exchange.incoming);
    const size_t own_start = start_of(exchange.outgoing, group.me);
    for (size_t start = 0; start < exchange.longest; start += lane) {
        const Buffers& buffers = scatter_step(transfer, exchange.source, exchange.outgoing, start);
        for (size_t i = 0, share = 0; i < group.size(); share += exchange.incoming[i++]) {
            const size_t bytes = clip(exchange.incoming[i], start, lane);
            if (i == group.me) {
                result.fill(share + start, exchange.source, own_start + start, bytes);
            } else {
                result.fill(share + start, buffers[i], group.me * lane, bytes);
            }
        }
        steps_.release(transfer);
    }
}

}  // namespace hvdbind
