// All that does not change between the ops of one form, worked out once.
// A plan is constant once it is complete, so any thread may read it.
#pragma once

#include "control/control.h"

namespace hvdbind {

// What a member tells the others of its tensors, beside the plan that they all have.
struct Share {
    // The rows of each tensor of an allgather or a gather. For an alltoall, and on the root of a
    // scatter or a message, the rows for each member.
    std::vector<uint64_t> rows;
    uint64_t row_bytes = 0;  // where only the root knows them
    View header;             // then also what kind of tensor it is, for Python to read
    View card;               // which GPU it is on, likewise

    bool empty() const { return rows.empty() && header.empty() && card.empty(); }

    // As a parcel.
    void put(Bytes& out, int rank) const;
    void take(View bytes);
    static View header_in(View bytes) { return Reader(bytes).text(); }
};

struct TensorPlan {
    size_t bytes = 0;
    size_t row_bytes = 0;
    Reduction how;
};

struct Plan {
    using Summary = std::array<char, 32>;  // ends with zeros, if it is shorter

    Kind kind = Kind::barrier;  // as messages name it
    Kind motion =
        Kind::barrier;  // how its data moves. That of a message is a scatter or a broadcast
    bool is_named = true;
    Ranks members;  // empty for everyone
    int member_count = 0;
    int root = 0;
    PlanId id{};
    std::string signature;  // which `id` is the digest of
    Summary summary{};      // of its tensors, for people
    std::vector<TensorPlan> tensors;
    bool in_place = false;
    bool has_result = true;
    bool may_share_memory = false;  // false if a framework's own scheduler keeps such ops apart
    bool spares_the_link = false;   // all members are on one host, and the matcher is on another
    uint8_t flags = 0;
    Bytes share;  // this rank's, as a parcel

    // The rest is set by `complete`.
    Bytes key_prefix;
    size_t bytes = 0;
    bool can_carry = false;  // whether this rank's data may go with its request
    size_t payload_bytes = 0;
    bool is_combinable = false;

    void complete(int rank, const Control& control);

    bool is_reduction() const { return motion <= Kind::reducescatter; }
    bool moves_tensors() const { return motion < Kind::barrier; }
};

}  // namespace hvdbind
