// A ring of records in shared memory, which any rank of a host appends to. Each record has an
// audience, and each rank reads those that are meant for it, all in the same order.
//
// One thread of a rank may use its Log at a time. Any thread may call `has_news`.
#pragma once

#include "base/arena.h"
#include "base/ranks.h"

namespace hvdbind {

class Log {
  public:
    static constexpr size_t MOST_BODY_BYTES = LOG_BYTES / 8;

    struct Record {
        int sender = 0;
        bool is_last = true;  // whether it ends the sender's message
        uint64_t number = 0;  // of its first event
        View body;            // valid until the next call
    };

    explicit Log(const Arena& arena) : arena_(arena) {}

    // Never blocks. Returns the rank that is in the way, or NOBODY. An empty audience is everyone.
    // The record takes `events` numbers, of which there must be at least one.
    int append(const Ranks& audience, View body, size_t events, bool is_last);

    uint64_t tail() const { return arena_.log().tail; }
    bool has_news() const;

    // Takes the next record for this rank, unless there is none before the position `end`.
    bool take(Record& record, uint64_t end);

  private:
    int lock();
    int make_room(uint64_t end, const Ranks& audience);
    bool evict(int rank, uint64_t until);

    const Arena& arena_;
    uint64_t oldest_cursor_ = 0;  // at most the slowest reader's
    uint64_t last_taken_ = 0;     // a record's number
    Bytes body_;
};

}  // namespace hvdbind
