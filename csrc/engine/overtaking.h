// Tracks the ops that this rank posts ahead of a held op of their process set.
//
// A peer may have the two in one tensor, and then counts on the matcher to keep their order. So
// such a request is flagged. If the op shares memory on any member, it then runs only once the held
// ops have caught up, or once the ops that it shares memory with have ended. Holding it back here
// would stall ranks that submit unrelated ops in different orders.
// The OpTable's lock guards all of it.
#pragma once

#include <map>
#include <set>

#include "engine/op.h"

namespace hvdbind {

class Overtaking {
  public:
    void note_held(const Op& op) {
        const Kind kind = op.plan->kind;
        if (kind == Kind::send || kind == Kind::join) return;  // no op relies on their order
        lanes_[std::string(Key(op.key).members)].held.insert(op.sequence);
    }

    // Flags the op if it overtakes. Calls `caught_up` for each op that no longer does.
    template <class Visit>
    void note_queued(Op& op, Visit caught_up) {
        const auto lane = lane_of(op);
        if (lane == lanes_.end()) return;
        auto& [held, ahead] = lane->second;
        held.erase(op.sequence);
        const uint64_t first_held = held.empty() ? UINT64_MAX : *held.begin();
        if (first_held < op.sequence) {
            op.flags |= OVERTAKES;
            ahead.emplace(op.sequence, &op);
        }
        for (; !ahead.empty() && ahead.begin()->first < first_held; ahead.erase(ahead.begin()))
            caught_up(*ahead.begin()->second);
        if (held.empty()) lanes_.erase(lane);
    }

    void note_ended(const Op& op) {
        if (const auto lane = lane_of(op); lane != lanes_.end())
            lane->second.ahead.erase(op.sequence);
    }

  private:
    // The ops of one set, by sequence. It lasts for as long as any is held.
    struct Lane {
        std::set<uint64_t> held;
        std::map<uint64_t, const Op*> ahead;
    };
    using Lanes = std::map<std::string, Lane, std::less<>>;  // by members, as a key has them

    Lanes::iterator lane_of(const Op& op) {
        return lanes_.empty() ? lanes_.end() : lanes_.find(Key(op.key).members);
    }

    Lanes lanes_;
};

}  // namespace hvdbind
