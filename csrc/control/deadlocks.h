// Finds ranks that wait for each other in a circle. It is part of a matcher, and not thread-safe.
//
// A matcher may not see the sets in which other ranks wait, so it goes by their notes alone. A note
// says that a rank can submit nothing until one op ends, and who was `missing` from that op
// `as_of` some event. Rank r is known to need rank s if s was missing then, and if the
// `last_request` before the note of s is no later than that event.
//
// Suppose that every rank of a circle needs the next, and take the first whose op runs. The rank
// that it needs has requested that op after its own note, so its own op had run earlier still. So
// none ever runs. An op can also end by a failure, and then all notes are void.
#pragma once

#include "control/records.h"

namespace hvdbind {

class Deadlocks {
  public:
    struct Circle {
        std::vector<Waiting> ops;
        Fault fault{Cause::deadlock};
    };

    void note(int rank, Waiting note);

    // `stamp` brings a note up to date, or returns false if it no longer holds.
    template <class Stamp>
    void stamp_all(Stamp stamp) {
        for (auto each = blocked_.begin(); each != blocked_.end();)
            each = stamp(each->first, each->second) ? std::next(each) : blocked_.erase(each);
    }

    // Whether a newer note from this rank could complete a circle.
    bool needs_new_stamp(int rank) const;

    // The ranks that can never go on, if there are any. The caller fails their ops.
    Circle take_circle(uint64_t number);

    void forget_all(uint64_t number);

    RanksByText call_sites() const;

  private:
    bool holds(const Waiting& note) const { return note.as_of >= void_before_; }

    std::map<int, std::string> sites_;
    std::map<int, Waiting> blocked_;
    uint64_t void_before_ = 1;
};

}  // namespace hvdbind
