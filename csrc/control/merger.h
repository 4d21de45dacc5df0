// Holds each request until all members below a relay have made it, and passes them on as one.
//
// Holding is only a delay, so it cannot change what the matcher decides. Two rules keep it so.
// Nothing is held for longer than the relay allows. And whatever is not an ordinary request, such
// as a join, a departure or one for an op that a rank has posted out of order, first releases all
// that is held, so that it passes no earlier request of its sender. It is not thread-safe.
#pragma once

#include "control/tally.h"

namespace hvdbind {

class Merger {
  public:
    // Takes what is ready to go up.
    class Outlet {
      public:
        virtual void pass_up(const Ranks& senders, const Request& request) = 0;

      protected:
        ~Outlet() = default;
    };

    Merger(Ranks below, Outlet& outlet) : below_(std::move(below)), outlet_(outlet) {}

    // Data is folded in the order of the places of the ranks that it comes from.
    void set_place(const Ranks& ranks, int place);

    void add(const Ranks& senders, const Request& request, double now);

    // Passes on the requests of the ops that were first seen by then.
    void release(double born_by);

    // Takes note of what comes down.
    void hear(const Response& response);

    const Ranks& joined() const { return joined_; }
    double waited(View key, double now) const;

    // The ranks that await the response to an op that was first seen by then.
    Ranks waiting(double born_by) const;

  private:
    // It lasts until all of its ranks have had their response.
    struct Entry : Tally {
        Ranks members;   // of the whole job. Empty stands for everyone
        Ranks expected;  // those of them below this relay
        Ranks passed;    // those whose requests have gone up
        uint64_t sequence = 0;
        double born = 0;
        bool is_held = false;
        bool is_out_of_order = false;  // on some rank. Its requests then go up one by one
        bool is_combinable = false;
        Reduction how;
    };

    void hold(const Ranks& senders, const Request& request, double now);
    Entry& open(const Request& request, uint64_t hash, double now);
    bool is_complete(const Entry& entry) const;
    void pass_on(Entry& entry);
    View combined(const Entry& entry);

    const Ranks below_;
    Outlet& outlet_;
    OwningTable<Entry> entries_;
    std::map<uint64_t, Entry*> held_;  // by sequence: those with requests that have not gone up
    uint64_t last_sequence_ = 0;
    std::vector<int> places_;  // by rank
    Ranks joined_;
    Ranks gone_;

    // Memory that is kept between calls.
    Ranks senders_;
    std::vector<Parcel> parcels_;
    std::vector<const char*> inputs_;
    Bytes folded_;
};

}  // namespace hvdbind
