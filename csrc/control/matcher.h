// Decides which ops run, in what order and fused with which others, and which fail.
//
// A matcher is a pure function of the events that it is fed, and is not thread-safe. Across hosts
// there is one, in the root of the tree. On one host every rank has its own, and feeds it only the
// events of its own process sets and those for everyone. The members of a set must still reach the
// same responses, so nothing that a matcher decides for one set depends on the ops of another.
#pragma once

#include <optional>

#include "control/deadlocks.h"
#include "control/tally.h"

namespace hvdbind {

class Matcher {
  public:
    enum class Sight : uint8_t { all_sets, own_sets };

    Matcher(int size, Sight sight) : everyone_(Ranks::below(size)), sight_(sight) {}

    // `number` rises from one event to the next, from 1, and is the same for all matchers.
    void feed(const Ranks& senders, const Request& request, uint64_t number, Responses& out);

    // Ops that become ready between two such calls are fused. Nothing waits to fill a batch.
    void end_batch() { batch_set_ = nullptr; }

    // Adds what this matcher knows of the op. Returns false unless `rank` is waiting in it.
    bool stamp(int rank, Waiting& note) const;
    bool needs_new_stamp(int rank) const { return deadlocks_.needs_new_stamp(rank); }

    // With the oldest pending ops of each process set.
    Status status() const;

  private:
    struct Set : Keyed {
        Ranks members;
        uint64_t last_sharing = 0;  // the number of the latest request that shares memory
    };

    // There is one for each op in flight. The small fields come first, to fill a Tally's padding.
    struct Match : Tally {
        Kind scope = Kind::unnamed;
        bool has_its_turn = false;
        int withdrawn_by = NOBODY;
        int last_rank = 0;
        Set* set = nullptr;
        uint64_t arrival = 0;  // the number of its first request
        uint64_t turn = 0;     // likewise, or of the first event that showed it to overtake nothing
        std::unique_ptr<Ranks> overtakers;  // any members that have yet to post an earlier op

        // Whether the op whose memory it shares on one member may be the one that another holds.
        bool is_too_early() const { return sharers != 0 && overtakers != nullptr; }
    };

    void add(const Ranks& senders, const Request& request);
    Match& open(const Request& request, uint64_t hash);
    void take_turn(Match& match) const;
    void catch_up(const Ranks& senders, View key);
    void unshare(int rank, View key);
    void join(Match& joining);
    void withdraw(int rank, View key);
    void depart(Fault departure);
    void note_waiting(int rank, Waiting note);

    const Ranks& excused(const Match& match) const;
    bool is_ready(const Match& match) const;
    Ranks missing(const Match& match) const;
    template <class Filter>
    std::vector<Match*> oldest_first(Filter wanted) const;

    void conclude(Match& match);
    std::optional<Fault> objection(const Match& match) const;
    void fail_for_departure(Match& match);
    void fail(Match& match, const Fault& fault);
    Response& respond(Match& match, Verdict verdict);
    void tell_everyone(Verdict verdict, View detail);

    const Ranks everyone_;
    const Ranks nobody_;
    const Sight sight_;
    OwningTable<Set> sets_;
    OwningTable<Match> pending_;
    Ranks joined_;
    Ranks gone_;
    std::vector<Fault> departures_;
    Deadlocks deadlocks_;

    // The event that is being fed.
    uint64_t number_ = 0;
    Responses* out_ = nullptr;

    // The batch that further responses may enter, if there is a set.
    const Set* batch_set_ = nullptr;
    Ranks batch_present_;
    Serial batch_serial_;
};

}  // namespace hvdbind
