// Keeps ops that share memory, as those of tied weights do, in the order of their submission.
//
// - A reader is held until the earlier writers have ended.
// - A writer is held likewise, unless all of those are in its own process set. The matcher then
//   keeps their order, and ranks that submit them in opposite orders still meet. overtaking.h says
//   how it does so when a peer holds the first.
// - A writer never waits for a reader. If the reader has yet to run, its input is copied.
//
// Extents that overlap merge into one region, which lasts until all of their claims are released.
// The OpTable's lock guards all of it.
#pragma once

#include <map>
#include <set>

#include "engine/op.h"

namespace hvdbind {

class Sharing {
  public:
    // The ops that no longer have a blocker.
    using Freed = std::vector<Op*>;

    // Adds a blocker to the op for each claim that must wait.
    void claim(Op& op);

    void note_queued(const Op& op, Freed& freed);
    void release(Op& op, Freed& freed);

    // For an op that is a writer itself.
    bool follows_a_writer(const Op& op);

    // For a writer that is about to run. The readers lose their claims, and must be copied.
    void take_earlier_readers(const Op& op, std::vector<Buffer*>& readers);

  private:
    struct Earlier {
        bool operator()(const Buffer* a, const Buffer* b) const {
            return a->op != b->op ? a->op->sequence < b->op->sequence : a < b;
        }
    };
    using Claims = std::set<Buffer*, Earlier>;

    struct Crowd {
        Claims writers;
        Claims waiting_writers;  // some of those
        Claims readers;
        Claims waiting_readers;  // none of those
        bool is_merged = false;
    };

    // Most regions only ever have one claim.
    struct Region {
        uintptr_t end;
        Buffer* only;
        std::unique_ptr<Crowd> crowd;

        Crowd& crowded();
    };
    using Regions = std::map<uintptr_t, Region>;  // by start

    void add(Buffer& buffer);
    Regions::iterator region_of(const Buffer& buffer);
    static bool may_write(const Crowd& crowd, Buffer& writer);
    static bool may_read(const Crowd& crowd, const Buffer& reader);
    static void admit_waiting(Crowd& crowd, Freed& freed);

    Regions regions_;
    Buffer* lone_ = nullptr;  // the one claim there is, which needs no region until another comes
};

}  // namespace hvdbind
