// Moves the bytes of ops that are agreed, and knows nothing else about them.
//
// Only the thread that drives the engine may use a transport. All ranks make their transfers in the
// order of their serials, each in one call or several.
#pragma once

#include <vector>

#include "control/records.h"

namespace hvdbind {

// The ranks that take part in a transfer, in rising order.
struct Group {
    std::vector<int> ranks;
    size_t me = 0;  // our index among them

    Group() = default;
    Group(std::vector<int> members, int own_rank)
        : ranks(std::move(members)), me(index_of(own_rank)) {}

    size_t size() const { return ranks.size(); }
    int own_rank() const { return ranks[me]; }
    size_t index_of(int rank) const {
        return std::lower_bound(ranks.begin(), ranks.end(), rank) - ranks.begin();
    }
};

class Patience {
  public:
    // Hears now and then that a rank keeps a transfer waiting, and may throw to abandon it.
    virtual void wait_for(int rank) = 0;

  protected:
    ~Patience() = default;
};

struct Transfer {
    const Group& group;
    Serial serial;
    Patience& patience;

    Transfer among(const Group& some) const { return {some, serial, patience}; }
};

// A rank went away during a transfer. It is NOBODY if the transport cannot yet say which.
struct RankLost : std::exception {
    explicit RankLost(int which) : rank(which) {}
    int rank;
};

// Two addresses, which may be the same, and a length.
struct Span {
    const char* source;
    char* target;
    size_t bytes;

    Span part(size_t start, size_t limit) const {
        return {source + start, target != nullptr ? target + start : nullptr,
                std::min(limit, bytes - start)};
    }
};

// Many tensors, taken as one run of bytes. In shared memory this is all there is to fusion.
class Stream {
  public:
    Stream() = default;
    explicit Stream(const Span& span) { add(span); }

    size_t bytes() const { return bytes_; }
    const std::vector<Span>& spans() const { return spans_; }

    void add(const Span& span) {
        if (span.bytes == 0) return;
        spans_.push_back(span);
        starts_.push_back(std::exchange(bytes_, bytes_ + span.bytes));
    }

    void clear() {
        spans_.clear();
        starts_.clear();
        bytes_ = 0;
    }

    // Visits each piece of the `width` bytes from `start`, with its offset from there.
    template <class Visit>
    void for_each_piece(size_t start, size_t width, Visit visit) const {
        if (start >= bytes_) return;
        const size_t length = std::min(width, bytes_ - start);
        size_t index =
            std::upper_bound(starts_.begin(), starts_.end(), start) - starts_.begin() - 1;
        for (size_t done = 0; done < length; index++) {
            const Span piece = spans_[index].part(start + done - starts_[index], length - done);
            visit(piece, std::exchange(done, done + piece.bytes));
        }
    }

    void pack(char* buffer, size_t start, size_t width) const {
        for_each_piece(start, width, [&](const Span& piece, size_t offset) {
            std::memcpy(buffer + offset, piece.source, piece.bytes);
        });
    }

    void unpack(const char* buffer, size_t start, size_t width) const {
        for_each_piece(start, width, [&](const Span& piece, size_t offset) {
            std::memcpy(piece.target, buffer + offset, piece.bytes);
        });
    }

  private:
    std::vector<Span> spans_;
    std::vector<size_t> starts_;
    size_t bytes_ = 0;
};

// Bytes for each member of a group, which lie one after another in a tensor.
using Sizes = std::vector<size_t>;

// How much of a run of `total` bytes lies in the `width` bytes from `start`.
inline size_t clip(size_t total, size_t start, size_t width) {
    return start < total ? std::min(total - start, width) : 0;
}

inline size_t largest(const Sizes& sizes) { return *std::max_element(sizes.begin(), sizes.end()); }

// Each member sends each other a part of its tensor, which may be empty.
struct Exchange {
    const char* source = nullptr;
    char* target = nullptr;
    Sizes outgoing;
    Sizes incoming;
    size_t longest = 0;  // no part between any two members is longer
};

class Transport {
  public:
    // What a rank knows after a transfer has lost a member.
    struct Loss {
        int rank;
        bool must_leave;  // since a library may still hold part of the transfer
    };

    virtual ~Transport() = default;

    // Each transfer begins with the first of these, and ends with one of the other three.
    virtual void begin(const Transfer& /*transfer*/) {}
    virtual void end() {}
    virtual Loss recover(const RankLost& lost) { return {lost.rank, false}; }
    virtual void abandon() {}

    // Lets the peers see that this rank has gone.
    virtual void leave() {}

    // The rank to name for a delay that seems to be due to `slow`, or NOBODY if that is not known.
    virtual int blame(int slow) { return slow; }

    virtual void allreduce(const Transfer& transfer, const Stream& stream,
                           const Reduction& how) = 0;
    // Only the root has a target.
    virtual void reduce(const Transfer& transfer, const Span& span, const Reduction& how,
                        int root) = 0;
    virtual void broadcast(const Transfer& transfer, const Stream& stream, int root) = 0;
    virtual void allgather(const Transfer& transfer, const char* source, char* target,
                           const Sizes& sizes) = 0;
    virtual void reducescatter(const Transfer& transfer, const char* source, char* target,
                               const Sizes& sizes, const Reduction& how) = 0;
    virtual void alltoall(const Transfer& transfer, const Exchange& exchange) = 0;
};

}  // namespace hvdbind
