// The one move that all collectives in shared memory are made of. In a step each member of a group
// fills a buffer of its own, reads the buffers of the others, and releases them. Until it does, it
// may also overwrite a part that was meant for it alone.
//
// Only the thread that drives the engine may take steps.
#pragma once

#include "base/arena.h"
#include "transport/transport.h"

namespace hvdbind {

class Steps {
  public:
    // `slots` has each rank's place in the arena. Only the ranks of this host need one.
    Steps(std::shared_ptr<Arena> arena, std::vector<int> slots);

    size_t buffer_bytes() const { return arena_->buffer_bytes(); }

    // Starts a step, and returns our buffer to fill.
    char* begin(const Transfer& transfer);

    // Publishes our buffer and finds everyone's, in the group's order. It may throw RankLost.
    const std::vector<char*>& swap(const Transfer& transfer);

    void release(const Transfer& transfer);

  private:
    struct Number {
        uint64_t event = 0;
        uint64_t step = 0;
    };

    // The last use of one of our buffers.
    struct Use {
        Number number;
        std::vector<int> readers;
    };

    Slot& slot_of(int rank) const { return arena_->slot(slots_[rank]); }
    bool has_released(int rank, Number number) const;
    int find_buffer(int rank) const;
    template <class Condition>
    bool await(int rank, Condition holds) const;
    void check_for_loss(const Transfer& transfer);
    void wake(const Group& group) const;

    std::shared_ptr<Arena> arena_;
    std::vector<int> slots_;
    Serial serial_;
    Number number_;
    size_t next_buffer_ = 0;
    std::array<Use, BUFFERS> uses_;
    Ranks lost_;  // in an earlier transfer, so no later one need wait for them
    std::vector<char*> buffers_;
};

}  // namespace hvdbind
